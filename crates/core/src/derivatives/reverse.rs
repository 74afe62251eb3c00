//! Reverse mode: gradients, and products of a vector with the Jacobian.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::outside_use::call_with_lent;
use super::tape::{Edge, Tape, elements_behind};
use super::unused;
use crate::adapt::{Leaf, Role};
use crate::context::{attributed_to, caller};
use crate::error::{InOp, ensure};
use crate::op::{Spec, function};
use crate::{Adapt, Result, Tensor};

/// The gradient of `function` at `at`, which may be a tensor, a tuple, a model or any other
/// [`Adapt`] value. The gradient has the same type.
///
/// The function must return one float. Leaves that aren't parameters, or that it doesn't depend on,
/// get zeros, and an optimiser leaves those [unused](Tensor::is_unused_gradient) parameters alone.
///
/// It must use the argument that it is lent, so give both one name, as in `grad(&net, |net| …)`. Whatever
/// else it reads is a constant. It is an error if its result depends on the parameters of `at` itself: to
/// use those as constants, take a clone, or pass what they give through [`Tensor::stop_gradient`].
///
/// Calls nest, which gives higher derivatives:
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
    let (value, pullback) = vjp(at, function)?;
    check_scalar(&value).in_op("grad", &[&value])?;
    let gradient = pullback.apply_once(&value.full_like(1)?)?;
    Ok((value, gradient))
}

fn check_scalar(value: &Tensor) -> Result<()> {
    ensure!(
        value.count().must_equal(1),
        Invalid,
        "the function must return one number; sum or average its result"
    );
    value.expect_float()
}

/// Returns the value of `function`, which may be any [`Adapt`] value, and its pullback. The
/// pullback maps a gradient with respect to that value to the gradient with respect to `at`.
///
/// ```
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0f32, 2.0], [2])?;
/// let (squares, pullback) = overdub::vjp(&x, |x| x * x)?;
/// assert_eq!(pullback.apply(&squares)?.to_vec::<f32>()?, [2.0, 16.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn vjp<T: Adapt, U: Adapt>(
    at: &T,
    function: impl FnOnce(&T) -> Result<U>,
) -> Result<(U, Pullback<T, U>)> {
    let tape = Tape::new();
    let (recorder, line) = (Arc::clone(&tape), caller());
    let is_watched = move |x: &Tensor| recorder.has(x);
    let watch = |leaf: Leaf<'_>| Ok(tape.watch(leaf.tensor()));
    let (output, lent) = tape.record(|| call_with_lent(at, line, watch, is_watched, function))?;
    let edge = |(path, y): (String, Tensor)| Some((path, (Spec::like(&y), tape.edge(&y)?)));
    let outputs = output.tensors()?.into_iter().filter_map(edge).collect();
    let value = output.adapt(|leaf| Ok(tape.forget(leaf.tensor())))?;
    Ok((value, Pullback { tape, lent, outputs, value: PhantomData }))
}

/// The backward pass of a function from `T` to `U`, which [`vjp`] returns. It holds the activations.
pub struct Pullback<T, U> {
    tape: Arc<Tape>,
    lent: T,
    outputs: Results,
    value: PhantomData<fn(&U)>,
}

impl<T, U> fmt::Debug for Pullback<T, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pullback").finish_non_exhaustive()
    }
}

/// The results that depend on a parameter, by path.
type Results = BTreeMap<String, (Spec, Edge)>;

impl<T: Adapt, U: Adapt> Pullback<T, U> {
    /// Returns the gradient with respect to the function's argument, given the gradient with
    /// respect to its value.
    #[track_caller]
    pub fn apply(&self, at_value: &U) -> Result<T> {
        self.run(self.outputs.clone(), at_value)
    }

    /// Like [`apply`](Self::apply), but frees each activation as soon as it has been used.
    #[track_caller]
    pub fn apply_once(mut self, at_value: &U) -> Result<T> {
        let outputs = std::mem::take(&mut self.outputs);
        self.run(outputs, at_value)
    }

    /// The most elements that the gradients of one backward pass can have in all.
    pub(super) fn elements(&self) -> usize {
        elements_behind(self.outputs.values().map(|(_, edge)| edge))
    }

    #[track_caller]
    fn run(&self, outputs: Results, at_value: &U) -> Result<T> {
        let mut seeds = at_value.tensors()?;
        let seed = |(path, (spec, edge)): (String, (Spec, Edge))| {
            Ok((edge, spec.matching(&path, seeds.remove(&path))?))
        };
        let seeds = function("vjp", &[], || outputs.into_iter().map(seed).collect())?;
        let gradients = self.tape.pull_back(seeds)?;
        attributed_to(caller(), || {
            self.lent.adapt(|leaf| match gradients.at(leaf.tensor()) {
                Some(gradient) => Ok(gradient),
                None if leaf.role() == Role::Parameter => {
                    unused::gradient(&Spec::like(leaf.tensor()))
                }
                None => leaf.tensor().full_like(0),
            })
        })
    }
}

/// Returns the gradient of `function` with respect to `at`, given the gradient at its result.
pub(crate) fn pull_back<T: Adapt>(
    at: &T,
    at_output: &Tensor,
    function: impl FnOnce(&T) -> Result<Tensor>,
) -> Result<T> {
    vjp(at, function)?.1.apply_once(at_output)
}
