//! ConvNeXt (Liu and others, 2022), with the names that timm's tensors have.

use overdub::nn::{Conv2d, LayerNorm, Linear};
use overdub::ops::Conv;
use overdub::prelude::*;

/// Each stage's channels and blocks.
const TINY: [(usize, usize); 4] = [(96, 3), (192, 3), (384, 9), (768, 3)];

#[derive(Clone, Debug, Adapt)]
pub(crate) struct ConvNext {
    stem: (Conv2d, LayerNorm),
    stages: Vec<Stage>,
    head: Head,
}

#[derive(Clone, Debug, Adapt)]
struct Stage {
    downsample: Option<(LayerNorm, Conv2d)>,
    blocks: Vec<Block>,
}

#[derive(Clone, Debug, Adapt)]
struct Block {
    conv_dw: Conv2d,
    norm: LayerNorm,
    mlp: Mlp,
    gamma: Tensor,
}

#[derive(Clone, Debug, Adapt)]
struct Mlp {
    fc1: Linear,
    fc2: Linear,
}

#[derive(Clone, Debug, Adapt)]
struct Head {
    norm: LayerNorm,
    fc: Linear,
}

impl ConvNext {
    pub(crate) fn tiny(classes: usize) -> Result<Self> {
        let norm = |channels| LayerNorm::new(channels).map(|norm| norm.epsilon(1e-6));
        let patches =
            |inputs, outputs, side| Conv2d::new(inputs, outputs, side, Conv::new().stride(side));
        let stage = |(index, (channels, blocks))| {
            let block = Block {
                conv_dw: Conv2d::new(
                    channels,
                    channels,
                    7,
                    Conv::new().padding(3).groups(channels),
                )?,
                norm: norm(channels)?,
                mlp: Mlp {
                    fc1: Linear::new(channels, 4 * channels)?,
                    fc2: Linear::new(4 * channels, channels)?,
                },
                gamma: Tensor::ones([channels], DType::F32)?,
            };
            let downsample = match index {
                0 => None,
                _ => Some((norm(channels / 2)?, patches(channels / 2, channels, 2)?)),
            };
            Ok(Stage { downsample, blocks: vec![block; blocks] })
        };
        let [(first, _), .., (last, _)] = TINY;
        Ok(Self {
            stem: (patches(3, first, 4)?, norm(first)?),
            stages: TINY.into_iter().enumerate().map(stage).collect::<Result<_>>()?,
            head: Head { norm: norm(last)?, fc: Linear::new(last, classes)? },
        })
    }
}

/// Applies `layers` to the channels of each pixel.
fn by_pixel(x: &Tensor, layers: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    layers(&x.permute([0, 2, 3, 1])?)?.permute([0, 3, 1, 2])
}

impl Layer for ConvNext {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut x = by_pixel(&self.stem.0.forward(x)?, |x| self.stem.1.forward(x))?;
        for Stage { downsample, blocks } in &self.stages {
            if let Some((norm, conv)) = downsample {
                x = conv.forward(&by_pixel(&x, |x| norm.forward(x))?)?;
            }
            for Block { conv_dw, norm, mlp, gamma } in blocks {
                let mixed = by_pixel(&conv_dw.forward(&x)?, |x| {
                    mlp.fc2.forward(&mlp.fc1.forward(&norm.forward(x)?)?.gelu()?)? * gamma
                });
                x = (mixed + x)?;
            }
        }
        self.head.fc.forward(&self.head.norm.forward(&x.mean([2, 3])?)?)
    }
}
