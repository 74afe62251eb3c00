//! Connectionist temporal classification (Graves and others, 2006).

use overdub_core::op::function;
use overdub_core::ops::{self, Padding};
use overdub_core::{Adapt, Element, Result, Tensor, ensure};

use super::Losses;

/// Stands for the logarithm of probability 0. It is finite, so that no gradient is ∞ - ∞.
const NEVER: f64 = -1e30;

/// The negative log-likelihood of each target, over all its alignments with `logits` of
/// `[batch, time, classes]`. Example `i` uses its first `lengths[i]` steps. No target may hold `blank`.
///
/// A target too long for its steps has an infinite loss and no gradient. The mean divides each loss
/// by its target's length.
#[track_caller]
pub fn ctc(
    logits: &Tensor,
    lengths: &[usize],
    targets: &[impl AsRef<[usize]>],
    blank: usize,
) -> Result<Losses> {
    let targets: Vec<_> = targets.iter().map(AsRef::as_ref).collect();
    function("ctc", &[logits], || {
        check(logits, lengths, &targets, blank)?;
        let (batch, logs) = (lengths.len(), logits.promoted()?);
        // A target's states are its classes, with a blank before, between and after them.
        let states = 2 * targets.iter().map(|target| target.len()).max().unwrap_or(0) + 1;
        let class = |row: usize, state: usize| {
            *targets[row].get(state / 2).filter(|_| state % 2 == 1).unwrap_or(&blank)
        };
        let classes = table(&logs, states, |row, state| class(row, state) as i64)?;
        let may_skip = table(&logs, states, |row, state| {
            state >= 2 && class(row, state) != class(row, state - 2)
        })?;
        let is_final = table(&logs, states, |row, state| {
            matches!((2 * targets[row].len()).checked_sub(state), Some(0 | 1))
        })?;
        let is_running = table(&logs, logs.size(1)?, |row, time| time < lengths[row])?;

        let logs = is_running.unsqueeze(2)?.select(&logs, 0)?.log_softmax(2)?.clamp(NEVER, 0.0)?;
        let emitted =
            logs.gather(2, &classes.unsqueeze(1)?.broadcast_to([batch, logs.size(1)?, states])?)?;
        let mut paths = table(&logs, states, |_, state| if state == 0 { 0.0 } else { NEVER })?
            .cast(logs.dtype())?;
        for (time, emitted) in emitted.unstack(1)?.into_iter().enumerate() {
            let padded = ops::pad(&paths, [[2, 0]], Padding::Constant(NEVER))?;
            let skipped = may_skip.select(&padded.slice(1, ..states)?, NEVER)?;
            let arrived =
                ops::stack([&paths, &padded.slice(1, 1..=states)?, &skipped], 0)?.logsumexp(0)?;
            paths = is_running.slice(1, time..=time)?.select(&(arrived + emitted)?, &paths)?;
        }
        let each = (-is_final.select(&paths, NEVER)?.logsumexp(1)?)?;
        let divisors = table(&logs, 1, |row, _| (targets[row].len().max(1) * batch) as f64)?;
        Ok(Losses {
            each: each.gt(-NEVER / 2.0)?.not()?.select(&each, f64::INFINITY)?,
            divisors: Some(divisors.squeeze(1)?.cast(logs.dtype())?),
        })
    })
}

fn check(logits: &Tensor, lengths: &[usize], targets: &[&[usize]], blank: usize) -> Result<()> {
    ensure!(logits.rank() == 3, Invalid, "the logits must be [batch, time, classes]");
    let [batch, time, classes] = [0, 1, 2].map(|axis| logits.shape()[axis]);
    ensure!(
        [lengths.len(), targets.len()] == [batch; 2],
        Invalid,
        "each example needs one length and one target"
    );
    ensure!(
        lengths.iter().all(|&len| len <= time),
        Invalid,
        "the lengths {lengths:?} must be at most {time}"
    );
    let is_valid =
        blank < classes && targets.concat().iter().all(|&class| class < classes && class != blank);
    ensure!(
        is_valid,
        Index,
        "the blank {blank} and the targets must be different classes below {classes}"
    );
    Ok(())
}

/// Builds a matrix of `entry(example, column)`, with the row count and device of `batch`.
fn table<T: Element>(
    batch: &Tensor,
    columns: usize,
    entry: impl Fn(usize, usize) -> T,
) -> Result<Tensor> {
    let shape = [batch.shape()[0], columns];
    Tensor::from_vec(
        (0..shape[0] * columns).map(|at| entry(at / columns, at % columns)).collect(),
        shape,
    )?
    .to(batch.device())
}
