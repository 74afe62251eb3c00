//! Reductions, softmax, indexing and matrix products.

use overdub_kernels::gemm::{self, Matrix};
use overdub_kernels::{Buffer, Float, Number, index, reduce as kernels, softmax};

use super::memory::{Dense, Unwritten, data, dense, row_major};
use crate::backend::Task;
use crate::layout::{Dims, Layout, around};
use crate::op::*;
use crate::{Result, Tensor};

/// Works in the order that the input is stored in, one run of neighbouring axes at a time.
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

/// Indices that don't vary after `axis` lose those axes, and then pick whole rows.
fn compact(indices: &Tensor, axis: usize) -> Tensor {
    let Layout { shape, strides, offset } = indices.layout();
    let constant = (axis + 1..shape.len()).all(|axis| strides[axis] == 0 || shape[axis] == 1);
    let rank = if constant && !indices.is_empty() { axis + 1 } else { shape.len() };
    let layout =
        Layout { shape: shape[..rank].into(), strides: strides[..rank].into(), offset: *offset };
    Tensor::new(indices.storage().clone(), layout)
}

pub(super) fn gather<T: Number>(op: &Gather, task: &mut Task<'_>) -> Result<Outputs> {
    let (table, indices) = (task.inputs()[0], compact(task.inputs()[1], op.axis));
    let (order, shape) = (row_major(table.rank()), around(table.shape(), op.axis));
    let (table, indices) = (dense::<T>(table, &order)?, dense(&indices, &order[..indices.rank()])?);
    Unwritten::new(task, 0, &order)?.write(|out| index::gather(&table, shape, &indices, out))
}

pub(super) fn scatter<T: Number>(op: &Scatter, task: &mut Task<'_>) -> Result<Outputs> {
    let (values, indices) = (task.inputs()[0], compact(task.inputs()[1], op.axis));
    let (order, shape) = (row_major(values.rank()), around(task.specs()[0].shape(), op.axis));
    let (values, indices) =
        (dense::<T>(values, &order)?, dense(&indices, &order[..indices.rank()])?);
    Unwritten::new(task, 0, &order)?.write(|out| index::scatter(&values, &indices, shape, out))
}

pub(super) fn matmul<T: Float>(_: &MatMul, task: &mut Task<'_>) -> Result<Outputs> {
    let [a, b] = exactly(task.inputs())?;
    let mut out = Unwritten::new(task, 0, &row_major(a.rank()))?;
    if a.is_empty() || b.is_empty() {
        out.elements().fill(T::ZERO);
        return Ok(out.finish().into());
    }
    let count = a.shape()[..a.rank() - 2].iter().product();
    let pairs: Result<Vec<_>> = (0..count).map(|i| Ok((matrix(a, i)?, matrix(b, i)?))).collect();
    let pairs = pairs?;
    out.write::<T>(|out| gemm::matmul(&pairs, out))
}

/// One matrix of a batch, by its row-major position.
fn matrix<T: Number>(x: &Tensor, mut position: usize) -> Result<Matrix<'_, T>> {
    let (shape, strides, last) = (x.shape(), x.strides(), x.rank() - 1);
    let mut offset = 0;
    for axis in (0..last - 1).rev() {
        offset += position % shape[axis] * strides[axis];
        position /= shape[axis];
    }
    Ok(Matrix::new(
        &data(x)?[offset..],
        [shape[last - 1], shape[last]],
        [strides[last - 1], strides[last]],
    )?)
}

/// Stores the result with the softmax's axis innermost.
pub(super) fn softmax<T: Float>(op: &Softmax, task: &mut Task<'_>) -> Result<Outputs> {
    let x = task.inputs()[0];
    let order: Dims =
        x.layout().order().into_iter().filter(|&axis| axis != op.axis).chain([op.axis]).collect();
    let (values, len) = (dense::<T>(x, &order)?, x.shape()[op.axis]);
    Unwritten::new(task, 0, &order)?.write(|out| softmax::softmax(&values, len, op.log, out))
}
