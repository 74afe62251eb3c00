//! Networks for images.

mod resnet;
mod small_cnn;

use std::path::PathBuf;

use overdub_core::tuning::{self, Timings};
use overdub_core::{Adapt, DType, Result, Tensor, grad, training};
use overdub_nn::Layer;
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
    let batch = crate::classifier::BATCH;
    tuning::tune(
        || step(&small, [batch, 1, 28, 28]).and(step(&small, [batch - 1, 1, 28, 28])),
        &mut report,
    )?;
    tuning::tune(|| step(&resnet, [16, 3, 224, 224]), &mut report)?;
    tuning::tune(|| resnet.forward(&Tensor::ones([1, 3, 224, 224], DType::F32)?), report)
}
