//! A linear head on a backbone's features.

use overdub_core::{Adapt, Result, State, Tensor, ops};
use overdub_nn::Layer;
use overdub_nn::layers::{BatchNorm, Linear};

use super::Backbone;

/// It reads each channel's mean and maximum in all three stages, since the last alone knows little but
/// ImageNet's classes.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub(crate) struct Classifier {
    backbone: Backbone,
    /// It standardises the features.
    norm: BatchNorm,
    head: Linear,
}

impl Classifier {
    /// Every class starts out as likely as any other.
    pub(crate) fn new(backbone: Backbone, classes: usize) -> Result<Self> {
        let width = 2 * backbone.widths.iter().sum::<usize>();
        let head = Linear::new(width, classes)?.adapt(|leaf| leaf.tensor().full_like(0))?;
        Ok(Self { backbone, norm: BatchNorm::new(width)?, head })
    }

    /// `[images, features]`, from pixels of 0 to 255.
    pub(crate) fn features(&self, images: &Tensor) -> Result<Tensor> {
        let stages = self.backbone.stages(&self.backbone.stem(images)?)?;
        let pooled = stages.iter().flat_map(|x| [ops::global_avg_pool(x), ops::global_max_pool(x)]);
        ops::concat(pooled.collect::<Result<Vec<_>>>()?, 1)
    }

    pub(crate) fn standardize_with(&mut self, mean: Tensor, variance: Tensor) {
        (self.norm.running_mean, self.norm.running_var) = (State::new(mean), State::new(variance));
    }

    pub(crate) fn logits(&self, features: &Tensor) -> Result<Tensor> {
        if crate::knob("MASK", 0.0) > 0.0 {
            let mask = Vec::from_iter((0..1792).map(|i| {
                if crate::knob("MASK", 0.0) == 1.0 {
                    f32::from((768..1280).contains(&i))
                } else {
                    f32::from((256..512).contains(&i) || (768..1280).contains(&i) || i < 128)
                }
            }));
            let m = Tensor::from_vec(mask, [1792])?;
            return self.head.forward(&if crate::knob("NONORM", 0.0) > 0.0 {
                features * m
            } else {
                self.norm.forward(features)? * m
            }?);
        }
        self.head.forward(&if crate::knob("NONORM", 0.0) > 0.0 {
            features.clone()
        } else {
            self.norm.forward(features)?
        })
    }
}
