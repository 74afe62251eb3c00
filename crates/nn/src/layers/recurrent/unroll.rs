//! One direction of one recurrent layer over a whole sequence, as an op.
//!
//! Differentiating step by step would form a full gradient of the weight at every step. This op's
//! rule computes only the gradient of each step's gates, and then the weight's in one matrix
//! product.

use overdub_core::op::{self, Derivative, Forward, Op, Outputs, Signature, Spec};
use overdub_core::{Result, Size, Tensor, ensure, ops, size, vjp};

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
    pub(super) fn gates(self) -> usize {
        match self {
            Self::Tanh | Self::Relu => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    /// Returns the number of tensors in the cell's state. The first of them is its output.
    pub(super) fn states(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }

    /// Computes the next output of any cell but an LSTM. `inputs[0]` is added to `product`.
    fn step(self, product: Tensor, inputs: &[&Tensor], hidden: &Tensor) -> Result<Tensor> {
        let gates = (product + inputs[0])?;
        if self != Self::Gru {
            return if self == Self::Relu { gates.relu() } else { gates.tanh() };
        }
        let [reset, update, recalled] = gates.chunk(-1)?;
        let new = (reset.sigmoid() * recalled + inputs[1])?.tanh()?;
        (hidden - &new)? * update.sigmoid() + new
    }
}

/// A composite op. Its inputs are the weight of `[gates × hidden, hidden]`, the initial state, and
/// sequences of `[time, batch, _]`: the term added to each step's product, and for a GRU the
/// input's part of the new gate. Its results are the outputs of `[time, batch, hidden]`, and the
/// final state.
#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Unroll {
    pub(super) kind: CellKind,
    pub(super) is_reversed: bool,
}

impl Unroll {
    pub(super) fn apply(
        self,
        weight: &Tensor,
        state: &[Tensor],
        sequences: &[Tensor],
    ) -> Result<Outputs> {
        op::apply(&self, &Vec::from_iter([weight].into_iter().chain(state).chain(sequences)))
    }

    /// Runs the recurrence. `inputs` holds the initial state, followed by the sequences.
    fn run(self, weight: &Tensor, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if self.kind == CellKind::Lstm {
            let inputs = Vec::from_iter([weight].into_iter().chain(inputs));
            return Ok(op::apply(&op::Lstm::new(self.is_reversed), &inputs)?[..3].to_vec());
        }
        let steps =
            inputs[1..].iter().map(|sequence| sequence.unstack(0)).collect::<Result<Vec<_>>>()?;
        let (weight, mut hidden, mut outputs) =
            (weight.transpose(0, 1)?, inputs[0].clone(), steps[0].clone());
        for done in 0..outputs.len() {
            let time = if self.is_reversed { outputs.len() - 1 - done } else { done };
            let inputs = Vec::from_iter(steps.iter().map(|steps| &steps[time]));
            hidden = self.kind.step(hidden.matmul(&weight)?, &inputs, &hidden)?;
            outputs[time] = hidden.clone();
        }
        Ok(vec![ops::stack(outputs, 0)?, hidden])
    }

    /// Returns the hidden state that each step starts from.
    fn before_each_step(self, first: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        let (first, steps) = (first.unsqueeze(0)?, outputs.dim(0)?);
        match self.is_reversed {
            false => ops::concat([first, outputs.slice(0, ..steps - 1)?], 0),
            true => ops::concat([outputs.slice(0, 1..)?, first], 0),
        }
    }
}

impl Op for Unroll {
    fn name(&self) -> &str {
        match self.kind {
            CellKind::Tanh | CellKind::Relu => "rnn",
            CellKind::Lstm => "lstm",
            CellKind::Gru => "gru",
        }
    }

    fn signature(&self) -> Option<Signature> {
        Some(Signature::of(self))
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let (states, count) =
            (self.kind.states(), 2 + self.kind.states() + usize::from(self.kind == CellKind::Gru));
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        let (weight, gates) = (inputs[0], inputs[1 + states]);
        let (steps, batch, hidden) = (gates.dim(0)?, gates.dim(1)?, weight.dim(1)?);
        ensure!(steps.hint() > 0, Invalid, "the sequence is empty");
        let (width, output) = (hidden * self.kind.gates(), [steps, batch, hidden]);
        for (index, x) in inputs.iter().enumerate() {
            let (name, shape): (_, &[Size]) = match index {
                0 => ("the hidden weight", &[width, hidden]),
                _ if index <= states => ("the state", &output[1..]),
                _ if index == states + 1 => ("the gates", &[steps, batch, width]),
                _ => ("the new gate", &output),
            };
            ensure!(
                size::must_match(x.dims(), shape),
                Invalid,
                "{name} must have the shape {shape:?}, not {:?}",
                x.dims()
            );
            ensure!(x.dtype() == weight.dtype(), DType, "{name} must be {}", weight.dtype());
        }
        Ok([Spec::sized(&output, weight)]
            .into_iter()
            .chain(inputs[1..=states].iter().map(|x| Spec::like(x)))
            .collect())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let rest: Vec<_> = inputs[1..].iter().copied().cloned().collect();
        Ok(Some(self.run(inputs[0], &rest)?.into_iter().collect()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        if forward.pushes_forward() {
            return Ok(None);
        }
        let (op, mut inputs, wants_weight) = (*self, forward.all_inputs(), forward.wants(0));
        let weight = inputs.remove(0);
        let (results, pullback) = vjp(&inputs, |inputs| op.run(&weight, inputs))?;
        forward.provide(results.iter().cloned().collect());
        let first = inputs[0].clone();
        let rule = move |at_results| {
            let gradients = pullback.apply(&at_results)?;
            let rows = |x: &Tensor| x.reshape([x.dim(0)? * x.dim(1)?, x.dim(2)?]);
            let at_weight = wants_weight.then(|| {
                let earlier = rows(&op.before_each_step(&first, &results[0])?)?;
                earlier
                    .transpose(0, 1)?
                    .matmul(&rows(&gradients[op.kind.states()])?)?
                    .transpose(0, 1)
            });
            let rest = gradients.into_iter().map(Some);
            Ok(Vec::from_iter([at_weight.transpose()?].into_iter().chain(rest)))
        };
        Derivative::dense(forward, rule).map(Some)
    }
}
