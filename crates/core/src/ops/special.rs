//! The formulas of the special functions. Each has enough terms for `f64`.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, TAU};

use crate::{Result, Tensor};

/// The Bernoulli numbers B₂, B₄ and so on, which make up Stirling's series.
const BERNOULLI: [f64; 7] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0];

/// From here on, those terms of Stirling's series are enough.
const STIRLING_START: i32 = 10;

/// Evaluates a polynomial by Horner's rule. The constant term comes first.
pub(super) fn polynomial(coefficients: &[f64], x: &Tensor) -> Result<Tensor> {
    coefficients.iter().try_rfold(x.scalar(0)?, |sum, &coefficient| (sum * x)? + coefficient)
}

/// Extends a function of numbers that aren't negative to an odd function.
pub(super) fn odd(x: &Tensor, positive: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    // Unlike `abs` and `sign`, this gives the right derivative at 0.
    let sign = x.lt(0)?.select(&x.scalar(-1)?, 1)?;
    positive(&(x * &sign)?)? * sign
}

/// Away from 0, this applies the trapezoid rule to `erfc x = x/π ∫ exp(-x² - t²) / (x² + t²) dt`, with
/// a correction for the integrand's poles. The rule's relative error is about `exp(-π² / STEP²)`.
pub(super) fn erfc(x: &Tensor) -> Result<Tensor> {
    const STEP: f64 = 0.5;
    /// Beyond this, the result underflows even in `f64`.
    const FARTHEST: f64 = 28.0;
    let is_far = x.abs()?.gt(0.5)?;
    let far = is_far.select(&x.abs()?.minimum(FARTHEST)?, 1)?;
    let square = far.square()?;
    let mut sum = square.recip()?;
    for node in (1..=12).map(|step| (f64::from(step) * STEP).powi(2)) {
        sum = (sum + 2.0 * (-node).exp() / (&square + node)?)?;
    }
    let trapezoids = (((sum * &far)? * (STEP / PI))? * (-square)?.exp())?;
    let decay = (&far * (-TAU / STEP))?.exp()?;
    let poles = ((&decay * 2)? / (1.0 - &decay))?;
    let tail = (trapezoids - far.lt(PI / STEP)?.select(&poles, 0))?;
    is_far.select(&x.lt(0)?.select(&(2.0 - &tail)?, &tail)?, 1.0 - x.erf()?)
}

/// Starts from Winitzki's approximation, which has three digits, and takes Halley's steps.
pub(super) fn erfinv(x: &Tensor) -> Result<Tensor> {
    const WINITZKI: f64 = 0.147;
    odd(x, |x| {
        let is_inside = x.lt(1)?;
        let target = is_inside.select(x, 0)?;
        let depth = (-(-target.stop_gradient()?.square()?)?.log1p()?)?;
        let (offset, scaled) = ((2.0 / (PI * WINITZKI) - (&depth / 2)?)?, (depth / WINITZKI)?);
        let mut y = (&scaled / ((offset.square()? + &scaled)?.sqrt()? + offset))?.sqrt()?;
        let (is_tail, rest) = (target.gt(0.5)?, (1.0 - &target)?);
        for _ in 0..3 {
            let miss = is_tail.select(&(&rest - erfc(&y))?, y.erf()? - &target)?;
            let newton = ((miss * y.square()?.exp())? / FRAC_2_SQRT_PI)?;
            y = (&y - &newton / ((&y * &newton)? + 1))?;
        }
        is_inside.select(&y, x.eq(1)?.select(&x.scalar(f64::INFINITY)?, f64::NAN))
    })
}

/// An argument of the gamma function, moved to where Stirling's series holds. A negative `x` is first
/// reflected to `1 - x`. A small one is then raised by [`STIRLING_START`], through `Γ(x + 1) = x Γ(x)`.
struct Moved {
    is_reflected: Tensor,
    /// `πx`, less a multiple of π. It is 1 where `x` wasn't reflected.
    angle: Tensor,
    is_raised: Tensor,
    /// The argument before it was raised. It is 1 where it wasn't raised.
    small: Tensor,
    large: Tensor,
}

impl Moved {
    fn new(x: &Tensor) -> Result<Self> {
        let is_reflected = x.lt(0)?;
        let negative = is_reflected.select(x, 0)?;
        let angle = is_reflected.select(&((&negative - negative.round())? * PI)?, 1)?;
        let positive = is_reflected.select(&(1.0 - x)?, x)?;
        let is_raised = positive.lt(STIRLING_START)?;
        let small = is_raised.select(&positive, 1)?;
        let large = is_raised.select(&(&positive + STIRLING_START)?, &positive)?;
        Ok(Self { is_reflected, angle, is_raised, small, large })
    }

    /// Returns `Σ B₂ₖ / (divisor(2k) × large²ᵏ⁻¹)`.
    fn series(&self, divisor: fn(f64) -> f64) -> Result<Tensor> {
        let terms = BERNOULLI.iter().zip(1..).map(|(number, k)| number / divisor(f64::from(2 * k)));
        polynomial(&Vec::from_iter(terms), &self.large.recip()?.square()?)? / &self.large
    }
}

pub(super) fn lgamma(x: &Tensor) -> Result<Tensor> {
    let moved = Moved::new(x)?;
    let Moved { is_reflected, angle, is_raised, small, large } = &moved;
    let leading = (((large - 0.5)? * (large.log()? - 1))? + (TAU.ln() - 1.0) / 2.0)?;
    let stirling = (leading + moved.series(|order| order * (order - 1.0)))?;
    let factors = (1..STIRLING_START).try_fold(small.clone(), |all, step| all * (small + step))?;
    let positive = (stirling - is_raised.select(&factors.log()?, 0))?;
    let reflected = ((PI.ln() - angle.sin()?.abs()?.log()?)? - &positive)?;
    is_reflected.select(&reflected, positive)?.masked_fill(&x.is_infinite()?, f64::INFINITY)
}

pub(super) fn digamma(x: &Tensor) -> Result<Tensor> {
    let moved = Moved::new(x)?;
    let Moved { is_reflected, angle, is_raised, small, large } = &moved;
    let stirling = (large.log()? - (moved.series(|order| order)? + 0.5)? / large)?;
    let steps =
        (1..STIRLING_START).try_fold(small.recip()?, |sum, step| sum + (small + step)?.recip())?;
    let positive = (stirling - is_raised.select(&steps, 0))?;
    // The two sides of a pole have opposite signs, so it has no value.
    let reflected = (&positive - (angle.cos()? * PI)? / angle.sin())?;
    is_reflected.select(&angle.ne(0)?.select(&reflected, f64::NAN)?, positive)
}
