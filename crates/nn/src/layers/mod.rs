//! Layers. Their fields have PyTorch's names, shapes and initial values, so its checkpoints load.
//!
//! They start as `f32` on the CPU, drawn from the current [`Generator`](overdub_core::random::Generator).
//! The batch always comes first, so sequences are `[batch, time, features]`.

mod affine;
mod attention;
mod cache;
mod containers;
mod conv;
mod embedding_bag;
mod llama;
mod norm;
mod recurrent;
mod rotary;
mod stateless;
mod transformer;
mod weight_norm;

pub use affine::{Bilinear, Embedding, Linear, Prelu, Scale};
pub use attention::MultiHeadAttention;
pub use cache::KvCache;
pub use containers::{Evaluating, PairwiseFusion, Parallel, Sequential, Skip};
pub use conv::{Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
pub use embedding_bag::EmbeddingBag;
pub use llama::{GatedMlp, GroupedQueryAttention, LlamaBlock};
pub use norm::{BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
use overdub_core::op::function;
use overdub_core::{Result, Size, Tensor, ensure};
pub use recurrent::{
    CellKind, Gru, GruCell, GruV3, Lstm, LstmCell, Recurrence, Recurrent, Rnn, RnnCell,
};
pub use rotary::{Pairing, Rotary, Rotation};
pub use stateless::{
    AdaptiveAvgPool, AdaptiveMaxPool, AlphaDropout, Apply, AvgPool, ChannelDropout, Dropout,
    Flatten, MaxPool, PixelShuffle, Relu, Upsample,
};
pub use transformer::{TransformerBlock, TransformerDecoderBlock};
pub use weight_norm::{WeightNorm, Weighted};

/// Makes an error name the layer that was being built.
#[track_caller]
fn building<L>(name: &str, body: impl FnOnce() -> Result<L>) -> Result<L> {
    function(name, &[], body)
}

/// Checks the tensors that a layer is to be made from: a weight of floats with `rank` axes, and any bias, with `outputs`
/// elements for a weight of that shape.
#[track_caller]
fn check_weights(
    name: &str,
    weight: &Tensor,
    rank: usize,
    bias: Option<&Tensor>,
    outputs: impl Fn(&[Size]) -> Size,
) -> Result<()> {
    function(name, &Vec::from_iter([weight].into_iter().chain(bias)), || {
        ensure!(weight.dtype().is_float(), DType, "the weight must hold floats");
        ensure!(weight.rank() == rank, Invalid, "the weight must have {rank} axes");
        let Some(bias) = bias else { return Ok(()) };
        let outputs = outputs(weight.dims());
        ensure!(bias.dims() == [outputs], Invalid, "the bias must have the shape [{outputs}]");
        ensure!(bias.dtype() == weight.dtype(), DType, "the bias must have the weight's type");
        Ok(())
    })
}
