//! Matrix products.

use std::sync::Arc;

use overdub_kernels::gemm::{self, FEW_ROWS, Matrix};
use overdub_kernels::{Epilogue, Float, Number};

use super::images;
use super::memory::{Unwritten, data, dense, row_major};
use super::packed::{Allowance, Purpose, kept_if};
use crate::backend::Task;
use crate::op::*;
use crate::{Result, Tensor};

/// The packed form of a right operand with fewer elements than this is too small to matter.
const MIN_PACKED: usize = 1 << 12;

pub(super) fn matmul<T: Float>(op: &MatMul, task: &mut Task<'_>) -> Result<Outputs> {
    let [a, b] = exactly(task.inputs())?;
    // The kernel must transpose a left operand that is stored by columns. Computing `(bᵀ aᵀ)ᵀ`
    // gives the same bits, so that form is used if it has fewer elements to transpose.
    let last = a.rank() - 1;
    let cost = |x: &Tensor, along: usize| if x.strides()[along] > 1 { x.len() } else { 0 };
    let (is_swapped, mut order) =
        (a.shape()[last - 1] > FEW_ROWS && cost(b, last - 1) < cost(a, last), row_major(a.rank()));
    if is_swapped {
        order.swap(last - 1, last);
    }
    let mut out = Unwritten::new(task, 0, &order)?;
    if a.is_empty() || b.is_empty() {
        out.elements().fill(T::ZERO);
        return Ok(out.finish().into());
    }
    if let Some(b) = kept_for(a, b, FEW_ROWS, op.precision)? {
        let a = matrix(a, 0)?;
        return out.write::<T>(|out| gemm::matmul_packed(a, &b.packed, Epilogue::default(), out));
    }
    let count = a.shape()[..a.rank() - 2].iter().product();
    let pair = |i: usize| match (matrix(a, i)?, matrix(b, i)?) {
        (a, b) if is_swapped => Ok((b.transposed(), a.transposed())),
        pair => Ok(pair),
    };
    let pairs = (0..count).map(pair).collect::<Result<Vec<_>>>()?;
    out.write::<T>(|out| gemm::matmul(&pairs, op.precision, Epilogue::default(), out))
}

pub(super) fn fused<T: Float>(op: &Fused, task: &mut Task<'_>) -> Result<Outputs> {
    with_terms::<T, _>(op, task.inputs(), |epilogue| match op.convolution() {
        Some(convolution) => images::with_epilogue(convolution, epilogue, task),
        None => with_epilogue(op, epilogue, task),
    })
}

/// Calls `kernel` with the op's epilogue, whose terms are the last of `inputs`.
pub(super) fn with_terms<T: Float, R>(
    op: &Fused,
    inputs: &[&Tensor],
    kernel: impl FnOnce(Epilogue<'_, T>) -> Result<R>,
) -> Result<R> {
    let [bias, residual] = op.epilogue().terms(inputs);
    let bias = bias.map(|bias| dense::<T>(bias, &[0])).transpose()?;
    let residual = residual.map(images::image).transpose()?;
    let (bias, residual) = (bias.as_deref(), residual.as_deref());
    kernel(Epilogue { bias, residual, activation: op.epilogue().activation_kernel() })
}

/// Multiplies the first two inputs, which are matrices, and applies the epilogue.
fn with_epilogue<T: Float>(
    op: &Fused,
    epilogue: Epilogue<'_, T>,
    task: &mut Task<'_>,
) -> Result<Outputs> {
    let (a, b) = (task.inputs()[0], task.inputs()[1]);
    let (max_rows, precision) =
        (if op.is_compiled() { usize::MAX } else { FEW_ROWS }, op.precision());
    let (packed, a, b) = (kept_for::<T>(a, b, max_rows, precision)?, matrix(a, 0)?, matrix(b, 0)?);
    Unwritten::new(task, 0, &[0, 1])?.write(|out| match packed {
        Some(b) => gemm::matmul_packed(a, &b.packed, epilogue, out),
        None => gemm::matmul(&[(a, b)], precision, epilogue, out),
    })
}

struct Weights<T> {
    packed: gemm::Packed<T>,
    _allowance: Option<Allowance>,
}

/// Returns the cached packed form of `b`, if one is worth keeping for a product with `a`.
fn kept_for<T: Float>(
    a: &Tensor,
    b: &Tensor,
    max_rows: usize,
    precision: Precision,
) -> Result<Option<Arc<Weights<T>>>> {
    if a.rank() > 2
        || !(1..=max_rows).contains(&a.shape()[0])
        || b.len() < MIN_PACKED
        || b.shape()[1] == 1
        || gemm::shares_of_depth(matrix::<T>(a, 0)?, b.shape()[1]) > 1
    {
        return Ok(None);
    }
    let precision = precision.for_rows(a.shape()[0]);
    kept_if(b, Purpose::Product(precision), || {
        let (matrix, mut allowance) = (matrix(b, 0)?, None);
        if gemm::is_streamed(a.shape()[0], matrix) {
            allowance = Allowance::claim(b.len() * size_of::<T>());
            if allowance.is_none() {
                return Ok(None);
            }
        }
        Ok(Some(Weights { packed: gemm::pack(matrix, precision)?, _allowance: allowance }))
    })
}

/// One matrix of a batch, by its row-major position.
pub(super) fn matrix<T: Number>(x: &Tensor, mut position: usize) -> Result<Matrix<'_, T>> {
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
