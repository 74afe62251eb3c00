//! The machine's peak rate of `f32` multiply-adds.
//!
//! It shares nothing with the kernels, so that it still holds if they pick too narrow an instruction set.
#![cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "turns on AVX-512"))]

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
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(spin_on_widest)).collect();
        workers.into_iter().map(|worker| worker.join().expect("it only multiplies")).sum()
    });
    operations as f64 / start.elapsed().as_secs_f64()
}

fn spin_on_widest() -> usize {
    // `fearless_simd` leaves out the AVX-512 of Skylake and Cascade Lake.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        // SAFETY: the CPU has the feature.
        return unsafe { spin_on_avx512() };
    }
    dispatch!(Level::new(), simd => spin(simd))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn spin_on_avx512() -> usize {
    use std::arch::x86_64::{_mm512_fmadd_ps, _mm512_set1_ps};
    repeat(_mm512_set1_ps(0.5), |factor, sum| _mm512_fmadd_ps(factor, factor, sum))
}

#[inline(always)]
fn spin<S: Simd>(simd: S) -> usize {
    repeat(
        S::f32s::splat(simd, 0.5),
        #[inline(always)]
        |factor, sum| factor.mul_add(factor, sum),
    )
}

#[inline(always)]
fn repeat<V: Copy>(start: V, mul_add: impl Fn(V, V) -> V) -> usize {
    let (factor, mut sums) = black_box((start, [start; SUMS]));
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = mul_add(factor, *sum);
        }
    }
    black_box(sums);
    2 * size_of::<V>() / size_of::<f32>() * SUMS * ROUNDS
}
