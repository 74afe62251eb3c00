//! A network without its head, as stages that a classifier or a detector reads.

use overdub_core::{Adapt, DType, Frozen, Result, State, Tensor};
use overdub_nn::Layer;
use overdub_nn::checkpoint::Reader;
use overdub_nn::layers::{BatchNorm, Sequential};
use serde::{Deserialize, Serialize};

use super::{IMAGENET_DEVIATION, IMAGENET_MEAN, MobileNetV3, ResNet};

/// The backbones that have pretrained weights. A model's file stores which one it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Architecture {
    /// ResNet-18.
    Resnet18,
    /// ResNet-34.
    Resnet34,
    /// ResNet-50.
    Resnet50,
    /// MobileNetV3-Small.
    Mobilenetv3Small,
    /// MobileNetV3-Large.
    Mobilenetv3Large,
}

impl Architecture {
    /// Its usual name, such as `ResNet-18`.
    pub fn title(self) -> &'static str {
        ["ResNet-18", "ResNet-34", "ResNet-50", "MobileNetV3-Small", "MobileNetV3-Large"]
            [self as usize]
    }

    /// Builds the backbone with the weights of one of timm's classifiers, or else with random ones.
    pub fn backbone(self, weights: Option<Reader>) -> Result<Backbone> {
        fn loaded<N: Adapt>(
            weights: Option<Reader>,
            head: &str,
            new: impl Fn(usize) -> Result<N>,
        ) -> Result<N> {
            let Some(weights) = weights else { return new(1) };
            let classes = weights.shape(head).and_then(|shape| shape.first().copied());
            weights.load(&new(classes.unwrap_or(1))?)
        }
        match self {
            Self::Resnet18 => loaded(weights, "fc.bias", ResNet::resnet18)?.into_backbone(),
            Self::Resnet34 => loaded(weights, "fc.bias", ResNet::resnet34)?.into_backbone(),
            Self::Resnet50 => loaded(weights, "fc.bias", ResNet::resnet50)?.into_backbone(),
            Self::Mobilenetv3Small => {
                loaded(weights, "classifier.bias", MobileNetV3::small)?.into_backbone()
            }
            Self::Mobilenetv3Large => {
                loaded(weights, "classifier.bias", MobileNetV3::large)?.into_backbone()
            }
        }
    }
}

/// A convolutional network without its head. It maps pixels of 0 to 255 to features at strides 8,
/// 16 and 32.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Backbone {
    /// Standardises each colour.
    pixels: Frozen<BatchNorm>,
    /// The layers down to stride 4.
    stem: Sequential,
    stages: [Sequential; 3],
    widths: [usize; 3],
}

impl Backbone {
    /// How many pixels of the input lie between two cells of each stage's output.
    pub const STRIDES: [u32; 3] = [8, 16, 32];

    /// Assembles a backbone that expects ImageNet's colour statistics.
    pub(super) fn new(
        stem: Sequential,
        stages: [Sequential; 3],
        widths: [usize; 3],
    ) -> Result<Self> {
        let pixels = Frozen::new(BatchNorm::new(3)?);
        Self { pixels, stem, stages, widths }
            .with_colour_statistics(IMAGENET_MEAN, IMAGENET_DEVIATION)
    }

    /// Sets the mean and the standard deviation of each colour, on a scale of 0 to 1.
    pub(super) fn with_colour_statistics(
        self,
        mean: [f32; 3],
        deviation: [f32; 3],
    ) -> Result<Self> {
        let mut norm = BatchNorm::new(3)?;
        norm.running_mean =
            State::new(Tensor::from_vec(mean.map(|mean| 255.0 * mean).into(), [3])?);
        norm.running_var = State::new(Tensor::from_vec(
            deviation.map(|deviation| (255.0 * deviation).powi(2)).into(),
            [3],
        )?);
        Ok(Self { pixels: Frozen::new(norm), ..self })
    }

    /// The number of channels that each stage gives.
    pub fn widths(&self) -> [usize; 3] {
        self.widths
    }

    /// Runs the layers down to stride 4, which a detector doesn't train.
    pub fn stem(&self, images: &Tensor) -> Result<Tensor> {
        self.stem.forward(&self.pixels.forward(&images.cast(DType::F32)?)?)
    }

    /// Runs the stages on the output of [`stem`](Self::stem), and returns each one's features.
    pub fn stages(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        let fine = self.stages[0].forward(x)?;
        let middle = self.stages[1].forward(&fine)?;
        let coarse = self.stages[2].forward(&middle)?;
        Ok([fine, middle, coarse])
    }
}
