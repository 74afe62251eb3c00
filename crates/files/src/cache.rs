//! The cache folder, which holds what has been measured or compiled for this machine.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use crate::identity::folder_of;
use crate::staged::StagedFile;

/// A larger file can't be one that we wrote, and is ignored.
const MAX_BYTES: u64 = 64 << 20;

/// Returns `OVERDUB_CACHE_DIR`, or else `overdub` in the user's cache folder. It may not exist yet.
pub fn cache_folder() -> Option<PathBuf> {
    let chosen = env::var_os("OVERDUB_CACHE_DIR").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("overdub")))
}

/// Replaces a cached file atomically, and creates its folders. It takes no lock and keeps no
/// backup, since any process may write the file, and it can always be made again.
pub fn write_to_cache(path: &Path, contents: impl Read) -> io::Result<()> {
    fs::create_dir_all(folder_of(path))?;
    StagedFile::new(path, contents)?.commit(path)
}

/// FNV-1a, which unlike the standard hasher is the same in every release of Rust.
fn checksum(bytes: &[u8]) -> String {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3);
    format!("{:016x}", bytes.iter().fold(0xCBF2_9CE4_8422_2325, step))
}

/// A file in the [`cache_folder`]. It has a heading that says what it is valid for, then a body,
/// then a line with the checksum of both. A file with another heading or a wrong checksum counts as
/// missing.
#[derive(Debug)]
pub struct CacheFile {
    path: Option<PathBuf>,
    heading: String,
}

impl CacheFile {
    /// The `*` in `name` becomes the heading's checksum, so that each heading has a file of its own.
    pub fn new(name: &str, heading: impl Into<String>) -> Self {
        let heading = heading.into() + "\n";
        let name = name.replace('*', &checksum(heading.as_bytes()));
        Self { path: cache_folder().map(|folder| folder.join(name)), heading }
    }

    /// Returns the body, unless the file is missing or damaged.
    pub fn read(&self) -> Option<Vec<u8>> {
        let path = self.path.as_ref()?;
        path.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_BYTES)?;
        let bytes = fs::read(path).ok()?;
        let (content, sum) = bytes.strip_suffix(b"\n")?.split_last_chunk::<16>()?;
        let body = content.strip_prefix(self.heading.as_bytes())?;
        (sum == checksum(content).as_bytes()).then(|| body.to_vec())
    }

    /// Replaces the file atomically, and returns its path.
    pub fn write(&self, body: &[u8]) -> io::Result<&Path> {
        let Some(path) = self.path.as_deref() else {
            return Err(io::Error::other("there is no cache folder; set OVERDUB_CACHE_DIR"));
        };
        let mut bytes = [self.heading.as_bytes(), body].concat();
        bytes.extend((checksum(&bytes) + "\n").bytes());
        write_to_cache(path, &bytes[..]).map(|()| path).map_err(|error| {
            let (folder, advice) = (folder_of(path), "set OVERDUB_CACHE_DIR to another folder");
            io::Error::new(error.kind(), format!("{}: {error}; {advice}", folder.display()))
        })
    }
}
