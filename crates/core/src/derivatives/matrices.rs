//! Whole Jacobians and Hessians, and products with a Hessian.

use super::{grad, jvp, vjp};
use crate::context::{attributed_to, caller};
use crate::ops::stack;
use crate::{Adapt, Result, Tensor};

/// The derivative of each element of the result. For a result of shape `A`, a tensor of shape `B`
/// in `at` gets one of shape `A` followed by `B`. It takes one backward pass for each element.
///
/// ```
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0f32, 2.0], [2])?;
/// assert_eq!(overdub::jacobian(&x, |x| x * x)?.to_vec::<f32>()?, [2.0, 0.0, 0.0, 4.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn jacobian<T: Adapt>(at: &T, function: impl FnOnce(&T) -> Result<Tensor>) -> Result<T> {
    let (y, pullback) = vjp(at, function)?;
    attributed_to(caller(), || {
        let positions = Tensor::arange(y.len())?.reshape(y.shape())?.to(y.device())?;
        let row = |i: usize| pullback.apply(&positions.eq(i as i64)?.cast(y.dtype())?)?.tensors();
        let rows = (0..y.len()).map(row).collect::<Result<Vec<_>>>()?;
        at.adapt(|leaf| {
            let shape = [y.shape(), leaf.tensor().shape()].concat();
            match Vec::from_iter(rows.iter().map(|row| &row[leaf.path()])) {
                rows if rows.is_empty() => leaf.tensor().scalar(0)?.broadcast_to(shape),
                rows => stack(rows, 0)?.reshape(shape),
            }
        })
    })
}

/// Returns the second derivatives of a function that returns one float. The result's shape is the
/// shape of `at` followed by that shape again.
#[track_caller]
pub fn hessian(at: &Tensor, function: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    jacobian(at, |x| grad(x, function))
}

/// The Hessian of `function` times `direction`, for the cost of a few gradients. Like a gradient, it
/// has the type of `at`.
#[track_caller]
pub fn hvp<T: Adapt>(
    at: &T,
    direction: &T,
    function: impl FnOnce(&T) -> Result<Tensor>,
) -> Result<T> {
    Ok(jvp(at, direction, |x| grad(x, function))?.1)
}
