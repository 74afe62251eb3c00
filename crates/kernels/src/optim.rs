//! An optimiser's whole update, in one pass over memory.
//!
//! Each kernel writes `new`. It reads `old`, or updates `new` in place if `old` is `None`.
//!
//! The moments of a weight that gets no gradient decay for ever, and tiny numbers are slow to
//! multiply. So a mean or a velocity becomes zero below about 10⁻³¹ in `f32`, and a mean square
//! becomes zero once it is subnormal.

use crate::error::check_len;
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::subnormal::{flush, flush_below, flush_decayed};
use crate::threads::{self, GRAIN};
use crate::{Float, Result};

/// The coefficients of one step of [`adam`]. The bias corrections are folded into `rate` and
/// `epsilon`.
#[derive(Clone, Copy, Debug)]
pub struct Adam {
    /// β₁ and β₂.
    pub betas: [f64; 2],
    /// The learning rate.
    pub rate: f64,
    /// ε.
    pub epsilon: f64,
    /// What the weights are multiplied by, which is 1 without weight decay.
    pub shrink: f64,
}

precompiled!(
    /// One step of Adam. `old` and `new` are each `[weights, mean, square]`.
    ///
    /// ```text
    /// mean'    = β₁ mean + (1 - β₁) gradient
    /// square'  = β₂ square + (1 - β₂) gradient²
    /// weights' = shrink × weights - rate mean' / (√square' + ε)
    /// ```
    pub fn adam<T: Float>(
        coefficients: Adam,
        gradient: &[T],
        old: Option<[&[T]; 3]>,
        new: [&mut [T]; 3],
    ) -> Result<()> {
        let Adam { betas, rate, epsilon, shrink } = coefficients;
        let (keep, take) = (betas.map(T::from_f64), betas.map(|beta| T::from_f64(1.0 - beta)));
        let [rate, epsilon, shrink] = [rate, epsilon, shrink].map(T::from_f64);
        // A gradient below this would underflow when its square is added to the moment.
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
                [weight * shrink - mean * rate / (square.square_root() + epsilon), mean, square]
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
    ///
    /// Nesterov's method moves the weights along `gradient + momentum × velocity'` instead.
    pub fn sgd<T: Float>(
        momentum: f64,
        nesterov: bool,
        rate: f64,
        gradient: &[T],
        old: Option<[&[T]; 2]>,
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
                let direction = if nesterov { g + velocity * momentum } else { velocity };
                [weight - direction * rate, velocity]
            },
        )
    }
);

precompiled!(
    /// One step of plain descent: `weights' = weights - rate × gradient`.
    pub fn descend<T: Float>(
        rate: f64,
        gradient: &[T],
        old: Option<[&[T]; 1]>,
        new: [&mut [T]; 1],
    ) -> Result<()> {
        let rate = T::from_f64(rate);
        step(
            gradient,
            old,
            new,
            #[inline(always)]
            move |g, [weight]| [weight - g * rate],
        )
    }
);

/// Applies `rule` to each element of the gradient and the matching elements of the old arrays.
fn step<T: Float, const N: usize>(
    gradient: &[T],
    old: Option<[&[T]; N]>,
    new: [&mut [T]; N],
    rule: impl Fn(T, [T; N]) -> [T; N] + Copy + Sync,
) -> Result<()> {
    const TASK: usize = GRAIN / 2;
    for len in old.iter().flatten().map(|old| old.len()).chain(new.iter().map(|new| new.len())) {
        check_len("an array of the optimiser's", len, &[gradient.len()])?;
    }
    let mut new = new.map(|new| new.chunks_mut(TASK));
    let tasks = gradient.chunks(TASK).enumerate().map(|(task, gradient)| {
        (
            gradient,
            old.map(|old| old.map(|old| &old[task * TASK..])),
            new.each_mut().map(|new| new.next().unwrap_or_default()),
        )
    });
    threads::for_each(tasks, |(gradient, old, mut new)| {
        vectorized!({
            // With every length known to be the same, the loops have no bounds checks.
            let (rule, len) = (rule, gradient.len());
            for new in &mut new {
                *new = &mut std::mem::take(new)[..len];
            }
            let mut new = new;
            if let Some(mut old) = old {
                for old in &mut old {
                    *old = &old[..len];
                }
                for (i, &g) in gradient.iter().enumerate() {
                    for (new, value) in new.iter_mut().zip(rule(g, old.map(|old| old[i]))) {
                        new[i] = value;
                    }
                }
            } else {
                for (i, &g) in gradient.iter().enumerate() {
                    let values = rule(g, std::array::from_fn(|array| new[array][i]));
                    for (new, value) in new.iter_mut().zip(values) {
                        new[i] = value;
                    }
                }
            }
        });
    });
    Ok(())
}
