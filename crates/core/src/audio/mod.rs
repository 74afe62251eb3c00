//! Short-time Fourier transforms, spectrograms and the mel scale, with the conventions of
//! `torch.stft` and torchaudio. Signals are `[…, samples]`, and their spectra `[…, frequencies, frames]`.
//!
//! ```
//! use overdub::audio::{self, Mel, Stft, Window};
//! use overdub::prelude::*;
//!
//! let second = overdub::random::normal([16_000], DType::F32)?;
//! let (window, stft) = (Window::Hann.periodic(400, DType::F32)?, Stft::new(400).hop(160));
//! let power = audio::mel_spectrogram(&second, &window, &stft, &Mel::new(16_000, 80))?;
//! assert_eq!(audio::power_to_db(&power, Some(80.0))?.shape(), [80, 101]);
//! # Ok::<(), overdub::Error>(())
//! ```
//!
//! Gradients reach both the signal and the window. As in [`fft`](crate::fft), the transforms run on
//! the CPU, and take 16-bit floats as `f32`.

mod mel;
mod stft;
mod window;

pub use mel::{Mel, MelScale, mel_spectrogram};
pub use stft::{Stft, istft, spectrogram, stft};
pub use window::Window;

use std::f64::consts::LN_10;

use crate::error::ensure;
use crate::{Keep, Result, Tensor};

/// Powers below this, which is -100 dB, are raised to it.
const LEAST_POWER: f64 = 1e-10;

/// Converts powers to decibels, `10 log₁₀ power`, of at least -100. Square amplitudes first.
///
/// With `top_db`, nothing is more than that far below the largest value. As in torchaudio's
/// `AmplitudeToDB`, that is the largest over the last three axes: channels, frequencies and frames.
#[track_caller]
pub fn power_to_db(power: &Tensor, top_db: Option<f64>) -> Result<Tensor> {
    power.formula("power_to_db", |power| {
        let decibels = (power.clamp(LEAST_POWER, f64::INFINITY)?.log()? * (10.0 / LN_10))?;
        let Some(top_db) = top_db else { return Ok(decibels) };
        ensure!(top_db >= 0.0, Invalid, "`top_db` can't be {top_db}");
        let axes = Vec::from_iter(power.rank().saturating_sub(3)..power.rank());
        decibels.maximum(decibels.max(Keep(axes))? - top_db)
    })
}

/// Converts decibels to powers: `10^(decibels / 10)`.
#[track_caller]
pub fn db_to_power(decibels: &Tensor) -> Result<Tensor> {
    decibels.formula("db_to_power", |decibels| (decibels * (LN_10 / 10.0))?.exp())
}
