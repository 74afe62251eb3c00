//! Layer and RMS normalisation of contiguous rows, each of which stays in cache for all its steps.

use crate::error::{check_len, check_rows, ensure};
use crate::number::precompiled;
use crate::reduce::{Reduction, reduce, sum_of_products};
use crate::simd::{Simd, vectorized};
use crate::threads::{self, GRAIN};
use crate::{Buffer, Float, Result};

/// How a row is normalised.
#[derive(Clone, Copy, Debug)]
pub struct Scaling {
    /// What is added to the mean square.
    pub epsilon: f64,
    /// Whether the row's mean is subtracted first, as in layer norm but not in RMS norm.
    pub centered: bool,
}

precompiled!(
    /// Normalises each row of `x`, then multiplies it by `weight` and adds `bias`.
    pub fn normalize<T: Float>(
        scaling: Scaling,
        x: &[T],
        weight: &[T],
        bias: &[T],
        out: &mut [T],
    ) -> Result<()> {
        let len = check(x, weight, &[out])?;
        check_len("the bias", bias.len(), &[len])?;
        let task = (GRAIN / 4).next_multiple_of(len);
        threads::for_each(x.chunks(task).zip(out.chunks_mut(task)), |(x, out)| {
            vectorized!(simd => for (x, out) in x.chunks(len).zip(out.chunks_mut(len)) {
                let scale = scaling.centre(simd, x, out);
                for ((out, &weight), &bias) in out.iter_mut().zip(weight).zip(bias) {
                    *out = *out * scale * weight + bias;
                }
            });
        });
        Ok(())
    }
);

precompiled!(
    /// Writes the gradients `[x, weight, bias]` of [`normalize`].
    pub fn gradient<T: Float>(
        scaling: Scaling,
        x: &[T],
        weight: &[T],
        out_grad: &[T],
        gradients: [&mut [T]; 3],
    ) -> Result<()> {
        let [x_grad, weight_grad, bias_grad] = gradients;
        let len = check(x, weight, &[out_grad, x_grad])?;
        let task = (GRAIN / 2).next_multiple_of(len);
        let tasks = x.len().div_ceil(task);
        let (mut weight_sums, mut bias_sums) =
            (Buffer::new(tasks * len)?, Buffer::new(tasks * len)?);
        let rows = x.chunks(task).zip(out_grad.chunks(task)).zip(x_grad.chunks_mut(task));
        let sums = weight_sums.chunks_mut(len).zip(bias_sums.chunks_mut(len));
        threads::try_for_each(
            rows.zip(sums),
            |unit: &mut Buffer<T>, (((x, dy), dx), (dw, db))| {
                let unit = unit.resized(len)?;
                dw.fill(T::ZERO);
                db.fill(T::ZERO);
                vectorized!(simd => for ((x, dy), dx) in x.chunks(len).zip(dy.chunks(len)).zip(dx.chunks_mut(len)) {
                    scaling.row_gradient(simd, [x, weight, dy], [dx, dw, db], unit);
                });
                Ok(())
            },
        )?;
        reduce(Reduction::Sum, &weight_sums, [1, tasks, len], weight_grad)?;
        reduce(Reduction::Sum, &bias_sums, [1, tasks, len], bias_grad)
    }
);

/// Checks the arrays' lengths, and returns the length of a row.
fn check<T>(x: &[T], weight: &[T], like_x: &[&[T]]) -> Result<usize> {
    let len = weight.len();
    ensure!(len > 0, "there is nothing to normalise over");
    check_rows(x.len(), len)?;
    like_x.iter().try_for_each(|other| check_len("an array", other.len(), &[x.len()]))?;
    Ok(len)
}

impl Scaling {
    /// Writes the row, minus its mean if `centered` is set, and returns the factor that normalises
    /// it.
    #[inline(always)]
    fn centre<T: Float, S: Simd<T>>(self, simd: S, x: &[T], out: &mut [T]) -> T {
        // Subtracting the first element beforehand keeps a mean far from zero from costing
        // accuracy.
        let origin = if self.centered { x[0] } else { T::ZERO };
        for (out, &x) in out.iter_mut().zip(x) {
            *out = x - origin;
        }
        if self.centered {
            let mean = T::from_f64(mean_product(simd, out, None));
            for out in &mut *out {
                *out -= mean;
            }
        }
        T::from_f64((mean_product(simd, out, Some(out)) + self.epsilon).sqrt().recip())
    }

    /// Writes `dx`, and adds to `dw` and `db`.
    #[inline(always)]
    fn row_gradient<T: Float, S: Simd<T>>(
        self,
        simd: S,
        [x, weight, dy]: [&[T]; 3],
        [dx, dw, db]: [&mut [T]; 3],
        unit: &mut [T],
    ) {
        let scale = self.centre(simd, x, unit);
        for ((unit, &dy), dw) in unit.iter_mut().zip(dy).zip(dw) {
            *unit *= scale;
            *dw += dy * *unit;
        }
        for (((dx, &dy), &weight), db) in dx.iter_mut().zip(dy).zip(weight).zip(db) {
            (*dx, *db) = (dy * weight, *db + dy);
        }
        let level = T::from_f64(if self.centered { mean_product(simd, dx, None) } else { 0.0 });
        let slope = T::from_f64(mean_product(simd, dx, Some(unit)));
        for (dx, &unit) in dx.iter_mut().zip(&*unit) {
            *dx = (*dx - level - unit * slope) * scale;
        }
    }
}

/// The mean of `a × b`, or of `a` alone.
#[inline(always)]
fn mean_product<T: Float, S: Simd<T>>(simd: S, a: &[T], b: Option<&[T]>) -> f64 {
    sum_of_products(simd, a, b) / a.len() as f64
}
