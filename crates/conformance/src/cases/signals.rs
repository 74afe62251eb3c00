//! Complex tensors, and the transforms that go through the host.

use overdub_core::audio::{self, Stft};
use overdub_core::fft;

use super::*;

pub(super) const CASES: &[Case] = cases! {
    "complex arithmetic": WIDE, [Any(&[5, 7, 2]), Positive(&[7, 2])], arithmetic;
    "fourier transforms": WIDE, [Any(&[3, 14])], transforms;
    "short-time transforms": F32, [Any(&[2, 50]), Positive(&[12])], short_time;
};

fn arithmetic(x: &[Tensor]) -> Result<Tensor> {
    let (z, w) = (x[0].view_as_complex()?, x[1].view_as_complex()?);
    joined([&z * &w, &z / &w, z.conj()?.matmul(&w)].map(|y| y?.view_as_real()))
}

fn transforms(x: &[Tensor]) -> Result<Tensor> {
    let spectrum = fft::rfft(&x[0], ..)?;
    joined([spectrum.view_as_real(), fft::irfft(&spectrum.square()?, ..)])
}

fn short_time(x: &[Tensor]) -> Result<Tensor> {
    let options = Stft::new(12);
    let spectra = audio::stft(&x[0], &x[1], &options)?;
    joined([spectra.abs(), audio::istft(&spectra.conj()?, &x[1], &options)])
}
