//! Whole Jacobians and Hessians, and products with a Hessian.

use super::{grad, jvp, vjp};
use crate::context::{attributed_to, caller};
use crate::ops::concat;
use crate::{Adapt, ErrorKind, Result, Tensor, vmap};

/// The most elements that the gradients of one batched backward pass may have in all. It bounds the
/// memory that a Jacobian takes beyond its result.
const MAX_ELEMENTS: usize = 1 << 25;

/// The derivative of each element of the result. For a result of shape `A`, a tensor of shape `B`
/// in `at` gets one of shape `A` followed by `B`.
///
/// `function` runs once. Its backward pass then runs under [`vmap`], for as many elements at a time
/// as keep its gradients within 2²⁵ elements.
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
    if y.dtype().is_complex() {
        return Err(crate::ops::complex::refusal().in_op("jacobian", &[&y]));
    }
    attributed_to(caller(), || {
        let positions = Tensor::arange(y.len())?.to(y.device())?;
        let grid = positions.reshape(y.shape())?;
        let row =
            |position: &Tensor| pullback.apply(&grid.eq(position)?.cast(y.dtype())?)?.tensors();
        let mut rows_at_once = MAX_ELEMENTS / pullback.elements().max(y.len()).max(1);
        let (mut blocks, mut done) = (Vec::new(), 0);
        while done < y.len() {
            let count = rows_at_once.clamp(1, y.len() - done);
            let block = match count {
                1 => row(&positions.at(0, done)?)?.adapt(|leaf| leaf.tensor().unsqueeze(0)),
                _ => vmap(&positions.slice(0, done..done + count)?, row),
            };
            match block {
                // `vmap` refuses a backward rule that reads its gradient's elements, or has an effect.
                Err(error) if count > 1 && error.kind() == ErrorKind::Context => rows_at_once = 1,
                block => {
                    blocks.push(block?);
                    done += count;
                }
            }
        }
        at.adapt(|leaf| {
            let shape = [y.dims(), leaf.tensor().dims()].concat();
            match Vec::from_iter(blocks.iter().map(|block| &block[leaf.path()])) {
                blocks if blocks.is_empty() => leaf.tensor().scalar(0)?.broadcast_to(shape),
                blocks => concat(blocks, 0)?.reshape(shape),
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
