//! The optimisers' steps, and their check of the gradients.

use overdub_core::op::{AdamStep, Op, RequireFinite, SgdStep};
use overdub_core::{DType, Result, Tensor};

use super::circuit::{Circuit, Wire};
use super::fold::Fold;
use super::{Job, wide};
use crate::{Value, kernel, select};

#[kernel(crate = "crate")]
fn is_finite(x: &[Value]) -> [Value; 1] {
    [x[0].abs() < f64::INFINITY]
}

pub(super) fn require_finite(op: &RequireFinite, job: Job<'_>) -> Result<Tensor> {
    let values = job.converted(job.inputs[0], DType::F32)?;
    job.launcher.defer(op, &values)?;
    let all =
        Fold::extreme(DType::I32, false).of(is_finite).giving([DType::Bool], |least| [least[0]]);
    job.conformed(&job.fold(&[&values], &[0], &all)?[0], &job.specs[0])
}

/// Returns the new weights and moments, which aren't yet rounded.
#[kernel(crate = "crate")]
fn adam_update(op: AdamStep, circuit: &mut Circuit, x: &[Wire], dtype: DType) -> Vec<Wire> {
    let ([first, second], [log_first, log_second]) = (op.betas, op.log_betas());
    let [weights, mean, square, gradient, rate, step] = [x[0], x[1], x[2], x[3], x[4], x[5]];
    // These three are the same for every element.
    let stride = circuit
        .computed(dtype, &[rate, step], move |x| x[0] / -(x[1].cast(dtype) * log_first).exp_m1());
    let root_correction = circuit
        .computed(dtype, &[step], move |x| (-(x[0].cast(dtype) * log_second).exp_m1()).sqrt());
    let shrinkage = circuit.computed(dtype, &[rate], move |x| 1 - x[0] * op.decay);

    let mean =
        circuit.computed(dtype, &[mean, gradient], move |x| x[0] * first + x[1] * (1 - first));
    let square = circuit
        .computed(dtype, &[square, gradient], move |x| x[0] * second + x[1] * (1 - second) * x[1]);
    let root = circuit
        .computed(dtype, &[square, root_correction], move |x| x[0].sqrt() / x[1] + op.epsilon);
    let weights = circuit.computed(dtype, &[weights, shrinkage, mean, stride, root], |x| {
        x[0] * x[1] - x[2] * x[3] / x[4]
    });
    [weights, mean, square].to_vec()
}

/// Returns the new weights and any velocity, which aren't yet rounded.
#[kernel(crate = "crate")]
fn sgd_update(op: SgdStep, circuit: &mut Circuit, x: &[Wire], dtype: DType) -> Vec<Wire> {
    let descend = |x: &[Value]| x[0] - x[1] * x[2];
    let carry_on = move |x: &[Value]| x[0] + x[1] * op.momentum;
    match (op.donated(), x) {
        (2, &[weights, velocity, gradient, rate, ..]) => {
            let velocity = circuit.computed(dtype, &[gradient, velocity], carry_on);
            let direction = match op.nesterov {
                true => circuit.computed(dtype, &[gradient, velocity], carry_on),
                false => velocity,
            };
            [circuit.computed(dtype, &[weights, direction, rate], descend), velocity].to_vec()
        }
        _ => [circuit.computed(dtype, &x[..3], descend)].to_vec(),
    }
}

/// Returns a step's results: the `new` values, or its first inputs if its last is a condition that is false.
fn unless_skipped(circuit: &mut Circuit, x: &[Wire], new: Vec<Wire>) -> Vec<Wire> {
    let condition = x.last().copied().filter(|&last| circuit.dtype(last) == DType::Bool);
    let result = |(new, &old)| match condition {
        Some(condition) => circuit
            .computed(circuit.dtype(old), &[condition, new, old], |x| select(x[0], x[1], x[2])),
        None => circuit.computed(circuit.dtype(old), &[new], |x| x[0]),
    };
    new.into_iter().zip(x).map(result).collect()
}

pub(super) fn adam(op: &AdamStep, circuit: &mut Circuit, x: &[Wire]) -> Vec<Wire> {
    let new = adam_update(*op, circuit, x, wide(circuit.dtype(x[0])));
    unless_skipped(circuit, x, new)
}

pub(super) fn sgd(op: &SgdStep, circuit: &mut Circuit, x: &[Wire]) -> Vec<Wire> {
    let new = sgd_update(*op, circuit, x, wide(circuit.dtype(x[0])));
    unless_skipped(circuit, x, new)
}
