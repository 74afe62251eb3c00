//! Each row's negative log-likelihood of its class, and the gradient at the logits.

use crate::error::{check_len, ensure};
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::softmax::{exponentiate, largest, log_of_total};
use crate::subnormal::flush_below;
use crate::threads::{self, GRAIN};
use crate::{Buffer, Error, Float, Result};

/// Checks the logits and the classes, and returns the length of a row and the rows in a task.
fn check<T>(logits: &[T], classes: &[i64], by_row: &[&[T]]) -> Result<[usize; 2]> {
    let len = logits.len() / classes.len().max(1);
    ensure!(len > 0, "there must be a row, and a class");
    check_len("the logits", logits.len(), &[classes.len(), len])?;
    by_row.iter().try_for_each(|values| check_len("an array", values.len(), &[classes.len()]))?;
    match classes.iter().find(|&&class| class as u64 >= len as u64) {
        Some(&index) => Err(Error::Index { index, len }),
        None => Ok([len, (GRAIN / 4).div_ceil(len)]),
    }
}

precompiled!(
    /// Writes for each row `[loss, largest logit, log Σ exp(logit - largest)]`.
    pub fn losses<T: Float>(logits: &[T], classes: &[i64], out: [&mut [T]; 3]) -> Result<()> {
        let [len, rows] = check(logits, classes, &out.each_ref().map(|out| &**out))?;
        let [losses, tops, log_totals] = out.map(|out| out.chunks_mut(rows));
        let tasks = logits
            .chunks(rows * len)
            .zip(classes.chunks(rows))
            .zip(losses.zip(tops).zip(log_totals));
        threads::try_for_each(
            tasks,
            |weights: &mut Buffer<T>, ((logits, classes), ((losses, tops), log_totals))| {
                let weights = weights.resized(len)?;
                vectorized!(simd => for (row, logits) in logits.chunks(len).enumerate() {
                    let top = largest(simd, logits);
                    let total = exponentiate(simd, Some(logits), [top, T::ONE], weights);
                    let log_total = T::from_f64(log_of_total(simd, weights, total));
                    losses[row] = log_total - (logits[classes[row] as usize] - top);
                    let has_nan = total.is_nan() && logits.iter().any(|logit| logit.is_unordered());
                    (tops[row], log_totals[row]) = (if has_nan { log_total } else { top }, log_total);
                });
                Ok(())
            },
        )
    }
);

precompiled!(
    /// Writes the gradient at the logits, given that at each loss. A row for which that is zero gets
    /// zeros, whatever its logits.
    pub fn gradient<T: Float>(
        logits: &[T],
        classes: &[i64],
        at_losses: &[T],
        out: &mut [T],
    ) -> Result<()> {
        let [len, rows] = check(logits, classes, &[at_losses])?;
        check_len("the output", out.len(), &[logits.len()])?;
        threads::for_each(out.chunks_mut(rows * len).enumerate(), |(task, out)| {
            vectorized!(simd => for (row, out) in (task * rows..).zip(out.chunks_mut(len)) {
                let (logits, at_loss) = (&logits[row * len..][..len], at_losses[row]);
                if at_loss == T::ZERO {
                    out.fill(T::ZERO);
                    continue;
                }
                let total = exponentiate(simd, Some(logits), [largest(simd, logits), T::ONE], out);
                let scale = T::from_f64(at_loss.to_f64() / total);
                // Flushing comes before the multiply, which would otherwise underflow.
                let floor = (T::SMALLEST_NORMAL / scale.magnitude()).smaller(T::EPSILON);
                for out in &mut *out {
                    *out = flush_below(*out, floor) * scale;
                }
                out[classes[row] as usize] -= at_loss;
            });
        });
        Ok(())
    }
);
