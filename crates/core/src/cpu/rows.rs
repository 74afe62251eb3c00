//! Ops whose kernels take contiguous rows: softmax, sorting and layer norm.

use overdub_kernels::{Float, Number, layer_norm, softmax, sort};

use super::memory::{Unwritten, dense};
use crate::backend::Task;
use crate::layout::Dims;
use crate::op::*;
use crate::{Result, Tensor};

/// Returns the storage order of `x` with one axis moved innermost, so that its rows are contiguous.
fn with_innermost(x: &Tensor, innermost: usize) -> Dims {
    x.layout().order().into_iter().filter(|&axis| axis != innermost).chain([innermost]).collect()
}

pub(super) fn softmax<T: Float>(op: &Softmax, task: &mut Task<'_>) -> Result<Outputs> {
    let x = task.inputs()[0];
    let order = with_innermost(x, op.axis);
    let (values, len) = (dense::<T>(x, &order)?, x.shape()[op.axis]);
    Unwritten::new(task, 0, &order)?.write(|out| softmax::softmax(&values, len, op.log, out))
}

pub(super) fn argsort<T: Number>(op: &ArgSort, task: &mut Task<'_>) -> Result<Outputs> {
    let x = task.inputs()[0];
    let order = with_innermost(x, op.axis);
    let (values, len) = (dense::<T>(x, &order)?, x.shape()[op.axis]);
    Unwritten::new(task, 0, &order)?.write(|out| sort::order(&values, len, op.descending, out))
}

pub(super) fn layer_norm<T: Float>(op: &LayerNorm, task: &mut Task<'_>) -> Result<Outputs> {
    let [x, weight, bias] = exactly(task.inputs())?;
    let order = with_innermost(x, x.rank() - 1);
    let (x, weight, bias) = (dense::<T>(x, &order)?, dense(weight, &[0])?, dense(bias, &[0])?);
    Unwritten::new(task, 0, &order)?
        .write(|out| layer_norm::normalize(op.scaling(), &x, &weight, &bias, out))
}

pub(super) fn layer_norm_grad<T: Float>(
    op: &LayerNormGrad,
    task: &mut Task<'_>,
) -> Result<Outputs> {
    let [x, weight, dy] = exactly(task.inputs())?;
    let order = with_innermost(x, x.rank() - 1);
    let (x, weight, dy) = (dense::<T>(x, &order)?, dense(weight, &[0])?, dense(dy, &order)?);
    let mut results = [
        Unwritten::new(task, 0, &order)?,
        Unwritten::new(task, 1, &[0])?,
        Unwritten::new(task, 2, &[0])?,
    ];
    layer_norm::gradient(
        op.norm.scaling(),
        &x,
        &weight,
        &dy,
        results.each_mut().map(Unwritten::elements),
    )?;
    Ok(results.map(Unwritten::finish).into())
}
