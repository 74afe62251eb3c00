//! Replacing a file all at once, or not at all.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use overdub_core::{Error, ErrorKind, Result};
use tempfile::NamedTempFile;

/// Checks that a file could be saved at `path`, so that a long job can fail before it starts.
#[doc(hidden)]
pub fn check_writable(path: impl AsRef<Path>) -> Result<()> {
    draft(path.as_ref()).map(drop).map_err(|error| error.in_file(&path))
}

/// Writes any file. If that fails or is killed, what was there is intact.
#[doc(hidden)]
pub fn write_whole(path: impl AsRef<Path>, contents: impl Read) -> Result<()> {
    Staged::new(path.as_ref(), contents)?.commit()
}

/// A file that is whole on disk, but has yet to take its place. Dropping it deletes it.
#[derive(Debug)]
#[doc(hidden)]
pub struct Staged(NamedTempFile, PathBuf);

impl Staged {
    /// Writes it beside `path`.
    pub fn new(path: &Path, mut contents: impl Read) -> Result<Self> {
        let mut write = || {
            let (draft, target) = draft(path)?;
            io::copy(&mut contents, &mut draft.as_file())?;
            // Without this, a crash could keep the rename and lose the bytes.
            draft.as_file().sync_all()?;
            Ok(Self(draft, target))
        };
        write().map_err(|error: Error| error.in_file(path))
    }

    /// Renames it over whatever is there.
    pub fn commit(self) -> Result<()> {
        let Self(draft, target) = self;
        draft.persist(&target).map(drop).map_err(|own| Error::from(own.error).in_file(&target))
    }
}

/// An empty file beside the one that `path` leads to, and that one's path.
fn draft(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    let refuse = |message| Err(Error::new(ErrorKind::Io, message));
    let target = std::fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let existing = target.metadata().ok();
    let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    if target.file_name().is_none()
        || names_folder
        || existing.as_ref().is_some_and(|found| !found.is_file())
    {
        return refuse("it isn't a plain file; give the name of a file to write");
    }
    let folder =
        target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if !folder.is_dir() {
        return refuse("its folder doesn't exist; create that first");
    }
    // Opened as any new file is, so that it gets the usual permissions.
    let create = |path: &Path| std::fs::File::create_new(path);
    let draft =
        tempfile::Builder::new().prefix(".overdub-").suffix(".partial").make_in(folder, create)?;
    if let Some(existing) = existing {
        draft.as_file().set_permissions(existing.permissions())?;
    }
    Ok((draft, target))
}
