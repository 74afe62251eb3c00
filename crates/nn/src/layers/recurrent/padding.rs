//! Running a layer over padded sequences, so that the padding changes nothing.

use overdub_core::op::{CellKind, apply};
use overdub_core::{Adapt, DType, Result, Tensor, ensure, ops};

use super::recurrence::Recurrence;

/// A pre-activation of this magnitude makes a gate's sigmoid exactly 0 or 1. It fits in 16 bits.
const SATURATED: f64 = 30_000.0;

/// Where each sample's real steps are. Each tensor is `[time, batch, 1]`, or `[1, batch, 1]`.
pub(super) struct Padding {
    lengths: Tensor,
    is_real: Tensor,
    /// For each step, the one that takes its place when each sample's real steps are reversed.
    mirrored: Tensor,
}

impl Padding {
    /// Checks `lengths`, and builds the masks for `x` of shape `[time, batch, _]`.
    pub(super) fn new(x: &Tensor, lengths: &Tensor) -> Result<Self> {
        let (time, batch) = (x.dim(0)?, x.dim(1)?);
        let fits = lengths.rank() == 1 && lengths.dims()[0].must_equal(batch);
        ensure!(
            fits,
            Invalid,
            "the lengths must be [{batch}], one for each sample, not {:?}",
            lengths.dims()
        );
        let dtype = lengths.dtype();
        ensure!(
            !dtype.is_float() && dtype != DType::Bool,
            DType,
            "the lengths must be integers, not {dtype}"
        );
        // Using the lengths as indices makes a negative or too large length an error.
        let possible = Tensor::arange(time + 1)?.to(x.device())?;
        let lengths = possible.index_select(0, lengths)?.reshape((1, batch, 1))?;
        let steps = possible.slice(0, ..time)?.reshape((time, 1, 1))?;
        let is_real = steps.lt(&lengths)?;
        Ok(Self {
            mirrored: is_real.select(&((&lengths - 1)? - &steps)?, &steps)?,
            is_real,
            lengths,
        })
    }

    fn mirror(&self, sequence: &Tensor) -> Result<Tensor> {
        sequence.gather(0, &self.mirrored.broadcast_to(sequence.dims())?)
    }

    /// Runs `op` so that only the real steps count. The outputs at padded steps are zeros.
    pub(super) fn run(
        &self,
        op: Recurrence,
        x: &Tensor,
        weights: [&Tensor; 4],
        state: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        let in_turn =
            |sequence: Tensor| if op.is_reversed { self.mirror(&sequence) } else { Ok(sequence) };
        let (mut x, mut input_weight) = (in_turn(self.is_real.select(x, 0)?)?, weights[0].clone());
        if op.kind == CellKind::Lstm {
            // One more feature, which is 1 in the padding, shuts the input gate and opens the
            // forget gate there. So a cell stays as the last real step left it.
            let gates = Tensor::from_vec(vec![-SATURATED, SATURATED, 0.0, 0.0], [4, 1])?;
            let gates = gates.cast(input_weight.dtype())?.to(x.device())?;
            let holding = gates.repeat_interleave(0, weights[1].dim(1)?)?;
            input_weight = ops::concat([input_weight, holding], 1)?;
            x = ops::concat([&x, &self.is_real.not()?.cast(x.dtype())?], 2)?;
        }
        let inputs =
            [&x, &input_weight].into_iter().chain(weights[1..].iter().copied()).chain(state);
        let forwards = Recurrence { is_reversed: false, ..op };
        let mut results = apply(&forwards, &Vec::from_iter(inputs))?.to_vec();
        let history = ops::concat([&state[0].unsqueeze(0)?, &results[0]], 0)?;
        results[1] = history
            .gather(0, &self.lengths.broadcast_to(state[0].unsqueeze(0)?.dims())?)?
            .squeeze(0)?;
        results[0] = in_turn(self.is_real.select(&results[0], 0)?)?;
        Ok(results)
    }
}
