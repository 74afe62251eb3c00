//! Layers. Their fields have PyTorch's names, shapes and initial values, so its checkpoints load.
//!
//! They start as `f32` on the CPU, drawn from the current [`Generator`](overdub_core::random::Generator).

mod affine;
mod norm;
mod sequential;
mod stateless;

pub use affine::{Conv2d, Linear};
pub use norm::BatchNorm;
pub use sequential::Sequential;
pub use stateless::{AvgPool, Dropout, Flatten, MaxPool, Relu};
