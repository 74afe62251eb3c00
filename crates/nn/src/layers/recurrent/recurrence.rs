//! One direction of one recurrent layer as a single op, for file formats that have such layers.

use overdub_core::op::{Op, Outputs, Signature, Spec};
use overdub_core::{Result, Tensor, ensure, ops};

use super::unroll::{CellKind, Unroll};

/// A composite op. Its inputs are `x` of `[time, batch, inputs]`, PyTorch's `weight_ih`,
/// `weight_hh`, `bias_ih` and `bias_hh`, and the initial state. Its results are the outputs of
/// `[time, batch, hidden]`, and the final state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Recurrence {
    /// The kind of cell that each step applies.
    pub kind: CellKind,
    /// Whether it runs from the last step to the first.
    pub is_reversed: bool,
}

impl Recurrence {
    /// Returns the term that each step adds to its product with the hidden weight. For a GRU, it
    /// also returns the input's part of the new gate.
    fn sequences(
        self,
        x: &Tensor,
        [input_weight, weight, input_bias, bias]: [&Tensor; 4],
    ) -> Result<Vec<Tensor>> {
        if self.kind != CellKind::Gru {
            return Ok(vec![ops::linear(x, input_weight, Some(&(input_bias + bias)?))?]);
        }
        // The reset gate scales the hidden part of the new gate, so the input's part stays apart.
        let hidden = weight.size(1)?;
        let parts =
            ops::linear(x, input_weight, Some(input_bias))?.split(2, [2 * hidden, hidden])?;
        Ok(vec![
            (ops::pad(&parts[0], [[0, hidden]], ops::Padding::Constant(0.0))? + bias)?,
            parts[1].clone(),
        ])
    }

    fn unroll(self) -> Unroll {
        Unroll { kind: self.kind, is_reversed: self.is_reversed }
    }
}

impl Op for Recurrence {
    fn name(&self) -> &str {
        "recurrence"
    }

    fn signature(&self) -> Option<Signature> {
        Some(Signature::of(self))
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let count = 5 + self.kind.states();
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        let (x, features, hidden) = (inputs[0], inputs[1].dim(1)?, inputs[2].dim(1)?);
        ensure!(x.rank() == 3 && x.dims()[0].hint() > 0, Invalid, "the sequence is empty");
        ensure!(
            x.dims()[2].must_equal(features),
            Invalid,
            "the weight takes {features} features along the input's last axis"
        );
        let output = [x.dims()[0], x.dims()[1], hidden];
        for state in &inputs[5..] {
            let (wanted, found) = (&output[1..], state.dims());
            let fits = overdub_core::size::must_match(found, wanted);
            ensure!(fits, Invalid, "the state must have the shape {wanted:?}, not {found:?}");
        }
        Ok([Spec::sized(&output, x)]
            .into_iter()
            .chain(inputs[5..].iter().map(|x| Spec::like(x)))
            .collect())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let sequences = self.sequences(inputs[0], [1, 2, 3, 4].map(|index| inputs[index]))?;
        let state = Vec::from_iter(inputs[5..].iter().copied().cloned());
        self.unroll().apply(inputs[2], &state, &sequences).map(Some)
    }
}
