//! Activation functions and their gradients, each in one pass.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::{BLOCK, by_blocks, in_parallel};
use crate::number::precompiled;
use crate::simd::{Operand, Pack, Simd, for_packs, with_simd};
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
        with_simd!(simd => self.apply_with(simd, None, values));
    }

    /// Writes the activation of `inputs` to `out`, or of `out` itself if there are none.
    fn apply_with<T: Float, S: Simd<T>>(self, simd: S, inputs: Option<&[T]>, out: &mut [T]) {
        macro_rules! each {
            (|$x:ident| $value:expr) => {
                simd.enter_apart(
                    #[inline(always)]
                    move || {
                        for_packs!(S, out.len(), |N, lanes| {
                            let $x = Pack::<T, S, N>::load(simd, &inputs.unwrap_or(out)[lanes()]);
                            $value.store(&mut out[lanes()]);
                        })
                    },
                )
            };
        }
        match self {
            Self::Sigmoid => each!(|x| x.sigmoid()),
            Self::Silu => each!(|x| x / x.one_plus_exp_of_negative()),
            Self::Gelu => each!(|x| x * x.normal()[0]),
            Self::GeluTanh => each!(|x| x / (x * stretch(x, 1.0)).one_plus_exp_of_negative()),
            Self::Clamp(bounds) => each!(|x| x.clamp(bounds)),
            Self::LeakyRelu(slope) => each!(|x| x.if_above(0.0, x, x * slope)),
            Self::HardSigmoid => each!(|x| hard_sigmoid(x)),
            Self::HardSwish => each!(|x| x * hard_sigmoid(x)),
        }
    }

    /// Writes `dy` times the slope at `x`, which is 0 where `dy` is, whatever the slope.
    fn gradient_with<T: Float, S: Simd<T>>(self, simd: S, x: &[T], dy: &[T], out: &mut [T]) {
        macro_rules! each {
            (|$x:ident, $dy:ident| $value:expr) => {
                simd.enter_apart(
                    #[inline(always)]
                    || {
                        for_packs!(S, out.len(), |N, lanes| {
                            let $x = Pack::<T, S, N>::load(simd, &x[lanes()]);
                            let $dy = Pack::<T, S, N>::load(simd, &dy[lanes()]);
                            $value.unless_at_most($dy.abs(), 0.0).store(&mut out[lanes()]);
                        })
                    },
                )
            };
        }
        match self {
            Self::Sigmoid => each!(|x, dy| {
                let y = x.sigmoid();
                dy * y * (-y + 1.0)
            }),
            Self::Silu => each!(|x, dy| dy * gated_slope(x.sigmoid(), x)),
            Self::Gelu => each!(|x, dy| {
                let [below, density] = x.normal();
                dy * x.mul_add(density, below)
            }),
            Self::GeluTanh => each!(|x, dy| {
                dy * gated_slope((x * stretch(x, 1.0)).sigmoid(), x * stretch(x, 3.0))
            }),
            Self::Clamp(bounds) => each!(|x, dy| inside(x, dy, bounds)),
            Self::LeakyRelu(slope) => each!(|x, dy| x.if_above(0.0, dy, dy * slope)),
            Self::HardSigmoid => each!(|x, dy| inside(x, dy * SIXTH, RAMP)),
            Self::HardSwish => each!(|x, dy| dy * (hard_sigmoid(x) + inside(x, x * SIXTH, RAMP))),
        }
    }
}

const ROOT_8_BY_PI: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715;
/// The range of inputs over which the hard sigmoid rises from 0 to 1, and its slope there.
const RAMP: [f64; 2] = [-3.0, 3.0];
const SIXTH: f64 = 1.0 / 6.0;

/// `dy` where `x` is inside the bounds or is NaN, and 0 elsewhere.
#[inline(always)]
fn inside<T: Float, S: Simd<T>, const N: usize>(
    x: Pack<T, S, N>,
    dy: Pack<T, S, N>,
    [low, high]: [f64; 2],
) -> Pack<T, S, N> {
    dy.unless_at_most(x, low).unless_at_most(high, x)
}

#[inline(always)]
fn hard_sigmoid<T: Float, S: Simd<T>, const N: usize>(x: Pack<T, S, N>) -> Pack<T, S, N> {
    (x.clamp(RAMP) + 3.0) * SIXTH
}

/// `√(8/π) (1 + times × 0.044715 x²)`.
#[inline(always)]
fn stretch<T: Float, S: Simd<T>, const N: usize>(x: Pack<T, S, N>, times: f64) -> Pack<T, S, N> {
    (x * x).mul_add(ROOT_8_BY_PI * CUBIC * times, ROOT_8_BY_PI)
}

/// The slope of `x σ(u)`, given `σ(u)` and `x u'`.
#[inline(always)]
fn gated_slope<T: Float, S: Simd<T>, const N: usize>(
    gate: Pack<T, S, N>,
    pace: Pack<T, S, N>,
) -> Pack<T, S, N> {
    gate * pace.mul_add(1.0.like(gate) - gate, 1.0)
}

precompiled!(
    /// Applies `function` to every element.
    pub fn activate<T: Float>(
        function: Activation,
        x: &Strided<'_, T>,
        out: &mut [T],
    ) -> Result<()> {
        by_blocks!(out, |x| |x, out| with_simd!(simd => function.apply_with(simd, Some(x), out)))
    }
);

precompiled!(
    /// Writes `dy` times the derivative of `function` at `x`. Where `dy` is 0 so is the result,
    /// even if the derivative isn't finite.
    pub fn gradient<T: Float>(
        function: Activation,
        x: &Strided<'_, T>,
        dy: &Strided<'_, T>,
        out: &mut [T],
    ) -> Result<()> {
        by_blocks!(
            out,
            |x, dy| |x, dy, out| with_simd!(simd => function.gradient_with(simd, x, dy, out))
        )
    }
);
