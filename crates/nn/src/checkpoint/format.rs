//! The bytes of a safetensors file: a header's length, the header as JSON, then the elements.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use overdub_core::{DType, Error, ErrorKind, Result, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use serde::{Deserialize, Serialize};

/// The newest version of what we put in the metadata.
const VERSION: u32 = 1;
/// All of it goes under one key, because the order of several would vary from run to run.
const KEY: &str = "overdub";
/// The limit that the format itself sets.
const MAX_HEADER: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 6] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

#[derive(Serialize, Deserialize)]
struct Stamp<Notes> {
    version: u32,
    #[serde(default)]
    notes: Notes,
}

fn malformed(message: impl Display) -> Error {
    Error::new(ErrorKind::Format, message)
}

/// Converts between the machine's byte order and the file's, which is little-endian.
fn swap_if_big_endian(bytes: &mut [u8], dtype: DType) {
    if cfg!(target_endian = "big") {
        bytes.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
}

pub(super) fn encode(
    tensors: &BTreeMap<String, Tensor>,
    notes: &BTreeMap<String, String>,
) -> Result<Vec<u8>> {
    if tensors.contains_key("__metadata__") {
        return Err(malformed("the format reserves the name `__metadata__`"));
    }
    let mut contents = Vec::new();
    for tensor in tensors.values() {
        let mut bytes = tensor.to_bytes()?;
        swap_if_big_endian(&mut bytes, tensor.dtype());
        contents.push(bytes);
    }
    let mut views = Vec::new();
    for ((name, tensor), bytes) in tensors.iter().zip(&contents) {
        let stored = DTYPES.iter().find(|pair| pair.0 == tensor.dtype());
        let (_, dtype) =
            stored.ok_or_else(|| malformed(format!("{} can't be stored", tensor.dtype())))?;
        views.push((
            name,
            TensorView::new(*dtype, tensor.shape().to_vec(), bytes).map_err(malformed)?,
        ));
    }
    let stamp = serde_json::to_string(&Stamp { version: VERSION, notes }).map_err(malformed)?;
    safetensors::serialize(views, Some(HashMap::from([(KEY.to_owned(), stamp)]))).map_err(malformed)
}

/// One tensor of a file.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) shape: Vec<usize>,
    stored: Dtype,
    start: u64,
    bytes: usize,
}

impl Entry {
    pub(super) fn dtype(&self) -> Option<DType> {
        DTYPES.iter().find(|pair| pair.1 == self.stored).map(|pair| pair.0)
    }
}

impl Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.stored.to_string().to_lowercase(), self.shape)
    }
}

#[derive(Debug)]
pub(super) struct File {
    file: std::fs::File,
    pub(super) entries: BTreeMap<String, Entry>,
    pub(super) notes: BTreeMap<String, String>,
}

impl File {
    /// Reads the header, and checks every size in it against the file's length.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let mut file = std::fs::File::open(path)?;
        let (len, mut prefix) = (file.metadata()?.len(), [0; 8]);
        let unreadable = || malformed("it is cut short, or isn't a safetensors file");
        file.read_exact(&mut prefix).map_err(|error| match error.kind() {
            std::io::ErrorKind::UnexpectedEof => unreadable(),
            _ => error.into(),
        })?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > MAX_HEADER.min(len.saturating_sub(8)) {
            return Err(unreadable());
        }
        let mut header = vec![0; header_len as usize];
        file.read_exact(&mut header)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| malformed(format!("its safetensors header is damaged ({error})")))?;
        let (first, expected) =
            (8 + header_len, (8 + header_len).saturating_add(header.data_len() as u64));
        if len != expected {
            let message =
                format!("it has {len} bytes, but its header describes {expected}; copy it again");
            return Err(malformed(message));
        }

        let entries = header.tensors().into_iter().map(|(name, info)| {
            let (start, end) = info.data_offsets;
            let shape = info.shape.clone();
            (
                name,
                Entry {
                    shape,
                    stored: info.dtype,
                    start: first + start as u64,
                    bytes: end - start,
                },
            )
        });
        let stamp = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let notes = stamp.map(|stamp| read_notes(stamp)).transpose()?.unwrap_or_default();
        Ok(Self { file, entries: entries.collect(), notes })
    }

    pub(super) fn read(&mut self, name: &str) -> Result<Tensor> {
        let entry =
            self.entries.get(name).ok_or_else(|| malformed(format!("`{name}` is missing")))?;
        let unsupported =
            || malformed(format!("`{name}` is {entry}, a type that tensors can't hold"));
        let dtype = entry.dtype().ok_or_else(unsupported)?;
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(entry.bytes)
            .map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
        self.file.seek(SeekFrom::Start(entry.start))?;
        (&self.file).take(entry.bytes as u64).read_to_end(&mut bytes)?;
        swap_if_big_endian(&mut bytes, dtype);
        Tensor::from_bytes(&bytes, dtype, &entry.shape)
    }
}

fn read_notes(stamp: &str) -> Result<BTreeMap<String, String>> {
    let damaged = |error| malformed(format!("its metadata is damaged ({error})"));
    let Stamp::<serde_json::Value> { version, notes } =
        serde_json::from_str(stamp).map_err(damaged)?;
    if version > VERSION {
        let newest = format!("this release reads up to {VERSION}; upgrade Overdub");
        return Err(malformed(format!("it has format version {version}, but {newest}")));
    }
    serde_json::from_value(notes).map_err(damaged)
}
