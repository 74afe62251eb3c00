//! Layers. Their fields have PyTorch's names, shapes and initial values, so its checkpoints load.
//!
//! They start as `f32` on the CPU, drawn from the current [`Generator`](overdub_core::random::Generator).
//! The batch always comes first, so sequences are `[batch, time, features]`.

mod affine;
mod attention;
mod containers;
mod conv;
mod norm;
mod recurrent;
mod stateless;

pub use affine::{Bilinear, Embedding, Linear, Prelu};
pub use attention::{MultiHeadAttention, TransformerBlock};
pub use containers::{Evaluating, Parallel, Sequential, Skip};
pub use conv::{Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
pub use norm::{BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
pub use recurrent::{Gru, GruCell, Lstm, LstmCell, Recurrent, Rnn, RnnCell};
pub use stateless::{Apply, AvgPool, ChannelDropout, Dropout, Flatten, MaxPool, Relu};

/// Makes an error name the layer that was being built.
#[track_caller]
fn building<L>(
    name: &str,
    body: impl FnOnce() -> overdub_core::Result<L>,
) -> overdub_core::Result<L> {
    overdub_core::op::function(name, &[], body)
}
