//! Activation functions and their gradients, each in one pass.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::{BLOCK, in_parallel, map};
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::threads::GRAIN;
use crate::{Float, Result, Strided};

/// An activation function.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `σ(x) = 1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x σ(x)`.
    Silu,
    /// `x Φ(x)`, with the normal distribution function.
    Gelu,
    /// `x σ(√(8/π) (x + 0.044715 x³))`, which approximates `Gelu`.
    GeluTanh,
    /// Clamps `x` between two bounds, and keeps NaN. ReLU is `[0, ∞]`. The slope at a bound is 0.
    Clamp([f64; 2]),
    /// `x` above 0, and `x` times the given slope elsewhere.
    LeakyRelu(f64),
    /// `x / 6 + 1/2`, clamped between 0 and 1.
    HardSigmoid,
    /// `x` times its `HardSigmoid`.
    HardSwish,
}

impl Activation {
    /// Applies the activation in place, on this thread. It is meant for values that are still in
    /// cache.
    pub(crate) fn apply<T: Float>(self, values: &mut [T]) {
        macro_rules! each {
            (|$x:ident| $value:expr) => {
                vectorized!(for place in values.iter_mut() {
                    let $x = *place;
                    *place = $value;
                })
            };
        }
        match self {
            Self::Sigmoid => each!(|x| sigmoid(x)),
            Self::Silu => each!(|x| x * sigmoid(x)),
            Self::Gelu => each!(|x| x * x.normal_distribution()[0]),
            Self::GeluTanh => each!(|x| x * sigmoid(x * stretch(x, 1.0))),
            Self::Clamp(bounds) => each!(|x| clamp(x, bounds)),
            Self::LeakyRelu(slope) => {
                each!(|x| if x > T::ZERO { x } else { x * T::from_f64(slope) })
            }
            Self::HardSigmoid => each!(|x| hard_sigmoid(x)),
            Self::HardSwish => each!(|x| x * hard_sigmoid(x)),
        }
    }
}

#[inline(always)]
fn clamp<T: Float>(x: T, [low, high]: [f64; 2]) -> T {
    let (low, high) = (T::from_f64(low), T::from_f64(high));
    let raised = if x < low { low } else { x };
    if raised > high { high } else { raised }
}

/// `dy` where `x` is inside the bounds or is NaN, and 0 elsewhere.
#[inline(always)]
fn inside<T: Float>(x: T, dy: T, [low, high]: [f64; 2]) -> T {
    if (x <= T::from_f64(low)) | (x >= T::from_f64(high)) { T::ZERO } else { dy }
}

#[inline(always)]
fn hard_sigmoid<T: Float>(x: T) -> T {
    (clamp(x, RAMP) + T::from_f64(3.0)) / T::from_f64(6.0)
}

const ROOT_8_BY_PI: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715;
/// The range of inputs over which the hard sigmoid rises from 0 to 1.
const RAMP: [f64; 2] = [-3.0, 3.0];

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
        x.check_len(out.len())?;
        in_parallel(out, &|first, out| {
            for (start, out) in (first..).step_by(BLOCK).zip(out.chunks_mut(BLOCK)) {
                x.copy_to(start, out);
                function.apply(out);
            }
        });
        Ok(())
    }
);

precompiled!(
    /// Writes `dy` times the derivative of `function` at `x`.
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
            Activation::Clamp(bounds) => map!(out, |x: T, dy: T| inside(x, dy, bounds)),
            Activation::LeakyRelu(slope) => {
                map!(out, |x: T, dy: T| if x > T::ZERO { dy } else { dy * T::from_f64(slope) })
            }
            Activation::HardSigmoid => {
                map!(out, |x: T, dy: T| inside(x, dy / T::from_f64(6.0), RAMP))
            }
            Activation::HardSwish => map!(out, |x: T, dy: T| {
                dy * hard_sigmoid(x) + inside(x, dy * x / T::from_f64(6.0), RAMP)
            }),
        }
    }
);
