//! An optimiser's updates, into new memory or over the old.

use overdub_kernels::{Float, optim as kernels};

use super::memory::{Unwritten, data, data_mut, dense, elements, is_writable};
use crate::backend::Task;
use crate::layout::Dims;
use crate::op::{AdamStep, InPlace, Outputs, SgdStep};
use crate::{DType, Result, Tensor};

/// The weights and optimiser state, as a kernel takes them. If `old` is `None`, the kernel updates
/// `new` in place.
struct Arrays<'a, T, const N: usize> {
    gradient: &'a [T],
    old: Option<[&'a [T]; N]>,
    new: [&'a mut [T]; N],
}

pub(super) fn adam<T: Float>(op: &AdamStep, task: &mut Task<'_>) -> Result<Outputs> {
    allocating(task, |arrays, scalars| run_adam::<T>(op, arrays, scalars))
}

pub(super) fn adam_in_place<T: Float>(op: &AdamStep, job: &mut InPlace<'_>) -> Result<()> {
    overwriting(job, |arrays, scalars| run_adam::<T>(op, arrays, scalars))
}

pub(super) fn sgd<T: Float>(op: &SgdStep, task: &mut Task<'_>) -> Result<Outputs> {
    match op.momentum {
        0.0 => allocating(task, run_descent::<T>),
        _ => allocating(task, |arrays, scalars| run_momentum::<T>(op, arrays, scalars)),
    }
}

pub(super) fn sgd_in_place<T: Float>(op: &SgdStep, job: &mut InPlace<'_>) -> Result<()> {
    match op.momentum {
        0.0 => overwriting(job, run_descent::<T>),
        _ => overwriting(job, |arrays, scalars| run_momentum::<T>(op, arrays, scalars)),
    }
}

fn run_adam<T: Float>(op: &AdamStep, arrays: Arrays<'_, T, 3>, scalars: &[&Tensor]) -> Result<()> {
    let (rate, step) = (number(scalars[0])?, number(scalars[1])?);
    let [mean_correction, square_correction] = op.betas.map(|beta| 1.0 - beta.powf(step));
    let coefficients = kernels::Adam {
        betas: op.betas,
        rate: rate * square_correction.sqrt() / mean_correction,
        epsilon: op.epsilon * square_correction.sqrt(),
        shrink: 1.0 - rate * op.decay,
    };
    Ok(kernels::adam(coefficients, arrays.gradient, arrays.old, arrays.new)?)
}

fn run_momentum<T: Float>(
    op: &SgdStep,
    arrays: Arrays<'_, T, 2>,
    scalars: &[&Tensor],
) -> Result<()> {
    let (rate, Arrays { gradient, old, new }) = (number(scalars[0])?, arrays);
    Ok(kernels::sgd(op.momentum, op.nesterov, rate, gradient, old, new)?)
}

fn run_descent<T: Float>(arrays: Arrays<'_, T, 1>, scalars: &[&Tensor]) -> Result<()> {
    Ok(kernels::descend(number(scalars[0])?, arrays.gradient, arrays.old, arrays.new)?)
}

fn number(scalar: &Tensor) -> Result<f64> {
    Ok(match scalar.dtype() {
        DType::F32 => data::<f32>(scalar)?[0].into(),
        DType::F64 => data::<f64>(scalar)?[0],
        _ => data::<i32>(scalar)?[0].into(),
    })
}

/// Whether the inputs end with a condition that is false.
fn is_skipped(inputs: &[&Tensor]) -> Result<bool> {
    match inputs.last() {
        Some(last) if last.dtype() == DType::Bool => Ok(data::<u8>(last)?[0] == 0),
        _ => Ok(false),
    }
}

/// Returns the axis order of the results, which is the gradient's unless that is broadcast. From
/// the second step on nothing is then rearranged, and the weights have the layout that the kernels
/// which made the gradient prefer.
fn storage_order(weights: &Tensor, gradient: &Tensor) -> Dims {
    if gradient.layout().repeats() { weights } else { gradient }.layout().order()
}

fn allocating<T: Float, const N: usize>(
    task: &mut Task<'_>,
    kernel: impl FnOnce(Arrays<'_, T, N>, &[&Tensor]) -> Result<()>,
) -> Result<Outputs> {
    let (state, others) = task.inputs().split_at(N);
    if is_skipped(others)? {
        return Ok(state.iter().map(|x| x.bare()).collect());
    }
    let order = storage_order(state[0], others[0]);
    let old = state.iter().map(|x| dense(x, &order)).collect::<Result<Vec<_>>>()?;
    let new = (0..N).map(|index| Unwritten::new(task, index, &order));
    let mut new: [_; N] = new.collect::<Result<Outputs<_>>>()?.array()?;
    let arrays = Arrays {
        gradient: &dense(others[0], &order)?,
        old: Some(std::array::from_fn(|index| &*old[index])),
        new: new.each_mut().map(Unwritten::elements),
    };
    kernel(arrays, &others[1..])?;
    Ok(new.map(Unwritten::finish).into())
}

/// Whether the weights and their state are writable, and already have the layout of the results.
pub(super) fn fits_in_place(job: &InPlace<'_>) -> bool {
    let order = storage_order(&job.donated()[0], job.others()[0]);
    let fits = |x: &Tensor| is_writable(x.storage()) && x.layout().is_dense(order.iter().copied());
    // A sparse gradient is written out now, since that may fail.
    job.donated().iter().all(fits) && elements::<u8>(job.others()[0].storage()).is_ok()
}

fn overwriting<T: Float, const N: usize>(
    job: &mut InPlace<'_>,
    kernel: impl FnOnce(Arrays<'_, T, N>, &[&Tensor]) -> Result<()>,
) -> Result<()> {
    let others = job.others();
    if is_skipped(others)? {
        return Ok(());
    }
    let gradient = dense(others[0], &storage_order(&job.donated()[0], others[0]))?;
    let new = job.donated_mut().iter_mut().map(|x| Ok(&mut data_mut(x)?[..gradient.len()]));
    let new = new.collect::<Result<Outputs<_>>>()?.array()?;
    kernel(Arrays { gradient: &gradient, old: None, new }, &others[1..])
}
