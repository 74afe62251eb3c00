//! The weight gradient as implicit GEMM, for any convolution.
//!
//! Each (tap, input channel) is a row of the product and each output pixel a term of its sum, so
//! the left operand is the forward pass's matrix of patches with its two offset tables swapped.

use super::patch::{Spacing, signed};
use super::{Algorithm, Pass, Problem};
use crate::block::{Block, blocks};
use crate::gemm::{
    Ahead, Gathered, Onto, Output, Panels, Piece, TILE_ROWS, multiples, multiply, multiply_lanewise,
};
use crate::reduce::sum_of_shares;
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The number of output pixels whose gradients are packed at a time. A product reads a cache line of
/// each, unless they have very few channels, and then takes only as many as stay in the first-level cache.
const BLOCK_PIXELS: [usize; 2] = [256, 112];
/// The most elements of partial gradients to allocate in order to give more threads work.
const MAX_PARTIAL_SUMS: usize = 1 << 19;

#[derive(Default)]
struct Scratch<T> {
    patch: Buffer<T>,
    picked: Buffer<T>,
    panels: Buffer<T>,
    taps: Vec<usize>,
    pixels: Vec<usize>,
}

pub(super) fn weight_gradient<T: Float>(
    problem: &Problem,
    algorithm: Algorithm,
    images: [&[T]; 2],
    weight_grad: &mut [T],
) -> Result<()> {
    let blocks = blocks(problem.output_extent(), BLOCK_PIXELS[usize::from(problem.group_in() > 4)]);
    let (len, channels) = (weight_grad.len(), problem.out_channels);
    let tasks = threads::tasks_for(problem.multiplies());

    // Small gradients are summed in several copies, each over some of the pixels. Large ones are
    // cut up instead, and each piece visits every pixel.
    let (threads, affordable) = (threads::count().min(tasks), tasks.min(MAX_PARTIAL_SUMS / len));
    let copies = threads::fitting(affordable, threads);
    let shares = Vec::from_iter(split(blocks.len(), 1, copies));
    // Each piece copies its groups' patches, so a group is cut by rows, which then serve all its columns.
    let unit =
        if problem.groups == 1 { channels } else { problem.channel_unit::<T>(problem.group_out()) };
    let columns = split(channels, unit, tasks.div_ceil(shares.len()));
    let rows = split(len / channels, TILE_ROWS, threads.div_ceil(shares.len() * columns.len()));
    sum_of_shares(shares.len(), weight_grad, |copies| {
        let mut pieces = Vec::new();
        for (share, copy) in shares.iter().zip(copies.chunks_mut(len)) {
            let grid = Output::new(copy, channels).grid(rows.clone(), columns.clone());
            pieces.extend(grid.into_iter().map(|piece| (&blocks[share.clone()], piece)));
        }
        threads::try_for_each(pieces.into_iter(), |scratch, (blocks, mut piece)| {
            blocks.iter().enumerate().try_for_each(|(index, block)| {
                let onto = if index == 0 { Onto::Zero } else { Onto::Output };
                let next = blocks.get(index + 1).map(|next| {
                    let pixels = next.ranges.each_ref().map(signed);
                    let [x, dy] = [problem.input(images[0]), problem.output(images[1])];
                    Ahead::new([x.stretch(&problem.spans(next)), dy.stretch(&pixels)])
                });
                let to = (onto, &mut piece, &mut next.unwrap_or_default());
                add_block(problem, algorithm, images, block, to, scratch)
            })
        })
    })
}

/// Adds what one block of output pixels contributes to a piece of the gradient.
fn add_block<T: Float>(
    problem: &Problem,
    algorithm: Algorithm,
    [input, output_grad]: [&[T]; 2],
    block: &Block,
    (onto, piece, ahead): (Onto, &mut Piece<'_, T>, &mut Ahead),
    scratch: &mut Scratch<T>,
) -> Result<()> {
    let Piece { rows, columns, output, .. } = piece;
    let (group_in, group_out) = (problem.group_in(), problem.group_out());
    let groups = columns.start / group_out..columns.end.div_ceil(group_out);
    let channels = groups.start * group_in..groups.end * group_in;
    let depthwise = algorithm == Algorithm::Depthwise;
    let spacing = if depthwise { Spacing::Vectors } else { Spacing::Staggered };
    let patch = problem.input(input).patch(
        &problem.spans(block),
        channels.clone(),
        if problem.taps() == 1 && !depthwise { Spacing::Any } else { spacing },
        &mut scratch.patch,
    )?;

    problem.tabulate_windows(
        block,
        patch.pitches,
        group_in,
        [&mut scratch.pixels, &mut scratch.taps],
    );
    let (pixels, taps) = (&scratch.pixels, &scratch.taps);

    let output_grad = problem.output(output_grad).as_matrix();
    if depthwise {
        let patches = Gathered { data: patch.data, rows: &taps[rows.clone()], columns: pixels };
        let all = output.part(0..rows.len(), 0..columns.len());
        multiply_lanewise(
            patches,
            output_grad.block(block.pixels.clone(), columns.clone()),
            onto,
            all,
            ahead,
        );
        return Ok(());
    }
    // With a stride, one tap reads few of the patch's pixels, so only those are copied.
    let (mut data, pitch) = (patch.data, spacing.of::<T>(channels.len()));
    if problem.taps() == 1 {
        let picked = scratch.picked.resized(pixels.len() * pitch)?;
        for (to, &pixel) in picked.chunks_mut(pitch).zip(pixels) {
            to[..channels.len()].copy_from_slice(&data[pixel..][..channels.len()]);
        }
        data = picked;
        multiples(&mut scratch.pixels, block.pixels.len(), pitch);
    }
    ahead.spread_over(groups.len());
    for group in groups.clone() {
        let in_group =
            columns.start.max(group * group_out)..columns.end.min((group + 1) * group_out);
        let data = &data[(group - groups.start) * group_in..];
        multiply(
            Gathered { data, rows: &taps[rows.clone()], columns: &scratch.pixels },
            Panels::pack(
                output_grad.block(block.pixels.clone(), in_group.clone()),
                problem.precision_of::<T>(Pass::WeightGradient, algorithm),
                &mut scratch.panels,
            )?,
            onto,
            output
                .part(0..rows.len(), in_group.start - columns.start..in_group.end - columns.start),
            None,
            ahead,
        );
    }
    Ok(())
}
