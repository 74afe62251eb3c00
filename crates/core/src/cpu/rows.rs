//! Ops whose kernels take contiguous rows: softmax, cross-entropy, sorting and layer norm.

use overdub_kernels::{Float, Number, cross_entropy, filter, layer_norm, softmax, sort};

use super::memory::{Unwritten, dense, row_major};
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

pub(super) fn softmax_grad<T: Float>(op: &SoftmaxGrad, task: &mut Task<'_>) -> Result<Outputs> {
    let ([y, dy], Softmax { axis, log }) = (exactly(task.inputs())?, op.softmax);
    let (order, len) = (with_innermost(y, axis), y.shape()[axis]);
    let (y, dy) = (dense::<T>(y, &order)?, dense(dy, &order)?);
    Unwritten::new(task, 0, &order)?.write(|out| softmax::gradient(&y, &dy, len, log, out))
}

pub(super) fn argsort<T: Number>(op: &ArgSort, task: &mut Task<'_>) -> Result<Outputs> {
    let x = task.inputs()[0];
    let order = with_innermost(x, op.axis);
    let (values, len) = (dense::<T>(x, &order)?, x.shape()[op.axis]);
    Unwritten::new(task, 0, &order)?.write(|out| sort::order(&values, len, op.descending, out))
}

pub(super) fn top_k<T: Number>(op: &TopK, task: &mut Task<'_>) -> Result<Outputs> {
    let (x, k) = (task.inputs()[0], op.k.get()?);
    let order = with_innermost(x, op.axis);
    let (values, len) = (dense::<T>(x, &order)?, x.shape()[op.axis]);
    Unwritten::new(task, 0, &order)?.write(|out| filter::top_k(&values, len, k, op.descending, out))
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

/// The order in which each example's logits are a row.
fn classes_last(logits: &Tensor) -> Dims {
    super::images::channels_last(logits.rank())
}

pub(super) fn class_losses<T: Float>(op: &ClassLosses, task: &mut Task<'_>) -> Result<Outputs> {
    let [logits, classes] = exactly(task.inputs())?;
    if logits.is_empty() {
        return Ok(op.decompose(task.inputs())?.unwrap_or_default());
    }
    let (order, logits) = (row_major(classes.rank()), dense::<T>(logits, &classes_last(logits))?);
    let [losses, largest, log_totals] = [0, 1, 2].map(|index| Unwritten::new(task, index, &order));
    let mut results = [losses?, largest?, log_totals?];
    cross_entropy::losses(
        &logits,
        &dense(classes, &order)?,
        results.each_mut().map(Unwritten::elements),
    )?;
    Ok(results.map(Unwritten::finish).into())
}

pub(super) fn class_losses_grad<T: Float>(
    op: &ClassLossesGrad,
    task: &mut Task<'_>,
) -> Result<Outputs> {
    let [logits, classes, _, _, at_losses] = exactly::<5>(task.inputs())?;
    if logits.is_empty() {
        return Ok(op.decompose(task.inputs())?.unwrap_or_default());
    }
    let (order, examples) = (classes_last(logits), row_major(classes.rank()));
    let (logits, classes) = (dense::<T>(logits, &order)?, dense(classes, &examples)?);
    let at_losses = dense::<T>(at_losses, &examples)?;
    Unwritten::new(task, 0, &order)?
        .write(|out| cross_entropy::gradient(&logits, &classes, &at_losses, out))
}
