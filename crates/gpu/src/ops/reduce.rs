//! Reductions and softmax.

use overdub_core::op::{Extreme, Locate, LogSumExp, Reduce, Reduction, Softmax};
use overdub_core::{DType, Result, Tensor};

use super::elementwise::{maximum, minimum};
use super::fold::Fold;
use super::{Job, wide};
use crate::{Value, constant, kernel, select};

/// Returns the lowest value of `dtype` if `is_low`, and otherwise the highest.
fn bound(dtype: DType, is_low: bool) -> Value {
    // For an integer type, the infinity saturates.
    constant(if is_low { f64::NEG_INFINITY } else { f64::INFINITY }).cast(dtype)
}

fn extreme(job: Job<'_>, axes: &[usize], is_max: bool) -> Result<Tensor> {
    let (dtype, better) = (wide(job.inputs[0].dtype()), if is_max { maximum } else { minimum });
    let fold = Fold {
        dtypes: [dtype],
        start: [bound(dtype, is_max)],
        combine: &|[a], [b]| [better(a, b)],
    };
    job.fold(job.inputs, axes, &|x, _| [x[0].numeric()], fold).map(|[y]| y)
}

pub(super) fn reduce(op: &Reduce, job: Job<'_>) -> Result<Option<Tensor>> {
    let sums = Fold::sums(wide(job.inputs[0].dtype()));
    let y = match op.reduction {
        Reduction::Sum => job.fold(job.inputs, &op.axes, &|x, _| [x[0]], sums).map(|[y]| y),
        Reduction::Max | Reduction::Min => extreme(job, &op.axes, op.reduction == Reduction::Max),
        _ => return Ok(None),
    };
    job.rounded(y?, 0).map(Some)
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

pub(super) fn locate(op: &Locate, job: Job<'_>) -> Result<Tensor> {
    let (dtype, is_max) = (wide(job.inputs[0].dtype()), op.extreme == Extreme::Max);
    let fold = Fold {
        dtypes: [dtype, DType::I32],
        start: [bound(dtype, is_max), constant(i32::MAX)],
        combine: &|a, b| winner(a, b, is_max),
    };
    let [_, places] =
        job.fold(job.inputs, &[op.axis], &|x, place| [x[0].numeric(), place], fold)?;
    job.rounded(places, 0)
}

/// Returns an element's softmax weight as two terms to sum. The maximum's weight of 1 goes in the
/// second, so that it can't round away the small weights in the first.
#[kernel(crate = "crate")]
fn weights(x: &[Value], _: Value) -> [Value; 2] {
    let below = x[0] - x[1];
    [select(below == 0, below, below.exp()), select(below == 0, below.like(1), below.like(0))]
}

#[kernel(crate = "crate")]
fn share(x: &[Value], is_log: bool) -> Value {
    let (below, rest, ones) = (x[0] - x[1], x[2], x[3]);
    if is_log { below - (rest + (ones - 1)).ln_1p() } else { below.exp() / (rest + ones) }
}

pub(super) fn softmax(op: &Softmax, job: Job<'_>) -> Result<Tensor> {
    let (x, top) = (job.inputs[0], extreme(job, &[op.axis], true)?);
    let [rest, ones] = job.fold(&[x, &top], &[op.axis], &weights, Fold::sums(top.dtype()))?;
    job.map_result(&[x, &top, &rest, &ones], |values| share(values, op.log))
}

/// Finishes a log-sum-exp. If the largest element is infinite or NaN, it is the result.
#[kernel(crate = "crate")]
fn log_of_total(x: &[Value]) -> Value {
    let (top, rest, ones) = (x[0], x[1], x[2]);
    select(top.abs() < f64::INFINITY, top + (rest + (ones - 1)).ln_1p(), top)
}

pub(super) fn log_sum_exp(op: &LogSumExp, job: Job<'_>) -> Result<Tensor> {
    let (x, top) = (job.inputs[0], extreme(job, &op.axes, true)?);
    let [rest, ones] = job.fold(&[x, &top], &op.axes, &weights, Fold::sums(top.dtype()))?;
    job.map_result(&[&top, &rest, &ones], log_of_total)
}
