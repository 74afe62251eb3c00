//! Networks for images.

mod backbone;
mod classifier;
mod detector;
mod mobilenet;
mod pretrained;
mod resnet;
mod small_cnn;
mod workload;

pub(crate) use backbone::{Architecture, Backbone};
pub(crate) use classifier::Classifier;
pub(crate) use detector::{Anchor, Detector, Raw};
pub use mobilenet::MobileNetV3;
use overdub_core::Result;
use overdub_core::ops::Conv;
use overdub_nn::layers::Conv2d;
pub(crate) use pretrained::Source;
pub use resnet::ResNet;
pub use small_cnn::SmallCnn;
pub use workload::Workload;

/// A square convolution that keeps the size but for its stride, and that a batch norm will follow.
fn conv(inputs: usize, outputs: usize, kernel: usize, stride: usize) -> Result<Conv2d> {
    Ok(Conv2d::new(inputs, outputs, kernel, Conv::new().stride(stride).padding(kernel / 2))?
        .without_bias())
}
