//! Softmax over contiguous rows, each of which stays in cache for its three steps.

use crate::error::{check_len, ensure};
use crate::number::precompiled;
use crate::reduce::fold_slice;
use crate::simd::vectorized;
use crate::threads::{self, GRAIN};
use crate::{Float, Result};

/// The terms that are summed in `T` before the sum moves to `f64`.
const RUN: usize = 1024;

precompiled!(
    /// `exp(x) / Σ exp(x)` over each row of `len` elements, or with `log` its logarithm.
    ///
    /// In `f32`, a probability's relative error is under `(8 + d) × 2⁻²³`, where `d` is how far its
    /// logit lies below the row's largest.
    pub fn softmax<T: Float>(x: &[T], len: usize, log: bool, out: &mut [T]) -> Result<()> {
        check_len("the output", out.len(), &[x.len()])?;
        ensure!(x.len().is_multiple_of(len), "{} elements aren't whole rows of {len}", x.len());
        let task = (GRAIN / 4).next_multiple_of(len.max(1));
        threads::for_each(x.chunks(task).zip(out.chunks_mut(task)), |(x, out)| {
            vectorized!(for (x, out) in x.chunks(len).zip(out.chunks_mut(len)) {
                row(x, log, out);
            });
        });
        Ok(())
    }
);

#[inline(always)]
fn row<T: Float>(x: &[T], log: bool, out: &mut [T]) {
    let (largest, mut total) = (fold_slice(x, T::LOWEST, T::larger), 0.0);
    for (x, out) in x.chunks(RUN).zip(out.chunks_mut(RUN)) {
        for (out, &x) in out.iter_mut().zip(x) {
            *out = (x - largest).exponential();
        }
        total += fold_slice(out, T::ZERO, T::plus).to_f64();
    }
    if log {
        let log_total = T::from_f64(total.ln());
        for (out, &x) in out.iter_mut().zip(x) {
            *out = x - largest - log_total;
        }
    } else {
        let scale = T::from_f64(total.recip());
        for out in out {
            *out *= scale;
        }
    }
}
