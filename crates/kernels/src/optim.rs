//! An optimiser's whole update, in one pass over memory.

use fearless_simd::SimdFloat;

use crate::error::check_len;
use crate::number::precompiled;
use crate::simd::{Simd, flushing_subnormals, for_lanes, vectorized};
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
    /// The caller folds the bias corrections into `rate` and `epsilon`. Moments that decay below
    /// the normal range become zero on x86, as in [`gemm`](crate::gemm).
    pub fn adam<T: Float>(
        betas: [f64; 2],
        rate: T,
        epsilon: T,
        gradient: &[T],
        old: [&[T]; 3],
        new: [&mut [T]; 3],
    ) -> Result<()> {
        for len in old.iter().map(|old| old.len()).chain(new.iter().map(|new| new.len())) {
            check_len("an array of Adam's", len, &[gradient.len()])?;
        }
        let step = GRAIN / 4;
        let [weights, mean, square] = new.map(|new| new.chunks_mut(step));
        threads::for_each(weights.zip(mean).zip(square).enumerate(), |(task, ((w, m), s))| {
            let part = task * step..task * step + w.len();
            let (gradient, old) = (&gradient[part.clone()], old.map(|old| &old[part.clone()]));
            flushing_subnormals(|| {
                vectorized!(simd => update(simd, betas, rate, epsilon, gradient, old, [w, m, s]));
            });
        });
        Ok(())
    }
);

#[inline(always)]
fn update<T: Float, S: Simd<T>>(
    simd: S,
    betas: [f64; 2],
    rate: T,
    epsilon: T,
    gradient: &[T],
    [weights, mean, square]: [&[T]; 3],
    [new_weights, new_mean, new_square]: [&mut [T]; 3],
) {
    let (keep, take) = (betas.map(T::from_f64), betas.map(|beta| T::from_f64(1.0 - beta)));
    for_lanes!(S::LANES, gradient.len(), |lanes| {
        let g = simd.load_some(&gradient[lanes()]);
        let m = simd.load_some(&mean[lanes()]).mul_add(keep[0], g * take[0]);
        let s = simd.load_some(&square[lanes()]).mul_add(keep[1], g * take[1] * g);
        let w = simd.load_some(&weights[lanes()]) - m * rate / (s.sqrt() + epsilon);
        simd.store_some(m, &mut new_mean[lanes()]);
        simd.store_some(s, &mut new_square[lanes()]);
        simd.store_some(w, &mut new_weights[lanes()]);
    });
}
