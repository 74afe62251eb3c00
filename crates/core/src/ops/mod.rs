//! The functions of neural networks. Arithmetic, views and reductions are methods of [`Tensor`](crate::Tensor).
//!
//! Images are `[batch, channels, …]` with one to three spatial axes. That is only their logical
//! order: a back end stores them however is fastest.

pub(crate) mod conv;
pub(crate) mod create;
pub(crate) mod elementwise;
pub(crate) mod index;
pub(crate) mod matmul;
pub(crate) mod norm;
pub(crate) mod operators;
pub(crate) mod optim;
pub(crate) mod pool;
pub(crate) mod reduce;
pub(crate) mod softmax;
pub(crate) mod transfer;
pub(crate) mod view;
mod window;

pub use conv::{Conv, conv, conv_transpose, conv_with_bias};
pub use matmul::linear;
pub use pool::{Pool, avg_pool, max_pool};
pub use softmax::{IGNORED_CLASS, cross_entropy};
pub use window::PerAxis;

pub use crate::random::dropout;
