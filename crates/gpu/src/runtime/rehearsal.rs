//! Compiling all of a graph's kernels at once, before its first run.
//!
//! An op traces its kernels only when it runs, so a first run would compile them one by one. A
//! *rehearsal* runs the graph's ops, but only notes the kernels that are missing, and launches none.
//! Its results are garbage, and nothing can read them. An op that is new to a vendor's library does call
//! it, since that is how a driver learns whether an algorithm works. Such a call writes only to new
//! tensors.

use std::cell::RefCell;
use std::sync::Arc;

use foldhash::HashSet;
use overdub_core::backend::{Routine, Storage};
use overdub_core::{Result, Tensor};
use overdub_kernels::threads;

use super::{Memory, Runtime, View, trials};
use crate::driver::{Driver, Program};

thread_local! {
    /// While this thread rehearses, the programs that it has found missing.
    static MISSING: RefCell<Option<HashSet<Program>>> = const { RefCell::new(None) };
}

/// Whether this thread is rehearsing. A trial that a rehearsal starts is real.
pub(super) fn is_running() -> bool {
    MISSING.with_borrow(Option::is_some) && trials::current_owner().is_none()
}

pub(super) fn note_missing(programs: impl IntoIterator<Item = Program>) {
    MISSING.with_borrow_mut(|missing| missing.get_or_insert_default().extend(programs));
}

/// A guard that ends a rehearsal, even after a panic.
struct Rehearsing;

impl Drop for Rehearsing {
    fn drop(&mut self) {
        MISSING.set(None);
    }
}

impl<D: Driver> Runtime<D> {
    /// Compiles the kernels that `routine` needs, on all threads. It reports no error, since the real
    /// run will meet the same one.
    pub(super) fn rehearse(&self, routine: Routine<'_>, inputs: &[Tensor]) {
        if MISSING.with_borrow(Option::is_some) {
            return;
        }
        let stand_ins = inputs.iter().map(|x| self.stand_in(x)).collect::<Result<Vec<_>>>();
        let Ok(mut stand_ins) = stand_ins else { return };
        MISSING.set(Some(HashSet::default()));
        let _rehearsing = Rehearsing;
        _ = routine(&mut stand_ins);

        // With the largest first, the threads finish at about the same time.
        let mut missing = Vec::from_iter(MISSING.take().unwrap_or_default());
        missing.sort_by_key(|program| std::cmp::Reverse(program.registers));
        threads::map(&missing, |program| _ = self.compiled(program));
    }

    /// Returns a tensor with the memory of `x`, which ops may overwrite if they may overwrite `x`. They
    /// then choose the same kernels.
    fn stand_in(&self, x: &Tensor) -> Result<Tensor> {
        if !self.is_writable(x) {
            return Ok(x.clone());
        }
        let memory = Memory::new(Arc::clone(&self.memory(x.storage())?.buffer));
        View::of(x).onto(Storage::new(x.device(), x.dtype(), x.storage().len(), memory))
    }
}
