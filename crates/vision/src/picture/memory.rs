//! Making sure that memory is there before a large picture needs it.
//!
//! The libraries that decode and resize allocate in the ordinary way, and Rust aborts the process when
//! that fails. So each step states what it will take, and runs only once that is known to be free.
//! Steps on different threads share what is free, and wait for each other when it is short.

use std::hint::black_box;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use overdub_core::{Error, ErrorKind, Result};

/// A step up to this size runs at once, so that the small pictures of training never wait or measure.
pub(super) const SMALL_BYTES: u64 = 16 << 20;
/// The most that steps share. A system that overcommits grants more than it has, so without this bound
/// many threads could fill it together. A step that needs more runs alone.
const MAX_SHARED_BYTES: u64 = 4 << 30;
/// What stays free for the decoders' tables and rows, and for the rest of the program.
const HEADROOM_BYTES: u64 = 64 << 20;
/// What another thread may take unannounced: its small steps, and the 64 MiB of a new glibc arena.
const HEADROOM_BYTES_PER_THREAD: u64 = 128 << 20;

/// The most that a step allocates, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Footprint {
    /// What it still holds when it returns.
    pub(super) result: u64,
    /// What it holds besides, while it runs.
    pub(super) scratch: u64,
}

/// Runs a step once there is room for it. It is an error if there is none even with no other step
/// running. Steps must not be nested, since the inner one could wait for the outer.
pub(super) fn with_reserved<T>(
    footprint: Footprint,
    step: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let bytes = footprint.result.saturating_add(footprint.scratch);
    if bytes <= SMALL_BYTES {
        return step();
    }
    let mut ledger = ledger();
    while ledger.running > 0 && ledger.room < bytes {
        ledger = FINISHED.wait(ledger).unwrap_or_else(PoisonError::into_inner);
    }
    // Measuring holds the memory for a moment, which could make a running step's allocation fail.
    if ledger.running == 0 {
        ledger.room = measure_room(bytes).ok_or_else(|| shortage(bytes))?;
    }
    ledger.room -= bytes;
    ledger.running += 1;
    drop(ledger);
    let _running = Running { scratch: footprint.scratch };
    step()
}

fn shortage(bytes: u64) -> Error {
    let megabytes = bytes.div_ceil(1_000_000);
    Error::new(
        ErrorKind::OutOfMemory,
        format!("it needs {megabytes} MB of memory, which is more than is free; scale it down"),
    )
}

struct Ledger {
    /// What was last measured to be free, less what steps have taken since.
    room: u64,
    running: usize,
}

static FINISHED: Condvar = Condvar::new();

fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: Mutex<Ledger> = Mutex::new(Ledger { room: 0, running: 0 });
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives a step's scratch back when it ends, even by a panic. Its result stays charged until the next
/// measurement, because the caller may keep that for any length of time.
struct Running {
    scratch: u64,
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut ledger = ledger();
        ledger.room += self.scratch;
        ledger.running -= 1;
        FINISHED.notify_all();
    }
}

/// Measures how much memory the steps may take, to within a factor of two. Returns `None` if that
/// is less than `needed`.
fn measure_room(needed: u64) -> Option<u64> {
    let halvings = std::iter::successors(Some(MAX_SHARED_BYTES), |room| Some(room / 2));
    let for_threads = overdub_core::threads() as u64 * HEADROOM_BYTES_PER_THREAD;
    // With many threads, their full allowance would keep even an ordinary photo out of a small memory.
    let fits =
        |&room: &u64| can_allocate(room.saturating_add(HEADROOM_BYTES + for_threads.min(room)));
    halvings.take_while(|&room| room > needed).chain([needed]).find(fits)
}

/// Tries an allocation. No page is touched, so this takes microseconds whatever the size.
fn can_allocate(bytes: u64) -> bool {
    let mut block = Vec::<u8>::new();
    let is_granted =
        usize::try_from(bytes).is_ok_and(|bytes| block.try_reserve_exact(bytes).is_ok());
    // The compiler may take an allocation that is never used to have succeeded, without making it.
    black_box(&mut block);
    is_granted
}
