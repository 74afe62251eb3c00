//! What a compiled function or a sparse step asks of the allocator. This binary replaces it, so it has one test.
#![expect(unsafe_code, reason = "an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use overdub::ops::{self, Conv, Pool};
use overdub::optim::rules::Rule;
use overdub::optim::{AdaGrad, Optimizer, Sgd, SparseAdam};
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
fn largest_block(mut run: impl FnMut() -> Result<Tensor>) -> Result<usize> {
    (0..3).try_for_each(|_| run().map(drop))?;
    overdub::release_cached_memory();
    ALLOCATOR.0.store(0, Ordering::Relaxed);
    run().map(|_| ALLOCATOR.0.load(Ordering::Relaxed))
}

#[test]
fn warm_runs_allocate_nothing_large() -> Result<()> {
    a_warm_run_allocates_no_activation()?;
    a_step_on_some_rows_allocates_no_table(SparseAdam::new(0.1).clip_value(1.0).clip_norm(1.0))?;
    a_step_on_some_rows_allocates_no_table(AdaGrad::new(0.1).accumulate(2))?;
    a_step_on_some_rows_allocates_no_table(Sgd::new(0.1))
}

fn a_step_on_some_rows_allocates_no_table<R: Rule + Adapt>(optimizer: Optimizer<R>) -> Result<()> {
    let step = |(table, optimizer): &mut (nn::Embedding, Optimizer<R>), rows: &Tensor| {
        let twice = |table: &nn::Embedding| table.forward(rows)? * table.forward(&(rows + 1)?);
        let (loss, gradient) = value_and_grad(table, |table| twice(table)?.sum_all())?;
        optimizer.step(table, &gradient).map(|()| loss)
    };
    // The table has 2 MiB.
    let mut state = (nn::Embedding::new(1 << 16, 8)?.padding(0)?, optimizer);
    let (rows, compiled) =
        (Tensor::from_vec(vec![5i64, 0, 5, 60_000], [4])?, overdub::compile_mut(step));
    assert!(largest_block(|| step(&mut state, &rows))? < 64 << 10);
    assert!(largest_block(|| compiled.call(&mut state, &rows))? < 64 << 10);
    Ok(())
}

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
