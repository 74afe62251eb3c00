//! The forward pass and the input gradient of a depthwise convolution.
//!
//! Vectors run across the channels, and a strip of neighbouring pixels is summed in registers.
//! Their windows overlap, so each source pixel is loaded once for all the taps that meet it. The
//! images are read in place: the test that keeps a load inside its line also skips the padding.

use super::Job;
use super::route::{Phase, Route};
use crate::block::{Block, blocks, pitches, with_data};
use crate::simd::{LINE, Simd, Vector, prefetch, vectorized};
use crate::subnormal::flushed_copy;
use crate::{Float, Result, threads};

/// The number of pixels in a strip, and the most taps in a run. Their vectors and one source pixel
/// fill 16 registers.
const STRIP: usize = 8;
const MAX_RUN: usize = 7;
/// How far ahead of the strip the images are prefetched, in bytes.
const LEAD: usize = 4 << 10;
/// Images up to this size are still in the second-level caches, and aren't prefetched.
const NEAR_BYTES: usize = 768 << 10;
/// How much longer a multiply-add takes here than in a matrix product.
const SLOWNESS: usize = 4;

/// A set of taps along the width whose spacing in the source equals that of neighbouring windows.
struct Run {
    /// The source pixel that the run's first tap reads in the first window.
    offset: isize,
    /// The taps' positions along the kernel's width, which are evenly spaced.
    taps: Vec<usize>,
}

fn runs(route: &Route, phase: &Phase) -> Vec<Run> {
    let mut runs = Vec::<Run>::new();
    for tap in &phase.taps {
        let goes_on = |run: &&mut Run| {
            let len = run.taps.len();
            len < MAX_RUN && (tap.offset - run.offset) as usize == len * route.stride
        };
        match runs.iter_mut().find(goes_on) {
            Some(run) => run.taps.push(tap.index),
            None => runs.push(Run { offset: tap.offset, taps: vec![tap.index] }),
        }
    }
    runs
}

pub(super) fn convolve<T: Float>(job: &Job<'_, T>, destination: &mut [T]) -> Result<()> {
    let (channels, (routes, extent)) = (job.problem.groups, Route::of(job.problem, job.pass));
    let runs = routes[2].phases.iter().map(|phase| runs(&routes[2], phase)).collect();
    let pixels = (destination.len() / channels)
        .div_ceil(threads::tasks_for(job.problem.multiplies().saturating_mul(SLOWNESS)));
    let weights = job.packed(|| flushed_copy(job.filter.weights()))?;
    let convolution = Convolution { job, weights: &weights, routes, runs };
    threads::for_each(with_data(blocks(extent, pixels), channels, destination), |(block, out)| {
        vectorized!(simd => convolution.block(simd, &block, out));
    });
    Ok(())
}

struct Convolution<'a, T> {
    job: &'a Job<'a, T>,
    weights: &'a [T],
    routes: [Route; 3],
    /// The runs of taps for each phase of the width.
    runs: Vec<Vec<Run>>,
}

impl<T: Float> Convolution<'_, T> {
    #[inline(always)]
    fn block<S: Simd<T>>(&self, simd: S, block: &Block, out: &mut [T]) {
        let (source, [depth, height, width]) = (self.job.images(), &self.routes);
        let (channels, from) = (source.channels, pitches(source.extent, source.channels));
        let ([_, rows, taps], columns) = (self.job.problem.axes.map(|a| a.size), &block.ranges[3]);
        // A strip moves on by this many source pixels for each pixel that it writes.
        let pace = (height.stride * width.stride).min(9);
        let is_far = size_of_val(source.data) > NEAR_BYTES;
        let (mut lines, mut segments) = (Vec::new(), Vec::new());
        let (epilogue, bounds) = (self.job.epilogue, self.job.epilogue.bounds());
        let places = block
            .pixels
            .clone()
            .step_by(columns.len())
            .zip(out.chunks_mut(columns.len() * channels));
        for ([n, d, h], (pixel, out)) in block.lines().zip(places) {
            lines.clear();
            for (i, z) in depth.reads(d, source.extent[1]) {
                lines.extend(height.reads(h, source.extent[2]).map(|(j, y)| {
                    let pixels = &source.data[n * from[0] + z * from[1] + y * from[2]..][..from[2]];
                    (pixels, (i * rows + j) * taps)
                }));
            }
            let lead = LEAD.max(2 * STRIP * channels * size_of::<T>());
            let newest = lines.last().map_or(source.data, |line| line.0).as_ptr();
            let read = newest.wrapping_add(columns.start / width.period * width.stride * channels);
            let (mut next_read, mut next_written) =
                (read.addr() + lead, out.as_ptr().addr() + lead);

            for (phase, runs) in width.phases.iter().zip(&self.runs) {
                segments.clear();
                for &(line, first_tap) in &lines {
                    segments.extend(
                        runs.iter().map(|run| Segment::new(line, first_tap, run, channels)),
                    );
                }
                for first in width.members(phase, columns).step_by(STRIP) {
                    let place = phase.remainder + first * width.period - columns.start;
                    let mut strip = Strip {
                        segments: &segments,
                        weights: self.weights,
                        start: (first * width.stride).wrapping_mul(channels),
                        step: width.stride.wrapping_mul(channels),
                        bias: epilogue.bias,
                        residual: epilogue.residual.map(|all| &all[(pixel + place) * channels..]),
                        bounds,
                        out: &mut out[place * channels..],
                        out_step: width.period.min(columns.len()) * channels,
                    };
                    for channel in (0..channels).step_by(S::LANES) {
                        if is_far {
                            (0..pace).for_each(|_| prefetch_strip::<S::Vector>(&mut next_read));
                            prefetch_strip::<S::Vector>(&mut next_written);
                        }
                        // The last vector overlaps the one before it, so a vector is only partial
                        // when there are fewer channels than lanes.
                        let channel = channel.min(channels.saturating_sub(S::LANES));
                        if const { S::IS_SPECIALISED } && channels >= S::LANES {
                            strip.sum(simd, channel, S::LANES);
                        } else {
                            strip.sum(simd, channel, channels.min(S::LANES));
                        }
                    }
                }
            }
            epilogue.late_activation().inspect(|activation| activation.apply(out));
        }
    }
}

/// Prefetches one vector's worth of bytes for each pixel of a strip, and moves `address` past them.
#[inline(always)]
fn prefetch_strip<Vector>(address: &mut usize) {
    for _ in 0..STRIP * size_of::<Vector>() / LINE {
        prefetch(*address);
        *address += LINE;
    }
}

/// One run of taps on one source line. Positions and distances are in elements, and a negative one
/// wraps around, so that a pixel before the line is past its end.
struct Segment<'a, T> {
    line: &'a [T],
    /// Where the first tap reads `line` in the first window.
    offset: usize,
    taps: usize,
    /// Where the first tap's weights start, and the distance to the next tap's.
    first_weight: usize,
    weight_step: usize,
}

impl<'a, T> Segment<'a, T> {
    /// `first_tap` is the position in the kernel of the taps that meet `line`.
    #[inline(always)]
    fn new(line: &'a [T], first_tap: usize, run: &Run, channels: usize) -> Self {
        let spacing = run.taps.get(1).map_or(0, |second| second.wrapping_sub(run.taps[0]));
        Self {
            line,
            offset: run.offset.cast_unsigned().wrapping_mul(channels),
            taps: run.taps.len(),
            first_weight: (first_tap + run.taps[0]) * channels,
            weight_step: spacing.wrapping_mul(channels),
        }
    }
}

/// [`STRIP`] pixels of one phase, or as many as `out` still holds.
struct Strip<'a, T> {
    segments: &'a [Segment<'a, T>],
    weights: &'a [T],
    /// Where the first window starts in a source line, and the distance to the next, in elements.
    start: usize,
    step: usize,
    bias: Option<&'a [T]>,
    /// It starts at the same pixel as `out`.
    residual: Option<&'a [T]>,
    bounds: Option<[T; 2]>,
    out: &'a mut [T],
    /// The distance in elements between the strip's pixels in `out`.
    out_step: usize,
}

impl<T: Float> Strip<'_, T> {
    /// Computes `len` channels, which fit one vector. The length of a range would not be a constant.
    #[inline(always)]
    fn sum<S: Simd<T>>(&mut self, simd: S, channel: usize, len: usize) {
        let mut sums = [simd.zero(); STRIP];
        for segment in self.segments {
            match segment.taps {
                1 => self.add::<S, 1>(simd, segment, [channel, len], &mut sums),
                2 => self.add::<S, 2>(simd, segment, [channel, len], &mut sums),
                3 => self.add::<S, 3>(simd, segment, [channel, len], &mut sums),
                4 => self.add::<S, 4>(simd, segment, [channel, len], &mut sums),
                5 => self.add::<S, 5>(simd, segment, [channel, len], &mut sums),
                6 => self.add::<S, 6>(simd, segment, [channel, len], &mut sums),
                _ => self.add::<S, MAX_RUN>(simd, segment, [channel, len], &mut sums),
            }
        }
        let out_step = self.out_step;
        let start = |pixel: usize| pixel * out_step + channel;
        macro_rules! store {
            ($($pixel:literal)*) => {
                if let Some(bias) = self.bias {
                    let bias = simd.load_some(&bias[channel..][..len]);
                    $(sums[$pixel] += bias;)*
                }
                if let Some(residual) = self.residual {
                    $(if let Some(residual) = residual.get(start($pixel)..start($pixel) + len) {
                        sums[$pixel] += simd.load_some(residual);
                    })*
                }
                if let Some(bounds) = self.bounds {
                    $(sums[$pixel] = simd.clamp(sums[$pixel], bounds);)*
                }
                let Some(last) = self.out.len().checked_sub(len) else { return };
                $(
                    if start($pixel) > last {
                        return;
                    }
                    simd.store_some(sums[$pixel], &mut self.out[start($pixel)..][..len]);
                )*
            };
        }
        store!(0 1 2 3 4 5 6 7);
    }

    /// Adds the products of a segment that has `TAPS` taps.
    #[inline(always)]
    fn add<S: Simd<T>, const TAPS: usize>(
        &self,
        simd: S,
        segment: &Segment<'_, T>,
        [channel, len]: [usize; 2],
        sums: &mut [S::Vector; STRIP],
    ) {
        // Comparing each position with the last one that fits spares one of slicing's two checks.
        let last_weight = self.weights.len().checked_sub(len).expect("each channel has weights");
        let Some(last) = segment.line.len().checked_sub(len) else { return };

        let mut taps = [simd.zero(); TAPS];
        let mut at = segment.first_weight + channel;
        for tap in &mut taps {
            assert!(at <= last_weight);
            *tap = simd.load_some(&self.weights[at..][..len]);
            at = at.wrapping_add(segment.weight_step);
        }
        let mut at = segment.offset.wrapping_add(self.start).wrapping_add(channel);
        // Indexing `sums` with anything but a constant would move it from registers to the stack.
        macro_rules! add {
            ($($pixel:literal)*) => {$(
                if const { $pixel < STRIP + TAPS - 1 } && at <= last {
                    let values = simd.load_some(&segment.line[at..][..len]);
                    for (index, &tap) in taps.iter().enumerate() {
                        if let Some(sum) = sums.get_mut(usize::wrapping_sub($pixel, index)) {
                            *sum = values.mul_add(tap, *sum);
                        }
                    }
                }
                at = at.wrapping_add(self.step);
            )*};
        }
        add!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
        _ = at;
    }
}
