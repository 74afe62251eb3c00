//! The metadata that every file format gives for a tensor before its elements are read.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::Read;

use overdub_core::{DType, Error, ErrorKind, Result, ensure};

pub(super) type Entries = BTreeMap<String, Entry>;
pub(super) type Notes = BTreeMap<String, String>;

/// One tensor of a file.
#[derive(Debug)]
pub(super) struct Entry {
    /// Its name in the file.
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    /// The element type, or the name of the stored type if tensors don't support it.
    pub(super) dtype: Result<DType, String>,
    /// The first of its names in the file. PyTorch stores a tied weight once, under all its names.
    pub(super) first_name: String,
}

impl Entry {
    pub(super) fn new(name: &str, shape: Vec<usize>, dtype: Result<DType, String>) -> Self {
        Self { name: name.to_owned(), shape, dtype, first_name: name.to_owned() }
    }
}

impl Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{:?}",
            self.dtype.clone().map_or_else(|name| name, |dtype| dtype.to_string()),
            self.shape
        )
    }
}

pub(super) fn malformed(message: impl Display) -> Error {
    Error::new(ErrorKind::Format, message)
}

/// Returns the bytes that `shape` takes at `size` bytes per element, saturating on overflow.
pub(super) fn byte_count(shape: &[usize], size: usize) -> usize {
    shape.iter().fold(size, |bytes, &len| bytes.saturating_mul(len))
}

/// Reads the bytes of a tensor of this shape. Memory is only touched as the bytes arrive.
pub(super) fn read_bytes(from: impl Read, shape: &[usize], size: usize) -> Result<Vec<u8>> {
    let (mut bytes, len) = (Vec::new(), byte_count(shape, size));
    bytes.try_reserve_exact(len).map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
    from.take(len as u64).read_to_end(&mut bytes)?;
    ensure!(bytes.len() == len, Format, "it is cut short; copy it again");
    Ok(bytes)
}
