//! Fourier transforms and audio, beyond the values in `oracle/signals.rs`.

use std::f64::consts::TAU;

use overdub::audio::{self, Mel, Stft, Window};
use overdub::fft::{self, Fft};
use overdub::random::{self, Generator};

use super::*;

fn noise(shape: impl overdub::size::Shape) -> Tensor {
    Generator::new(1).scope(|| random::normal(shape, DType::F32)).unwrap()
}

#[test]
fn a_long_tone_has_one_frequency_at_any_length() -> Result<()> {
    // A power of two, a product of all the radices, a prime, and twice a prime.
    for length in [1 << 14, 44_100, 10_007, 2 * 4999] {
        let tone =
            (Tensor::arange(length)?.cast(DType::F64)? * (TAU * 37.0 / length as f64))?.cos()?;
        for (dtype, tolerance) in [(DType::F64, 1e-13), (DType::F32, 1e-6)] {
            let spectrum = (fft::rfft(&tone.cast(dtype)?, 0)? * (2.0 / length as f64))?;
            let expected = spectrum.full_like(0)?.with_slice(0, 37..38, 1)?;
            let error = (spectrum - expected)?.abs()?.max(0)?.cast(DType::F64)?.item::<f64>()?;
            assert!(error < tolerance, "{length} of {dtype}: {error}");
        }
    }
    Ok(())
}

#[test]
fn a_nan_stays_in_its_own_signal() -> Result<()> {
    let signals = noise([3, 22]).with_slice(0, 1..2, f32::NAN)?;
    let are_spoilt = fft::rfft(&signals, 1)?.is_nan()?.max(1)?;
    assert_eq!(are_spoilt.to_vec::<bool>()?, [false, true, false]);
    Ok(())
}

#[test]
fn one_compiled_function_serves_signals_of_any_length_on_any_device() -> Result<()> {
    for device in devices() {
        let window = Window::Hann.periodic(8, DType::F32)?.to(&device)?;
        let function = |x: &Tensor| {
            let (options, whole) =
                (Stft::new(8).samples(x.dim(0)?), Fft::new().lengths([x.dim(0)?]));
            let spectra =
                audio::stft(&whole.irfft(&fft::rfft(&(x * 2)?, 0)?, 0)?, &window, &options)?;
            audio::istft(&(spectra * 1.5)?, &window, &options)
        };
        let compiled =
            overdub::compile(|x: &Tensor| Ok((function(x)?, grad(x, |x| function(x)?.sum_all())?)));
        for length in [20, 33, 20, 20] {
            let x = noise([length]).to(&device)?;
            let (y, gradient) = compiled.call(&x)?;
            assert!(*y.device() == device);
            assert_near(&y, &values(&(x * 3)?), 1e-4);
            assert_near(&gradient, &vec![3.0; length], 1e-4);
        }
        assert_eq!(compiled.compilations(), 1);
    }
    Ok(())
}

#[test]
fn vmap_gives_each_signal_its_own_window_and_gradient() -> Result<()> {
    let (signals, windows) = (noise([3, 20]), (noise([3, 8]).abs()? + 0.5)?);
    let gradient = |(x, window): &(Tensor, Tensor)| {
        grad(x, |x| {
            let spectra = audio::stft(x, window, &Stft::new(8))?;
            audio::istft(&spectra.square()?, window, &Stft::new(8))?.sum_all()
        })
    };
    let all = overdub::vmap(&(signals.clone(), windows.clone()), gradient)?;
    for sample in 0..3 {
        let alone = gradient(&(signals.at(0, sample)?, windows.at(0, sample)?))?;
        assert_near(&all.at(0, sample)?, &values(&alone), 1e-3);
    }
    Ok(())
}

#[test]
fn no_signals_have_no_spectra() -> Result<()> {
    assert_eq!(fft::rfft(&ones([0, 6]), 1)?.shape(), [0, 4]);
    let power =
        audio::mel_spectrogram(&ones([0, 16]), &ones([8]), &Stft::new(8), &Mel::new(8000, 2));
    assert_eq!(power?.shape(), [0, 2, 9]);
    Ok(())
}

#[test]
fn impossible_options_are_errors() -> Result<()> {
    let (x, hann) = (noise([32]), Window::Hann.periodic(8, DType::F32)?);
    let (spectra, uncentred) = (audio::stft(&x, &hann, &Stft::new(8))?, Stft::new(8).padding(None));
    let compiled =
        overdub::compile(|(z, window): &(Tensor, Tensor)| audio::istft(z, window, &uncentred));
    let failures = [
        ("at least 1, not 0", fft::fft(&ones([0]), 0)),
        ("at least 1, not 0", fft::irfft(&ones([1]), 0)),
        ("no axis to transform", fft::fft(&scalar(1.0), ..)),
        ("2 lengths for 1 axes", Fft::new().lengths([4, 4]).fft(&x, 0)),
        ("expected floats", fft::fft(&Tensor::arange(4)?, 0)),
        ("could not allocate", Fft::new().lengths([1usize << 50]).rfft(&x, 0)),
        ("have no frequencies", fft::fftfreq(4, 0.0, DType::F32)),
        ("the hop must be", audio::stft(&x, &hann, &Stft::new(8).hop(0))),
        ("1 to 4 weights", audio::stft(&x, &hann, &Stft::new(4))),
        ("of 8 doesn't fit in 5", audio::stft(&ones([5]), &hann, &uncentred)),
        ("no one-sided spectrum", audio::stft(&x.cast(DType::C64)?, &hann, &Stft::new(8))),
        ("must have 9 frequencies", audio::istft(&spectra, &hann, &Stft::new(16))),
        ("leaves gaps", audio::istft(&spectra, &hann, &Stft::new(8).hop(9))),
        ("every window is zero", audio::istft(&spectra, &hann, &uncentred)),
        ("every window is zero", compiled.call(&(spectra.clone(), hann.clone()))),
        ("power can't be 0", audio::spectrogram(&x, &hann, &Stft::new(8), 0.0)),
        ("no range from", Mel::new(8000, 4).range(900.0, 300.0).filters(5, DType::F32)),
        ("overflow", Mel::new(8000, usize::MAX / 2).filters(5, DType::F32)),
        ("isn't a floating-point type", Window::Hann.periodic(4, DType::I32)),
    ];
    for (message, outcome) in failures {
        let error = outcome.expect_err(message).to_string();
        assert!(error.contains(message), "{error}");
    }
    Ok(())
}
