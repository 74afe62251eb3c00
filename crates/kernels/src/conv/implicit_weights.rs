//! The weight gradient as implicit GEMM, for any convolution.
//!
//! Each (tap, input channel) is a row of the product and each output pixel a term of its sum, so
//! the left operand is the forward pass's matrix of patches with its two offset tables swapped.

use super::Problem;
use super::patch::signed;
use crate::block::{Block, blocks, lattice};
use crate::error::volume;
use crate::gemm::{
    BLOCK_DEPTH, Gathered, Matrix, Onto, Output, Panels, Piece, TILE_ROWS, multiply, panel_width,
};
use crate::reduce::{Reduction, reduce};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The elements of partial gradients that are worth holding so that more threads have work.
const MAX_PARTIAL_SUMS: usize = 1 << 19;

#[derive(Default)]
struct Scratch<T> {
    patch: Buffer<T>,
    panels: Buffer<T>,
    taps: Vec<usize>,
    pixels: Vec<usize>,
}

pub(super) fn weight_gradient<T: Float>(
    problem: &Problem,
    input: &[T],
    output_grad: &[T],
    weight_grad: &mut [T],
) -> Result<()> {
    let blocks = blocks(problem.output_extent(), BLOCK_DEPTH / 2);
    let (len, channels) = (weight_grad.len(), problem.out_channels);
    let tasks = threads::tasks_for(problem.multiplies());

    // Small gradients are summed in several copies, each over some of the pixels. Large ones are
    // cut up instead, and each piece visits every pixel.
    let shares: Vec<_> = split(blocks.len(), 1, tasks.min(MAX_PARTIAL_SUMS / len)).collect();
    let unit = if problem.groups > 1 { problem.group_out() } else { panel_width::<T>() };
    let columns = split(channels, unit, tasks.div_ceil(shares.len()));
    let rows = split(len / channels, TILE_ROWS, tasks.div_ceil(shares.len() * columns.len()));
    let sum_into = |copies: &mut [T]| {
        let mut pieces = Vec::new();
        for (share, copy) in shares.iter().zip(copies.chunks_mut(len)) {
            let grid = Output::new(copy, channels).grid(rows.clone(), columns.clone());
            pieces.extend(grid.into_iter().map(|piece| (&blocks[share.clone()], piece)));
        }
        threads::try_for_each(pieces.into_iter(), |scratch, (blocks, mut piece)| {
            blocks.iter().enumerate().try_for_each(|(index, block)| {
                let onto = if index == 0 { Onto::Zero } else { Onto::Output };
                add_block(problem, [input, output_grad], block, onto, &mut piece, scratch)
            })
        })
    };
    if shares.len() == 1 {
        return sum_into(weight_grad);
    }
    let mut copies = Buffer::new(volume(&[shares.len(), len])?)?;
    sum_into(&mut copies)?;
    reduce(Reduction::Sum, &copies, [1, shares.len(), len], weight_grad)
}

/// Adds what one block of output pixels contributes to a piece of the gradient.
fn add_block<T: Float>(
    problem: &Problem,
    [input, output_grad]: [&[T]; 2],
    block: &Block,
    onto: Onto<'_, T>,
    piece: &mut Piece<'_, T>,
    scratch: &mut Scratch<T>,
) -> Result<()> {
    let Piece { rows, columns, output, .. } = piece;
    let (group_in, group_out) = (problem.group_in(), problem.group_out());
    let groups = columns.start / group_out..columns.end.div_ceil(group_out);
    let ([d, h, w], ranges) = (problem.axes, &block.ranges);
    let spans = [signed(&ranges[0]), d.span(&ranges[1]), h.span(&ranges[2]), w.span(&ranges[3])];
    let channels = groups.start * group_in..groups.end * group_in;
    let patch = problem.input(input).patch(&spans, channels, &mut scratch.patch)?;

    let [image, plane, line, pixel] = patch.pitches;
    let steps = [d.dilation * plane, h.dilation * line, w.dilation * pixel, 1];
    let taps = lattice(&mut scratch.taps, 0, [d.size, h.size, w.size, group_in], steps);
    // A stride is only out of range on an axis with one pixel, where it is never taken.
    let steps = [(1, image), (d.stride, plane), (h.stride, line), (w.stride, pixel)];
    let steps = steps.map(|(stride, pitch)| pitch.saturating_mul(stride));
    let pixels = lattice(&mut scratch.pixels, 0, ranges.clone().map(|r| r.len()), steps);

    let all = problem.out_channels;
    let output_grad = Matrix::with_pitch(output_grad, output_grad.len() / all, all, all);
    for group in groups.clone() {
        let own = columns.start.max(group * group_out)..columns.end.min((group + 1) * group_out);
        let data = &patch.data[(group - groups.start) * group_in..];
        multiply(
            Gathered { data, rows: &taps[rows.clone()], columns: pixels },
            Panels::pack(
                output_grad.block(block.pixels.clone(), own.clone()),
                &mut scratch.panels,
            )?,
            onto,
            output.part(0..rows.len(), own.start - columns.start..own.end - columns.start),
            None,
        );
    }
    Ok(())
}
