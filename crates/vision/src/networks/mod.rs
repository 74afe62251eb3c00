//! Networks for images.

mod backbone;
mod classifier;
mod detector;
mod mobilenet;
mod pretrained;
mod resnet;
mod small_cnn;

use std::path::PathBuf;

pub(crate) use backbone::{Architecture, Backbone};
pub(crate) use classifier::Classifier;
pub(crate) use detector::{Anchor, Detector, Raw};
pub use mobilenet::MobileNetV3;
use overdub_core::ops::Conv;
use overdub_core::tuning::{self, Timings};
use overdub_core::{Adapt, DType, Result, Tensor, grad, training};
use overdub_nn::Layer;
use overdub_nn::layers::Conv2d;
pub(crate) use pretrained::Source;
pub use resnet::ResNet;
pub use small_cnn::SmallCnn;

/// [`tuning::tune`] for the usual work of these networks: training the small CNN on 28×28 images as
/// the classifier does, and ResNet-18 on 224×224, in training at batch 16 and in inference at batch 1.
pub fn tune(mut report: impl FnMut(&Timings)) -> Result<PathBuf> {
    fn step<N: Layer + Adapt>(network: &N, shape: [usize; 4]) -> Result<N> {
        training(|| {
            grad(network, |network| network.forward(&Tensor::ones(shape, DType::F32)?)?.sum_all())
        })
    }
    let (small, resnet) = (SmallCnn::new([1, 28, 28], 10)?, ResNet::resnet18(1000)?);
    // An epoch's batches differ in size by one.
    let batch = SmallCnn::BATCH;
    tuning::tune(
        || step(&small, [batch, 1, 28, 28]).and(step(&small, [batch - 1, 1, 28, 28])),
        &mut report,
    )?;
    tuning::tune(|| step(&resnet, [16, 3, 224, 224]), &mut report)?;
    tuning::tune(|| resnet.forward(&Tensor::ones([1, 3, 224, 224], DType::F32)?), report)
}

/// A square convolution that keeps the size but for its stride, and that a batch norm will follow.
fn conv(inputs: usize, outputs: usize, kernel: usize, stride: usize) -> Result<Conv2d> {
    Ok(Conv2d::new(inputs, outputs, kernel, Conv::new().stride(stride).padding(kernel / 2))?
        .without_bias())
}
