//! Copying the pixels that a task reads into the words that its kernel takes.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use crate::block::{Extent, pitches};
use crate::conv::Problem;
use crate::error::volume;
use crate::gemm::Factors;
use crate::quantize::{Grid, Values, refuse_nan};
use crate::simd::vectorized;
use crate::{Buffer, Result};

/// The input images. In pairs, a term is its level less that of zero. In quads it is the level
/// itself, so the sums include the weights' total times the level of zero.
pub(super) struct Source<'a> {
    values: Values<'a>,
    grid: Grid,
    factors: Factors,
    extent: Extent,
    channels: usize,
}

impl<'a> Source<'a> {
    pub(super) fn new(problem: &Problem, values: Values<'a>, grid: Grid, factors: Factors) -> Self {
        let (extent, channels) = (problem.input_extent(), problem.in_channels);
        Self { values, grid, factors, extent, channels }
    }

    /// The bits in which a level differs from a term of a quad.
    fn sign_bit(&self) -> u8 {
        #[cfg(target_arch = "aarch64")]
        if self.factors == Factors::SignedQuads {
            return 0x80;
        }
        0
    }

    /// The term that stands for zero.
    pub(super) fn padding(&self) -> i32 {
        match self.factors.terms() {
            2 => 0,
            _ => i32::from(self.grid.zero) - i32::from(self.sign_bit()),
        }
    }

    /// Returns some channels of a box of pixels, which may reach outside the images, with `words`
    /// words for each pixel. Whatever isn't in the images is zero.
    pub(super) fn patch<'s>(
        &self,
        ranges: &[Range<isize>; 4],
        channels: Range<usize>,
        words: usize,
        scratch: &'s mut Buffer<i32>,
    ) -> Result<&'s mut [i32]> {
        let [images, planes, lines, columns] = ranges.clone();
        let patch =
            scratch.resized(volume(&[volume(&ranges.clone().map(|r| r.len()))?, words])?)?;
        let (from, zeros) = (pitches(self.extent, self.channels), self.padding() as u8);
        let zeros = i32::from_ne_bytes([zeros; 4]);
        let clip = |at: isize| at.clamp(0, self.extent[3] as isize);
        let inside = clip(columns.start)..clip(columns.end);
        let is_whole =
            channels.len() == self.channels && self.channels == words * self.factors.terms();

        let mut patch_lines = patch.chunks_exact_mut(columns.len() * words);
        for (n, d) in images.flat_map(|n| planes.clone().map(move |d| (n, d))) {
            for (h, line) in lines.clone().zip(&mut patch_lines) {
                let is_outside = d as usize >= self.extent[1] || h as usize >= self.extent[2];
                if is_outside || inside.is_empty() {
                    line.fill(zeros);
                    continue;
                }
                let at = [n, d, h, inside.start].into_iter().zip(from);
                let first = channels.start + at.map(|(at, step)| at as usize * step).sum::<usize>();
                let (before, rest) =
                    line.split_at_mut((inside.start - columns.start) as usize * words);
                let (middle, after) = rest.split_at_mut(inside.len() * words);
                before.fill(zeros);
                after.fill(zeros);
                if is_whole {
                    self.convert(first, inside.len() * self.channels, middle, middle.len())?;
                } else {
                    middle.fill(zeros);
                    self.convert(first, channels.len(), middle, words)?;
                }
            }
        }
        Ok(patch)
    }

    /// Writes `len` terms at the start of each run of `words` words. The terms of the first run start
    /// at element `first`, and those of each later run at the next pixel.
    fn convert(&self, first: usize, len: usize, to: &mut [i32], words: usize) -> Result<()> {
        let Self { grid, channels, .. } = *self;
        let runs = (0..to.len() / words).map(|run| first + run * channels).map(|at| at..at + len);
        if let Values::Floats(values) = self.values {
            vectorized!({
                for run in runs.clone() {
                    refuse_nan(&values[run])?;
                }
                Result::Ok(())
            })?;
        }
        let runs = runs.zip(to.chunks_exact_mut(words));
        match (self.values, self.factors.terms()) {
            (Values::Floats(values), 2) => vectorized!({
                for (run, to) in runs {
                    for (to, &value) in cast_slice_mut::<_, i16>(to).iter_mut().zip(&values[run]) {
                        *to = grid.steps(value);
                    }
                }
            }),
            (Values::Levels(levels, _), 2) => vectorized!(for (run, to) in runs {
                for (to, &byte) in cast_slice_mut::<_, i16>(to).iter_mut().zip(&levels[run]) {
                    *to = i16::from(byte ^ grid.sign_bit()) - i16::from(grid.zero);
                }
            }),
            (Values::Floats(values), _) => vectorized!(simd => for (run, to) in runs {
                grid.quantize(simd, &values[run], self.sign_bit(), cast_slice_mut(to));
            }),
            (Values::Levels(levels, _), _) => vectorized!({
                let flip = grid.sign_bit() ^ self.sign_bit();
                for (run, to) in runs {
                    for (to, &byte) in cast_slice_mut::<_, u8>(to).iter_mut().zip(&levels[run]) {
                        *to = byte ^ flip;
                    }
                }
            }),
        }
        Ok(())
    }
}
