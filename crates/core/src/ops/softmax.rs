//! Softmax, in a form that large logits can't overflow.

use super::mask_nan;
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly, run};
use crate::{Axis, Keep, Result, Tensor};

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
        let (y, gradient) = (forward.output(0)?, SoftmaxGrad { softmax: *self });
        Ok(Some(Derivative::new().input(0, move |dy| run(&gradient, &[&y, dy]))))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axis: self.axis + 1, ..*self }, ..)
    }
}

/// A composite op for the gradient at the input of a [`Softmax`]. It takes that op's result, and the
/// gradient there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SoftmaxGrad {
    /// The op whose gradient this is.
    pub softmax: Softmax,
}

impl Op for SoftmaxGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        if self.softmax.log { "log_softmax_grad" } else { "softmax_grad" }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [y, dy] = exactly(inputs)?;
        dy.expect("the output's gradient", y.dims(), y)?;
        self.softmax.infer(&[y])
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let ([y, dy], Softmax { axis, log }) = (exactly(inputs)?, self.softmax);
        let dx = match log {
            true => dy - y.exp()? * dy.sum(Keep(axis)),
            false => (dy - (dy * y)?.sum(Keep(axis))) * y,
        };
        // A fully masked row is NaN, but its gradient must be zero if nothing depends on it.
        Ok(Some(mask_nan(&dx?, dy)?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let softmax = Softmax { axis: self.softmax.axis + 1, ..self.softmax };
        batch.leading(&Self { softmax }, ..)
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
