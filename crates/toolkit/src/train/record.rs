//! What a model remembers of its training.

use overdub_core::{Error, ErrorKind, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Defaults, Epoch, MIN_BATCH, Options, Session, stored};
use crate::scores::Summary;

/// The default patience is half of the epochs, but no less than this.
const MIN_PATIENCE: usize = 5;

/// A run's settings, and how far it has come. It is saved with the model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record<S> {
    /// The toolkit's own settings. This must be a struct, whose fields are stored beside these.
    #[serde(flatten)]
    pub settings: S,
    pub(super) seed: u64,
    pub(super) batch: usize,
    epochs: usize,
    patience: Option<usize>,
    #[serde(rename = "data")]
    data_checksum: u32,
    #[serde(rename = "steps_an_epoch")]
    pub(super) steps_per_epoch: u64,
    pub(super) steps_done: u64,
    /// The sum of the losses in the epoch that is under way.
    #[serde(rename = "losses")]
    pub(super) loss_sum: f64,
    #[serde(with = "stored::history")]
    history: Vec<Epoch>,
    /// The epoch whose weights the model has, counted from 1, and its score.
    best: Option<(usize, f64)>,
    #[serde(rename = "stale")]
    pub(super) epochs_since_best: usize,
    /// Whether the output file holds the optimiser's state, because this run was interrupted.
    #[serde(skip)]
    pub(super) has_checkpoint: bool,
}

impl<S> Record<S> {
    /// The record of a run that has yet to start, on this many training examples.
    ///
    /// `data_checksum` identifies the training and validation splits, so that a resume can refuse others.
    pub fn new(
        session: &Session<'_>,
        settings: S,
        defaults: &Defaults,
        examples: usize,
        data_checksum: u32,
    ) -> Self {
        let options = session.options;
        Self {
            settings,
            seed: options.seed_or_default(),
            batch: options.batch.unwrap_or(defaults.batch_for(examples, session.world().size())),
            epochs: options.epochs.unwrap_or(defaults.epochs_for(examples)),
            patience: options.patience,
            data_checksum,
            steps_per_epoch: 0,
            steps_done: 0,
            loss_sum: 0.0,
            history: Vec::new(),
            best: None,
            epochs_since_best: 0,
            has_checkpoint: false,
        }
    }

    /// The most examples in a step, over all ranks.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// The most epochs that the run will have.
    pub fn epochs(&self) -> usize {
        self.epochs
    }

    /// The checksum that [`new`](Self::new) was given.
    pub fn data_checksum(&self) -> u32 {
        self.data_checksum
    }

    /// How each finished epoch went.
    pub fn history(&self) -> &[Epoch] {
        &self.history
    }

    /// The epoch that did best on the validation split, counted from 1.
    pub fn best_epoch(&self) -> Option<usize> {
        self.best.map(|(epoch, _)| epoch)
    }

    /// The validation metrics of the best epoch.
    pub fn best_validation(&self) -> Option<Summary> {
        self.history.get(self.best_epoch()?.checked_sub(1)?)?.validation
    }

    /// Whether a resume would have nothing left to do.
    pub fn is_finished(&self) -> bool {
        let patience = self.patience.unwrap_or((self.epochs / 2).max(MIN_PATIENCE));
        let is_out_of_patience = patience > 0 && self.epochs_since_best >= patience;
        self.steps_done > 0 && (self.steps_done >= self.steps() || is_out_of_patience)
    }

    /// Whether a run on this many training examples starts at its first step.
    ///
    /// A resumed run starts again if its epochs change in length, which happens when a time limit cuts
    /// the reading of the examples short. It keeps its weights.
    pub fn starts_afresh(&self, examples: usize) -> bool {
        self.steps_done == 0 || self.steps_per_epoch != self.steps_for(examples)
    }

    /// Sets the length of an epoch, once it is known how many examples could be read.
    pub(super) fn fit_to(&mut self, examples: usize) {
        if self.steps_per_epoch != self.steps_for(examples) {
            self.steps_per_epoch = self.steps_for(examples);
            (self.steps_done, self.loss_sum, self.has_checkpoint) = (0, 0.0, false);
            (self.history, self.best, self.epochs_since_best) = (Vec::new(), None, 0);
        }
    }

    fn steps_for(&self, examples: usize) -> u64 {
        examples.div_ceil(self.batch) as u64
    }

    /// The steps of the whole run.
    pub(super) fn steps(&self) -> u64 {
        self.steps_per_epoch.saturating_mul(self.epochs as u64)
    }

    /// Adds an epoch to the history, and returns whether its weights are the ones to keep. A tie goes
    /// to the later epoch, which has had more training.
    pub(super) fn end_epoch(&mut self, epoch: Epoch) -> bool {
        self.history.push(epoch);
        self.loss_sum = 0.0;
        let Some(score) = epoch.validation.map(Summary::score) else { return true };
        let best = self.best.map_or(f64::NEG_INFINITY, |(_, best)| best);
        // A model that has yet to score at all, as a detector may for a while, isn't stuck.
        let has_improved = score > best || best == 0.0;
        self.epochs_since_best = if has_improved { 0 } else { self.epochs_since_best + 1 };
        if score >= best {
            self.best = Some((self.history.len(), score));
        }
        score >= best
    }

    /// Finishes the run with the epoch that has just entered the history, however few steps that had.
    pub(super) fn finish_early(&mut self) {
        self.epochs = self.history.len();
        self.steps_done = self.steps();
    }

    /// See [`Session::resume`].
    pub(super) fn resumed(
        self,
        options: &Options,
        data_checksum: u32,
        conflict: impl FnOnce(&S) -> Result<Option<String>>,
    ) -> Result<Self> {
        ensure!(
            self.batch >= MIN_BATCH && self.epochs > 0,
            Format,
            "its record of training is damaged; start a new model"
        );
        ensure!(
            self.data_checksum == data_checksum,
            Invalid,
            "it was trained on other data; give that data, or start a new model"
        );
        let contradicted = if options.seed.is_some_and(|seed| seed != self.seed) {
            Some(format!("the seed {}", self.seed))
        } else if options.batch.is_some_and(|batch| batch != self.batch) {
            Some(format!("batches of {}", self.batch))
        } else {
            conflict(&self.settings)?
        };
        if let Some(setting) = contradicted {
            let message = format!(
                "it was trained with {setting}; leave that option out, or start a new model"
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let epochs = options.epochs.unwrap_or(self.epochs);
        let reached = self.steps_done.div_ceil(self.steps_per_epoch.max(1));
        ensure!(
            epochs as u64 >= reached,
            Invalid,
            "it has reached epoch {reached}; ask for at least that many"
        );
        Ok(Self {
            epochs,
            patience: options.patience.or(self.patience),
            epochs_since_best: if epochs > self.epochs { 0 } else { self.epochs_since_best },
            has_checkpoint: !self.is_finished(),
            ..self
        })
    }
}
