//! One step of an LSTM after its matrix products, as one op.

use crate::derivatives::vjp;
use crate::error::ensure;
use crate::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use crate::{Result, Tensor};

/// A composite of the gates, as `[batch, 4 × units]` in the order input, forget, new and output, and
/// of the cell. Its results are the hidden values and the next cell, which are `[batch, units]`.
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
        let [gates, cell] = exactly(inputs)?;
        cell.expect_float()?;
        ensure!(cell.rank() == 2, Invalid, "the cell must be [batch, units]");
        gates.expect("the gates", &[cell.shape()[0], 4 * cell.shape()[1]], cell)?;
        Ok([cell, cell].map(Spec::like).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(parts(exactly(inputs)?)?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [gates, cell] = forward.inputs()?;
        let rule = move |at_outputs: &[Option<Tensor>]| {
            let given =
                |index: usize| at_outputs[index].clone().map_or_else(|| cell.full_like(0), Ok);
            Ok(apply(&LstmStepGrad, &[&gates, &cell, &given(0)?, &given(1)?])?
                .iter()
                .cloned()
                .map(Some)
                .collect())
        };
        Ok((!forward.pushes_forward()).then(|| Derivative::joint(rule)))
    }
}

/// The gradients at the inputs of an [`LstmStep`]: a composite of those, and the gradients at its results.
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
        let [gates, cell, at_outputs @ ..] = exactly::<4>(inputs)?;
        LstmStep.infer(&[gates, cell])?;
        at_outputs
            .iter()
            .try_for_each(|dy| dy.expect("each result's gradient", cell.shape(), cell))?;
        Ok([gates, cell].map(Spec::like).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [gates, cell, at_hidden, at_cell] = exactly(inputs)?.map(Tensor::clone);
        let (_, pullback) = vjp(&[gates, cell], |at| parts(at.each_ref()))?;
        Ok(Some(pullback.apply_once(&[at_hidden, at_cell])?.into()))
    }
}
