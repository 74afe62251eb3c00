//! Why a file wasn't written.

use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

/// The result of claiming or writing a file.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure to write a file. It names the file as the user spelt it.
#[derive(Debug)]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

impl Error {
    /// The file that couldn't be written.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What is wrong, and what to do about it.
    pub fn cause(&self) -> &io::Error {
        &self.cause
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.cause)
    }
}

impl std::error::Error for Error {}

/// Runs `body`, and names `path` if it fails.
pub(crate) fn in_file<T>(path: &Path, body: impl FnOnce() -> io::Result<T>) -> Result<T> {
    body().map_err(|cause| Error { path: path.to_owned(), cause })
}

pub(crate) fn refuse<T>(reason: impl Into<String>) -> io::Result<T> {
    Err(io::Error::other(reason.into()))
}
