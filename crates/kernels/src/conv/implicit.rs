//! The forward pass and the input gradient as implicit GEMM, for any convolution.
//!
//! Each destination pixel is a row of the product, and each (tap, channel) a term of its sum. The
//! matrix of patches is never built: the micro-kernel gathers it from the image through offsets.

use std::ops::Range;

use super::patch::{Images, Spacing, signed};
use super::route::{Phase, Route, Tap};
use super::{Algorithm, Job, Pass};
use crate::block::{Block, Extent, even_blocks, lattice, pitches};
use crate::gemm::{Ahead, Gathered, Onto, Packing, Piece, multiples, multiply};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The bytes of source and destination pixels in a block, which share the second-level cache with
/// a block of weights.
const BLOCK_BYTES: usize = 96 << 10;
/// The fewest pixels in a block that justify reading the weights: from the second-level cache, and
/// from beyond it.
const MIN_BLOCK_PIXELS: [usize; 2] = [48, 96];
const NEAR_BYTES: usize = 512 << 10;

pub(super) fn convolve<T: Float>(job: &Job<'_, T>, destination: &mut [T]) -> Result<()> {
    let Job { problem, pass, .. } = *job;
    let (routes, extent) = Route::of(problem, pass);
    let [_, height, width] = problem.axes.map(|axis| axis.size);
    let order = phases(&routes)
        .flat_map(taps)
        .map(|[d, h, w]| (d.index * height + h.index) * width + w.index);
    let order: Vec<_> = order.collect();
    let ([terms, width], weights) = (problem.group_channels(pass), job.filter.weights());
    let precision = problem.precision_of::<T>(pass, job.algorithm);
    let packing = Packing::new::<T>(order.len() * terms, width).at(precision);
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
    tables: Tables,
}

/// The offsets of one product: of its pixels and its terms in the source, and of its pixels in the
/// destination.
#[derive(Default)]
struct Tables {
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
        let least = phases * MIN_BLOCK_PIXELS[usize::from(size_of_val(self.weights) > NEAR_BYTES)];
        let cached = (BLOCK_BYTES / pixel_bytes).max(2 * least);
        let threads = threads::count().min(tasks);
        let blocks = even_blocks(extent, (pixels / tasks).clamp(least, cached), threads);

        // If there are too few blocks to occupy the threads, they are split across the channels as
        // well.
        let unit = self.job.problem.channel_unit::<T>(self.packing.width);
        let mut pieces = self.job.output(destination).grid(
            blocks.iter().map(|block| block.pixels.clone()),
            split(channels, unit, tasks.div_ceil(blocks.len())),
        );
        // A task takes consecutive pieces, so that each piece can prefetch the source of the next.
        let shares = threads::split_mut(&mut pieces, threads);
        let runs =
            Vec::from_iter(shares.flat_map(|share| threads::split_mut(share, tasks / threads)));
        threads::try_for_each(runs.into_iter(), |scratch: &mut Scratch<T>, pieces| {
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
                match self.job.algorithm {
                    Algorithm::Taps => self.by_taps(&blocks[band], piece, &mut scratch.tables),
                    _ => self.by_patches(&blocks[band], piece, &mut ahead, scratch)?,
                }
                Ok(())
            })
        })
    }

    /// Returns the range of source positions that a block reads along each axis.
    fn spans(&self, block: &Block) -> [Range<isize>; 4] {
        let [d, h, w] = [0, 1, 2].map(|a| self.routes[a].span(&block.ranges[a + 1]));
        [signed(&block.ranges[0]), d, h, w]
    }

    /// Returns the groups that some of the destination's channels belong to.
    fn groups(&self, channels: &Range<usize>) -> Range<usize> {
        channels.start / self.packing.width..channels.end.div_ceil(self.packing.width)
    }

    /// Computes a piece with one product for each phase, from a patch that has its padding.
    fn by_patches(
        &self,
        block: &Block,
        piece: &mut Piece<'_, T>,
        ahead: &mut Ahead,
        Scratch { patch, tables }: &mut Scratch<T>,
    ) -> Result<()> {
        let (routes, spans, groups) =
            (&self.routes, self.spans(block), self.groups(&piece.columns));
        let terms = self.source.channels / self.job.problem.groups;
        let patch = self.source.patch(
            &spans,
            groups.start * terms..groups.end * terms,
            Spacing::Any,
            patch,
        )?;
        ahead.spread_over(groups.len());

        let mut depth = 0..0;
        for phase in phases(routes) {
            depth = depth.end..depth.end + taps(phase).count() * terms;
            let members = [0, 1, 2].map(|a| routes[a].members(phase[a], &block.ranges[a + 1]));
            if members.iter().any(Range::is_empty) {
                continue;
            }
            self.tabulate(block, phase, &members, patch.pitches, tables);
            if depth.is_empty() {
                // No tap reaches this phase of an input gradient.
                tables.places.iter().for_each(|&place| piece.output.row(place).fill(T::ZERO));
                continue;
            }
            tables.terms.clear();
            for tap in taps(phase) {
                let along = |a: usize| {
                    let position = (members[a].start * routes[a].stride) as isize + tap[a].offset;
                    (position - spans[a + 1].start) as usize * patch.pitches[a + 1]
                };
                let first = along(0) + along(1) + along(2);
                tables.terms.extend(first..first + terms);
            }
            self.multiply(patch.data, tables, depth.clone(), Onto::Zero, piece, ahead);
        }
        Ok(())
    }

    /// Computes a piece with one product for each tap, from the source where it lies.
    fn by_taps(&self, block: &Block, piece: &mut Piece<'_, T>, tables: &mut Tables) {
        let (routes, Images { data, extent, channels }) = (&self.routes, self.source);
        let (from, terms) = (pitches(extent, channels), channels / self.job.problem.groups);
        let first = block.ranges[0].start * from[0] + self.groups(&piece.columns).start * terms;
        (0..piece.output.rows()).for_each(|row| piece.output.row(row).fill(T::ZERO));
        multiples(&mut tables.terms, terms, 1);

        let all = phases(routes).flat_map(|phase| taps(phase).map(move |tap| (phase, tap)));
        for (index, (phase, tap)) in all.enumerate() {
            let members = [0, 1, 2].map(|a| {
                let members = routes[a].members(phase[a], &block.ranges[a + 1]);
                routes[a].inside(members, tap[a], extent[a + 1])
            });
            if members.iter().any(Range::is_empty) {
                continue;
            }
            self.tabulate(block, phase, &members, from, tables);
            let along = |a: usize| {
                (members[a].start * routes[a].stride).wrapping_add_signed(tap[a].offset)
                    * from[a + 1]
            };
            let (data, depth) = (
                &data[first + along(0) + along(1) + along(2)..],
                index * terms..(index + 1) * terms,
            );
            self.multiply(data, tables, depth, Onto::Output, piece, &mut Ahead::default());
        }
        piece.output.apply_epilogue();
    }

    /// Tabulates some pixels of one phase of a block, whose source has these pitches.
    fn tabulate(
        &self,
        block: &Block,
        phase: [&Phase; 3],
        members: &[Range<usize>; 3],
        from: [usize; 4],
        tables: &mut Tables,
    ) {
        let [images, ranges @ ..] = &block.ranges;
        let to = pitches(block.ranges.clone().map(|range| range.len()), 1);
        let counts = [images.len(), members[0].len(), members[1].len(), members[2].len()];
        let (mut source_steps, mut steps, mut first_place) = (from, to, 0);
        for (a, route) in self.routes.iter().enumerate() {
            // A step can only overflow on an axis with one pixel, where it is never used.
            source_steps[a + 1] = from[a + 1].saturating_mul(route.stride);
            steps[a + 1] = to[a + 1].saturating_mul(route.period);
            let first = phase[a].remainder + members[a].start * route.period;
            first_place += (first - ranges[a].start) * to[a + 1];
        }
        lattice(&mut tables.pixels, 0, counts, source_steps);
        lattice(&mut tables.places, first_place, counts, steps);
    }

    /// Multiplies the tabulated pixels by some rows of the weights, for each of a piece's groups.
    /// `source` starts at the first of those. A product onto zero is whole, and gets the epilogue.
    fn multiply(
        &self,
        source: &[T],
        tables: &Tables,
        depth: Range<usize>,
        onto: Onto,
        piece: &mut Piece<'_, T>,
        ahead: &mut Ahead,
    ) {
        let Piece { columns, output, .. } = piece;
        let terms = self.source.channels / self.job.problem.groups;
        let places = (tables.places.len() < output.rows()).then_some(&tables.places[..]);
        for (index, group) in self.groups(columns).enumerate() {
            let first = group * self.packing.width;
            let in_group = columns.start.max(first)..columns.end.min(first + self.packing.width);
            let left = Gathered {
                data: &source[index * terms..],
                rows: &tables.pixels,
                columns: &tables.terms,
            };
            let right = self.packing.view(&self.weights[group * self.packing.len()..]);
            let right = right.part(depth.clone(), in_group.start - first..in_group.end - first);
            let to = output.part(
                0..output.rows(),
                in_group.start - columns.start..in_group.end - columns.start,
            );
            multiply(left, right, onto, to.with_epilogue_if(onto == Onto::Zero), places, ahead);
        }
    }
}
