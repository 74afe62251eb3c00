//! Batch norm in training, and its gradient, in cuDNN.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use overdub_core::op::{BatchNorm, Normalize, Outputs, apply};
use overdub_core::{DType, Result, Tensor};
use overdub_gpu::driver::Offer;
use overdub_gpu::{Value, kernel, select};

use super::descriptors::{Descriptor, wide};
use super::trial::{CHANNELS, if_trusted, pattern, sample};
use super::{Dnn, Layout};
use crate::bindings::call;
use crate::bindings::cudnn::CUDNN_BATCHNORM_SPATIAL;
use crate::driver::{Cuda, overwriting, queue};

/// The largest batch that is given to cuDNN. Some versions fail on more images.
const MAX_BATCH: usize = 65_535;

/// Returns `1 / √(variance + epsilon)`, which cuDNN uses in place of the variance.
#[kernel(crate = "overdub_gpu")]
fn factor_of(variance: Value, epsilon: f64) -> Value {
    1 / (variance + epsilon).sqrt()
}

#[kernel(crate = "overdub_gpu")]
fn variance_of(factor: Value, epsilon: f64) -> Value {
    let variance = 1 / (factor * factor) - epsilon;
    select(variance < 0, variance - variance, variance)
}

/// Returns trial inputs whose means are far from zero. There is a small batch and a large one,
/// since cuDNN has different kernels for them.
fn samples(normalize: Normalize, inputs: &[&Tensor]) -> Result<Vec<Vec<Tensor>>> {
    let (layout, dtype) = (Layout::of(inputs[0]), inputs[0].dtype());
    let far = if dtype.is_half() { 8.0 } else { 2000.0 };
    let one = |side: usize| {
        let shape = [4, CHANNELS, side, side];
        let x = sample(&shape, layout, dtype, |channel, number| {
            far * channel as f64 + pattern(channel, number)
        })?;
        let [weight, bias] = [2.0, 1.0].map(|value| Tensor::full([CHANNELS], value, dtype));
        let (weight, bias) = (weight?, bias?);
        if inputs.len() == 3 {
            return Ok(vec![x, weight, bias]);
        }
        let [_, mean, variance] =
            apply(&BatchNorm::new(normalize), &[&x, &weight, &bias])?.array()?;
        Ok(vec![
            x,
            mean,
            variance,
            weight,
            bias,
            sample(&shape, layout, dtype, |_, number| pattern(0, number / 2))?,
        ])
    };
    [4, 96].into_iter().map(one).collect()
}

/// One call, with its input arranged for cuDNN.
struct Norm<'a> {
    dnn: Arc<Dnn>,
    offer: &'a Offer<'a, Cuda>,
    x: Tensor,
    epsilon: f64,
    /// The descriptors of the images, and of a vector with one value for each channel.
    descriptors: [Descriptor; 2],
}

impl Dnn {
    /// Runs a batch norm or its gradient. It declines one with a fused ReLU, for which our own
    /// kernels read less memory.
    pub(super) fn normalize(
        self: &Arc<Self>,
        offer: &Offer<'_, Cuda>,
        normalize: Normalize,
    ) -> Result<Option<Outputs>> {
        let inputs = offer.inputs();
        if normalize.has_relu() || inputs[0].rank() < 3 || inputs[0].shape()[0] > MAX_BATCH {
            return Ok(None);
        }
        if_trusted(
            offer,
            if offer.op().is::<BatchNorm>() { "batch norm" } else { "gradient of batch norm" },
            || samples(normalize, inputs),
            |inputs| {
                let (x, layout, dtype) = (inputs[0], Layout::of(inputs[0]), inputs[0].dtype());
                let images = Descriptor::tensor(self.api, x.shape(), layout, dtype)?;
                let shape = [&[1, x.shape()[1]], &vec![1; x.rank() - 2][..]].concat();
                let descriptors =
                    [images, Descriptor::tensor(self.api, &shape, Layout::RowMajor, wide(dtype))?];
                let x = layout.arrange(offer, x, dtype)?;
                let norm = Norm {
                    dnn: Arc::clone(self),
                    offer,
                    x,
                    epsilon: normalize.epsilon,
                    descriptors,
                };
                match *inputs {
                    [_, mean, variance, weight, _, dy] => {
                        norm.backward(layout, [mean, variance, weight, dy])
                    }
                    _ => norm.forward(layout, [inputs[1], inputs[2]]),
                }
            },
        )
    }
}

impl Norm<'_> {
    fn vector(&self, values: &Tensor, dtype: DType) -> Result<Tensor> {
        Layout::RowMajor.arrange(self.offer, values, dtype)
    }

    /// Allocates the results: one tensor like the input, and two with a value for each channel.
    fn results(&self, layout: Layout) -> Result<[Tensor; 3]> {
        let (shape, dtype) = (self.x.shape(), self.x.dtype());
        let vector = || self.offer.blank(&shape[1..2], &[0], wide(dtype));
        Ok([layout.blank(self.offer, shape, dtype)?, vector()?, vector()?])
    }

    fn forward(self, layout: Layout, parameters: [&Tensor; 2]) -> Result<Outputs> {
        let ([y, mean, factor], dtype) = (self.results(layout)?, self.x.dtype());
        let [weight, bias] = parameters.map(|parameter| self.vector(parameter, wide(dtype)));
        let Self { dnn, offer, x, epsilon, descriptors } = self;
        queue(
            offer,
            [&y, &mean, &factor],
            [&x, &weight?, &bias?],
            move |[y, mean, factor], [x, weight, bias]| {
                let ([images, channels], [one, zero]) = (
                    descriptors.each_ref().map(|descriptor| descriptor.handle),
                    overwriting(dtype),
                );
                // SAFETY: The tensors are as their descriptors say, and the running statistics may be left out.
                dnn.with_handle(|handle| unsafe {
                    call!(
                        dnn.api,
                        cudnnBatchNormalizationForwardTraining(
                            handle,
                            CUDNN_BATCHNORM_SPATIAL,
                            one,
                            zero,
                            images,
                            x,
                            images,
                            y,
                            channels,
                            weight,
                            bias,
                            1.0,
                            null_mut(),
                            null_mut(),
                            epsilon,
                            mean,
                            factor,
                        )
                    )
                })
            },
        )?;
        let variance = offer.map(&factor, &[0], dtype, |factor| variance_of(factor, epsilon))?;
        Ok([y, mean.cast(dtype)?, variance].into())
    }

    fn backward(
        self,
        layout: Layout,
        [mean, variance, weight, dy]: [&Tensor; 4],
    ) -> Result<Outputs> {
        let ([dx, dw, db], dtype) = (self.results(layout)?, self.x.dtype());
        let [mean, weight] = [mean, weight].map(|parameter| self.vector(parameter, wide(dtype)));
        let Self { dnn, offer, x, epsilon, descriptors } = self;
        let factor =
            offer.map(variance, &[0], wide(dtype), |variance| factor_of(variance, epsilon))?;
        let reads = [&x, &layout.arrange(offer, dy, dtype)?, &weight?, &mean?, &factor];
        queue(
            offer,
            [&dx, &dw, &db],
            reads,
            move |[dx, dw, db], [x, dy, weight, mean, factor]| {
                let ([images, channels], [one, zero]) = (
                    descriptors.each_ref().map(|descriptor| descriptor.handle),
                    overwriting(dtype),
                );
                // SAFETY: The tensors are as their descriptors say.
                dnn.with_handle(|handle| unsafe {
                    call!(
                        dnn.api,
                        cudnnBatchNormalizationBackward(
                            handle,
                            CUDNN_BATCHNORM_SPATIAL,
                            one,
                            zero,
                            one,
                            zero,
                            images,
                            x,
                            images,
                            dy,
                            images,
                            dx,
                            channels,
                            weight,
                            dw,
                            db,
                            epsilon,
                            mean,
                            factor,
                        )
                    )
                })
            },
        )?;
        Ok([dx, dw.cast(dtype)?, db.cast(dtype)?].into())
    }
}
