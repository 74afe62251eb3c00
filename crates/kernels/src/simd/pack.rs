//! Several vectors that go through a formula side by side, and the formulas that need that.
//!
//! An exponential is one long chain of dependent instructions, and a CPU can't look far enough ahead
//! to overlap more than two of them. Interleaving four makes it some three times as fast.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};
use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Simd, Vector};
use crate::Float;
use crate::subnormal::decayed_floor;

/// `N` vectors.
#[derive(Clone, Copy)]
pub(crate) struct Pack<T: Float, S: Simd<T>, const N: usize> {
    simd: S,
    vectors: [S::Vector; N],
}

/// Runs a body for each range of `0..len` that fills a pack of `$N` vectors. What is left goes one
/// vector at a time, and the last may be partial.
macro_rules! for_packs {
    ($S:ident, $len:expr, |$N:ident, $lanes:ident| $body:block) => {{
        let (len, mut start) = ($len, 0);
        if const { $S::IS_SPECIALISED } {
            const $N: usize = 4;
            while start + $N * $S::LANES <= len {
                let $lanes = || start..start + $N * $S::LANES;
                $body
                start += $N * $S::LANES;
            }
        }
        while start < len {
            const $N: usize = 1;
            let $lanes = || start..len.min(start + $S::LANES);
            $body
            start += $S::LANES;
        }
    }};
}
pub(crate) use for_packs;

/// Builds a pack like `$pack` from an expression for each of its vectors.
macro_rules! each {
    ($pack:expr, |$index:ident| $vector:expr) => {{
        let mut result = $pack;
        for $index in 0..N {
            result.vectors[$index] = $vector;
        }
        result
    }};
}

/// A pack, or a number that stands for one with that number in every lane.
pub(crate) trait Operand<P>: Copy {
    fn like(self, pack: P) -> P;
}

impl<T: Float, S: Simd<T>, const N: usize> Operand<Self> for Pack<T, S, N> {
    #[inline(always)]
    fn like(self, _: Self) -> Self {
        self
    }
}

impl<T: Float, S: Simd<T>, const N: usize> Operand<Pack<T, S, N>> for f64 {
    #[inline(always)]
    fn like(self, pack: Pack<T, S, N>) -> Pack<T, S, N> {
        Pack::splat(pack.simd, T::from_f64(self))
    }
}

macro_rules! operators {
    ($($trait:ident::$name:ident),*) => {$(
        impl<T: Float, S: Simd<T>, const N: usize, O: Operand<Self>> $trait<O> for Pack<T, S, N> {
            type Output = Self;

            #[inline(always)]
            fn $name(self, other: O) -> Self {
                let other = other.like(self);
                each!(self, |i| self.vectors[i].$name(other.vectors[i]))
            }
        }
    )*};
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl<T: Float, S: Simd<T>, const N: usize> Neg for Pack<T, S, N> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        each!(self, |i| -self.vectors[i])
    }
}

impl<T: Float, S: Simd<T>, const N: usize> Pack<T, S, N> {
    const IS_F32: bool = size_of::<T>() == 4;

    #[inline(always)]
    pub(crate) fn splat(simd: S, value: T) -> Self {
        Self { simd, vectors: [simd.splat(value); N] }
    }

    /// Loads a range that [`for_packs`] gave. Any lanes past its end are zero.
    #[inline(always)]
    pub(crate) fn load(simd: S, from: &[T]) -> Self {
        each!(Self::splat(simd, T::ZERO), |i| match N {
            1 => simd.load_some(from),
            _ => simd.load(&from[i * S::LANES..]),
        })
    }

    #[inline(always)]
    pub(crate) fn store(self, to: &mut [T]) {
        for i in 0..N {
            match N {
                1 => self.simd.store_some(self.vectors[i], to),
                _ => self.simd.store(self.vectors[i], &mut to[i * S::LANES..]),
            }
        }
    }

    /// Adds the vectors up, lane by lane.
    #[inline(always)]
    pub(crate) fn sum(self) -> S::Vector {
        let mut sum = self.vectors[0];
        for &vector in &self.vectors[1..] {
            sum += vector;
        }
        sum
    }

    #[inline(always)]
    pub(crate) fn mul_add(self, factor: impl Operand<Self>, term: impl Operand<Self>) -> Self {
        let (factor, term) = (factor.like(self), term.like(self));
        each!(self, |i| self.vectors[i].mul_add(factor.vectors[i], term.vectors[i]))
    }

    #[inline(always)]
    pub(crate) fn abs(self) -> Self {
        each!(self, |i| self.vectors[i].magnitudes())
    }

    /// Clamps each lane between two bounds, and keeps NaN.
    #[inline(always)]
    pub(crate) fn clamp(self, bounds: [f64; 2]) -> Self {
        let bounds = [T::from_f64(bounds[0]), T::from_f64(bounds[1])];
        each!(self, |i| self.simd.clamp(self.vectors[i], bounds))
    }

    /// Takes `then` where `self` is above `bound`, and `otherwise` elsewhere, as where it is NaN.
    #[inline(always)]
    pub(crate) fn if_above(
        self,
        bound: impl Operand<Self>,
        then: impl Operand<Self>,
        otherwise: impl Operand<Self>,
    ) -> Self {
        let (bound, then, otherwise) = (bound.like(self), then.like(self), otherwise.like(self));
        each!(self, |i| {
            otherwise.vectors[i].unless(self.vectors[i].above(bound.vectors[i]), then.vectors[i])
        })
    }

    /// Makes zero the lanes in which `x` is at most `bound`.
    #[inline(always)]
    pub(crate) fn unless_at_most(self, x: impl Operand<Self>, bound: impl Operand<Self>) -> Self {
        let (x, bound) = (x.like(self), bound.like(self));
        each!(self, |i| {
            self.vectors[i].unless(x.vectors[i].at_most(bound.vectors[i]), self.simd.zero())
        })
    }

    /// Makes the subnormal lanes zero.
    #[inline(always)]
    pub(crate) fn flush(self) -> Self {
        each!(self, |i| self.simd.flush(self.vectors[i]))
    }

    /// Makes zero the lanes that [`flush_decayed`](crate::subnormal::flush_decayed) would.
    #[inline(always)]
    pub(crate) fn flush_decayed(self) -> Self {
        each!(self, |i| self.simd.flush_below(self.vectors[i], decayed_floor()))
    }

    #[inline(always)]
    fn by_lane(mut self, function: impl Fn(T) -> T) -> Self {
        for vector in &mut self.vectors {
            for lane in vector.lanes_mut() {
                *lane = function(*lane);
            }
        }
        self
    }

    #[inline(always)]
    fn polynomial<const TERMS: usize>(self, lowest_first: [f64; TERMS]) -> Self {
        let mut sum = lowest_first[TERMS - 1].like(self);
        for term in (0..TERMS - 1).rev() {
            sum = sum.mul_add(self, lowest_first[term]);
        }
        sum
    }

    /// For `f32`s, returns `[2ᵏ, r, q]` such that `exp(rate × self) = 2ᵏ (1 + r q)`. The exponent
    /// must lie between -88 and 88.8. At those ends `2ᵏ` is 0 and ∞.
    #[inline(always)]
    fn exp_parts(self, rate: f64) -> [Self; 3] {
        /// Adding this leaves a small number's nearest integer, with the bias of an `f32`'s
        /// exponent, in the low bits.
        const ROUND: f64 = ((3 << 22) + 127) as f64;
        /// A minimax fit of `(2ʳ - 1) / r`, for `|r|` up to a half.
        #[expect(clippy::approx_constant, reason = "the fit moves its first term off ln 2")]
        const FIT: [f64; 5] =
            [0.693_147_1, 0.240_223_51, 0.055_505_004, 0.009_666_265, 0.001_333_353_8];
        let rounded = self.mul_add(rate * LOG2_E, ROUND);
        let fraction = self.mul_add(rate * LOG2_E, ROUND.like(self) - rounded);
        let power = rounded.by_lane(
            #[inline(always)]
            |lane| T::from_f64(f32::from_bits((lane.to_f64() as f32).to_bits() << 23).into()),
        );
        [power, fraction, fraction.polynomial(FIT)]
    }

    /// The exponential of numbers that aren't positive, or 0 where that would be subnormal. No
    /// multiply underflows on the way to that 0, so a masked logit takes no longer than any other.
    #[inline(always)]
    pub(crate) fn exp_flushed(self) -> Self {
        // The logarithm of the smallest normal number, rounded up.
        let lowest = if Self::IS_F32 { -87.336_5 } else { -708.396_418_532_264 };
        let raised = self.clamp([lowest, f64::INFINITY]);
        let exponential = if Self::IS_F32 {
            let [power, fraction, slope] = raised.exp_parts(1.0);
            fraction.mul_add(slope, 1.0) * power
        } else {
            raised.by_lane(T::exponential)
        };
        exponential.unless_at_most(self, lowest)
    }

    /// `1 + e⁻ˣ`, which is the reciprocal of the sigmoid.
    #[inline(always)]
    pub(crate) fn one_plus_exp_of_negative(self) -> Self {
        if !Self::IS_F32 {
            return (-self).by_lane(T::exponential) + 1.0;
        }
        let [power, fraction, slope] = self.clamp([-88.8, 88.0]).exp_parts(-1.0);
        fraction.mul_add(slope, 1.0).mul_add(power, 1.0)
    }

    #[inline(always)]
    pub(crate) fn sigmoid(self) -> Self {
        1.0.like(self) / self.one_plus_exp_of_negative()
    }

    /// The hyperbolic tangent. In `f32` its relative error is under 10⁻⁶.
    #[inline(always)]
    pub(crate) fn tanh(self) -> Self {
        if !Self::IS_F32 {
            return self.by_lane(T::hyperbolic_tangent);
        }
        // Taking 1 from the power first keeps the digits of `e²ˣ - 1` where `x` is small.
        let [power, fraction, slope] = self.clamp([-10.0, 10.0]).exp_parts(2.0);
        let growth = (fraction * slope).mul_add(power, power - 1.0);
        growth / (growth + 2.0)
    }

    /// The standard normal distribution function and its density, from one exponential. In `f32`
    /// the relative error of each is under `(8 + x²) × 2⁻²³`, even far below the mean.
    #[inline(always)]
    pub(crate) fn normal(self) -> [Self; 2] {
        const DENSITY_AT_0: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;
        /// A polynomial in `t` that approximates `Φ(-|x|) / (t exp(-x² / 2))`, for `|x|` up to
        /// 14.5, by when the exponential is 0.
        const TAIL: [f64; 8] = [
            0.124_662_325,
            0.124_903_776,
            0.109_668_94,
            0.105_416_045,
            -0.004_554_354_6,
            0.140_396_55,
            -0.135_828_02,
            0.035_334_85,
        ];
        if !Self::IS_F32 {
            let below = |x: T| T::from_f64(0.5 * libm::erfc(-x.to_f64() * FRAC_1_SQRT_2));
            let bell = (self * self * -0.5).by_lane(T::exponential);
            return [self.by_lane(below), bell * DENSITY_AT_0];
        }
        let t = 1.0.like(self) / self.abs().mul_add(0.3125, 1.0);
        let square = (self * self).clamp([f64::NEG_INFINITY, 176.0]);
        let [power, fraction, slope] = square.exp_parts(-0.5);
        let bell = fraction.mul_add(slope, 1.0) * power;
        let tail = bell * t * t.polynomial(TAIL);
        [self.if_above(0.0, 1.0.like(self) - tail, tail), bell * DENSITY_AT_0]
    }
}
