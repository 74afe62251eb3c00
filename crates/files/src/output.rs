//! A file that is to be written, and what becomes of the one that is there.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{in_file, refuse};
use crate::identity::{FileId, target_of};
use crate::lock::{self, Lock};
use crate::staged::StagedFile;
use crate::{Backup, Result, Seal};

/// Where to save something: any path, such as `"model.safetensors"` or a `&Path`.
///
/// Saving replaces the file that is there, in one step. It fails if a run has claimed that file.
pub trait Destination {
    /// Checks that the file can be written.
    #[doc(hidden)]
    fn output(self) -> Result<Output>;
}

impl<P: AsRef<Path>> Destination for P {
    fn output(self) -> Result<Output> {
        let path = self.as_ref();
        let output = Output::new(path, None)?;
        in_file(path, || lock::check_free(&output.target))?;
        Ok(output)
    }
}

impl Destination for &Output {
    fn output(self) -> Result<Output> {
        Ok(self.clone())
    }
}

/// A file that can be written any number of times. Its clones share its claim, if it has one.
#[derive(Clone, Debug)]
pub struct Output {
    /// The path as the user spelt it. `target` is where its links lead.
    path: PathBuf,
    target: PathBuf,
    pub(crate) claim: Option<Arc<Claim>>,
    /// Whether what is at `target` may be replaced without a backup.
    needs_no_backup: Arc<Mutex<bool>>,
}

/// One run's exclusive right to write a file or a folder.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) lock: Lock,
    /// The backups that the user hasn't been told about yet.
    backups: Mutex<Vec<Backup>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Claim {
    fn take(target: &Path) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { lock: Lock::take(target)?, backups: Mutex::default() }))
    }

    pub(crate) fn take_backup(&self) -> Option<Backup> {
        locked(&self.backups).pop()
    }
}

impl Output {
    /// Locks the file against other runs, until the last clone is dropped. The first write keeps any
    /// earlier file as a [`Backup`].
    pub fn claim(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::new(path, Some(in_file(path, || Claim::take(&target_of(path)?))?))
    }

    pub(crate) fn new(path: &Path, claim: Option<Arc<Claim>>) -> Result<Self> {
        let target = in_file(path, || target_of(path))?;
        let needs_no_backup = Arc::new(Mutex::new(claim.is_none()));
        Ok(Self { path: path.to_owned(), target, claim, needs_no_backup })
    }

    /// The file, as the user spelt it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails if this is one of the files that the job reads, by whatever path or link.
    pub fn check_against(&self, inputs: impl IntoIterator<Item: AsRef<Path>>) -> Result<()> {
        let Some(id) = FileId::of(&self.target) else { return Ok(()) };
        let is_same = |input: &Path| FileId::of(input).as_ref() == Some(&id);
        in_file(&self.path, || match inputs.into_iter().find(|input| is_same(input.as_ref())) {
            Some(input) if input.as_ref() == self.path => {
                refuse("it is also read; give another name for the result")
            }
            Some(input) => refuse(format!(
                "it is also read, as {}; give another name for the result",
                input.as_ref().display()
            )),
            None => Ok(()),
        })
    }

    /// Lets the next write replace the existing file without a backup. Call it only if the new
    /// contents make the old ones redundant.
    pub fn supersede(&self) {
        *locked(&self.needs_no_backup) = true;
    }

    /// Writes a file whose format has a checksum of its own, or no room for one.
    pub fn write(&self, contents: impl Read) -> Result<()> {
        in_file(&self.path, || self.commit(StagedFile::new(&self.target, contents)?))
    }

    /// Writes `body` and then its checksum. An earlier file with an intact seal of this kind is a result
    /// that can be made again, so it gets no backup.
    pub fn write_sealed(&self, seal: Seal, body: impl Read) -> Result<()> {
        if self.is_replaceable(seal) {
            self.supersede();
        }
        self.write(seal.apply(body))
    }

    /// Takes a backup that a write has made. The caller must tell the user about it.
    pub fn take_backup(&self) -> Option<Backup> {
        self.claim.as_ref()?.take_backup()
    }

    /// Whether a write with this seal may replace the existing file without a backup.
    pub(crate) fn is_replaceable(&self, seal: Seal) -> bool {
        *locked(&self.needs_no_backup) || seal.is_intact(&self.target)
    }

    pub(crate) fn target(&self) -> &Path {
        &self.target
    }

    fn commit(&self, staged: StagedFile) -> io::Result<()> {
        let mut needs_no_backup = locked(&self.needs_no_backup);
        let has_contents = self.target.metadata().is_ok_and(|found| found.len() > 0);
        if let Some(claim) = self.claim.as_ref().filter(|_| has_contents && !*needs_no_backup) {
            locked(&claim.backups).push(Backup::of(&self.target)?);
        }
        *needs_no_backup = true;
        staged.commit(&self.target)
    }
}

/// A folder that a run has claimed, for any number of results.
#[derive(Debug)]
pub struct OutputFolder {
    path: PathBuf,
    pub(crate) claim: Arc<Claim>,
}

impl OutputFolder {
    /// Claims the folder, and creates it if need be.
    pub(crate) fn claim(path: &Path) -> Result<Self> {
        in_file(path, || {
            fs::create_dir_all(path)?;
            Ok(Self { path: path.to_owned(), claim: Claim::take(&path.join("folder"))? })
        })
    }

    /// Returns the output at this path inside the folder, and creates any subfolders that it needs.
    pub fn file(&self, name: &Path) -> Result<Output> {
        let path = self.path.join(name);
        in_file(&path, || path.parent().map_or(Ok(()), fs::create_dir_all))?;
        let output = Output::new(&path, Some(Arc::clone(&self.claim)))?;
        in_file(&path, || lock::check_free(&output.target))?;
        Ok(output)
    }
}
