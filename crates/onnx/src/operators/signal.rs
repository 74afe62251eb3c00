//! Fourier transforms, their windows, and the mel scale.
//!
//! The last axis of a signal has size 1 if it is real, and size 2 if it is complex.

use std::cmp::Ordering;
use std::f64::consts::TAU;

use overdub_core::op::{Op, Outputs, Spec, apply};
use overdub_core::{DType, Element, Result, Tensor, ensure};
use overdub_kernels::fourier::{self, Frames, Transform};

use super::call::{self, invalid};
use super::host::{Elements, expect_floats, with_floats, written};
use super::{Call, Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("DFT", 17, 1..=2, |node| {
        let axis = node.int("axis").unwrap_or(1);
        dft(node, axis)
    })
    .settings_from(1),
    op("DFT", 20, 1..=3, |node| dft(node, -2)).settings_from(1),
    op("STFT", 17, 2..=4, stft).settings_from(1),
    op("HannWindow", 17, 1..=1, |node| window(node, [0.5, 0.5, 0.0])).settings_from(0),
    op("BlackmanWindow", 17, 1..=1, |node| window(node, [0.42, 0.5, 0.08])).settings_from(0),
    op("HammingWindow", 17, 1..=1, |node| window(node, [25.0 / 46.0, 21.0 / 46.0, 0.0]))
        .settings_from(0),
    op("HammingWindow", 29, 1..=1, |node| {
        let terms = [node.float_or("alpha", 0.54), node.float_or("beta", 0.46), 0.0];
        window(node, terms)
    })
    .settings_from(0),
    op("MelWeightMatrix", 17, 5..=5, |node| {
        let dtype = output_dtype(node);
        one(move |x| x.place(&mel_weights(x)?.cast(dtype)?))
    })
    .settings_from(0),
];

/// Reads an input that must be one positive integer.
fn positive(x: &Call<'_>, input: usize) -> Result<Option<usize>> {
    let Some(value) = x.scalar::<i64>(input)? else { return Ok(None) };
    ensure!(value > 0, Invalid, "input {input} must be positive, not {value}");
    call::check_entries(value as usize)?;
    Ok(Some(value as usize))
}

fn dft(node: &mut Setup<'_>, default_axis: i64) -> Kernel {
    let (is_inverse, is_one_sided) = (node.flag("inverse", false), node.flag("onesided", false));
    one(move |x| {
        let rank = x[0].rank();
        let axis = call::axis(x.scalar(2)?.unwrap_or(default_axis), rank)?;
        ensure!(axis + 1 < rank, Invalid, "the last axis holds the parts of a number");
        let samples = x[0].size(axis)?;
        let natural =
            if is_inverse && is_one_sided { 2 * samples.saturating_sub(1) } else { samples };
        let transform =
            Transform { length: positive(x, 1)?.unwrap_or(natural), is_inverse, is_one_sided };
        let frames = Frames { count: 1, len: samples.min(transform.input_len()), step: 0 };
        let signals = x[0].transpose(axis, rank - 2)?;
        let spectra = apply(&Fourier { frames, transform }, &[&signals])?.one()?;
        spectra.squeeze(-3)?.transpose(axis, rank - 2)
    })
}

fn stft(node: &mut Setup<'_>) -> Kernel {
    let is_one_sided = node.flag("onesided", true);
    one(move |x| {
        // PyTorch exports real signals without the last axis.
        let signals = if x[0].rank() == 2 { x[0].unsqueeze(2)? } else { x[0].clone() };
        ensure!(signals.rank() == 3, Invalid, "the signals must be [batch, samples, 1 or 2]");
        let (samples, window) = (signals.size(1)?, x.get(2));
        let step = positive(x, 1)?.unwrap_or(1);
        let len = positive(x, 3)?.or(window.map(Tensor::len)).unwrap_or(samples);
        let spare = samples
            .checked_sub(len)
            .ok_or_else(|| invalid(format!("a frame of {len} is longer than {samples} samples")))?;
        let fourier = Fourier {
            frames: Frames { count: spare / step + 1, len, step },
            transform: Transform { length: len, is_inverse: false, is_one_sided },
        };
        apply(&fourier, &Vec::from_iter([&signals].into_iter().chain(window)))?.one()
    })
}

/// The op that transforms each frame of `[…, samples, 1 or 2]`, after an optional window. It
/// returns `[…, frames, samples, 1 or 2]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Fourier {
    frames: Frames,
    transform: Transform,
}

impl Fourier {
    fn output_shape(&self, signals: &Tensor) -> Vec<usize> {
        let leading = &signals.shape()[..signals.rank() - 2];
        [leading, &[self.frames.count], &self.transform.output_shape()].concat()
    }
}

impl Op for Fourier {
    fn name(&self) -> &str {
        "fourier"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let (signals, Transform { is_inverse, is_one_sided, .. }) = (inputs[0], self.transform);
        expect_floats(signals)?;
        let parts = signals.size(-1)?;
        ensure!(matches!(parts, 1 | 2), Invalid, "the last axis must have size 1 or 2");
        let is_real = parts == 1 || is_inverse || !is_one_sided;
        ensure!(is_real, Invalid, "a complex signal has no one-sided spectrum");
        if let Some(window) = inputs.get(1) {
            let len = self.frames.len;
            ensure!(window.shape() == [len], Invalid, "the window must have the shape [{len}]");
        }
        Ok(Spec::shaped(&self.output_shape(signals), signals).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let x = inputs[0];
        let shape = [x.shape()[..x.rank() - 2].iter().product(), x.size(-2)?, x.size(-1)?];
        with_floats!(x, T => written(&self.output_shape(x), x.device(), |out: &mut [T]| {
            let signals = Elements::of(x, T::DTYPE)?;
            let window = inputs.get(1).map(|window| Elements::of(window, T::DTYPE)).transpose()?;
            let window = window.as_ref().map(Elements::get).transpose()?;
            Ok(fourier::transform(signals.get()?, shape, self.frames, window, self.transform, out)?)
        }))
    }
}

fn output_dtype(node: &mut Setup<'_>) -> DType {
    let code = node.int("output_datatype").unwrap_or(1);
    node.dtype(code)
}

/// The window `a - b cos θ + c cos 2θ`, over one turn of `θ`.
fn window(node: &mut Setup<'_>, [a, b, c]: [f64; 3]) -> Kernel {
    let (is_periodic, dtype) = (node.flag("periodic", true), output_dtype(node));
    one(move |x| {
        let len = call::sizes(&[x.scalar(0)?.unwrap_or_default()])?[0];
        call::check_entries(len)?;
        let period = len as f64 - f64::from(!is_periodic);
        let angles = (0..len).map(|i| TAU * i as f64 / period);
        let values = angles.map(|angle| a - b * angle.cos() + c * (2.0 * angle).cos());
        x.place(&Tensor::from_vec(values.collect(), [len])?.cast(dtype)?)
    })
}

/// Returns the mel filter bank as `[frequencies, bands]`. Each band is a triangle from its lower
/// neighbour's centre to its upper neighbour's.
fn mel_weights(x: &Call<'_>) -> Result<Tensor> {
    let [bands, length, rate] = [0, 1, 2].map(|input| positive(x, input));
    let [bands, length, rate] = [bands?, length?, rate?].map(Option::unwrap_or_default);
    let [low, high] = [x.scalar::<f64>(3)?, x.scalar(4)?].map(Option::unwrap_or_default);
    let frequencies = length / 2 + 1;
    call::check_entries(frequencies.saturating_mul(bands))?;

    let bin = |hertz: f64| ((length + 1) as f64 * hertz / rate as f64).floor();
    let is_in_range = 0.0 <= low && low <= high && bin(high) < frequencies as f64;
    ensure!(is_in_range, Invalid, "a rate of {rate} has no range from {low} to {high} Hz");
    // Mels are a multiple of this logarithm, and the multiple cancels.
    let [low, high] = [low, high].map(|hertz| (hertz / 700.0).ln_1p());
    let step = (high - low) / (bands + 2) as f64;
    let edge = |index: usize| bin(700.0 * (low + index as f64 * step).exp_m1()) as usize;

    let mut weights = vec![0.0; frequencies * bands];
    for band in 0..bands {
        let [start, centre, end] = [band, band + 1, band + 2].map(edge);
        for frequency in start..end.max(centre + 1).min(frequencies) {
            weights[frequency * bands + band] = match frequency.cmp(&centre) {
                Ordering::Less => (frequency - start) as f64 / (centre - start) as f64,
                Ordering::Equal => 1.0,
                Ordering::Greater => (end - frequency) as f64 / (end - centre) as f64,
            };
        }
    }
    Tensor::from_vec(weights, [frequencies, bands])
}
