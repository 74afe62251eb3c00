//! Simulated machines for the tests: every instruction set that this CPU has, AVX-512's width even where
//! it has none, and any number of threads.
//!
//! On them every new buffer starts out full of NaNs, so reading scratch that wasn't written fails a test.

use std::cell::Cell;

use crate::simd::Isa;
use crate::{Buffer, Number};

/// An instruction set and a number of threads.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub(crate) isa: Isa,
    pub(crate) threads: usize,
}

thread_local!(static SIMULATED: Cell<Option<Machine>> = const { Cell::new(None) });

impl Machine {
    /// Returns the machine that this thread is simulating, if any.
    #[inline]
    pub fn simulated() -> Option<Self> {
        SIMULATED.get()
    }

    /// Runs `check` with `threads` threads on every instruction set, or on the one that `OVERDUB_SIMD` names.
    pub fn each(threads: usize, mut check: impl FnMut()) {
        let mut sets = Isa::available();
        if std::env::var_os("OVERDUB_SIMD").is_some() {
            sets = vec![Isa::current()];
        } else if let Some(&Isa::Baseline(token)) = sets.last()
            && crate::instruction_set() != "AVX-512"
        {
            sets.push(Isa::Wide(token));
        }
        for isa in sets {
            SIMULATED.set(Some(Self { isa, threads }));
            check();
        }
        SIMULATED.set(None);
    }

    /// Makes `work` see this thread's simulated machine on whichever thread it runs.
    pub(crate) fn carried(work: impl Fn(usize) + Sync) -> impl Fn(usize) + Sync {
        let machine = SIMULATED.get();
        move |thread| {
            SIMULATED.set(machine);
            work(thread);
        }
    }
}

/// Fills a buffer with NaNs, or with ones in every bit if it has integers.
pub fn poisoned<T: Number>(mut buffer: Buffer<T>) -> Buffer<T> {
    bytemuck::cast_slice_mut::<T, u8>(&mut buffer).fill(0xFF);
    buffer
}

/// Returns a newly allocated buffer, poisoned if this thread is simulating a machine.
pub(crate) fn as_allocated<T: Number>(buffer: Buffer<T>) -> Buffer<T> {
    if Machine::simulated().is_some() { poisoned(buffer) } else { buffer }
}
