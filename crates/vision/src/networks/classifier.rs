//! A linear head on a backbone's features.

use overdub_core::{Adapt, Result, State, Tensor, ops};
use overdub_nn::Layer;
use overdub_nn::layers::{BatchNorm, Linear};

use super::Backbone;

#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub(crate) struct Classifier {
    backbone: Backbone,
    /// Standardises the features. Only a probe has it.
    norm: Option<BatchNorm>,
    head: Linear,
}

impl Classifier {
    /// Adds a head to a backbone. It starts at zero, so every class is equally likely. It reads the
    /// mean of each channel of the last stage. A probe's head reads the means and maxima of all
    /// three stages, because a frozen last stage knows little but ImageNet's classes.
    pub(crate) fn new(backbone: Backbone, classes: usize, is_probe: bool) -> Result<Self> {
        let [fine, middle, coarse] = backbone.widths();
        let width = if is_probe { 2 * (fine + middle + coarse) } else { coarse };
        let head = Linear::new(width, classes)?.adapt(|leaf| leaf.tensor().full_like(0))?;
        Ok(Self { backbone, norm: is_probe.then(|| BatchNorm::new(width)).transpose()?, head })
    }

    /// Maps pixels of 0 to 255 to `[images, features]`.
    pub(crate) fn features(&self, images: &Tensor) -> Result<Tensor> {
        let stages = self.backbone.stages(&self.backbone.stem(images)?)?;
        if self.norm.is_none() {
            return ops::global_avg_pool(&stages[2]);
        }
        let pooled = stages.iter().flat_map(|x| [ops::global_avg_pool(x), ops::global_max_pool(x)]);
        ops::concat(pooled.collect::<Result<Vec<_>>>()?, 1)
    }

    pub(crate) fn standardize_with(&mut self, mean: Tensor, variance: Tensor) {
        if let Some(norm) = &mut self.norm {
            (norm.running_mean, norm.running_var) = (State::new(mean), State::new(variance));
        }
    }

    pub(crate) fn logits(&self, features: &Tensor) -> Result<Tensor> {
        match &self.norm {
            Some(norm) => self.head.forward(&norm.forward(features)?),
            None => self.head.forward(features),
        }
    }
}
