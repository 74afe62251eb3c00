//! An optimiser's ops: its check of the gradients, and each update as one pass over memory.

use std::sync::{Arc, OnceLock};

use crate::context::without_contexts;
use crate::error::ensure;
use crate::identity::{hash_with_floats, identified_by_value};
use crate::op::{Batch, Op, Outputs, Spec, apply, exactly};
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// A composite op that fails unless every element of a float vector is finite as an `f32`. Each
/// element stands for one parameter's gradient.
///
/// A device that queues its work may [`conclude`](Self::conclude) the check later, and fail the
/// next read. The op's result tells the device whether all elements were finite, so that it can
/// skip the update meanwhile.
#[derive(Clone, Debug)]
pub struct RequireFinite {
    paths: Arc<[String]>,
    has_passed: Arc<OnceLock<bool>>,
}

impl RequireFinite {
    /// Makes a check of the gradients of the parameters at these paths.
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

    /// For back ends: records the outcome from the input's elements, and fails if one isn't finite.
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

    /// The check passes only if it does for every sample.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        if batch.size().is(0) {
            return batch.looped(self);
        }
        batch.sharing(apply(self, &[&batch.inputs()[0].abs()?.max(0)?])?)
    }
}

/// A composite op for one step of Adam. Its results are the new weights, the running mean of the
/// gradient, and the running mean of its square.
///
/// Its inputs are those three, the gradient, the learning rate, and the number of this step as an `i32`
/// from 1, which gives the bias corrections. A `bool` may follow: if that is false, nothing changes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamStep {
    /// The decay rates of the running mean and of the running square.
    pub betas: [f64; 2],
    /// What is added to the root of the corrected square.
    pub epsilon: f64,
    /// The weights first shrink by `rate × decay`, as in AdamW.
    pub decay: f64,
}

hash_with_floats!(AdamStep { betas, epsilon, decay });

impl AdamStep {
    /// Makes the op from Adam's hyperparameters.
    pub fn new(betas: [f64; 2], epsilon: f64, decay: f64) -> Self {
        Self { betas, epsilon, decay }
    }

    /// Returns the logarithms of the betas, with which `1 - βᵗ` can be computed as `-expm1(t ln β)`
    /// without losing digits. They are finite even for a beta of 0.
    pub fn log_betas(&self) -> [f64; 2] {
        self.betas.map(|beta| beta.max(f64::MIN_POSITIVE).ln())
    }

    /// Returns `1 - βᵗ` for each beta, in the type of `rate`.
    pub(super) fn bias_corrections(&self, step: &Tensor, rate: &Tensor) -> Result<[Tensor; 2]> {
        let step = step.cast(rate.dtype())?;
        let [first, second] = self.log_betas().map(|log_beta| -(&step * log_beta)?.expm1()?);
        Ok([first?, second?])
    }

    /// Returns the running mean and square after this gradient.
    pub(super) fn moments(
        &self,
        [mean, square]: [&Tensor; 2],
        gradient: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let [first, second] = self.betas;
        Ok([
            ((mean * first)? + gradient * (1.0 - first))?,
            ((square * second)? + gradient * (1.0 - second) * gradient)?,
        ])
    }
}

impl Op for AdamStep {
    identified_by_value!();

    fn name(&self) -> &str {
        "adam_step"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn donated(&self) -> usize {
        3
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [weights, mean, square, gradient, rate, step] = exactly(split_condition(inputs)?.0)?;
        step.expect_dtype(DType::I32)?;
        step.expect("the step", [], step)?;
        updated(&[weights, mean, square], gradient, rate)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [weights, mean, square, gradient, rate, step] = exactly(split_condition(inputs)?.0)?;
        let [mean_correction, square_correction] = self.bias_corrections(step, rate)?;
        let [mean, square] = self.moments([mean, square], gradient)?;
        let root = ((square.sqrt()? / square_correction.sqrt())? + self.epsilon)?;
        let change = (&mean * (rate / mean_correction) / root)?;
        let weights = (weights * (1.0 - (rate * self.decay)?) - change)?;
        unless_skipped(inputs, &[weights, mean, square]).map(Some)
    }
}

/// A composite op for one step of SGD. Its results are the new weights and, with momentum, the new
/// velocity.
///
/// Its inputs are the weights, the velocity if there is one, the gradient and the learning rate. A
/// `bool` may follow: if that is false, nothing changes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SgdStep {
    /// How much of the velocity is kept, before the gradient is added to it. With 0 there is no velocity.
    pub momentum: f64,
    /// Whether the weights move along `gradient + momentum × velocity`, and not along the velocity.
    pub nesterov: bool,
}

hash_with_floats!(SgdStep { momentum; nesterov });

impl SgdStep {
    /// Makes the op from SGD's hyperparameters.
    pub fn new(momentum: f64, nesterov: bool) -> Self {
        Self { momentum, nesterov }
    }
}

impl Op for SgdStep {
    identified_by_value!();

    fn name(&self) -> &str {
        "sgd_step"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn donated(&self) -> usize {
        if self.momentum == 0.0 { 1 } else { 2 }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let (inputs, count) = (split_condition(inputs)?.0, self.donated());
        let (needed, given) = (count + 2, inputs.len());
        ensure!(given == needed, Invalid, "expected {needed} inputs, not {given}");
        updated(&inputs[..count], inputs[count], inputs[count + 1])
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let results = match *split_condition(inputs)?.0 {
            [weights, gradient, rate] => vec![(weights - gradient * rate)?],
            ref with_velocity => {
                let [weights, velocity, gradient, rate] = exactly(with_velocity)?;
                let velocity = (gradient + velocity * self.momentum)?;
                let direction = match self.nesterov {
                    true => (gradient + &velocity * self.momentum)?,
                    false => velocity.clone(),
                };
                vec![(weights - direction * rate)?, velocity]
            }
        };
        unless_skipped(inputs, &results).map(Some)
    }
}

/// Splits a step's inputs from the trailing `bool` condition, if they have one.
pub(super) fn split_condition<'a>(
    inputs: &'a [&'a Tensor],
) -> Result<(&'a [&'a Tensor], Option<&'a Tensor>)> {
    match *inputs {
        [ref rest @ .., condition] if condition.dtype() == DType::Bool => {
            condition.expect("the condition", [], condition)?;
            Ok((rest, Some(condition)))
        }
        _ => Ok((inputs, None)),
    }
}

/// Returns a step's results, or its first inputs unchanged if it has a condition that is false.
pub(super) fn unless_skipped(inputs: &[&Tensor], results: &[Tensor]) -> Result<Outputs> {
    let Some(condition) = split_condition(inputs)?.1 else {
        return Ok(results.iter().cloned().collect());
    };
    results.iter().zip(inputs).map(|(new, &old)| condition.select(new, old)).collect()
}

/// Validates a step on `state`, which starts with the weights, and returns the specs of its
/// results. The gradient and all of `state` must have the same shape and type.
pub(super) fn updated(
    state: &[&Tensor],
    gradient: &Tensor,
    rate: &Tensor,
) -> Result<Outputs<Spec>> {
    let weights = state[0];
    weights.expect_float()?;
    state.iter().try_for_each(|x| x.expect("the state", weights.shape(), weights))?;
    gradient.expect("the gradient", weights.shape(), weights)?;
    rate.expect("the rate", [], weights)?;
    Ok(state.iter().map(|x| Spec::like(x)).collect())
}
