//! Matching matrices with their right-hand sides: vectors, and batches that broadcast.

use overdub_core::op::{Batch, Op, Outputs, apply};
use overdub_core::{Result, Size, Tensor, ensure, size};

use crate::host::matrix_dims;

/// Whether `b` is a vector, or has exactly one for each matrix of `a`. That is PyTorch's rule for `solve`
/// and `lstsq`.
pub(crate) fn holds_vectors(a: &Tensor, b: &Tensor) -> bool {
    let has_one_each = || a.dims().iter().zip(b.dims()).all(|(a, b)| a == b);
    b.rank() == 1 || b.rank() + 1 == a.rank() && has_one_each()
}

/// Solves `a × x = b` with `solver`, which is given matrices on both sides with the same batch axes.
///
/// Right-hand sides that share a matrix become the columns of one system, so that the matrix is neither
/// copied nor factorised twice.
pub(crate) fn solve_with(
    a: &Tensor,
    b: &Tensor,
    holds_vectors: bool,
    solver: &dyn Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    if holds_vectors {
        return solve_with(a, &b.unsqueeze(-1)?, false, solver)?.squeeze(-1);
    }
    let ((a_batch, rows, unknowns), (b_batch, b_rows, columns)) =
        (matrix_dims(a)?, matrix_dims(b)?);
    let is_alike = rows.must_equal(b_rows);
    ensure!(is_alike, Invalid, "the matrix has {rows} rows, but the right-hand side has {b_rows}");
    if size::are_same(a_batch, b_batch) {
        return solver(a, b);
    }

    let batch = size::broadcast(a_batch, b_batch)?;
    let (rank, missing) = (batch.len(), batch.len() - a_batch.len());
    let is_shared = |axis: usize| axis < missing || a_batch[axis - missing].is(1);
    let own_size = |axis: usize| if is_shared(axis) { Size::from(1) } else { batch[axis] };
    let own_batch = Vec::from_iter((missing..rank).map(own_size));
    let (shared, own): (Vec<_>, Vec<_>) = (0..rank).partition(|&axis| is_shared(axis));
    let width = shared.iter().map(|&axis| batch[axis]).product::<Size>() * columns;
    let order = [&own[..], &[rank], &shared, &[rank + 1]].concat();

    let b = b.broadcast_to([&batch[..], &[rows, columns]].concat())?.permute(&order[..])?;
    let x = solver(
        &a.broadcast_to([&own_batch[..], &[rows, unknowns]].concat())?,
        &b.reshape([&own_batch[..], &[rows, width]].concat())?,
    )?;
    let dims = [&batch[..], &[unknowns, columns]].concat();
    let mut inverse = Vec::from_iter(0..order.len());
    inverse.sort_by_key(|&position| order[position]);
    x.reshape(Vec::from_iter(order.iter().map(|&axis| dims[axis])))?.permute(inverse)
}

/// The batching rule for a solver whose first input is its matrix, and whose last is the right-hand side.
pub(crate) fn batch_solver(solver: &dyn Op, batch: &Batch<'_>) -> Result<Option<Outputs>> {
    let (matrices, b) = batch.inputs().split_at(batch.inputs().len() - 1);
    if (0..matrices.len()).any(|index| batch.is_batched(index)) {
        return batch.leading(solver, ..);
    }
    let solve_for = |_: &Tensor, b: &Tensor| apply(solver, &[matrices, &[b]].concat())?.one();
    Ok(Some(solve_with(matrices[0], b[0], false, &solve_for)?.into()))
}
