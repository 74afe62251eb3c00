//! The machine's peak rate of `f32` multiply-adds.

use std::hint::black_box;
use std::time::Instant;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// Enough independent sums to hide the latency, and few enough for any set of registers.
const SUMS: usize = 12;
const ROUNDS: usize = 5_000_000;

/// Floating-point operations a second, over all threads.
pub(crate) fn operations_a_second() -> f64 {
    let (threads, start) = (overdub::threads(), Instant::now());
    let operations: usize = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads)
            .map(|_| scope.spawn(|| dispatch!(Level::new(), simd => spin(simd))))
            .collect();
        workers.into_iter().map(|worker| worker.join().expect("it only multiplies")).sum()
    });
    operations as f64 / start.elapsed().as_secs_f64()
}

#[inline(always)]
fn spin<S: Simd>(simd: S) -> usize {
    let (factor, mut sums) =
        black_box((S::f32s::splat(simd, 0.5), [S::f32s::splat(simd, 1.0); SUMS]));
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = factor.mul_add(factor, *sum);
        }
    }
    black_box(sums);
    2 * S::f32s::LEN * SUMS * ROUNDS
}
