//! One direction of one recurrent layer as a single op, for file formats that have such layers.

use overdub_core::op::{CellKind, Op, Outputs, RecurrentSteps, Signature, Spec, apply};
use overdub_core::{Result, Tensor, ensure};

use super::unroll::Unroll;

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
        let terms = self.kind.terms(inputs[0], inputs[1], [inputs[3], inputs[4]])?;
        let unroll = Unroll(RecurrentSteps::new(self.kind, self.is_reversed));
        apply(&unroll, &[&inputs[2..3], &inputs[5..], &[&terms]].concat()).map(Some)
    }
}
