//! Multi-head attention, and the transformer block around it.

use overdub_core::op::function;
use overdub_core::ops::{self, Attend};
use overdub_core::{Adapt, DType, Result, Tensor, ensure, is_training};

use super::{Dropout, LayerNorm, Linear, building};
use crate::layer::scoped;
use crate::{Layer, init};

/// Attention in several heads, over `[batch, time, features]`. As a [`Layer`] it is self-attention.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct MultiHeadAttention {
    /// `[3 × features, features]`: the projections of the queries, the keys and the values.
    pub in_proj_weight: Tensor,
    /// `[3 × features]`.
    pub in_proj_bias: Tensor,
    /// The projection of the joined heads.
    pub out_proj: Linear,
    heads: usize,
    options: Attend,
}

impl MultiHeadAttention {
    /// A layer with random weights. The heads must divide the features.
    #[track_caller]
    pub fn new(features: usize, heads: usize) -> Result<Self> {
        building("MultiHeadAttention", || {
            ensure!(
                heads > 0 && features.is_multiple_of(heads),
                Invalid,
                "{heads} heads don't divide {features} features"
            );
            let mut out_proj = Linear::new(features, features)?;
            out_proj.bias = Some(Tensor::zeros([features], DType::F32)?);
            let in_proj_weight = init::xavier_uniform([3 * features, features], 1.0)?;
            let in_proj_bias = Tensor::zeros([3 * features], DType::F32)?;
            Ok(Self { in_proj_weight, in_proj_bias, out_proj, heads, options: Attend::new() })
        })
    }

    /// Lets each position see only itself and those before it.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { options: self.options.causal(), ..self }
    }

    /// Sets the probability that an attention weight is dropped in training. It is 0 by default.
    #[must_use]
    pub fn dropout(self, chance: f64) -> Self {
        Self { options: self.options.dropout(chance), ..self }
    }

    /// Lets `query` attend to `key` and `value`. The mask is that of [`ops::attention`], so `true`
    /// means *may look*. It broadcasts to `[batch, heads, queries, keys]`: make it from `[batch, keys]`
    /// with [`ops::key_mask`], or from `[queries, keys]` with [`ops::pair_mask`].
    #[track_caller]
    pub fn attend(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        let body = || {
            // The first axis of a three-axis mask is ambiguous: it could be the batch or the heads.
            ensure!(
                mask.is_none_or(|mask| mask.rank() != 3),
                Invalid,
                "a mask needs two axes, or four"
            );
            let [weights, biases] =
                [self.in_proj_weight.chunk::<3>(0)?, self.in_proj_bias.chunk(0)?];
            let heads = |x: &Tensor, part: usize| {
                ensure!(x.rank() == 3, Invalid, "each input must be [batch, time, features]");
                let projected = ops::linear(x, &weights[part], Some(&biases[part]))?;
                let shape = projected.dims();
                projected
                    .reshape((shape[0], shape[1], self.heads, shape[2] / self.heads))?
                    .transpose(1, 2)
            };
            let options = if is_training() { self.options } else { self.options.dropout(0.0) };
            let mixed = ops::attention(
                &heads(query, 0)?,
                &heads(key, 1)?,
                &heads(value, 2)?,
                mask,
                &options,
            )?;
            mixed.transpose(1, 2)?.flatten(2)
        };
        scoped(self, || {
            self.out_proj.forward(&function("multi_head_attention", &[query, key, value], body)?)
        })
    }
}

impl Layer for MultiHeadAttention {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.attend(x, x, x, None)
    }
}

/// Self-attention and then a two-layer feed-forward network, each with a residual connection and a
/// layer norm, like PyTorch's `TransformerEncoderLayer`.
///
/// ```
/// use overdub::nn::TransformerBlock;
/// use overdub::prelude::*;
///
/// let block = TransformerBlock::new(32, 4, 128)?.causal().norm_first().activation(Tensor::gelu);
/// assert_eq!(block.forward(&Tensor::ones([2, 10, 32], DType::F32)?)?.shape(), [2, 10, 32]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct TransformerBlock {
    /// The attention.
    pub self_attn: MultiHeadAttention,
    /// The first layer of the feed-forward network.
    pub linear1: Linear,
    /// The second layer of the feed-forward network.
    pub linear2: Linear,
    /// The attention's norm.
    pub norm1: LayerNorm,
    /// The feed-forward network's norm.
    pub norm2: LayerNorm,
    #[adapt(skip)]
    activation: fn(&Tensor) -> Result<Tensor>,
    dropout: f64,
    norms_first: bool,
}

impl TransformerBlock {
    /// Creates a post-norm block with `hidden` feed-forward units, a ReLU and dropout of 0.1.
    #[track_caller]
    pub fn new(features: usize, heads: usize, hidden: usize) -> Result<Self> {
        let block = Self {
            self_attn: MultiHeadAttention::new(features, heads)?,
            linear1: Linear::new(features, hidden)?,
            linear2: Linear::new(hidden, features)?,
            norm1: LayerNorm::new(features)?,
            norm2: LayerNorm::new(features)?,
            activation: Tensor::relu,
            dropout: 0.0,
            norms_first: false,
        };
        Ok(block.dropout(0.1))
    }

    /// Lets each position see only itself and those before it.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { self_attn: self.self_attn.causal(), ..self }
    }

    /// Sets the dropout probability in training, at each of the block's four dropout sites.
    #[must_use]
    pub fn dropout(self, dropout: f64) -> Self {
        Self { self_attn: self.self_attn.dropout(dropout), dropout, ..self }
    }

    /// Makes the block pre-norm: each norm starts its branch, so the residual path has none.
    #[must_use]
    pub fn norm_first(self) -> Self {
        Self { norms_first: true, ..self }
    }

    /// Sets the activation between the two feed-forward layers.
    #[must_use]
    pub fn activation(self, activation: fn(&Tensor) -> Result<Tensor>) -> Self {
        Self { activation, ..self }
    }

    /// Applies the block with the mask of [`MultiHeadAttention::attend`].
    #[track_caller]
    pub fn masked(&self, x: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        scoped(self, || {
            let x = self.residual(x, &self.norm1, |x| self.self_attn.attend(x, x, x, mask))?;
            self.residual(&x, &self.norm2, |x| {
                let hidden = (self.activation)(&self.linear1.forward(x)?)?;
                self.linear2.forward(&Dropout(self.dropout).forward(&hidden)?)
            })
        })
    }

    fn residual(
        &self,
        x: &Tensor,
        norm: &LayerNorm,
        branch: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        match self.norms_first {
            true => x + Dropout(self.dropout).forward(&branch(&norm.forward(x)?)?),
            false => norm.forward(&(x + Dropout(self.dropout).forward(&branch(x)?))?),
        }
    }
}

impl Layer for TransformerBlock {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.masked(x, None)
    }
}
