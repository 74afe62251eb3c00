//! Fourier transforms.

use overdub_kernels::Float;
use overdub_kernels::fourier::{self, Frames, Kind, Transform};

use super::memory::{Unwritten, dense, row_major};
use crate::Result;
use crate::backend::Task;
use crate::op::{Fourier, Outputs, ShortTimeFourier};

pub(super) fn whole<T: Float>(op: &Fourier, task: &mut Task<'_>) -> Result<Outputs> {
    let kind = match (op.is_inverse, op.is_real) {
        (false, false) => Kind::Forward,
        (true, false) => Kind::Inverse,
        (false, true) => Kind::RealForward,
        (true, true) => Kind::RealInverse,
    };
    let length = op.length.pinned();
    let transform = Transform { kind, length, scale: (length as f64).powf(-op.divisor_exponent()) };
    run::<T>(task, Frames { signal_len: transform.sizes()[0], hop: 1 }, transform)
}

pub(super) fn short_time<T: Float>(op: &ShortTimeFourier, task: &mut Task<'_>) -> Result<Outputs> {
    let (signal_len, length) = (task.inputs()[0].size(-1)?, task.inputs()[1].len());
    let kind = if op.is_power { Kind::Power } else { Kind::RealForward };
    run::<T>(task, Frames { signal_len, hop: op.hop }, Transform { kind, length, scale: 1.0 })
}

/// Transforms the task's first input. A second one is the window.
fn run<T: Float>(task: &mut Task<'_>, frames: Frames, transform: Transform) -> Result<Outputs> {
    let (inputs, order) = (task.inputs(), row_major(task.specs()[0].shape().len()));
    let signals = dense::<T>(inputs[0], &row_major(inputs[0].rank()))?;
    let window = inputs.get(1).map(|window| dense::<T>(window, &[0])).transpose()?;
    Unwritten::new(task, 0, &order)?
        .write(|out| fourier::transform(&signals, frames, window.as_deref(), transform, out))
}
