//! An optimiser's whole update, in one pass over memory.
//!
//! The moments of a weight that gets no gradient decay for ever, and tiny numbers are slow to
//! multiply. So a mean or a velocity becomes zero below about 10⁻³¹ in `f32`, and a square once
//! it is subnormal.

use crate::error::check_len;
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::subnormal::{flush, flush_below, flush_decayed};
use crate::threads::{self, GRAIN};
use crate::{Float, Result};

precompiled!(
    /// One step of Adam. `old` and `new` are each `[weights, mean, square]`.
    ///
    /// ```text
    /// mean'    = β₁ mean + (1 - β₁) gradient
    /// square'  = β₂ square + (1 - β₂) gradient²
    /// weights' = weights - rate mean' / (√square' + ε)
    /// ```
    ///
    /// The caller folds the bias corrections into `rate` and `epsilon`.
    pub fn adam<T: Float>(
        betas: [f64; 2],
        rate: f64,
        epsilon: f64,
        gradient: &[T],
        old: [&[T]; 3],
        new: [&mut [T]; 3],
    ) -> Result<()> {
        let (keep, take) = (betas.map(T::from_f64), betas.map(|beta| T::from_f64(1.0 - beta)));
        let (rate, epsilon) = (T::from_f64(rate), T::from_f64(epsilon));
        // A smaller gradient's share of the square would underflow.
        let least_squared = (T::SMALLEST_NORMAL / take[1]).square_root();
        step(
            gradient,
            old,
            new,
            #[inline(always)]
            move |g, [weight, mean, square]| {
                let mean = flush_decayed(mean * keep[0] + flush_decayed(g) * take[0]);
                let g = flush_below(g, least_squared);
                let square = flush(square * keep[1] + g * take[1] * g);
                [weight - mean * rate / (square.square_root() + epsilon), mean, square]
            },
        )
    }
);

precompiled!(
    /// One step of descent with momentum. `old` and `new` are each `[weights, velocity]`.
    ///
    /// ```text
    /// velocity' = momentum × velocity + gradient
    /// weights'  = weights - rate × velocity'
    /// ```
    pub fn sgd<T: Float>(
        momentum: f64,
        rate: f64,
        gradient: &[T],
        old: [&[T]; 2],
        new: [&mut [T]; 2],
    ) -> Result<()> {
        let (momentum, rate) = (T::from_f64(momentum), T::from_f64(rate));
        step(
            gradient,
            old,
            new,
            #[inline(always)]
            move |g, [weight, velocity]| {
                let velocity = flush_decayed(velocity * momentum + g);
                [weight - velocity * rate, velocity]
            },
        )
    }
);

/// Applies `rule` to each element of the gradient, with those of the old arrays.
fn step<T: Float, const N: usize>(
    gradient: &[T],
    old: [&[T]; N],
    new: [&mut [T]; N],
    rule: impl Fn(T, [T; N]) -> [T; N] + Copy + Sync,
) -> Result<()> {
    const TASK: usize = GRAIN / 2;
    for len in old.iter().map(|old| old.len()).chain(new.iter().map(|new| new.len())) {
        check_len("an array of the optimiser's", len, &[gradient.len()])?;
    }
    let mut new = new.map(|new| new.chunks_mut(TASK));
    let tasks = gradient.chunks(TASK).enumerate().map(|(task, gradient)| {
        (
            gradient,
            old.map(|old| &old[task * TASK..]),
            new.each_mut().map(|new| new.next().unwrap_or_default()),
        )
    });
    threads::for_each(tasks, |(gradient, mut old, mut new)| {
        vectorized!({
            // With every length known to be the same, the loop has no bounds checks.
            let (rule, len) = (rule, gradient.len());
            for (old, new) in old.iter_mut().zip(&mut new) {
                (*old, *new) = (&old[..len], &mut std::mem::take(new)[..len]);
            }
            let (old, mut new) = (old, new);
            for (i, &g) in gradient.iter().enumerate() {
                for (new, value) in new.iter_mut().zip(rule(g, old.map(|old| old[i]))) {
                    new[i] = value;
                }
            }
        });
    });
    Ok(())
}
