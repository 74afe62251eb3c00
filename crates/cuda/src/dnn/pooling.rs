//! Pooling and its gradient in cuDNN.
#![allow(unsafe_code)]

use std::sync::Arc;

use overdub_core::op::{Op, Outputs, PoolKind, Pooling, Steps};
use overdub_core::{Result, Tensor};
use overdub_gpu::driver::{Offer, Settings};

use super::descriptors::Descriptor;
use super::problem::joined;
use super::trial::{CHANNELS, if_trusted, pattern, sample};
use super::{Dnn, Layout};
use crate::bindings::call;
use crate::driver::{Cuda, overwriting, queue};

/// The largest window or stride, in elements, that is given to cuDNN. A larger one would make the
/// trial slow.
const MAX_WINDOW: usize = 1 << 10;

fn output_shape(pooling: &Pooling, x: &Tensor) -> Result<Vec<usize>> {
    Ok(pooling.infer(&[x])?[0].shape().to_vec())
}

/// Returns a trial input of a few windows along each axis, with a channel of ties, one of -∞, and
/// one with NaNs. An output gradient follows it, if `inputs` has one.
fn samples(pooling: &Pooling, inputs: &[&Tensor]) -> Result<Vec<Vec<Tensor>>> {
    let (axes, layout, dtype) = (inputs[0].rank() - 2, Layout::of(inputs[0]), inputs[0].dtype());
    let Steps { stride, before: padding, .. } = pooling.options.steps(axes)?;
    let window = pooling.options.size().for_axes(axes)?;
    // The last window ends with the padding, so it makes no difference whether a partial one is kept.
    let sizes = (0..axes)
        .map(|a| window[a] + (3 + 2 * padding[a] / stride[a]) * stride[a] - 2 * padding[a]);
    let shape = Vec::from_iter([2, CHANNELS].into_iter().chain(sizes));
    let x = sample(&shape, layout, dtype, |channel, number| match channel {
        0 => 1.0,
        1 => f64::NEG_INFINITY,
        2 if number % 5 == 0 => f64::NAN,
        _ => pattern(channel, number),
    })?;
    let dy = sample(&output_shape(pooling, &x)?, layout, dtype, pattern)?;
    Ok(vec![[x, dy][..inputs.len()].to_vec()])
}

impl Dnn {
    /// Runs `pooling` or its gradient, whichever the offer is for.
    pub(super) fn pool(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        pooling: &Pooling,
    ) -> Result<Option<Outputs>> {
        let (inputs, is_deterministic) = (offer.inputs(), Settings::current().is_deterministic);
        let axes = inputs[0].rank() - 2;
        let window = pooling.options.size().for_axes(axes)?;
        let Steps { stride, dilation, before, after, .. } = pooling.options.steps(axes)?;
        let is_small = [&window, &stride].iter().all(|x| x.iter().product::<usize>() <= MAX_WINDOW);
        let is_plain = axes <= 3 && before == after && dilation.iter().all(|&step| step == 1);
        if !is_small || !is_plain {
            return Ok(None);
        }
        let part = if offer.op().is::<Pooling>() { "" } else { "gradient of " };
        let summary = match pooling.kind {
            PoolKind::Max if is_deterministic => "deterministic max",
            PoolKind::Max => "max",
            _ if pooling.options.counts_padding() => "average",
            _ => "unpadded average",
        };
        let [window, stride, padding] = [window, stride, before].map(|sizes| joined(&sizes));
        if_trusted(
            offer,
            &format!("{part}{window} {summary} pooling (stride {stride}, padding {padding})"),
            || samples(pooling, inputs),
            |inputs| self.run_pooling(offer, pooling, is_deterministic, inputs).map(Into::into),
        )
    }

    fn run_pooling(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        pooling: &Pooling,
        is_deterministic: bool,
        inputs: &[&Tensor],
    ) -> Result<Tensor> {
        let (api, layout, dtype) = (self.api, Layout::of(inputs[0]), inputs[0].dtype());
        let shape = output_shape(pooling, inputs[0])?;
        let [large, small] =
            [inputs[0].shape(), &shape].map(|sizes| Descriptor::tensor(api, sizes, layout, dtype));
        let large = large?;
        let window = Descriptor::pooling(
            api,
            (pooling.kind, &pooling.options),
            is_deterministic,
            &large,
            &shape,
        )?;
        let descriptors = Arc::new([window, large, small?]);
        let (x, y) =
            (layout.arrange(offer, inputs[0], dtype)?, layout.blank(offer, &shape, dtype)?);

        let (dnn, held) = (Arc::clone(self), Arc::clone(&descriptors));
        queue(offer, [&y], [&x], move |[y], [x]| {
            let ([window, large, small], [one, zero]) =
                (held.each_ref().map(|descriptor| descriptor.handle), overwriting(dtype));
            // SAFETY: The tensors are as their descriptors say.
            dnn.with_handle(|dnn| unsafe {
                call!(api, cudnnPoolingForward(dnn, window, one, large, x, zero, small, y))
            })
        })?;
        let Some(dy) = inputs.get(1) else { return Ok(y) };

        let (dy, dx) = (layout.arrange(offer, dy, dtype)?, layout.blank(offer, x.shape(), dtype)?);
        let dnn = Arc::clone(self);
        queue(offer, [&dx], [&x, &y, &dy], move |[dx], [x, y, dy]| {
            let ([window, large, small], [one, zero]) =
                (descriptors.each_ref().map(|descriptor| descriptor.handle), overwriting(dtype));
            // SAFETY: As above.
            dnn.with_handle(|dnn| unsafe {
                call!(
                    api,
                    cudnnPoolingBackward(
                        dnn, window, one, small, y, small, dy, large, x, zero, large, dx
                    )
                )
            })
        })?;
        Ok(dx)
    }
}
