//! Softmax over contiguous rows, each of which stays in cache for its three steps.

use crate::error::{check_len, check_rows};
use crate::number::precompiled;
use crate::reduce::sum_of_products;
use crate::simd::{Pack, Simd, Vector, for_packs, vectorized};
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

precompiled!(
    /// Writes the gradient at the input of [`softmax`], given its result `y` and the gradient `dy`
    /// there. Where `dy` is 0, a NaN becomes 0.
    pub fn gradient<T: Float>(
        y: &[T],
        dy: &[T],
        len: usize,
        log: bool,
        dx: &mut [T],
    ) -> Result<()> {
        check_len("the output's gradient", dy.len(), &[y.len()])?;
        check_len("the input's gradient", dx.len(), &[y.len()])?;
        check_rows(y.len(), len)?;
        let task = (GRAIN / 4).next_multiple_of(len.max(1));
        let tasks = y.chunks(task).zip(dy.chunks(task)).zip(dx.chunks_mut(task));
        threads::for_each(tasks, |((y, dy), dx)| {
            vectorized!(simd => for ((y, dy), dx) in y.chunks(len).zip(dy.chunks(len)).zip(dx.chunks_mut(len)) {
                row_gradient(simd, y, dy, log, dx);
            });
        });
        Ok(())
    }
);

/// Returns the largest element. It may ignore a NaN, which still reaches every result of the
/// softmax through the sum of the exponentials.
#[inline(always)]
pub(crate) fn largest<T: Float, S: Simd<T>>(simd: S, x: &[T]) -> T {
    if x.len() < 2 * S::LANES {
        return x.iter().fold(T::LOWEST, |largest, &x| if x > largest { x } else { largest });
    }
    // The last two vectors may overlap those before them.
    let last = &x[x.len() - 2 * S::LANES..];
    let mut tops = [simd.load(last), simd.load(&last[S::LANES..])];
    for pair in x.chunks_exact(2 * S::LANES) {
        tops = [tops[0].maximum(simd.load(pair)), tops[1].maximum(simd.load(&pair[S::LANES..]))];
    }
    tops[0].maximum(tops[1]).largest()
}

/// Writes `exp((x - largest) × rate)` for each element, and returns their sum. The elements are
/// those of `out` itself if there are no `inputs`. `rate` must be positive.
pub(crate) fn exponentiate<T: Float, S: Simd<T>>(
    simd: S,
    inputs: Option<&[T]>,
    [largest, rate]: [T; 2],
    out: &mut [T],
) -> f64 {
    // Each lane sums this many terms in `T` before the sum is added to the `f64` total.
    const RUN: usize = 64;
    simd.enter_apart(
        #[inline(always)]
        || {
            let mut total = 0.0;
            for (index, out) in out.chunks_mut(RUN * S::LANES).enumerate() {
                let (inputs, mut sums) =
                    (inputs.map(|all| &all[index * RUN * S::LANES..]), simd.zero());
                for_packs!(S, out.len(), |N, lanes| {
                    let x = Pack::<T, S, N>::load(simd, &inputs.unwrap_or(out)[lanes()]);
                    let exponent = (x - Pack::splat(simd, largest)) * Pack::splat(simd, rate);
                    let weights = exponent.exp_flushed();
                    weights.store(&mut out[lanes()]);
                    sums += simd.keep_first(weights.sum(), lanes().len());
                });
                total += sums.total().to_f64();
            }
            total
        },
    )
}

/// Returns the logarithm of `total`, which is the sum of `weights`. The largest of those is 1.
#[inline(always)]
pub(crate) fn log_of_total<T: Float, S: Simd<T>>(simd: S, weights: &mut [T], total: f64) -> f64 {
    if total >= 1.5 {
        return total.ln();
    }
    // The 1 is left out, so that it can't round away what the others add.
    for weight in &mut *weights {
        *weight = if *weight == T::ONE { T::ZERO } else { *weight };
    }
    if total.is_nan() { total } else { sum_of_products(simd, weights, None).ln_1p() }
}

#[inline(always)]
fn row<T: Float, S: Simd<T>>(simd: S, x: &[T], log: bool, out: &mut [T]) {
    let largest = largest(simd, x);
    let total = exponentiate(simd, Some(x), [largest, T::ONE], out);
    if log {
        let log_total = T::from_f64(log_of_total(simd, out, total));
        for (out, &x) in out.iter_mut().zip(x) {
            *out = x - largest - log_total;
        }
    } else {
        // Flushing comes before the multiply, which would otherwise underflow.
        let (scale, floor) = (T::from_f64(total.recip()), T::from_f64(total) * T::SMALLEST_NORMAL);
        for out in out {
            *out = flush_below(*out, floor) * scale;
        }
    }
}

#[inline(always)]
fn row_gradient<T: Float, S: Simd<T>>(simd: S, y: &[T], dy: &[T], log: bool, dx: &mut [T]) {
    let masked = |dx: T, dy: T| if dx.to_f64().is_nan() && dy == T::ZERO { T::ZERO } else { dx };
    let total = T::from_f64(sum_of_products(simd, dy, (!log).then_some(y)));
    if log {
        exponentiate(simd, Some(y), [T::ZERO, T::ONE], dx);
        for (dx, &dy) in dx.iter_mut().zip(dy) {
            *dx = masked(dy - *dx * total, dy);
        }
    } else {
        for (dx, (&y, &dy)) in dx.iter_mut().zip(y.iter().zip(dy)) {
            *dx = masked((dy - total) * y, dy);
        }
    }
}
