//! The input gradient of a convolution with few input channels.
//!
//! Implicit GEMM would run its vectors along those channels, and leave most lanes empty. Here each
//! output pixel's gradient is multiplied by all the weights at once, which gives a whole window of
//! the input gradient, and the windows are added up where they overlap.

use super::patch::signed;
use super::{Job, Problem};
use crate::block::{Block, blocks, pitches, with_data};
use crate::gemm::{
    Ahead, Gathered, Matrix, Onto, Output, Packing, Panels, TILE_ROWS, multiples, multiply, stretch,
};
use crate::simd::{Simd, for_lanes, vectorized};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The number of windows computed at a time: few enough to be in the first-level cache when added.
const WINDOWS: usize = 4 * TILE_ROWS;

#[derive(Default)]
struct Scratch<T> {
    windows: Buffer<T>,
    pixels: Vec<usize>,
    terms: Vec<usize>,
    /// For each line of a window that falls in the block, its offset in the block and in the
    /// window.
    lines: Vec<[usize; 2]>,
}

pub(super) fn input_gradient<T: Float>(job: &Job<'_, T>, input_grad: &mut [T]) -> Result<()> {
    let Job { problem, filter, .. } = *job;
    let (channels, outputs) = (problem.group_in(), problem.group_out());
    let packing = Packing::new::<T>(outputs, problem.taps() * channels);
    let weights = job.packed(|| {
        let all = Matrix::with_pitch(
            filter.weights(),
            packing.width,
            problem.out_channels,
            problem.out_channels,
        );
        packing.pack(problem.groups, |group, columns, panel| {
            all.block(columns, group * outputs..(group + 1) * outputs)
                .transposed()
                .pack_to(panel, packing.pitch);
        })
    })?;

    // A window that straddles two blocks is computed twice, so blocks are as large as can be.
    let pixels =
        (input_grad.len() / problem.in_channels).div_ceil(threads::tasks_for(problem.multiplies()));
    let blocks = with_data(blocks(problem.input_extent(), pixels), problem.in_channels, input_grad);
    threads::try_for_each(blocks, |(scratch, apart): &mut (Scratch<T>, Buffer<T>), (block, dx)| {
        let mut fold = |group: usize, dx: &mut [T]| {
            let weights = packing.view(&weights[group * packing.len()..]);
            dx.fill(T::ZERO);
            fold(problem, &job.source[group * outputs..], weights, &block, dx, scratch)
        };
        if problem.groups == 1 {
            return fold(0, dx);
        }
        // A line of a window must be contiguous, so each group is summed in a separate buffer.
        let (pixels, apart) = (block.pixels.len(), apart.resized(block.pixels.len() * channels)?);
        for group in 0..problem.groups {
            fold(group, apart)?;
            Matrix::with_pitch(apart, pixels, channels, channels)
                .copy_to(&mut dx[group * channels..], problem.in_channels);
        }
        Ok(())
    })
}

/// Adds one group's gradient in one block. `output_grad` starts at that group's first channel.
fn fold<T: Float>(
    problem: &Problem,
    output_grad: &[T],
    weights: Panels<'_, T>,
    block: &Block,
    dx: &mut [T],
    scratch: &mut Scratch<T>,
) -> Result<()> {
    let ([depth, height, width], [images, ranges @ ..]) = (problem.axes, &block.ranges);
    let (channels, window) = (problem.group_in(), problem.taps() * problem.group_in());
    let [d, h, w] = [0, 1, 2].map(|a| problem.axes[a].touching(&ranges[a]));
    let from = pitches(problem.output_extent(), problem.out_channels);
    let to = pitches(block.ranges.clone().map(|range| range.len()), channels);
    multiples(&mut scratch.terms, problem.group_out(), 1);

    for [n, z, y] in (Block { ranges: [images.clone(), d, h, w.clone()], pixels: 0..0 }).lines() {
        scratch.lines.clear();
        for i in depth.taps(z, signed(&ranges[0])) {
            let plane = (n - images.start) * to[0]
                + (depth.source(z, i) as usize - ranges[0].start) * to[1];
            scratch.lines.extend(height.taps(y, signed(&ranges[1])).map(|j| {
                let line = (height.source(y, j) as usize - ranges[1].start) * to[2];
                [plane + line, (i * height.size + j) * width.size * channels]
            }));
        }
        for run in split(w.len(), WINDOWS, usize::MAX) {
            let first = w.start + run.start;
            let data = &output_grad[n * from[0] + z * from[1] + y * from[2] + first * from[3]..];
            let dy = Gathered {
                data,
                rows: multiples(&mut scratch.pixels, run.len(), from[3]),
                columns: &scratch.terms,
            };
            let windows = scratch.windows.resized(run.len() * window)?;
            let ahead = &mut Ahead::new([stretch(data, run.len() * from[3], WINDOWS * from[3])]);
            multiply(dy, weights, Onto::Zero, Output::new(windows, window), None, ahead);
            vectorized!(simd => {
                for (x, window) in (first..).zip(windows.chunks_exact(window)) {
                    let taps = width.taps(x, signed(&ranges[2]));
                    if !taps.is_empty() {
                        let column = width.source(x, taps.start) as usize - ranges[2].start;
                        let (from, to) = (&window[taps.start * channels..], &mut dx[column * channels..]);
                        add_lines(simd, from, to, &scratch.lines, taps.len() * channels);
                    }
                }
            });
        }
    }
    Ok(())
}

#[inline(always)]
fn add_lines<T: Float, S: Simd<T>>(
    simd: S,
    window: &[T],
    dx: &mut [T],
    lines: &[[usize; 2]],
    len: usize,
) {
    for &[to, from] in lines {
        let (from, to) = (&window[from..][..len], &mut dx[to..][..len]);
        for_lanes!(S, len, |lanes| {
            simd.add_some(simd.load_some(&from[lanes()]), &mut to[lanes()]);
        });
    }
}
