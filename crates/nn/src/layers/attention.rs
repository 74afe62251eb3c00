//! Multi-head attention.

use overdub_core::op::function;
use overdub_core::ops::{self, Attend};
use overdub_core::{Adapt, DType, Result, Tensor, ensure, is_training};

use super::{KvCache, Linear, building};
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
        self.attend_after([query, key, value], mask, None)
    }

    /// An empty cache for `batch` sequences, with the type and the device of the weights.
    #[track_caller]
    pub fn cache(&self, batch: usize) -> Result<KvCache> {
        KvCache::for_projection(&self.out_proj.weight, batch, self.heads)
    }

    /// [`attend`](Self::attend), for a query, a key and a value whose tokens follow those in any
    /// cache, and are added to it. A layer that uses a cache must be [causal](Self::causal).
    #[track_caller]
    pub fn attend_after(
        &self,
        [query, key, value]: [&Tensor; 3],
        mask: Option<&Tensor>,
        cache: Option<&mut KvCache>,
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
                split_heads(&ops::linear(x, &weights[part], Some(&biases[part]))?, self.heads)
            };
            let (query, mut keys, mut values) =
                (heads(query, 0)?, heads(key, 1)?, heads(value, 2)?);
            let mut options = if is_training() { self.options } else { self.options.dropout(0.0) };
            if let Some(cache) = cache {
                ensure!(options.causality().is_some(), Invalid, "a cache needs `causal` attention");
                (keys, values) = cache.append(&keys, &values)?;
                options = options.causal_at_end();
            }
            join_heads(&ops::attention(&query, &keys, &values, mask, &options)?)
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

/// From `[batch, time, heads × features]` to `[batch, heads, time, features]`.
pub(super) fn split_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    ensure!(x.rank() == 3, Invalid, "each input must be [batch, time, features]");
    let shape = x.dims();
    x.reshape((shape[0], shape[1], heads, shape[2] / heads))?.transpose(1, 2)
}

/// The inverse of [`split_heads`].
pub(super) fn join_heads(x: &Tensor) -> Result<Tensor> {
    x.transpose(1, 2)?.flatten(2)
}
