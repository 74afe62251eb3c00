//! The encoder's and the decoder's blocks of the original transformer (Vaswani and others, 2017).

use overdub_core::{Adapt, Result, Tensor};

use super::{Dropout, KvCache, LayerNorm, Linear, MultiHeadAttention};
use crate::Layer;
use crate::layer::scoped;

/// The settings that say how a block's layers are connected.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
struct Wiring {
    #[adapt(skip)]
    activation: fn(&Tensor) -> Result<Tensor>,
    dropout: f64,
    norms_first: bool,
}

impl Wiring {
    const DEFAULT: Self = Self { activation: Tensor::relu, dropout: 0.1, norms_first: false };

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

    fn feed_forward(&self, x: &Tensor, [first, second]: [&Linear; 2]) -> Result<Tensor> {
        let hidden = (self.activation)(&first.forward(x)?)?;
        second.forward(&Dropout(self.dropout).forward(&hidden)?)
    }
}

/// The options that both blocks have. It takes a block's type, and the fields that attend.
macro_rules! options {
    ($block:ident: $($attention:ident),+) => {
        impl $block {
            /// Lets each position see only itself and those before it, in the self-attention.
            #[must_use]
            pub fn causal(self) -> Self {
                Self { self_attn: self.self_attn.causal(), ..self }
            }

            /// Sets the dropout probability in training, at each of the block's dropout sites.
            #[must_use]
            pub fn dropout(mut self, dropout: f64) -> Self {
                $(self.$attention = self.$attention.dropout(dropout);)+
                self.wiring.dropout = dropout;
                self
            }

            /// Makes the block pre-norm: each norm starts its branch, so the residual path has none.
            #[must_use]
            pub fn norm_first(mut self) -> Self {
                self.wiring.norms_first = true;
                self
            }

            /// Sets the activation between the two feed-forward layers.
            #[must_use]
            pub fn activation(mut self, activation: fn(&Tensor) -> Result<Tensor>) -> Self {
                self.wiring.activation = activation;
                self
            }
        }
    };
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
    wiring: Wiring,
}

options!(TransformerBlock: self_attn);

impl TransformerBlock {
    /// Creates a post-norm block with `hidden` feed-forward units, a ReLU and dropout of 0.1.
    #[track_caller]
    pub fn new(features: usize, heads: usize, hidden: usize) -> Result<Self> {
        Ok(Self {
            self_attn: MultiHeadAttention::new(features, heads)?.dropout(Wiring::DEFAULT.dropout),
            linear1: Linear::new(features, hidden)?,
            linear2: Linear::new(hidden, features)?,
            norm1: LayerNorm::new(features)?,
            norm2: LayerNorm::new(features)?,
            wiring: Wiring::DEFAULT,
        })
    }

    /// Applies the block with the mask of [`MultiHeadAttention::attend`].
    #[track_caller]
    pub fn masked(&self, x: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        let Self { self_attn, linear1, linear2, norm1, norm2, wiring } = self;
        scoped(self, || {
            let x = wiring.residual(x, norm1, |x| self_attn.attend(x, x, x, mask))?;
            wiring.residual(&x, norm2, |x| wiring.feed_forward(x, [linear1, linear2]))
        })
    }
}

impl Layer for TransformerBlock {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.masked(x, None)
    }
}

/// A [`TransformerBlock`] that also attends to an encoder's output, the *memory*, like PyTorch's
/// `TransformerDecoderLayer`. As there, it isn't [causal](Self::causal) unless you ask.
///
/// For a model with no encoder, see [`LlamaBlock`](super::LlamaBlock).
///
/// ```
/// use overdub::nn::TransformerDecoderBlock;
/// use overdub::prelude::*;
///
/// let block = TransformerDecoderBlock::new(32, 4, 128)?.causal();
/// let (memory, token) = (Tensor::ones([2, 10, 32], DType::F32)?, Tensor::ones([2, 1, 32], DType::F32)?);
/// let mut cache = block.self_attn.cache(2)?;
/// for _ in 0..3 {
///     assert_eq!(block.decode(&token, &memory, [None, None], Some(&mut cache))?.shape(), [2, 1, 32]);
/// }
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct TransformerDecoderBlock {
    /// The self-attention.
    pub self_attn: MultiHeadAttention,
    /// The cross-attention, whose keys and values come from the memory.
    pub multihead_attn: MultiHeadAttention,
    /// The first layer of the feed-forward network.
    pub linear1: Linear,
    /// The second layer of the feed-forward network.
    pub linear2: Linear,
    /// The self-attention's norm.
    pub norm1: LayerNorm,
    /// The cross-attention's norm.
    pub norm2: LayerNorm,
    /// The feed-forward network's norm.
    pub norm3: LayerNorm,
    wiring: Wiring,
}

options!(TransformerDecoderBlock: self_attn, multihead_attn);

impl TransformerDecoderBlock {
    /// Creates a post-norm block with `hidden` feed-forward units, a ReLU and dropout of 0.1.
    #[track_caller]
    pub fn new(features: usize, heads: usize, hidden: usize) -> Result<Self> {
        let TransformerBlock { self_attn, linear1, linear2, norm1, norm2, wiring } =
            TransformerBlock::new(features, heads, hidden)?;
        let multihead_attn = MultiHeadAttention::new(features, heads)?.dropout(wiring.dropout);
        let norm3 = LayerNorm::new(features)?;
        Ok(Self { self_attn, multihead_attn, linear1, linear2, norm1, norm2, norm3, wiring })
    }

    /// Applies the block to `x` of `[batch, tokens, features]`. The first mask is for the
    /// self-attention and the second for the memory, each as in [`MultiHeadAttention::attend`].
    ///
    /// With a cache, the tokens follow those in it and are added to it, and the block must be causal.
    #[track_caller]
    pub fn decode(
        &self,
        x: &Tensor,
        memory: &Tensor,
        [mask, memory_mask]: [Option<&Tensor>; 2],
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor> {
        let Self { self_attn, multihead_attn, linear1, linear2, norm1, norm2, norm3, wiring } =
            self;
        scoped(self, || {
            let x =
                wiring.residual(x, norm1, |x| self_attn.attend_after([x, x, x], mask, cache))?;
            let cross_attend = |x: &Tensor| multihead_attn.attend(x, memory, memory, memory_mask);
            let x = wiring.residual(&x, norm2, cross_attend)?;
            wiring.residual(&x, norm3, |x| wiring.feed_forward(x, [linear1, linear2]))
        })
    }
}
