//! Replacing a file all at once, or not at all.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use tempfile::{NamedTempFile, TempPath};

use crate::identity::folder_of;

/// A complete temporary file that has yet to be renamed into place. Dropping it deletes it.
pub(crate) struct StagedFile(TempPath);

impl StagedFile {
    /// Writes `contents` to a temporary file in `target`'s folder. If `target` exists, the new file
    /// gets its permissions.
    pub(crate) fn new(target: &Path, mut contents: impl Read) -> io::Result<Self> {
        // Opened as any new file is, so that it gets the usual permissions.
        let mut file = temporary_beside(target, |path| File::create_new(path))?;
        if let Ok(existing) = target.metadata() {
            file.as_file().set_permissions(existing.permissions())?;
        }
        io::copy(&mut contents, file.as_file_mut())?;
        // Without this, a crash could keep the rename and lose the bytes.
        file.as_file().sync_all()?;
        Ok(Self(file.into_temp_path()))
    }

    /// Stages a copy of `original`. Where the file system has hard links, that takes no space.
    pub(crate) fn copy_of(original: &Path, target: &Path) -> io::Result<Self> {
        match temporary_beside(target, |path| fs::hard_link(original, path)) {
            Ok(link) => Ok(Self(link.into_temp_path())),
            Err(_) => Self::new(target, File::open(original)?),
        }
    }

    /// Renames the file to `target`, replacing whatever is there.
    pub(crate) fn commit(self, target: &Path) -> io::Result<()> {
        Ok(self.0.persist(target)?)
    }

    /// Renames the file to the first of these paths that doesn't exist, and returns that path.
    pub(crate) fn commit_to_free<P: AsRef<Path>>(
        self,
        paths: impl IntoIterator<Item = P>,
    ) -> io::Result<P> {
        let mut staged = self.0;
        for path in paths.into_iter().filter(|path| path.as_ref().symlink_metadata().is_err()) {
            match staged.persist_noclobber(&path) {
                Ok(()) => return Ok(path),
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => {
                    staged = taken.path;
                }
                // Some network file systems can't rename without replacing. The path was just seen free.
                Err(unsupported) => {
                    return Self(unsupported.path).commit(path.as_ref()).map(|()| path);
                }
            }
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }
}

fn temporary_beside<F>(
    target: &Path,
    create: impl FnMut(&Path) -> io::Result<F>,
) -> io::Result<NamedTempFile<F>> {
    tempfile::Builder::new()
        .prefix(".overdub-")
        .suffix(".partial")
        .make_in(folder_of(target), create)
}
