//! MobileNetV3 (Howard and others, 2019).

use overdub_core::context::{attributed_to, caller};
use overdub_core::ops::Conv;
use overdub_core::{Adapt, Keep, Result, Tensor};
use overdub_nn::Layer;
use overdub_nn::layers::{Apply, BatchNorm, Conv2d, Linear, Sequential};

use super::{Backbone, conv};

/// A block's kernel, stride, inner channels and outputs, the channels of its gate if it has one, and
/// whether it uses the hard swish or the ReLU.
type Row = (usize, usize, usize, usize, usize, bool);

const SMALL: &[&[Row]] = &[
    &[(3, 2, 16, 16, 8, false)],
    &[(3, 2, 72, 24, 0, false), (3, 1, 88, 24, 0, false)],
    &[(5, 2, 96, 40, 24, true), (5, 1, 240, 40, 64, true), (5, 1, 240, 40, 64, true)],
    &[(5, 1, 120, 48, 32, true), (5, 1, 144, 48, 40, true)],
    &[(5, 2, 288, 96, 72, true), (5, 1, 576, 96, 144, true), (5, 1, 576, 96, 144, true)],
];
const LARGE: &[&[Row]] = &[
    &[(3, 1, 16, 16, 0, false)],
    &[(3, 2, 64, 24, 0, false), (3, 1, 72, 24, 0, false)],
    &[(5, 2, 72, 40, 24, false), (5, 1, 120, 40, 32, false), (5, 1, 120, 40, 32, false)],
    &[
        (3, 2, 240, 80, 0, true),
        (3, 1, 200, 80, 0, true),
        (3, 1, 184, 80, 0, true),
        (3, 1, 184, 80, 0, true),
    ],
    &[(3, 1, 480, 112, 120, true), (3, 1, 672, 112, 168, true)],
    &[(5, 2, 672, 160, 168, true), (5, 1, 960, 160, 240, true), (5, 1, 960, 160, 240, true)],
];
const STEM_CHANNELS: usize = 16;

/// A network for colour images of any size that is made for phones. Its tensors have the names that
/// timm's have.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct MobileNetV3 {
    conv_stem: Conv2d,
    bn1: BatchNorm,
    blocks: Vec<Sequential>,
    conv_head: Conv2d,
    classifier: Linear,
    /// The channels at strides 8, 16 and 32.
    widths: [usize; 3],
}

impl MobileNetV3 {
    /// timm's `mobilenetv3_small_100`, with random weights.
    pub fn small(classes: usize) -> Result<Self> {
        Self::new(SMALL, [24, 48, 576], 1024, classes)
    }

    /// timm's `mobilenetv3_large_100`, with random weights.
    pub fn large(classes: usize) -> Result<Self> {
        Self::new(LARGE, [40, 112, 960], 1280, classes)
    }

    /// The features that its last layer, `classifier`, reads: `[batch, 1024]`, or `[batch, 1280]`
    /// for the large model.
    #[track_caller]
    pub fn features(&self, images: &Tensor) -> Result<Tensor> {
        attributed_to(caller(), || {
            let x = self.bn1.forward(&self.conv_stem.forward(images)?)?.hard_swish()?;
            let x = self.blocks.iter().try_fold(x, |x, blocks| blocks.forward(&x))?;
            self.conv_head.forward(&x.mean(Keep([2, 3]))?)?.hard_swish()?.flatten(1)
        })
    }

    fn new(table: &[&[Row]], widths: [usize; 3], hidden: usize, classes: usize) -> Result<Self> {
        let (mut blocks, mut channels) = (Vec::new(), STEM_CHANNELS);
        for rows in table {
            let block = |&row: &Row| Block::new(std::mem::replace(&mut channels, row.3), row);
            blocks.push(rows.iter().map(block).collect::<Result<_>>()?);
        }
        let last =
            FinalConv { conv: conv(channels, widths[2], 1, 1)?, bn1: BatchNorm::new(widths[2])? };
        blocks.push(Sequential::new().then(last));
        Ok(Self {
            conv_stem: conv(3, STEM_CHANNELS, 3, 2)?,
            bn1: BatchNorm::new(STEM_CHANNELS)?,
            blocks,
            conv_head: Conv2d::new(widths[2], hidden, 1, Conv::new())?,
            classifier: Linear::new(hidden, classes)?,
            widths,
        })
    }

    pub(super) fn into_backbone(mut self) -> Result<Backbone> {
        // In both sizes, the last five groups of blocks make up the three stages.
        let mut last =
            |count| Sequential::from_iter(self.blocks.split_off(self.blocks.len() - count));
        let (third, second, first) = (last(2), last(2), last(1));
        let stem =
            Sequential::new().then(self.conv_stem).then(self.bn1).then(Apply(Tensor::hard_swish));
        Backbone::new(
            self.blocks.into_iter().fold(stem, Sequential::then),
            [first, second, third],
            self.widths,
        )
    }
}

impl Layer for MobileNetV3 {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.classifier.forward(&self.features(x)?)
    }
}

/// An inverted residual block: a pointwise expansion, a depthwise convolution, and a pointwise
/// projection.
#[derive(Clone, Adapt)]
#[adapt(crate = "overdub_core")]
struct Block {
    conv_pw: Conv2d,
    bn1: BatchNorm,
    conv_dw: Conv2d,
    bn2: BatchNorm,
    se: Option<SqueezeExcite>,
    /// The projection. The first block has no expansion, so there `conv_pw` is the projection.
    conv_pwl: Option<Conv2d>,
    bn3: Option<BatchNorm>,
    is_swish: bool,
    has_shortcut: bool,
}

impl Block {
    fn new(inputs: usize, (kernel, stride, inner, outputs, gate, is_swish): Row) -> Result<Self> {
        let (expands, options) =
            (inner > inputs, Conv::new().stride(stride).padding(kernel / 2).groups(inner));
        let inner_norm =
            || BatchNorm::new(inner).map(|norm| if is_swish { norm } else { norm.relu() });
        Ok(Self {
            conv_pw: conv(inputs, if expands { inner } else { outputs }, 1, 1)?,
            bn1: inner_norm()?,
            conv_dw: Conv2d::new(inner, inner, kernel, options)?.without_bias(),
            bn2: if expands { inner_norm()? } else { BatchNorm::new(outputs)? },
            se: (gate > 0).then(|| SqueezeExcite::new(inner, gate)).transpose()?,
            conv_pwl: expands.then(|| conv(inner, outputs, 1, 1)).transpose()?,
            bn3: expands.then(|| BatchNorm::new(outputs)).transpose()?,
            is_swish,
            has_shortcut: stride == 1 && inputs == outputs,
        })
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // A ReLU is part of its batch norm.
        let activated = |x: Tensor| if self.is_swish { x.hard_swish() } else { Ok(x) };
        let filtered = |x: &Tensor, norm: &BatchNorm| {
            let y = activated(norm.forward(&self.conv_dw.forward(x)?)?)?;
            if let Some(gate) = &self.se { gate.forward(&y) } else { Ok(y) }
        };
        let y = match (&self.conv_pwl, &self.bn3) {
            (Some(narrow), Some(norm)) => {
                let wide = activated(self.bn1.forward(&self.conv_pw.forward(x)?)?)?;
                norm.forward(&narrow.forward(&filtered(&wide, &self.bn2)?)?)?
            }
            _ => self.bn2.forward(&self.conv_pw.forward(&filtered(x, &self.bn1)?)?)?,
        };
        if self.has_shortcut { y + x } else { Ok(y) }
    }
}

/// Squeeze-and-excitation, which scales each channel by a weight computed from all the channels'
/// means.
#[derive(Clone, Adapt)]
#[adapt(crate = "overdub_core")]
struct SqueezeExcite {
    conv_reduce: Conv2d,
    conv_expand: Conv2d,
}

impl SqueezeExcite {
    fn new(channels: usize, hidden: usize) -> Result<Self> {
        let pointwise = |inputs, outputs| Conv2d::new(inputs, outputs, 1, Conv::new());
        Ok(Self {
            conv_reduce: pointwise(channels, hidden)?,
            conv_expand: pointwise(hidden, channels)?,
        })
    }
}

impl Layer for SqueezeExcite {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let hidden = self.conv_reduce.forward(&x.mean(Keep([2, 3]))?)?.relu()?;
        x * self.conv_expand.forward(&hidden)?.hard_sigmoid()
    }
}

/// The 1×1 layer after the last block.
#[derive(Clone, Adapt)]
#[adapt(crate = "overdub_core")]
struct FinalConv {
    conv: Conv2d,
    bn1: BatchNorm,
}

impl Layer for FinalConv {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.bn1.forward(&self.conv.forward(x)?)?.hard_swish()
    }
}
