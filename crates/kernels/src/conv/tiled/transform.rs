//! The two-dimensional transforms of a tile, as a sweep down its columns and one along its rows.

use std::ops::Range;

use super::fourier::{self, Fourier};
use super::sweep::{Map, Sweep};
use super::winograd::Winograd;
use crate::gemm::Output;
use crate::simd::{Simd, with_simd};
use crate::{Buffer, Float, Result};

/// The size of the intermediate buffer between the two sweeps: half of a first-level cache.
const BETWEEN_BYTES: usize = 16 << 10;

/// A fast convolution algorithm for one axis, with the number of samples in its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::conv) enum Scheme {
    /// For a kernel of one tap: one sample, left as it is.
    Plain,
    Winograd(usize),
    Fourier(usize),
}

impl Scheme {
    pub(in crate::conv) fn samples(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Winograd(samples) | Self::Fourier(samples) => samples,
        }
    }

    /// Returns the number of points in a transformed tile, each of which costs one multiply.
    pub(in crate::conv) fn points(self) -> usize {
        if let Self::Fourier(samples) = self { fourier::points(samples) } else { self.samples() }
    }

    fn sweep<T: Float, S: Simd<T>>(self, simd: S, map: Map, mut sweep: Sweep<'_, T>) -> bool {
        match self {
            Self::Winograd(4) => sweep.run::<S, Winograd<4>>(simd, map),
            Self::Winograd(6) => sweep.run::<S, Winograd<6>>(simd, map),
            Self::Winograd(7) => sweep.run::<S, Winograd<7>>(simd, map),
            Self::Winograd(8) => sweep.run::<S, Winograd<8>>(simd, map),
            Self::Fourier(16) => sweep.run::<S, Fourier<16>>(simd, map),
            Self::Fourier(32) => sweep.run::<S, Fourier<32>>(simd, map),
            other => unreachable!("{other:?} has no formulas"),
        }
    }
}

/// A grid of pixels to read. `data` starts at the first that is present, and the rest are zeros.
pub(super) struct Source<'a, T> {
    pub(super) data: &'a [T],
    pub(super) present: [Range<usize>; 2],
    pub(super) steps: [usize; 2],
}

/// A grid of pixels to write. Pixel `(i, j)` is row `i * row_step + j` of `output`.
pub(super) struct Target<'a, T> {
    pub(super) output: Output<'a, T>,
    pub(super) size: [usize; 2],
    pub(super) row_step: usize,
}

/// Transforms tiles, reusing one intermediate buffer.
#[derive(Default)]
pub(super) struct Transformer<T> {
    between: Buffer<T>,
}

impl<T: Float> Transformer<T> {
    /// Transforms one tile, and returns whether every result of a [`Map::Collect`] is finite.
    pub(super) fn apply(
        &mut self,
        axes: [(Scheme, Map); 2],
        from: Source<'_, T>,
        mut to: Target<'_, T>,
    ) -> Result<bool> {
        let finite = with_simd!(simd => self.apply_with(simd, axes, from, &mut to))?;
        let Target { size, row_step, .. } = to;
        to.output.activate((0..size[0]).flat_map(|i| i * row_step..i * row_step + size[1]));
        Ok(finite)
    }

    fn apply_with<S: Simd<T>>(
        &mut self,
        simd: S,
        [(down, down_map), (along, along_map)]: [(Scheme, Map); 2],
        Source { data, present: [rows, columns], steps }: Source<'_, T>,
        &mut Target { ref mut output, size, row_step }: &mut Target<'_, T>,
    ) -> Result<bool> {
        if down == Scheme::Plain || along == Scheme::Plain {
            let (scheme, map, present, across, axis) = match down {
                Scheme::Plain => (along, along_map, columns, rows, 1),
                _ => (down, down_map, rows, columns, 0),
            };
            let sweep = Sweep {
                lines: 1,
                from: data,
                present: if across.is_empty() { 0..0 } else { present },
                from_steps: [steps[axis], 0],
                to: output.part(0..output.rows(), 0..output.columns()),
                wanted: size[axis],
                to_steps: [[row_step, 1][axis], 0],
            };
            return Ok(scheme.sweep(simd, map, sweep));
        }

        let (channels, width) = (output.columns(), columns.len());
        let pixels = (size[0] * width).max(1);
        let chunk = 1 << (BETWEEN_BYTES / size_of::<T>() / pixels).max(16).ilog2();
        let between = self.between.resized(pixels * chunk)?;
        let mut finite = true;
        for start in (0..channels).step_by(chunk) {
            let chunk_channels = start..channels.min(start + chunk);
            let first = Sweep {
                lines: width,
                from: data.get(start..).unwrap_or_default(),
                present: rows.clone(),
                from_steps: steps,
                to: Output::new(between, chunk).into_part(0..pixels, 0..chunk_channels.len()),
                wanted: size[0],
                to_steps: [width, 1],
            };
            down.sweep(simd, down_map, first);
            let second = Sweep {
                lines: size[0],
                from: between,
                present: columns.clone(),
                from_steps: [chunk, width * chunk],
                to: output.part(0..output.rows(), chunk_channels),
                wanted: size[1],
                to_steps: [1, row_step],
            };
            finite &= along.sweep(simd, along_map, second);
        }
        Ok(finite)
    }
}
