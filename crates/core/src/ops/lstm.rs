//! One step of an LSTM after its matrix products, as one op.

use crate::derivatives::vjp;
use crate::error::ensure;
use crate::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use crate::{Result, Tensor};

/// A composite of two terms that add up to the gates, and of the cell. The gates are `[batch, 4 × units]`
/// in the order input, forget, new and output. The results are the hidden values and the next cell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LstmStep;

fn parts([gates, cell]: [&Tensor; 2]) -> Result<[Tensor; 2]> {
    let [input, forget, new, output] = gates.chunk(1)?;
    let cell = ((forget.sigmoid() * cell)? + input.sigmoid()? * new.tanh())?;
    Ok([(output.sigmoid() * cell.tanh()?)?, cell])
}

impl Op for LstmStep {
    fn name(&self) -> &str {
        "lstm_step"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a, b, cell] = exactly(inputs)?;
        cell.expect_float()?;
        ensure!(cell.rank() == 2, Invalid, "the cell must be [batch, units]");
        a.expect("the gates", &[cell.shape()[0], 4 * cell.shape()[1]], cell)?;
        b.expect("the gates", a.shape(), cell)?;
        Ok([cell, cell].map(Spec::like).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a, b, cell] = exactly(inputs)?;
        Ok(Some(parts([&(a + b)?, cell])?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [a, b, cell] = forward.inputs()?;
        let rule = move |dy: Vec<Tensor>| {
            let [at_gates, at_cell] =
                apply(&LstmStepGrad, &[&a, &b, &cell, &dy[0], &dy[1]])?.array()?;
            Ok(vec![at_gates.clone(), at_gates, at_cell])
        };
        (!forward.pushes_forward()).then(|| Derivative::dense(forward, rule)).transpose()
    }
}

/// The gradients at the gates and the cell of an [`LstmStep`]: a composite of its inputs, and the
/// gradients at its results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LstmStepGrad;

impl Op for LstmStepGrad {
    fn name(&self) -> &str {
        "lstm_step_grad"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [gates, other, cell, at_outputs @ ..] = exactly::<5>(inputs)?;
        LstmStep.infer(&[gates, other, cell])?;
        at_outputs
            .iter()
            .try_for_each(|dy| dy.expect("each result's gradient", cell.shape(), cell))?;
        Ok([gates, cell].map(Spec::like).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a, b, cell, at_hidden, at_cell] = exactly(inputs)?.map(Tensor::clone);
        let (_, pullback) = vjp(&[(a + b)?, cell], |at| parts(at.each_ref()))?;
        Ok(Some(pullback.apply_once(&[at_hidden, at_cell])?.into()))
    }
}
