//! The forward pass of pooling, one line of the output at a time.
//!
//! Pooling is separable. The input lines under an output line are first merged into one, which is a
//! contiguous loop whatever the channel count, and the window then slides along that line.

use super::{Divisor, Position, Problem};
use crate::block::{Block, blocks, pitches, with_data};
use crate::error::volume;
use crate::simd::{Simd, Vector, for_lanes, prefetch, vectorized};
use crate::threads::{self, GRAIN};
use crate::{Buffer, Float, Result};

/// With fewer channels than this, a vector for each pixel would be mostly empty.
const FEW_CHANNELS: usize = 4;

/// Takes the maximum if `MAX`, and the average otherwise.
pub(super) fn pool<T: Float, const MAX: bool>(
    problem: &Problem,
    divisor: Divisor,
    input: &[T],
    output: &mut [T],
) -> Result<()> {
    if output.is_empty() {
        return Ok(());
    }
    let Problem { channels, axes: [.., width], .. } = *problem;
    let pass = Pass::<T, MAX> { problem, positions: problem.positions(divisor), input };
    let pixels = GRAIN / (input.len() / output.len()).max(1) / channels;
    let blocks = blocks(problem.output_extent(), pixels.max(1));
    threads::try_for_each(
        with_data(blocks, channels, output),
        |line: &mut Buffer<T>, (block, out)| {
            let line = line.resized(volume(&[width.span(&block.ranges[3]).len(), channels])?)?;
            vectorized!(simd => pass.block(simd, &block, line, out));
            Ok(())
        },
    )
}

struct Pass<'a, T, const MAX: bool> {
    problem: &'a Problem,
    positions: [Vec<Position>; 3],
    input: &'a [T],
}

impl<T: Float, const MAX: bool> Pass<'_, T, MAX> {
    #[inline(always)]
    fn merge<S: Simd<T>>(a: S::Vector, b: S::Vector) -> S::Vector {
        if MAX { a.unless(b.above(a) | b.nans(), b) } else { a + b }
    }

    /// Pools one block of the output. `line` is scratch for the padded part of a line that it
    /// reads.
    #[inline(always)]
    fn block<S: Simd<T>>(&self, simd: S, block: &Block, line: &mut [T], output: &mut [T]) {
        let Problem { channels, axes: [.., width], .. } = *self.problem;
        let pitches = pitches(self.problem.input_extent(), channels);
        let span = width.span(&block.ranges[3]);
        let inside = span.start.max(0) as usize..(span.end as usize).min(width.input);
        let left = (inside.start as isize - span.start) as usize * channels;
        let right = left + inside.len() * channels;
        let padding = if MAX { T::LOWEST } else { T::ZERO };
        let columns = &self.positions[2][block.ranges[3].clone()];

        // The hardware prefetcher loses track of lines that are read side by side, so prefetch
        // later ones.
        let next_line = self.problem.axes[1].stride.saturating_mul(pitches[2] * size_of::<T>());
        let lead = 2048usize.next_multiple_of(next_line);

        let mut sources = Vec::new();
        for ([n, d, h], out) in block.lines().zip(output.chunks_mut(columns.len() * channels)) {
            let (d, h) = (&self.positions[0][d], &self.positions[1][h]);
            sources.clear();
            for z in d.inputs() {
                let plane = n * pitches[0] + z * pitches[1] + inside.start * channels;
                sources.extend(h.inputs().map(|y| &self.input[plane + y * pitches[2]..]));
            }
            line[..left].fill(padding);
            line[right..].fill(padding);
            Self::merge_lines(simd, &sources, lead, &mut line[left..right]);
            self.slide(simd, line, out);
            if !MAX {
                for (out, w) in out.chunks_exact_mut(channels).zip(columns) {
                    let count = T::from_i64((d.count * h.count * w.count) as i64);
                    out.iter_mut().for_each(|out| *out /= count);
                }
            }
        }
    }

    /// Merges the start of each of `sources` into `merged`, and prefetches `lead` bytes ahead.
    #[inline(always)]
    fn merge_lines<S: Simd<T>>(simd: S, sources: &[&[T]], lead: usize, merged: &mut [T]) {
        let len = merged.len();
        let [first, second, others @ ..] = sources else {
            return merged.copy_from_slice(&sources[0][..len]);
        };
        let (first, second) = (&first[..len], &second[..len]);
        for_lanes!(S, len, |lanes| {
            let a = load_and_prefetch(simd, &first[lanes()], lead);
            let b = load_and_prefetch(simd, &second[lanes()], lead);
            simd.store_some(Self::merge::<S>(a, b), &mut merged[lanes()]);
        });
        for source in others {
            let source = &source[..len];
            for_lanes!(S, len, |lanes| {
                let a = simd.load_some(&merged[lanes()]);
                let b = load_and_prefetch(simd, &source[lanes()], lead);
                simd.store_some(Self::merge::<S>(a, b), &mut merged[lanes()]);
            });
        }
    }

    /// Reduces each window along a padded line into `out`. It may overwrite `line`.
    #[inline(always)]
    fn slide<S: Simd<T>>(&self, simd: S, line: &mut [T], out: &mut [T]) {
        let Problem { channels, axes: [.., width], .. } = *self.problem;
        let (step, tap_step) = (width.stride * channels, width.dilation * channels);
        if channels >= S::LANES {
            for (x, out) in out.chunks_exact_mut(channels).enumerate() {
                let line = &line[x * step..];
                for channel in (0..channels).step_by(S::LANES) {
                    // The last vector overlaps the one before it, which is quicker than a mask.
                    let channel = channel.min(channels - S::LANES);
                    let lanes = channel..channel + S::LANES;
                    let value = Self::window(simd, line, lanes.clone(), width.size, tap_step);
                    simd.store(value, &mut out[lanes]);
                }
            }
            return;
        }
        if channels >= FEW_CHANNELS {
            for (x, out) in out.chunks_exact_mut(channels).enumerate() {
                let line = &line[x * step..];
                simd.store_some(Self::window(simd, line, 0..channels, width.size, tap_step), out);
            }
            return;
        }
        // Pool at every position with full vectors, then keep the positions that are wanted.
        for_lanes!(S, line.len() - (width.size - 1) * tap_step, |lanes| {
            let value = Self::window(simd, line, lanes(), width.size, tap_step);
            simd.store_some(value, &mut line[lanes()]);
        });
        for channel in 0..channels {
            let kept = line[channel..].iter().step_by(step);
            for (out, &value) in out[channel..].iter_mut().step_by(channels).zip(kept) {
                *out = value;
            }
        }
    }

    #[inline(always)]
    fn window<S: Simd<T>>(
        simd: S,
        line: &[T],
        lanes: std::ops::Range<usize>,
        taps: usize,
        tap_step: usize,
    ) -> S::Vector {
        let mut value = simd.load_some(&line[lanes.clone()]);
        for tap in 1..taps {
            value = Self::merge::<S>(value, simd.load_some(&line[tap * tap_step..][lanes.clone()]));
        }
        value
    }
}

#[inline(always)]
fn load_and_prefetch<T: Float, S: Simd<T>>(simd: S, values: &[T], lead: usize) -> S::Vector {
    prefetch(values.as_ptr().addr().wrapping_add(lead));
    simd.load_some(values)
}
