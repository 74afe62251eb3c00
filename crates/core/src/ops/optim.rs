//! An optimiser's ops: its check of the gradients, and each update as one pass over memory.

use std::sync::{Arc, OnceLock};

use crate::context::without_contexts;
use crate::error::ensure;
use crate::op::{Op, Outputs, Spec, exactly};
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// Fails unless each of a vector of floats is finite as an `f32`: a composite. Each stands for one parameter's gradient.
///
/// A device that queues its work may [`conclude`](Self::conclude) it later, and fail the next read. The
/// result tells the device whether all were finite, so that it can skip the update meanwhile.
#[derive(Clone, Debug)]
pub struct RequireFinite {
    paths: Arc<[String]>,
    has_passed: Arc<OnceLock<bool>>,
}

impl RequireFinite {
    /// For the parameters at these paths.
    pub fn new(paths: impl IntoIterator<Item = String>) -> Self {
        Self { paths: paths.into_iter().collect(), has_passed: Arc::default() }
    }

    /// The outcome, once it is known on the host. Clones share it.
    pub fn has_passed(&self) -> Option<bool> {
        self.has_passed.get().copied()
    }

    /// For back ends: the op's result for this input, which is computed without waiting for it.
    pub fn result(values: &Tensor) -> Result<Tensor> {
        values.cast(DType::F32)?.is_finite()?.min(..)
    }

    /// For back ends: settles the outcome from the input's elements.
    pub fn conclude(&self, values: &[f32]) -> Result<()> {
        let failure = self.paths.iter().zip(values).find(|(_, value)| !value.is_finite());
        _ = self.has_passed.set(failure.is_none());
        let Some((path, _)) = failure else { return Ok(()) };
        let of = if path.is_empty() { String::new() } else { format!(" of `{path}`") };
        let advice = "`contexts::debug::CheckFinite` finds the op at fault";
        let message = format!("the gradient{of} isn't finite, so the update was skipped; {advice}");
        Err(Error::new(ErrorKind::Invalid, message))
    }
}

impl Op for RequireFinite {
    fn name(&self) -> &str {
        "require_finite"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let ([values], count) = (exactly(inputs)?, self.paths.len());
        values.expect_float()?;
        ensure!(
            values.shape() == [count] && count > 0,
            Invalid,
            "it needs a number for each of {count} paths"
        );
        Ok(Spec::new(&[], DType::Bool, values.device()).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [values] = exactly(inputs)?;
        if !values.storage().is_placeholder() {
            self.conclude(&without_contexts(|| values.bare().cast(DType::F32)?.to_vec())?)?;
        }
        Ok(Some(Self::result(values)?.into()))
    }

    /// Each has an outcome of its own, so none stands for another.
    fn signature(&self) -> Option<String> {
        None
    }
}

/// One step of Adam: a composite of a gradient, the weights, and the running mean and square of the
/// gradient. Its results are the last three, updated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamStep {
    /// How much of the mean and of the square is kept.
    pub betas: [f64; 2],
    /// The weights move by `rate × mean / (√square + epsilon)`.
    pub rate: f64,
    /// See `rate`. Both have the step's bias corrections folded in.
    pub epsilon: f64,
}

impl AdamStep {
    /// Step number `step`, counted from 1.
    pub fn new(step: u64, rate: f64, betas: [f64; 2], epsilon: f64) -> Self {
        let [mean, square] = betas.map(|beta| 1.0 - beta.powf(step as f64));
        Self { betas, rate: rate * square.sqrt() / mean, epsilon: epsilon * square.sqrt() }
    }
}

impl Op for AdamStep {
    fn name(&self) -> &str {
        "adam_step"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        updated(&exactly::<4>(inputs)?)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let ([gradient, weights, mean, square], [first, second]) = (exactly(inputs)?, self.betas);
        let mean = ((mean * first)? + gradient * (1.0 - first))?;
        let square = ((square * second)? + gradient * (1.0 - second) * gradient)?;
        let weights = (weights - (&mean * self.rate)? / (square.sqrt()? + self.epsilon))?;
        Ok(Some([weights, mean, square].into()))
    }
}

/// One step of descent with momentum: a composite of a gradient, the weights and a velocity. Its
/// results are the last two, updated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SgdStep {
    /// How much of the velocity is kept, before the gradient is added to it.
    pub momentum: f64,
    /// The weights move by `rate × velocity`.
    pub rate: f64,
}

impl SgdStep {
    /// From its parts.
    pub fn new(rate: f64, momentum: f64) -> Self {
        Self { momentum, rate }
    }
}

impl Op for SgdStep {
    fn name(&self) -> &str {
        "sgd_step"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        updated(&exactly::<3>(inputs)?)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [gradient, weights, velocity] = exactly(inputs)?;
        let velocity = (gradient + velocity * self.momentum)?;
        Ok(Some([(weights - &velocity * self.rate)?, velocity].into()))
    }
}

/// The results of a step from a gradient, the weights and their state, which must all be alike.
fn updated(inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
    let weights = inputs[1];
    weights.expect_float()?;
    inputs.iter().try_for_each(|input| input.expect("every input", weights.shape(), weights))?;
    Ok(inputs[1..].iter().map(|input| Spec::like(input)).collect())
}
