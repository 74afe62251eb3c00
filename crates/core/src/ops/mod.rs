//! The functions of neural networks. Arithmetic, activations, views and reductions are methods of
//! [`Tensor`](crate::Tensor).
//!
//! Images are `[batch, channels, …]` with one to three spatial axes. That is only their logical
//! order: a back end stores them however is fastest.

pub(crate) mod activation;
mod adaptive;
mod arithmetic;
pub(crate) mod attention;
pub(crate) mod chain;
pub(crate) mod conv;
pub(crate) mod create;
mod einsum;
pub(crate) mod elementwise;
pub(crate) mod fused;
mod grid_sample;
pub(crate) mod index;
pub(crate) mod join;
pub(crate) mod layer_norm;
pub(crate) mod lstm;
pub(crate) mod matmul;
pub(crate) mod norm;
pub(crate) mod operators;
pub(crate) mod optim;
pub(crate) mod order;
mod pad;
mod patches;
pub(crate) mod pool;
pub(crate) mod reduce;
pub(crate) mod resize;
pub(crate) mod softmax;
pub(crate) mod transfer;
pub(crate) mod view;
mod window;

pub use adaptive::{adaptive_avg_pool, adaptive_max_pool, global_avg_pool, global_max_pool};
pub use attention::{Attend, attention};
pub use conv::{Conv, conv, conv_transpose, conv_with_bias};
pub use einsum::einsum;
pub use grid_sample::{Outside, grid_sample};
pub use join::{concat, stack};
pub use layer_norm::{group_norm, instance_norm, layer_norm, rms_norm};
pub use matmul::linear;
pub use pad::{Padding, pad};
pub use patches::{fold, pixel_shuffle, pixel_unshuffle, unfold};
pub use pool::{Pool, avg_pool, lp_pool, max_pool};
pub use resize::{Resize, resize};
pub use softmax::{IGNORED_CLASS, cross_entropy};
pub use window::PerAxis;

pub use crate::random::dropout;
