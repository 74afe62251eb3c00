//! Saving and loading anything that is `Adapt`, keyed by field path.
//!
//! A file is written as safetensors, unless its name ends in `.npz`, or in `.npy` for one tensor. It is
//! read by its contents. A safetensors or `.npz` file that we write has a checksum, so damage is an error.
//!
//! PyTorch's `.pt`, `.pth` and `.bin` files are read too, and nothing in them is run: see [`Reader`].
//!
//! ```
//! use overdub::prelude::*;
//! use overdub::{checkpoint, nn};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.safetensors");
//! let trained = nn::Linear::new(4, 2)?;
//! checkpoint::save(&path, &trained)?;
//! let loaded = checkpoint::load(&path, &nn::Linear::new(4, 2)?)?;
//! assert_eq!(loaded.weight.to_vec::<f32>()?, trained.weight.to_vec::<f32>()?);
//! # Ok::<(), overdub::Error>(())
//! ```

mod entry;
mod npy;
mod npz;
mod pytorch;
mod reader;
mod run;
mod safetensors;
pub(crate) mod shards;

use std::collections::BTreeMap;
use std::path::Path;

use overdub_core::{Adapt, Result, Tensor, ensure};
pub use overdub_files::Destination;
pub use reader::Reader;
pub use run::Run;

/// Writes every tensor of `value` to a file. If the write fails or the process is killed, any
/// existing file stays intact.
pub fn save(path: impl Destination, value: &impl Adapt) -> Result<()> {
    save_with_notes(path, value, &BTreeMap::new())
}

/// Like [`save`], but also stores named text notes, which [`Reader::notes`] returns. Only the
/// safetensors format can hold notes.
pub fn save_with_notes(
    path: impl Destination,
    value: &impl Adapt,
    notes: &BTreeMap<String, String>,
) -> Result<()> {
    let output = path.output()?;
    let bytes = value.tensors().and_then(|tensors| encode(output.path(), &tensors, notes));
    Ok(output.write(&bytes.map_err(|error| error.in_file(output.path()))?[..])?)
}

/// A copy of `like` with its tensors read from a file: see [`Reader::load`].
pub fn load<M: Adapt>(path: impl AsRef<Path>, like: &M) -> Result<M> {
    Reader::open(path)?.load(like)
}

fn encode(
    path: &Path,
    tensors: &BTreeMap<String, Tensor>,
    notes: &entry::Notes,
) -> Result<Vec<u8>> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    if extension != "npy" && extension != "npz" {
        return safetensors::encode(tensors, notes);
    }
    ensure!(
        notes.is_empty(),
        Format,
        "NumPy's formats can't hold all of this; name the file .safetensors"
    );
    if extension == "npz" {
        return npz::encode(tensors);
    }
    ensure!(
        tensors.keys().eq([""]),
        Format,
        "a .npy file holds one bare tensor; name the file .npz"
    );
    npy::encode(&tensors[""])
}
