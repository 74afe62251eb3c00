//! Which file a path leads to, however it is spelt.

use std::io;
use std::path::{Path, PathBuf};

use crate::error::refuse;

/// The most links that Linux follows in one path.
const MAX_LINKS: usize = 40;

/// Identifies a file. All paths and links that lead to one file have the same id.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct FileId(#[cfg(unix)] [u64; 2], #[cfg(not(unix))] PathBuf);

impl FileId {
    /// `None` if there is no such file.
    #[cfg(unix)]
    pub(crate) fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::from_metadata)
    }

    /// `None` if there is no such file.
    #[cfg(not(unix))]
    pub(crate) fn of(path: &Path) -> Option<Self> {
        path.canonicalize().ok().map(Self)
    }

    #[cfg(unix)]
    pub(crate) fn from_metadata(metadata: &std::fs::Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        Self([metadata.dev(), metadata.ino()])
    }
}

/// Follows any symbolic links in `path` to the file that should be replaced, so that the links
/// survive the write.
pub(crate) fn target_of(path: &Path) -> io::Result<PathBuf> {
    let follow = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), follow);
    let target = chain.take(MAX_LINKS).last().unwrap_or_default();
    let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    let is_special = target.symlink_metadata().is_ok_and(|found| !found.is_file())
        || path.metadata().is_ok_and(|found| !found.is_file());
    if target.file_name().is_none() || names_folder || is_special {
        return refuse("it isn't a plain file; give the name of a file to write");
    }
    if !folder_of(&target).is_dir() {
        return refuse("its folder doesn't exist; create that first");
    }
    Ok(target)
}

pub(crate) fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Shortens a long file name, so that a name made from it stays within the usual limit of 255
/// bytes.
pub(crate) fn shortened(name: &std::ffi::OsStr) -> String {
    const MAX_BYTES: usize = 200;
    let mut text = name.to_string_lossy().into_owned();
    if let Some((end, _)) = text.char_indices().find(|&(position, _)| position >= MAX_BYTES) {
        text.replace_range(end.., &format!("~{:08x}", crc32fast::hash(name.as_encoded_bytes())));
    }
    text
}
