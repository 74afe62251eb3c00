//! The ops behind [`fft`](crate::fft) and [`audio`](crate::audio). They take a complex number as a
//! last axis of size 2, and only the CPU runs them.

use super::complex::with_parts;
use super::create::arange;
use super::sliding::window_count;
use crate::error::ensure;
use crate::fft::Norm;
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly, run};
use crate::{Device, Result, Size, Tensor, size};

/// The discrete Fourier transform of each row of one input.
///
/// Complex rows are `[…, length, 2]`. A real signal is `[…, length]`, and its spectrum is
/// `[…, length / 2 + 1, 2]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Fourier {
    /// Whether it goes from the spectrum to the signal.
    pub is_inverse: bool,
    /// Whether the signal is real.
    pub is_real: bool,
    /// The number of samples in the signal.
    pub length: Size,
    /// How the sums are scaled.
    pub norm: Norm,
}

impl Fourier {
    /// The number of frequencies in the spectrum.
    pub fn frequencies(&self) -> Size {
        if self.is_real { self.length / 2 + 1 } else { self.length }
    }

    /// The power of the length that divides each sum.
    pub fn divisor_exponent(&self) -> f64 {
        match (self.norm, self.is_inverse) {
            (Norm::Ortho, _) => 0.5,
            (Norm::Backward, true) | (Norm::Forward, false) => 1.0,
            (Norm::Backward, false) | (Norm::Forward, true) => 0.0,
        }
    }

    /// Applies the op's transpose. In a one-sided spectrum, each frequency but the lowest and half the
    /// length also stands for its mirror image, so the inverse counts it twice.
    fn transposed(self, dy: &Tensor) -> Result<Tensor> {
        let norm = match self.norm {
            Norm::Backward => Norm::Forward,
            Norm::Forward => Norm::Backward,
            Norm::Ortho => Norm::Ortho,
        };
        let op = Self { is_inverse: !self.is_inverse, norm, ..self };
        if !self.is_real {
            return run(&op, &[dy]);
        }
        let frequencies = arange(self.frequencies(), dy.device())?.unsqueeze(1)?;
        let has_mirror = (frequencies.gt(0)? & (frequencies * 2)?.lt(self.length))?;
        let counts = (has_mirror.cast(dy.dtype())? + 1)?;
        if self.is_inverse { run(&op, &[dy]) * counts } else { run(&op, &[&(dy / counts)?]) }
    }
}

fn expect_floats_on_host(x: &Tensor) -> Result<()> {
    ensure!(*x.device() == Device::cpu(), Device, "it runs on the CPU; move its inputs with `to`");
    x.expect_float()
}

impl Op for Fourier {
    identified_by_value!();

    fn name(&self) -> &str {
        match (self.is_inverse, self.is_real) {
            (false, false) => "fft",
            (true, false) => "ifft",
            (false, true) => "rfft",
            (true, true) => "irfft",
        }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let ([x], length) = (exactly(inputs)?, self.length);
        expect_floats_on_host(x)?;
        ensure!(length.hint() > 0, Invalid, "the length must be at least 1, not {length}");
        let spectrum = with_parts(&[self.frequencies()]);
        let signal = if self.is_real { vec![length] } else { spectrum.clone() };
        let (from, to) = if self.is_inverse { (spectrum, signal) } else { (signal, spectrum) };
        let (batch, row) = x.dims().split_at(x.rank().saturating_sub(from.len()));
        ensure!(size::must_match(row, &from), Invalid, "the last axes must be {from:?}");
        Ok(Spec::sized(&[batch, &to].concat(), x).into())
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(self, ..)
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        Some(Box::new(Self { length: replace(self.length), ..*self }))
    }

    fn derivative(&self, _: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let op = *self;
        Ok(Some(Derivative::new().input(0, move |dy| op.transposed(dy)).linear()))
    }
}

/// A composite op that gives the one-sided spectrum of each frame of real signals. It takes the
/// signals, `[…, samples]`, and a window as long as a frame, and gives `[…, frames, frequencies, 2]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ShortTimeFourier {
    /// The number of samples from the start of one frame to the start of the next.
    pub hop: usize,
    /// Whether it gives the squared magnitudes instead, as `[…, frames, frequencies]`.
    pub is_power: bool,
}

impl Op for ShortTimeFourier {
    identified_by_value!();

    fn name(&self) -> &str {
        if self.is_power { "spectrogram" } else { "stft" }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [signals, window] = exactly(inputs)?;
        expect_floats_on_host(signals)?;
        let len = window.size(0)?;
        ensure!(len > 0, Invalid, "the window is empty");
        window.expect("the window", [len], signals)?;
        let count = window_count(signals.dim(-1)?, len, self.hop)?;
        let shape =
            [&signals.dims()[..signals.rank() - 1], &[count, (len / 2 + 1).into()]].concat();
        Ok(Spec::sized(&if self.is_power { shape } else { with_parts(&shape) }, signals).into())
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(self, ..1)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [signals, window] = exactly(inputs)?;
        let (length, norm) = (window.dim(0)?, Norm::Backward);
        let weighted = (signals.windows(-1, window.size(0)?, self.hop)? * window)?;
        let spectra =
            run(&Fourier { is_inverse: false, is_real: true, length, norm }, &[&weighted])?;
        if !self.is_power {
            return Ok(Some(spectra.into()));
        }
        Ok(Some(spectra.square()?.sum(-1)?.into()))
    }
}

/// A composite op that passes on the sum of the squared windows at each sample, and fails if one is
/// too small for [`istft`](crate::audio::istft) to divide by. It reads the elements when it runs, so
/// it can be compiled. Its decomposition checks nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RequireOverlap;

impl Op for RequireOverlap {
    identified_by_value!();

    fn name(&self) -> &str {
        "require_overlap"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [envelope] = exactly(inputs)?;
        expect_floats_on_host(envelope).map(|()| Spec::like(envelope).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        /// PyTorch's threshold.
        const LEAST: f64 = 1e-11;
        let has_gap = inputs[0].abs()?.lt(LEAST)?.max(..);
        ensure!(
            inputs[0].is_empty() || !has_gap?.item::<bool>()?,
            Invalid,
            "every window is zero at some sample; use a shorter hop, or centred frames"
        );
        self.decompose(inputs)
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(inputs[0].clone().into()))
    }

    fn derivative(&self, _: &mut Forward<'_>) -> Result<Option<Derivative>> {
        Ok(Some(Derivative::new().routing(0, |dy| Ok(dy.clone())).masking_nothing()))
    }
}
