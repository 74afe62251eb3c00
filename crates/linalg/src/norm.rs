//! Norms of vectors and of matrices.

use overdub_core::op::function;
use overdub_core::{Axes, Result, Tensor, ensure};

use crate::host::{expect_real, matrix_dims};
use crate::svdvals;

/// Returns `(Σ |x|ᵖ)^(1/p)` over some axes, where `p` is the `order`. Its gradient at zero is zero.
///
/// An order of 0 counts the elements that aren't zero, and ∞ and -∞ give the largest and the smallest
/// absolute value. It runs on any device.
#[track_caller]
pub fn vector_norm(x: &Tensor, order: f64, axes: impl Axes) -> Result<Tensor> {
    function("vector_norm", &[x], || {
        expect_real(x)?;
        ensure!(!order.is_nan(), Invalid, "the order is NaN");
        let wide = x.promoted()?;
        let norm = match order {
            0.0 => wide.ne(0)?.cast(wide.dtype())?.sum(axes),
            1.0 => wide.abs()?.sum(axes),
            2.0 => wide.norm(axes),
            f64::INFINITY => wide.abs()?.max(axes),
            f64::NEG_INFINITY => wide.abs()?.min(axes),
            _ => power(&power(&wide.abs()?, order)?.sum(axes)?, order.recip()),
        };
        norm?.cast(x.dtype())
    })
}

/// Returns `x` to a power, with a slope of zero at zero.
fn power(x: &Tensor, exponent: f64) -> Result<Tensor> {
    let is_nonzero = x.ne(0)?;
    is_nonzero.select(&is_nonzero.select(x, 1)?.pow(exponent)?, 0f64.powf(exponent))
}

/// Which norm [`matrix_norm`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MatrixNorm {
    /// The root of the sum of the squares: PyTorch's `"fro"`.
    Frobenius,
    /// The sum of the singular values: `"nuc"`.
    Nuclear,
    /// The largest singular value: `2`.
    Spectral,
    /// The largest sum of a column's absolute values: `1`.
    One,
    /// The largest sum of a row's absolute values: `inf`.
    Infinity,
}

/// Returns a norm of each matrix. Only those that need singular values go through the host.
#[track_caller]
pub fn matrix_norm(a: &Tensor, norm: MatrixNorm) -> Result<Tensor> {
    function("matrix_norm", &[a], || {
        expect_real(a)?;
        matrix_dims(a)?;
        let wide = a.promoted()?;
        let norm = match norm {
            MatrixNorm::Frobenius => wide.norm([-2, -1]),
            MatrixNorm::Nuclear => svdvals(&wide)?.sum(-1),
            MatrixNorm::Spectral => svdvals(&wide)?.max(-1),
            MatrixNorm::One => wide.abs()?.sum(-2)?.max(-1),
            MatrixNorm::Infinity => wide.abs()?.sum(-1)?.max(-1),
        };
        norm?.cast(a.dtype())
    })
}
