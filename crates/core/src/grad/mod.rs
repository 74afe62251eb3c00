//! Reverse-mode differentiation of any closure over tensors.

mod tape;

use std::sync::Arc;

use crate::adapt::{self, Role};
use crate::context::with_paths;
use crate::error::{InOp, ensure};
use crate::{Adapt, Result, Tensor};
use tape::Tape;

/// The gradient of `function` at `at`, which may be a tensor, a tuple, a model or any other
/// [`Adapt`] value. The gradient has the same type.
///
/// The function must return one float. Leaves that aren't parameters, or that it doesn't depend on,
/// get zeros. Calls nest, which gives higher derivatives:
///
/// ```
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![3.0f32], [])?;
/// let second = grad(&x, |x| grad(x, |x| x * x * x))?;
/// assert_eq!(second.item::<f32>()?, 18.0);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn grad<T: Adapt>(at: &T, function: impl FnOnce(&T) -> Result<Tensor>) -> Result<T> {
    Ok(value_and_grad(at, function)?.1)
}

/// The value of `function` and its [`grad`], from one evaluation.
///
/// The model that `function` is lent shares its running state with `at`, so batch norm updates it.
#[track_caller]
pub fn value_and_grad<T: Adapt>(
    at: &T,
    function: impl FnOnce(&T) -> Result<Tensor>,
) -> Result<(Tensor, T)> {
    let tape = Arc::new(Tape::default());
    let lent = adapt::lend(at, &mut |leaf| {
        let tensor = leaf.tensor();
        Ok(if leaf.role() == Role::Parameter { tape.watch(tensor) } else { tensor.clone() })
    })?;
    let output = tape.record(|| with_paths(&lent, || function(&lent)))?;
    let value = tape.forget(&output);
    check_scalar(&value).in_op("grad", &[&value])?;
    let gradients = tape.pull_back(output, value.full_like(1)?)?;
    let line = crate::context::caller();
    Ok((
        value,
        crate::context::attributed_to(line, || lent.adapt(|leaf| gradients.at(leaf.tensor())))?,
    ))
}

fn check_scalar(value: &Tensor) -> Result<()> {
    ensure!(
        value.len() == 1,
        Invalid,
        "the function must return one number; sum or average its result"
    );
    value.expect_float()
}

/// The gradient at `at` of `function`, given the gradient at its result.
pub(crate) fn pull_back(
    at: &Tensor,
    at_output: &Tensor,
    function: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let tape = Arc::new(Tape::default());
    let watched = tape.watch(at);
    let output = tape.record(|| function(&watched))?;
    tape.pull_back(output, at_output.clone())?.at(&watched)
}
