//! The forward pass and the input gradient of a depthwise convolution.
//!
//! Vectors run across the channels, and a strip of neighbouring pixels is summed in registers.
//! Their windows overlap, so each source pixel is loaded once for all the taps that meet it. The
//! images are read in place: the test that keeps a load inside its line also skips the padding.

use super::Job;
use super::route::{Phase, Route};
use crate::block::{Block, blocks, pitches, with_data};
use crate::epilogue::clamp;
use crate::simd::{LINE, Simd, Vector, prefetch, vectorized};
use crate::subnormal::flushed_copy;
use crate::{Epilogue, Float, Result, threads};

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
    /// Where each tap's weights start in a line of the kernel.
    weights: Vec<usize>,
}

fn runs(route: &Route, phase: &Phase, channels: usize) -> Vec<Run> {
    let mut runs = Vec::<Run>::new();
    for tap in &phase.taps {
        let goes_on = |run: &&mut Run| {
            let len = run.weights.len();
            len < MAX_RUN && (tap.offset - run.offset) as usize == len * route.stride
        };
        match runs.iter_mut().find(goes_on) {
            Some(run) => run.weights.push(tap.index * channels),
            None => runs.push(Run { offset: tap.offset, weights: vec![tap.index * channels] }),
        }
    }
    runs
}

pub(super) fn convolve<T: Float>(job: &Job<'_, T>, destination: &mut [T]) -> Result<()> {
    let (channels, (routes, extent)) = (job.problem.groups, Route::of(job.problem, job.pass));
    let runs = routes[2].phases.iter().map(|phase| runs(&routes[2], phase, channels)).collect();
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
        // The number of new source bytes that a strip reads for each vector of channels.
        let pace = STRIP * size_of::<S::Vector>() * (height.stride * width.stride).min(9);
        let paces = [pace, STRIP * size_of::<S::Vector>()];
        let paces = &paces[..if size_of_val(source.data) > NEAR_BYTES { 2 } else { 0 }];
        let (mut lines, epilogue) = (Vec::new(), self.job.epilogue);
        let bounds = epilogue.bounds();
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
                    (pixels, &self.weights[(i * rows + j) * taps * channels..])
                }));
            }
            let lead = LEAD.max(2 * STRIP * channels * size_of::<T>());
            let newest = lines.last().map_or(source.data, |line| line.0).as_ptr();
            let read = newest.wrapping_add(columns.start / width.period * width.stride * channels);
            let mut ahead = [read.addr() + lead, out.as_ptr().addr() + lead];

            for (phase, runs) in width.phases.iter().zip(&self.runs) {
                let members = width.members(phase, columns);
                for first in members.clone().step_by(STRIP) {
                    let place = phase.remainder + first * width.period - columns.start;
                    let mut strip = Strip {
                        lines: &lines,
                        runs,
                        first: first * width.stride,
                        channels,
                        step: width.stride.wrapping_mul(channels),
                        epilogue: &Epilogue {
                            residual: epilogue
                                .residual
                                .map(|all| &all[(pixel + place) * channels..]),
                            ..epilogue
                        },
                        bounds,
                        out: &mut out[place * channels..],
                        out_step: width.period.min(columns.len()) * channels,
                    };
                    for channel in (0..channels).step_by(S::LANES) {
                        for (at, &bytes) in ahead.iter_mut().zip(paces) {
                            (*at..*at + bytes).step_by(LINE).for_each(prefetch);
                            *at += bytes;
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

/// [`STRIP`] pixels of one phase, or as many as `out` still holds.
struct Strip<'a, T> {
    /// Each source line that the strip reads, paired with the weights for that line of the kernel.
    lines: &'a [(&'a [T], &'a [T])],
    runs: &'a [Run],
    /// The source pixel that the runs' offsets count from.
    first: usize,
    channels: usize,
    /// The distance in elements between windows in the source, and between pixels in `out`.
    step: usize,
    out_step: usize,
    /// The epilogue, whose residual starts at the same pixel as `out`.
    epilogue: &'a Epilogue<'a, T>,
    bounds: Option<[T; 2]>,
    out: &'a mut [T],
}

impl<T: Float> Strip<'_, T> {
    /// Computes `len` channels from `channel` on.
    #[inline(always)]
    fn sum<S: Simd<T>>(&mut self, simd: S, channel: usize, len: usize) {
        let mut sums = [simd.zero(); STRIP];
        for &(pixels, weights) in self.lines {
            for run in self.runs {
                // A pixel before the line wraps around to an index past its end.
                let pixel = self.first.wrapping_add_signed(run.offset);
                let from =
                    (pixels, pixel.wrapping_mul(self.channels).wrapping_add(channel), self.step);
                let taps = (&weights[channel..], &run.weights[..]);
                match run.weights.len() {
                    1 => add_run::<T, S, 1>(simd, from, taps, len, &mut sums),
                    2 => add_run::<T, S, 2>(simd, from, taps, len, &mut sums),
                    3 => add_run::<T, S, 3>(simd, from, taps, len, &mut sums),
                    4 => add_run::<T, S, 4>(simd, from, taps, len, &mut sums),
                    5 => add_run::<T, S, 5>(simd, from, taps, len, &mut sums),
                    6 => add_run::<T, S, 6>(simd, from, taps, len, &mut sums),
                    _ => add_run::<T, S, MAX_RUN>(simd, from, taps, len, &mut sums),
                }
            }
        }
        let bias = match self.epilogue.bias {
            Some(bias) => simd.load_some(&bias[channel..][..len]),
            None => simd.zero(),
        };
        let (residual, bounds) = (self.epilogue.residual, self.bounds);
        // Indexing `sums` with anything but a constant would move it from registers to the stack.
        macro_rules! store {
            ($($pixel:literal)*) => {$(
                let start = $pixel * self.out_step + channel;
                if let Some(to) = self.out.get_mut(start..start + len) {
                    let mut sum = sums[$pixel] + bias;
                    if let Some(residual) = residual {
                        sum += simd.load_some(&residual[start..start + len]);
                    }
                    if let Some(bounds) = bounds {
                        sum = clamp(simd, sum, bounds);
                    }
                    simd.store_some(sum, to);
                }
            )*};
        }
        store!(0 1 2 3 4 5 6 7);
    }
}

#[inline(always)]
fn add_run<T: Float, S: Simd<T>, const TAPS: usize>(
    simd: S,
    (pixels, mut at, step): (&[T], usize, usize),
    (weights, starts): (&[T], &[usize]),
    len: usize,
    sums: &mut [S::Vector; STRIP],
) {
    let mut taps = [simd.zero(); TAPS];
    let last_weight =
        weights.len().checked_sub(len).expect("each tap has a weight for each channel");
    for (tap, &start) in taps.iter_mut().zip(&starts[..TAPS]) {
        // This spares the two checks that slicing would make.
        assert!(start <= last_weight);
        *tap = simd.load_some(&weights[start..start + len]);
    }
    let Some(last) = pixels.len().checked_sub(len) else { return };
    macro_rules! add {
        ($($pixel:literal)*) => {$(
            if const { $pixel < STRIP + TAPS - 1 } && at <= last {
                let values = simd.load_some(&pixels[at..at + len]);
                for (index, &tap) in taps.iter().enumerate() {
                    if let Some(sum) = sums.get_mut(usize::wrapping_sub($pixel, index)) {
                        *sum = values.mul_add(tap, *sum);
                    }
                }
            }
            at = at.wrapping_add(step);
        )*};
    }
    add!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
    _ = at;
}
