//! The kinds of network that a model has, and how a picture becomes their input.

use std::fmt::{self, Display};

use image::Rgb;
use overdub_core::{Adapt, DType, Device, Result, Tensor, ops};
use overdub_nn::Layer;
use serde::{Deserialize, Serialize};

use super::Tones;
use crate::geometry::{Bounds, Size};
use crate::networks::{Architecture, Backbone, Classifier, Detector, SmallCnn};
use crate::{Picture, picture};

/// The kinds of network. The kind determines the layers, and how the input is prepared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    SmallCnn,
    /// A linear probe: a classifier whose head reads every stage of a frozen backbone.
    Probe,
    Classifier,
    Detector,
}

/// Everything about a model but its weights.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Description {
    pub(crate) network: Kind,
    pub(crate) backbone: Option<Architecture>,
    /// The size of the network's input.
    pub(crate) size: Size,
    pub(crate) classes: Vec<String>,
    /// The tones of the training images, if they came from an IDX file and were measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tones: Option<Tones>,
}

impl Description {
    /// Builds an untrained network, on this backbone if its kind has one.
    pub(crate) fn network(&self, backbone: Option<Backbone>) -> Result<Network> {
        let (classes, [height, width]) = (self.classes.len(), self.size.axes());
        Ok(match backbone {
            None => Network::Small(SmallCnn::new([1, height, width], classes)?.into()),
            Some(backbone) if self.network == Kind::Detector => {
                Network::Detector(Detector::new(backbone, classes)?.into())
            }
            Some(backbone) => {
                let is_probe = self.network == Kind::Probe;
                Network::Classifier(Classifier::new(backbone, classes, is_probe)?.into())
            }
        })
    }

    /// The part of a picture that the network is shown.
    pub(crate) fn region(&self, picture: Size) -> Bounds {
        if self.crops() { picture.middle_square() } else { picture.bounds() }
    }

    /// Whether the network sees only a picture's central square.
    pub(crate) fn crops(&self) -> bool {
        matches!(self.network, Kind::Probe | Kind::Classifier)
    }

    /// The tones that a photo is given, for a model of IDX files.
    pub(crate) fn idx_tones(&self) -> Option<Tones> {
        self.tones.or((self.network == Kind::SmallCnn).then(|| Tones::presumed(self.size)))
    }

    /// Crops and resizes a picture to the network's input. For a model of IDX files, it also makes
    /// the picture grey and gives it their tones.
    pub(crate) fn preprocess(&self, picture: &Picture) -> Result<Picture> {
        let mut preprocessed = picture.part(self.region(picture.size()), self.size)?;
        if let Some(tones) = self.idx_tones() {
            let mut levels =
                Vec::from_iter(preprocessed.0.pixels().map(|pixel| picture::brightness(pixel.0)));
            tones.impose(&mut levels, self.size);
            preprocessed
                .0
                .pixels_mut()
                .zip(levels)
                .for_each(|(pixel, level)| *pixel = Rgb([level; 3]));
        }
        Ok(preprocessed)
    }

    /// Stacks [`preprocess`](Self::preprocess) pictures into a batch.
    pub(crate) fn stack<'a>(
        &self,
        pictures: impl IntoIterator<Item = &'a Picture>,
    ) -> Result<Tensor> {
        picture::stack(pictures, self.size)?.slice(1, ..self.channels())
    }

    pub(crate) fn channels(&self) -> usize {
        if self.network == Kind::SmallCnn { 1 } else { 3 }
    }
}

impl Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let task = if self.network == Kind::Detector { "detector" } else { "classifier" };
        write!(
            f,
            "a {} {task} at {}",
            self.backbone.map_or("small CNN", Architecture::title),
            self.size
        )
    }
}

#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub(crate) enum Network {
    Small(Box<SmallCnn>),
    Classifier(Box<Classifier>),
    Detector(Box<Detector>),
}

impl Network {
    /// Runs on pixels of 0 to 255. Returns a classifier's probabilities, or a detector's
    /// confidences and its boxes as `[images, cells, 4]`.
    pub(crate) fn infer(&self, images: &Tensor) -> Result<Vec<Tensor>> {
        Ok(match self {
            Self::Detector(detector) => {
                let (confidences, corners) = detector.detect(images)?;
                vec![confidences, ops::concat(corners, 2)?]
            }
            _ => vec![self.logits(images)?.softmax(1)?],
        })
    }

    /// The logits of the classes, given pixels of 0 to 255.
    pub(crate) fn logits(&self, images: &Tensor) -> Result<Tensor> {
        match self {
            Self::Small(network) => network.forward(&(images.cast(DType::F32)? / 255)?),
            Self::Classifier(classifier) => classifier.logits(&classifier.features(images)?),
            Self::Detector(detector) => {
                Ok(detector.forward(&detector.backbone.stem(images)?)?.classes)
            }
        }
    }

    pub(crate) fn device(&self) -> Result<Device> {
        Ok(self.tensors()?.values().next().map(Tensor::device).cloned().unwrap_or_default())
    }
}
