//! One direction of one recurrent layer over a whole sequence, as an op.
//!
//! Differentiating step by step would form a full gradient of the weight at every step. This op's
//! rule computes only the gradient of each step's gates, and then the weight's in one matrix
//! product.

use overdub_core::op::{
    self, Batch, CellKind, Derivative, Forward, Op, Outputs, RecurrentSteps, Signature, Spec,
};
use overdub_core::{Result, Tensor, ensure, ops, vjp};

/// A composite op. Its inputs are the weight of `[gates × hidden, hidden]`, the initial state, and the
/// [terms](CellKind::terms). Its results are the outputs of `[time, batch, hidden]`, and the
/// final state.
#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Unroll(pub(super) RecurrentSteps);

impl Unroll {
    /// Returns the inputs of the steps, given the initial state followed by the terms.
    fn inputs<'a>(self, weight: &'a Tensor, rest: &[&'a Tensor]) -> [&'a Tensor; 4] {
        let states = self.0.kind.states();
        [weight, rest[0], rest[states - 1], rest[states]]
    }

    fn run(self, weight: &Tensor, rest: &[&Tensor]) -> Result<Vec<Tensor>> {
        Ok(op::apply(&self.0, &self.inputs(weight, rest))?[..=self.0.kind.states()].to_vec())
    }

    /// Returns the hidden state that each step starts from.
    fn before_each_step(self, first: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        let (first, steps) = (first.unsqueeze(0)?, outputs.dim(0)?);
        match self.0.is_reversed {
            false => ops::concat([first, outputs.slice(0, ..steps - 1)?], 0),
            true => ops::concat([outputs.slice(0, 1..)?, first], 0),
        }
    }
}

impl Op for Unroll {
    fn name(&self) -> &str {
        match self.0.kind {
            CellKind::Tanh | CellKind::Relu => "rnn",
            CellKind::Lstm => "lstm",
            CellKind::Gru => "gru",
        }
    }

    fn signature(&self) -> Option<Signature> {
        Some(Signature::of(self))
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let count = 2 + self.0.kind.states();
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        Ok(self.0.infer(&self.inputs(inputs[0], &inputs[1..]))?[..count - 1]
            .iter()
            .cloned()
            .collect())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(self.run(inputs[0], &inputs[1..])?.into_iter().collect()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        if forward.pushes_forward() {
            return Ok(None);
        }
        let (op, mut inputs, wants_weight) = (*self, forward.all_inputs(), forward.wants(0));
        let weight = inputs.remove(0);
        let (results, pullback) = vjp(&inputs, |inputs| op.run(&weight, &Vec::from_iter(inputs)))?;
        forward.provide(results.iter().cloned().collect());
        let (first, width) = (inputs[0].clone(), weight.dim(0)?);
        let rule = move |at_results| {
            let gradients = pullback.apply(&at_results)?;
            let rows = |x: &Tensor| x.reshape([x.dim(0)? * x.dim(1)?, x.dim(2)?]);
            let at_weight = wants_weight.then(|| {
                let earlier = rows(&op.before_each_step(&first, &results[0])?)?;
                let at_products = rows(&gradients[op.0.kind.states()])?.slice(1, ..width)?;
                earlier.transpose(0, 1)?.matmul(&at_products)?.transpose(0, 1)
            });
            let rest = gradients.into_iter().map(Some);
            Ok(Vec::from_iter([at_weight.transpose()?].into_iter().chain(rest)))
        };
        Derivative::dense(forward, rule).map(Some)
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let states = vec![0; self.0.kind.states()];
        let inputs = [None].into_iter().chain(states.iter().copied().map(Some)).chain([Some(1)]);
        batch.merged_along(self, &Vec::from_iter(inputs), &[&[1], &states[..]].concat())
    }
}
