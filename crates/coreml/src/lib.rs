//! Writing an image classifier or detector as a Core ML model for Apple's Vision framework. Use it
//! through the `overdub` crate, with its `coreml` feature.
//!
//! ```
//! use overdub::ops::{self, Conv};
//! use overdub::Layer;
//! use overdub::nn::Conv2d;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("pets.mlmodel");
//! let conv = Conv2d::new(3, 2, 3, Conv::new())?;
//! overdub::coreml::Export::new([3, 64, 64], ["cat", "dog"]).save_classifier(&path, |image| {
//!     ops::global_avg_pool(&conv.forward(&(image / 255)?)?)
//! })?;
//! # Ok::<(), overdub::Error>(())
//! ```
//!
//! The file is a neural network of `f32` weights with only the layers of Core ML's first version. So a
//! function may use 2-D convolution, pooling and enlarging, linear layers, batch norm, the usual
//! activations, softmax, sums and products, reshaping, permuting and joining. Anything else is refused.
#![forbid(unsafe_code)]

mod arithmetic;
mod blobs;
mod features;
mod layers;
mod proto;

use std::collections::{BTreeMap, HashSet};

use blobs::Blobs;
use features::{CONFIDENCE, COORDINATES, IMAGE, LABEL, MAX_IOU, MIN_CONFIDENCE, RAW, SCORES};
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure, within};
use overdub_files::{Destination, Seal};
use overdub_graph::{capture, passes};
use prost::Message;
use proto::Model;

/// The first format version with non-maximum suppression. iOS 12 and macOS 10.14 can read it.
const VERSION: i32 = 3;

/// Settings for exporting a function of one image. The function is given
/// `f32[1, channels, height, width]`, with pixels from 0 to 255.
#[derive(Clone, Debug)]
#[must_use]
pub struct Export {
    image: [usize; 3],
    classes: Vec<String>,
    device: Device,
    metadata: proto::Metadata,
}

impl Export {
    /// Starts an export for images of `[channels, height, width]`, which are grey or RGB, and these
    /// classes. Each class needs a name of its own.
    pub fn new(image: [usize; 3], classes: impl IntoIterator<Item: Into<String>>) -> Self {
        let metadata = proto::Metadata { summary: String::new(), notes: BTreeMap::new() };
        Self {
            image,
            classes: classes.into_iter().map(Into::into).collect(),
            device: Device::cpu(),
            metadata,
        }
    }

    /// Sets the device that holds the function's weights.
    pub fn device(self, device: &Device) -> Self {
        Self { device: device.clone(), ..self }
    }

    /// Sets the description that Xcode shows.
    pub fn summary(mut self, text: &str) -> Self {
        self.metadata.summary = text.to_owned();
        self
    }

    /// Adds a named piece of text to the file's metadata.
    pub fn note(mut self, name: &str, text: &str) -> Self {
        self.metadata.notes.insert(name.to_owned(), text.to_owned());
        self
    }

    /// Writes a function that gives logits of `[1, classes]`. The model's outputs are `label` and
    /// `scores`. If saving fails, the file at `path` is intact.
    pub fn save_classifier(
        &self,
        path: impl Destination,
        logits: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        let build = || {
            let (network, shapes) = self.network(&[SCORES], |image| logits(image)?.softmax(1))?;
            let wanted = [1, self.classes.len()];
            ensure!(
                shapes[0] == wanted,
                Invalid,
                "the logits are {:?}, but must be {wanted:?}",
                shapes[0]
            );
            let outputs = vec![features::label(), features::scores()];
            let description = proto::Description {
                predicted_label: LABEL.into(),
                predicted_probabilities: SCORES.into(),
                ..self.description(vec![features::image(self.image)], outputs)
            };
            let classifier = proto::Network {
                labels: Some(self.labels()),
                probabilities: SCORES.into(),
                ..network
            };
            Ok(Model { classifier: Some(classifier), ..stage(description) })
        };
        write(path, build())
    }

    /// Writes a function that gives confidences of `[1, boxes, classes]`, and coordinates of
    /// `[1, boxes, 4]`: each box's centre, width and height as fractions of the image's sides.
    /// Vision takes the sum of a box's confidences as the box's overall confidence, so that sum
    /// must be at most 1.
    ///
    /// Non-maximum suppression follows, class by class. Its thresholds are the defaults of the
    /// optional inputs `iouThreshold` and `confidenceThreshold`. The model's outputs are
    /// `confidence` and `coordinates`.
    pub fn save_detector(
        &self,
        path: impl Destination,
        max_iou: f32,
        min_confidence: f32,
        boxes: impl Fn(&Tensor) -> Result<(Tensor, Tensor)>,
    ) -> Result<()> {
        let build = || {
            let are_shares =
                [max_iou, min_confidence].iter().all(|threshold| (0.0..=1.0).contains(threshold));
            ensure!(
                are_shares,
                Invalid,
                "the thresholds are {max_iou} and {min_confidence}, but must be from 0 to 1"
            );
            let ((network, shapes), classes) = (self.network(&RAW, boxes)?, self.classes.len());
            let count = shapes[0].get(1).copied().unwrap_or(0);
            let wanted = [[1, count, classes], [1, count, 4]];
            ensure!(
                shapes == wanted,
                Invalid,
                "the confidences and coordinates are {shapes:?}, but must be {wanted:?}"
            );
            let suppression = proto::Suppression {
                pick_top: Some(proto::PickTop { per_class: true }),
                labels: Some(self.labels()),
                max_iou: max_iou.into(),
                min_confidence: min_confidence.into(),
                confidence_input: RAW[0].into(),
                coordinates_input: RAW[1].into(),
                max_iou_input: MAX_IOU.into(),
                min_confidence_input: MIN_CONFIDENCE.into(),
                confidence_output: CONFIDENCE.into(),
                coordinates_output: COORDINATES.into(),
            };
            let (image, thresholds) =
                (vec![features::image(self.image)], features::thresholds(max_iou, min_confidence));
            let (raw, kept) = (features::raw_boxes(count, classes), features::kept_boxes(classes));
            let models = vec![
                Model {
                    network: Some(network),
                    ..stage(self.description(image.clone(), raw.clone()))
                },
                Model {
                    suppression: Some(suppression),
                    ..stage(self.description([raw, thresholds.clone()].concat(), kept.clone()))
                },
            ];
            Ok(Model {
                pipeline: Some(proto::Pipeline { models }),
                ..stage(self.description([image, features::optional(thresholds)].concat(), kept))
            })
        };
        write(path, build())
    }

    /// Refuses an image or classes that Core ML can't describe.
    fn check(&self) -> Result<()> {
        let [channels, height, width] = self.image;
        ensure!(matches!(channels, 1 | 3), Invalid, "an image has 1 or 3 channels, not {channels}");
        ensure!(height > 0 && width > 0, Invalid, "an image of {width}×{height} has no pixels");
        ensure!(!self.classes.is_empty(), Invalid, "a model needs at least one class");
        // Results are reported by name, so of two classes with the same name, one would hide the
        // other.
        let mut names = HashSet::new();
        for class in &self.classes {
            ensure!(!class.is_empty(), Invalid, "a class has an empty name");
            ensure!(names.insert(class), Invalid, "two classes are named {class:?}");
        }
        Ok(())
    }

    /// Traces the function into a network whose outputs have these names, and returns the network
    /// and the shapes of those outputs.
    fn network<U: Adapt>(
        &self,
        names: &[&str],
        function: impl Fn(&Tensor) -> Result<U>,
    ) -> Result<(proto::Network, Vec<Vec<usize>>)> {
        let [channels, height, width] = self.image;
        self.check()?;
        let image = Tensor::zeros([1, channels, height, width], DType::F32)?.to(&self.device)?;
        let graph = capture(&image, |image| within(layers::Lower, || function(image)))?.frozen()?;
        let graph =
            graph.rewritten(passes::fold_constants())?.rewritten(passes::fold_batch_norm())?;
        let graph = graph.rewritten(passes::fuse_products())?.rewritten(passes::fold_constants())?;
        let preprocessing = vec![proto::Preprocessing {
            input: IMAGE.into(),
            scaler: Some(proto::Scaler { scale: 1.0 }),
        }];
        let network = proto::Network {
            layers: Blobs::layers_of(&graph, names)?,
            preprocessing,
            ..Default::default()
        };
        Ok((network, graph.outputs().map(|(_, value)| value.shape().to_vec()).collect()))
    }

    fn labels(&self) -> proto::Strings {
        proto::Strings { values: self.classes.clone() }
    }

    fn description(
        &self,
        inputs: Vec<proto::Feature>,
        outputs: Vec<proto::Feature>,
    ) -> proto::Description {
        proto::Description {
            inputs,
            outputs,
            metadata: Some(self.metadata.clone()),
            ..Default::default()
        }
    }
}

fn stage(description: proto::Description) -> Model {
    Model { version: VERSION, description: Some(description), ..Default::default() }
}

const SEAL: Seal = Seal(|checksum| proto::Trailer { checksum: checksum.into() }.encode_to_vec());

fn write(path: impl Destination, model: Result<Model>) -> Result<()> {
    let output = path.output()?;
    let bytes = model.and_then(|model| {
        ensure!(
            model.encoded_len() <= i32::MAX as usize,
            Unsupported,
            "it would be over the format's limit of 2 GiB"
        );
        Ok(model.encode_to_vec())
    });
    Ok(output.write_sealed(SEAL, &bytes.map_err(|error| error.in_file(output.path()))?[..])?)
}
