//! Transforming the weights, into panels for the product at each point.

use std::ops::Range;

use super::sweep::Map;
use super::transform::{Source, Transformer};
use super::{Tiling, staggered};
use crate::conv::{Pass, Problem};
use crate::error::volume;
use crate::gemm::{Matrix, Output, Packing};
use crate::simd::prefetch;
use crate::threads::{self, GRAIN, split};
use crate::{Buffer, Float, Result};

/// The number of terms transformed together. It is the widest vector's length, so that whole
/// squares can be transposed.
pub(super) const TERMS: usize = 16;

/// The weights of a forward pass, or flipped and transposed for an input gradient.
#[derive(Clone, Copy)]
pub(super) struct Kernels<'a, T> {
    pub(super) problem: &'a Problem,
    pub(super) pass: Pass,
    pub(super) tiling: Tiling,
    pub(super) weights: &'a [T],
}

#[derive(Default)]
pub(super) struct Scratch<T> {
    taps: Buffer<T>,
    pub(super) transformer: Transformer<T>,
}

impl<T: Float> Kernels<'_, T> {
    /// Returns the layout of one group's matrix at one point, which is
    /// `[depth tap][source channel] × destination channel`.
    pub(super) fn packing(&self) -> Packing {
        let [sources, destinations] = self.problem.group_channels(self.pass);
        Packing::new::<T>(self.tiling.taps[0] * sources, destinations)
    }

    /// The distance between points in the result of [`Self::transform_all`].
    pub(super) fn point_step(&self) -> usize {
        staggered::<T>(self.problem.groups * self.packing().len())
    }

    /// Transforms all the weights, and returns every group's matrix at every point as
    /// `[point][group]`.
    pub(super) fn transform_all(&self) -> Result<Buffer<T>> {
        let (packing, step, points) = (self.packing(), self.point_step(), self.tiling.points());
        let mut all = Buffer::new(volume(&[points, step])?)?;
        let parts = (packing.depth * packing.pitch * points).div_ceil(GRAIN);
        let mut tasks = Vec::new();
        for group in 0..self.problem.groups {
            for columns in packing.panels() {
                tasks.extend(
                    split(packing.depth, TERMS, parts).map(|terms| (group, terms, columns.clone())),
                );
            }
        }
        let places = tasks.iter().map(|(group, terms, columns)| {
            let first = group * packing.len() + packing.offset(terms.start, columns.start);
            first..first + terms.len() * packing.pitch
        });
        let pieces = Output::new(&mut all, step).grid(std::iter::once(0..points), places);
        threads::try_for_each(tasks.into_iter().zip(pieces), |scratch, (task, piece)| {
            self.transform(task, piece.output, packing.pitch, scratch)
        })?;
        Ok(all)
    }

    /// Transforms some rows of one panel of one group. Each row of `points` is `[term][pitch]`.
    pub(super) fn transform(
        &self,
        (group, terms, columns): (usize, Range<usize>, Range<usize>),
        mut points: Output<'_, T>,
        pitch: usize,
        scratch: &mut Scratch<T>,
    ) -> Result<()> {
        let [sources, _] = self.problem.group_channels(self.pass);
        let [_, height, width] = self.tiling.taps;
        let mut term = terms.start;
        while term < terms.end {
            let (plane, source) = (term / sources, term % sources);
            let count = TERMS.min(terms.end - term).min(sources - source);
            let len = count * pitch;
            let taps = scratch.taps.resized(height * width * len)?;
            for (tap, rows) in (plane * height * width..).zip(taps.chunks_mut(len)) {
                let block = self.tap(group, tap).block(source..source + count, columns.clone());
                // The rows are too far apart for the processor to see what comes next.
                if let [step, 1] = block.strides {
                    (count..count + TERMS).for_each(|row| {
                        prefetch(block.data.as_ptr().wrapping_add(row * step).addr())
                    });
                }
                block.pack_to(rows, pitch);
            }
            let from =
                Source { data: taps, present: [0..height, 0..width], steps: [width * len, len] };
            let first = (term - terms.start) * pitch;
            let to = self.tiling.to_points(points.part(0..points.rows(), first..first + len));
            scratch.transformer.apply(
                self.tiling.maps(|a| Map::Spread(self.tiling.taps[a + 1])),
                from,
                to,
            )?;
            term += count;
        }
        Ok(())
    }

    /// Returns one group's `source channel × destination channel` weights at one tap.
    fn tap(&self, group: usize, tap: usize) -> Matrix<'_, T> {
        match self.pass {
            Pass::InputGradient => {
                self.problem.tap(self.weights, group, self.problem.taps() - 1 - tap).transposed()
            }
            _ => self.problem.tap(self.weights, group, tap),
        }
    }
}
