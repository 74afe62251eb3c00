//! Batch norm over a batch that is spread across the ranks.
//!
//! Each rank runs the ordinary kernels on its own examples. Between two passes, the ranks exchange
//! only the per-channel results of the first.

use overdub_core::op::{self, Derivative, Forward, Normalize, Op, Outputs, Spec};
use overdub_core::{Error, ErrorKind, Result, Tensor, ensure, ops};

use super::World;

/// Marks a forward pass that sees only this rank's part of the batch.
#[derive(Clone, Debug)]
pub(crate) struct Shard {
    pub(super) world: World,
    /// This rank's fraction of the batch. If it is 0, the rank's examples are only padding.
    pub(super) share: f64,
}

impl Shard {
    /// Returns the output, and the mean and the unbiased variance of the whole batch.
    pub(crate) fn batch_norm(
        &self,
        normalize: Normalize,
        [x, weight, bias]: [&Tensor; 3],
    ) -> Result<[Tensor; 3]> {
        if self.share == 1.0 {
            // This rank has the whole batch, so check that it is large enough for batch norm.
            op::BatchNorm::new(normalize)
                .infer(&[x, weight, bias])
                .map_err(|error| error.in_op("batch_norm", &[x]))?;
        }
        let [local_mean, local_variance] =
            op::apply(&op::BatchMoments, &[&x.stop_gradient()?])?.array()?;
        let local_count = if self.share > 0.0 { pixels(x) } else { 0.0 };
        // An empty input has NaN for statistics, which a weight of 0 wouldn't remove.
        let weighted = |values: &Tensor| match local_count {
            0.0 => values.full_like(0),
            _ => values * local_count,
        };
        let local = [weighted(&local_mean)?, local_mean.full_like(local_count)?];
        let [total, count] = self.sum("the means of a batch norm", local)?;
        let mean = (total / &count)?;
        // Squares about the common mean lose nothing to cancellation, unlike squares about 0.
        let offset = (&local_mean - &mean)?;
        let local = [weighted(&(local_variance + &offset * &offset)?)?];
        let [squares] = self.sum("the variances of a batch norm", local)?;
        let variance = (&squares / &count)?;
        let op = SharedNormalize { normalize, shard: self.clone() };
        let y = op::apply(&op, &[x, &mean, &variance, weight, bias, &count])?.one()?;
        Ok([y, mean, (squares / (count - 1.0))?])
    }

    /// Sums vectors of equal length across the ranks, in one all-reduce.
    fn sum<const N: usize>(&self, purpose: &str, vectors: [Tensor; N]) -> Result<[Tensor; N]> {
        self.world.sum_vector(purpose, &ops::concat(vectors, 0)?)?.chunk(0)
    }
}

/// [`Normalize`] by statistics that depend on every rank's input. Its sixth input is the number of
/// values that they were taken over.
#[derive(Clone, Debug)]
struct SharedNormalize {
    normalize: Normalize,
    shard: Shard,
}

impl Op for SharedNormalize {
    fn name(&self) -> &str {
        "shared_batch_norm"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [normalized @ .., _] = op::exactly::<6>(inputs)?;
        self.normalize.infer(&normalized)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        op::apply(&self.normalize, &inputs[..5]).map(Some)
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        ensure!(
            !forward.pushes_forward(),
            Unsupported,
            "batch norm across ranks has no forward mode; use `local_batch_norm`"
        );
        let (inputs, op) = (forward.inputs::<6>()?, self.clone());
        Ok(Some(Derivative::joint(move |at_outputs| {
            let dy = at_outputs[0].clone().map_or_else(|| inputs[0].full_like(0), Ok)?;
            let [dx, dw, db] = op.pull_back(inputs.each_ref(), &dy).map_err(first_order_only)?;
            Ok(vec![Some(dx), None, None, Some(dw), Some(db), None])
        })))
    }
}

impl SharedNormalize {
    /// Returns the gradient of `x`, and this rank's part of the weight's and the bias's gradients.
    fn pull_back(&self, inputs: [&Tensor; 6], dy: &Tensor) -> Result<[Tensor; 3]> {
        let [x, mean, variance, weight, bias, count] = inputs;
        let shared = [x, mean, variance, weight, bias, dy];
        let [dw, db] = op::apply(&op::BatchNormParameterGrad(self.normalize), &shared)?.array()?;
        let totals = self.shard.sum("the gradient of a batch norm", [dw.clone(), db.clone()])?;
        if self.shard.share == 0.0 || x.is_empty() {
            return Ok([x.full_like(0)?, dw, db]);
        }
        let [slope, level] = totals.map(|total| total / count);
        let inputs = [x, mean, variance, weight, bias, dy, &slope?, &level?];
        Ok([op::apply(&op::BatchNormInputGrad(self.normalize), &inputs)?.one()?, dw, db])
    }
}

/// Returns the number of values per channel on this rank.
fn pixels(x: &Tensor) -> f64 {
    x.shape().iter().enumerate().filter(|&(axis, _)| axis != 1).map(|(_, &n)| n as f64).product()
}

fn first_order_only(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Unsupported => Error::new(
            ErrorKind::Unsupported,
            "batch norm across ranks has no second derivative; use `local_batch_norm`",
        ),
        _ => error,
    }
}
