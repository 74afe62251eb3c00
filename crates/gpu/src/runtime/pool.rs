//! Reuses a device's buffers. The device's queue runs in order, so a dropped buffer can be handed
//! out at once, even while launches that read it are still waiting.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use overdub_core::{Error, ErrorKind, Result};

use super::lock;

const MIN_BYTES: usize = 256;

pub(super) struct Pool<B>(Arc<Mutex<Shelves<B>>>);

struct Shelves<B> {
    /// The free buffers, keyed by their size in bytes.
    idle: BTreeMap<usize, Vec<B>>,
    idle_bytes: usize,
    live_bytes: usize,
    peak_bytes: usize,
}

/// A buffer that returns to its pool when it is dropped.
pub(super) struct Pooled<B> {
    buffer: Option<B>,
    bytes: usize,
    home: Pool<B>,
}

/// Rounds `bytes` up to a size class. There are four classes to each doubling, so up to a fifth is
/// wasted.
fn size_for(bytes: usize) -> usize {
    let bytes = bytes.max(MIN_BYTES);
    bytes.next_multiple_of(1 << (bytes.ilog2() - 2))
}

impl<B> Pool<B> {
    pub(super) fn new() -> Self {
        Self(Arc::new(
            Shelves { idle: BTreeMap::new(), idle_bytes: 0, live_bytes: 0, peak_bytes: 0 }.into(),
        ))
    }

    /// Returns an idle buffer, or else a new one. If `allocate` runs out of memory, the idle
    /// buffers are freed and it is tried again.
    pub(super) fn take(
        &self,
        bytes: usize,
        allocate: impl Fn(usize) -> Result<B>,
    ) -> Result<Pooled<B>> {
        let (bytes, mut shelves) = (size_for(bytes), lock(&self.0));
        let buffer = match shelves.idle.get_mut(&bytes).and_then(Vec::pop) {
            Some(buffer) => {
                shelves.idle_bytes -= bytes;
                buffer
            }
            None => {
                // If sizes keep changing, idle buffers must not fill a machine whose GPU shares the
                // host's memory.
                if shelves.idle_bytes > 2 * shelves.peak_bytes {
                    shelves.clear();
                }
                allocate(bytes).or_else(|error| shelves.retry(error, || allocate(bytes)))?
            }
        };
        shelves.live_bytes += bytes;
        shelves.peak_bytes = shelves.peak_bytes.max(shelves.live_bytes);
        Ok(Pooled { buffer: Some(buffer), bytes, home: Self(Arc::clone(&self.0)) })
    }

    /// Runs `attempt`. If it runs out of device memory, this frees the idle buffers and tries
    /// again.
    pub(super) fn making_room<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        attempt().or_else(|error| lock(&self.0).retry(error, attempt))
    }
}

impl<B> Shelves<B> {
    fn retry<T>(&mut self, error: Error, attempt: impl Fn() -> Result<T>) -> Result<T> {
        if error.kind() != ErrorKind::OutOfMemory || self.idle_bytes == 0 {
            return Err(error);
        }
        self.clear();
        attempt()
    }

    fn clear(&mut self) {
        (self.idle, self.idle_bytes) = (BTreeMap::new(), 0);
    }
}

impl<B> Pooled<B> {
    pub(super) fn get(&self) -> &B {
        self.buffer.as_ref().expect("it is taken only when dropped")
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether the buffer can hold `bytes`, and is at most twice their size class.
    pub(super) fn suits(&self, bytes: usize) -> bool {
        (size_for(bytes)..=2 * size_for(bytes)).contains(&self.bytes)
    }
}

impl<B> Drop for Pooled<B> {
    fn drop(&mut self) {
        let mut shelves = lock(&self.home.0);
        shelves.live_bytes -= self.bytes;
        shelves.idle_bytes += self.bytes;
        shelves.idle.entry(self.bytes).or_default().extend(self.buffer.take());
    }
}
