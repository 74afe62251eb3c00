//! The convolution as implicit GEMM.

use std::ops::Range;

use super::Weights;
use super::finish::{Finisher, Sums};
use super::outliers::{Bounds, Corrections};
use super::source::Source;
use crate::block::{Block, blocks, pitches};
use crate::conv::Problem;
use crate::gemm::{Ahead, DotKernel, Gathered, Output, Piece, stretch};
use crate::threads::{self, split};
use crate::{Buffer, Result};

/// The bytes of a block's patch, and of the weights that all of its rows revisit. Together they fit
/// a small second-level cache.
const PATCH_BYTES: usize = 192 << 10;
const WEIGHT_BYTES: usize = 128 << 10;
/// The fewest pixels in a block that justify fetching the weights.
const MIN_BLOCK_PIXELS: usize = 48;
/// The most sums that are finished at a time. They stay in the first-level cache.
const SUMS: usize = 2048;

#[derive(Default)]
struct Scratch {
    patch: Buffer<i32>,
    sums: Buffer<i32>,
    totals: Buffer<i32>,
    pixels: Vec<usize>,
    terms: Vec<usize>,
    corrections: Corrections,
}

pub(super) fn convolve(
    problem: &Problem,
    source: &Source<'_>,
    (weights, bounds): (&Weights, Option<Bounds>),
    finisher: &Finisher<'_>,
    output: Output<'_, u8>,
) -> Result<()> {
    let (kernel, extent) =
        (bounds.map_or(weights.kernel, |bounds| bounds.kernel), problem.output_extent());
    let (words, packed) =
        (weights.terms / kernel.factors.terms(), weights.panels(bounds.is_some())?);
    // With fewer than eight pixels, reading the weights dominates the time.
    let pixels = output.rows();
    let tasks = threads::tasks_for(problem.multiplies() / pixels / 2 * pixels.max(8));
    let strides: usize = problem.axes.iter().map(|axis| axis.stride).product();
    let cached = (PATCH_BYTES / (4 * words).saturating_mul(strides)).max(1);
    let threads = threads::count().min(tasks);
    let bands = pixels.div_ceil(cached).max(tasks.min(pixels / (4 * MIN_BLOCK_PIXELS)));
    let height =
        pixels.div_ceil(bands.next_multiple_of(threads).min(pixels / MIN_BLOCK_PIXELS).max(1));
    let blocks = blocks(extent, height.next_multiple_of(extent[3].min(height)));

    // Each piece copies its own patch, so channels are only split to occupy the threads.
    let unit = if problem.groups == 1 { kernel.width } else { problem.group_out() };
    let is_even = |pieces: usize| pieces >= 4 * threads || pieces.is_multiple_of(threads);
    let parts = (1..threads).find(|parts| is_even(parts * blocks.len())).unwrap_or(threads);
    let channels = Vec::from_iter(split(problem.out_channels, unit, parts));
    let pieces = output.grid(
        blocks.iter().map(|block| block.pixels.clone()),
        channels.iter().map(|channels| finisher.bytes(channels.clone())),
    );
    let convolution = Convolution {
        problem,
        source,
        kernel,
        bounds,
        packed,
        has_ones: weights.has_ones,
        finisher,
        words,
    };
    threads::try_for_each(pieces.into_iter().enumerate(), |scratch, (index, piece)| {
        let Piece { band, mut output, .. } = piece;
        let (all, outputs) = (&channels[index % channels.len()], problem.group_out());
        (all.start / outputs..all.end.div_ceil(outputs)).try_for_each(|group| {
            let in_group = all.start.max(group * outputs)..all.end.min((group + 1) * outputs);
            let place = finisher.bytes(in_group.start - all.start..in_group.end - all.start);
            let output = output.part(0..output.rows(), place);
            convolution.group(&blocks[band], group, in_group, output, scratch)
        })
    })
}

struct Convolution<'a> {
    problem: &'a Problem,
    source: &'a Source<'a>,
    kernel: DotKernel,
    bounds: Option<Bounds>,
    packed: &'a [u8],
    has_ones: bool,
    finisher: &'a Finisher<'a>,
    /// The words of one group's channels.
    words: usize,
}

impl Convolution<'_> {
    /// Computes some channels of one group, for a block of pixels.
    fn group(
        &self,
        block: &Block,
        group: usize,
        channels: Range<usize>,
        mut output: Output<'_, u8>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Self { problem, kernel, has_ones, finisher, words, .. } = *self;
        let spans = problem.spans(block);
        let inputs = group * problem.group_in()..(group + 1) * problem.group_in();
        let data = self.source.patch(&spans, inputs, words, &mut scratch.patch)?;
        let pitches = pitches(spans.map(|span| span.len()), words);
        problem.tabulate_windows(block, pitches, words, [&mut scratch.pixels, &mut scratch.terms]);
        let (pixels, terms) = (&scratch.pixels, &scratch.terms);
        let corrections = &mut scratch.corrections;
        if let Some(bounds) = self.bounds {
            bounds.enforce(bytemuck::cast_slice_mut(data), &mut corrections.in_patch);
            corrections.distribute(pixels, terms, words, data.len());
        }
        let multiply = |rows: Range<usize>, right: &[u8], sums: &mut [i32], ahead: &mut Ahead| {
            kernel.multiply(
                Gathered { data, rows: &pixels[rows.clone()], columns: terms },
                right,
                sums,
                ahead,
            );
            corrections.apply(rows.start, right, kernel.width, sums, sums.len() / rows.len());
        };

        let panel_bytes = kernel.panel_bytes(terms.len());
        let group_bytes = self.packed.len() / problem.groups;
        let packed = &self.packed[group * group_bytes..][..group_bytes];
        let totals = scratch.totals.resized(usize::from(has_ones) * pixels.len() * kernel.width)?;
        if has_ones {
            multiply(
                0..pixels.len(),
                &packed[group_bytes - panel_bytes..],
                totals,
                &mut Ahead::default(),
            );
        }

        let panels = (WEIGHT_BYTES / panel_bytes).clamp(1, SUMS / kernel.rows / kernel.width);
        let parts = channels.len().div_ceil(panels * kernel.width);
        for local in split(channels.len(), kernel.width, parts) {
            let columns = channels.start + local.start..channels.start + local.end;
            let pitch = local.len().next_multiple_of(kernel.width);
            let first = (columns.start - group * problem.group_out()) / kernel.width * panel_bytes;
            let right = &packed[first..][..pitch / kernel.width * panel_bytes];
            let bands = pixels.len().div_ceil(SUMS / pitch / kernel.rows * kernel.rows);
            let mut ahead = Ahead::new([stretch(packed, first + right.len(), right.len())]);
            ahead.spread_over(bands);
            for rows in split(pixels.len(), kernel.rows, bands) {
                let data = scratch.sums.resized(rows.len() * pitch)?;
                let first_pixel = block.pixels.start + rows.start;
                let mut output = output.part(rows.clone(), finisher.bytes(local.clone()));
                finisher.prefetch(first_pixel, &columns, &mut output);
                multiply(rows.clone(), right, data, &mut ahead);
                let mut sums = Sums { data, pitch, first_pixel, channels: columns.clone() };
                if has_ones {
                    let totals = totals.iter().step_by(kernel.width).skip(rows.start);
                    finisher.remove_weight_zeros(&mut sums, totals.copied());
                }
                finisher.finish(sums, output);
            }
        }
        Ok(())
    }
}
