//! The paths of a model's files in the cache, and checks of their integrity. This module never
//! writes.
//!
//! ```text
//! models--OWNER--NAME/
//!     refs/REVISION           holds the commit that a branch or tag is pinned to
//!     snapshots/COMMIT/FILE   links to a blob, or is a plain file
//!     blobs/CHECKSUM          holds a file's bytes, or links to a store that models share
//! ```

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::contents::{self, Checksum};
use super::is_commit;

/// One model's part of the cache.
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// What can be told of a cached file without asking the hub.
pub(super) enum Condition {
    /// The file matches the checksum that it is stored under.
    Sound,
    /// The file is stored without a checksum, so only the hub can verify it.
    Unverified,
    /// The file is damaged, for this reason.
    Damaged(&'static str),
}

impl Cache {
    pub(super) fn new(root: &Path, model: &str) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    pub(super) fn pinned_commit(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.reference(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub(super) fn snapshots(&self) -> PathBuf {
        self.folder.join("snapshots")
    }

    pub(super) fn entry(&self, commit: &str, name: &str) -> PathBuf {
        self.snapshots().join(commit).join(name)
    }

    pub(super) fn blob(&self, checksum: &Checksum) -> PathBuf {
        self.folder.join(blob_in_folder(checksum))
    }

    /// Returns the symlink target of the entry for `name`. It is relative, so the cache can be
    /// moved.
    pub(super) fn link_target(name: &str, checksum: &Checksum) -> PathBuf {
        let depth = 1 + name.split('/').count();
        PathBuf::from_iter(std::iter::repeat_n("..", depth)).join(blob_in_folder(checksum))
    }

    /// Returns the paths of an unfinished download and its lock. Their names differ from those of
    /// Python's client, whose rules for such files vary with its version.
    pub(super) fn partial_and_lock(&self, key: &Checksum) -> (PathBuf, PathBuf) {
        let partial = self.blob(key).with_extension("overdub.incomplete");
        (partial, self.locks.join(format!("{key}.overdub.lock")))
    }
}

fn blob_in_folder(checksum: &Checksum) -> PathBuf {
    Path::new("blobs").join(checksum.to_string())
}

/// Examines the entry for the model's file `name`.
///
/// A blob is hashed every time, because Python's client caches a download without hashing it.
pub(super) fn condition(entry: &Path, name: &str) -> io::Result<Condition> {
    let blob = fs::read_link(entry).ok();
    let checksum = blob.and_then(|blob| Checksum::parse(blob.file_name()?.to_str()?));
    Ok(match checksum {
        Some(checksum) if checksum.matches(entry)? => Condition::Sound,
        _ if contents::is_stray_web_page(entry, name)? => Condition::Damaged(contents::WEB_PAGE),
        Some(_) => Condition::Damaged("it no longer has its checksum"),
        None => Condition::Unverified,
    })
}
