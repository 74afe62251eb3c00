//! Detects, on the device, whether a convolution's weights are a stencil: a filter that was
//! designed rather than learned.
//!
//! The results of box filters, Sobel's and the like get compared with zero or with whole numbers, so they
//! must not have the rounding errors that Winograd's algorithm and the FFT leave all over a tile.

use overdub_core::{Result, Tensor};

use super::elementwise::maximum;
use super::fold::Fold;
use super::{Job, wide};
use crate::{Value, constant, kernel, select};

/// Three statistics of the weights' magnitudes: the largest fractional part, the maximum, and the
/// negated minimum among those that aren't zero.
pub(super) struct Magnitudes(pub(super) [Tensor; 3]);

#[kernel(crate = "crate")]
fn terms(weight: Value) -> [Value; 3] {
    let size = weight.abs();
    [size - size.floor(), size, select(size == 0, size.like(f64::NEG_INFINITY), -size)]
}

impl Magnitudes {
    pub(super) fn of(job: Job<'_>, weights: &Tensor) -> Result<Self> {
        let start = [(wide(weights.dtype()), f64::NEG_INFINITY); 3];
        let fold = Fold::new(start, |a, b| [0, 1, 2].map(|index| maximum(a[index], b[index])));
        let all =
            job.fold(&[weights], &Vec::from_iter(0..weights.rank()), &fold.of(|x| terms(x[0])))?;
        let [fraction, largest, least] =
            [0, 1, 2].map(|index| all[index].storage().clone().into_tensor(&[1]));
        Ok(Self([fraction?, largest?, least?]))
    }
}

/// Whether the weights are whole numbers, or all the nonzero ones have the same magnitude. All-zero
/// weights, with which some layers start, don't count: every algorithm is exact for them.
#[kernel(crate = "crate")]
pub(super) fn is_stencil(magnitudes: &Magnitudes) -> Value {
    let first = |x: &Tensor| x[constant(0)];
    let [fraction, largest, minus_least] = magnitudes.0.each_ref().map(first);
    (largest > 0) & ((fraction == 0) | (largest == -minus_least))
}
