//! The kernel language.
//!
//! A kernel's Rust function runs on the host, and what it does to [`Value`]s is recorded in a
//! `trace`. Everything else that it reads is already known while tracing. So a kernel is
//! specialised for free, and the program itself is the key under which it is compiled.

mod arrays;
mod checks;
mod children;
mod elements;
mod flow;
mod math;
mod operators;
mod reductions;
#[doc(hidden)]
pub mod syntax;
mod tables;
pub(crate) mod tensor_cores;
mod tensors;
mod threads;
pub(crate) mod trace;
mod value;
mod vectors;

pub(crate) use arrays::{Access, unfilled, unfilled_packed};
pub use arrays::{Array, Memory, atomic_add, atomic_max, atomic_min, shared, shared_packed};
pub(crate) use checks::{FAULT_WORDS, Site, always_checked, checked_index, nonzero};
pub use children::spawn;
pub(crate) use flow::{Variable, repeat};
pub use operators::select;
pub use reductions::reduce_across;
pub(crate) use reductions::reduce_spaced;
pub(crate) use tables::{Member, Numbers};
pub(crate) use tensors::{Argument, kind_of, offset_at, unravel};
pub use threads::*;
pub(crate) use trace::lanewise;
pub use value::{Value, constant};
pub(crate) use vectors::VECTOR_BYTES;
pub use vectors::{Vector, load_vector, store_vector};
