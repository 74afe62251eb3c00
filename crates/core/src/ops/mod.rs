//! The functions of neural networks. Arithmetic, activations, views and reductions are methods of
//! [`Tensor`](crate::Tensor).
//!
//! Images are `[batch, channels, …]` with one to three spatial axes. That is only their logical
//! order: a back end stores them however is fastest. The batch is never optional, so one picture
//! needs `unsqueeze(0)`. A tensor with three axes could be a picture that lacks its batch axis, so
//! for a batch of 1-D signals, give sizes as arrays, as in `Pool::new([2])`.

mod activation;
mod adaptive;
mod append;
mod arithmetic;
mod arrange;
mod attention;
mod bits;
mod chain;
pub(crate) mod complex;
mod conv;
pub(crate) mod create;
mod cross_entropy;
mod cumulative;
mod dropout;
mod einsum;
mod elementary;
pub(crate) mod elementwise;
mod epilogue;
mod for_each;
mod fourier;
mod fused;
mod fusion;
mod grid_sample;
pub(crate) mod index;
mod integer;
mod join;
mod layer_norm;
mod mask;
mod mask_nan;
pub(crate) mod matmul;
mod norm;
pub(crate) mod operators;
mod optim;
mod order;
mod pad;
mod pairs;
mod patches;
mod pool;
mod precision;
mod quantize;
mod recurrent;
pub(crate) mod reduce;
mod resize;
mod row_steps;
pub(crate) mod scalar;
mod search;
mod separable;
pub(crate) mod sliding;
mod softmax;
mod special;
mod statistics;
mod summarize;
pub(crate) mod transfer;
pub(crate) mod view;
mod warp;
mod window;

pub use adaptive::{adaptive_avg_pool, adaptive_max_pool, global_avg_pool, global_max_pool};
pub use arrange::meshgrid;
pub use attention::{Attend, Causal, attention, attention_with_lengths, key_mask, pair_mask};
pub use conv::{Conv, conv, conv_transpose, conv_with_bias};
pub use cross_entropy::{IGNORED_CLASS, cross_entropy};
pub use dropout::dropout;
pub use einsum::einsum;
pub use grid_sample::{Outside, grid_sample};
pub use join::{concat, stack};
pub use layer_norm::{group_norm, instance_norm, layer_norm, rms_norm};
pub(crate) use mask_nan::mask_nan;
pub use matmul::linear;
pub use pad::{Padding, pad};
pub use pairs::{cdist, cosine_similarity};
pub use patches::{fold, pixel_shuffle, pixel_unshuffle, unfold};
pub use pool::{Pool, avg_pool, lp_pool, max_pool};
pub use resize::{Resize, resize};
pub use warp::{affine_grid, rotate};
pub use window::PerAxis;

/// The composites, which are public as `op::…`.
pub(crate) mod types {
    pub use super::activation::{Activation, ActivationGrad};
    pub use super::append::Append;
    pub use super::attention::{Attention, AttentionGrad, AttentionInputs};
    pub use super::bits::{BitOperator, Bitwise};
    pub use super::chain::Chain;
    pub use super::complex::ComplexView;
    pub use super::conv::{ConvPass, Convolution};
    pub use super::create::{FromSizes, Progression};
    pub use super::cross_entropy::{ClassLosses, ClassLossesGrad, CrossEntropy};
    pub use super::cumulative::{Accumulation, Cumulative};
    pub use super::dropout::Dropout;
    pub use super::elementary::{Atan2, Elementary, ElementaryFunction};
    pub use super::epilogue::Epilogue;
    pub use super::for_each::ForEach;
    pub use super::fourier::{Fourier, RequireOverlap, ShortTimeFourier};
    pub use super::fused::Fused;
    pub use super::fusion::Fusion;
    pub use super::integer::{Grid, IntegerProduct, IntegerStep};
    pub use super::join::{Concat, Split};
    pub use super::layer_norm::{LayerNorm, LayerNormGrad};
    pub use super::mask::TruePositions;
    pub use super::mask_nan::MaskNan;
    pub use super::norm::{
        BatchMoments, BatchNorm, BatchNormGrad, BatchNormInputGrad, BatchNormParameterGrad,
        Normalize,
    };
    pub use super::optim::{AdamStep, RequireFinite, SgdStep};
    pub use super::order::{ArgSort, CumSum, TopK};
    pub use super::pool::{PoolKind, Pooling, PoolingGrad};
    pub use super::precision::{Precision, precision_of, with_precision};
    pub use super::quantize::{Dequantize, Quantize};
    pub use super::recurrent::{CellKind, RecurrentSteps, RecurrentStepsGrad};
    pub use super::reduce::{LogSumExp, Root};
    pub use super::resize::{Enlarge, Resample};
    pub use super::row_steps::{AdaGradStep, SparseAdamStep};
    pub use super::separable::Separable;
    pub use super::softmax::{Softmax, SoftmaxGrad};
    pub use super::summarize::Summarize;
    pub use super::transfer::Transfer;
    pub use super::view::View;
    pub use super::window::Steps;
}
