//! Square systems, and the inverse.

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::{Result, Tensor};

use crate::Triangle::{UnitLower, Upper};
use crate::diagonal::diagonal_mask;
use crate::host::{on_host, op_named, square_dims};
use crate::lu::{Lu, reordered, restored};
use crate::system::{batch_solver, holds_vectors, solve_with};
use crate::transposed;

/// Solves `a × x = b`. It is an error if `a` is singular, or if a pivot is only rounding error.
///
/// `b` is `[…, n, k]`, and the batches broadcast. It may also be one vector, or exactly one for each
/// matrix, and `x` is then like it.
#[track_caller]
pub fn solve(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let [x] = on_host("solve", [a, b], |[a, b]| {
        Ok([solve_with(a, b, holds_vectors(a, b), &solve_matrices)?])
    })?;
    Ok(x)
}

/// Returns the inverse, with the errors of [`solve`]. To apply it to something, `solve` is faster and more
/// accurate.
#[track_caller]
pub fn inv(a: &Tensor) -> Result<Tensor> {
    let [inverse] = on_host("inv", [a], |[a]| {
        let (_, size) = square_dims(a)?;
        let identity = diagonal_mask(size, size)?.cast(a.dtype())?;
        Ok([solve_matrices(a, &identity.broadcast_to(a.dims())?)?])
    })?;
    Ok(inverse)
}

fn solve_matrices(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    square_dims(a)?;
    let lu = Lu { must_be_invertible: true };
    let [factors, order] = apply(&lu, &[&a.stop_gradient()?])?.array()?;
    apply(&LuSolve { is_transposed: false }, &[a, &factors, &order, b])?.one()
}

/// Takes a matrix, the two results of its [`Lu`], and a right-hand side.
///
/// Its value comes from the factors, but its derivative goes to the matrix. So every derivative reuses
/// the one factorisation. It mustn't have a decomposition, since that would lose the matrix.
#[derive(Clone, Copy, Debug, Hash)]
struct LuSolve {
    /// Whether it solves `aᵀ × x = b`.
    is_transposed: bool,
}

impl Op for LuSolve {
    op_named!("solve", batch_solver);

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [_, _, _, b] = exactly(inputs)?;
        Ok(Spec::like(b).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [_, factors, order, b] = exactly(inputs)?;
        let x = if self.is_transposed {
            let halfway = Upper.solve_transposed(factors, b)?;
            restored(&UnitLower.solve_transposed(factors, &halfway)?, order)?
        } else {
            Upper.solve(factors, &UnitLower.solve(factors, &reordered(b, order)?)?)?
        };
        Ok(Some(x.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([a, factors, order, _], is_transposed) = (forward.inputs()?, self.is_transposed);
        let x = forward.wants(0).then(|| forward.output(0)).transpose()?;
        Ok(Some(Derivative::dense(forward, move |dx| {
            let adjoint = Self { is_transposed: !is_transposed };
            let db = apply(&adjoint, &[&a, &factors, &order, &dx[0]])?.one()?;
            let da = x.as_ref().map(|x| {
                let (left, right) = if is_transposed { (x, &db) } else { (&db, x) };
                (-left)?.matmul(&transposed(right)?)
            });
            Ok(vec![da.transpose()?, None, None, Some(db)])
        })?))
    }
}
