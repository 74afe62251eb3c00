//! Roots of unity, and tables of factors that are made from them.

use std::f64::consts::FRAC_PI_2;
use std::ops::Deref;

use crate::{Buffer, Complex, Float, Result};

/// The roots `exp(-2πik / order)`.
///
/// Each is the product of a coarse root and a fine one, in `f64`. So only about `2√order` sines
/// are computed, and a plan is cheap enough to make at every call.
pub(super) struct Roots {
    coarse: Vec<Complex<f64>>,
    fine: Vec<Complex<f64>>,
    /// A coarse step is `2^shift` fine ones.
    shift: u32,
}

impl Roots {
    pub(super) fn new(order: usize) -> Self {
        let step = order.isqrt().next_power_of_two().max(64);
        Self {
            coarse: (0..order).step_by(step).map(|k| root(k, order)).collect(),
            fine: (0..step.min(order)).map(|k| root(k, order)).collect(),
            shift: step.ilog2(),
        }
    }

    /// The root with this `k`, which must be below the order.
    #[inline]
    pub(super) fn get(&self, k: usize) -> Complex<f64> {
        self.coarse[k >> self.shift] * self.fine[k & ((1 << self.shift) - 1)]
    }
}

/// Measures the angle from the nearest quarter turn, so that the roots on the axes are exact.
fn root(k: usize, order: usize) -> Complex<f64> {
    let quarters = (4 * k + order / 2) / order;
    let rest = (4 * k) as f64 - (quarters * order) as f64;
    let (sine, cosine) = libm::sincos(FRAC_PI_2 * rest / order as f64);
    (0..quarters).fold(Complex::new(cosine, -sine), |root, _| root.times_minus_i())
}

/// Complex factors, rounded to `T`.
pub(super) struct Table<T>(Buffer<T>);

impl<T: Float> Table<T> {
    pub(super) fn new(len: usize, entry: impl Fn(usize) -> Complex<f64>) -> Result<Self> {
        let mut parts = Buffer::new(2 * len)?;
        for (index, pair) in parts.as_chunks_mut().0.iter_mut().enumerate() {
            let Complex { re, im } = entry(index);
            *pair = [T::from_f64(re), T::from_f64(im)];
        }
        Ok(Self(parts))
    }
}

impl<T: Float> Deref for Table<T> {
    type Target = [Complex<T>];

    fn deref(&self) -> &[Complex<T>] {
        bytemuck::cast_slice(&self.0)
    }
}
