//! Attention that never writes its scores to memory (Dao, 2023).
//!
//! A group keeps some rows of its *own* in shared memory, and *streams* the other side past them a
//! tile at a time. The forward pass and the queries' gradient own queries and stream keys. The keys'
//! and values' gradients do the reverse. So no sum needs an atomic, and every run gives the same bits.

mod backward;
mod forward;
mod scores;
mod tiles;
mod tiling;

use overdub_core::op::{Attention, AttentionGrad};
use overdub_core::ops::{self, Attend};
use overdub_core::{DType, Result, Tensor};
use scores::Scores;
use tiling::{Needs, Tiling};

use super::features::{agrees, samples, with_gradients};
use super::{Job, order, wide};

/// The most features of a head. With more, a thread's sums wouldn't fit its registers.
const MAX_FEATURES: usize = 128;
/// The longest sequence on a driver that cuts long loops short.
const MAX_ROUNDED_LENGTH: usize = 2048;

impl Job<'_> {
    /// Returns the fastest tilings that fit the device and that have passed their trial, one for
    /// each of `needs`.
    fn tilings<const N: usize>(
        self,
        scores: &Scores,
        needs: [Needs; N],
    ) -> Result<Option<[Tiling; N]>> {
        let (target, dtype) = (self.target(), scores.query.dtype());
        let streamed = scores.keys.max(scores.queries * scores.group);
        let is_too_long = target.max_rounds.is_some() && streamed > MAX_ROUNDED_LENGTH;
        let is_empty = self.inputs.iter().any(|x| x.is_empty());
        if is_empty
            || is_too_long
            || !self.fits(1)
            || !scores.can_number_draws()
            || scores.features().into_iter().any(|len| len > MAX_FEATURES)
        {
            return Ok(None);
        }
        let has_tensor_cores = target.has_tensor_cores && target.knows_half(dtype);
        for on_tensor_cores in has_tensor_cores.then_some(true).into_iter().chain([false]) {
            let tilings = needs.map(|needs| Tiling::fitting(target, dtype, on_tensor_cores, needs));
            let name = format!(
                "fused attention of {dtype}{}",
                if on_tensor_cores { " on tensor cores" } else { "" }
            );
            if tilings.iter().all(Option::is_some)
                && self.launcher.trusts(&name, &|| self.attention_trial(dtype))?
            {
                return Ok(Some(tilings.map(|tiling| tiling.expect("all are there"))));
            }
        }
        Ok(None)
    }

    /// Compares attention and its gradients with the CPU's, at sizes that fill no tile.
    fn attention_trial(self, dtype: DType) -> Result<()> {
        let inputs = samples(&[&[1, 2, 70, 24], &[1, 1, 75, 24], &[1, 1, 75, 40]], dtype)?;
        let options = Attend::new().causal_at_end().scale(1.0);
        agrees(self.device(), &inputs, if dtype.is_half() { 0.03 } else { 1e-4 }, |inputs| {
            with_gradients(inputs, |x| ops::attention(&x[0], &x[1], &x[2], None, &options))
        })
    }
}

pub(super) fn forward(op: &Attention, job: Job<'_>) -> Result<Option<[Tensor; 2]>> {
    let scores = Scores::new(op, job.inputs)?;
    let [features, outputs] = scores.features();
    let needs = Needs { own: [features, 0], streamed: [features, outputs], summed: [outputs, 0] };
    let Some([tiling]) = job.tilings(&scores, [needs])? else { return Ok(None) };
    // The heads are usually merged next, which is then a view.
    let output = job.blank_like(&scores.query, job.specs[0].shape(), job.specs[0].dtype())?;
    let log_sum_exp = job.output(1)?;
    job.launch(
        tiling.grid(scores.heads(), scores.queries),
        &[&output, &log_sum_exp],
        job.inputs,
        || {
            forward::attend(&output, &log_sum_exp, &scores, tiling);
        },
    )?;
    Ok(Some([output, log_sum_exp]))
}

pub(super) fn gradient(op: &AttentionGrad, job: Job<'_>) -> Result<Option<[Tensor; 3]>> {
    let [inputs, results, at_results] = op.split(job.inputs)?;
    let scores = Scores::new(&op.attention, inputs)?;
    // The decomposition sums a mask's gradient, and keeps a blind query's NaN out of the others.
    if op.learns_mask || op.attention.options.is_plain_softmax() && scores.may_be_blind() {
        return Ok(None);
    }
    let both @ [features, _] = scores.features();
    let needs = [[features, 0], both].map(|summed| Needs { own: both, streamed: both, summed });
    let Some([by_queries, by_keys]) = job.tilings(&scores, needs)? else { return Ok(None) };

    let [at_query, at_key, at_value] =
        order::blank_gradients(job.launcher, [inputs[0], inputs[1], inputs[2]])?;
    let rows =
        job.blank(&[scores.heads(), scores.queries, backward::ROW_VALUES], wide(at_query.dtype()))?;
    let pass = backward::Backward { scores: &scores, at_output: at_results[0], rows: &rows };
    job.launch(
        by_queries.grid(scores.heads(), scores.queries),
        &[&at_query, &rows],
        job.inputs,
        || {
            pass.at_queries(
                &at_query,
                [results[0], results[1]],
                at_results.get(1).copied(),
                by_queries,
            );
        },
    )?;
    let reads = [inputs, &[at_results[0], &rows]].concat();
    job.launch(
        by_keys.grid(scores.heads() / scores.group, scores.keys),
        &[&at_key, &at_value],
        &reads,
        || {
            pass.at_keys(&at_key, &at_value, by_keys);
        },
    )?;
    Ok(Some([at_query, at_key, at_value]))
}
