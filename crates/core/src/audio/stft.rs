//! The short-time Fourier transform, its inverse, and spectrograms.

use crate::error::ensure;
use crate::fft::{self, Fft, Norm};
use crate::op::{RequireOverlap, ShortTimeFourier, function, run};
use crate::ops::sliding::overlap_add;
use crate::ops::{Padding, pad};
use crate::{Adapt, Device, Result, Size, Tensor};

/// The options of [`stft`] and [`istft`]. The defaults are those of `torch.stft`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Stft {
    pub(super) frame_len: usize,
    hop: usize,
    padding: Option<Padding>,
    is_normalized: bool,
    pub(super) is_one_sided: bool,
    samples: Option<Size>,
}

impl Stft {
    /// Frames of `frame_len` samples, which is PyTorch's `n_fft`. A shorter window is centred in them.
    pub fn new(frame_len: usize) -> Self {
        let (hop, padding) = ((frame_len / 4).max(1), Some(Padding::Reflect));
        Self { frame_len, hop, padding, is_normalized: false, is_one_sided: true, samples: None }
    }

    /// Sets the number of samples from one frame to the next. The default is a quarter of a frame.
    pub fn hop(self, hop: usize) -> Self {
        Self { hop, ..self }
    }

    /// Sets how the signal is extended by half a frame at each end, so that frame `t` is centred on
    /// sample `t × hop`. The default is to reflect it. With `None`, the frame starts at that sample.
    pub fn padding(self, padding: Option<Padding>) -> Self {
        Self { padding, ..self }
    }

    /// Sets whether the spectra are divided by the square root of the frame's length.
    pub fn normalized(self, is_normalized: bool) -> Self {
        Self { is_normalized, ..self }
    }

    /// Sets whether the spectra have only their first `frame_len / 2 + 1` frequencies, as they do by
    /// default. Otherwise [`stft`] takes complex signals too, and [`istft`] gives them.
    pub fn one_sided(self, is_one_sided: bool) -> Self {
        Self { is_one_sided, ..self }
    }

    /// Sets the number of samples that [`istft`] gives. Any that no frame covers are zero.
    pub fn samples(self, samples: impl Into<Size>) -> Self {
        Self { samples: Some(samples.into()), ..self }
    }

    /// Checks the options and the window against `x`. Returns both tensors on the CPU and in `f32` at
    /// least, with the window as long as a frame.
    fn on_host(&self, x: &Tensor, window: &Tensor) -> Result<(Tensor, Tensor)> {
        let Self { frame_len, hop, .. } = *self;
        ensure!(hop > 0, Invalid, "the hop must be at least 1");
        let fits = window.rank() == 1 && (1..=frame_len).contains(&window.len());
        ensure!(fits, Invalid, "the window must be a vector of 1 to {frame_len} weights");
        let [ours, theirs] = [x.device(), window.device()];
        ensure!(ours == theirs, Device, "the window is on {theirs}, not {ours}; move it with `to`");
        x.expect_float_or_complex()?;
        let (x, window) =
            (x.to(&Device::cpu())?.promoted()?, window.to(&Device::cpu())?.promoted()?);
        window.expect_dtype(x.dtype().real())?;
        Ok((x, window.spread(0, (frame_len - window.len()) / 2, 1, frame_len)?))
    }

    /// The spectrum of each frame, or its squared magnitudes.
    fn transform(&self, signal: &Tensor, window: &Tensor, is_power: bool) -> Result<Tensor> {
        let (mut x, mut window) = self.on_host(signal, window)?;
        if let Some(padding) = self.padding {
            x = pad(&x, [[self.frame_len / 2; 2]], padding)?;
        }
        if self.is_normalized {
            window = (window / (self.frame_len as f64).sqrt())?;
        }
        let spectra = if self.is_one_sided {
            let advice = "a complex signal has no one-sided spectrum; use `one_sided(false)`";
            ensure!(!x.dtype().is_complex(), DType, "{advice}");
            let y = run(&ShortTimeFourier { hop: self.hop, is_power }, &[&x, &window])?;
            if is_power { y } else { y.view_as_complex()? }
        } else {
            let weighted = (x.windows(-1, self.frame_len, self.hop)? * window.cast(x.dtype()))?;
            let y = fft::fft(&weighted, -1)?;
            if is_power { y.abs_squared()? } else { y }
        };
        spectra.transpose(-1, -2)?.to(signal.device())
    }
}

/// The spectrum of each windowed frame of `[…, samples]`, as complex `[…, frequencies, frames]`.
#[track_caller]
pub fn stft(signal: &Tensor, window: &Tensor, options: &Stft) -> Result<Tensor> {
    function("stft", &[signal, window], || options.transform(signal, window, false))
}

/// The magnitudes of [`stft`], raised to `power`: 2 for a power spectrogram, and 1 for amplitudes.
#[track_caller]
pub fn spectrogram(signal: &Tensor, window: &Tensor, options: &Stft, power: f64) -> Result<Tensor> {
    function("spectrogram", &[signal, window], || {
        ensure!(power > 0.0 && power.is_finite(), Invalid, "the power can't be {power}");
        let squares = options.transform(signal, window, true)?;
        if power == 2.0 { Ok(squares) } else { squares.root(2.0 / power) }
    })
}

/// The inverse of [`stft`]. If the spectra have been edited, it gives the signal whose own are nearest
/// to them. It is an error if the windows leave a sample with no weight.
///
/// ```
/// use overdub::audio::{self, Stft, Window};
/// use overdub::prelude::*;
///
/// let signal = overdub::random::normal([1000], DType::F32)?;
/// let (window, options) = (Window::Hann.periodic(64, DType::F32)?, Stft::new(64).samples(1000));
/// let restored = audio::istft(&audio::stft(&signal, &window, &options)?, &window, &options)?;
/// assert!((restored - signal)?.abs()?.max(..)?.item::<f32>()? < 1e-5);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn istft(spectra: &Tensor, window: &Tensor, options: &Stft) -> Result<Tensor> {
    function("istft", &[spectra, window], || {
        let Stft { frame_len, hop, is_one_sided, .. } = *options;
        spectra.expect_complex()?;
        let (x, window) = options.on_host(spectra, window)?;
        let (count, frequencies) =
            (x.dim(-1)?, if is_one_sided { frame_len / 2 + 1 } else { frame_len });
        let fits = x.dim(-2)?.must_equal(frequencies) && count.hint() > 0;
        ensure!(fits, Invalid, "the spectra must have {frequencies} frequencies, and a frame");
        ensure!(
            hop <= frame_len,
            Invalid,
            "a hop of {hop} leaves gaps between frames of {frame_len}"
        );

        let norm = if options.is_normalized { Norm::Ortho } else { Norm::Backward };
        let (inverse, x) = (Fft::new().lengths([frame_len]).norm(norm), x.transpose(-1, -2)?);
        let frames = if is_one_sided { inverse.irfft(&x, -1) } else { inverse.ifft(&x, -1) }?;
        let sums = overlap_add(&(&frames * window.cast(frames.dtype()))?, hop)?;
        let envelope = overlap_add(&window.square()?.broadcast_to((count, frame_len))?, hop)?;

        let margin = if options.padding.is_some() { frame_len / 2 } else { 0 };
        let covered = envelope.dim(0)? - margin;
        let samples = options.samples.unwrap_or(covered - margin);
        ensure!(samples.hint() >= 0, Invalid, "a signal can't have {samples} samples");
        let kept = Size::from(margin)..samples.min(covered) + margin;
        let envelope = run(&RequireOverlap, &[&envelope.slice(0, kept.clone())?])?;
        let signal = (sums.slice(-1, kept)? / envelope.cast(sums.dtype()))?;
        signal.spread(signal.rank() - 1, 0, 1, samples)?.to(spectra.device())
    })
}
