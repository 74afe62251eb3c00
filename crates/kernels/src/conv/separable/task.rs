//! One task's way through the layers, a few lines at a time.

use std::ops::Range;
use std::sync::Arc;

use super::strip::{Band, Line, padded_width};
use crate::block::lattice;
use crate::conv::Problem;
use crate::error::volume;
use crate::gemm::{Ahead, Gathered, Matrix, Onto, Output, Packing, multiples, multiply, stretch};
use crate::threads::split;
use crate::{Buffer, Epilogue, Result};

/// The bytes of expanded and of filtered pixels that a task holds: half of a small second-level cache.
const HELD_BYTES: usize = 256 << 10;

/// A layer whose weights are packed as a matrix, with a column for each output channel.
pub(super) struct Packed<'a> {
    pub(super) packing: Packing,
    pub(super) weights: Arc<Buffer<f32>>,
    pub(super) epilogue: Epilogue<'a, f32>,
}

impl Packed<'_> {
    /// The epilogue of the channels from `first` on, without any residual.
    fn epilogue_from(&self, first: usize) -> Epilogue<'_, f32> {
        Epilogue {
            bias: self.epilogue.bias.map(|bias| &bias[first..]),
            residual: None,
            ..self.epilogue
        }
    }
}

pub(super) struct Layers<'a> {
    pub(super) input: &'a [f32],
    /// The depthwise layer's sizes.
    pub(super) problem: &'a Problem,
    /// The channels that are expanded and filtered together. They are whole panels.
    pub(super) chunk: usize,
    pub(super) expand: Option<Packed<'a>>,
    pub(super) depthwise: Packed<'a>,
    pub(super) project: Option<Packed<'a>>,
}

#[derive(Default)]
pub(super) struct Scratch {
    /// One chunk, as `[line][padded pixel][channel]`.
    expanded: Buffer<f32>,
    /// For each chunk, its last expanded lines, which the next output lines read too.
    carried: Buffer<f32>,
    /// `[chunk][pixel][channel]`.
    filtered: Buffer<f32>,
    tables: Tables,
}

/// The offsets of one band, which serve all of its chunks.
#[derive(Default)]
struct Tables {
    /// The rows and the terms of the expansion, and then of the projection.
    pixels: Vec<usize>,
    terms: Vec<usize>,
    /// Where each expanded pixel goes.
    places: Vec<usize>,
    lines: Vec<Line>,
}

impl Layers<'_> {
    /// Computes some lines, which are counted over all images, from some of the depthwise layer's channels.
    pub(super) fn run(
        &self,
        lines: Range<usize>,
        channels: Range<usize>,
        mut output: Output<'_, f32>,
        Scratch { expanded, carried, filtered, tables }: &mut Scratch,
    ) -> Result<()> {
        let ([_, height, width], chunk) = (self.problem.axes, self.chunk);
        let chunks = split(channels.len(), chunk, usize::MAX);
        let chunks = chunks.map(|local| channels.start + local.start..channels.start + local.end);
        let line_len = padded_width(width) * chunk;
        let held_chunks = if self.project.is_some() { chunks.len() } else { 1 };
        let line_bytes = 4 * (height.stride * line_len + held_chunks * width.output * chunk);
        let most_lines = (HELD_BYTES / line_bytes).clamp(1, height.output.min(lines.len()));
        let overlap = height.span(&(0..1)).len().saturating_sub(height.stride).min(height.input);
        let most_sources = height.span(&(0..most_lines)).len().min(height.input);
        let expanded = expanded.resized(volume(&[most_sources, line_len])?)?;
        // Only the padding is never written, and any lanes that the first chunk lacks.
        for line in expanded.chunks_mut(line_len) {
            let written = if channels.len() < chunk { 0 } else { width.input };
            line[..width.before * chunk].fill(0.0);
            line[(width.before + written) * chunk..].fill(0.0);
        }
        let carries =
            usize::from(self.expand.is_some() && most_lines < height.output.min(lines.len()));
        let carried = carried.resized(volume(&[carries * chunks.len(), overlap, line_len])?)?;

        for image in lines.start / height.output..lines.end.div_ceil(height.output) {
            let top = image * height.output;
            let all = lines.start.max(top) - top..lines.end.min(top + height.output) - top;
            let mut ready = 0;
            for band in split(all.len(), 1, all.len().div_ceil(most_lines)) {
                let band = all.start + band.start..all.start + band.end;
                let (sources, pixels) = (self.sources(&band), band.len() * width.output);
                let kept = if band.end < all.end && carries > 0 {
                    sources.end.saturating_sub(self.sources(&(band.end..all.end)).start)
                } else {
                    0
                };
                let filtered = filtered.resized(held_chunks * pixels * chunk)?;
                let first = (top + band.start - lines.start) * width.output;
                let mut output = output.part(first..first + pixels, 0..output.columns());
                let fresh = image * height.input + sources.start + ready
                    ..image * height.input + sources.end;
                self.tabulate(&band, fresh.len(), tables);

                for (index, local) in chunks.clone().enumerate() {
                    let carried = &mut carried[index * carries * overlap * line_len..];
                    let (old, new) = expanded.split_at_mut(ready * line_len);
                    old.copy_from_slice(&carried[..old.len()]);
                    self.expand(fresh.clone(), local.clone(), &channels, new, tables);
                    let tail =
                        &expanded[(sources.len() - kept) * line_len..sources.len() * line_len];
                    carried[..tail.len()].copy_from_slice(tail);

                    let filtered =
                        &mut filtered[index % held_chunks * pixels * chunk..][..pixels * chunk];
                    self.filter(&tables.lines, local.clone(), expanded, filtered);
                    if self.project.is_none() {
                        let columns = local.start - channels.start..local.end - channels.start;
                        output.part(0..pixels, columns).copy_from(filtered, chunk);
                    }
                }
                self.project(filtered, &channels, output, tables);
                ready = kept;
            }
        }
        Ok(())
    }

    /// Returns the lines of an image that some of its output lines read.
    fn sources(&self, band: &Range<usize>) -> Range<usize> {
        let height = self.problem.axes[1];
        let (span, clip) =
            (height.span(band), |at: isize| at.clamp(0, height.input as isize) as usize);
        clip(span.start)..clip(span.end)
    }

    /// Fills the tables for some output lines, which read `fresh` lines that have yet to be expanded.
    fn tabulate(&self, band: &Range<usize>, fresh: usize, tables: &mut Tables) {
        let ([_, height, width], top) = (self.problem.axes, self.sources(band).start);
        if let Some(Packed { packing, .. }) = &self.expand {
            multiples(&mut tables.pixels, fresh * width.input, packing.depth);
            multiples(&mut tables.terms, packing.depth, 1);
            let steps = [0, 0, padded_width(width), 1];
            lattice(&mut tables.places, width.before, [1, 1, fresh, width.input], steps);
        }
        tables.lines.clear();
        tables.lines.extend(band.clone().map(|line| {
            let rows = height.taps(line, 0..height.input as isize);
            let first =
                if rows.is_empty() { 0 } else { height.source(line, rows.start) as usize - top };
            Line { start: first * padded_width(width) * self.chunk, rows }
        }));
    }

    /// Writes one chunk of some input lines between their padding. `all` is the task's channels.
    fn expand(
        &self,
        lines: Range<usize>,
        channels: Range<usize>,
        all: &Range<usize>,
        expanded: &mut [f32],
        tables: &Tables,
    ) {
        let (width, chunk) = (self.problem.axes[2], self.chunk);
        let Some(layer @ Packed { packing, weights, .. }) = &self.expand else {
            for (line, to) in lines.zip(expanded.chunks_mut(padded_width(width) * chunk)) {
                let from = &self.input[line * width.input * self.problem.groups + channels.start..];
                Matrix::with_pitch(from, width.input, channels.len(), self.problem.groups)
                    .copy_to(&mut to[width.before * chunk..], chunk);
            }
            return;
        };
        let next = match &self.project {
            Some(Packed { packing, weights, .. }) if channels.end == all.end => {
                stretch(weights, packing.offset(all.start, 0), packing.offset(all.len(), 0))
            }
            _ => stretch(weights, packing.offset(0, channels.end), packing.offset(0, chunk)),
        };
        let data = &self.input[lines.start * width.input * packing.depth..];
        let pixels = Gathered { data, rows: &tables.pixels, columns: &tables.terms };
        let epilogue = layer.epilogue_from(channels.start);
        let to = Output::with_epilogue(expanded, chunk, &epilogue);
        let (rows, panels) =
            (to.rows(), packing.view(weights).part(0..packing.depth, channels.clone()));
        let to = to.into_part(0..rows, 0..channels.len());
        multiply(pixels, panels, Onto::Zero, to, Some(&tables.places), &mut Ahead::new([next]));
    }

    /// Writes one chunk of some output lines. `expanded` starts at the first line that they read.
    fn filter(
        &self,
        lines: &[Line],
        channels: Range<usize>,
        expanded: &[f32],
        filtered: &mut [f32],
    ) {
        let ([_, height, width], chunk) = (self.problem.axes, self.chunk);
        let Packed { packing, weights, epilogue } = &self.depthwise;
        for panel in split(channels.len(), packing.pitch, usize::MAX) {
            let band = Band {
                width,
                lines,
                source: &expanded[panel.start..],
                line_step: height.dilation * padded_width(width) * chunk,
                weights: &weights[packing.offset(0, channels.start + panel.start)..],
                weight_step: packing.pitch,
                channels: panel.len(),
                bias: epilogue.bias.map(|bias| &bias[channels.start + panel.start..]),
                bounds: epilogue.bounds(),
            };
            band.filter(&mut filtered[panel.start..]);
        }
        let (epilogue, pixels) =
            (self.depthwise.epilogue_from(channels.start), filtered.len() / chunk);
        Output::with_epilogue(filtered, chunk, &epilogue)
            .into_part(0..pixels, 0..channels.len())
            .activate(0..pixels);
    }

    /// Multiplies the filtered pixels by their channels' part of the projection, if there is one.
    fn project(
        &self,
        filtered: &[f32],
        channels: &Range<usize>,
        output: Output<'_, f32>,
        tables: &mut Tables,
    ) {
        let Some(Packed { packing, weights, .. }) = &self.project else { return };
        let (pixels, chunk) = (output.rows(), self.chunk);
        let counts = [1, 1, channels.len().div_ceil(chunk), chunk];
        let filtered = Gathered {
            data: filtered,
            rows: multiples(&mut tables.pixels, pixels, chunk),
            columns: &lattice(&mut tables.terms, 0, counts, [0, 0, pixels * chunk, 1])
                [..channels.len()],
        };
        let panels = packing.view(weights).part(channels.clone(), 0..packing.width).far();
        multiply(filtered, panels, Onto::Zero, output, None, &mut Ahead::default());
    }
}
