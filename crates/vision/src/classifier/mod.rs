//! A trained classifier: predicting with it and scoring it.

mod file;
mod train;

use std::path::Path;
use std::sync::OnceLock;

use overdub_core::adapt::Walk;
use overdub_core::{Adapt, DType, Device, Error, ErrorKind, Result, Tensor};
use overdub_graph::{Compiled, compile};
use overdub_nn::Layer;
use overdub_onnx::{Export, Tensors};

pub use file::Stage;
pub use train::{Progress, Trainer};

use crate::networks::SmallCnn;
use crate::{Picture, Split};

/// The images of one step, in training and in evaluation.
pub(crate) const BATCH: usize = 128;

/// A network, with everything else that it needs to name the class of an image.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Classifier {
    network: SmallCnn,
    /// The height and width that the network takes.
    size: [usize; 2],
    classes: Vec<String>,
    compiled: Cached,
}

/// The network, compiled at its first use. A copy starts without it, since its weights may differ.
#[derive(Debug, Default)]
struct Cached(OnceLock<Compiled<'static, Tensor, Tensor>>);

impl Clone for Cached {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Adapt for Cached {
    fn rebuild(&self, _: &mut Walk<'_>) -> Result<Self> {
        Ok(Self::default())
    }
}

impl Classifier {
    fn new(network: SmallCnn, size: [usize; 2], classes: Vec<String>) -> Self {
        Self { network, size, classes, compiled: Cached::default() }
    }

    /// The names of the classes, by label.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// How likely each class is. The picture is made grey and stretched to the training images' size.
    pub fn predict(&self, picture: &Picture) -> Result<Prediction<'_>> {
        let logits = self.logits(&picture.grey(self.size)?.unsqueeze(0)?.to(&self.device()?)?)?;
        let (scores, best) =
            (logits.softmax(1)?.to_vec()?, logits.argmax(1)?.item::<i64>()? as usize);
        Ok(Prediction { classes: &self.classes, scores, best })
    }

    /// Counts the images of a split that it gets right. A label is the position of its class.
    pub fn evaluate(&self, split: &Split) -> Result<Evaluation> {
        split.check_fits(self.size, self.classes.len())?;
        let (device, mut correct) = (self.device()?, 0);
        for start in (0..split.len()).step_by(BATCH) {
            let batch =
                |all: &Tensor| all.slice(0, start..split.len().min(start + BATCH))?.to(&device);
            let logits = self.logits(&batch(&split.images)?)?;
            let hits = logits.argmax(1)?.eq(batch(&split.labels)?.cast(DType::I64))?;
            correct += hits.sum_all()?.item::<i64>()? as usize;
        }
        Ok(Evaluation { correct, images: split.len() })
    }

    /// Writes it as ONNX. The input `image` is `f32[batch, 1, height, width]` with pixels from 0 to 255,
    /// the output `scores` has each class's probability, and the note `classes` lists them as JSON.
    pub fn export_onnx(&self, path: impl AsRef<Path>) -> Result<()> {
        let [height, width] = self.size;
        let image = Tensor::zeros([1, 1, height, width], DType::F32)?.to(&self.device()?)?;
        let classes = serde_json::to_string(&self.classes).map_err(crate::malformed)?;
        let export = Export::new().names_from(&self.network)?.note("classes", &classes);
        export.save(path, &Tensors::from([("image".into(), image)]), |inputs| {
            Ok(Tensors::from([(
                "scores".into(),
                logits(&self.network, &inputs["image"])?.softmax(1)?,
            )]))
        })
    }

    fn logits(&self, images: &Tensor) -> Result<Tensor> {
        let compiled = self.compiled.0.get_or_init(|| {
            let network = self.network.clone();
            compile(move |images| logits(&network, images))
        });
        let logits = compiled.call(images)?;
        check_finite(&logits).map(|()| logits)
    }

    fn device(&self) -> Result<Device> {
        Ok(self.network.tensors()?.values().next().map(Tensor::device).cloned().unwrap_or_default())
    }
}

/// From pixels that run from 0 to 255.
fn logits(network: &SmallCnn, images: &Tensor) -> Result<Tensor> {
    network.forward(&(images.cast(DType::F32)? / 255)?)
}

fn check_finite(values: &Tensor) -> Result<()> {
    if values.abs()?.max(..)?.item::<f32>()?.is_finite() {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Invalid,
        "the model's output isn't finite; its weights are damaged or diverged",
    ))
}

/// What a classifier makes of one image.
#[derive(Clone, Debug)]
pub struct Prediction<'a> {
    classes: &'a [String],
    scores: Vec<f32>,
    best: usize,
}

impl<'a> Prediction<'a> {
    /// The likeliest class.
    pub fn label(&self) -> &'a str {
        &self.classes[self.best]
    }

    /// Each class with its probability, in the order of [`Classifier::classes`].
    pub fn scores(&self) -> impl Iterator<Item = (&'a str, f32)> {
        self.classes.iter().map(String::as_str).zip(self.scores.iter().copied())
    }
}

/// How a classifier did on a split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The images whose likeliest class was the right one.
    pub correct: usize,
    /// All the images.
    pub images: usize,
}

impl Evaluation {
    /// The share that was right, from 0 to 1.
    pub fn accuracy(&self) -> f64 {
        self.correct as f64 / self.images as f64
    }
}
