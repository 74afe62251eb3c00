//! A model's parameters as one vector, for solvers and samplers that know only vectors.

use super::Role;
use crate::error::ensure;
use crate::op::function;
use crate::{Adapt, Result, Tensor, ops};

/// The parameters in the order of the traversal. A tied one is listed once.
fn parameters_in_order(model: &impl Adapt) -> Result<Vec<Tensor>> {
    let mut parameters = Vec::new();
    model.adapt(|leaf| {
        if leaf.role() == Role::Parameter {
            parameters.push(leaf.tensor().clone());
        }
        Ok(leaf.tensor().clone())
    })?;
    ensure!(!parameters.is_empty(), Invalid, "the model has no parameters");
    Ok(parameters)
}

/// Joins all that is trained in `model` into one vector, in the order of its fields. The parameters
/// must share one type and one device. Derivatives pass through this and [`from_vector`].
///
/// ```
/// use overdub::adapt::{from_vector, to_vector};
/// use overdub::prelude::*;
///
/// let layer = overdub::nn::Linear::new(2, 1)?;
/// assert_eq!(to_vector(&layer)?.shape(), [3]);
/// let layer = from_vector(&Tensor::from_vec(vec![1.0f32, 2.0, 3.0], [3])?, &layer)?;
/// assert_eq!(layer.weight.to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn to_vector(model: &impl Adapt) -> Result<Tensor> {
    function("to_vector", &[], || {
        let flat = parameters_in_order(model)?.into_iter().map(|x| x.reshape([x.count()]));
        ops::concat(flat.collect::<Result<Vec<_>>>()?, 0)
    })
}

/// Returns a copy of `like` whose parameters come from `vector`, in the order of [`to_vector`].
#[track_caller]
pub fn from_vector<M: Adapt>(vector: &Tensor, like: &M) -> Result<M> {
    function("from_vector", &[vector], || {
        let sizes = Vec::from_iter(parameters_in_order(like)?.iter().map(Tensor::len));
        let total = sizes.iter().fold(0usize, |total, &size| total.saturating_add(size));
        ensure!(vector.shape() == [total], Invalid, "the model takes a vector of {total} numbers");
        let mut pieces = vector.split(0, sizes)?.into_iter();
        like.adapt(|leaf| {
            let (old, path) = (leaf.tensor(), leaf.path());
            let is_parameter = leaf.role() == Role::Parameter;
            let Some(new) = is_parameter.then(|| pieces.next()).flatten() else {
                return Ok(old.clone());
            };
            let is_alike = (new.dtype(), new.device()) == (old.dtype(), old.device());
            ensure!(is_alike, DType, "`{path}` is {old:?}, whose type or device the vector lacks");
            new.reshape(old.dims())
        })
    })
}
