//! Fourier transforms, their windows, and the mel scale.
//!
//! The last axis of a signal has size 1 if it is real, and size 2 if it is complex.

use std::cmp::Ordering;

use overdub_core::audio::{self, Stft, Window};
use overdub_core::fft::Fft;
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure};

use super::call::{self, invalid};
use super::host::expect_floats;
use super::{Call, Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("DFT", 17, 1..=2, |node| {
        let axis = node.int("axis").unwrap_or(1);
        dft(node, axis)
    })
    .settings_from(1),
    op("DFT", 20, 1..=3, |node| dft(node, -2)).settings_from(1),
    op("STFT", 17, 2..=4, stft).settings_from(1),
    op("HannWindow", 17, 1..=1, |node| window(node, Window::Hann)).settings_from(0),
    op("BlackmanWindow", 17, 1..=1, |node| window(node, Window::Blackman)).settings_from(0),
    op("HammingWindow", 17, 1..=1, |node| {
        window(node, Window::Cosines([25.0 / 46.0, 21.0 / 46.0, 0.0]))
    })
    .settings_from(0),
    op("HammingWindow", 29, 1..=1, |node| {
        let terms = [node.float_or("alpha", 0.54), node.float_or("beta", 0.46), 0.0];
        window(node, Window::Cosines(terms))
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

/// Runs a transform of real or complex signals, and returns its results in ONNX's form. It runs in
/// `f64`, because ONNX's tests allow less error near 0 than a sum in `f32` has.
fn transformed(x: &Tensor, transform: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    expect_floats(x)?;
    let wide = on_host(x)?;
    let y = transform(&match x.size(-1)? {
        1 => wide.squeeze(-1)?,
        2 => wide.view_as_complex()?,
        _ => return Err(invalid("the last axis must have size 1 or 2")),
    })?;
    let y = if y.dtype().is_complex() { y.view_as_real() } else { y.unsqueeze(-1) };
    y?.cast(x.dtype())?.to(x.device())
}

fn on_host(x: &Tensor) -> Result<Tensor> {
    x.to(&Device::cpu())?.cast(DType::F64)
}

fn dft(node: &mut Setup<'_>, default_axis: i64) -> Kernel {
    let (is_inverse, is_one_sided) = (node.flag("inverse", false), node.flag("onesided", false));
    one(move |x| {
        let rank = x[0].rank();
        let axis = call::axis(x.scalar(2)?.unwrap_or(default_axis), rank)?;
        ensure!(axis + 1 < rank, Invalid, "the last axis holds the parts of a number");
        let options = positive(x, 1)?.map_or_else(Fft::new, |length| Fft::new().lengths([length]));
        transformed(&x[0], |signals| match (is_inverse, is_one_sided) {
            (false, false) => options.fft(signals, axis),
            (true, false) => options.ifft(signals, axis),
            (false, true) => options.rfft(signals, axis),
            (true, true) => options.irfft(signals, axis),
        })
    })
}

fn stft(node: &mut Setup<'_>) -> Kernel {
    let is_one_sided = node.flag("onesided", true);
    one(move |x| {
        // PyTorch exports real signals without the last axis.
        let signals = if x[0].rank() == 2 { x[0].unsqueeze(2)? } else { x[0].clone() };
        ensure!(signals.rank() == 3, Invalid, "the signals must be [batch, samples, 1 or 2]");
        let len = positive(x, 3)?.or(x.get(2).map(Tensor::len));
        let len = len.map_or_else(|| signals.size(1), Ok)?;
        let window = x.get(2).map_or_else(|| Tensor::ones([len], DType::F64), on_host)?;
        ensure!(window.shape() == [len], Invalid, "the window must have the shape [{len}]");
        let hop = positive(x, 1)?.unwrap_or(1);
        let options = Stft::new(len).hop(hop).padding(None).one_sided(is_one_sided);
        transformed(&signals, |signals| audio::stft(signals, &window, &options)?.transpose(1, 2))
    })
}

fn output_dtype(node: &mut Setup<'_>) -> DType {
    let code = node.int("output_datatype").unwrap_or(1);
    node.dtype(code)
}

fn window(node: &mut Setup<'_>, window: Window) -> Kernel {
    let (is_periodic, dtype) = (node.flag("periodic", true), output_dtype(node));
    one(move |x| {
        let len = call::sizes(&[x.scalar(0)?.unwrap_or_default()])?[0];
        call::check_entries(len)?;
        // Unlike PyTorch, ONNX makes no exception for a periodic window of one weight.
        let weights = window.symmetric(len + usize::from(is_periodic), DType::F64)?;
        x.place(&weights.slice(0, ..len)?.cast(dtype)?)
    })
}

/// Returns the mel filter bank as `[frequencies, bands]`. Each band is a triangle from its lower
/// neighbour's centre to its upper neighbour's. ONNX rounds those to whole frequencies, so this isn't
/// [`audio::Mel`].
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
