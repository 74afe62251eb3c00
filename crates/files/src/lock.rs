//! Keeping other runs away from an output.
//!
//! A write replaces the output itself, so the lock is on a hidden file beside it. The system releases it
//! however the process ends, and a lock file that a kill leaves behind is simply used again.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::error::refuse;
use crate::identity::{FileId, shortened};

const IN_USE: &str = "another run is writing it; wait for that to end, or give another name";

/// An exclusive lock on an output, which is held until it is dropped.
#[derive(Debug)]
pub(crate) struct Lock {
    path: PathBuf,
    _file: File,
}

/// The path of `target`'s lock file. It contains the target's name, so the file system itself
/// decides whether two spellings name the same file.
pub(crate) fn path_for(target: &Path) -> PathBuf {
    let name = shortened(target.file_name().unwrap_or_default());
    target.with_file_name(format!(".{name}.overdub-lock"))
}

/// Fails if a run holds the lock on `target`.
pub(crate) fn check_free(target: &Path) -> io::Result<()> {
    match File::open(path_for(target)).map(|file| file.try_lock_shared()) {
        Ok(Err(TryLockError::WouldBlock)) => refuse(IN_USE),
        _ => Ok(()),
    }
}

impl Lock {
    /// Locks `target`. Success also shows that its folder is writable.
    pub(crate) fn take(target: &Path) -> io::Result<Self> {
        let path = path_for(target);
        loop {
            let opened = File::options().append(true).create(true).open(&path);
            // A lock file that another user left behind isn't writable, but can still be locked.
            let file = opened.or_else(|error| File::open(&path).map_err(|_| error))?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return refuse(IN_USE),
                // The last holder deleted this file after it was opened here.
                Ok(()) if !is_still_at(&file, &path)? => {}
                // Some clusters' file systems have no locks, and must still be usable.
                Ok(()) | Err(TryLockError::Error(_)) => return Ok(Self { path, _file: file }),
            }
        }
    }

    pub(crate) fn id(&self) -> Option<FileId> {
        FileId::of(&self.path)
    }
}

#[cfg(unix)]
fn is_still_at(file: &File, path: &Path) -> io::Result<bool> {
    Ok(FileId::of(path) == Some(FileId::from_metadata(&file.metadata()?)))
}

#[cfg(not(unix))]
fn is_still_at(_: &File, path: &Path) -> io::Result<bool> {
    path.try_exists()
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
