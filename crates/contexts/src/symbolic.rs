//! Helpers for contexts that run a function on placeholders. A placeholder has no elements, so a
//! function that branches on one, or passes it to a thread without the context, fails instead of
//! giving a misleading answer.

use std::any::Any;

use overdub_core::context::{Call, Outputs};
use overdub_core::op::{ComplexView, Concat, Enlarge, Gather, Op, Split, Transfer, View};
use overdub_core::{Adapt, Error, ErrorKind, Result, Tensor, ensure};

/// What a placeholder stands for, if it is a `T`.
pub(crate) fn meaning<T: Any>(x: &Tensor) -> Option<&T> {
    x.storage().data()
}

/// Returns whether `op` only copies elements of its inputs to its results. A gather counts, since
/// its indices only choose which.
pub(crate) fn only_moves(op: &dyn Op) -> bool {
    op.is::<View>()
        || op.is::<ComplexView>()
        || op.is::<Concat>()
        || op.is::<Split>()
        || op.is::<Gather>()
        || op.is::<Enlarge>()
        || op.is::<Transfer>()
}

/// Sends an op's parts through the context, or refuses it because it has no rule for `what`.
pub(crate) fn through_parts(call: Call<'_>, what: &str) -> Result<Outputs> {
    call.decompose()?.ok_or_else(|| refusal(call, what))
}

/// Builds the error for an op that has no rule for `what`. The message names the op, because an
/// enclosing composite replaces the error's subject.
pub(crate) fn refusal(call: Call<'_>, what: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("`{}` of these inputs has no rule for {what}", call.op().name()),
    )
}

/// Refuses an argument with a complex tensor, which has no order, and so can't be a variable of `what`.
pub(crate) fn expect_real(argument: &impl Adapt, what: &str) -> Result<()> {
    let is_real = argument.tensors()?.values().all(|x| !x.dtype().is_complex());
    ensure!(is_real, DType, "the variables of {what} can't be complex; pass their `view_as_real`");
    Ok(())
}

/// Whether an op's two inputs are the very same placeholder, as in `x * x`.
pub(crate) fn is_square(call: Call<'_>) -> bool {
    matches!(call.inputs(), [a, b] if a.storage().is(b.storage()))
}
