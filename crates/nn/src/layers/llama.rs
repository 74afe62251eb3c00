//! The block of a decoder-only language model, and its parts. Their fields have the names that
//! Hugging Face's checkpoints use.

use overdub_core::op::function;
use overdub_core::ops::{self, Attend};
use overdub_core::{Adapt, Result, Tensor, ensure};

use super::attention::{join_heads, split_heads};
use super::{KvCache, Linear, RmsNorm, Rotation, building};
use crate::Layer;
use crate::layer::scoped;

fn projection(inputs: usize, outputs: usize) -> Result<Linear> {
    Ok(Linear::new(inputs, outputs)?.without_bias())
}

/// Causal self-attention with rotary positions, in which each key head serves a group of query
/// heads (Ainslie and others, 2023).
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct GroupedQueryAttention {
    /// The projection of the queries.
    pub q_proj: Linear,
    /// The projection of the keys.
    pub k_proj: Linear,
    /// The projection of the values.
    pub v_proj: Linear,
    /// The projection of the joined heads.
    pub o_proj: Linear,
    heads: usize,
    key_heads: usize,
}

impl GroupedQueryAttention {
    /// A layer with random weights and no biases. The key heads must divide the query heads.
    #[track_caller]
    pub fn new(
        features: usize,
        [heads, key_heads]: [usize; 2],
        head_features: usize,
    ) -> Result<Self> {
        building("GroupedQueryAttention", || {
            ensure!(
                heads > 0 && heads.is_multiple_of(key_heads),
                Invalid,
                "{heads} query heads can't share {key_heads} key heads equally"
            );
            let [queries, keys] =
                [heads, key_heads].map(|count| count.saturating_mul(head_features));
            Ok(Self {
                q_proj: projection(features, queries)?,
                k_proj: projection(features, keys)?,
                v_proj: projection(features, keys)?,
                o_proj: projection(queries, features)?,
                heads,
                key_heads,
            })
        })
    }

    /// An empty cache for `batch` sequences, with the type and the device of the weights.
    #[track_caller]
    pub fn cache(&self, batch: usize) -> Result<KvCache> {
        KvCache::for_projection(&self.k_proj.weight, batch, self.key_heads)
    }

    /// Lets each token of `x`, which is `[batch, tokens, features]`, attend to itself and those
    /// before it. With a cache, the tokens follow those in it, and are added to it.
    ///
    /// A mask, such as [`ops::key_mask`] makes for padding, covers the cached keys and the new.
    #[track_caller]
    pub fn attend(
        &self,
        x: &Tensor,
        rotation: &Rotation,
        mask: Option<&Tensor>,
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor> {
        let body = || {
            let query = rotation.apply(&split_heads(&self.q_proj.forward(x)?, self.heads)?)?;
            let key = rotation.apply(&split_heads(&self.k_proj.forward(x)?, self.key_heads)?)?;
            let value = split_heads(&self.v_proj.forward(x)?, self.key_heads)?;
            let (keys, values) = match cache {
                Some(cache) => cache.append(&key, &value)?,
                None => (key, value),
            };
            let mixed =
                ops::attention(&query, &keys, &values, mask, &Attend::new().causal_at_end())?;
            self.o_proj.forward(&join_heads(&mixed)?)
        };
        scoped(self, || function("grouped_query_attention", &[x], body))
    }
}

/// The feed-forward network `down(activation(gate(x)) × up(x))` (Shazeer, 2020).
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct GatedMlp {
    /// The projection that goes through the activation.
    pub gate_proj: Linear,
    /// The projection that the gate multiplies.
    pub up_proj: Linear,
    /// The projection of their product.
    pub down_proj: Linear,
    #[adapt(skip)]
    activation: fn(&Tensor) -> Result<Tensor>,
}

impl GatedMlp {
    /// A network with `hidden` units and no biases. Its activation is SiLU, which makes it SwiGLU.
    #[track_caller]
    pub fn new(features: usize, hidden: usize) -> Result<Self> {
        building("GatedMlp", || {
            Ok(Self {
                gate_proj: projection(features, hidden)?,
                up_proj: projection(features, hidden)?,
                down_proj: projection(hidden, features)?,
                activation: Tensor::silu,
            })
        })
    }

    /// Sets the gate's activation.
    #[must_use]
    pub fn activation(self, activation: fn(&Tensor) -> Result<Tensor>) -> Self {
        Self { activation, ..self }
    }
}

impl Layer for GatedMlp {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scoped(self, || {
            let gate = (self.activation)(&self.gate_proj.forward(x)?)?;
            self.down_proj.forward(&(gate * self.up_proj.forward(x))?)
        })
    }
}

/// The block of Llama and of the decoder-only models that follow it: attention and then a gated
/// feed-forward network, each after an RMS norm and with a residual connection.
///
/// ```
/// use overdub::nn::{GroupedQueryAttention, LlamaBlock, Rotary};
/// use overdub::prelude::*;
///
/// let block = LlamaBlock::new(GroupedQueryAttention::new(32, [4, 2], 8)?, 64)?;
/// let mut cache = block.self_attn.cache(1)?;
/// // A prompt, and then one token at a time.
/// for tokens in [5, 1, 1] {
///     let x = Tensor::ones([1, tokens, 32], DType::F32)?;
///     let rotation = Rotary::new(8).starting_at(cache.tokens(), &x)?;
///     assert_eq!(block.decode(&x, &rotation, None, Some(&mut cache))?.shape(), x.shape());
/// }
/// assert_eq!(cache.keys().shape(), [1, 2, 7, 8]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
#[non_exhaustive]
pub struct LlamaBlock {
    /// The attention's norm.
    pub input_layernorm: RmsNorm,
    /// The attention.
    pub self_attn: GroupedQueryAttention,
    /// The feed-forward network's norm.
    pub post_attention_layernorm: RmsNorm,
    /// The feed-forward network.
    pub mlp: GatedMlp,
}

impl LlamaBlock {
    /// A block around this attention, with `hidden` feed-forward units and an epsilon of 10⁻⁶.
    #[track_caller]
    pub fn new(self_attn: GroupedQueryAttention, hidden: usize) -> Result<Self> {
        let features = self_attn.q_proj.weight.size(1)?;
        let (norm, mlp) = (RmsNorm::new(features)?.epsilon(1e-6), GatedMlp::new(features, hidden)?);
        Ok(Self { input_layernorm: norm.clone(), self_attn, post_attention_layernorm: norm, mlp })
    }

    /// Sets the constant that both norms add to the mean square.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self {
            input_layernorm: self.input_layernorm.epsilon(epsilon),
            post_attention_layernorm: self.post_attention_layernorm.epsilon(epsilon),
            ..self
        }
    }

    /// Applies the block. The arguments are those of [`GroupedQueryAttention::attend`].
    #[track_caller]
    pub fn decode(
        &self,
        x: &Tensor,
        rotation: &Rotation,
        mask: Option<&Tensor>,
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor> {
        scoped(self, || {
            let normalized = self.input_layernorm.forward(x)?;
            let x = (self.self_attn.attend(&normalized, rotation, mask, cache)? + x)?;
            self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)? + x
        })
    }
}
