//! The LU factorisation.

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::ops::concat;
use overdub_core::{DType, Result, Tensor};

use crate::Triangle::{UnitLower, Upper};
use crate::diagonal::diagonal_mask;
use crate::host::{HostBatch, each_matrix, matrix_dims, on_host, op_named, with_element};
use crate::{dense, transposed};

/// Returns `(p, l, u)`, whose product is `a`, by elimination with partial pivoting.
///
/// For `a` of `[…, m, n]` and `k = min(m, n)`, `p` is a permutation of `[…, m, m]`, `l` is `[…, m, k]` with
/// ones on its diagonal, and `u` is `[…, k, n]`. A singular matrix has these factors too, but no derivative.
#[track_caller]
pub fn lu(a: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
    let factors = on_host("lu", [a], |[a]| {
        let [factors, order] = apply(&Lu { must_be_invertible: false }, &[a])?.array()?;
        let (_, rows, columns) = matrix_dims(a)?;
        let size = rows.min(columns);
        let ones = diagonal_mask(rows, size)?.cast(a.dtype())?;
        Ok([
            transposed(&order.one_hot(rows, a.dtype())?)?,
            (UnitLower.of(&factors.slice(-1, ..size)?) + ones)?,
            Upper.of(&factors.slice(-2, ..size)?)?,
        ])
    });
    factors.map(Into::into)
}

/// Gives `L` and `U` in one matrix, and for each row of their product, the row of the input that it is.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Lu {
    pub(crate) must_be_invertible: bool,
}

impl Op for Lu {
    op_named!("lu");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a] = exactly(inputs)?;
        let (batch, rows, _) = matrix_dims(a)?;
        let order = Spec::with_dims(&[batch, &[rows]].concat(), DType::I64, a.device());
        Ok([Spec::like(a), order].into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a] = exactly(inputs)?;
        let height = a.size(-2)?;
        let unswapped = Tensor::arange(height)?.broadcast_to(&a.shape()[..a.rank() - 1])?;
        let mut order = HostBatch::<i64>::copy_of(a, &unswapped)?;
        let by_columns = with_element!(a, T => {
            let mut factors = HostBatch::<T>::copy_of(a, &transposed(a)?)?;
            each_matrix(a, factors.runs().zip(order.runs()), |(columns, order)| {
                let swaps = dense::lu::factorize(columns, height)?;
                swaps.into_iter().enumerate().for_each(|(row, other)| order.swap(row, other));
                match self.must_be_invertible {
                    true => dense::lu::expect_invertible(columns, height),
                    false => Ok(()),
                }
            })?;
            factors.into_tensor(a.dtype())?
        });
        Ok(Some([transposed(&by_columns)?, order.into_tensor(DType::I64)?].into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let (factors, order) = (forward.output(0)?, forward.output(1)?);
        Ok(Some(Derivative::new().pushforward(move |tangents| {
            let push = |da: &Tensor| push_forward(&factors, &reordered(da, &order)?);
            Ok(vec![tangents[0].as_ref().map(push).transpose()?, None])
        })))
    }
}

/// Returns the rows of `x` in the order that [`Lu`] gave.
pub(crate) fn reordered(x: &Tensor, order: &Tensor) -> Result<Tensor> {
    x.gather(-2, &order.unsqueeze(-1)?.broadcast_to(x.dims())?)
}

/// Undoes [`reordered`].
pub(crate) fn restored(x: &Tensor, order: &Tensor) -> Result<Tensor> {
    x.scatter(-2, &order.unsqueeze(-1)?.broadcast_to(x.dims())?, x.dim(-2)?)
}

/// Returns the factors' tangent, from that of their product.
fn push_forward(factors: &Tensor, da: &Tensor) -> Result<Tensor> {
    let (_, rows, columns) = matrix_dims(factors)?;
    let size = rows.min(columns);
    let leading = |x: &Tensor| x.slice(-2, ..size)?.slice(-1, ..size);
    let square = leading(factors)?;
    // This is L⁻¹ dL + dU U⁻¹, whose two terms lie in different triangles.
    let both = Upper.solve_on_the_right(&square, &UnitLower.solve(&square, &leading(da)?)?)?;
    let lower = UnitLower.of(&both)?;
    let dl = (UnitLower.of(&square)?.matmul(&lower) + &lower)?;
    let du = Upper.of(&both)?.matmul(&Upper.of(&square)?)?;
    if rows >= columns {
        let below = (da.slice(-2, size..)? - factors.slice(-2, size..)?.matmul(&du))?;
        concat([(dl + du)?, Upper.solve_on_the_right(&square, &below)?], -2)
    } else {
        let beside = (da.slice(-1, size..)? - dl.matmul(&factors.slice(-1, size..)?))?;
        concat([(dl + du)?, UnitLower.solve(&square, &beside)?], -1)
    }
}
