//! Training a classifier from scratch, and going on with one that was stopped.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use overdub_core::random::Generator;
use overdub_core::{
    Adapt, Device, Error, ErrorKind, Result, Tensor, ensure, ops, training, value_and_grad,
};
use overdub_nn::checkpoint::{self, Run};
use overdub_nn::data::Loader;
use overdub_nn::optim::{Adam, Schedule, rules};

use super::{BATCH, Classifier, Stage};
use crate::networks::SmallCnn;
use crate::{Dataset, malformed};

const PEAK_RATE: f64 = 0.002;
/// The most work that a kill loses, if an epoch takes longer.
const SAVE_INTERVAL: Duration = Duration::from_secs(30);

/// How to train a [`Classifier`]: a [`SmallCnn`], with Adam on a one-cycle schedule.
///
/// The same data, settings, instruction set, thread count and tuning always give the same bits,
/// however often training was stopped and resumed.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Trainer {
    epochs: Option<usize>,
    seed: Option<u64>,
    device: Device,
    out: Option<PathBuf>,
    resumes: bool,
    stop: Arc<AtomicBool>,
}

/// Where training stands after a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The epoch, counted from 1.
    pub epoch: usize,
    /// The number of epochs in all.
    pub epochs: usize,
    /// Whether this was the epoch's last step.
    pub ends_epoch: bool,
    /// The images trained on since this call began.
    pub images: u64,
    /// The images that are left, over all epochs.
    pub images_left: u64,
    /// The mean loss of this epoch so far.
    pub loss: f64,
}

/// A classifier in training.
struct Job {
    run: Run<SmallCnn, rules::Adam>,
    /// Its classes and size. Its network is the one that training began with.
    start: Classifier,
    stage: Stage,
}

impl Trainer {
    /// The number of epochs unless another is set.
    pub const DEFAULT_EPOCHS: usize = 5;

    /// The defaults: seed 0, on the CPU, and saving nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of passes over the training images, counting any before a resume.
    pub fn epochs(self, epochs: usize) -> Self {
        Self { epochs: Some(epochs), ..self }
    }

    /// The seed of the first weights and of the order of the images.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Where to train.
    pub fn device(self, device: &Device) -> Self {
        Self { device: device.clone(), ..self }
    }

    /// Saves the model here after each epoch, and every 30 seconds. Until training has finished, the
    /// file also holds what a resume needs.
    pub fn out(self, path: impl Into<PathBuf>) -> Self {
        Self { out: Some(path.into()), ..self }
    }

    /// Whether to go on from the file [`out`](Self::out), if there is one. Its epochs and seed are
    /// then the defaults. With more epochs, the rest of the run follows their longer schedule.
    pub fn resume(self, resumes: bool) -> Self {
        Self { resumes, ..self }
    }

    /// Once this is set, training saves after its current step and fails with [`ErrorKind::Interrupted`].
    pub fn stop_on(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    /// Trains on the data's training split, and calls `report` after each step.
    pub fn train(&self, data: &Dataset, mut report: impl FnMut(Progress)) -> Result<Classifier> {
        let split = data.train();
        self.check(data)?;
        let loader =
            Loader::new((split.images.clone(), split.labels.clone()), BATCH)?.even().workers(0);
        let mut job = self.start(data, loader.batches_an_epoch())?;
        let (loader, Stage { epochs, steps_an_epoch, .. }) =
            (loader.shuffle(job.stage.seed), job.stage);
        let (first, end) = (job.run.position, job.stage.steps());
        let (mut saved, mut losses, mut count) = (Instant::now(), 0.0, 0.0);
        for batch in loader.batches(first..end) {
            let (images, labels) = batch?.to(&self.device)?;
            losses += job.step(&images, &labels)? * labels.len() as f64;
            count += labels.len() as f64;
            let (position, stops) = (job.run.position, self.stop.load(Ordering::Relaxed));
            let ends_epoch = position.is_multiple_of(steps_an_epoch);
            if let Some(out) = self
                .out
                .as_ref()
                .filter(|_| stops || ends_epoch || saved.elapsed() >= SAVE_INTERVAL)
            {
                job.save(out)?;
                saved = Instant::now();
            }
            let [before, done, all] =
                [first, position, end].map(|position| loader.examples_before(position));
            let epoch = position.div_ceil(steps_an_epoch) as usize;
            report(Progress {
                epoch,
                epochs,
                ends_epoch,
                images: done - before,
                images_left: all - done,
                loss: losses / count,
            });
            ensure!(
                !stops || position == end,
                Interrupted,
                "training was stopped after {position} of {end} steps"
            );
            if ends_epoch {
                (losses, count) = (0.0, 0.0);
            }
        }
        Ok(Classifier { network: job.run.model, ..job.start })
    }

    fn check(&self, data: &Dataset) -> Result<()> {
        ensure!(self.epochs != Some(0), Invalid, "training needs at least 1 epoch");
        ensure!(!self.resumes || self.out.is_some(), Invalid, "there is no file to resume from");
        let split = data.train();
        if split.labels.min(..)?.eq(split.labels.max(..))?.item()? {
            let message = "all its images have one label; a classifier needs at least two classes";
            return Err(malformed(message).in_file(&split.label_file));
        }
        self.out.iter().try_for_each(checkpoint::check_writable)
    }

    fn start(&self, data: &Dataset, steps_an_epoch: u64) -> Result<Job> {
        let (epochs, seed) = (self.epochs.unwrap_or(Self::DEFAULT_EPOCHS), self.seed.unwrap_or(0));
        let mut stage =
            Stage { epochs, seed, steps_an_epoch, steps_done: 0, data: data.train().checksum()? };
        let earlier = self.out.as_ref().filter(|out| self.resumes && out.exists());
        let mut unfinished = None;
        let start = match earlier {
            Some(out) => {
                let (classifier, saved) = (Classifier::load(out)?, Stage::of(out)?);
                unfinished = Some(out).filter(|_| !saved.is_finished());
                stage = self.resumed(saved, stage).map_err(|error| error.in_file(out))?;
                classifier
            }
            None => {
                let (size @ [height, width], classes) =
                    (data.train().size(), data.classes().to_vec());
                let network =
                    Generator::new(seed).scope(|| SmallCnn::new([1, height, width], classes.len()));
                Classifier::new(
                    network.map_err(|error| error.in_file(&data.train().image_file))?,
                    size,
                    classes,
                )
            }
        };
        let mut run = Run::new(start.network.to(&self.device)?, Adam::new(0.0), stage.seed);
        match unfinished {
            Some(out) => run.resume(out)?,
            None => run.position = stage.steps_done,
        }
        Ok(Job { run, start, stage })
    }

    /// The saved stage with this trainer's epochs, if it is of the same run as the `fresh` one.
    fn resumed(&self, saved: Stage, fresh: Stage) -> Result<Stage> {
        let is_same = (saved.data, saved.steps_an_epoch) == (fresh.data, fresh.steps_an_epoch);
        ensure!(
            is_same,
            Invalid,
            "it was trained on other data; give that data, or start a new model"
        );
        let seed = saved.seed;
        ensure!(
            self.seed.is_none_or(|own| own == seed),
            Invalid,
            "it was trained with the seed {seed}; give that, or none"
        );
        let stage = Stage { epochs: self.epochs.unwrap_or(saved.epochs), ..saved };
        if stage.steps() < saved.steps_done {
            let begun = saved.steps_done.div_ceil(saved.steps_an_epoch);
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("it has reached epoch {begun}; ask for at least that many"),
            ));
        }
        Ok(stage)
    }
}

impl Job {
    /// Returns the loss.
    fn step(&mut self, images: &Tensor, labels: &Tensor) -> Result<f64> {
        let run = &mut self.run;
        let loss =
            |network: &SmallCnn| ops::cross_entropy(&super::logits(network, images)?, labels);
        let (loss, gradients) =
            run.generator.scope(|| training(|| value_and_grad(&run.model, loss)))?;
        super::check_finite(&loss)?;
        // By the position, since a finished model that gets more epochs has a new optimiser.
        run.optimizer
            .set_rate(Schedule::one_cycle(PEAK_RATE, self.stage.steps()).rate(run.position));
        run.optimizer.step(&mut run.model, &gradients)?;
        run.position += 1;
        self.stage.steps_done = run.position;
        Ok(loss.item::<f32>()?.into())
    }

    fn save(&mut self, out: &Path) -> Result<()> {
        self.run.notes = self.start.notes(Some(self.stage))?;
        match self.stage.is_finished() {
            true => checkpoint::save_with_notes(out, &self.run.model, &self.run.notes),
            false => self.run.save(out),
        }
    }
}
