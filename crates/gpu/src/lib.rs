//! GPU kernels in Rust. Use them through the `overdub` crate, with its `gpu` feature.
//!
//! ```
//! use overdub::gpu::{Grid, Kernel, kernel, thread};
//! use overdub::prelude::*;
//!
//! #[kernel]
//! fn wave(y: &mut Tensor, (x, height): &(Tensor, f32)) {
//!     let i = thread();
//!     y[i] = if x[i] > 0.0 { height * x[i].sin() } else { 0.0 };
//! }
//!
//! let x = Tensor::from_vec(vec![-1.0, std::f32::consts::FRAC_PI_2], [2])?; // on any device
//! let y = Kernel::new(wave).launch(Grid::threads(x.len()), &x.full_like(0)?, &(x, 3.0))?;
//! assert_eq!(y.to_vec::<f32>()?, [0.0, 3.0]);
//! # Ok::<(), overdub::Error>(())
//! ```
//!
//! [`#[kernel]`](macro@kernel) describes the language. Using anything outside it is a compile
//! error:
//!
//! ```compile_fail
//! # use overdub::{Tensor, gpu::{kernel, thread}};
//! #[kernel]
//! fn talkative(y: &mut Tensor) {
//!     println!("{:?}", thread());
//! }
//! ```
//!
//! So is a write to an input:
//!
//! ```compile_fail,E0596
//! # use overdub::{Tensor, gpu::{kernel, thread}};
//! #[kernel]
//! fn careless(y: &mut Tensor, x: &Tensor) {
//!     x[thread()] = 0.0;
//! }
//! ```
//!
//! # Panics
//!
//! A kernel, and any function here that it calls, panics if it is called outside of a launch.

pub mod driver;
mod grid;
mod ir;
mod language;
mod launch;
mod ops;
mod runtime;
mod settings;
mod target;
mod traffic;

pub use grid::Grid;
#[doc(hidden)]
pub use language::syntax;
pub use language::{
    Array, Memory, Value, Vector, atomic_add, atomic_max, atomic_min, barrier, constant, group,
    group_size, load_vector, reduce_across, select, shared, shared_packed, spawn, store_vector,
    subgroup_sum, target, thread, thread_in_group, thread_in_subgroup,
};
pub use launch::Kernel;
pub use overdub_derive::kernel;
pub use settings::{checked, deterministic, tf32, workspace_limit};
pub use target::{Language, Target};
pub use traffic::Traffic;
