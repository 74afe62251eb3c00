//! What the trials of the libraries' routines share.
//!
//! A routine is used only after it has matched the CPU on small samples. Each trial has a name,
//! which users are shown if it fails.

use std::fmt;

use overdub_core::op::{Op, Outputs, apply};
use overdub_core::{Adapt, DType, Result, Tensor};
pub(crate) use overdub_gpu::driver::samples;
use overdub_gpu::driver::{Offer, Settings, expect_agreement};

use crate::driver::Cuda;

/// The precision that a library is asked to multiply in. It prints as part of a trial's name.
#[derive(Clone, Copy)]
pub(crate) struct Precision {
    pub(crate) dtype: DType,
    /// Whether the factors are `f32`s that may be rounded to 10 bits.
    pub(crate) is_tf32: bool,
}

impl Precision {
    /// Returns the precision of products of `dtype`, under this thread's settings.
    pub(crate) fn of(dtype: DType) -> Self {
        Self { dtype, is_tf32: dtype == DType::F32 && Settings::current().allows_tf32 }
    }

    /// The error that rounding can explain, as a fraction of the largest result.
    pub(crate) fn tolerance(self) -> f64 {
        if self.dtype.is_half() || self.is_tf32 { 0.03 } else { 1e-4 }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_tf32 { write!(f, "TF32") } else { write!(f, "{}", self.dtype) }
    }
}

/// Returns a copy of `x` whose first element is NaN.
pub(crate) fn with_nan(x: &Tensor) -> Result<Tensor> {
    let mut values = x.cast(DType::F32)?.to_vec::<f32>()?;
    values[0] = f32::NAN;
    Tensor::from_vec(values, x.shape())?.cast(x.dtype())
}

/// Checks that `routine`, given a copy of `inputs` on the offer's GPU, has the results that `op`
/// has for them on the CPU.
pub(crate) fn expect_matches_cpu<R: Into<Outputs>>(
    offer: &Offer<'_, Cuda>,
    op: &dyn Op,
    inputs: &[Tensor],
    tolerance: f64,
    routine: impl FnOnce(&[&Tensor]) -> Result<R>,
) -> Result<()> {
    let expected = apply(op, &Vec::from_iter(inputs))?;
    let on_gpu = inputs.to_vec().to(offer.specs()[0].device())?;
    expect_agreement(&routine(&Vec::from_iter(&on_gpu))?.into(), &expected, tolerance)
}
