//! An LSTM over a whole sequence, after the product with its inputs, as one op.

use super::stack;
use crate::derivatives::vjp;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use crate::{Result, Tensor};

/// A composite op that runs an LSTM's recurrence. It takes the recurrent weight of
/// `[4 × units, units]`, the initial hidden and cell states of `[batch, units]`, and the terms that
/// are added to each step's product, of `[time, batch, 4 × units]`. The gates are in the order
/// input, forget, new and output.
///
/// Its results are each step's hidden state, the final hidden state and the final cell state. Two
/// more are saved for the gradient: the cell state before each step, and each step's gates before
/// their activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Lstm {
    /// Whether it runs from the last step to the first.
    pub is_reversed: bool,
}

/// Returns the next hidden and cell states, from the gates before activation and the cell state.
fn step([gates, cell]: &[Tensor; 2]) -> Result<[Tensor; 2]> {
    let [input, forget, new, output] = gates.chunk(1)?;
    let cell = ((forget.sigmoid() * cell)? + input.sigmoid()? * new.tanh())?;
    Ok([(output.sigmoid() * cell.tanh()?)?, cell])
}

impl Lstm {
    /// Makes the op, which runs from the last step to the first if `is_reversed` is set.
    pub fn new(is_reversed: bool) -> Self {
        Self { is_reversed }
    }

    /// Returns the time indices in the order that the steps run.
    fn times(self, steps: usize) -> impl DoubleEndedIterator<Item = usize> {
        (0..steps).map(move |done| if self.is_reversed { steps - 1 - done } else { done })
    }

    fn parts(self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (weight, mut state) =
            (inputs[0].transpose(0, 1)?, [inputs[1].clone(), inputs[2].clone()]);
        let mut gates = inputs[3].unstack(0)?;
        let (mut hiddens, mut cells) = (gates.clone(), gates.clone());
        for time in self.times(gates.len()) {
            (gates[time], cells[time]) =
                ((state[0].matmul(&weight) + &gates[time])?, state[1].clone());
            state = step(&[gates[time].clone(), state[1].clone()])?;
            hiddens[time] = state[0].clone();
        }
        let [hidden, cell] = state;
        Ok(vec![stack(hiddens, 0)?, hidden, cell, stack(cells, 0)?, stack(gates, 0)?])
    }
}

impl Op for Lstm {
    identified_by_value!();

    fn name(&self) -> &str {
        "lstm_steps"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [weight, hidden, cell, terms] = exactly(inputs)?;
        let (steps, batch, units) = (terms.dim(0)?, cell.dim(0)?, cell.dim(1)?);
        cell.expect_float()?;
        ensure!(steps.hint() > 0, Invalid, "the sequence is empty");
        weight.expect("the weight", [units * 4, units], cell)?;
        [hidden, cell]
            .iter()
            .try_for_each(|state| state.expect("the state", [batch, units], cell))?;
        terms.expect("the gates", [steps, batch, units * 4], cell)?;
        let sequence = Spec::sized(&[steps, batch, units], cell);
        Ok([sequence.clone(), Spec::like(cell), Spec::like(cell), sequence, Spec::like(terms)]
            .into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(
            self.parts(&Vec::from_iter(inputs.iter().copied().cloned()))?.into_iter().collect(),
        ))
    }

    /// This rule leaves out the weight's gradient, which the layer computes as one matrix product
    /// from the gradient at the gates. If that gradient is wanted here, the op is decomposed.
    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        if forward.pushes_forward() || forward.wants(0) {
            return Ok(None);
        }
        let (lstm, weight, specs) = (*self, forward.inputs[0].clone(), self.infer(forward.inputs)?);
        let (cells, gates, inputs) = (forward.output(3)?, forward.output(4)?, forward.all_inputs());
        Ok(Some(Derivative::joint(move |at_outputs| {
            let dy = |count: usize| {
                specs
                    .iter()
                    .zip(&at_outputs[..count])
                    .map(|(spec, dy)| spec.or_zeros(dy))
                    .collect::<Result<Vec<_>>>()
            };
            // The saved cells and gates only receive gradients in a higher derivative.
            if at_outputs[3..].iter().any(Option::is_some) {
                let (_, pullback) = vjp(&inputs, |inputs| lstm.parts(inputs))?;
                return Ok(pullback.apply_once(&dy(5)?)?.into_iter().map(Some).collect());
            }
            let dy = dy(3)?;
            let [at_terms, at_hidden, at_cell] =
                apply(&LstmGrad { lstm }, &[&weight, &cells, &gates, &dy[0], &dy[1], &dy[2]])?
                    .array()?;
            Ok(vec![None, Some(at_hidden), Some(at_cell), Some(at_terms)])
        })))
    }
}

/// A composite op that computes the gradients at an [`Lstm`]'s added terms, initial hidden state
/// and initial cell state. It takes that op's weight, its last two results, and the gradients at
/// its first three results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct LstmGrad {
    /// The forward op.
    pub lstm: Lstm,
}

impl Op for LstmGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        "lstm_steps_grad"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [weight, cells, gates, at_hiddens, at_hidden, at_cell] = exactly(inputs)?;
        let specs = self.lstm.infer(&[weight, at_hidden, at_cell, gates])?;
        [cells, at_hiddens]
            .iter()
            .try_for_each(|x| x.expect("each sequence", specs[0].dims(), gates))?;
        Ok([gates, at_cell, at_cell].map(Spec::like).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [weight, cells, gates, at_hiddens, at_hidden, at_cell] = exactly(inputs)?;
        let (cells, mut gates, at_hiddens) =
            (cells.unstack(0)?, gates.unstack(0)?, at_hiddens.unstack(0)?);
        let (mut at_hidden, mut at_cell) = (at_hidden.clone(), at_cell.clone());
        for time in self.lstm.times(gates.len()).rev() {
            let (_, pullback) = vjp(&[gates[time].clone(), cells[time].clone()], step)?;
            [gates[time], at_cell] =
                pullback.apply_once(&[(at_hidden + &at_hiddens[time])?, at_cell])?;
            at_hidden = gates[time].matmul(weight)?;
        }
        Ok(Some([stack(gates, 0)?, at_hidden, at_cell].into()))
    }
}
