//! The smooth activations, and their gradients, each in one pass.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::{BLOCK, in_parallel, map};
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::threads::GRAIN;
use crate::{Float, Result, Strided};

/// An activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `σ(x) = 1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x σ(x)`.
    Silu,
    /// `x Φ(x)`, with the normal distribution function.
    Gelu,
    /// `x σ(√(8/π) (x + 0.044715 x³))`, which approximates that.
    GeluTanh,
}

const ROOT_8_BY_PI: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715;

#[inline(always)]
pub(crate) fn sigmoid<T: Float>(x: T) -> T {
    T::ONE / (T::ONE + (-x).exponential())
}

/// `√(8/π) (1 + times × 0.044715 x²)`.
#[inline(always)]
fn stretch<T: Float>(x: T, times: f64) -> T {
    x * x * T::from_f64(ROOT_8_BY_PI * CUBIC * times) + T::from_f64(ROOT_8_BY_PI)
}

/// The slope of `x σ(u)`, given `σ(u)` and `x u'`.
#[inline(always)]
fn gated_slope<T: Float>(gate: T, pace: T) -> T {
    gate * (T::ONE + pace * (T::ONE - gate))
}

precompiled!(
    /// Applies `function` to every element.
    pub fn activate<T: Float>(
        function: Activation,
        x: &Strided<'_, T>,
        out: &mut [T],
    ) -> Result<()> {
        match function {
            Activation::Sigmoid => map!(out, |x: T| sigmoid(x)),
            Activation::Silu => map!(out, |x: T| x * sigmoid(x)),
            Activation::Gelu => map!(out, |x: T| x * x.normal_distribution()[0]),
            Activation::GeluTanh => map!(out, |x: T| x * sigmoid(x * stretch(x, 1.0))),
        }
    }
);

precompiled!(
    /// `dy` times the slope of `function` at `x`.
    pub fn gradient<T: Float>(
        function: Activation,
        x: &Strided<'_, T>,
        dy: &Strided<'_, T>,
        out: &mut [T],
    ) -> Result<()> {
        match function {
            Activation::Sigmoid => map!(out, |x: T, dy: T| {
                let y = sigmoid(x);
                dy * y * (T::ONE - y)
            }),
            Activation::Silu => map!(out, |x: T, dy: T| dy * gated_slope(sigmoid(x), x)),
            Activation::Gelu => map!(out, |x: T, dy: T| {
                let [below, density] = x.normal_distribution();
                dy * (below + x * density)
            }),
            Activation::GeluTanh => map!(out, |x: T, dy: T| {
                dy * gated_slope(sigmoid(x * stretch(x, 1.0)), x * stretch(x, 3.0))
            }),
        }
    }
);
