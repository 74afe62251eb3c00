//! Reading a data set's files, which lie on disk or in zips. Nothing is unpacked to disk.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use overdub_core::{Error, Result, ensure};
use zip::ZipArchive;
use zip::result::ZipError;

use super::{File, paths};
use crate::data::Encoding;
use crate::{malformed, picture};

const MAX_FILES: usize = 2_000_000;
/// Photos barely shrink in a zip, and labels to about a thirtieth.
const MAX_GROWTH: u64 = 100;
/// Any zip may unpack to this many bytes, since plain drawings compress far better.
const ALLOWED_BYTES: u64 = 256 << 20;

/// An open zip, which is within the limits.
#[derive(Debug)]
struct Archive {
    path: File,
    zip: Mutex<ZipArchive<BufReader<fs::File>>>,
}

#[derive(Debug)]
struct Member {
    archive: Arc<Archive>,
    position: usize,
    len: u64,
}

/// Where the files are: on disk, except for those of the zips that have been added.
#[derive(Debug, Default)]
pub(in crate::data) struct Storage {
    members: HashMap<File, Member>,
    /// The encoding of any names in a zip that aren't UTF-8.
    encoding: Option<Encoding>,
}

impl Storage {
    pub(super) fn new(encoding: Option<Encoding>) -> Self {
        Self { members: HashMap::new(), encoding }
    }

    /// Windows writes names in its language's old encoding, and doesn't say which that is.
    fn name<'a>(&self, bytes: &'a [u8]) -> Result<Cow<'a, str>> {
        match (str::from_utf8(bytes), self.encoding) {
            (Ok(name), _) => Ok(name.into()),
            (Err(_), Some(encoding)) => Ok(encoding.0.decode_without_bom_handling(bytes).0),
            (Err(_), None) => Err(malformed(format!(
                "the name `{}` in it isn't UTF-8; unpack it, or name the encoding, as in --encoding gbk",
                String::from_utf8_lossy(bytes)
            ))),
        }
    }

    /// Makes a zip's files readable, and returns their paths.
    pub(super) fn add_zip(&mut self, path: &Path) -> Result<Vec<File>> {
        let file = fs::File::open(path)?;
        let limit = file.metadata()?.len().saturating_mul(MAX_GROWTH).max(ALLOWED_BYTES);
        let zip = ZipArchive::new(BufReader::new(file)).map_err(unreadable)?;
        ensure!(zip.len() <= MAX_FILES, Format, "it holds over {MAX_FILES} files; unpack it");
        let (mut entries, mut total) = (Vec::new(), 0u64);
        for position in 0..zip.len() {
            let entry = zip.by_index_data(position).map_err(unreadable)?;
            ensure!(!entry.encrypted(), Format, "it has a password; unpack it");
            total = total.saturating_add(entry.size());
            ensure!(
                total <= limit,
                Format,
                "it unpacks to over {} MiB, which is the limit for a zip of its size; if you trust it, unpack it",
                limit >> 20
            );
            let name = self.name(entry.name_raw())?;
            let inner = paths::components(&name).join("/");
            if entry.is_file() && !inner.is_empty() {
                entries.push((File::from(path.join(inner)), position, entry.size()));
            }
        }
        entries.sort();
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(malformed(format!("it holds two files as {}", pair[0].0.display())));
        }
        let archive = Arc::new(Archive { path: path.into(), zip: Mutex::new(zip) });
        let add = |(file, position, len): (File, _, _)| {
            self.members.insert(file.clone(), Member { archive: archive.clone(), position, len });
            file
        };
        Ok(entries.into_iter().map(add).collect())
    }

    /// The file on disk that holds this one: its zip, or itself.
    pub(in crate::data) fn on_disk<'a>(&'a self, file: &'a Path) -> &'a Path {
        self.members.get(file).map_or(file, |member| &member.archive.path)
    }

    pub(in crate::data) fn len(&self, file: &Path) -> Result<u64> {
        match self.members.get(file) {
            Some(member) => Ok(member.len),
            None => Ok(fs::metadata(file)?.len()),
        }
    }

    pub(in crate::data) fn read(&self, file: &Path) -> Result<Vec<u8>> {
        self.with_open(file, |reader, _| {
            let mut bytes = Vec::new();
            reader.read_to_end(&mut bytes)?;
            Ok(bytes)
        })
    }

    /// [`read`](Self::read), within the memory that photos share.
    pub(in crate::data) fn read_photo(&self, file: &Path) -> Result<Vec<u8>> {
        self.with_open(file, |reader, len| picture::read_from(reader, len))
    }

    /// Calls `read` with the open file and its length.
    pub(super) fn with_open<T>(
        &self,
        file: &Path,
        read: impl FnOnce(&mut dyn Read, u64) -> Result<T>,
    ) -> Result<T> {
        let Some(Member { archive, position, len }) = self.members.get(file) else {
            let mut file = fs::File::open(file)?;
            let len = file.metadata()?.len();
            return read(&mut file, len);
        };
        let mut zip = archive.zip.lock().unwrap_or_else(PoisonError::into_inner);
        // The limits were checked against the stated lengths. One more byte shows that this one is false.
        let mut reader = zip.by_index(*position).map_err(unreadable)?.take(len + 1);
        let result = read(&mut reader, *len)?;
        ensure!(reader.limit() > 0, Format, "it is longer than its zip says");
        Ok(result)
    }
}

fn unreadable(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => error.into(),
        ZipError::InvalidArchive(_) => {
            malformed(format!("the zip is damaged or cut short ({error})"))
        }
        _ => malformed(format!("the zip can't be read ({error}); unpack it")),
    }
}
