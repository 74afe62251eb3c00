//! The bytes of a safetensors file: a header's length, the header as JSON, then the elements.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use overdub_core::{DType, Result, Tensor, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::entry::{Entries, Entry, Notes, malformed};

/// The newest version of what we put in the metadata.
const VERSION: u32 = 1;
/// All our metadata goes under this one key, because the order of several keys would vary from run
/// to run.
const KEY: &str = "overdub";
/// The longest header, in bytes, that the safetensors format allows.
const MAX_HEADER: u64 = 100_000_000;
/// The bytes read at a time for the checksum. A chunk this size stays in the L2 cache.
const CHUNK: usize = 1 << 18;

const DTYPES: [(DType, Dtype); 10] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I8, Dtype::I8),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
    (DType::C64, Dtype::C64),
];

#[derive(Serialize, Deserialize)]
struct Stamp<N> {
    version: u32,
    #[serde(default)]
    notes: N,
    /// See [`Checksum`]. The first files of format 1 have none.
    crc32: Option<u32>,
}

/// A CRC-32 of a file's contents, independent of their layout, so it stays valid when a program
/// copies the tensors and the metadata to another file. It covers the notes as compact JSON, and
/// then each tensor in order of name: `["name","DTYPE",[shape]]` and the elements' bytes.
struct Checksum(crc32fast::Hasher);

impl Checksum {
    fn new(notes: &Notes) -> Self {
        let mut checksum = Self(crc32fast::Hasher::new());
        checksum.0.update(json!(notes).to_string().as_bytes());
        checksum
    }

    fn add(
        &mut self,
        name: &str,
        dtype: Dtype,
        shape: &[usize],
        mut bytes: impl BufRead,
    ) -> io::Result<()> {
        self.0.update(json!([name, dtype, shape]).to_string().as_bytes());
        while let chunk @ [_, ..] = bytes.fill_buf()? {
            let len = chunk.len();
            self.0.update(chunk);
            bytes.consume(len);
        }
        Ok(())
    }
}

/// Converts between the machine's byte order and the file's, which is little-endian.
fn swap_if_big_endian(bytes: &mut [u8], dtype: DType) {
    if cfg!(target_endian = "big") {
        bytes.chunks_mut(dtype.real().size()).for_each(<[u8]>::reverse);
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
    let (mut views, mut checksum) = (Vec::new(), Checksum::new(notes));
    for ((name, tensor), bytes) in tensors.iter().zip(&contents) {
        let stored = DTYPES.iter().find(|pair| pair.0 == tensor.dtype());
        let (_, dtype) = stored.ok_or_else(|| {
            malformed(format!(
                "safetensors has no {}; cast `{name}`, or save it as .npz",
                tensor.dtype()
            ))
        })?;
        checksum.add(name, *dtype, tensor.shape(), &bytes[..])?;
        views.push((
            name,
            TensorView::new(*dtype, tensor.shape().to_vec(), bytes).map_err(malformed)?,
        ));
    }
    let stamp = Stamp { version: VERSION, notes, crc32: Some(checksum.0.finalize()) };
    let stamp = serde_json::to_string(&stamp).map_err(malformed)?;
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
    /// Reads the header, checks every size in it against the file's length, and compares any checksum.
    pub(super) fn open(mut file: std::fs::File) -> Result<(Self, Entries, Notes)> {
        let (len, mut start) = (file.metadata()?.len(), Vec::new());
        (&file).take(9).read_to_end(&mut start)?;
        let header_len = match start.split_first_chunk() {
            Some((prefix, b"{")) => u64::from_le_bytes(*prefix),
            _ if len == 0 => return Err(malformed("it is empty")),
            _ => return Err(malformed("it isn't a safetensors, .pt, .npy or .npz file")),
        };
        if header_len > MAX_HEADER.min(len - 8) {
            return Err(malformed("it is cut short, or its header is damaged; copy it again"));
        }
        file.seek(SeekFrom::Start(8))?;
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
            entries.insert(name.clone(), Entry::new(&name, info.shape.clone(), dtype));
        }
        let stamp = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let (notes, crc32) = stamp.map(|stamp| read_stamp(stamp)).transpose()?.unwrap_or_default();
        let file = Self { file, starts };
        if let Some(stated) = crc32 {
            let advice =
                "copy it again. If it was edited on purpose, delete `crc32` from its metadata";
            let is_intact = file.checksum(&header, &notes)? == stated;
            ensure!(is_intact, Format, "it is damaged: it doesn't match its checksum; {advice}");
        }
        Ok((file, entries, notes))
    }

    fn checksum(&self, header: &Metadata, notes: &Notes) -> io::Result<u32> {
        let (mut checksum, mut file) = (Checksum::new(notes), &self.file);
        for (name, info) in BTreeMap::from_iter(header.tensors()) {
            let len = info.data_offsets.1 - info.data_offsets.0;
            file.seek(SeekFrom::Start(self.starts[&name]))?;
            let bytes = BufReader::with_capacity(len.min(CHUNK), file.take(len as u64));
            checksum.add(&name, info.dtype, &info.shape, bytes)?;
        }
        Ok(checksum.0.finalize())
    }

    pub(super) fn read(&mut self, entry: &Entry, dtype: DType) -> Result<Tensor> {
        self.file.seek(SeekFrom::Start(self.starts[&entry.name]))?;
        Tensor::from_reader(&self.file, dtype, &entry.shape)
    }
}

/// Parses our metadata, and returns the notes and the checksum, if there is one.
fn read_stamp(stamp: &str) -> Result<(Notes, Option<u32>)> {
    let damaged = |error| malformed(format!("its metadata is damaged ({error})"));
    let Stamp::<serde_json::Value> { version, notes, crc32 } =
        serde_json::from_str(stamp).map_err(damaged)?;
    if version > VERSION {
        let newest = format!("this release reads up to {VERSION}; upgrade Overdub");
        return Err(malformed(format!("it has format version {version}, but {newest}")));
    }
    Ok((serde_json::from_value(notes).map_err(damaged)?, crc32))
}
