//! Softmax over contiguous rows, each of which stays in cache for its three steps.

use crate::error::{check_len, check_rows};
use crate::number::precompiled;
use crate::reduce::sum_of_products;
use crate::simd::{Simd, Vector, vectorized};
use crate::subnormal::flush_below;
use crate::threads::{self, GRAIN};
use crate::{Float, Result};

precompiled!(
    /// Writes `exp(x) / Σ exp(x)` over each row of `len` elements, or with `log` its logarithm.
    ///
    /// In `f32`, a probability's relative error is under `(8 + d) × 2⁻²³`, where `d` is how far its
    /// logit lies below the row's largest. A probability that would be subnormal is 0.
    pub fn softmax<T: Float>(x: &[T], len: usize, log: bool, out: &mut [T]) -> Result<()> {
        check_len("the output", out.len(), &[x.len()])?;
        check_rows(x.len(), len)?;
        let task = (GRAIN / 4).next_multiple_of(len.max(1));
        threads::for_each(x.chunks(task).zip(out.chunks_mut(task)), |(x, out)| {
            vectorized!(simd => for (x, out) in x.chunks(len).zip(out.chunks_mut(len)) {
                row(simd, x, log, out);
            });
        });
        Ok(())
    }
);

/// Returns the largest element. It may ignore a NaN, which still reaches every result of the
/// softmax through the sum of the exponentials.
#[inline(always)]
pub(crate) fn largest<T: Float, S: Simd<T>>(simd: S, x: &[T]) -> T {
    let (whole, rest) = x.split_at(x.len() - x.len() % S::LANES);
    let mut tops = simd.splat(T::LOWEST);
    for lanes in whole.chunks_exact(S::LANES) {
        tops = tops.maximum(simd.load(lanes));
    }
    let larger = |a: T, b: T| if b > a { b } else { a };
    rest.iter().copied().fold(tops.largest(), larger)
}

#[inline(always)]
fn row<T: Float, S: Simd<T>>(simd: S, x: &[T], log: bool, out: &mut [T]) {
    let largest = largest(simd, x);
    for (out, &x) in out.iter_mut().zip(x) {
        *out = (x - largest).flushed_exponential();
    }
    if log {
        // Exponentials equal to 1 are counted separately, so that they can't round away the small
        // ones.
        let mut ones = 0u64;
        for out in &mut *out {
            let is_one = *out == T::ONE;
            (*out, ones) = (if is_one { T::ZERO } else { *out }, ones + u64::from(is_one));
        }
        let log_total = T::from_f64((ones as f64 - 1.0 + sum_of_products(simd, out, None)).ln_1p());
        for (out, &x) in out.iter_mut().zip(x) {
            *out = x - largest - log_total;
        }
    } else {
        let total = sum_of_products(simd, out, None);
        // Flushing comes before the multiply, which would otherwise underflow.
        let (scale, floor) = (T::from_f64(total.recip()), T::from_f64(total) * T::SMALLEST_NORMAL);
        for out in out {
            *out = flush_below(*out, floor) * scale;
        }
    }
}
