//! The Cholesky factorisation, and solving with its factor.

use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply, exactly};
use overdub_core::ops::concat;
use overdub_core::{Result, Tensor};

use crate::Triangle::Lower;
use crate::host::{HostBatch, each_matrix, on_host, op_named, square_dims, with_element};
use crate::system::solve_with;
use crate::{dense, transposed};

/// Returns the lower triangular `l` for which `l × lᵀ = a`. It is an error if `a` isn't positive
/// definite.
///
/// As in PyTorch, `a` is taken to be symmetric. Only its lower triangle is read, and its gradient is
/// symmetric.
#[track_caller]
pub fn cholesky(a: &Tensor) -> Result<Tensor> {
    let [l] = on_host("cholesky", [a], |[a]| apply(&Cholesky, &[a])?.array())?;
    Ok(l)
}

/// Solves `a × x = b`, given the `l` that [`cholesky`] returned for `a`.
///
/// `b` is `[…, n, k]` or one vector, and the batches broadcast. The matrix comes first, as in every
/// solver here, while `torch.cholesky_solve` has it second.
#[track_caller]
pub fn cholesky_solve(l: &Tensor, b: &Tensor) -> Result<Tensor> {
    let solver = |l: &Tensor, b: &Tensor| Lower.solve_transposed(l, &Lower.solve(l, b)?);
    let [x] = on_host("cholesky_solve", [l, b], |[l, b]| {
        Ok([solve_with(l, b, b.rank() == 1, &solver)?])
    })?;
    Ok(x)
}

#[derive(Clone, Copy, Debug, Hash)]
struct Cholesky;

impl Op for Cholesky {
    op_named!("cholesky");

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a] = exactly(inputs)?;
        square_dims(a)?;
        Ok(Spec::like(a).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a] = exactly(inputs)?;
        let size = a.size(-1)?;
        with_element!(a, T => {
            let mut upper = HostBatch::<T>::copy_of(a, &transposed(a)?)?;
            each_matrix(a, upper.runs(), |matrix| dense::cholesky::factorize(matrix, size))?;
            Ok(Some(transposed(&upper.into_tensor(a.dtype())?)?.into()))
        })
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let l = forward.output(0)?;
        Ok(Some(Derivative::new().input(0, move |dl| pull_back(&l, dl))))
    }
}

/// Returns the symmetric gradient at `l × lᵀ`, from the lower triangle of the gradient at `l`.
///
/// The closed formula takes `2n³` multiplications, many of them by zeros. Following the factorisation's
/// 2×2 blocks backwards takes a fifth of that, so only small blocks use the formula.
fn pull_back(l: &Tensor, dl: &Tensor) -> Result<Tensor> {
    const SMALL: i64 = 96;
    let size = l.dim(-1)?;
    // Both ways are right for any size, so a compiled function needs no guard.
    if size.hint() <= SMALL {
        let product = transposed(l)?.matmul(&dl.tril(0)?)?;
        let symmetric = ((product.tril(0)? + transposed(&product.tril(-1)?)?)? * 0.5)?;
        return Lower.solve_transposed(l, &Lower.solve_on_the_right(l, &symmetric)?);
    }

    let half = size / 2;
    let lower_blocks = |x: &Tensor| -> Result<[Tensor; 3]> {
        let (top, bottom) = (x.slice(-2, ..half)?, x.slice(-2, half..)?);
        Ok([top.slice(-1, ..half)?, bottom.slice(-1, ..half)?, bottom.slice(-1, half..)?])
    };
    let ([l11, l21, l22], [dl11, dl21, dl22]) = (lower_blocks(l)?, lower_blocks(dl)?);
    // The forward pass has l21 = a21 l11⁻ᵀ, and l22 = cholesky(a22 - l21 l21ᵀ).
    let da22 = pull_back(&l22, &dl22)?;
    let da21 = Lower.solve_on_the_right(&l11, &((dl21 * 0.5)? - da22.matmul(&l21))?)?;
    let da12 = transposed(&da21)?;
    let da11 = pull_back(&l11, &(dl11 - da12.matmul(&l21)? * 2.0)?)?;
    concat([concat([da11, da12], -1)?, concat([da21, da22], -1)?], -2)
}
