//! Softmax and cross-entropy, in forms that large logits can't overflow.

use super::mask_nan;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Derivative, Forward, Op, Outputs, Spec, exactly, function, run};
use crate::{Axis, DType, Keep, Result, Tensor, size};

/// The class that [`cross_entropy`] leaves out, which is PyTorch's default too.
pub const IGNORED_CLASS: i64 = -100;

/// A composite op that computes the softmax of one input, or its logarithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Softmax {
    /// The axis along which the results sum to 1.
    pub axis: usize,
    /// Whether the result is the logarithm.
    pub log: bool,
}

impl Op for Softmax {
    identified_by_value!();

    fn name(&self) -> &str {
        if self.log { "log_softmax" } else { "softmax" }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        x.expect_float()?;
        x.dim(self.axis)?;
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x] = exactly(inputs)?;
        if x.is_empty() {
            return Ok(Some(x.clone().into()));
        }
        let shifted = (x - x.stop_gradient()?.max(Keep(self.axis)))?;
        let weights = shifted.exp()?;
        if !self.log {
            return Ok(Some((&weights / weights.sum(Keep(self.axis)))?.into()));
        }
        // The largest element contributes exactly 1 to the sum. That is left to `log1p`, so that it
        // can't round away what the other elements add.
        let ones = shifted.eq(0)?.cast(x.dtype())?;
        let rest = (weights - &ones)?.sum(Keep(self.axis)) + (ones.sum(Keep(self.axis))? - 1)?;
        Ok(Some((shifted - rest?.log1p())?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let (y, Self { axis, log }) = (forward.output(0)?, *self);
        Ok(Some(Derivative::new().input(0, move |dy| {
            let dx = match log {
                true => dy - y.exp()? * dy.sum(Keep(axis)),
                false => (dy - (dy * &y)?.sum(Keep(axis))) * &y,
            };
            // A fully masked row is NaN, but its gradient must be zero if nothing depends on it.
            mask_nan(&dx?, dy)
        })))
    }
}

impl Tensor {
    /// `exp(x) / Σ exp(x)` along an axis.
    #[track_caller]
    pub fn softmax(&self, axis: impl Axis) -> Result<Self> {
        run(&Softmax { axis: self.axis("softmax", axis)?, log: false }, &[self])
    }

    /// The logarithm of [`softmax`](Self::softmax), which stays finite where that underflows.
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Axis) -> Result<Self> {
        run(&Softmax { axis: self.axis("log_softmax", axis)?, log: true }, &[self])
    }
}

/// The composite behind [`cross_entropy`], of logits and `i64` classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct CrossEntropy;

impl Op for CrossEntropy {
    identified_by_value!();

    fn name(&self) -> &str {
        "cross_entropy"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [logits, classes] = exactly(inputs)?;
        logits.expect_float()?;
        classes.expect_dtype(DType::I64)?;
        let fits = matches!(logits.dims(), [batch, _, rest @ ..] if size::must_match(&[&[*batch], rest].concat(), classes.dims()));
        ensure!(fits, Invalid, "logits of [batch, classes, …] need classes of [batch, …]");
        Ok(Spec::shaped(&[], logits).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (logits, classes) = (inputs[0], inputs[1].unsqueeze(1)?);
        let counted = classes.ne(IGNORED_CLASS)?;
        let likelihoods = logits.log_softmax(1)?.gather(1, &counted.select(&classes, 0)?)?;
        let total = counted.select(&(-likelihoods)?, 0)?.sum(..)?;
        Ok(Some((total / counted.sum(..)?.cast(logits.dtype()))?.into()))
    }
}

/// The mean negative log-likelihood of integer `classes` of `[batch, …]`, under `logits` of
/// `[batch, classes, …]`. A class out of range is an error, unless it is [`IGNORED_CLASS`].
#[track_caller]
pub fn cross_entropy(logits: &Tensor, classes: &Tensor) -> Result<Tensor> {
    function("cross_entropy", &[logits, classes], || {
        run(&CrossEntropy, &[logits, &classes.as_indices("cross_entropy")?])
    })
}
