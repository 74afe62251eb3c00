//! Complex numbers, Fourier transforms and audio. A complex tensor is stored as its pairs of parts.

use overdub::audio::{self, Mel, MelScale, Stft, Window};
use overdub::fft::{self, Fft, Norm};
use overdub::ops::{self, Padding};
use overdub::{Complex, math};

use super::*;

#[rustfmt::skip]
pub(super) const CASES: &[(&str, Function)] = &[
    ("complex", |x| Tensor::complex(&x[0], &x[1])?.view_as_real()),
    ("polar", |x| Tensor::polar(&x[0], &x[1])?.view_as_real()),
    ("cast_to_complex", |x| (x[0].cast(x[0].dtype().complex())? * Complex::new(0.0, 1.0))?.view_as_real()),
    ("complex_exp", |x| on(x, |z| z[0].exp())),
    ("complex_log", |x| on(x, |z| z[0].log())),
    ("complex_expm1", |x| on(x, |z| z[0].expm1())),
    ("complex_log1p", |x| on(x, |z| z[0].log1p())),
    ("complex_sqrt", |x| on(x, |z| z[0].sqrt())),
    ("complex_sin", |x| on(x, |z| z[0].sin())),
    ("complex_cos", |x| on(x, |z| z[0].cos())),
    ("complex_tan", |x| on(x, |z| z[0].tan())),
    ("complex_sinh", |x| on(x, |z| z[0].sinh())),
    ("complex_cosh", |x| on(x, |z| z[0].cosh())),
    ("complex_tanh", |x| on(x, |z| z[0].tanh())),
    ("complex_asin", |x| on(x, |z| z[0].asin())),
    ("complex_acos", |x| on(x, |z| z[0].acos())),
    ("complex_atan", |x| on(x, |z| z[0].atan())),
    ("complex_asinh", |x| on(x, |z| z[0].asinh())),
    ("complex_acosh", |x| on(x, |z| z[0].acosh())),
    ("complex_atanh", |x| on(x, |z| z[0].atanh())),
    ("complex_abs", |x| on(x, |z| z[0].abs())),
    ("complex_angle", |x| on(x, |z| z[0].angle())),
    ("complex_sgn", |x| on(x, |z| z[0].sign())),
    ("complex_conj", |x| on(x, |z| z[0].conj())),
    ("complex_real", |x| on(x, |z| z[0].real())),
    ("complex_imag", |x| on(x, |z| z[0].imag())),
    ("complex_neg", |x| on(x, |z| -&z[0])),
    ("complex_add", |x| on(x, |z| &z[0] + &z[1])),
    ("complex_sub", |x| on(x, |z| &z[0] - &z[1])),
    ("complex_mul", |x| on(x, |z| &z[0] * &z[1])),
    ("complex_div", |x| on(x, |z| &z[0] / &z[1])),
    ("complex_pow", |x| on(x, |z| z[0].pow(&z[1]))),
    ("complex_pow_2", |x| on(x, |z| z[0].pow(2))),
    ("complex_scalars", |x| on(x, |z| math!((2 - z[0]) * (0.5 - 2 * -Complex::new(0.0, 1.0)) + 1.5 / z[0]))),
    ("complex_eq", |x| on(x, |z| z[0].eq(&z[1]))),
    ("complex_ne", |x| on(x, |z| z[0].ne(&z[1]))),
    ("complex_matmul", |x| on(x, |z| z[0].matmul(&z[1]))),
    ("complex_linear", |x| on(x, |z| ops::linear(&z[0], &z[1], Some(&z[2])))),
    ("complex_einsum", |x| on(x, |z| ops::einsum("bix,iox->box", z))),
    ("complex_sum", |x| on(x, |z| z[0].sum(1))),
    ("complex_mean", |x| on(x, |z| z[0].mean(1))),
    ("complex_prod", |x| on(x, |z| z[0].prod(1))),
    ("complex_cumsum", |x| on(x, |z| z[0].cumsum(1))),
    ("complex_var", |x| on(x, |z| z[0].var(1, 1))),
    ("complex_std", |x| on(x, |z| z[0].std(1, 1))),
    ("complex_norm", |x| on(x, |z| z[0].norm(1))),
    ("complex_select", |x| on(x, |z| z[0].select(&z[1], &z[2]))),
    ("complex_views", |x| on(x, |z| z[0].transpose(0, 1)?.reshape([2, 3])?.slice_by(1, .., 2)?.broadcast_to([2, 2, 2]))),
    ("complex_index", |x| on(x, |z| z[0].index_select(1, &z[1]))),
    ("complex_join", |x| on(x, |z| ops::pad(&ops::concat(z, 0)?, [[1, 2]], Padding::Constant(0.0)))),

    ("fft", |x| on(x, |z| fft::fft(&z[0], -1))),
    ("ifft", |x| on(x, |z| fft::ifft(&z[0], 0))),
    ("fft_of_reals", |x| fft::fft(&x[0], ..)?.view_as_real()),
    ("rfft", |x| fft::rfft(&x[0], -1)?.view_as_real()),
    ("irfft", |x| on(x, |z| fft::irfft(&z[0], -1))),
    ("irfft_odd", |x| on(x, |z| Fft::new().lengths([7]).norm(Norm::Forward).irfft(&z[0], -1))),
    ("rfftn", |x| Fft::new().lengths([3, 5]).norm(Norm::Ortho).rfft(&x[0], [2, 0])?.view_as_real()),
    ("irfftn", |x| on(x, |z| Fft::new().lengths([3, 4]).norm(Norm::Ortho).irfft(&z[0], [0, 1]))),
    ("fftshift", |x| fft::fftshift(&x[0], ..)),
    ("ifftshift", |x| fft::ifftshift(&x[0], 0)),
    ("fftfreq", |x| &x[0] * fft::fftfreq(x[0].len(), 0.25, x[0].dtype())?.to(x[0].device())),
    ("rfftfreq", |x| &x[0] * fft::rfftfreq(5, 0.25, x[0].dtype())?.to(x[0].device())),

    ("windows_of_audio", windowed),
    ("stft", |x| audio::stft(&x[0], &x[1], &Stft::new(8))?.view_as_real()),
    ("stft_options", |x| audio::stft(&x[0], &x[1], &Stft::new(7).hop(3).padding(None).normalized(true))?.view_as_real()),
    ("stft_two_sided", |x| {
        let options = Stft::new(4).hop(5).padding(Some(Padding::Constant(0.0))).one_sided(false);
        audio::stft(&x[0].view_as_complex()?, &x[1], &options)?.view_as_real()
    }),
    ("istft", |x| audio::istft(&x[0].view_as_complex()?, &x[1], &Stft::new(8).hop(3))),
    ("istft_options", |x| audio::istft(&x[0].view_as_complex()?, &x[1], &Stft::new(5).hop(2).normalized(true).samples(4))),
    ("istft_two_sided", |x| {
        let options = Stft::new(4).hop(2).padding(None).one_sided(false).samples(9);
        audio::istft(&x[0].view_as_complex()?, &x[1], &options)?.view_as_real()
    }),
    ("spectrogram", |x| audio::spectrogram(&x[0], &x[1], &Stft::new(6).hop(4), 1.0)),
    ("mel_spectrogram", |x| audio::mel_spectrogram(&x[0], &x[1], &Stft::new(16).hop(5), &Mel::new(8000, 3))),
    ("mel_filters", |x| {
        let mel = Mel::new(16_000, 4).range(200.0, 7000.0).scale(MelScale::Slaney).normalized(true);
        (mel.filters(12, x[0].dtype())?.to(x[0].device())? * 1000)? * &x[0]
    }),
    ("power_to_db", |x| audio::power_to_db(&x[0].promoted()?, Some(12.0))? / 10),
    ("db_to_power", |x| audio::db_to_power(&x[0])),
];

/// Runs a function of complex tensors on their parts.
fn on(parts: &[Tensor], function: Function) -> Result<Tensor> {
    let joined =
        |x: &Tensor| if x.dtype().is_float() { x.view_as_complex() } else { Ok(x.clone()) };
    let y = function(&parts.iter().map(joined).collect::<Result<Vec<_>>>()?)?;
    if y.dtype().is_complex() { y.view_as_real() } else { Ok(y) }
}

fn windowed(x: &[Tensor]) -> Result<Tensor> {
    let (len, dtype) = (x[0].len(), x[0].dtype());
    let forms = [Window::Hann, Window::Hamming, Window::Blackman]
        .map(|window| [window.periodic(len, dtype), window.symmetric(len, dtype)]);
    let forms = forms.into_iter().flatten().collect::<Result<Vec<_>>>()?;
    ops::stack(forms, 0)?.to(x[0].device()) * &x[0]
}
