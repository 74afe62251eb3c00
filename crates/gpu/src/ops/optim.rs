//! The optimisers' steps, and their check of the gradients.

use overdub_core::op::{AdamStep, InPlace, Op, Outputs, RequireFinite, SgdStep};
use overdub_core::{DType, Error, ErrorKind, Result, Tensor};

use super::{Job, order};
use crate::runtime::Launcher;
use crate::{Value, kernel, select};

pub(super) fn require_finite(op: &RequireFinite, job: Job<'_>) -> Result<Tensor> {
    let values = job.converted(job.inputs[0], DType::F32)?;
    job.launcher.defer(op, &values)?;
    RequireFinite::result(&values)
}

pub(super) fn adam(op: &AdamStep, job: Job<'_>) -> Result<Option<Outputs>> {
    allocating(job, |outputs| run_adam(op, job, outputs))
}

pub(super) fn sgd(op: &SgdStep, job: Job<'_>) -> Result<Option<Outputs>> {
    allocating(job, |outputs| run_sgd(op, job, outputs))
}

/// Whether an optimiser step can run in place. Its weights and state must be unshared and dense,
/// and one kernel must be able to bind all its inputs.
pub(crate) fn accepts_in_place(launcher: &dyn Launcher, job: &InPlace<'_>) -> bool {
    let inputs = Vec::from_iter(job.donated().iter().chain(job.others().iter().copied()));
    let bytes = inputs.iter().map(|x| x.storage().len() * x.dtype().size());
    let bindings: usize = bytes.map(|bytes| launcher.target().pieces(bytes)).sum();
    (job.op().is::<AdamStep>() || job.op().is::<SgdStep>())
        && job.donated().iter().all(|x| !x.storage().is_shared() && order::is_dense(x))
        && bindings < launcher.target().max_bindings
}

/// Runs an optimiser step in place. Each thread reads its elements before it writes them, so the
/// kernels that fill new tensors work here too.
pub(crate) fn run_in_place(launcher: &dyn Launcher, in_place: &InPlace<'_>) -> Result<()> {
    let (op, state) = (in_place.op(), in_place.donated());
    let inputs = &Vec::from_iter(state.iter().chain(in_place.others().iter().copied()));
    let job = |name| Job { launcher, name, inputs, specs: in_place.specs() };
    match (op.downcast_ref(), op.downcast_ref()) {
        (Some(adam), _) => run_adam(adam, job("adam_step"), state),
        (_, Some(sgd)) => run_sgd(sgd, job("sgd_step"), state),
        _ => Err(Error::new(ErrorKind::Unsupported, "it has no kernel that runs in place")),
    }
}

fn allocating(job: Job<'_>, run: impl FnOnce(&[Tensor]) -> Result<()>) -> Result<Option<Outputs>> {
    if !job.fits() {
        return Ok(None);
    }
    let outputs =
        (0..job.specs.len()).map(|index| job.output(index)).collect::<Result<Outputs>>()?;
    run(&outputs)?;
    Ok(Some(outputs))
}

#[kernel(crate = "crate")]
fn run_adam(op: &AdamStep, job: Job<'_>, outputs: &[Tensor]) -> Result<()> {
    let ([first, second], [log_first, log_second]) = (op.betas, op.log_betas());
    step(job, outputs, |x| {
        let [weights, mean, square, gradient, rate] = [x[0], x[1], x[2], x[3], x[4]];
        let step = x[5].cast(super::wide(outputs[0].dtype()));
        let mean_correction = -(step * log_first).exp_m1();
        let square_correction = -(step * log_second).exp_m1();
        let mean = mean * first + gradient * (1 - first);
        let square = square * second + gradient * (1 - second) * gradient;
        let root = square.sqrt() / square_correction.sqrt() + op.epsilon;
        [weights * (1 - rate * op.decay) - mean * (rate / mean_correction) / root, mean, square]
    })
}

fn run_sgd(op: &SgdStep, job: Job<'_>, outputs: &[Tensor]) -> Result<()> {
    if op.donated() == 1 { run_descent(job, outputs) } else { run_momentum(op, job, outputs) }
}

#[kernel(crate = "crate")]
fn run_descent(job: Job<'_>, outputs: &[Tensor]) -> Result<()> {
    step(job, outputs, |x| {
        let [weights, gradient, rate] = [x[0], x[1], x[2]];
        [weights - gradient * rate]
    })
}

#[kernel(crate = "crate")]
fn run_momentum(op: &SgdStep, job: Job<'_>, outputs: &[Tensor]) -> Result<()> {
    step(job, outputs, |x| {
        let [weights, velocity, gradient, rate] = [x[0], x[1], x[2], x[3]];
        let velocity = gradient + velocity * op.momentum;
        let direction = if op.nesterov { gradient + velocity * op.momentum } else { velocity };
        [weights - direction * rate, velocity]
    })
}

/// Fills `outputs` with the update. If the last input is a condition and it is false, they get the
/// old values from the first inputs.
fn step<const N: usize>(
    job: Job<'_>,
    outputs: &[Tensor],
    update: impl Fn(&[Value]) -> [Value; N],
) -> Result<()> {
    let condition = job.inputs.iter().position(|x| x.dtype() == DType::Bool);
    job.map_into(std::array::from_fn(|index| &outputs[index]), job.inputs, |x| {
        let new = update(x);
        let Some(condition) = condition else { return new };
        std::array::from_fn::<_, N, _>(|index| select(x[condition], new[index], x[index]))
    })
}
