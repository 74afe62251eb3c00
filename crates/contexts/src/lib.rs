//! Ready-made contexts, which run unchanged tensor code to profile, debug, bound, certify or infer. Use them
//! through `overdub::contexts`.
//!
//! Each context is written on the public API, and nests with the others and with `grad`. A context
//! around `grad` sees the backward pass too.
#![forbid(unsafe_code)]

pub mod constraints;
pub mod convexity;
pub mod debug;
pub mod fuzz;
pub mod hooks;
mod host;
pub mod intervals;
pub mod memoize;
pub mod probabilistic;
pub mod profile;
pub mod reproducible;
pub mod rounding;
mod symbolic;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
