//! The gradients of pooling.
//!
//! A task owns a block of the input gradient, and visits every window that touches it. Max pooling
//! finds each window's maximum again, so the forward pass has no indices to write.

use super::{Divisor, Position, Problem};
use crate::block::{Block, blocks, pitches, with_data};
use crate::simd::{Simd, Vector, for_lanes, vectorized};
use crate::threads::{self, GRAIN};
use crate::{Float, Result};

/// Writes the gradient of max pooling if there is an `input`, and of average pooling otherwise.
pub(super) fn spread<T: Float>(
    problem: &Problem,
    divisor: Divisor,
    input: Option<&[T]>,
    output_grad: &[T],
    input_grad: &mut [T],
) -> Result<()> {
    if input_grad.is_empty() {
        return Ok(());
    }
    let pass = Pass { problem, positions: problem.positions(divisor), input, output_grad };
    // A window that straddles two blocks is visited twice, so a block is several windows tall.
    let [_, height, width] = problem.axes;
    let pixels =
        (GRAIN / problem.channels).max((4 * height.size).saturating_mul(width.input).min(GRAIN));
    let blocks = blocks(problem.input_extent(), pixels);
    threads::for_each(with_data(blocks, problem.channels, input_grad), |(block, dx)| {
        dx.fill(T::ZERO);
        vectorized!(simd => pass.block(simd, &block, dx));
    });
    Ok(())
}

struct Pass<'a, T> {
    problem: &'a Problem,
    positions: [Vec<Position>; 3],
    input: Option<&'a [T]>,
    output_grad: &'a [T],
}

impl<T: Float> Pass<'_, T> {
    #[inline(always)]
    fn block<S: Simd<T>>(&self, simd: S, block: &Block, dx: &mut [T]) {
        let Problem { channels, axes, .. } = self.problem;
        let from = pitches(self.problem.output_extent(), *channels);
        let to = pitches(self.problem.input_extent(), *channels);
        let [d, h, w] = [0, 1, 2].map(|a| axes[a].touching(&block.ranges[a + 1]));
        let windows = Block { ranges: [block.ranges[0].clone(), d, h, w.clone()], pixels: 0..0 };
        let owned = block.pixels.start * channels;

        let (mut lines, mut taps) = (Vec::new(), Vec::new());
        for [n, z, y] in windows.lines() {
            let (d, h) = (&self.positions[0][z], &self.positions[1][y]);
            lines.clear();
            for plane in d.inputs() {
                lines.extend(h.inputs().map(|line| n * to[0] + plane * to[1] + line * to[2]));
            }
            let dy = self.output_grad[n * from[0] + z * from[1] + y * from[2]..].chunks(*channels);
            let mut shape = 0;
            for (w, dy) in self.positions[2].iter().zip(dy).take(w.end).skip(w.start) {
                // The taps' offsets are rebuilt only if their count changes, which happens at a
                // line's ends.
                if std::mem::replace(&mut shape, w.taps) != w.taps {
                    taps.clear();
                    for line in &lines {
                        taps.extend(w.inputs().map(|x| line + (x - w.first) * channels));
                    }
                }
                let first = w.first * channels;
                let window = Window { taps: &taps, first, first_owned: first.wrapping_sub(owned) };
                match self.input {
                    Some(input) => window.add_to_largest(simd, input, dy, dx),
                    None => window.add_to_all(simd, d.count * h.count * w.count, dy, dx),
                }
            }
        }
    }
}

/// One pooling window. Tap `i` is at `first + taps[i]` in the input. In the block it is at the
/// wrapping sum `first_owned + taps[i]`, provided that this index is inside the block.
struct Window<'a> {
    taps: &'a [usize],
    first: usize,
    first_owned: usize,
}

impl Window<'_> {
    #[inline(always)]
    fn owned<'a, T>(&self, tap: usize, dx: &'a mut [T]) -> Option<&'a mut [T]> {
        dx.get_mut(self.first_owned.wrapping_add(tap)..).filter(|rest| !rest.is_empty())
    }

    #[inline(always)]
    fn add_to_largest<T: Float, S: Simd<T>>(&self, simd: S, input: &[T], dy: &[T], dx: &mut [T]) {
        let input = &input[self.first..];
        for_lanes!(S, dy.len(), |lanes| {
            let mut best = simd.load_some(&input[self.taps[0]..][lanes()]);
            let (mut index, mut winner) = (simd.zero(), simd.zero());
            for &tap in &self.taps[1..] {
                let value = simd.load_some(&input[tap..][lanes()]);
                let wins = value.above(best) | value.nans();
                index += simd.splat(T::ONE);
                (best, winner) = (best.unless(wins, value), winner.unless(wins, index));
            }
            let (dy, mut index) = (simd.load_some(&dy[lanes()]), simd.zero());
            for &tap in self.taps {
                if let Some(dx) = self.owned(tap, dx) {
                    simd.add_some(simd.zero().unless(winner.equals(index), dy), &mut dx[lanes()]);
                }
                index += simd.splat(T::ONE);
            }
        });
    }

    #[inline(always)]
    fn add_to_all<T: Float, S: Simd<T>>(&self, simd: S, count: usize, dy: &[T], dx: &mut [T]) {
        for_lanes!(S, dy.len(), |lanes| {
            let share = simd.load_some(&dy[lanes()]) / T::from_i64(count as i64);
            for &tap in self.taps {
                if let Some(dx) = self.owned(tap, dx) {
                    simd.add_some(share, &mut dx[lanes()]);
                }
            }
        });
    }
}
