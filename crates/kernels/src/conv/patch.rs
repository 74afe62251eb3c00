//! The part of a batch of images that one task reads, with its padding made real.

use std::ops::Range;

use crate::block::{Extent, pitches};
use crate::error::volume;
use crate::gemm::Matrix;
use crate::{Buffer, Float, Result};

/// A batch of channels-last images.
#[derive(Clone, Copy)]
pub(super) struct Images<'a, T> {
    pub(super) data: &'a [T],
    pub(super) extent: Extent,
    pub(super) channels: usize,
}

/// A box of pixels. `data` starts at its first pixel and channel.
pub(super) struct Patch<'a, T> {
    pub(super) data: &'a [T],
    pub(super) pitches: [usize; 4],
}

impl<'a, T: Float> Images<'a, T> {
    /// The given channels of a non-empty box, which may reach outside the images.
    ///
    /// A box that is all inside is read where it lies. Any other is copied to `scratch` with zeros
    /// around it, which costs little because the copy is used while it is still in cache.
    pub(super) fn patch(
        self,
        ranges: &[Range<isize>; 4],
        channels: Range<usize>,
        scratch: &'a mut Buffer<T>,
    ) -> Result<Patch<'a, T>> {
        let inside: [Range<isize>; 4] = std::array::from_fn(|a| {
            let clamp = |at: isize| at.clamp(0, self.extent[a] as isize);
            clamp(ranges[a].start)..clamp(ranges[a].end)
        });
        let from = pitches(self.extent, self.channels);
        let source = |at: [isize; 4]| {
            let first: usize = at.iter().zip(from).map(|(&at, pitch)| at as usize * pitch).sum();
            &self.data[first + channels.start..]
        };
        if inside == *ranges {
            return Ok(Patch { data: source(inside.map(|range| range.start)), pitches: from });
        }

        let (extent, pixel) = (ranges.clone().map(|range| range.len()), channels.len());
        let data = scratch.resized(volume(&[volume(&extent)?, pixel])?)?;
        let mut lines = data.chunks_exact_mut(extent[3] * pixel);
        let width = inside[3].len();
        for n in ranges[0].clone() {
            for d in ranges[1].clone() {
                for (h, line) in ranges[2].clone().zip(&mut lines) {
                    if width == 0 || !inside[1].contains(&d) || !inside[2].contains(&h) {
                        line.fill(T::ZERO);
                        continue;
                    }
                    let left = (inside[3].start - ranges[3].start) as usize;
                    let (before, rest) = line.split_at_mut(left * pixel);
                    let (middle, after) = rest.split_at_mut(width * pixel);
                    before.fill(T::ZERO);
                    let from = source([n, d, h, inside[3].start]);
                    if pixel == self.channels {
                        middle.copy_from_slice(&from[..middle.len()]);
                    } else {
                        Matrix::with_pitch(from, width, pixel, self.channels)
                            .copy_to(middle, pixel);
                    }
                    after.fill(T::ZERO);
                }
            }
        }
        Ok(Patch { data, pitches: pitches(extent, pixel) })
    }
}

/// A range of indices as positions, which padding can make negative.
pub(super) fn signed(range: &Range<usize>) -> Range<isize> {
    range.start as isize..range.end as isize
}
