//! The forward pass and the input gradient as implicit GEMM, for any convolution.
//!
//! Each destination pixel is a row of the product, and each (tap, channel) a term of its sum. The
//! matrix of patches is never built: the micro-kernel gathers it from the image through offsets.

use std::ops::Range;

use super::patch::{Images, signed};
use super::route::{Phase, Route, Tap};
use super::{Job, Pass};
use crate::block::{Block, Extent, blocks, lattice, pitches};
use crate::gemm::{Ahead, Gathered, Onto, Packing, Piece, multiply};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The bytes of source and destination pixels in a block, which share the second-level cache with
/// a block of weights.
const BLOCK_BYTES: usize = 192 << 10;
/// The fewest pixels in a block that justify fetching the weights into the second-level cache.
const MIN_BLOCK_PIXELS: usize = 96;

pub(super) fn convolve<T: Float>(job: &Job<'_, T>, destination: &mut [T]) -> Result<()> {
    let Job { problem, pass, .. } = *job;
    let (routes, extent) = Route::of(problem, pass);
    let [_, height, width] = problem.axes.map(|axis| axis.size);
    let order = phases(&routes)
        .flat_map(taps)
        .map(|[d, h, w]| (d.index * height + h.index) * width + w.index);
    let order: Vec<_> = order.collect();
    let ([terms, width], weights) = (problem.group_channels(pass), job.filter.weights());
    let packing = Packing::new::<T>(order.len() * terms, width);
    let weights = job.packed(|| {
        packing.pack(problem.groups, |group, columns, panel| {
            for (&tap, rows) in order.iter().zip(panel.chunks_mut(terms * packing.pitch)) {
                let tap = problem.tap(weights, group, tap);
                let tap = if pass == Pass::InputGradient { tap.transposed() } else { tap };
                tap.block(0..terms, columns.clone()).pack_to(rows, packing.pitch);
            }
        })
    })?;
    Convolution { job, routes, source: job.images(), weights: &weights, packing }
        .run(extent, destination)
}

/// Returns the Cartesian product of three slices, with the last varying fastest.
fn triples<T>([d, h, w]: [&[T]; 3]) -> impl Iterator<Item = [&T; 3]> {
    d.iter().flat_map(move |d| h.iter().flat_map(move |h| w.iter().map(move |w| [d, h, w])))
}

fn phases(routes: &[Route; 3]) -> impl Iterator<Item = [&Phase; 3]> {
    triples(routes.each_ref().map(|route| &route.phases[..]))
}

fn taps(phase: [&Phase; 3]) -> impl Iterator<Item = [&Tap; 3]> {
    triples(phase.map(|phase| &phase.taps[..]))
}

struct Convolution<'a, T> {
    job: &'a Job<'a, T>,
    routes: [Route; 3],
    source: Images<'a, T>,
    /// The packed weights: one `[phase][tap][source channel] × destination channel` matrix per
    /// group.
    weights: &'a [T],
    packing: Packing,
}

#[derive(Default)]
struct Scratch<T> {
    patch: Buffer<T>,
    pixels: Vec<usize>,
    terms: Vec<usize>,
    places: Vec<usize>,
}

impl<T: Float> Convolution<'_, T> {
    fn run(&self, extent: Extent, destination: &mut [T]) -> Result<()> {
        let channels = self.job.problem.groups * self.packing.width;
        let pixels: usize = extent.iter().product();
        let tasks = threads::tasks_for(self.job.problem.multiplies());
        let phases = phases(&self.routes).count();
        let pixel_bytes = (self.source.data.len() / pixels + channels) * size_of::<T>();
        let cached = (BLOCK_BYTES / pixel_bytes).max(2 * MIN_BLOCK_PIXELS * phases);
        let blocks = blocks(extent, (pixels / tasks).clamp(MIN_BLOCK_PIXELS * phases, cached));

        // If there are too few blocks to occupy the threads, they are split across the channels as
        // well.
        let unit = self.job.problem.channel_unit::<T>(self.packing.width);
        let mut pieces = self.job.output(destination).grid(
            blocks.iter().map(|block| block.pixels.clone()),
            split(channels, unit, tasks.div_ceil(blocks.len())),
        );
        // A task takes consecutive pieces, so that each piece can prefetch the source of the next.
        let per_task = (pieces.len() / tasks).max(1);
        threads::try_for_each(pieces.chunks_mut(per_task), |scratch, pieces| {
            let source = |band: usize| self.source.stretch(&self.spans(&blocks[band]));
            let (first, last) = (pieces[0].band, pieces[pieces.len() - 1].band);
            pieces.iter_mut().try_for_each(|piece| {
                let band = piece.band;
                let fetched = [
                    (band == first).then(|| source(band)),
                    (band < last).then(|| source(band + 1)),
                ];
                let mut ahead =
                    Ahead::new(fetched.map(|stretch| stretch.unwrap_or([].as_ptr_range())));
                self.piece(&blocks[band], piece, &mut ahead, scratch)
            })
        })
    }

    /// Returns the range of source positions that a block reads along each axis.
    fn spans(&self, block: &Block) -> [Range<isize>; 4] {
        let [d, h, w] = [0, 1, 2].map(|a| self.routes[a].span(&block.ranges[a + 1]));
        [signed(&block.ranges[0]), d, h, w]
    }

    fn piece(
        &self,
        block: &Block,
        piece: &mut Piece<'_, T>,
        ahead: &mut Ahead,
        scratch: &mut Scratch<T>,
    ) -> Result<()> {
        let Piece { columns, output, .. } = piece;
        let ([images, ranges @ ..], routes, spans) =
            (&block.ranges, &self.routes, self.spans(block));
        let terms = self.source.channels / self.job.problem.groups;
        let groups = columns.start / self.packing.width..columns.end.div_ceil(self.packing.width);
        let channels = groups.start * terms..groups.end * terms;
        let patch = self.source.patch(&spans, channels, false, &mut scratch.patch)?;
        let (from, to) = (patch.pitches, pitches(block.ranges.clone().map(|r| r.len()), 1));

        ahead.spread_over(groups.len());

        let mut depth = 0..0;
        for phase in phases(routes) {
            depth = depth.end..depth.end + taps(phase).count() * terms;
            let members = [0, 1, 2].map(|a| routes[a].members(phase[a], &ranges[a]));
            if members.iter().any(Range::is_empty) {
                continue;
            }
            let counts = [images.len(), members[0].len(), members[1].len(), members[2].len()];
            let (mut source_steps, mut steps, mut first_place) = (from, to, 0);
            for (a, route) in routes.iter().enumerate() {
                source_steps[a + 1] *= route.stride.min(spans[a + 1].len());
                steps[a + 1] *= route.period.min(ranges[a].len());
                let first = phase[a].remainder + members[a].start * route.period;
                first_place += (first - ranges[a].start) * to[a + 1];
            }
            let pixels = lattice(&mut scratch.pixels, 0, counts, source_steps);
            let places = (pixels.len() < output.rows())
                .then(|| lattice(&mut scratch.places, first_place, counts, steps));
            if depth.is_empty() {
                // No tap reaches this phase of an input gradient.
                (0..pixels.len())
                    .for_each(|i| output.row(places.map_or(i, |places| places[i])).fill(T::ZERO));
                continue;
            }
            scratch.terms.clear();
            for tap in taps(phase) {
                let along = |a: usize| {
                    let position = (members[a].start * routes[a].stride) as isize + tap[a].offset;
                    (position - spans[a + 1].start) as usize * from[a + 1]
                };
                let first = along(0) + along(1) + along(2);
                scratch.terms.extend(first..first + terms);
            }

            for group in groups.clone() {
                let first = group * self.packing.width;
                let in_group =
                    columns.start.max(first)..columns.end.min(first + self.packing.width);
                let data = &patch.data[(group - groups.start) * terms..];
                multiply(
                    Gathered { data, rows: pixels, columns: &scratch.terms },
                    self.packing
                        .view(&self.weights[group * self.packing.len()..])
                        .part(depth.clone(), in_group.start - first..in_group.end - first),
                    Onto::Zero,
                    output.part(
                        0..output.rows(),
                        in_group.start - columns.start..in_group.end - columns.start,
                    ),
                    places,
                    ahead,
                );
            }
        }
        Ok(())
    }
}
