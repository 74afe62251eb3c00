//! Saving and opening a model, and checking what a file says of it.

use std::collections::BTreeSet;
use std::path::Path;

use overdub_core::Result;
use overdub_nn::checkpoint::{Destination, Reader};
use overdub_toolkit::model_file::{self, Contents};

use super::{Description, Kind, Model, Network};
use crate::malformed;
use crate::networks::SmallCnn;
use crate::train::{SIDES, Settings};

impl Model {
    /// Writes one file that holds everything needed to predict. If that fails, what was there is intact.
    pub fn save(&self, path: impl Destination) -> Result<()> {
        model_file::save(path, &*self.description, &self.network, self.record.as_deref())
    }

    /// Reads a file that [`save`](Self::save) or a [`Trainer`](crate::Trainer) wrote, onto the CPU.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let Contents { description, network, record } =
            model_file::open::<Description>(path.as_ref())?;
        Ok(Self::new(network, description.into(), record))
    }

    /// Whether a file should be opened as a model and not as data, by its name or its first bytes.
    #[doc(hidden)]
    pub fn looks_like_model(path: &Path) -> bool {
        model_file::looks_like_model(path)
    }
}

impl model_file::Description for Description {
    type Network = Network;
    type Settings = Settings;

    const KIND: &'static str = "a classifier or a detector";

    fn blank_network(&self, file: &Reader) -> Result<Network> {
        self.check(file)?;
        self.network(self.backbone.map(|architecture| architecture.backbone(None)).transpose()?)
    }
}

impl Description {
    fn check(&self, reader: &Reader) -> Result<()> {
        let (Self { size, classes, .. }, count) = (self, self.classes.len());
        let has_sound_sides = [size.width, size.height]
            .iter()
            .all(|side| SIDES.contains(side) && side % SIDES.start() == 0);
        let large = match (self.network, self.backbone) {
            (Kind::SmallCnn, None) => SmallCnn::large_weights(size.axes(), count)
                .map(|(name, shape)| (name, shape.to_vec()))
                .to_vec(),
            (Kind::Probe | Kind::Classifier, Some(_)) if has_sound_sides => {
                vec![("head.bias", vec![count])]
            }
            (Kind::Detector, Some(_)) if has_sound_sides => vec![("classes.bias", vec![count])],
            _ => {
                return Err(malformed(format!(
                    "its description has a backbone or a size ({size}) that doesn't suit its network"
                )));
            }
        };
        if let Some((name, shape)) =
            large.iter().find(|(name, shape)| reader.shape(name) != Some(shape))
        {
            return Err(malformed(format!(
                "its description needs a tensor `{name}` of {shape:?}, which it lacks"
            )));
        }
        if classes.is_empty() || BTreeSet::from_iter(classes).len() < count {
            return Err(malformed("its list of classes is empty or repeats a name"));
        }
        Ok(())
    }
}
