//! The optimisers' updates that leave a row alone if its gradient is all zeros. A back end that knows
//! which rows those are can skip them.

use super::optim::{split_condition, unless_skipped, updated};
use crate::identity::{hash_with_floats, identified_by_value};
use crate::op::{AdamStep, Binary, Chain, Math, Op, Outputs, Spec, exactly, run};
use crate::{Keep, Result, Tensor};

/// A composite op for one step of AdaGrad. Its results are the new weights, and the sums of the
/// gradient's squares.
///
/// Its inputs are those two, the gradient and the learning rate. A `bool` may follow: if that is false,
/// nothing changes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdaGradStep {
    /// What is added to the root of the summed squares.
    pub epsilon: f64,
}

hash_with_floats!(AdaGradStep { epsilon });

impl AdaGradStep {
    /// Makes the op from AdaGrad's hyperparameter.
    pub fn new(epsilon: f64) -> Self {
        Self { epsilon }
    }
}

impl Op for AdaGradStep {
    identified_by_value!();

    fn name(&self) -> &str {
        "adagrad_step"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn donated(&self) -> usize {
        2
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [weights, squares, gradient, rate] = exactly(split_condition(inputs)?.0)?;
        updated(&[weights, squares], gradient, rate)
    }

    /// No graph fuses the parts of an op that stays whole, so they are chained here.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [weights, squares, gradient, rate] = exactly(split_condition(inputs)?.0)?;
        // gradient² + squares
        let sum = Chain::new().then(&Binary::Mul, &[0, 0])?.then(&Binary::Add, &[2, 1])?;
        let squares = run(&sum, &[gradient, squares])?;
        // weights - gradient / (√squares + epsilon) × rate
        let descent = Chain::new()
            .then(&Math::Sqrt, &[1])?
            .then(&Binary::Add, &[5, 2])?
            .then(&Binary::Div, &[0, 6])?
            .then(&Binary::Mul, &[7, 3])?
            .then(&Binary::Sub, &[4, 8])?;
        let epsilon = weights.scalar(self.epsilon)?;
        let weights = run(&descent, &[gradient, &squares, &epsilon, rate, weights])?;
        unless_skipped(inputs, &[weights, squares]).map(Some)
    }
}

/// A composite op for one step of Adam on only the rows whose gradient isn't all zeros. A row is a
/// position along the first axis.
///
/// It has the inputs, results and settings of an [`AdamStep`]. As in PyTorch's `SparseAdam`, though,
/// epsilon is added to the root of the square before that is corrected for its bias.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct SparseAdamStep(pub AdamStep);

impl Op for SparseAdamStep {
    identified_by_value!();

    fn name(&self) -> &str {
        "sparse_adam_step"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn donated(&self) -> usize {
        self.0.donated()
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        self.0.infer(inputs)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (state, condition) = split_condition(inputs)?;
        let [weights, mean, square, gradient, rate, step] = exactly(state)?;
        let [mean_correction, square_correction] = self.0.bias_corrections(step, rate)?;
        let [mean, square] = self.0.moments([mean, square], gradient)?;
        let step_size = (rate * square_correction.sqrt() / mean_correction)?;
        let change = (&mean * step_size / (square.sqrt()? + self.0.epsilon)?)?;
        let weights = (weights * (1.0 - (rate * self.0.decay)?) - change)?;

        let within_row = Vec::from_iter(1..gradient.rank());
        let mut is_used = gradient.abs()?.sum(Keep(within_row))?.ne(0)?;
        if let Some(condition) = condition {
            is_used = is_used.minimum(condition)?;
        }
        let kept = |(new, &old): (&Tensor, &&Tensor)| is_used.select(new, old);
        [weights, mean, square].iter().zip(state).map(kept).collect::<Result<_>>().map(Some)
    }
}
