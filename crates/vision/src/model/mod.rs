//! A trained classifier or detector, and running it on pictures.

mod export;
mod file;
mod info;
mod network;
mod prediction;
mod suppress;
mod tones;

use std::path::Path;
use std::sync::{Arc, OnceLock};

pub use info::{ModelInfo, TrainingInfo};
pub(crate) use network::{Description, Kind, Network};
use overdub_core::adapt::Walk;
use overdub_core::{Adapt, Error, Result, Tensor, ensure};
use overdub_graph::{Compiled, compile};
pub use prediction::{Detection, Prediction, Scores};
pub(crate) use prediction::{Output, ScoredBox};
pub(crate) use tones::Tones;

use crate::train::Record;
use crate::{Epoch, Picture, Task, parallel};

/// How many photos are decoded and run at once.
pub(crate) const BATCH: usize = 16;

/// A classifier or a detector, with everything that it needs to predict.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Model {
    pub(crate) network: Network,
    #[adapt(skip)]
    pub(crate) description: Arc<Description>,
    #[adapt(skip)]
    pub(crate) record: Option<Arc<Record>>,
    pub(crate) threshold: f32,
    compiled: Cached,
}

/// The network, compiled at its first use. A copy starts without it, since its weights may differ.
#[derive(Debug, Default)]
struct Cached(OnceLock<Compiled<'static, Tensor, Vec<Tensor>>>);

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

impl Model {
    /// The score that a detector's boxes must pass, unless another is set.
    pub const DEFAULT_THRESHOLD: f32 = 0.3;

    pub(crate) fn new(
        network: Network,
        description: Arc<Description>,
        record: Option<Record>,
    ) -> Self {
        let (record, threshold) = (record.map(Arc::new), Self::DEFAULT_THRESHOLD);
        Self { network, description, record, threshold, compiled: Cached::default() }
    }

    /// Whether it is a classifier or a detector.
    pub fn task(&self) -> Task {
        if self.description.network == Kind::Detector {
            Task::Detection
        } else {
            Task::Classification
        }
    }

    /// The names of its classes.
    pub fn classes(&self) -> &[String] {
        &self.description.classes
    }

    /// How each epoch of its training went.
    pub fn history(&self) -> &[Epoch] {
        self.record.as_ref().map_or(&[], |record| record.history())
    }

    /// Sets the score, from 0 to 1, that a detector's boxes must pass in predictions and exports.
    /// For a classifier it is an error.
    pub fn threshold(self, threshold: f32) -> Result<Self> {
        ensure!(
            self.task() == Task::Detection,
            Invalid,
            "it is a classifier, and only a detector takes a threshold; leave that out, and read the scores"
        );
        ensure!(
            (0.0..=1.0).contains(&threshold),
            Invalid,
            "the threshold is {threshold}, but must be from 0 to 1"
        );
        Ok(Self { threshold, ..self })
    }

    /// Runs the model on a picture. A classifier looks at the square in its middle, and a detector
    /// at all of it. A model of IDX files sees it in grey, with the background and the ink of those
    /// files.
    pub fn predict(&self, picture: &Picture) -> Result<Prediction<'_>> {
        let input = self.description.stack([&self.description.preprocess(picture)?])?;
        Ok(self
            .outputs(&input, self.threshold)?
            .swap_remove(0)
            .named(self.classes(), picture.size()))
    }

    /// Runs [`predict`](Self::predict) on each file, decoding them on several threads and running
    /// them in batches. A file that can't be read gives an error in its place.
    pub fn predict_files<P: AsRef<Path> + Sync>(
        &self,
        files: &[P],
    ) -> impl Iterator<Item = Result<Prediction<'_>>> {
        self.predict_files_with_sizes(files).map(|outcome| Ok(outcome?.0))
    }

    /// [`predict_files`](Self::predict_files), with each upright photo's width and height, which a
    /// [`LabelWriter`](crate::LabelWriter) needs.
    pub fn predict_files_with_sizes<P: AsRef<Path> + Sync>(
        &self,
        files: &[P],
    ) -> impl Iterator<Item = Result<(Prediction<'_>, [u32; 2])>> {
        files.chunks(BATCH).flat_map(move |files| {
            let preprocessed = parallel::map(files, |file| {
                let picture = Picture::open(file)?;
                Ok::<_, Error>((self.description.preprocess(&picture)?, picture.size()))
            });
            let inputs =
                self.description.stack(preprocessed.iter().flatten().map(|(picture, _)| picture));
            let mut outputs =
                inputs.and_then(|inputs| self.outputs(&inputs, self.threshold)).map(Vec::into_iter);
            preprocessed.into_iter().zip(files).filter_map(move |(preprocessed, file)| {
                match (preprocessed, &mut outputs) {
                    (Ok((_, size)), Ok(outputs)) => {
                        let prediction = outputs.next()?.named(self.classes(), size);
                        Some(Ok((prediction, [size.width, size.height])))
                    }
                    (Ok(_), Err(error)) => {
                        Some(Err(Error::new(error.kind(), &*error).in_file(file)))
                    }
                    (Err(error), _) => Some(Err(error)),
                }
            })
        })
    }

    /// Runs the network on a batch of inputs, which may be on any device.
    pub(crate) fn outputs(&self, inputs: &Tensor, threshold: f32) -> Result<Vec<Output>> {
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        let compiled = self.compiled.0.get_or_init(|| {
            let network = self.network.clone();
            compile(move |images| network.infer(images))
        });
        Output::per_image(&compiled.call(&inputs.to(&self.network.device()?)?)?, threshold)
    }
}
