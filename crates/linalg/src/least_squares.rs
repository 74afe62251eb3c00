//! The pseudo-inverse, least squares and rank, which all drop the same negligible singular values.

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::{DType, Result, Tensor};

use crate::host::{epsilon, matrix_dims, on_host, op_named};
use crate::system::{holds_vectors, solve_with};
use crate::{svd, svdvals, transposed};

/// Returns the Moore–Penrose pseudo-inverse. Its derivative is for changes that keep the
/// [rank](matrix_rank).
#[track_caller]
pub fn pinv(a: &Tensor) -> Result<Tensor> {
    let [inverse] = on_host("pinv", [a], |[a]| apply(&PseudoInverse, &[a])?.array())?;
    Ok(inverse)
}

/// Returns the `x` that minimises `‖a × x - b‖`. If several do, because the [rank](matrix_rank) of `a` is
/// less than its width, it is the shortest.
///
/// `b` has the shapes that [`solve`](crate::solve) takes.
#[track_caller]
pub fn lstsq(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let [x] = on_host("lstsq", [a, b], |[a, b]| {
        Ok([solve_with(a, b, holds_vectors(a, b), &|a, b| pinv(a)?.matmul(b))?])
    })?;
    Ok(x)
}

/// Counts the singular values that are more than rounding error, as `i64`.
///
/// In `f64` they must exceed the largest times `ε × max(m, n)`, as in PyTorch. An `f32` matrix is decomposed
/// in `f64`, so its factor is only `ε × min(m, n)`, and adding rows doesn't lower its rank.
#[track_caller]
pub fn matrix_rank(a: &Tensor) -> Result<Tensor> {
    let [rank] = on_host("matrix_rank", [a], |[a]| {
        Ok([are_significant(&svdvals(&a.stop_gradient()?)?, a)?.sum(-1)?])
    })?;
    Ok(rank)
}

/// Returns which singular values of `a` count towards its rank.
fn are_significant(s: &Tensor, a: &Tensor) -> Result<Tensor> {
    let (_, rows, columns) = matrix_dims(a)?;
    let largest = s.slice(-1, ..rows.min(columns).min(1))?;
    let from_storage = ((&largest * epsilon(a.dtype()))? * rows.min(columns))?;
    let from_arithmetic = ((largest * f64::EPSILON)? * rows.max(columns))?;
    s.gt(from_storage.maximum(from_arithmetic))
}

#[derive(Clone, Copy, Debug, Hash)]
struct PseudoInverse;

impl Op for PseudoInverse {
    op_named!("pinv");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a] = exactly(inputs)?;
        let (batch, rows, columns) = matrix_dims(a)?;
        Ok(Spec::sized(&[batch, &[columns, rows]].concat(), a).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a] = exactly(inputs)?;
        let (u, s, vh) = svd(&a.cast(DType::F64)?)?;
        let reciprocals = are_significant(&s, a)?.select(&(1.0 / &s)?, 0)?;
        let v = (transposed(&vh)? * reciprocals.unsqueeze(-2))?;
        Ok(Some(v.matmul(&transposed(&u)?)?.cast(a.dtype())?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([a], inverse) = (forward.inputs()?, forward.output(0)?);
        Ok(Some(Derivative::new().input(0, move |dy| match a.dim(-2)? >= a.dim(-1)? {
            true => pull_back(&a, &inverse, dy),
            false => {
                transposed(&pull_back(&transposed(&a)?, &transposed(&inverse)?, &transposed(dy)?)?)
            }
        })))
    }
}

/// Golub and Pereyra's formula, `-Pᵀ dP Pᵀ + (I - A P) dPᵀ P Pᵀ + Pᵀ P dPᵀ (I - P A)`. The products are
/// grouped so that none is larger than a tall `a`.
fn pull_back(a: &Tensor, p: &Tensor, dp: &Tensor) -> Result<Tensor> {
    let (p_transposed, inner) = (transposed(p)?, dp.matmul(&transposed(p)?)?);
    let columns = transposed(dp)?.matmul(&p.matmul(&p_transposed)?)?;
    let rows = p_transposed.matmul(&transposed(&inner)?)?;
    let outside_columns = (&columns - a.matmul(&p.matmul(&columns)?))?;
    let outside_rows = (&rows - rows.matmul(&p.matmul(a)?))?;
    (outside_columns + outside_rows)? - p_transposed.matmul(&inner)
}
