//! The part of a batch of images that one task reads, with its padding written out as zeros.

use std::ops::Range;

use crate::block::{Extent, pitches};
use crate::error::volume;
use crate::gemm::{Matrix, stretch};
use crate::simd::{LINE, lanes, staggered};
use crate::{Buffer, Float, Result};

/// A batch of channels-last images.
#[derive(Clone, Copy)]
pub(super) struct Images<'a, T> {
    pub(super) data: &'a [T],
    pub(super) extent: Extent,
    pub(super) channels: usize,
}

/// How far apart the pixels of a patch must be.
#[derive(Clone, Copy)]
pub(super) enum Spacing {
    Any,
    /// A whole number of vectors, for kernels that load those.
    Vectors,
    /// So that they don't compete for the cache's sets, for kernels that read a little of each.
    Staggered,
}

impl Spacing {
    pub(super) fn of<T: Float>(self, channels: usize) -> usize {
        match self {
            Self::Vectors => channels.next_multiple_of(lanes::<T>()),
            Self::Staggered if (channels * size_of::<T>()).is_multiple_of(2 * LINE) => {
                staggered::<T>(channels)
            }
            _ => channels,
        }
    }
}

/// A box of pixels. `data` starts at its first pixel and channel.
pub(super) struct Patch<'a, T> {
    pub(super) data: &'a [T],
    pub(super) pitches: [usize; 4],
}

impl<'a, T: Float> Images<'a, T> {
    /// Views the images as a matrix with one row for each pixel.
    pub(super) fn as_matrix(self) -> Matrix<'a, T> {
        Matrix::with_pitch(self.data, self.data.len() / self.channels, self.channels, self.channels)
    }

    /// Returns the address range from the first pixel of a box to its last, for prefetching.
    pub(super) fn stretch(self, ranges: &[Range<isize>; 4]) -> Range<*const T> {
        let from = pitches(self.extent, self.channels);
        let corner = |at: fn(&Range<isize>) -> isize| -> usize {
            (0..4)
                .map(|a| at(&ranges[a]).clamp(0, self.extent[a] as isize - 1) as usize * from[a])
                .sum()
        };
        let (first, last) = (corner(|range| range.start), corner(|range| range.end - 1));
        // If the box spans planes, the range would include everything between them, so return none.
        let len = ranges.iter().fold(self.channels, |len, range| len.saturating_mul(range.len()));
        stretch(
            self.data,
            first,
            if last - first < len.saturating_mul(2) { last - first } else { 0 },
        )
    }

    /// Returns the given channels of a non-empty box of pixels, which may reach outside the images.
    ///
    /// A box that is wholly inside is read in place. Any other is copied to `scratch` with zeros
    /// around it, which costs little because the copy is used while it is still in cache.
    pub(super) fn patch(
        self,
        ranges: &[Range<isize>; 4],
        channels: Range<usize>,
        spacing: Spacing,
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
        if inside == *ranges && spacing.of::<T>(self.channels) == self.channels {
            return Ok(Patch { data: source(inside.map(|range| range.start)), pitches: from });
        }

        let (extent, pixel) =
            (ranges.clone().map(|range| range.len()), spacing.of::<T>(channels.len()));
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
                    if pixel == self.channels && pixel == channels.len() {
                        middle.copy_from_slice(&from[..middle.len()]);
                    } else {
                        Matrix::with_pitch(from, width, channels.len(), self.channels)
                            .copy_to(middle, pixel);
                    }
                    after.fill(T::ZERO);
                }
            }
        }
        Ok(Patch { data, pitches: pitches(extent, pixel) })
    }
}

/// Converts a range of indices to signed positions, since padding can make positions negative.
pub(super) fn signed(range: &Range<usize>) -> Range<isize> {
    range.start as isize..range.end as isize
}
