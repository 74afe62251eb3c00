//! Training a classifier from scratch.

use std::ops::Range;

use overdub_core::random::{self, Generator};
use overdub_core::{Adapt, Device, Error, ErrorKind, Result, ops, training, value_and_grad};
use overdub_nn::optim::{Adam, OneCycle};

use super::{BATCH, Classifier};
use crate::networks::SmallCnn;
use crate::{Dataset, malformed};

const PEAK_RATE: f64 = 0.002;

/// How to train a [`Classifier`]: a [`SmallCnn`], with Adam on a one-cycle schedule.
///
/// The same data, settings, instruction set, thread count and tuning always give the same bits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Trainer {
    epochs: usize,
    seed: u64,
    device: Device,
}

/// Where training stands after a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The epoch, counted from 1.
    pub epoch: usize,
    /// Whether this was the epoch's last step.
    pub ends_epoch: bool,
    /// The images trained on so far, over all epochs.
    pub images: u64,
    /// The mean loss of this epoch so far.
    pub loss: f64,
}

impl Default for Trainer {
    fn default() -> Self {
        Self::new()
    }
}

impl Trainer {
    /// The number of epochs unless another is set.
    pub const DEFAULT_EPOCHS: usize = 5;

    /// The defaults: seed 0, on the CPU.
    pub fn new() -> Self {
        Self { epochs: Self::DEFAULT_EPOCHS, seed: 0, device: Device::cpu() }
    }

    /// The number of passes over the training images.
    pub fn epochs(self, epochs: usize) -> Self {
        Self { epochs, ..self }
    }

    /// The seed of the first weights and of the order of the images.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Where to train.
    pub fn device(self, device: &Device) -> Self {
        Self { device: device.clone(), ..self }
    }

    /// Trains on the data's training split, and calls `report` after each step.
    pub fn train(&self, data: &Dataset, report: impl FnMut(Progress)) -> Result<Classifier> {
        let split = data.train();
        if self.epochs == 0 {
            return Err(Error::new(ErrorKind::Invalid, "training needs at least 1 epoch"));
        }
        if split.labels.min(..)?.eq(split.labels.max(..))?.item()? {
            let message = "all its images have one label; a classifier needs at least two classes";
            return Err(malformed(message).in_file(&split.label_file));
        }
        Generator::new(self.seed).scope(|| self.fit(data, report))
    }

    fn fit(&self, data: &Dataset, mut report: impl FnMut(Progress)) -> Result<Classifier> {
        let (split, classes) = (data.train(), data.classes().to_vec());
        let size @ [height, width] = split.size();
        let network = SmallCnn::new([1, height, width], classes.len());
        let network = network.map_err(|error| error.in_file(&split.image_file))?;
        let mut model = Classifier { network, size, classes }.to(&self.device)?;

        let batches = batches(split.len());
        let schedule =
            OneCycle::new(PEAK_RATE, (batches.len() as u64).saturating_mul(self.epochs as u64));
        let (mut adam, mut step, mut images) = (Adam::new(PEAK_RATE), 0, 0);
        for epoch in 1..=self.epochs {
            let (order, mut total_loss) = (random::permutation(split.len())?, 0.0);
            for batch in &batches {
                let picked = order.slice(0, batch.clone())?;
                let (x, labels) = (
                    split.images.index_select(0, &picked)?,
                    split.labels.index_select(0, &picked)?,
                );
                let (x, labels) = (x, labels).to(&self.device)?;
                let loss = |model: &Classifier| ops::cross_entropy(&model.logits(&x)?, &labels);
                let (loss, gradients) = training(|| value_and_grad(&model, loss))?;
                super::check_finite(&loss)?;
                adam.set_rate(schedule.rate(step));
                adam.step(&mut model, &gradients)?;

                total_loss += f64::from(loss.item::<f32>()?) * batch.len() as f64;
                (step, images) = (step + 1, images + batch.len() as u64);
                let (ends_epoch, loss) = (batch.end == split.len(), total_loss / batch.end as f64);
                report(Progress { epoch, ends_epoch, images, loss });
            }
        }
        Ok(model)
    }
}

/// Batches of at most [`BATCH`] images that differ by at most one, so that none is too small for
/// batch norm.
fn batches(images: usize) -> Vec<Range<usize>> {
    let count = images.div_ceil(BATCH);
    let start = |batch: usize| batch * (images / count) + batch.min(images % count);
    (0..count).map(|batch| start(batch)..start(batch + 1)).collect()
}
