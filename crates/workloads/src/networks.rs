//! A whole network's inference or training step, each as one compiled function.

use overdub_core::adapt::{Role, lend};
use overdub_core::{Adapt, DType, Device, Result, Tensor, ops, random, training, value_and_grad};
use overdub_graph::{compile, compile_mut};
use overdub_nn::Layer;
use overdub_nn::optim::rules::Rule;
use overdub_nn::optim::{AdamW, MixedPrecision, Optimizer, Sgd};

use crate::gpt2::Gpt2;
use crate::{Step, Workload};

/// The images that a classifier is made for.
pub(crate) struct Images {
    /// `[channels, height, width]`.
    pub(crate) shape: [usize; 3],
    pub(crate) classes: usize,
}

pub(crate) const FASHION_MNIST: Images = Images { shape: [1, 28, 28], classes: 10 };
pub(crate) const IMAGENET: Images = Images { shape: [3, 224, 224], classes: 1000 };

/// An image classifier, which trains by SGD with momentum.
pub(crate) fn classifier(
    workload: &Workload,
    device: &Device,
    network: impl Layer + Adapt,
    Images { shape: [channels, height, width], classes }: Images,
) -> Result<Step> {
    let [batch] = workload.sizes();
    let images = random::normal([batch, channels, height, width], DType::F32)?;
    let (network, images, labels) =
        (network, images, random_classes(batch, classes)?).to(device)?;
    if !workload.trains {
        return inference(network, images.cast(workload.dtype)?, workload.dtype);
    }
    Ok(training_step(network, Sgd::new(1e-3).momentum(0.9), (images, labels), workload.dtype))
}

/// GPT-2, which trains by AdamW with its gradients clipped.
pub(crate) fn gpt2(workload: &Workload, device: &Device) -> Result<Step> {
    let [batch, tokens, layers, vocabulary] = workload.sizes();
    let random_tokens = || random_classes(batch.saturating_mul(tokens), vocabulary);
    let (inputs, targets) = (random_tokens()?.reshape([batch, tokens])?, random_tokens()?);
    let (network, inputs, targets) =
        (Gpt2::new(vocabulary, tokens, layers)?, inputs, targets).to(device)?;
    if !workload.trains {
        return inference(network, inputs, workload.dtype);
    }
    let optimizer = AdamW::new(3e-4).betas([0.9, 0.95]).weight_decay(0.1).clip_norm(1.0);
    Ok(training_step(network, optimizer, (inputs, targets), workload.dtype))
}

/// Returns `count` random integers below `classes`.
pub(crate) fn random_classes(count: usize, classes: usize) -> Result<Tensor> {
    (random::uniform([count], DType::F64)? * classes as f64)?.cast(DType::I64)
}

/// The forward pass, with the weights cast to `dtype` beforehand. It returns the logits.
fn inference(network: impl Layer + Adapt, inputs: Tensor, dtype: DType) -> Result<Step> {
    let network = lend(&network, |leaf| match leaf.role() {
        Role::Parameter => leaf.tensor().cast(dtype),
        _ => Ok(leaf.tensor().clone()),
    })?;
    let forward = compile(move |inputs| network.forward(inputs));
    Ok(Box::new(move || forward.call(&inputs)))
}

/// The forward pass, the backward pass and the optimiser's update, always on the same batch.
fn training_step<N: Layer + Adapt, R: Rule + Adapt + 'static>(
    network: N,
    optimizer: Optimizer<R>,
    batch: (Tensor, Tensor),
    dtype: DType,
) -> Step {
    let mut state = (network, optimizer, dtype.is_half().then(|| MixedPrecision::new(dtype)));
    let step = compile_mut(
        |(network, optimizer, precision): &mut (N, Optimizer<R>, Option<MixedPrecision>),
         (inputs, labels): &(Tensor, Tensor)| {
            let loss =
                |network: &N| ops::cross_entropy(&training(|| network.forward(inputs))?, labels);
            if let Some(precision) = precision {
                return precision.step(optimizer, network, loss);
            }
            let (loss, gradients) = value_and_grad(network, loss)?;
            optimizer.step(network, &gradients)?;
            Ok(loss)
        },
    );
    Box::new(move || step.call(&mut state, &batch))
}
