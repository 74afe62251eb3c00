//! Derivatives of any closure over tensors. Each is a context, so they nest in any order.

mod forward;
mod matrices;
mod recompute;
mod reverse;
mod tape;

pub use forward::jvp;
pub use matrices::{hessian, hvp, jacobian};
pub use recompute::recompute;
pub(crate) use reverse::pull_back;
pub use reverse::{Pullback, grad, value_and_grad, vjp};

use crate::adapt::{self, Leaf, Role};
use crate::context::Call;
use crate::op::Outputs;
use crate::{Adapt, Error, ErrorKind, Result, Tensor};

/// The model that a derivative lends to its closure: `track` replaces each parameter.
fn lend<T: Adapt>(at: &T, mut track: impl FnMut(Leaf<'_>) -> Result<Tensor>) -> Result<T> {
    adapt::lend(at, |leaf| match leaf.role() {
        Role::Parameter => track(leaf),
        _ => Ok(leaf.tensor().clone()),
    })
}

/// What a derivative does with an op that has no rule.
fn through_parts(call: Call<'_>) -> Result<Outputs> {
    let message = "it has no derivative rule, and no parts to get one from";
    call.decompose()?.ok_or_else(|| Error::new(ErrorKind::Unsupported, message))
}
