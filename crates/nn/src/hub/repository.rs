//! A model on the hub, and the choice between its cached files and a download.

use std::io;
use std::path::PathBuf;

use overdub_core::{Error, ErrorKind, Result};

use super::cache::{self, Cache, Condition};
use super::client::{Client, RemoteFile};
use super::contents::Metadata;
use super::download::download;
use super::failure::{Backoff, Failure, Outcome};
use super::{is_plain, settings, store};
use crate::checkpoint::shards::Index;

pub(super) struct Repository<'a> {
    model: &'a str,
    /// The branch, tag or commit that the caller named.
    revision: &'a str,
    /// The commit that `revision` resolves to, once known. All the files come from this commit.
    commit: Option<String>,
    cache: Cache,
}

impl<'a> Repository<'a> {
    pub(super) fn new(model: &'a str, revision: &'a str) -> Result<Self> {
        let cache = Cache::new(&settings::cache_folder()?, model);
        Ok(Self { model, revision, commit: cache.pinned_commit(revision), cache })
    }

    /// Returns the path of the weights file `name`. For a sharded model, it fetches every shard and
    /// returns the path of `index`.
    pub(super) fn weights(&mut self, name: &str, index: &str) -> Outcome<PathBuf> {
        // A model that is cached as shards needs no request to learn that it has no single file.
        if self.cached(name).is_none() && self.cached(index).is_some() {
            let sharded = self.sharded(index);
            return match sharded {
                Err(Failure::NotFound(_)) => self.file(name).or(sharded),
                _ => sharded,
            };
        }
        let single = self.file(name);
        if !matches!(single, Err(Failure::NotFound(_))) {
            return single;
        }
        match self.sharded(index) {
            Err(Failure::NotFound(_)) if self.cached(index).is_none() => single,
            sharded => sharded,
        }
    }

    fn sharded(&mut self, index: &str) -> Outcome<PathBuf> {
        let path = self.file(index)?;
        let folder = &index[..index.rfind('/').map_or(0, |slash| slash + 1)];
        for shard in Index::read(&path).map_err(|error| error.in_file(index))?.shards() {
            self.file(&format!("{folder}{shard}"))?;
        }
        Ok(path)
    }

    pub(super) fn file(&mut self, name: &str) -> Outcome<PathBuf> {
        if !is_plain(name) {
            let message = format!("`{}` isn't the name of a model's file", name.escape_debug());
            return Err(Error::new(ErrorKind::Invalid, message).into());
        }
        let lack = match self.cached(name).map(|entry| self.examine(entry, name)) {
            Some(Ok(path)) => return Ok(path),
            Some(Err(cause)) => format!("the cached `{name}` can't be used ({cause})"),
            None => format!("`{name}` isn't in the cache"),
        };
        match settings::offline_switch() {
            Some(switch) => Err(Failure::NotFound(format!("{lack}, and {switch} is set"))),
            None => self.fetch(name),
        }
    }

    /// Returns the path of a file's cache entry, if there is one, without verifying it.
    fn cached(&self, name: &str) -> Option<PathBuf> {
        // A revision that is a commit needs no pin, and a file that was cached without a commit is
        // stored under its branch's name.
        let snapshots = self.commit.as_deref().into_iter().chain([self.revision]);
        snapshots.map(|snapshot| self.cache.entry(snapshot, name)).find(|entry| entry.is_file())
    }

    /// Returns the path to use for a cached file, or the reason why it has to be fetched again.
    fn examine(&mut self, entry: PathBuf, name: &str) -> io::Result<PathBuf> {
        match cache::condition(&entry, name)? {
            Condition::Sound => Ok(entry),
            Condition::Damaged(cause) => Err(io::Error::other(cause)),
            Condition::Unverified => match self.ask_briefly(name) {
                Some(metadata) => self.verify(entry, name, metadata),
                None => Ok(entry),
            },
        }
    }

    /// Compares an entry that is stored without a checksum with the hub's file. The changes that this
    /// makes are allowed to fail, since a cache may be read-only.
    fn verify(&mut self, entry: PathBuf, name: &str, metadata: Metadata) -> io::Result<PathBuf> {
        if let Some(cause) = metadata.mismatch(&entry, name)? {
            // Remove the bad entry, or it would be trusted again the next time that the hub is
            // unreachable.
            _ = store::remove(&self.cache, &entry);
            return Err(io::Error::other(cause));
        }
        let Metadata { commit, checksum, .. } = metadata;
        if let Some(checksum) = checksum
            && store::adopt(&self.cache, &entry, &commit, name, &checksum).is_ok()
            && let Ok(path) = self.settle(commit, name)
        {
            return Ok(path);
        }
        Ok(entry)
    }

    /// Requests a file's metadata once, with a short timeout, so that a cached model starts
    /// promptly without a network.
    fn ask_briefly(&self, name: &str) -> Option<Metadata> {
        if settings::offline_switch().is_some() {
            return None;
        }
        let client = Client::from_environment().ok()?;
        let timeout = client.metadata_timeout.min(settings::DEFAULT_TIMEOUT);
        client.metadata(self.remote(name), timeout).ok()
    }

    fn fetch(&mut self, name: &str) -> Outcome<PathBuf> {
        let (client, mut backoff) = (Client::from_environment()?, Backoff::default());
        let metadata = loop {
            // A mirror may have to fetch a file before it answers, so each try is given longer.
            let timeout = client.metadata_timeout * (backoff.retries + 1);
            match client.metadata(self.remote(name), timeout) {
                Ok(metadata) => break metadata,
                Err(failure) => backoff.wait(failure)?,
            }
        };
        let file = RemoteFile { revision: &metadata.commit, ..self.remote(name) };
        download(&client, &self.cache, file, &metadata)?;
        Ok(self.settle(metadata.commit, name)?)
    }

    fn remote<'b>(&'b self, name: &'b str) -> RemoteFile<'b> {
        let revision = self.commit.as_deref().unwrap_or(self.revision);
        RemoteFile { model: self.model, revision, name }
    }

    /// Pins the model to the commit under which `name` has just been stored, and returns its path.
    fn settle(&mut self, commit: String, name: &str) -> Result<PathBuf> {
        if commit != self.revision {
            if self.commit.as_ref() != Some(&commit) {
                store::pin(&self.cache, self.revision, &commit)?;
            }
            // A copy that was cached without a commit is now superseded.
            _ = store::remove(&self.cache, &self.cache.entry(self.revision, name));
        }
        let path = self.cache.entry(&commit, name);
        self.commit = Some(commit);
        Ok(path)
    }
}
