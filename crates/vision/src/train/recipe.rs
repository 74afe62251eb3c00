//! The settings that go with a kind of network and a method. They were chosen on validation splits.

use overdub_nn::optim::{AdamW, Group, Schedule};

use super::Method;
use crate::model::Kind;
use crate::networks::SmallCnn;

/// A pretrained backbone's learning rate, as a share of the new layers'.
const BACKBONE_RATE: f64 = 0.5;
const IMAGES_A_RANK: usize = 4;
/// In an epoch.
const LEAST_STEPS: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Recipe {
    /// The batch that the rate was chosen for.
    batch: usize,
    rate: f64,
    weight_decay: f64,
    pub(super) smoothing: f64,
    /// The epochs are as many as show this many images, within the limits.
    showings: usize,
    epochs: [usize; 2],
    kind: Kind,
    method: Method,
}

impl Recipe {
    pub(super) fn of(kind: Kind, method: Method) -> Self {
        let (batch, rate, weight_decay, smoothing, showings, epochs) = match (kind, method) {
            (Kind::SmallCnn, _) => (SmallCnn::BATCH, 2e-3, 0.0, 0.0, 0, [5, 5]),
            (Kind::Probe, _) => (32, 1e-3, 1.0, 0.0, 15_000, [10, 100]),
            (Kind::Classifier, Method::FromScratch) => (32, 2e-3, 0.05, 0.1, 40_000, [20, 100]),
            (Kind::Classifier, _) => (16, 2e-3, 0.05, 0.1, 8_000, [8, 30]),
            (Kind::Detector, Method::FromScratch) => (8, 2e-3, 0.05, 0.0, 40_000, [30, 300]),
            (Kind::Detector, _) => (8, 2e-3, 0.05, 0.0, 8_000, [10, 150]),
        };
        Self { batch, rate, weight_decay, smoothing, showings, epochs, kind, method }
    }

    /// The usual batch, or more if ranks would have too little to do and an epoch keeps enough steps.
    pub(super) fn batch_for(self, images: usize, ranks: usize) -> usize {
        (IMAGES_A_RANK * ranks).min(images / LEAST_STEPS).max(self.batch)
    }

    /// With Adam, the rate that keeps training alike follows the batch's square root (Malladi and
    /// others, 2022).
    pub(super) fn with_batch(self, batch: usize) -> Self {
        Self { batch, rate: self.rate * (batch as f64 / self.batch as f64).sqrt(), ..self }
    }

    pub(super) fn epochs_for(self, images: usize) -> usize {
        (self.showings / images).clamp(self.epochs[0], self.epochs[1])
    }

    /// Whether the model is a moving average of the weights that are trained.
    pub(super) fn averages(self) -> bool {
        matches!(self.kind, Kind::Classifier | Kind::Detector)
    }

    /// Whether the backbone's stem stays as it was pretrained, which saves a quarter of each step.
    pub(super) fn freezes_stem(self) -> bool {
        (self.kind, self.method) == (Kind::Detector, Method::FineTune)
    }

    pub(super) fn schedule(self, steps: u64) -> Schedule {
        let warmup = (steps / 20).min(500);
        match self.kind {
            Kind::SmallCnn => Schedule::one_cycle(self.rate, steps),
            _ => Schedule::cosine(self.rate, self.rate / 100.0, steps - warmup).warmup(warmup),
        }
    }

    pub(super) fn optimizer(self) -> AdamW {
        let optimizer = AdamW::new(0.0)
            .weight_decay(self.weight_decay)
            .group("*bias", Group::new().weight_decay(0.0));
        let (frozen, slow) = (Group::new().frozen(true), Group::new().rate_factor(BACKBONE_RATE));
        match self.method {
            Method::FromScratch => optimizer,
            Method::Head => optimizer.group("backbone", frozen).group("norm", frozen),
            _ if self.freezes_stem() => {
                optimizer.group("backbone", slow).group("backbone.stem", frozen)
            }
            Method::FineTune => optimizer.group("backbone", slow),
        }
    }
}
