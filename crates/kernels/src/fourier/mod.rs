//! Discrete Fourier transforms of the frames of signals.
//!
//! A complex sample is two adjacent numbers. Each SIMD lane takes a frame of its own, so no step
//! shuffles lanes, and only a vector's worth of frames is ever copied out of the signals. A frame
//! that is alone, or very long, is vectorised along its own samples after the first passes.

mod block;
mod plan;
mod roots;

use block::Block;
use plan::Plan;
use roots::{Roots, Table};

use crate::error::{check_len, check_rows, ensure};
use crate::number::precompiled;
use crate::simd::lanes;
use crate::threads::{self, GRAIN};
use crate::{Buffer, Float, Result};

/// The most bytes in each of a block's four planes, so that they stay in the L2 cache.
const MAX_PLANE_BYTES: usize = 128 << 10;

/// What a transform takes and gives. The spectrum of a real signal is one-sided: it has only the
/// frequencies up to half the length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// From complex samples to their spectrum.
    Forward,
    /// From a spectrum to complex samples.
    Inverse,
    /// From real samples to their spectrum.
    RealForward,
    /// From a spectrum to real samples.
    RealInverse,
    /// From real samples to the squared magnitudes of their spectrum.
    Power,
}

/// A transform of one frame.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transform {
    /// What it takes and gives.
    pub kind: Kind,
    /// The number of samples.
    pub length: usize,
    /// The factor on each sum. An inverse has no other.
    pub scale: f64,
}

impl Transform {
    /// Returns how many numbers a frame has, and how many its result has.
    pub fn sizes(self) -> [usize; 2] {
        let (length, frequencies) = (self.length, self.length / 2 + 1);
        match self.kind {
            Kind::Forward | Kind::Inverse => [length.saturating_mul(2); 2],
            Kind::RealForward => [length, frequencies.saturating_mul(2)],
            Kind::RealInverse => [frequencies.saturating_mul(2), length],
            Kind::Power => [length, frequencies],
        }
    }
}

/// How signals are cut into frames. Each has as many as fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frames {
    /// How many numbers each signal has.
    pub signal_len: usize,
    /// How many numbers lie between the start of one frame and the start of the next.
    pub hop: usize,
}

precompiled!(
    /// Transforms each frame of `signals`, after multiplying its numbers by those of any `window`.
    /// The output is `[signals, frames, numbers]`.
    pub fn transform<T: Float>(
        signals: &[T],
        frames: Frames,
        window: Option<&[T]>,
        transform: Transform,
        out: &mut [T],
    ) -> Result<()> {
        let (Frames { signal_len, hop }, [frame_len, result_len]) = (frames, transform.sizes());
        ensure!(transform.length > 0 && hop > 0, "the length and the hop must be at least 1");
        ensure!(frame_len <= signal_len, "a frame of {frame_len} doesn't fit in {signal_len}");
        check_rows(signals.len(), signal_len)?;
        let per_signal = (signal_len - frame_len) / hop + 1;
        check_len("the output", out.len(), &[signals.len() / signal_len, per_signal, result_len])?;
        check_len("the window", window.map_or(frame_len, <[T]>::len), &[frame_len])?;
        if out.is_empty() {
            return Ok(());
        }

        let steps = Steps::new(transform)?;
        let rows = steps.plan.rows() + 1;
        let widest = (MAX_PLANE_BYTES / size_of::<T>() / rows).clamp(1, lanes::<T>());
        let width = widest.min(out.len() / result_len);
        let per_task = width * GRAIN.div_ceil(width * frame_len);
        let tasks = out.chunks_mut(per_task * result_len).enumerate();
        threads::try_for_each(tasks, |scratch: &mut (Option<_>, Buffer<T>), (task, out)| {
            let block = match &mut scratch.0 {
                Some(block) => block,
                empty => empty.insert(Block::new(rows, width)?),
            };
            let weighted = scratch.1.resized(window.map_or(0, <[T]>::len))?;
            let firsts = (task * per_task..).step_by(width);
            for (first, out) in firsts.zip(out.chunks_mut(width * result_len)) {
                for (lane, index) in (first..first + out.len() / result_len).enumerate() {
                    let start = index / per_signal * signal_len + index % per_signal * hop;
                    let mut frame = &signals[start..start + frame_len];
                    if let Some(window) = window {
                        for ((product, &x), &weight) in weighted.iter_mut().zip(frame).zip(window) {
                            *product = x.times(weight);
                        }
                        frame = weighted;
                    }
                    steps.load(frame, block, lane);
                }
                steps.run(block);
                for (lane, out) in out.chunks_exact_mut(result_len).enumerate() {
                    steps.store(block, lane, out);
                }
            }
            Ok(())
        })
    }
);

/// Any transform, in terms of a forward complex one. An inverse conjugates what it loads and stores.
struct Steps<T> {
    kind: Kind,
    length: usize,
    scale: T,
    plan: Plan<T>,
    /// A real signal of even length is transformed as half as many complex samples. These factors,
    /// `-i exp(-2πik / length)`, turn that spectrum into twice the real one, and back.
    mixing: Option<Table<T>>,
}

impl<T: Float> Steps<T> {
    fn new(Transform { kind, length, scale }: Transform) -> Result<Self> {
        if matches!(kind, Kind::Forward | Kind::Inverse) || length % 2 == 1 {
            let scale = T::from_f64(scale);
            return Ok(Self { kind, length, scale, plan: Plan::new(length)?, mixing: None });
        }
        let roots = Roots::new(length);
        let mixing = Some(Table::new(length / 2 + 1, |k| roots.get(k).times_minus_i())?);
        let scale = T::from_f64(if kind == Kind::RealInverse { scale } else { scale / 2.0 });
        Ok(Self { kind, length, scale, plan: Plan::new(length / 2)?, mixing })
    }

    fn is_inverse(&self) -> bool {
        matches!(self.kind, Kind::Inverse | Kind::RealInverse)
    }

    fn load(&self, frame: &[T], block: &mut Block<T>, lane: usize) {
        let (width, [re, im]) = (block.width, &mut block.planes);
        let (re, im) = (&mut re[lane..], &mut im[lane..]);
        let mut set = |row: usize, [real, imaginary]: [T; 2]| {
            (re[row * width], im[row * width]) = (real, imaginary);
        };
        let pairs = frame.as_chunks::<2>().0.iter().enumerate();
        if self.is_inverse() {
            pairs.clone().for_each(|(row, &[real, imaginary])| set(row, [real, -imaginary]));
        } else if self.kind == Kind::Forward || self.mixing.is_some() {
            pairs.clone().for_each(|(row, &pair)| set(row, pair));
        } else {
            frame.iter().enumerate().for_each(|(row, &real)| set(row, [real, T::ZERO]));
        }
        if self.kind == Kind::RealInverse && self.mixing.is_none() {
            pairs.skip(1).for_each(|(row, &pair)| set(self.length - row, pair));
        }
    }

    fn run(&self, block: &mut Block<T>) {
        if self.kind == Kind::RealInverse {
            self.clear_imaginary_ends(block);
            if let Some(mixing) = &self.mixing {
                block.mix_with_mirror(mixing);
            }
        }
        self.plan.run(block);
        if matches!(self.kind, Kind::RealForward | Kind::Power) {
            if let Some(mixing) = &self.mixing {
                // A spectrum is periodic, so the row after its last is its first.
                let (width, end) = (block.width, self.length / 2 * block.width);
                block.planes.iter_mut().for_each(|plane| plane.copy_within(..width, end));
                block.mix_with_mirror(mixing);
            }
            self.clear_imaginary_ends(block);
        }
    }

    /// A real signal's spectrum is real at frequency 0, and at exactly half the length.
    fn clear_imaginary_ends(&self, block: &mut Block<T>) {
        for row in [0, if self.mixing.is_some() { self.length / 2 } else { 0 }] {
            block.planes[1][row * block.width..][..block.width].fill(T::ZERO);
        }
    }

    fn store(&self, block: &Block<T>, lane: usize, out: &mut [T]) {
        let (width, [re, im]) = (block.width, &block.planes);
        let (re, im) = (&re[lane..], &im[lane..]);
        let scales = [self.scale, if self.is_inverse() { -self.scale } else { self.scale }];
        let get = |row: usize| [re[row * width].times(scales[0]), im[row * width].times(scales[1])];
        if self.kind == Kind::Power {
            for (row, power) in out.iter_mut().enumerate() {
                let [real, imaginary] = get(row);
                *power = real.times(real).plus(imaginary.times(imaginary));
            }
        } else if self.kind == Kind::RealInverse && self.mixing.is_none() {
            out.iter_mut().enumerate().for_each(|(row, sample)| *sample = get(row)[0]);
        } else {
            out.as_chunks_mut().0.iter_mut().enumerate().for_each(|(row, pair)| *pair = get(row));
        }
    }
}
