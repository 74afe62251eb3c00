//! Reductions over the middle axis of a dense `[outer, len, inner]` array.
//!
//! Long axes are reduced in runs of a fixed length, and the runs' results are reduced in turn. So
//! rounding error grows with the logarithm of the length, and the thread count changes no bit.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{check_len, ensure, volume};
use crate::number::precompiled;
use crate::simd::{Simd, Vector, for_lanes, vectorized};
use crate::threads::{self, GRAIN};
use crate::{Buffer, Float, Number, Result};

/// The most terms that one accumulator takes.
const RUN: usize = 128;
/// The accumulators along a contiguous axis: enough vectors to hide an addition's latency.
const ACCUMULATORS: usize = 64;

/// How elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum, which is 0 for no elements. Integers wrap.
    Sum,
    /// The product, which is 1 for no elements. Integers wrap.
    Prod,
    /// The largest, or NaN if there is one. There must be an element.
    Max,
    /// The smallest, or NaN if there is one. There must be an element.
    Min,
}

/// Which element's position to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extreme {
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

precompiled!(
    /// Reduces `x`, of the shape `[outer, len, inner]`, to `[outer, inner]`.
    pub fn reduce<T: Number>(
        reduction: Reduction,
        x: &[T],
        shape: [usize; 3],
        out: &mut [T],
    ) -> Result<()> {
        let needs_element = matches!(reduction, Reduction::Max | Reduction::Min);
        check(x.len(), shape, out.len(), needs_element)?;
        match reduction {
            Reduction::Sum => fold(x, shape, out, T::ZERO, T::plus),
            Reduction::Prod => fold(x, shape, out, T::ONE, T::times),
            Reduction::Max => fold(x, shape, out, T::LOWEST, T::larger),
            Reduction::Min => fold(x, shape, out, T::HIGHEST, T::smaller),
        }
    }
);

precompiled!(
    /// Finds the position along the middle axis of the first NaN, or else of the first extreme.
    pub fn locate<T: Number>(
        extreme: Extreme,
        x: &[T],
        shape: [usize; 3],
        out: &mut [i64],
    ) -> Result<()> {
        check(x.len(), shape, out.len(), true)?;
        let [_, len, inner] = shape;
        let beats = |a: T, b: T| if extreme == Extreme::Max { a > b } else { a < b };
        let per_task = GRAIN.div_ceil(len);
        threads::for_each(out.chunks_mut(per_task).enumerate(), |(task, out)| {
            for (at, out) in (task * per_task..).zip(out) {
                let values = x[at / inner * len * inner + at % inner..].iter().step_by(inner);
                let best = values.take(len).enumerate().reduce(|best, next| {
                    let first_nan = next.1.is_unordered() && !best.1.is_unordered();
                    if first_nan || beats(*next.1, *best.1) { next } else { best }
                });
                *out = best.map_or(0, |(position, _)| position as i64);
            }
        });
        Ok(())
    }
);

fn check(x: usize, shape: [usize; 3], out: usize, needs_element: bool) -> Result<()> {
    ensure!(shape[1] > 0 || !needs_element, "an empty axis has no largest or smallest element");
    check_len("the input", x, &shape)?;
    check_len("the output", out, &[shape[0], shape[2]])
}

fn fold<T: Number>(
    x: &[T],
    [outer, len, inner]: [usize; 3],
    out: &mut [T],
    identity: T,
    combine: impl Fn(T, T) -> T + Copy + Sync,
) -> Result<()> {
    if x.is_empty() {
        out.fill(identity);
        return Ok(());
    }
    let run = if inner == 1 { RUN * ACCUMULATORS } else { RUN }.min(len);
    let runs = len.div_ceil(run);
    let mut partial = Buffer::new(if runs > 1 { outer * runs * inner } else { 0 })?;
    let results = if runs > 1 { &mut partial[..] } else { &mut *out };
    let per_task = (GRAIN / run).max(inner.min(1024));
    threads::for_each(results.chunks_mut(per_task).enumerate(), |(task, mut results)| {
        let (mut row, mut column) = (task * per_task / inner, task * per_task % inner);
        while !results.is_empty() {
            let (to, rest) = results.split_at_mut(results.len().min(inner - column));
            let first = row % runs * run;
            let from = &x[(row / runs * len + first) * inner..][..run.min(len - first) * inner];
            if inner == 1 {
                to[0] = vectorized!(fold_slice(from, identity, combine));
            } else {
                vectorized!(fold_rows(&from[column..], inner, to, combine));
            }
            (results, row, column) = (rest, row + 1, 0);
        }
    });
    if runs > 1 { fold(&partial, [outer, runs, inner], out, identity, combine) } else { Ok(()) }
}

#[inline(always)]
fn fold_slice<T: Number>(x: &[T], identity: T, combine: impl Fn(T, T) -> T) -> T {
    let (chunks, rest) = x.as_chunks::<ACCUMULATORS>();
    let rest = rest.iter().fold(identity, |result, &x| combine(result, x));
    let Some((&(mut results), chunks)) = chunks.split_first() else { return rest };
    for chunk in chunks {
        for (result, &x) in results.iter_mut().zip(chunk) {
            *result = combine(*result, x);
        }
    }
    for half in [32, 16, 8, 4, 2, 1] {
        for i in 0..half {
            results[i] = combine(results[i], results[i + half]);
        }
    }
    combine(results[0], rest)
}

/// Returns the sum of `a × b`, or of `a` alone if `b` is `None`. It is meant for a row in cache.
#[inline(always)]
pub(crate) fn sum_of_products<T: Float, S: Simd<T>>(simd: S, a: &[T], b: Option<&[T]>) -> f64 {
    // Each lane sums 32 terms in `T` before the sum is added to the `f64` total.
    let (run, mut total) = (32 * S::LANES, 0.0);
    for (start, a) in (0..).step_by(run).zip(a.chunks(run)) {
        let mut sum = simd.zero();
        for_lanes!(S, a.len(), |lanes| {
            sum += match (simd.load_some(&a[lanes()]), b) {
                (a, Some(b)) => a * simd.load_some(&b[start..][lanes()]),
                (a, None) => a,
            };
        });
        total += sum.total().to_f64();
    }
    total
}

/// Combines, element by element, the first `out.len()` elements of rows that lie `pitch` apart.
#[inline(always)]
fn fold_rows<T: Number>(x: &[T], pitch: usize, out: &mut [T], combine: impl Fn(T, T) -> T) {
    out.copy_from_slice(&x[..out.len()]);
    for row in x.chunks(pitch).skip(1) {
        for (out, &x) in out.iter_mut().zip(row) {
            *out = combine(*out, x);
        }
    }
}

/// Has `fill` write `shares` partial results one after another, and leaves their sum in `total`.
pub(crate) fn sum_of_shares<T: Float>(
    shares: usize,
    total: &mut [T],
    fill: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<()> {
    if shares == 1 {
        return fill(total);
    }
    let mut partial = Buffer::new(volume(&[shares, total.len()])?)?;
    fill(&mut partial)?;
    reduce(Reduction::Sum, &partial, [1, shares, total.len()], total)
}

precompiled!(
    /// Whether any element is NaN.
    pub fn has_nan<T: Float>(x: &[T]) -> bool {
        let is_found = AtomicBool::new(false);
        threads::for_each(x.chunks(GRAIN), |x| {
            // Not stopping at the first NaN lets the loop be vectorised.
            if vectorized!(x.iter().fold(false, |is_found, x| is_found | x.is_unordered())) {
                is_found.store(true, Ordering::Relaxed);
            }
        });
        is_found.into_inner()
    }
);
