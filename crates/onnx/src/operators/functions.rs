//! The trigonometric and hyperbolic functions, and the rarer activations.
//!
//! They are formulas in other ops, in forms that neither overflow nor lose small values.

use std::f64::consts::LN_2;

use overdub_core::{Result, Tensor, ensure, size};

use super::call::as_floats;
use super::host::expect_floats;
use super::{Kernel, Operator, Setup, one, op, standard};

pub(super) const OPERATORS: &[Operator] = &[
    op("Log1p", 29, 1..=1, |_| one(|x| x[0].log1p())),
    op("Expm1", 29, 1..=1, |_| one(|x| x[0].expm1())),
    op("Tan", 7, 1..=1, |_| formula(|x| x.sin()? / x.cos())),
    op("Atan", 7, 1..=1, |_| formula(Tensor::atan)),
    op("Asin", 7, 1..=1, |_| formula(|x| (x / ((1.0 - x)? * (x + 1))?.sqrt())?.atan())),
    op("Acos", 7, 1..=1, |_| formula(|x| ((1.0 - x)? / (x + 1))?.sqrt()?.atan()? * 2)),
    op("Cosh", 9, 1..=1, |_| formula(cosh)),
    op("Sinh", 9, 1..=1, |_| formula(|x| x.tanh()? * cosh(x))),
    op("Asinh", 9, 1..=1, |_| formula(asinh)),
    op("Acosh", 9, 1..=1, |_| formula(|x| asinh(&((x - 1)? / 2)?.sqrt()?)? * 2)),
    op("Atanh", 9, 1..=1, |_| formula(|x| (x.log1p()? - (-x)?.log1p())? / 2)),
    op("ThresholdedRelu", 10, 1..=1, |node| {
        let threshold = node.float_or("alpha", 1.0);
        one(move |x| x[0].gt(threshold)?.select(&x[0], 0))
    }),
    op("Shrink", 9, 1..=1, |node| {
        let (bound, bias) = (node.float_or("lambd", 0.5), node.float_or("bias", 0.0));
        one(move |x| {
            as_floats(&x[0], |x| {
                x.lt(-bound)?.select(&(x + bias)?, x.gt(bound)?.select(&(x - bias)?, 0))
            })
        })
    }),
    op("Swish", 24, 1..=1, |node| {
        let alpha = node.float_or("alpha", 1.0);
        one(move |x| swish(&x[0], alpha))
    }),
    op("SwiGLU", 28, 2..=2, |node| gated(node, "Swish")),
    op("GeGLU", 29, 2..=2, |node| gated(node, "Gelu")),
];

/// Builds the kernel of a function of floats. It computes in at least `f32`, and rounds its result
/// once.
fn formula(function: fn(&Tensor) -> Result<Tensor>) -> Kernel {
    one(move |x| {
        expect_floats(&x[0])?;
        function(&x[0].promoted()?)?.cast(x[0].dtype())
    })
}

fn cosh(x: &Tensor) -> Result<Tensor> {
    // `eˣ` overflows a little before its half does, so the half is built from its square root.
    let half_exp = |x: &Tensor| {
        let root = (x / 2)?.exp()?;
        (&root / 2)? * root
    };
    half_exp(x)? + half_exp(&(-x)?)
}

fn asinh(x: &Tensor) -> Result<Tensor> {
    /// Above this, `√(x² + 1)` rounds to `x` even in `f64`.
    const LARGE: f64 = (1 << 28) as f64;
    // Unlike `abs` and `sign`, this gives the right derivative at 0.
    let sign = x.lt(0)?.select(&x.full_like(-1)?, 1)?;
    let magnitude = (x * &sign)?;
    let square = magnitude.square()?;
    let near = (&magnitude + &square / ((&square + 1)?.sqrt()? + 1))?.log1p()?;
    magnitude.gt(LARGE)?.select(&(magnitude.log()? + LN_2)?, near)? * sign
}

/// `x σ(alpha x)`.
pub(super) fn swish(x: &Tensor, alpha: f64) -> Result<Tensor> {
    if alpha == 1.0 {
        return x.silu();
    }
    let wide = x.promoted()?;
    (&wide * (&wide * alpha)?.sigmoid())?.cast(x.dtype())
}

/// Builds a kernel that applies the standard operator `activation` to the first input, and
/// multiplies by the second.
fn gated(node: &mut Setup<'_>, activation: &str) -> Kernel {
    let activate = standard(activation, node);
    one(move |x| {
        let gates = activate(x)?.swap_remove(0);
        let is_alike = size::must_match(x[0].dims(), x[1].dims());
        ensure!(is_alike, Invalid, "the gates and the values differ in shape");
        gates * &x[1]
    })
}
