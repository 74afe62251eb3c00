//! Reading and making tensors for a context's own use, which no other context should see.

use overdub_core::context::without_contexts;
use overdub_core::op::Spec;
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure};

/// Returns a view of `x` with no context's data attached.
pub(crate) fn bare(x: &Tensor) -> Result<Tensor> {
    x.storage().clone().into_view(x.shape(), x.strides(), x.offset())
}

pub(crate) fn values(x: &Tensor) -> Result<Vec<f64>> {
    without_contexts(|| bare(x)?.to(&Device::cpu())?.cast(DType::F64)?.to_vec())
}

pub(crate) fn tensor(values: Vec<f64>, spec: &Spec) -> Result<Tensor> {
    without_contexts(|| {
        Tensor::from_vec(values, spec.shape())?.cast(spec.dtype())?.to(spec.device())
    })
}

pub(crate) fn len(spec: &Spec) -> usize {
    spec.shape().iter().product()
}

/// The bits of a float's significand.
pub(crate) fn precision(dtype: DType) -> u32 {
    match dtype {
        DType::F64 => 53,
        DType::F16 => 11,
        DType::BF16 => 8,
        _ => 24,
    }
}

/// Returns the elements of all the float tensors in a value, in the order that `Adapt` visits them.
/// A complex element counts as its two parts.
pub(crate) fn flattened(value: &impl Adapt) -> Result<Vec<f64>> {
    let mut all = Vec::new();
    value.adapt(|leaf| {
        if leaf.tensor().dtype().is_complex() {
            all.extend(values(&without_contexts(|| bare(leaf.tensor())?.view_as_real())?)?);
        } else if leaf.tensor().dtype().is_float() {
            all.extend(values(leaf.tensor())?);
        }
        Ok(leaf.tensor().clone())
    })?;
    Ok(all)
}

/// Rebuilds `model` with `all` as the elements of its float tensors, cast to `dtype` if one is
/// given.
pub(crate) fn unflattened<T: Adapt>(model: &T, mut all: &[f64], dtype: Option<DType>) -> Result<T> {
    model.adapt(|leaf| {
        let x = leaf.tensor();
        if !x.dtype().is_differentiable() {
            return Ok(x.clone());
        }
        let (is_complex, dtype) = (x.dtype().is_complex(), dtype.unwrap_or(x.dtype().real()));
        let shape = [x.shape(), if is_complex { &[2] } else { &[] }].concat();
        let spec = Spec::new(&shape, dtype, x.device());
        ensure!(all.len() >= len(&spec), Invalid, "the shapes differ from one run to another");
        let reals = tensor(all.split_off(..len(&spec)).unwrap_or_default().to_vec(), &spec)?;
        if is_complex { without_contexts(|| reals.view_as_complex()) } else { Ok(reals) }
    })
}

/// Returns the mean and the unbiased variance.
pub(crate) fn moments(values: impl Iterator<Item = f64> + Clone) -> (f64, f64) {
    let count = values.clone().count() as f64;
    let mean = values.clone().sum::<f64>() / count;
    (mean, values.map(|x| (x - mean).powi(2)).sum::<f64>() / (count - 1.0))
}
