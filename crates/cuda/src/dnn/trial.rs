//! Tests a cuDNN routine on hard inputs before it is trusted.
//!
//! cuDNN doesn't promise what its pooling does with ties and infinities, or how its batch norm fares with a
//! mean far from zero. Where it differs from the CPU, our own kernel runs.

use overdub_core::op::{Outputs, apply};
use overdub_core::{Adapt, DType, Result, Tensor};
use overdub_gpu::driver::{Offer, Settings, expect_agreement};

use super::Layout;
use crate::driver::Cuda;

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

/// Runs `routine` on the offer's inputs, provided that it matches the CPU's results for the op on each
/// of the `samples`. The trial runs once for each op, type, rank and layout.
pub(super) fn if_trusted(
    offer: &Offer<'_, Cuda>,
    samples: impl Fn() -> Result<Vec<Vec<Tensor>>>,
    routine: impl Fn(&[&Tensor]) -> Result<Outputs>,
) -> Result<Option<Outputs>> {
    let (op, x) = (offer.op(), offer.inputs()[0]);
    let (dtype, rank, layout) = (x.dtype(), x.rank(), Layout::of(x));
    let manner = if Settings::current().is_deterministic { ", deterministic" } else { "" };
    let name = format!("cuDNN's {op:?} of {dtype}, with {rank} axes, {layout:?}{manner}");
    let passes = |sample: Vec<Tensor>| {
        let expected = apply(op, &Vec::from_iter(&sample))?;
        expect_agreement(&routine(&Vec::from_iter(&sample.to(x.device())?))?, &expected, TOLERANCE)
    };
    let is_trusted = offer.trusts(&name, || samples()?.into_iter().try_for_each(passes))?;
    is_trusted.then(|| routine(offer.inputs())).transpose()
}
