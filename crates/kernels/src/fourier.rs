//! Discrete Fourier transforms of the frames of signals, by RustFFT.
//!
//! A sample is one number if it is real, and two adjacent numbers if it is complex. Every transform
//! runs in `f64`, so its rounding doesn't show in an `f32` result, and only one copy of RustFFT is
//! compiled.

use rustfft::num_complex::Complex64;
use rustfft::{FftDirection, FftPlanner};

use crate::error::{check_len, ensure};
use crate::number::precompiled;
use crate::threads::{self, GRAIN};
use crate::{Float, Result};

/// A transform of one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Transform {
    /// The number of samples in a whole period. A shorter frame is padded with zeros.
    pub length: usize,
    /// Whether it goes from frequencies to samples, and divides by the length.
    pub is_inverse: bool,
    /// Whether the spectrum holds only the frequencies up to half the length, as suffices for a real signal.
    pub is_one_sided: bool,
}

impl Transform {
    /// Returns the most samples that the transform reads from a frame.
    pub fn input_len(self) -> usize {
        if self.is_inverse && self.is_one_sided { self.length / 2 + 1 } else { self.length }
    }

    /// Returns the shape of a frame's result: its samples, and 1 if they are real or 2 if complex.
    pub fn output_shape(self) -> [usize; 2] {
        match (self.is_one_sided, self.is_inverse) {
            (false, _) => [self.length, 2],
            (true, false) => [self.length / 2 + 1, 2],
            (true, true) => [self.length, 1],
        }
    }
}

/// How each signal is cut into frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frames {
    /// The number of frames.
    pub count: usize,
    /// The number of samples in each frame.
    pub len: usize,
    /// The hop length: the number of samples from the start of one frame to the start of the next.
    pub step: usize,
}

precompiled!(
    /// Transforms the frames of `signals`, which is `[signals, samples, 1 or 2]`, after multiplying
    /// each by any `window`. The output is `[signals, frames]` of [`Transform::output_shape`].
    pub fn transform<T: Float>(
        signals: &[T],
        shape: [usize; 3],
        frames: Frames,
        window: Option<&[T]>,
        transform: Transform,
        out: &mut [T],
    ) -> Result<()> {
        let ([count, samples, parts], length) = (shape, transform.length);
        let [out_len, out_parts] = transform.output_shape();
        check_len("the signals", signals.len(), &shape)?;
        check_len("the output", out.len(), &[count, frames.count, out_len, out_parts])?;
        check_len("the window", window.map_or(frames.len, <[T]>::len), &[frames.len])?;
        ensure!(matches!(parts, 1 | 2), "a sample is one number or two, not {parts}");
        ensure!(length > 0, "a transform needs at least one sample");
        let last_start = frames.count.saturating_sub(1).saturating_mul(frames.step);
        ensure!(
            frames.len <= transform.input_len() && last_start.saturating_add(frames.len) <= samples,
            "{frames:?} don't fit signals of {samples} and a transform of {length}"
        );
        if out.is_empty() {
            return Ok(());
        }

        let (direction, scale) = match transform.is_inverse {
            true => (FftDirection::Inverse, (length as f64).recip()),
            false => (FftDirection::Forward, 1.0),
        };
        let plan = FftPlanner::new().plan_fft(length, direction);
        let (frame_len, per_task) = (out_len * out_parts, (GRAIN / 8).div_ceil(length));
        let tasks = out.chunks_mut(per_task * frame_len).enumerate();
        threads::try_for_each(tasks, |memory: &mut Vec<Complex64>, (task, out)| {
            memory.resize(length + plan.get_inplace_scratch_len(), Complex64::ZERO);
            let (period, scratch) = memory.split_at_mut(length);
            for (frame, out) in (task * per_task..).zip(out.chunks_mut(frame_len)) {
                let start = frame / frames.count * samples + frame % frames.count * frames.step;
                load(&signals[start * parts..][..frames.len * parts], parts, window, period);
                if transform.is_inverse && transform.is_one_sided {
                    for frequency in 1..length.div_ceil(2) {
                        period[length - frequency] = period[frequency].conj();
                    }
                }
                plan.process_with_scratch(period, scratch);
                for (out, value) in out.chunks_exact_mut(out_parts).zip(&*period) {
                    out[0] = T::from_f64(value.re * scale);
                    if let [_, imaginary] = out {
                        *imaginary = T::from_f64(value.im * scale);
                    }
                }
            }
            Ok(())
        })
    }
);

/// Fills `period` with the weighted samples of a frame, and then zeros.
fn load<T: Float>(frame: &[T], parts: usize, window: Option<&[T]>, period: &mut [Complex64]) {
    let (filled, rest) = period.split_at_mut(frame.len() / parts);
    for (index, (value, sample)) in filled.iter_mut().zip(frame.chunks_exact(parts)).enumerate() {
        let imaginary = sample.get(1).map_or(0.0, |part| part.to_f64());
        let weight = window.map_or(1.0, |window| window[index].to_f64());
        *value = Complex64::new(sample[0].to_f64(), imaginary) * weight;
    }
    rest.fill(Complex64::ZERO);
}
