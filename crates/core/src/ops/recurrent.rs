//! A recurrent layer over a whole sequence, after the product with its inputs, as one op.

use super::{Padding, concat, linear, pad, stack};
use crate::derivatives::vjp;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use crate::{Result, Tensor};

/// The kind of a recurrent cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CellKind {
    /// Elman's step, with `tanh`.
    Tanh,
    /// Elman's step, with a ReLU.
    Relu,
    /// An LSTM step, whose gates are in the order input, forget, new and output.
    Lstm,
    /// A GRU step, whose gates are in the order reset, update and new.
    Gru,
}

impl CellKind {
    /// The number of gates, each of which has `units` rows of the weights.
    pub fn gates(self) -> usize {
        match self {
            Self::Tanh | Self::Relu => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    /// The number of tensors in the cell's state. The first of them is its output.
    pub fn states(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }

    /// How many times `units` long a row of [`terms`](Self::terms) is.
    fn term_count(self) -> usize {
        self.gates() + usize::from(self == Self::Gru)
    }

    /// Returns what is added to each step's product, for `x` of `[time, batch, inputs]` and the
    /// input's and the hidden state's biases.
    ///
    /// A GRU's reset gate scales only the hidden part of the new gate, so the input's part stays apart,
    /// as a fourth term.
    pub fn terms(
        self,
        x: &Tensor,
        input_weight: &Tensor,
        [input_bias, bias]: [&Tensor; 2],
    ) -> Result<Tensor> {
        if self != Self::Gru {
            return linear(x, input_weight, Some(&(input_bias + bias)?));
        }
        let units = bias.size(0)? / 3;
        let biases = bias.split(0, [2 * units, units])?;
        let bias = (input_bias + pad(&biases[0], [[0, units]], Padding::Constant(0.0)))?;
        let parts = linear(x, input_weight, Some(&bias))?.split(2, [2 * units, units])?;
        concat([&parts[0], &biases[1].broadcast_to(parts[1].dims())?, &parts[1]], 2)
    }

    /// Returns the next hidden state and memory, from the gates before activation and the memory.
    fn step(self, [gates, memory]: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        let hidden = match self {
            Self::Tanh => gates.tanh()?,
            Self::Relu => gates.relu()?,
            Self::Gru => {
                let [reset, update, recalled, given] = gates.chunk(1)?;
                let new = (reset.sigmoid() * recalled + given)?.tanh()?;
                ((memory - &new)? * update.sigmoid() + new)?
            }
            Self::Lstm => {
                let [input, forget, new, output] = gates.chunk(1)?;
                let memory = ((forget.sigmoid() * memory)? + input.sigmoid()? * new.tanh())?;
                return Ok([(output.sigmoid() * memory.tanh()?)?, memory]);
            }
        };
        Ok([hidden.clone(), hidden])
    }
}

/// A composite op that runs a cell's recurrence. It takes the recurrent weight of
/// `[gates × units, units]`, the initial hidden state and *memory* of `[batch, units]`, and the
/// [terms](CellKind::terms). An LSTM's memory is its cell state, and any other's is its hidden state.
///
/// Its results are each step's hidden state, the final hidden state and the final memory. Two
/// more are saved for the gradient: the memory before each step, and each step's gates before
/// their activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RecurrentSteps {
    /// The kind of cell that each step applies.
    pub kind: CellKind,
    /// Whether it runs from the last step to the first.
    pub is_reversed: bool,
}

impl RecurrentSteps {
    /// Makes the op, which runs from the last step to the first if `is_reversed` is set.
    pub fn new(kind: CellKind, is_reversed: bool) -> Self {
        Self { kind, is_reversed }
    }

    /// Returns the time indices in the order that the steps run.
    fn times(self, steps: usize) -> impl DoubleEndedIterator<Item = usize> {
        (0..steps).map(move |done| if self.is_reversed { steps - 1 - done } else { done })
    }

    fn parts(self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (weight, mut state) =
            (inputs[0].transpose(0, 1)?, [inputs[1].clone(), inputs[2].clone()]);
        let mut gates = inputs[3].unstack(0)?;
        let (mut hiddens, mut memories) = (gates.clone(), gates.clone());
        for time in self.times(gates.len()) {
            let mut product = state[0].matmul(&weight)?;
            if self.kind == CellKind::Gru {
                product = pad(&product, [[0, weight.size(0)?]], Padding::Constant(0.0))?;
            }
            (gates[time], memories[time]) = ((product + &gates[time])?, state[1].clone());
            state = self.kind.step(&[gates[time].clone(), state[1].clone()])?;
            hiddens[time] = state[0].clone();
        }
        let [hidden, memory] = state;
        Ok(vec![stack(hiddens, 0)?, hidden, memory, stack(memories, 0)?, stack(gates, 0)?])
    }
}

impl Op for RecurrentSteps {
    identified_by_value!();

    fn name(&self) -> &str {
        match self.kind {
            CellKind::Tanh | CellKind::Relu => "rnn_steps",
            CellKind::Lstm => "lstm_steps",
            CellKind::Gru => "gru_steps",
        }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [weight, hidden, memory, terms] = exactly(inputs)?;
        let (steps, batch, units) = (terms.dim(0)?, memory.dim(0)?, memory.dim(1)?);
        memory.expect_float()?;
        ensure!(steps.hint() > 0, Invalid, "the sequence is empty");
        weight.expect("the weight", [units * self.kind.gates(), units], memory)?;
        [hidden, memory]
            .iter()
            .try_for_each(|state| state.expect("the state", [batch, units], memory))?;
        terms.expect("the gates", [steps, batch, units * self.kind.term_count()], memory)?;
        let sequence = Spec::sized(&[steps, batch, units], memory);
        Ok([sequence.clone(), Spec::like(memory), Spec::like(memory), sequence, Spec::like(terms)]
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
        let (steps, weight, specs) =
            (*self, forward.inputs[0].clone(), self.infer(forward.inputs)?);
        let (memories, gates, inputs) =
            (forward.output(3)?, forward.output(4)?, forward.all_inputs());
        Ok(Some(Derivative::joint(move |at_outputs| {
            let dy = |count: usize| {
                specs
                    .iter()
                    .zip(&at_outputs[..count])
                    .map(|(spec, dy)| spec.or_zeros(dy))
                    .collect::<Result<Vec<_>>>()
            };
            // The saved memories and gates only receive gradients in a higher derivative.
            if at_outputs[3..].iter().any(Option::is_some) {
                let (_, pullback) = vjp(&inputs, |inputs| steps.parts(inputs))?;
                return Ok(pullback.apply_once(&dy(5)?)?.into_iter().map(Some).collect());
            }
            let dy = dy(3)?;
            let [at_terms, at_hidden, at_memory] = apply(
                &RecurrentStepsGrad { steps },
                &[&weight, &memories, &gates, &dy[0], &dy[1], &dy[2]],
            )?
            .array()?;
            Ok(vec![None, Some(at_hidden), Some(at_memory), Some(at_terms)])
        })))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.merged_along(self, &[None, Some(0), Some(0), Some(1)], &[1, 0, 0, 1, 1])
    }
}

/// A composite op that computes the gradients at the terms, the initial hidden state and the initial
/// memory of [`RecurrentSteps`]. It takes that op's weight, its last two results, and the gradients at
/// its first three results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RecurrentStepsGrad {
    /// The forward op.
    pub steps: RecurrentSteps,
}

impl Op for RecurrentStepsGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        match self.steps.kind {
            CellKind::Tanh | CellKind::Relu => "rnn_steps_grad",
            CellKind::Lstm => "lstm_steps_grad",
            CellKind::Gru => "gru_steps_grad",
        }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [weight, memories, gates, at_hiddens, at_hidden, at_memory] = exactly(inputs)?;
        let specs = self.steps.infer(&[weight, at_hidden, at_memory, gates])?;
        [memories, at_hiddens]
            .iter()
            .try_for_each(|x| x.expect("each sequence", specs[0].dims(), gates))?;
        Ok([gates, at_memory, at_memory].map(Spec::like).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [weight, memories, gates, at_hiddens, at_hidden, at_memory] = exactly(inputs)?;
        let (memories, mut gates, at_hiddens) =
            (memories.unstack(0)?, gates.unstack(0)?, at_hiddens.unstack(0)?);
        let (mut at_hidden, mut at_memory) = (at_hidden.clone(), at_memory.clone());
        for time in self.steps.times(gates.len()).rev() {
            let before = [gates[time].clone(), memories[time].clone()];
            let (_, pullback) = vjp(&before, |before| self.steps.kind.step(before))?;
            [gates[time], at_memory] =
                pullback.apply_once(&[(at_hidden + &at_hiddens[time])?, at_memory])?;
            at_hidden = gates[time].slice(1, ..weight.dim(0)?)?.matmul(weight)?;
        }
        Ok(Some([stack(gates, 0)?, at_hidden, at_memory].into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let axes = [None, Some(1), Some(1), Some(1), Some(0), Some(0)];
        batch.merged_along(self, &axes, &[1, 0, 0])
    }
}
