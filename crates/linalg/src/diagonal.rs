//! Reading and writing the main diagonals of matrices. These run on any device.

use overdub_core::op::function;
use overdub_core::{Adapt, Result, Size, Tensor};

use crate::host::matrix_dims;

/// Returns the main diagonal of each matrix, along the last axis. For another diagonal, slice the matrix
/// first.
#[track_caller]
pub fn diagonal(a: &Tensor) -> Result<Tensor> {
    function("diagonal", &[a], || {
        let (batch, rows, columns) = matrix_dims(a)?;
        let size = rows.min(columns);
        let positions = row_numbers(size)?.to(a.device())?;
        let positions = positions.broadcast_to([batch, &[size, 1.into()]].concat())?;
        a.slice(-2, ..size)?.gather(-1, &positions)?.squeeze(-1)
    })
}

/// Returns square matrices of zeros, with the last axis of `x` along their diagonals.
#[track_caller]
pub fn diag_embed(x: &Tensor) -> Result<Tensor> {
    function("diag_embed", &[x], || {
        let size = x.dim(-1)?;
        let (column, positions) = (x.unsqueeze(-1)?, row_numbers(size)?.to(x.device())?);
        column.scatter(-1, &positions.broadcast_to(column.dims())?, size)
    })
}

/// Returns the sum of each matrix's main diagonal.
#[track_caller]
pub fn trace(a: &Tensor) -> Result<Tensor> {
    function("trace", &[a], || diagonal(a)?.sum(-1))
}

/// Returns a matrix on the CPU that is true on its main diagonal.
pub(crate) fn diagonal_mask(rows: Size, columns: Size) -> Result<Tensor> {
    row_numbers(rows)?.eq(Tensor::arange(columns))
}

fn row_numbers(rows: Size) -> Result<Tensor> {
    Tensor::arange(rows)?.unsqueeze(1)
}
