//! Derivatives of any closure over tensors. Each is a context, so they nest in any order.

mod forward;
mod matrices;
mod outside_use;
mod recompute;
mod reverse;
mod tape;
pub(crate) mod unused;

pub use forward::jvp;
pub(crate) use forward::push_forward;
pub use matrices::{hessian, hvp, jacobian};
pub use recompute::recompute;
pub(crate) use reverse::pull_back;
pub use reverse::{Pullback, grad, value_and_grad, vjp};
pub(crate) use tape::backward_rule;

use crate::context::Call;
use crate::op::Outputs;
use crate::{Error, ErrorKind, Result};

/// Differentiates an op that has no derivative rule, by running its decomposition.
fn through_parts(call: Call<'_>) -> Result<Outputs> {
    let message = "it has no derivative rule, and no parts to get one from";
    call.decompose()?.ok_or_else(|| Error::new(ErrorKind::Unsupported, message))
}

/// Whether the op's results stand for real numbers. Any others are constants, and need no derivative.
fn needs_rule(call: &Call<'_>) -> bool {
    call.specs().iter().any(|spec| spec.dtype().is_differentiable()) || call.op().encodes_reals()
}
