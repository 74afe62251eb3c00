//! The mel scale of pitch, and its filter banks.

use super::{Stft, spectrogram};
use crate::error::ensure;
use crate::op::function;
use crate::ops::create::float_table;
use crate::{Adapt, DType, Result, Tensor};

/// A formula for the pitch of a frequency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MelScale {
    /// `2595 log₁₀(1 + hertz / 700)`, which is torchaudio's default.
    Htk,
    /// Linear up to 1 kHz, and logarithmic above. It is librosa's default, and Whisper's.
    Slaney,
}

/// Slaney's scale has 15 mels in its first 1,000 Hz, and then 27 for each factor of 6.4.
const KNEE_HERTZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;
const RATIO: f64 = 6.4;
const MELS_PER_RATIO: f64 = 27.0;

impl MelScale {
    fn mels(self, hertz: f64) -> f64 {
        match self {
            Self::Htk => 2595.0 * (1.0 + hertz / 700.0).log10(),
            Self::Slaney if hertz < KNEE_HERTZ => hertz / KNEE_HERTZ * KNEE_MELS,
            Self::Slaney => KNEE_MELS + (hertz / KNEE_HERTZ).log(RATIO) * MELS_PER_RATIO,
        }
    }

    fn hertz(self, mels: f64) -> f64 {
        match self {
            Self::Htk => 700.0 * (10f64.powf(mels / 2595.0) - 1.0),
            Self::Slaney if mels < KNEE_MELS => mels / KNEE_MELS * KNEE_HERTZ,
            Self::Slaney => KNEE_HERTZ * RATIO.powf((mels - KNEE_MELS) / MELS_PER_RATIO),
        }
    }
}

/// A bank of triangular filters, evenly spaced in pitch. The defaults are torchaudio's.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Mel {
    sample_rate: usize,
    bands: usize,
    range: [f64; 2],
    scale: MelScale,
    is_normalized: bool,
}

impl Mel {
    /// `bands` filters on [`MelScale::Htk`], from 0 to half the sample rate, which is in hertz.
    pub fn new(sample_rate: usize, bands: usize) -> Self {
        let range = [0.0, (sample_rate / 2) as f64];
        Self { sample_rate, bands, range, scale: MelScale::Htk, is_normalized: false }
    }

    /// Sets where the first filter starts and the last one ends, in hertz.
    pub fn range(self, low: f64, high: f64) -> Self {
        Self { range: [low, high], ..self }
    }

    /// Sets the scale.
    pub fn scale(self, scale: MelScale) -> Self {
        Self { scale, ..self }
    }

    /// Sets whether each filter has an area of 1, as with torchaudio's `norm="slaney"`. By default
    /// each has a peak of 1.
    pub fn normalized(self, is_normalized: bool) -> Self {
        Self { is_normalized, ..self }
    }

    /// The weights, as `[frequencies, bands]` on the CPU: torchaudio's `melscale_fbanks`. The
    /// frequencies are evenly spaced from 0 to half the sample rate. A band that is narrower than
    /// their spacing may have no weight at all.
    #[track_caller]
    pub fn filters(&self, frequencies: usize, dtype: DType) -> Result<Tensor> {
        let Self { sample_rate, bands, range: [low, high], scale, is_normalized } = *self;
        function("mel_filters", &[], || {
            ensure!(sample_rate > 1, Invalid, "the sample rate can't be {sample_rate}");
            ensure!(bands > 0, Invalid, "there must be at least one band");
            let is_range = 0.0 <= low && low < high && high.is_finite();
            ensure!(is_range, Invalid, "there is no range from {low} to {high} Hz");
            let (first, count) = (scale.mels(low), bands.saturating_add(2));
            let step = (scale.mels(high) - first) / (count - 1) as f64;
            let edges =
                float_table(&[count], |i| scale.hertz(first + i as f64 * step), DType::F64)?;
            let edges = edges.to_vec::<f64>()?;
            let spacing = (sample_rate / 2) as f64 / (frequencies.max(2) - 1) as f64;
            let weight = |index: usize| {
                let hertz = (index / bands) as f64 * spacing;
                let [start, peak, end] = [0, 1, 2].map(|edge| edges[index % bands + edge]);
                let height = if is_normalized { 2.0 / (end - start) } else { 1.0 };
                ((hertz - start) / (peak - start)).min((end - hertz) / (end - peak)).max(0.0)
                    * height
            };
            float_table(&[frequencies, bands], weight, dtype)
        })
    }
}

/// The power in each mel band of each frame of `[…, samples]`, as `[…, bands, frames]`.
#[track_caller]
pub fn mel_spectrogram(signal: &Tensor, window: &Tensor, stft: &Stft, mel: &Mel) -> Result<Tensor> {
    function("mel_spectrogram", &[signal, window], || {
        ensure!(stft.is_one_sided, Invalid, "mel filters take one-sided spectra");
        let power = spectrogram(signal, window, stft, 2.0)?;
        let filters = mel.filters(stft.frame_len / 2 + 1, power.dtype())?.to(power.device())?;
        power.transpose(-1, -2)?.matmul(&filters)?.transpose(-1, -2)
    })
}
