//! Tests a cuDNN routine on hard inputs before it is trusted.
//!
//! cuDNN doesn't promise what its pooling does with ties and infinities, or how its batch norm fares with a
//! mean far from zero. Where it differs from the CPU, our own kernel runs.

use overdub_core::op::{Op, Outputs, apply};
use overdub_core::{Adapt, DType, Device, ErrorKind, Result, Tensor};

use super::{Dnn, Layout};
use crate::lock;

/// The number of channels in a sample, which is as many as cuDNN's fastest kernels need.
pub(super) const CHANNELS: usize = 8;
/// This tolerance allows for bf16's rounding, but still catches a routine that follows a different
/// rule.
const TOLERANCE: f64 = 0.02;

/// Builds a trial tensor on the CPU. `value` is given each element's channel, and its index within
/// that channel.
pub(super) fn sample(
    shape: &[usize],
    layout: Layout,
    dtype: DType,
    value: impl Fn(usize, usize) -> f64,
) -> Result<Tensor> {
    let (strides, pixels) = (layout.strides(shape), shape[2..].iter().product::<usize>());
    let element = |at: usize| {
        let (image, channel) = (at / strides[0], at / strides[1] % shape[1]);
        value(channel, image * pixels + at / strides[shape.len() - 1] % pixels)
    };
    let len = shape.iter().product();
    let flat = Tensor::from_vec((0..len).map(element).collect(), [len])?.cast(dtype)?;
    flat.storage().clone().into_view(shape, &strides, 0)
}

/// Returns small whole numbers, which every type holds exactly, in a pattern with no short period.
pub(super) fn pattern(channel: usize, number: usize) -> f64 {
    ((number * 7 + number / 11 + channel) % 9) as f64 - 4.0
}

fn agrees(found: &Tensor, expected: &Tensor) -> Result<bool> {
    let values = |x: &Tensor| x.to(&Device::cpu())?.cast(DType::F64)?.to_vec::<f64>();
    let is_near = |(a, b): (f64, f64)| {
        a == b
            || a.is_nan() && b.is_nan()
            || b.is_finite() && (a - b).abs() <= TOLERANCE * (1.0 + b.abs())
    };
    Ok(values(found)?.into_iter().zip(values(expected)?).all(is_near))
}

impl Dnn {
    /// Runs `routine` on the `inputs`, provided that it matches the CPU's results for `op` on each
    /// of the `samples`. The trial runs once for each op, type, rank and layout.
    pub(super) fn if_trusted(
        &self,
        (op, inputs, is_deterministic): (&dyn Op, &[&Tensor], bool),
        samples: impl FnOnce() -> Result<Vec<Vec<Tensor>>>,
        routine: impl Fn(&[&Tensor]) -> Result<Outputs>,
    ) -> Result<Option<Outputs>> {
        let x = inputs[0];
        let key = format!("{:?}", (op, x.dtype(), x.rank(), Layout::of(x), is_deterministic));
        let passes = |sample: Vec<Tensor>| -> Result<bool> {
            let expected = apply(op, &Vec::from_iter(&sample))?;
            let found = routine(&Vec::from_iter(&sample.to(x.device())?))?;
            found.iter().zip(expected.iter()).try_fold(true, |all, (a, b)| Ok(all && agrees(a, b)?))
        };
        let known = lock(&self.verdicts).get(&key).copied();
        let is_trusted = match known {
            Some(verdict) => verdict,
            None => {
                let outcome: Result<bool> = samples().and_then(|all| {
                    all.into_iter().try_fold(true, |all, case| Ok(all && passes(case)?))
                });
                let verdict = match outcome {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(error),
                    outcome => outcome.unwrap_or(false),
                };
                *lock(&self.verdicts).entry(key).or_insert(verdict)
            }
        };
        is_trusted.then(|| routine(inputs)).transpose()
    }
}
