//! All writes to the cache. Each is atomic, since other processes may be reading.
#![expect(clippy::disallowed_methods, reason = "this cache is Hugging Face's, and has its rules")]

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use overdub_core::{Error, Result};
use tempfile::{NamedTempFile, TempPath};

use super::cache::Cache;
use super::contents::Checksum;
use super::settings;

/// An unfinished download that only this process writes to.
pub(super) struct Partial {
    /// The file, which is opened for appending.
    pub(super) file: File,
    pub(super) path: TempPath,
    _lock: Option<File>,
}

impl Partial {
    /// Takes over the download that is known by `key`, with the bytes that earlier runs left.
    ///
    /// While another process holds the lock, this one waits. If the holder writes nothing for as
    /// long as `patience`, or the file system has no locks, this process uses a private file, which
    /// is deleted on drop.
    pub(super) fn open(cache: &Cache, key: &Checksum, patience: Duration) -> io::Result<Self> {
        let (path, lock_path) = cache.partial_and_lock(key);
        let folder = create_parent(&path)?;
        // Python's client reports a model without this folder as corrupt.
        fs::create_dir_all(cache.snapshots())?;
        let shared = lock(&lock_path, &path, patience).and_then(|lock| {
            let file = open_to_append(&path)?;
            let mut path = TempPath::try_from_path(&path)?;
            path.disable_cleanup(true);
            Ok(Self { file, path, _lock: Some(lock) })
        });
        shared.or_else(|_| {
            let create = |path: &Path| File::options().append(true).create_new(true).open(path);
            let (file, path) = draft(folder, create)?.into_parts();
            Ok(Self { file, path, _lock: None })
        })
    }

    pub(super) fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// Discards the bytes downloaded so far.
    pub(super) fn clear(&self) -> io::Result<()> {
        // Windows can't truncate through a handle that only appends.
        File::create(&self.path).map(drop)
    }

    /// Stores the finished download, which has this checksum, as the file `name` in a snapshot.
    pub(super) fn finish(
        &self,
        cache: &Cache,
        commit: &str,
        name: &str,
        checksum: &Checksum,
    ) -> io::Result<()> {
        // Without this, a crash could keep the rename and lose the bytes.
        self.file.sync_all()?;
        let entry = cache.entry(commit, name);
        create_parent(&entry)?;
        match draft_link(cache, name, checksum) {
            Ok(link) => {
                fs::rename(&self.path, cache.blob(checksum))?;
                Ok(link.persist(entry)?)
            }
            // Where links can't be made, the snapshot holds the file itself, as it does in Python.
            Err(_) => fs::rename(&self.path, entry),
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if self.len().is_ok_and(|len| len == 0) {
            _ = fs::remove_file(&self.path);
        }
    }
}

/// Takes a lock, waiting for as long as its holder keeps the file `guarded` growing.
fn lock(path: &Path, guarded: &Path, patience: Duration) -> io::Result<File> {
    create_parent(path)?;
    let lock = open_to_append(path)?;
    let (mut last_len, mut last_change) = (None, Instant::now());
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if last_change.elapsed() < patience => {}
            outcome => return outcome.map(|()| lock).map_err(io::Error::from),
        }
        thread::sleep(Duration::from_millis(50));
        let len = guarded.metadata().ok().map(|metadata| metadata.len());
        if len != last_len {
            (last_len, last_change) = (len, Instant::now());
        }
    }
}

/// Links the file `name` in a snapshot to a blob that is already cached.
pub(super) fn link(cache: &Cache, commit: &str, name: &str, checksum: &Checksum) -> io::Result<()> {
    let entry = cache.entry(commit, name);
    create_parent(&entry)?;
    Ok(draft_link(cache, name, checksum)?.persist(entry)?)
}

/// Turns the plain file `old`, which has proved to have this checksum, into a blob and an entry that
/// links to it. From then on it can be checked without the hub.
pub(super) fn adopt(
    cache: &Cache,
    old: &Path,
    commit: &str,
    name: &str,
    checksum: &Checksum,
) -> io::Result<()> {
    let (blob, entry) = (cache.blob(checksum), cache.entry(commit, name));
    let (link, bytes) = (draft_link(cache, name, checksum)?, old.canonicalize()?);
    // A hard link copies nothing, and `old` never goes missing.
    draft(create_parent(&blob)?, |path| fs::hard_link(&bytes, path))?.persist(&blob)?;
    create_parent(&entry)?;
    Ok(link.persist(entry)?)
}

/// Removes an entry, and the snapshot's folders that this leaves empty.
pub(super) fn remove(cache: &Cache, entry: &Path) -> io::Result<()> {
    fs::remove_file(entry)?;
    for folder in entry.ancestors().skip(1).take_while(|folder| *folder != cache.snapshots()) {
        if fs::remove_dir(folder).is_err() {
            break;
        }
    }
    Ok(())
}

/// Records the commit that a branch or tag stands for.
pub(super) fn pin(cache: &Cache, revision: &str, commit: &str) -> Result<()> {
    let reference = cache.reference(revision);
    let written = overdub_files::write_to_cache(&reference, commit.as_bytes());
    written.map_err(|error| Error::from(error).in_file(&reference))
}

/// Creates a temporary symlink, which points to a blob once it is renamed to the entry for `name`.
fn draft_link(cache: &Cache, name: &str, checksum: &Checksum) -> io::Result<NamedTempFile<()>> {
    #[cfg(unix)]
    use std::os::unix::fs::symlink as symlink_file;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file;

    if settings::is_on("HF_HUB_DISABLE_SYMLINKS") {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let target = Cache::link_target(name, checksum);
    // The link is created among the blobs, where it can't be mistaken for one of the model's files.
    let blob = cache.blob(checksum);
    draft(create_parent(&blob)?, |path| symlink_file(&target, path))
}

/// Calls `create` with a new temporary path in `folder`. The file is deleted unless it is renamed.
fn draft<T>(
    folder: &Path,
    create: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    tempfile::Builder::new().prefix("overdub-").suffix(".incomplete").make_in(folder, create)
}

fn open_to_append(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).open(path)
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map(|()| folder)
}
