//! Deciding what to train: from the options and the data, or from a run that is resumed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use overdub_core::random::Generator;
use overdub_core::{Adapt, Result, ensure};
use overdub_toolkit::model_file::{self, Contents};
use overdub_toolkit::splits::{Fingerprints, Split as _};
use overdub_toolkit::train::Session;

use super::hyperparameters::Hyperparameters;
use super::resolution::{self, side};
use super::{Method, Record, Settings, Trainer};
use crate::model::{Description, Kind, Network, Tones};
use crate::networks::Pretrained;
use crate::{Dataset, Split, Task, malformed};

pub(super) struct Plan {
    pub(super) description: Arc<Description>,
    pub(super) record: Record,
    /// The initial weights, or the best of the run that is resumed.
    pub(super) network: Network,
    /// Both splits number their classes as the model does.
    pub(super) train: Split,
    pub(super) validation: Option<Split>,
}

impl Plan {
    /// Plans the run, and checks that every rank has come to the same plan.
    pub(super) fn on_each_rank(
        trainer: &Trainer,
        data: &Dataset,
        session: &mut Session<'_>,
    ) -> Result<Self> {
        let mut plan = session.plan_on_each_rank(
            || DataIdentity::of(data),
            |session| Self::new(trainer, data, session),
        )?;
        session.agree_on_run(&plan.description, &plan.record, &mut plan.network)?;
        Ok(plan)
    }

    fn new(trainer: &Trainer, data: &Dataset, session: &mut Session<'_>) -> Result<Self> {
        let Some(train) = data.train() else {
            let message =
                format!("it has only a {} split; add a training split", data.scored().part());
            return Err(malformed(message).in_file(data.path()));
        };
        let (description, record, network) = match session.file_to_resume()? {
            Some(file) => {
                let Contents { description, network, record } = model_file::open(file)?;
                let conflict = |saved: &Settings| trainer.conflict(saved, &description, train);
                let record = session.resume(file, record, data.checksum(), conflict)?;
                (description, record, network)
            }
            None => trainer.new_run(train, data.checksum(), session)?,
        };
        let validation = data
            .validation()
            .map(|split| split.renumbered_for(&description.classes))
            .transpose()?;
        Ok(Self {
            network: network.to(session.device())?,
            train: train.renumbered_for(&description.classes)?,
            // With no boxes in it, every epoch would score the same.
            validation: validation.filter(|split| split.counts().iter().any(|&count| count > 0)),
            description: description.into(),
            record,
        })
    }

    /// Tells the user what is about to be trained, and where.
    pub(super) fn announce(&self, session: &mut Session<'_>) -> Result<()> {
        let what = match self.record.settings.method {
            Method::Head => "Training the head of",
            Method::FineTune => "Fine-tuning",
            Method::FromScratch => "Training, from scratch,",
        };
        let (model, epochs) = (&self.description, self.record.epochs());
        let device = session.device().description();
        session
            .note(format_args!("{what} {model}, for up to {epochs} epochs. Training on {device}"));
        session.announce_ranks(self.record.batch())
    }
}

/// Enough of a data set for the ranks to tell it from another.
#[derive(Debug)]
#[expect(dead_code, reason = "the ranks compare how it prints")]
struct DataIdentity {
    training_images: usize,
    validation_images: usize,
    /// It covers the images, their labels and their order, by which the ranks divide them.
    checksum: u64,
}

impl DataIdentity {
    fn of(data: &Dataset) -> Self {
        let (splits, mut hasher) = ([data.train(), data.validation()], DefaultHasher::new());
        for split in splits.into_iter().flatten() {
            split.checksum().hash(&mut hasher);
            split.items.iter().for_each(|item| item.checksum.hash(&mut hasher));
        }
        let [training_images, validation_images] = splits.map(|split| split.map_or(0, Split::len));
        Self { training_images, validation_images, checksum: hasher.finish() }
    }
}

impl Trainer {
    fn new_run(
        &self,
        train: &Split,
        data_checksum: u32,
        session: &Session<'_>,
    ) -> Result<(Description, Record, Network)> {
        let wants_backbone = self.backbone.is_some()
            || self.resolution.is_some()
            || self.method.is_some_and(|method| method != Method::FromScratch);
        let (kind, usual) = match train.task {
            Task::Detection => (Kind::Detector, Method::FineTune),
            _ if train.grey.is_some() && !wants_backbone => (Kind::SmallCnn, Method::FromScratch),
            _ => match self.method {
                None | Some(Method::Head) => (Kind::Probe, Method::Head),
                Some(method) => (Kind::Classifier, method),
            },
        };
        let (method, seed) = (self.method.unwrap_or(usual), self.options.seed_or_default());
        ensure!(
            (kind, method) != (Kind::Detector, Method::Head),
            Invalid,
            "a detector's head can't be trained alone"
        );
        let source = (kind != Kind::SmallCnn).then(|| self.source());
        let tones =
            train.grey.as_ref().map(|(images, _)| Tones::of_images(images, train.items[0].size));
        let description = Description {
            network: kind,
            classes: classes(train)?,
            size: resolution::size(self.resolution, kind, method, train)?,
            backbone: source.as_ref().map(Pretrained::architecture).transpose()?,
            tones: tones.transpose()?,
        };
        let network = Generator::new(seed).scope(|| {
            let backbone = match method {
                Method::FromScratch => {
                    description.backbone.map(|architecture| architecture.backbone(None))
                }
                _ => source.as_ref().map(Pretrained::load),
            };
            description
                .network(backbone.transpose()?)
                .map_err(|error| error.in_file(train.file(&train.items[0])))
        })?;
        let settings =
            Settings { method, flips: self.flips_for(train), photos: Fingerprints::default() };
        let defaults = Hyperparameters::of(kind, method).defaults;
        let record = Record::new(session, settings, &defaults, train.len(), data_checksum);
        Ok((description, record, network))
    }

    /// Digits and letters, which IDX files often hold, are never mirrored.
    fn flips_for(&self, train: &Split) -> bool {
        self.flips.unwrap_or(true) && train.grey.is_none()
    }

    /// Describes a setting of a saved run that one of this trainer's options contradicts, if there is one.
    fn conflict(
        &self,
        saved: &Settings,
        description: &Description,
        train: &Split,
    ) -> Result<Option<String>> {
        let size = description.size;
        let backbone = self.backbone.as_ref().map(|_| self.source().architecture()).transpose()?;
        // A resolution is rounded, so it agrees if it would lead to the saved size.
        let new_size = resolution::size(self.resolution, description.network, saved.method, train)?;
        let is_other_size =
            |longer: u32| new_size != size && side(longer as f32) != size.width.max(size.height);
        Ok(if self.resolution.is_some_and(is_other_size) {
            Some(format!("a size of {size}"))
        } else if self.flips.is_some() && self.flips_for(train) != saved.flips {
            Some(format!("flips {}", if saved.flips { "on" } else { "off" }))
        } else if self.method.is_some_and(|method| method != saved.method) {
            Some("another method".into())
        } else if backbone.is_some() && backbone != description.backbone {
            Some("another backbone".into())
        } else {
            None
        })
    }
}

/// The classes that have training examples. It is an error if there are too few.
fn classes(train: &Split) -> Result<Vec<String>> {
    let counts = train.counts();
    let message = match (train.task, counts.iter().filter(|&&count| count > 0).count()) {
        (Task::Detection, 0) => "its training split has no boxes",
        (Task::Classification, ..2) => {
            "all its training images have one label; a classifier needs at least two classes"
        }
        // An IDX file's labels are positions, so no class can be dropped.
        _ => {
            return Ok(train
                .classes
                .iter()
                .zip(counts)
                .filter(|&(_, count)| count > 0 || train.grey.is_some())
                .map(|(name, _)| name.clone())
                .collect());
        }
    };
    Err(malformed(message).in_file(&train.source))
}
