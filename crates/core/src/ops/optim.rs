//! An optimiser's update as one op, so that a back end can make one pass over memory.

use crate::op::{Op, Outputs, Spec, exactly};
use crate::{Result, Tensor};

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
