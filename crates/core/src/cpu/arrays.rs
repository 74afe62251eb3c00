//! Reductions, indexing and joining.

use overdub_kernels::{Buffer, Float, Number, elementwise, index, reduce as kernels};

use super::images::channels_last;
use super::memory::{Dense, Unwritten, dense, row_major, strided};
use crate::backend::Task;
use crate::layout::{Dims, around};
use crate::op::*;
use crate::{Result, Tensor};

/// Reduces in the input's storage order, one run of neighbouring reduced axes at a time.
pub(super) fn reduce<T: Number>(op: &Reduce, task: &mut Task<'_>) -> Result<Outputs> {
    let x = task.inputs()[0];
    let order = x.layout().order();
    let mut runs: Vec<(usize, bool)> = Vec::new();
    for &axis in order.iter().filter(|&&axis| x.shape()[axis] != 1) {
        match (runs.last_mut(), x.shape()[axis], op.axes.contains(&axis)) {
            (Some(run), size, reduced) if run.1 == reduced => run.0 *= size,
            (_, size, reduced) => runs.push((size, reduced)),
        }
    }
    let mut sizes: Dims = runs.iter().map(|run| run.0).collect();
    let mut reduced = (0..runs.len()).filter(|&run| runs[run].1);
    let (last, mut values) = (reduced.next(), dense::<T>(x, &order)?);
    for run in reduced.rev() {
        let shape = around(&sizes, run);
        let mut partial = Buffer::new(shape[0] * shape[2])?;
        kernels::reduce(op.reduction.kernel(), &values, shape, &mut partial)?;
        (values, sizes[run]) = (Dense::Copy(partial), 1);
    }
    let shape = last.map_or([1, 1, values.len()], |run| around(&sizes, run));
    Unwritten::new(task, 0, &order)?
        .write(|out| kernels::reduce(op.reduction.kernel(), &values, shape, out))
}

pub(super) fn locate<T: Number>(op: &Locate, task: &mut Task<'_>) -> Result<Outputs> {
    let x = task.inputs()[0];
    let (order, shape) = (row_major(x.rank()), around(x.shape(), op.axis));
    let values = dense::<T>(x, &order)?;
    Unwritten::new(task, 0, &order)?
        .write(|out| kernels::locate(op.extreme.kernel(), &values, shape, out))
}

/// Returns the position of `axis` in `order`, and the element counts before, along and after it.
fn stored_around(shape: &[usize], order: &[usize], axis: usize) -> (usize, [usize; 3]) {
    let place = order.iter().position(|&other| other == axis).unwrap_or_default();
    (place, around(&order.iter().map(|&axis| shape[axis]).collect::<Dims>(), place))
}

/// Returns the indices with their axes in `order`. If they don't vary along the axes after `place`,
/// those axes are dropped, and each index then picks a whole row.
fn compact<'a>(indices: &'a Tensor, order: &[usize], place: usize) -> Result<Dense<'a, i64>> {
    let is_constant = |&axis: &usize| indices.strides()[axis] == 0 || indices.shape()[axis] == 1;
    if indices.is_empty() || !order[place + 1..].iter().all(is_constant) {
        return dense(indices, order);
    }
    let mut rows =
        Buffer::new(order[..=place].iter().map(|&axis| indices.shape()[axis]).product())?;
    elementwise::copy(&strided(indices, indices.shape(), &order[..=place])?, &mut rows)?;
    Ok(Dense::Copy(rows))
}

/// Works in the order that the table is stored in, so that images stay channels-last.
pub(super) fn gather<T: Number>(op: &Gather, task: &mut Task<'_>) -> Result<Outputs> {
    let [table, indices] = exactly(task.inputs())?;
    let order = table.layout().order();
    let (place, shape) = stored_around(table.shape(), &order, op.axis);
    let (table, indices) = (dense::<T>(table, &order)?, compact(indices, &order, place)?);
    Unwritten::new(task, 0, &order)?.write(|out| index::gather(&table, shape, &indices, out))
}

pub(super) fn resample<T: Float>(op: &Resample, task: &mut Task<'_>) -> Result<Outputs> {
    let [x, indices, weights] = exactly(task.inputs())?;
    // An image of one pixel lies in any order, and convolutions prefer this one.
    let preferred = (x.rank() > 2).then(|| channels_last(x.rank()));
    let order = preferred
        .filter(|order| x.layout().is_dense(order.iter().copied()))
        .unwrap_or_else(|| x.layout().order());
    let ((_, shape), taps) = (stored_around(x.shape(), &order, op.axis), weights.shape()[0]);
    let (x, indices, weights) =
        (dense::<T>(x, &order)?, dense(indices, &[0, 1])?, dense(weights, &[0, 1])?);
    Unwritten::new(task, 0, &order)?
        .write(|out| index::resample(&x, shape, taps, &indices, &weights, out))
}

pub(super) fn scatter<T: Number>(op: &Scatter, task: &mut Task<'_>) -> Result<Outputs> {
    let [values, indices] = exactly(task.inputs())?;
    let order = values.layout().order();
    let (place, shape) = stored_around(task.specs()[0].shape(), &order, op.axis);
    let (values, indices) = (dense::<T>(values, &order)?, compact(indices, &order, place)?);
    Unwritten::new(task, 0, &order)?.write(|out| index::scatter(&values, &indices, shape, out))
}

/// Concatenates the inputs into a result that is stored in the same axis order as the largest one.
pub(super) fn concat<T: Number>(op: &Concat, task: &mut Task<'_>) -> Result<Outputs> {
    let (inputs, shape) = (task.inputs(), task.specs()[0].shape());
    let lead = inputs.iter().filter(|x| !x.layout().repeats()).max_by_key(|x| x.len());
    let order = match lead {
        Some(lead) if lead.shape()[op.axis] > 1 => lead.layout().order(),
        _ => row_major(shape.len()),
    };
    let (_, [rows, ..]) = stored_around(shape, &order, op.axis);
    let parts =
        inputs.iter().map(|x| strided::<T>(x, x.shape(), &order)).collect::<Result<Vec<_>>>()?;
    Unwritten::new(task, 0, &order)?.write(|out| elementwise::concat(&parts, rows, out))
}
