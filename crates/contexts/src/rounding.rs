//! Stochastic arithmetic: rounding at random to fewer bits, to see how many digits of a result mean anything.
//!
//! ```
//! use overdub::contexts::rounding::Rounding;
//! use overdub::prelude::*;
//!
//! let x = Tensor::from_vec(vec![0.001f32], [])?;
//! let (careful, careless) = Rounding::new(16).digits(20, || Ok((x.expm1()?, (x.exp()? - 1)?)))?;
//! assert!(careful.item::<f32>()? > 4.5 && careless.item::<f32>()? < 2.5);
//! # Ok::<(), overdub::Error>(())
//! ```

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::{Batch, Cast, Derivative, Forward, Op, Spec, apply, exactly};
use overdub_core::{Adapt, DType, Result, Tensor, ensure, within};

use crate::host::{self, moments, precision};
use crate::symbolic::only_moves;

/// The minimum number of extra bits that an op is computed with before it is rounded.
const GUARD_BITS: u32 = 4;

/// A context that rounds each op's inputs and results up or down, with odds that leave no bias.
///
/// An op is rounded as a whole, as in a kernel that accumulates in `f32`, and the exponent keeps
/// its range. For a given seed, a value always rounds the same way. Gradients pass through rounding
/// unchanged.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rounding {
    bits: u32,
    seed: u64,
}

impl Rounding {
    /// Creates a context that rounds to a significand of 1 to 49 bits. `bf16` has 8, `f16` has 11,
    /// and `f32` has 24.
    pub fn new(bits: u32) -> Self {
        Self { bits, seed: 0 }
    }

    /// Sets the seed, which decides the way that each value rounds.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Estimates the significant decimal digits of each float in `body`'s result, as `f32`s. That
    /// is `-log₁₀(deviation / |mean|)` over `runs` runs, clamped between 0 and what the bits can
    /// hold.
    pub fn digits<U: Adapt>(self, runs: usize, mut body: impl FnMut() -> Result<U>) -> Result<U> {
        ensure!(runs >= 2, Invalid, "digits are counted over at least two runs");
        let seeded = |run: usize| self.seed(mixed(self.seed).wrapping_add(run as u64));
        let first = within(seeded(0), &mut body)?;
        let mut all = vec![host::flattened(&first)?];
        for run in 1..runs {
            all.push(host::flattened(&within(seeded(run), &mut body)?)?);
            ensure!(
                all[run].len() == all[0].len(),
                Invalid,
                "the shapes differ from one run to another"
            );
        }
        let most = f64::from(self.bits) * std::f64::consts::LOG10_2;
        let digits = |at: usize| match moments(all.iter().map(|run| run[at])) {
            (_, 0.0) => most,
            (mean, variance) => (mean.abs() / variance.sqrt()).log10().max(0.0).min(most),
        };
        host::unflattened(&first, &Vec::from_iter((0..all[0].len()).map(digits)), Some(DType::F32))
    }

    /// The type that an op on `dtype` is computed in.
    fn working(self, dtype: DType) -> DType {
        let mut wider = [dtype, DType::F32, DType::F64].into_iter();
        let wider = wider.find(|&candidate| {
            precision(candidate) >= self.bits.min(precision(dtype)) + GUARD_BITS
        });
        wider.filter(|_| dtype.is_float()).unwrap_or(dtype)
    }

    /// Rounds `x` at random to at most the precision of `dtype`, and casts the result to `to`.
    fn rounded(self, x: &Tensor, dtype: DType, to: DType) -> Result<Tensor> {
        if !dtype.is_float() {
            return Ok(x.clone());
        }
        apply(&Round(Self { bits: self.bits.min(precision(dtype)), ..self }), &[x])?.one()?.cast(to)
    }
}

/// SplitMix64's finaliser.
fn mixed(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ x >> 31
}

#[derive(Clone, Debug)]
struct Round(Rounding);

impl Op for Round {
    fn name(&self) -> &str {
        "round_at_random"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        Ok(Spec::like(exactly::<1>(inputs)?[0]).into())
    }

    /// Adds noise to the bits that are dropped, so that they carry into the kept bits with a
    /// probability proportional to their value.
    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (dropped, seed) =
            ((1u64 << (53 - self.0.bits)) - 1, mixed(self.0.seed.wrapping_add(1)));
        let round = |x: f64| {
            let noise = mixed(x.abs().to_bits() ^ seed) & dropped;
            if x.is_finite() { f64::from_bits((x.to_bits() + noise) & !dropped) } else { x }
        };
        let values = host::values(inputs[0])?.into_iter().map(round).collect();
        Ok(Some(host::tensor(values, &Spec::like(inputs[0]))?.into()))
    }

    fn derivative(&self, _: &mut Forward<'_>) -> Result<Option<Derivative>> {
        Ok(Some(Derivative::new().elementwise(0, |dy| Ok(dy.clone()))))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

impl Context for Rounding {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let most = precision(DType::F64) - GUARD_BITS;
        ensure!(
            (1..=most).contains(&self.bits),
            Invalid,
            "rounding keeps 1 to {most} bits, not {}",
            self.bits
        );
        let op = call.op();
        if only_moves(op) || op.is_effect() || call.inputs().is_empty() {
            return call.proceed();
        }
        let working =
            |x: &Tensor| if op.is::<Cast>() { x.dtype() } else { self.working(x.dtype()) };
        let inputs = call
            .inputs()
            .iter()
            .map(|x| self.rounded(x, x.dtype(), working(x)))
            .collect::<Result<Vec<_>>>()?;
        let outputs = call.proceed_with(&Vec::from_iter(&inputs))?;
        outputs
            .iter()
            .zip(call.specs())
            .map(|(y, spec)| self.rounded(y, spec.dtype(), spec.dtype()))
            .collect()
    }
}
