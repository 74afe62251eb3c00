//! The samples and names of the trials that cuDNN's routines must pass.
//!
//! cuDNN doesn't promise what its pooling does with ties and infinities, or how its batch norm fares with a
//! mean far from zero, so those are tried on hard inputs. Where it differs from the CPU, our own kernel runs.

use overdub_core::op::{ConvPass, Convolution, Outputs};
use overdub_core::ops::Conv;
use overdub_core::{DType, Result, Tensor};
use overdub_gpu::driver::{Offer, Settings};

use super::Layout;
use crate::driver::Cuda;
use crate::trial::{Precision, expect_matches_cpu, samples};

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
/// of the `samples`. The trial runs once for each type and layout, and each `kind` of op.
pub(super) fn if_trusted(
    offer: &Offer<'_, Cuda>,
    kind: &str,
    samples: impl Fn() -> Result<Vec<Vec<Tensor>>>,
    routine: impl Fn(&[&Tensor]) -> Result<Outputs>,
) -> Result<Option<Outputs>> {
    let x = offer.inputs()[0];
    let layout = if Layout::of(x) == Layout::ChannelsLast { "channels-last " } else { "" };
    let name = format!("cuDNN's {kind} of {layout}{}", x.dtype());
    let passes = |x: &Vec<Tensor>| expect_matches_cpu(offer, offer.op(), x, TOLERANCE, &routine);
    let is_trusted = offer.trusts(&name, || samples()?.iter().try_for_each(passes))?;
    is_trusted.then(|| routine(offer.inputs())).transpose()
}

pub(super) fn convolution_name(pass: ConvPass, precision: Precision) -> String {
    let part = match pass {
        ConvPass::Forward => "",
        ConvPass::InputGrad => "input gradients of ",
        ConvPass::WeightGrad => "weight gradients of ",
    };
    format!("cuDNN's {part}convolutions of {precision}")
}

/// Returns the same pass of a small convolution, with its operands on the CPU. Its sizes and
/// padding differ from axis to axis, so that a mix-up shows.
pub(super) fn sample_convolution(
    like: &Convolution,
    dtype: DType,
) -> Result<(Convolution, Vec<Tensor>)> {
    let (x, w, y) =
        ([2, 2 * CHANNELS, 6, 7], [3 * CHANNELS, 2 * CHANNELS, 3, 3], [2, 3 * CHANNELS, 6, 5]);
    let mut op = like.clone();
    op.options = Conv::new().padding([1, 0]);
    (op.input, op.weight) = (x.map(Into::into).to_vec(), w.to_vec());
    let operands: [&[usize]; 2] = match op.pass {
        ConvPass::Forward => [&x, &w],
        ConvPass::InputGrad => [&y, &w],
        ConvPass::WeightGrad => [&x, &y],
    };
    Ok((op, samples(&operands, dtype)?))
}

/// Returns the settings of a convolution's trial. Its verdict outlasts the caller's scopes, so it
/// must not fail for want of an algorithm that keeps to their limits.
pub(super) fn trial_settings() -> Settings {
    let mut settings = Settings::current();
    (settings.is_deterministic, settings.workspace_limit) = (false, None);
    settings
}
