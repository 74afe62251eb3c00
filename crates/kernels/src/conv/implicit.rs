//! The forward pass and the input gradient as implicit GEMM, for any convolution.
//!
//! Each destination pixel is a row of the product, and each (tap, channel) a term of its sum. The
//! matrix of patches is never built: the micro-kernel gathers it from the image through offsets.
//!
//! The input gradient of a strided convolution falls into *phases*. Pixels whose position has the
//! same remainder by the stride see the same taps, so each phase is an unstrided convolution of the
//! output gradient with some of the taps. The forward pass is the case of one phase.

use std::ops::Range;

use super::Problem;
use super::patch::{Images, signed};
use crate::block::{Block, Extent, blocks, lattice, pitches};
use crate::gemm::{Gathered, Matrix, Onto, Output, Packed, Piece, multiply, panel_width};
use crate::threads::{self, split};
use crate::window::Axis;
use crate::{Buffer, Float, Result};

/// The bytes of source and destination pixels in a block, which share the second-level cache with
/// a block of weights.
const BLOCK_BYTES: usize = 192 << 10;
/// The fewest pixels in a block that repay fetching the weights into that cache.
const MIN_BLOCK_PIXELS: usize = 96;

pub(super) fn forward<T: Float>(
    problem: &Problem,
    input: &[T],
    weights: &[T],
    bias: Option<&[T]>,
    output: &mut [T],
) -> Result<()> {
    let (depth, width) = (problem.taps() * problem.group_in(), problem.group_out());
    let weights = Matrix::with_pitch(weights, depth, problem.out_channels, problem.out_channels);
    let weights = Packed::new([problem.groups, depth, width], |group, columns, panel, pitch| {
        let first = group * width;
        weights.block(0..depth, first + columns.start..first + columns.end).copy_to(panel, pitch);
    })?;
    let routes = problem.axes.map(Route::forward);
    let source = problem.input(input);
    Pass { problem, routes, source, weights, bias, width }.run(problem.output_extent(), output)
}

pub(super) fn input_gradient<T: Float>(
    problem: &Problem,
    output_grad: &[T],
    weights: &[T],
    input_grad: &mut [T],
) -> Result<()> {
    let routes = problem.axes.map(Route::backward);
    let [_, height, width] = problem.axes.map(|axis| axis.size);
    let taps = phases(&routes).flat_map(taps);
    let taps: Vec<_> =
        taps.map(|[d, h, w]| (d.index * height + h.index) * width + w.index).collect();
    let (terms, width) = (problem.group_out(), problem.group_in());
    let weights = Matrix::with_pitch(
        weights,
        problem.taps() * width,
        problem.out_channels,
        problem.out_channels,
    );
    let size = [problem.groups, taps.len() * terms, width];
    let weights = Packed::new(size, |group, columns, panel, pitch| {
        for (tap, rows) in taps.iter().zip(panel.chunks_mut(terms * pitch)) {
            let channels = tap * width + columns.start..tap * width + columns.end;
            let block = weights.block(channels, group * terms..(group + 1) * terms);
            block.transposed().copy_to(rows, pitch);
        }
    })?;
    let source = problem.output(output_grad);
    Pass { problem, routes, source, weights, bias: None, width }
        .run(problem.input_extent(), input_grad)
}

/// How one axis of the destination reads the source. The `j`th pixel of phase `p` lies at
/// `p + j * period`, and for each of the phase's taps it reads `j * stride + tap.offset`.
struct Route {
    period: usize,
    stride: usize,
    phases: Vec<Phase>,
}

struct Phase {
    remainder: usize,
    /// In ascending order of offset.
    taps: Vec<Tap>,
}

#[derive(Clone, Copy)]
struct Tap {
    /// The position in the kernel.
    index: usize,
    offset: isize,
}

impl Route {
    fn forward(axis: Axis) -> Self {
        let taps = (0..axis.size).map(|index| Tap { index, offset: axis.source(0, index) });
        Self {
            period: 1,
            stride: axis.stride,
            phases: vec![Phase { remainder: 0, taps: taps.collect() }],
        }
    }

    fn backward(axis: Axis) -> Self {
        let stride = axis.stride as isize;
        let phase = |remainder: usize| {
            let taps = (0..axis.size).rev().filter_map(|index| {
                let distance = remainder as isize - axis.source(0, index);
                (distance % stride == 0).then_some(Tap { index, offset: distance / stride })
            });
            Phase { remainder, taps: taps.collect() }
        };
        let phases = (0..axis.stride.min(axis.input)).map(phase).collect();
        Self { period: axis.stride, stride: 1, phases }
    }

    /// The `j` of a phase's pixels within a range of the destination.
    fn members(&self, phase: &Phase, range: &Range<usize>) -> Range<usize> {
        let before = |at: usize| at.saturating_sub(phase.remainder).div_ceil(self.period);
        before(range.start)..before(range.end)
    }

    /// The source positions that a range of the destination reads, or any one if it reads none.
    fn span(&self, range: &Range<usize>) -> Range<isize> {
        let spans = self.phases.iter().filter_map(|phase| {
            let mut members = self.members(phase, range).map(|j| (j * self.stride) as isize);
            let first = members.next()?;
            let last = members.next_back().unwrap_or(first);
            Some(first + phase.taps.first()?.offset..last + phase.taps.last()?.offset + 1)
        });
        spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..1)
    }
}

/// Every choice of one element from each slice, the last running fastest.
fn triples<T>([d, h, w]: [&[T]; 3]) -> impl Iterator<Item = [&T; 3]> {
    d.iter().flat_map(move |d| h.iter().flat_map(move |h| w.iter().map(move |w| [d, h, w])))
}

fn phases(routes: &[Route; 3]) -> impl Iterator<Item = [&Phase; 3]> {
    triples(routes.each_ref().map(|route| &route.phases[..]))
}

fn taps(phase: [&Phase; 3]) -> impl Iterator<Item = [&Tap; 3]> {
    triples(phase.map(|phase| &phase.taps[..]))
}

struct Pass<'a, T> {
    problem: &'a Problem,
    routes: [Route; 3],
    source: Images<'a, T>,
    /// For each group, `[phase][tap][source channel] × destination channel`.
    weights: Packed<T>,
    bias: Option<&'a [T]>,
    /// The destination channels of one group.
    width: usize,
}

#[derive(Default)]
struct Scratch<T> {
    patch: Buffer<T>,
    pixels: Vec<usize>,
    terms: Vec<usize>,
    places: Vec<usize>,
}

impl<T: Float> Pass<'_, T> {
    fn run(&self, extent: Extent, destination: &mut [T]) -> Result<()> {
        let channels = self.problem.groups * self.width;
        let pixels: usize = extent.iter().product();
        let tasks = threads::tasks_for(self.problem.multiplies());
        let phases = phases(&self.routes).count();
        let pixel_bytes = (self.source.data.len() / pixels + channels) * size_of::<T>();
        let cached = (BLOCK_BYTES / pixel_bytes).max(2 * MIN_BLOCK_PIXELS * phases);
        let blocks = blocks(extent, (pixels / tasks).clamp(MIN_BLOCK_PIXELS * phases, cached));

        // Too few blocks for the threads are cut across the channels as well.
        let unit = if self.problem.groups > 1 { self.width } else { panel_width::<T>() };
        let pieces = Output::new(destination, channels).grid(
            blocks.iter().map(|block| block.pixels.clone()),
            split(channels, unit, tasks.div_ceil(blocks.len())),
        );
        threads::try_for_each(pieces.into_iter(), |scratch, piece| {
            self.piece(&blocks[piece.band], piece, scratch)
        })
    }

    fn piece(&self, block: &Block, piece: Piece<'_, T>, scratch: &mut Scratch<T>) -> Result<()> {
        let Piece { columns, mut output, .. } = piece;
        let [images, ranges @ ..] = &block.ranges;
        let routes = &self.routes;
        let [d, h, w] = [0, 1, 2].map(|a| routes[a].span(&ranges[a]));
        let spans = [signed(images), d, h, w];
        let terms = self.source.channels / self.problem.groups;
        let groups = columns.start / self.width..columns.end.div_ceil(self.width);
        let channels = groups.start * terms..groups.end * terms;
        let patch = self.source.patch(&spans, channels, &mut scratch.patch)?;
        let (from, to) = (patch.pitches, pitches(block.ranges.clone().map(|r| r.len()), 1));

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
                let first = group * self.width;
                let own = columns.start.max(first)..columns.end.min(first + self.width);
                let data = &patch.data[(group - groups.start) * terms..];
                multiply(
                    Gathered { data, rows: pixels, columns: &scratch.terms },
                    self.weights
                        .matrix(group)
                        .part(depth.clone(), own.start - first..own.end - first),
                    self.bias.map_or(Onto::Zero, |bias| Onto::Bias(&bias[own.clone()])),
                    output
                        .part(0..output.rows(), own.start - columns.start..own.end - columns.start),
                    places,
                );
            }
        }
        Ok(())
    }
}
