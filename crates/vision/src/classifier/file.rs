//! A classifier as one safetensors file: the network's tensors, and a note that describes the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use overdub_core::Result;
use overdub_core::random::Generator;
use overdub_nn::checkpoint::{self, Reader};
use serde::{Deserialize, Serialize};

use super::Classifier;
use crate::malformed;
use crate::networks::SmallCnn;

const NOTE: &str = "classifier";
const STAGE_NOTE: &str = "training";

/// How far the training of a saved model has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    pub(super) epochs: usize,
    pub(super) seed: u64,
    pub(super) steps_an_epoch: u64,
    pub(super) steps_done: u64,
    /// The checksum of the training split.
    pub(super) data: u32,
}

impl Stage {
    /// That of a file which a [`Trainer`](super::Trainer) saved.
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        let reader = Reader::open(&path)?;
        let stage = reader.notes().get(STAGE_NOTE).and_then(|note| serde_json::from_str(note).ok());
        stage.ok_or_else(|| {
            malformed("it has no record of its training; start a new model").in_file(path)
        })
    }

    /// The steps that have been taken.
    pub fn steps_done(&self) -> u64 {
        self.steps_done
    }

    /// The steps of the whole run.
    pub fn steps(&self) -> u64 {
        self.steps_an_epoch.saturating_mul(self.epochs as u64)
    }

    /// Whether every step has been taken.
    pub fn is_finished(&self) -> bool {
        self.steps_done >= self.steps()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    network: Network,
    height: usize,
    width: usize,
    classes: Vec<String>,
}

/// A network's name fixes its layers and how its input is prepared.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Network {
    SmallCnn,
}

impl Classifier {
    /// Writes one file that holds everything needed to predict. If that fails, what was there is intact.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        checkpoint::save_with_notes(path, &self.network, &self.notes(None)?)
    }

    pub(super) fn notes(&self, stage: Option<Stage>) -> Result<BTreeMap<String, String>> {
        let ([height, width], classes) = (self.size, self.classes.clone());
        let description = serde_json::to_string(&Description {
            network: Network::SmallCnn,
            height,
            width,
            classes,
        });
        let notes = [(NOTE, description)]
            .into_iter()
            .chain(stage.map(|stage| (STAGE_NOTE, serde_json::to_string(&stage))));
        notes.map(|(name, note)| Ok((name.to_owned(), note.map_err(malformed)?))).collect()
    }

    /// Reads a file that [`save`](Self::save) wrote, onto the CPU.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let reader = Reader::open(&path)?;
        let blank = Self::described_by(&reader).map_err(|error| error.in_file(&path))?;
        Ok(Self { network: reader.load(&blank.network)?, ..blank })
    }

    /// An untrained classifier, made only once the file is known to hold that much.
    fn described_by(reader: &Reader) -> Result<Self> {
        let foreign = || malformed("it isn't a classifier; make one with `overdub train`");
        let unreadable = |error| {
            malformed(format!("its description is damaged or from a newer release ({error})"))
        };
        let Description { network: Network::SmallCnn, height, width, classes } =
            serde_json::from_str(reader.notes().get(NOTE).ok_or_else(foreign)?)
                .map_err(unreadable)?;
        let size = [height, width];
        for (name, shape) in SmallCnn::large_weights(size, classes.len()) {
            if reader.shape(name) != Some(&shape) {
                return Err(malformed(format!(
                    "its description needs a tensor `{name}` of {shape:?}, which it lacks"
                )));
            }
        }
        if classes.is_empty() || BTreeSet::from_iter(&classes).len() < classes.len() {
            return Err(malformed("its list of classes is empty or repeats a name"));
        }
        // A generator of its own, so that loading leaves the caller's random numbers as they were.
        let network =
            Generator::new(0).scope(|| SmallCnn::new([1, height, width], classes.len()))?;
        Ok(Self::new(network, size, classes))
    }
}
