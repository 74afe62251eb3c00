//! What a compiled function asks of the allocator. This binary replaces it, so it has one test.
#![expect(unsafe_code, reason = "an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use overdub::ops::{self, Conv, Pool};
use overdub::prelude::*;
use overdub::{nn, random};

/// Notes the largest block that has been asked for.
struct Watched(AtomicUsize);

// SAFETY: every call goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_max(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched(AtomicUsize::new(0));

/// The cache of freed buffers is emptied first, so only the plan can spare the allocations.
fn largest_block(run: impl Fn() -> Result<Tensor>) -> Result<usize> {
    (0..3).try_for_each(|_| run().map(drop))?;
    overdub::release_cached_memory();
    ALLOCATOR.0.store(0, Ordering::Relaxed);
    run().map(|_| ALLOCATOR.0.load(Ordering::Relaxed))
}

#[test]
fn a_warm_run_allocates_no_activation() -> Result<()> {
    let widen = nn::Conv2d::new(16, 64, 1, Conv::new())?;
    let spread = nn::Conv2d::new(64, 64, 3, Conv::new().padding(1).groups(64))?;
    let function = |x: &Tensor| {
        let y = widen.forward(&x.permute([0, 3, 1, 2])?)?.relu()?;
        ops::max_pool(&(spread.forward(&y)?.sin() * &y)?.softmax(1)?, &Pool::new(2))?.mean([2, 3])
    };
    let (x, compiled) = (random::normal([2, 64, 64, 16], DType::F32)?, overdub::compile(function));
    // The largest activation has 2 MiB, and the smallest a quarter of that. Scratch is smaller still.
    assert!(largest_block(|| function(&x))? >= 2 << 20);
    assert!(largest_block(|| compiled.call(&x))? < 512 << 10);
    Ok(())
}
