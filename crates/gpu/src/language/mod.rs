//! The kernel language.
//!
//! At each launch, a kernel's Rust function runs once on the host, and what it does to [`Value`]s
//! is recorded in a `trace`. Everything else that it reads is already known while tracing. So a
//! kernel is specialised for free, and no cache key can be incomplete: the program itself is the
//! key.

mod arrays;
mod checks;
mod children;
mod flow;
mod half;
mod math;
mod operators;
#[doc(hidden)]
pub mod syntax;
mod tensors;
mod threads;
pub(crate) mod trace;
mod value;

pub(crate) use arrays::unfilled;
pub use arrays::{Array, Memory, atomic_add, atomic_max, atomic_min, shared};
pub(crate) use checks::{FAULT_WORDS, Site, always_checked, nonzero};
pub use children::spawn;
pub(crate) use flow::Variable;
pub use operators::select;
pub(crate) use tensors::{Argument, kind_of, unravel};
pub use threads::*;
pub use value::{Value, constant};
