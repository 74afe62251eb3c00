//! The bytes of a safetensors file: a header's length, the header as JSON, then the elements.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek, SeekFrom};

use overdub_core::{DType, Result, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use serde::{Deserialize, Serialize};

use super::entry::{Entries, Entry, Notes, malformed, read_bytes};

/// The newest version of what we put in the metadata.
const VERSION: u32 = 1;
/// All of it goes under one key, because the order of several would vary from run to run.
const KEY: &str = "overdub";
/// The limit that the format itself sets.
const MAX_HEADER: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 8] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

#[derive(Serialize, Deserialize)]
struct Stamp<N> {
    version: u32,
    #[serde(default)]
    notes: N,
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

/// A file whose header has been checked.
#[derive(Debug)]
pub(super) struct File {
    file: std::fs::File,
    /// Where each tensor's bytes start.
    starts: BTreeMap<String, u64>,
}

impl File {
    /// Reads the header, and checks every size in it against the file's length.
    pub(super) fn open(mut file: std::fs::File) -> Result<(Self, Entries, Notes)> {
        let (len, mut prefix) = (file.metadata()?.len(), [0; 8]);
        let unreadable = || malformed("it is cut short, or isn't a safetensors, .npy or .npz file");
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

        let (mut entries, mut starts) = (BTreeMap::new(), BTreeMap::new());
        for (name, info) in header.tensors() {
            let known = DTYPES.iter().find(|pair| pair.1 == info.dtype).map(|pair| pair.0);
            let dtype = known.ok_or_else(|| info.dtype.to_string().to_lowercase());
            starts.insert(name.clone(), first + info.data_offsets.0 as u64);
            entries.insert(name.clone(), Entry { name, shape: info.shape.clone(), dtype });
        }
        let stamp = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let notes = stamp.map(|stamp| read_notes(stamp)).transpose()?.unwrap_or_default();
        Ok((Self { file, starts }, entries, notes))
    }

    pub(super) fn read(&mut self, entry: &Entry, dtype: DType) -> Result<Tensor> {
        self.file.seek(SeekFrom::Start(self.starts[&entry.name]))?;
        let mut bytes = read_bytes(&mut self.file, &entry.shape, dtype.size())?;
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
