//! Saving and loading anything that is `Adapt`, as a safetensors file keyed by field path.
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

mod atomic;
mod format;

use std::collections::BTreeMap;
use std::path::Path;

pub use atomic::check_writable;
use overdub_core::{Adapt, Error, ErrorKind, Result, Tensor};

/// Writes every tensor of `value` to a file. If that fails or is killed, what was there is intact.
pub fn save(path: impl AsRef<Path>, value: &impl Adapt) -> Result<()> {
    save_with_notes(path, value, &BTreeMap::new())
}

/// [`save`], with some text by name, which [`Reader::notes`] gives back.
pub fn save_with_notes(
    path: impl AsRef<Path>,
    value: &impl Adapt,
    notes: &BTreeMap<String, String>,
) -> Result<()> {
    let write = || atomic::write(path.as_ref(), &format::encode(&value.tensors()?, notes)?);
    write().map_err(|error| error.in_file(&path))
}

/// A copy of `like` with its tensors read from a file: see [`Reader::load`].
pub fn load<M: Adapt>(path: impl AsRef<Path>, like: &M) -> Result<M> {
    Reader::open(path)?.load(like)
}

/// A safetensors file whose header has been checked, and none of whose tensors has been read.
#[derive(Debug)]
pub struct Reader {
    path: std::path::PathBuf,
    file: format::File,
}

impl Reader {
    /// Opens a file that we or anyone else wrote. One that is cut short is refused here.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let file = format::File::open(&path).map_err(|error| error.in_file(&path))?;
        Ok(Self { path, file })
    }

    /// The text that was saved with the tensors.
    pub fn notes(&self) -> &BTreeMap<String, String> {
        &self.file.notes
    }

    /// The shape of one tensor, if the file has it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.file.entries.get(name).map(|entry| &entry.shape[..])
    }

    /// Every tensor, on the CPU.
    pub fn tensors(mut self) -> Result<BTreeMap<String, Tensor>> {
        let names: Vec<_> = self.file.entries.keys().cloned().collect();
        let read = names.into_iter().map(|name| self.file.read(&name).map(|tensor| (name, tensor)));
        read.collect::<Result<_>>().map_err(|error| error.in_file(&self.path))
    }

    /// A copy of `like` with each tensor replaced by the file's, on the same device as before.
    ///
    /// The names, shapes and element types must all agree, which is checked before anything is
    /// read. The one exception is PyTorch's `num_batches_tracked`, which our batch norm doesn't keep.
    pub fn load<M: Adapt>(mut self, like: &M) -> Result<M> {
        let loaded = self.check(&like.tensors()?).and_then(|()| {
            like.adapt(|leaf| self.file.read(leaf.path())?.to(leaf.tensor().device()))
        });
        loaded.map_err(|error| error.in_file(&self.path))
    }

    fn check(&self, wanted: &BTreeMap<String, Tensor>) -> Result<()> {
        const SHOWN: usize = 8;
        let entries = &self.file.entries;
        let lacking = wanted.iter().filter_map(|(name, x)| match entries.get(name) {
            None => Some(format!("`{name}` is missing")),
            Some(found) if found.shape == x.shape() && found.dtype() == Some(x.dtype()) => None,
            Some(found) => Some(format!("`{name}` is {found}, not {}{:?}", x.dtype(), x.shape())),
        });
        let is_extra =
            |name: &&String| !wanted.contains_key(*name) && !name.ends_with("num_batches_tracked");
        let extra = entries.keys().filter(is_extra).map(|name| format!("`{name}` is unexpected"));
        let mut faults: Vec<_> = lacking.chain(extra).collect();
        if faults.is_empty() {
            return Ok(());
        }
        if faults.len() > SHOWN {
            let more = faults.drain(SHOWN..).count();
            faults.push(format!("and {more} more"));
        }
        Err(Error::new(
            ErrorKind::Format,
            format!("it doesn't fit the model: {}", faults.join("; ")),
        ))
    }
}
