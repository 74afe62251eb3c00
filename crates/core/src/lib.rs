//! Tensors, ops, contexts and differentiation. Use them through the `overdub` crate.
//!
//! To learn the core, read [`op`] for what an op is, then `context/seam.rs` for the path that every
//! op takes, then `derivatives/tape.rs` for a context that does real work.
#![forbid(unsafe_code)]

pub mod adapt;
pub mod audio;
mod axes;
pub mod backend;
mod batching;
pub mod context;
mod cpu;
mod derivatives;
mod dtype;
mod error;
pub mod fft;
mod foreign;
mod identity;
mod layout;
#[doc(hidden)]
pub mod math;
mod narrow;
pub mod op;
pub mod ops;
mod print;
pub mod random;
pub mod size;
mod tensor;
pub mod tuning;

pub use adapt::{Adapt, Frozen, State, Tied};
pub use axes::{Axes, Axis, Keep};
pub use backend::Device;
pub use batching::vmap;
pub use context::{evaluating, is_training, training, within};
pub use derivatives::{
    Pullback, grad, hessian, hvp, jacobian, jvp, recompute, value_and_grad, vjp,
};
pub use dtype::{DType, Element, Scalar};
pub use error::{Error, ErrorKind, Result};
pub use narrow::Narrow;
pub use ops::operators::Operand;
pub use overdub_derive::Adapt;
pub use overdub_kernels::threads::{count as threads, set_count as set_threads};
pub use overdub_kernels::{Complex, release_cached_memory};
pub use size::Size;
pub use tensor::{Handles, Tensor};
