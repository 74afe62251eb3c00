//! Files from outside this build: those that earlier releases stored, and damaged ones.
#![expect(clippy::disallowed_methods, reason = "the tests make their own files")]

mod fuzz;
mod stored;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;

/// A file or folder of format version 1.
fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/1").join(name)
}

/// The bytes of a stored model, which is kept gzipped.
fn stored_model(name: &str) -> Vec<u8> {
    let (packed, mut bytes) = (fs::read(stored(&format!("{name}.safetensors.gz"))), Vec::new());
    GzDecoder::new(&packed.unwrap()[..]).read_to_end(&mut bytes).unwrap();
    bytes
}

/// A safetensors file whose header has been through `change`.
fn with_header(file: &[u8], change: impl FnOnce(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let (len, rest) = file.split_first_chunk().unwrap();
    let (header, elements) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let header = change(header);
    [&(header.len() as u64).to_le_bytes(), &header[..], elements].concat()
}
