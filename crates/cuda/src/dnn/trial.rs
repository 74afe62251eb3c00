//! The samples and names of the trials that cuDNN's convolutions must pass.

use overdub_core::op::{ConvPass, Convolution};
use overdub_core::ops::Conv;
use overdub_core::{DType, Result, Tensor};
use overdub_gpu::driver::Settings;

use crate::trial::{Precision, samples};

/// A sample's channels are multiples of this, as cuDNN's fastest kernels need.
const CHANNELS: usize = 8;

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
