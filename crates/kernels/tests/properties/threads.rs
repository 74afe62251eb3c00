//! The thread pool.

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use overdub_kernels::threads::for_each;

#[test]
fn nested_and_concurrent_loops_run_every_item_once() {
    let total = AtomicUsize::new(0);
    let add = |i| _ = total.fetch_add(i, Ordering::Relaxed);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..200).for_each(|_| for_each(0..5, |_| for_each(0..10, add))));
        }
    });
    assert_eq!(total.into_inner(), 4 * 200 * 5 * 45);
}

#[test]
fn a_panic_in_a_task_reaches_the_caller() {
    Machine::each(4, || {
        assert!(catch_unwind(|| for_each(0..100, |i| assert_ne!(i, 70))).is_err());
    });
}
