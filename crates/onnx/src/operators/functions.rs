//! The trigonometric and hyperbolic functions, and the rarer activations.

use overdub_core::{Result, Tensor, ensure, size};

use super::call::as_floats;
use super::{Kernel, Operator, Setup, one, op, standard};

pub(super) const OPERATORS: &[Operator] = &[
    op("Log1p", 29, 1..=1, |_| one(|x| x[0].log1p())),
    op("Expm1", 29, 1..=1, |_| one(|x| x[0].expm1())),
    op("Tan", 7, 1..=1, |_| one(|x| x[0].tan())),
    op("Atan", 7, 1..=1, |_| one(|x| x[0].atan())),
    op("Asin", 7, 1..=1, |_| one(|x| x[0].asin())),
    op("Acos", 7, 1..=1, |_| one(|x| x[0].acos())),
    op("Cosh", 9, 1..=1, |_| one(|x| x[0].cosh())),
    op("Sinh", 9, 1..=1, |_| one(|x| x[0].sinh())),
    op("Asinh", 9, 1..=1, |_| one(|x| x[0].asinh())),
    op("Acosh", 9, 1..=1, |_| one(|x| x[0].acosh())),
    op("Atanh", 9, 1..=1, |_| one(|x| x[0].atanh())),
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
