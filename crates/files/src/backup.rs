//! Keeping a file that is about to be replaced.

use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

use crate::identity::shortened;
use crate::lock;
use crate::staged::StagedFile;

/// A replaced file, kept under a new name. It prints as a line for the user.
#[derive(Clone, Debug)]
pub struct Backup {
    original: PathBuf,
    path: PathBuf,
}

impl Backup {
    /// Keeps `model.safetensors` as `model.old-1.safetensors`, or under the next number that is free.
    /// The original stays in place, so its path never leads nowhere.
    pub(crate) fn of(original: &Path) -> io::Result<Self> {
        let stem = shortened(original.file_stem().unwrap_or_default());
        let extension = original.extension().map(|extension| format!(".{}", shortened(extension)));
        let extension = extension.unwrap_or_default();
        let paths =
            (1..).map(|number| original.with_file_name(format!("{stem}.old-{number}{extension}")));
        // A name that a run has claimed is about to be written.
        let paths = paths.filter(|path| lock::check_free(path).is_ok());
        let path = StagedFile::copy_of(original, original)?.commit_to_free(paths)?;
        Ok(Self { original: original.to_owned(), path })
    }

    /// The path of the backup.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Display for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kept the earlier {} as {}", self.original.display(), self.path.display())
    }
}
