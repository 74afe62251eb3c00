//! Discrete Fourier transforms of any length, with the conventions of `torch.fft`.
//!
//! Each function takes one axis or several, so `fft(&x, [-2, -1])` is PyTorch's `fft2`, and
//! `fft(&x, ..)` its `fftn`. [`Fft`] sets the lengths and the normalisation.
//!
//! ```
//! use overdub::prelude::*;
//! use overdub::{Complex, fft};
//!
//! let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [4])?;
//! let spectrum = fft::rfft(&x, 0)?;
//! assert_eq!(spectrum.at(0, 1)?.item::<Complex<f32>>()?, Complex::new(-2.0, 2.0));
//! assert_eq!(fft::irfft(&spectrum, 0)?.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), overdub::Error>(())
//! ```
//!
//! The transforms run on the CPU. A tensor on a GPU is copied to the host and back, in a compiled
//! function too. 16-bit floats are transformed as `f32`, and give `c64`.

use crate::error::ensure;
use crate::op::{Fourier, function, run};
use crate::ops::concat;
use crate::ops::create::float_table;
use crate::size::{Shape, Size};
use crate::{Adapt, Axes, DType, Device, Result, Tensor};

/// Which direction is divided by the length, so that the two are inverses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Norm {
    /// The inverse transform is.
    #[default]
    Backward,
    /// Both are divided by its square root, and so keep the norm.
    Ortho,
    /// The forward transform is.
    Forward,
}

/// The options of a transform. The functions of this module are its methods, with the defaults.
///
/// ```
/// use overdub::fft::{Fft, Norm};
/// use overdub::prelude::*;
///
/// let padded = Fft::new().lengths([16]).norm(Norm::Ortho);
/// assert_eq!(padded.rfft(&Tensor::ones([3, 10], DType::F32)?, -1)?.shape(), [3, 9]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Fft {
    lengths: Option<Vec<Size>>,
    norm: Norm,
}

impl Fft {
    /// The default options: the input's own lengths, and [`Norm::Backward`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the signal's length along each transformed axis: PyTorch's `n` or `s`. The input is cut
    /// or padded with zeros to suit.
    pub fn lengths(self, lengths: impl Shape) -> Self {
        Self { lengths: Some(lengths.sizes().into_vec()), ..self }
    }

    /// Sets the normalisation.
    pub fn norm(self, norm: Norm) -> Self {
        Self { norm, ..self }
    }

    /// [`fft`] with these options.
    #[track_caller]
    pub fn fft(&self, x: &Tensor, axes: impl Axes) -> Result<Tensor> {
        function("fft", &[x], || self.transform(x, &axes.resolve_all(x.rank())?, [false, false]))
    }

    /// [`ifft`] with these options.
    #[track_caller]
    pub fn ifft(&self, x: &Tensor, axes: impl Axes) -> Result<Tensor> {
        function("ifft", &[x], || self.transform(x, &axes.resolve_all(x.rank())?, [true, false]))
    }

    /// [`rfft`] with these options.
    #[track_caller]
    pub fn rfft(&self, x: &Tensor, axes: impl Axes) -> Result<Tensor> {
        function("rfft", &[x], || self.transform(x, &axes.resolve_all(x.rank())?, [false, true]))
    }

    /// [`irfft`] with these options.
    #[track_caller]
    pub fn irfft(&self, x: &Tensor, axes: impl Axes) -> Result<Tensor> {
        function("irfft", &[x], || self.transform(x, &axes.resolve_all(x.rank())?, [true, true]))
    }

    fn transform(
        &self,
        x: &Tensor,
        axes: &[usize],
        [is_inverse, is_real]: [bool; 2],
    ) -> Result<Tensor> {
        x.expect_float_or_complex()?;
        let (count, given) = (axes.len(), self.lengths.as_ref().map_or(axes.len(), Vec::len));
        ensure!(count > 0, Invalid, "there is no axis to transform");
        ensure!(given == count, Invalid, "there are {given} lengths for {count} axes");
        let mut y = x.to(&Device::cpu())?.promoted()?;
        for step in 0..count {
            // The last axis is the one-sided one, so its turn is next to the real signal.
            let place = if is_inverse { step } else { count - 1 - step };
            let (axis, is_real) = (axes[place], is_real && place == count - 1);
            let size = x.dims()[axis];
            let natural = if is_real && is_inverse { (size - 1) * 2 } else { size };
            let length = self.lengths.as_ref().map_or(natural, |lengths| lengths[place]);
            y = along(&y, axis, Fourier { is_inverse, is_real, length, norm: self.norm })?;
        }
        y.to(x.device())
    }
}

/// Applies `op` along one axis, which is first cut or padded to the size that it takes.
fn along(x: &Tensor, axis: usize, op: Fourier) -> Result<Tensor> {
    ensure!(op.length.hint() > 0, Invalid, "the length must be at least 1, not {}", op.length);
    let wanted = if op.is_inverse { op.frequencies() } else { op.length };
    let rows = x.transpose(axis, -1)?.slice(-1, ..wanted.min(x.dims()[axis]))?;
    let rows = rows.spread(x.rank() - 1, 0, 1, wanted)?;
    let y = match op.is_real && !op.is_inverse {
        true => run(&op, &[&rows])?,
        false => run(&op, &[&rows.cast(x.dtype().complex())?.view_as_real()?])?,
    };
    let y = if op.is_real && op.is_inverse { y } else { y.view_as_complex()? };
    y.transpose(axis, -1)
}

/// The spectrum of real or complex signals: `y[k] = Σ x[j] exp(-2πijk / length)`.
#[track_caller]
pub fn fft(x: &Tensor, axes: impl Axes) -> Result<Tensor> {
    Fft::new().fft(x, axes)
}

/// The inverse of [`fft`].
#[track_caller]
pub fn ifft(x: &Tensor, axes: impl Axes) -> Result<Tensor> {
    Fft::new().ifft(x, axes)
}

/// The spectrum of real signals. Along the last of `axes` it has only the first `length / 2 + 1`
/// frequencies, since the rest are their conjugates.
#[track_caller]
pub fn rfft(x: &Tensor, axes: impl Axes) -> Result<Tensor> {
    Fft::new().rfft(x, axes)
}

/// The inverse of [`rfft`], for a signal of even length. An odd length must be given through
/// [`Fft::lengths`], because it has as many frequencies as the even one below it.
#[track_caller]
pub fn irfft(x: &Tensor, axes: impl Axes) -> Result<Tensor> {
    Fft::new().irfft(x, axes)
}

/// Moves frequency 0 to the middle of each of `axes`, so that the frequencies ascend.
#[track_caller]
pub fn fftshift(x: &Tensor, axes: impl Axes) -> Result<Tensor> {
    function("fftshift", &[x], || swap_halves(x, &axes.resolve_all(x.rank())?, 1))
}

/// The inverse of [`fftshift`].
#[track_caller]
pub fn ifftshift(x: &Tensor, axes: impl Axes) -> Result<Tensor> {
    function("ifftshift", &[x], || swap_halves(x, &axes.resolve_all(x.rank())?, 0))
}

/// Along an axis of odd size, the first half has the middle element if `extra` is 1.
fn swap_halves(x: &Tensor, axes: &[usize], extra: usize) -> Result<Tensor> {
    axes.iter().try_fold(x.clone(), |x, &axis| {
        let (size, first) = (x.dims()[axis], (x.dims()[axis] + extra) / 2);
        concat(x.split(axis, [first, size - first])?.iter().rev(), axis)
    })
}

/// The frequency of each result of [`fft`], for samples that are `spacing` apart. It is on the CPU.
#[track_caller]
pub fn fftfreq(length: usize, spacing: f64, dtype: DType) -> Result<Tensor> {
    let cycles =
        |k: usize| if k < length.div_ceil(2) { k as f64 } else { k as f64 - length as f64 };
    function("fftfreq", &[], || {
        let duration = duration(length, spacing)?;
        float_table(&[length], |k| cycles(k) / duration, dtype)
    })
}

/// The frequency of each result of [`rfft`], for samples that are `spacing` apart. It is on the CPU.
#[track_caller]
pub fn rfftfreq(length: usize, spacing: f64, dtype: DType) -> Result<Tensor> {
    function("rfftfreq", &[], || {
        let duration = duration(length, spacing)?;
        float_table(&[length / 2 + 1], |k| k as f64 / duration, dtype)
    })
}

fn duration(length: usize, spacing: f64) -> Result<f64> {
    let duration = length as f64 * spacing;
    ensure!(duration.is_normal(), Invalid, "{length} samples {spacing} apart have no frequencies");
    Ok(duration)
}
