//! A model as one safetensors file: the network's tensors, and JSON notes that describe the rest.
//!
//! Until its run has finished, the file also holds the tensors that a resume needs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use overdub_core::context::without_contexts;
use overdub_core::random::Generator;
use overdub_core::{Adapt, Result, ensure};
use overdub_nn::checkpoint::{self, Destination, Reader};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::malformed;
use crate::train::Record;

/// The prefix of the tensors that only an unfinished run needs.
pub(crate) const TRAINING_PREFIX: &str = "training/";
const DESCRIPTION_NOTE: &str = "model";
const RECORD_NOTE: &str = "training";
const EXPORT_EXTENSIONS: [&str; 2] = ["onnx", "mlmodel"];

/// Everything about a model but its weights, such as its architecture and its classes.
pub trait Description: Serialize + DeserializeOwned {
    /// The network that it describes.
    type Network: Adapt + Clone;
    /// The settings that its toolkit adds to the [`Record`] of a run.
    type Settings: Serialize + DeserializeOwned + Clone;

    /// What an error calls these models, such as `a classifier or a detector`.
    const KIND: &'static str;

    /// Builds an untrained network, for the file's weights to be loaded into.
    ///
    /// The description may be damaged. So check any size in it against the file's tensors before
    /// allocating that much.
    fn blank_network(&self, file: &Reader) -> Result<Self::Network>;
}

/// What a model's file holds.
#[derive(Debug)]
pub struct Contents<D: Description> {
    /// What the model is.
    pub description: D,
    /// Its network, on the CPU.
    pub network: D::Network,
    /// How it was trained, if the file says.
    pub record: Option<Record<D::Settings>>,
}

/// Writes a model. If that fails, any file that was there is intact.
pub fn save<D: Description>(
    path: impl Destination,
    description: &D,
    network: &D::Network,
    record: Option<&Record<D::Settings>>,
) -> Result<()> {
    checkpoint::save_with_notes(path, network, &notes(description, record)?)
}

/// Reads a model, whether its run has finished or not.
pub fn open<D: Description>(path: &Path) -> Result<Contents<D>> {
    let reader = match Reader::open(path) {
        Err(_) if has_extension(path, &EXPORT_EXTENSIONS) && path.is_file() => {
            let cause = "it is an export, for other programs; give the model that `train` saved";
            return Err(malformed(cause).in_file(path));
        }
        opened => opened?,
    };
    let reader =
        reader.renamed(|name| (!name.starts_with(TRAINING_PREFIX)).then(|| name.into()))?;
    let blank = described_by::<D>(&reader).map_err(|error| error.in_file(path))?;
    let network = reader.load(&blank.network)?;
    check_weights(&network).map_err(|error| error.in_file(path))?;
    Ok(Contents { network, ..blank })
}

/// Whether a file should be opened as a model and not as data, by its name or its first bytes.
pub fn looks_like_model(path: &Path) -> bool {
    let mut start = [0; 9];
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    // A safetensors file has the length of its header in 8 bytes, and then the header as JSON.
    is_read && matches!(start, [.., 0, 0, 0, 0, b'{'])
        || has_extension(path, &["safetensors"])
        || has_extension(path, &EXPORT_EXTENSIONS)
}

/// Fails if a model under this name would be mistaken for a file of another format.
pub(crate) fn check_name(path: &Path) -> Result<()> {
    let advice = if has_extension(path, &EXPORT_EXTENSIONS) {
        "name it .safetensors, and then export that"
    } else if has_extension(path, &["npy", "npz"]) {
        "name it .safetensors"
    } else {
        return Ok(());
    };
    Err(malformed(format!("a model is saved as safetensors; {advice}")).in_file(path))
}

pub(crate) fn notes<D: Description>(
    description: &D,
    record: Option<&Record<D::Settings>>,
) -> Result<BTreeMap<String, String>> {
    let mut notes = BTreeMap::new();
    notes.insert(DESCRIPTION_NOTE.into(), serde_json::to_string(description).map_err(malformed)?);
    if let Some(record) = record {
        notes.insert(RECORD_NOTE.into(), serde_json::to_string(record).map_err(malformed)?);
    }
    Ok(notes)
}

/// Reads a file's notes, and builds the untrained network that they describe.
fn described_by<D: Description>(reader: &Reader) -> Result<Contents<D>> {
    let description: D = read_note(reader, DESCRIPTION_NOTE)?
        .ok_or_else(|| malformed(format!("it isn't {}; make one with `overdub train`", D::KIND)))?;
    let record = read_note(reader, RECORD_NOTE)?;
    // With a separate generator, loading leaves the caller's random numbers as they were.
    let network = Generator::new(0).scope(|| description.blank_network(reader))?;
    Ok(Contents { description, network, record })
}

fn read_note<T: DeserializeOwned>(reader: &Reader, name: &str) -> Result<Option<T>> {
    let parsed = reader.notes().get(name).map(|note| serde_json::from_str(note)).transpose();
    parsed.map_err(|error| {
        malformed(format!("its description is damaged or from a newer release ({error})"))
    })
}

/// Training never saves a weight that isn't finite, so one reveals damage in a file with no checksum.
fn check_weights(network: &impl Adapt) -> Result<()> {
    for (name, weights) in network.tensors()? {
        let total: f32 = without_contexts(|| weights.sum_all()?.item())?;
        ensure!(total.is_finite(), Format, "it is damaged: `{name}` isn't finite; copy it again");
    }
    Ok(())
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let found = path.extension().unwrap_or_default();
    extensions.iter().any(|extension| found.eq_ignore_ascii_case(extension))
}
