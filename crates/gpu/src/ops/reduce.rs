//! Reductions and softmax.

use overdub_core::op::{Extreme, Locate, LogSumExp, Reduce, Reduction, Softmax, SoftmaxGrad, Spec};
use overdub_core::{DType, Result};

use super::builder::Builder;
use super::circuit::Wire;
use super::elementwise::without_nan;
use super::fold::Fold;
use super::wide;
use crate::{Value, kernel, select};

/// Runs a fold whose one result is the op's.
fn only_result(
    builder: &mut Builder<'_>,
    x: &[Wire],
    axes: &[usize],
    fold: Fold,
    spec: &Spec,
) -> Result<Vec<Wire>> {
    let folded = builder.fold(x, axes, &fold)?;
    Ok(vec![builder.result(folded[0], spec)?])
}

pub(super) fn has_fold(op: &Reduce) -> bool {
    matches!(op.reduction, Reduction::Sum | Reduction::Max | Reduction::Min)
}

pub(super) fn reduce(
    op: &Reduce,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let dtype = wide(builder.circuit.dtype(x[0]));
    let fold = match op.reduction {
        Reduction::Sum => Fold::sums::<1>(dtype),
        other => Fold::extreme(dtype, other == Reduction::Max),
    };
    only_result(
        builder,
        x,
        &op.axes,
        fold.giving([specs[0].dtype()], |state| [state[0]]),
        &specs[0],
    )
}

/// Picks one of two `[value, position]` pairs. A NaN wins, then the better value, and on a tie the
/// earlier position.
#[kernel(crate = "crate")]
fn winner([a, i]: [Value; 2], [b, j]: [Value; 2], is_max: bool) -> [Value; 2] {
    let [a_is_nan, b_is_nan] = [a, b].map(Value::is_no_number);
    let is_better = (if is_max { b > a } else { b < a }) | b_is_nan & !a_is_nan;
    let wins = is_better | ((a == b) | a_is_nan & b_is_nan) & (j < i);
    [select(wins, b, a), select(wins, j, i)]
}

pub(super) fn locate(
    op: &Locate,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let (dtype, is_max) = (wide(builder.circuit.dtype(x[0])), op.extreme == Extreme::Max);
    let worst = if is_max { f64::NEG_INFINITY } else { f64::INFINITY };
    let fold =
        Fold::new([(dtype, worst), (DType::I32, f64::INFINITY)], move |a, b| winner(a, b, is_max));
    let operands = [x[0], builder.position(op.axis)?];
    only_result(
        builder,
        &operands,
        &[op.axis],
        fold.giving([specs[0].dtype()], |state| [state[1]]),
        &specs[0],
    )
}

/// Returns `Σ exp(x - largest) - 1` from a state of [`Fold::exponentials`]. It is NaN unless the
/// largest is finite.
#[kernel(crate = "crate")]
pub(super) fn excess(state: &[Value]) -> Value {
    select(state[0].abs() < f64::INFINITY, state[1], f64::NAN)
}

/// Returns softmax's fold, and its function of an element and that fold's results.
#[kernel(crate = "crate")]
fn softmax_parts(dtype: DType, is_log: bool) -> (Fold, fn(&[Value]) -> Value) {
    let fold = Fold::exponentials(dtype);
    match is_log {
        true => (fold.giving([dtype; 2], |state| [state[0], excess(state).ln_1p()]), |x| {
            x[0] - x[1] - x[2]
        }),
        false => (fold.giving([dtype; 2], |state| [state[0], 1 / (1 + excess(state))]), |x| {
            (x[0] - x[1]).exp() * x[2]
        }),
    }
}

pub(super) fn softmax(
    op: &Softmax,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let (fold, share) = softmax_parts(wide(specs[0].dtype()), op.log);
    let statistics = builder.fold_along(x, op.axis, &fold)?;
    Ok(vec![builder.circuit.computed(specs[0].dtype(), &[x, &statistics].concat(), share)])
}

/// Returns the fold of softmax's gradient, and its function of a result, the gradient there, and that
/// fold's sum.
#[kernel(crate = "crate")]
fn softmax_grad_parts(dtype: DType, is_log: bool) -> (Fold, fn(&[Value]) -> Value) {
    let sum = Fold::sums::<1>(dtype);
    match is_log {
        true => (sum.of(|x| [x[1]]), |x| without_nan(x[1] - x[0].exp() * x[2], x[1])),
        false => (sum.of(|x| [x[0] * x[1]]), |x| without_nan((x[1] - x[2]) * x[0], x[1])),
    }
}

pub(super) fn softmax_grad(
    SoftmaxGrad { softmax, .. }: &SoftmaxGrad,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let (fold, at_input) = softmax_grad_parts(wide(specs[0].dtype()), softmax.log);
    let sum = builder.fold_along(x, softmax.axis, &fold)?;
    Ok(vec![builder.circuit.computed(specs[0].dtype(), &[x, &sum].concat(), at_input)])
}

/// Finishes a log-sum-exp. If the largest element is infinite or NaN, it is the result.
#[kernel(crate = "crate")]
fn log_of_total(state: &[Value]) -> [Value; 1] {
    [select(state[0].abs() < f64::INFINITY, state[0] + state[1].ln_1p(), state[0])]
}

pub(super) fn log_sum_exp(
    op: &LogSumExp,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let dtype = specs[0].dtype();
    only_result(
        builder,
        x,
        &op.axes,
        Fold::exponentials(wide(dtype)).giving([dtype], log_of_total),
        &specs[0],
    )
}
