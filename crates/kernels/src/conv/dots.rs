//! The forward pass of a convolution with few output channels in each group.
//!
//! Implicit GEMM would run its vectors along those channels, and leave most lanes empty. Here they run
//! along the input channels, and each result is the total of its vector's lanes.

use super::patch::Spacing;
use super::{Job, Problem};
use crate::block::blocks;
use crate::error::volume;
use crate::gemm::{Matrix, Output};
use crate::simd::{Simd, Vector, for_lanes, lanes, vectorized};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The pixels and the output channels of a tile. Its sums, those pixels and a weight fill 16 registers.
pub(super) const TILE: [usize; 2] = [PIXELS, OUTPUTS];
const PIXELS: usize = 3;
const OUTPUTS: usize = 4;
/// The bytes of a block's patch.
const BLOCK_BYTES: usize = 96 << 10;

/// Returns the length of the runs of terms that lie together in a patch: a line of taps if the pixels
/// have only one group's channels and are neighbours, or else one tap.
pub(super) fn run_len(problem: &Problem) -> usize {
    let width = problem.axes[2];
    problem.group_in() * if problem.groups == 1 && width.dilation == 1 { width.size } else { 1 }
}

#[derive(Default)]
struct Scratch<T> {
    patch: Buffer<T>,
    terms: Vec<usize>,
    pixels: Vec<usize>,
}

pub(super) fn forward<T: Float>(job: &Job<'_, T>, output: &mut [T]) -> Result<()> {
    let (problem, source, len) = (job.problem, job.images(), run_len(job.problem));
    let (inputs, outputs, weights) =
        (problem.group_in(), problem.group_out(), job.packed(|| pack(job))?);
    let (chunks, pixels) = (outputs.div_ceil(OUTPUTS), output.len() / problem.out_channels);
    let cached = BLOCK_BYTES / size_of_val(source.data).div_ceil(pixels);
    let most =
        pixels.div_ceil(threads::tasks_for(problem.multiplies())).min(cached.max(16 * PIXELS));
    let blocks = blocks(problem.output_extent(), most);
    let places = blocks.iter().map(|block| block.pixels.clone());
    let pieces = job.output(output).grid(places, split(problem.out_channels, 1, 1));

    threads::try_for_each(pieces.into_iter(), |scratch: &mut Scratch<T>, mut piece| {
        let (block, Scratch { patch, terms, pixels }) = (&blocks[piece.band], scratch);
        let patch = source.patch(&problem.spans(block), 0..source.channels, Spacing::Any, patch)?;
        problem.tabulate_windows(block, patch.pitches, 1, [pixels, terms]);
        let runs = Vec::from_iter(terms.iter().copied().step_by(len / inputs));
        for (index, weights) in
            weights.chunks(weights.len() / (problem.groups * chunks)).enumerate()
        {
            let (group, first) = (index / chunks, index % chunks * OUTPUTS);
            let channels = group * outputs + first..group * outputs + outputs.min(first + OUTPUTS);
            let windows = Windows { data: &patch.data[group * inputs..], runs: &runs, len };
            let mut to = piece.output.part(0..pixels.len(), channels);
            vectorized!(simd => windows.multiply(simd, pixels, weights, &mut to));
        }
        piece.output.apply_epilogue();
        Ok(())
    })
}

/// Returns `[group][chunk of outputs][run][vector][output][lane]`, padded with zeros.
fn pack<T: Float>(job: &Job<'_, T>) -> Result<Buffer<T>> {
    let (problem, len, lanes) = (job.problem, run_len(job.problem), lanes::<T>());
    let (outputs, channels, weights) =
        (problem.group_out(), problem.out_channels, job.filter.weights());
    let (depth, chunks) = (weights.len() / channels, problem.groups * outputs.div_ceil(OUTPUTS));
    let mut packed =
        Buffer::new(volume(&[chunks, depth / len, len.next_multiple_of(lanes), OUTPUTS])?)?;
    packed.fill(T::ZERO);
    let (all, mut vectors) = (
        Matrix::with_pitch(weights, depth, channels, channels),
        packed.chunks_mut(OUTPUTS * lanes),
    );
    for group in split(channels, outputs, usize::MAX) {
        for chunk in split(outputs, OUTPUTS, usize::MAX) {
            for run in split(depth, len, usize::MAX) {
                for (terms, to) in split(len, lanes, usize::MAX).zip(&mut vectors) {
                    let terms = run.start + terms.start..run.start + terms.end;
                    all.block(terms, group.start + chunk.start..group.start + chunk.end)
                        .transposed()
                        .flush_to(to, lanes);
                }
            }
        }
    }
    Ok(packed)
}

/// One group's channels of a patch, in which a window is some runs of `len` terms.
#[derive(Clone, Copy)]
struct Windows<'a, T> {
    data: &'a [T],
    runs: &'a [usize],
    len: usize,
}

impl<T: Float> Windows<'_, T> {
    /// Writes up to [`OUTPUTS`] results for the window at each of `pixels`.
    #[inline(always)]
    fn multiply<S: Simd<T>>(
        self,
        simd: S,
        pixels: &[usize],
        weights: &[T],
        out: &mut Output<'_, T>,
    ) {
        let Self { data, runs, len } = self;
        for (tile, pixels) in pixels.chunks(PIXELS).enumerate() {
            let [a, b, c] =
                [0, 1, 2].map(|pixel: usize| &data[pixels[pixel.min(pixels.len() - 1)]..]);
            let mut sums = [[simd.zero(); OUTPUTS]; PIXELS];
            for (&run, weights) in
                runs.iter().zip(weights.chunks_exact(len.next_multiple_of(S::LANES) * OUTPUTS))
            {
                let [a, b, c] = [&a[run..][..len], &b[run..][..len], &c[run..][..len]];
                for_lanes!(S, len, |lanes| {
                    let terms = [
                        simd.load_some(&a[lanes()]),
                        simd.load_some(&b[lanes()]),
                        simd.load_some(&c[lanes()]),
                    ];
                    let weights = &weights[lanes().start * OUTPUTS..][..OUTPUTS * S::LANES];
                    for output in 0..OUTPUTS {
                        let weight = simd.load(&weights[output * S::LANES..]);
                        for (sums, terms) in sums.iter_mut().zip(&terms) {
                            sums[output] = terms.mul_add(weight, sums[output]);
                        }
                    }
                });
            }
            let mut totals = [[T::ZERO; OUTPUTS]; PIXELS];
            for (total, sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                *total = sum.total();
            }
            for (row, totals) in (tile * PIXELS..).zip(&totals[..pixels.len()]) {
                match out.row(row) {
                    [a, b, c, d] => [*a, *b, *c, *d] = *totals,
                    few => few.iter_mut().zip(totals).for_each(|(to, &total)| *to = total),
                }
            }
        }
    }
}
