//! NumPy's `.npz`: a ZIP archive of `.npy` files, compressed or not.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Cursor, Read, Write};

use overdub_core::{Result, Tensor};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::entry::{Entries, Entry, malformed};
use super::npy::{self, Header};

pub(super) fn damaged(error: impl std::fmt::Display) -> overdub_core::Error {
    malformed(format!("it is a damaged ZIP archive ({error}); copy it again"))
}

pub(super) fn encode(tensors: &BTreeMap<String, Tensor>) -> Result<Vec<u8>> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, tensor) in tensors {
        let bytes = npy::encode(tensor)?;
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        let options = options.large_file(bytes.len() >= u32::MAX as usize);
        archive.start_file(format!("{name}.npy"), options).map_err(malformed)?;
        archive.write_all(&bytes)?;
    }
    Ok(archive.finish().map_err(malformed)?.into_inner())
}

/// An archive, and the position of each array in it.
#[derive(Debug)]
pub(super) struct Archive(ZipArchive<File>, BTreeMap<String, usize>);

impl Archive {
    pub(super) fn open(zip: ZipArchive<File>) -> Result<(Self, Entries)> {
        let (mut archive, mut entries) = (Self(zip, BTreeMap::new()), Entries::new());
        for index in 0..archive.0.len() {
            let mut member = archive.0.by_index(index).map_err(damaged)?;
            let (path, len) =
                (String::from_utf8_lossy(member.name_raw()).into_owned(), member.size());
            let foreign = || {
                malformed(format!(
                    "it holds `{path}`, which isn't a NumPy array; save it as safetensors or .npz"
                ))
            };
            let name = path.strip_suffix(".npy").ok_or_else(foreign)?;
            let header = Header::read(&mut member, len).map_err(|error| error.in_file(&path))?;
            entries.insert(name.to_owned(), header.entry(name));
            archive.1.insert(name.to_owned(), index);
        }
        Ok((archive, entries))
    }

    pub(super) fn read(&mut self, entry: &Entry) -> Result<Tensor> {
        let mut member = self.0.by_index(self.1[&entry.name]).map_err(damaged)?;
        let len = member.size();
        let tensor = Header::read(&mut member, len)?.tensor(&mut member)?;
        // The checksum is compared when the end is reached.
        match member.read(&mut [0]).map_err(damaged)? {
            0 => Ok(tensor),
            _ => Err(damaged("an array is longer than it says")),
        }
    }
}
