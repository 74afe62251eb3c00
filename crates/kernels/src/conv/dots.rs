//! The forward pass of a convolution with few output channels in each group.
//!
//! Implicit GEMM would run its vectors along those channels, and leave most lanes empty. Here they run
//! along the input channels, and each result is the total of its vector's lanes.
#![expect(unsafe_code, reason = "bounds are checked once for each block, not for each multiply")]

use std::ops::Range;

use super::patch::Spacing;
use super::{Job, Problem};
use crate::block::blocks;
use crate::error::volume;
use crate::gemm::{Gathered, Matrix, Output};
use crate::simd::{Simd, Vector, lanes, vectorized};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The pixels and the output channels of a tile. Its sums, those pixels and a weight fill 16 registers.
pub(super) const TILE: [usize; 2] = [PIXELS, OUTPUTS];
const PIXELS: usize = 3;
const OUTPUTS: usize = 4;
/// The bytes of a block's patch.
const BLOCK_BYTES: usize = 96 << 10;
/// The bytes of weights that stay in the first-level cache.
const NEAR_BYTES: usize = 16 << 10;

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
    let (inputs, weights) = (problem.group_in(), job.packed(|| pack(job))?);
    let chunks = Chunk::all(problem, &weights);
    let pixels = output.len() / problem.out_channels;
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
        let windows = Gathered { data: patch.data, rows: pixels, columns: &runs };
        vectorized!(simd => multiply(simd, windows, len, &chunks, &mut piece.output));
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

/// Up to [`OUTPUTS`] output channels of one group.
struct Chunk<'a, T> {
    first_input: usize,
    outputs: Range<usize>,
    weights: &'a [T],
}

impl<'a, T> Chunk<'a, T> {
    fn all(problem: &Problem, packed: &'a [T]) -> Vec<Self> {
        let (inputs, outputs) = (problem.group_in(), problem.group_out());
        let in_group = outputs.div_ceil(OUTPUTS);
        let chunk = |(index, weights)| {
            let (group, first) = (index / in_group, index % in_group * OUTPUTS);
            let outputs = group * outputs + first..group * outputs + outputs.min(first + OUTPUTS);
            Self { first_input: group * inputs, outputs, weights }
        };
        packed.chunks(packed.len() / (problem.groups * in_group)).enumerate().map(chunk).collect()
    }
}

/// Writes every chunk's results for some windows. Each element of those starts a run of `len` terms.
#[inline(always)]
fn multiply<T: Float, S: Simd<T>>(
    simd: S,
    windows: Gathered<'_, T>,
    len: usize,
    chunks: &[Chunk<'_, T>],
    out: &mut Output<'_, T>,
) {
    let Gathered { data, rows: pixels, columns: runs } = windows;
    let weights = runs.len() * len.next_multiple_of(S::LANES) * OUTPUTS;
    windows.assert_inside(len + chunks.iter().fold(0, |last, chunk| chunk.first_input.max(last)));
    assert!(chunks.iter().all(|chunk| chunk.weights.len() == weights));
    // Taking each tile through all the chunks reads the patch in order, but rereads the weights.
    let are_near = chunks.len() * weights * size_of::<T>() <= NEAR_BYTES;
    for chunks in chunks.chunks(if are_near { chunks.len() } else { 1 }) {
        for top in (0..pixels.len()).step_by(PIXELS) {
            let rows = [top, top + 1, top + 2].map(|row| row.min(pixels.len() - 1));
            let starts = rows.map(|row| data.as_ptr().wrapping_add(pixels[row]));
            for chunk in chunks {
                // SAFETY: the assertions cover every run of every window, and the weights.
                let sums = unsafe { sums(simd, starts, runs, len, chunk) };
                let totals =
                    [totals::<T, S>(sums[0]), totals::<T, S>(sums[1]), totals::<T, S>(sums[2])];
                macro_rules! store {
                    ($len:literal) => {
                        for (row, totals) in rows.into_iter().zip(&totals) {
                            out.row(row)[chunk.outputs.start..][..$len]
                                .copy_from_slice(&totals[..$len]);
                        }
                    };
                }
                // A copy of unknown length would be a call.
                match chunk.outputs.len() {
                    1 => store!(1),
                    2 => store!(2),
                    3 => store!(3),
                    _ => store!(4),
                }
            }
        }
    }
}

/// Multiplies a tile's windows by a chunk's weights, and sums lane by lane.
///
/// # Safety
///
/// `len` terms must be readable at `start + chunk.first_input + run`, for every start and run. The
/// chunk must have the weights for that many.
#[inline(always)]
unsafe fn sums<T: Float, S: Simd<T>>(
    simd: S,
    starts: [*const T; PIXELS],
    runs: &[usize],
    len: usize,
    chunk: &Chunk<'_, T>,
) -> [[S::Vector; OUTPUTS]; PIXELS] {
    let (mut sums, mut weights) = ([[simd.zero(); OUTPUTS]; PIXELS], chunk.weights.as_ptr());
    macro_rules! add {
        (|$start:ident| $load:expr) => {
            let mut terms = [simd.zero(); PIXELS];
            for (terms, $start) in terms.iter_mut().zip(starts) {
                // SAFETY: the caller guarantees the run.
                *terms = unsafe { $load };
            }
            for output in 0..OUTPUTS {
                // SAFETY: the caller guarantees the weights.
                let weight = unsafe { simd.read(weights) };
                weights = weights.wrapping_add(S::LANES);
                for (sums, terms) in sums.iter_mut().zip(&terms) {
                    sums[output] = terms.mul_add(weight, sums[output]);
                }
            }
        };
    }
    let (vectors, tail) = (len / S::LANES, len % S::LANES);
    for &run in runs {
        let mut at = chunk.first_input + run;
        for _ in 0..vectors {
            add!(|start| simd.read(start.add(at)));
            at += S::LANES;
        }
        if tail > 0 {
            add!(|start| simd.read_some(start.add(at), tail));
        }
    }
    sums
}

/// Returns the total of each vector's lanes.
#[inline(always)]
fn totals<T: Float, S: Simd<T>>([a, b, c, d]: [S::Vector; OUTPUTS]) -> [T; OUTPUTS] {
    if S::LANES < OUTPUTS {
        return [a.total(), b.total(), c.total(), d.total()];
    }
    let ((ac, more_ac), (bd, more_bd)) = (a.interleave(c), b.interleave(d));
    let (abcd, more_abcd) = (ac + more_ac).interleave(bd + more_bd);
    let (folded, mut totals) = (abcd + more_abcd, [-T::ZERO; OUTPUTS]);
    for lanes in folded.lanes().as_chunks::<OUTPUTS>().0 {
        for (total, &lane) in totals.iter_mut().zip(lanes) {
            *total += lane;
        }
    }
    totals
}
