//! The keys and values of the tokens that a decoder has read.

use overdub_core::adapt::Walk;
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Result, Size, Tensor, ensure};

/// One attention layer's keys and values so far, each of `[batch, heads, tokens, features]`.
///
/// New tokens are [appended](Tensor::append) in place. Give the caches to `compile_mut` as its state, and all
/// steps of decoding share one plan.
///
/// ```
/// use overdub::nn::KvCache;
/// use overdub::prelude::*;
///
/// let (mut cache, token) = (KvCache::new(1, 3, 64, DType::F32)?, Tensor::ones([1, 3, 1, 64], DType::F32)?);
/// cache.append(&token, &token)?;
/// let (keys, _) = cache.append(&token, &token)?;
/// assert_eq!(keys.shape(), [1, 3, 2, 64]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KvCache {
    keys: Tensor,
    values: Tensor,
}

impl KvCache {
    /// An empty cache, on the CPU.
    #[track_caller]
    pub fn new(batch: usize, heads: usize, features: usize, dtype: DType) -> Result<Self> {
        let empty = Tensor::zeros([batch, heads, 0, features], dtype)?;
        Self::from_parts(empty.clone(), empty)
    }

    /// An empty cache for the keys that a weight of `[heads × features, inputs]` makes.
    #[track_caller]
    pub(super) fn for_projection(weight: &Tensor, batch: usize, heads: usize) -> Result<Self> {
        Self::new(batch, heads, weight.size(0)? / heads, weight.dtype())?.to(weight.device())
    }

    /// A cache that holds these keys and values.
    #[track_caller]
    pub fn from_parts(keys: Tensor, values: Tensor) -> Result<Self> {
        function("KvCache", &[&keys, &values], || check(&keys, &values))?;
        Ok(Self { keys, values })
    }

    /// Returns the number of cached tokens, which is also the position of the next token.
    pub fn tokens(&self) -> Size {
        self.keys.dims()[2]
    }

    /// The keys.
    pub fn keys(&self) -> &Tensor {
        &self.keys
    }

    /// The values.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Appends the keys and values of new tokens, and returns those of all tokens so far. Drop the
    /// returned tensors before the next call, or that call has to copy the cache.
    #[track_caller]
    pub fn append(&mut self, keys: &Tensor, values: &Tensor) -> Result<(Tensor, Tensor)> {
        function("KvCache::append", &[keys, values], || {
            check(keys, values)?;
            let before = self.tokens();
            self.keys.append(2, keys)?;
            self.values.append(2, values).or_else(|error| {
                self.keys = self.keys.slice(2, ..before)?;
                Err(error)
            })
        })?;
        Ok((self.keys.clone(), self.values.clone()))
    }
}

fn check(keys: &Tensor, values: &Tensor) -> Result<()> {
    let fits = keys.rank() == 4
        && values.rank() == 4
        && overdub_core::size::must_match(&keys.dims()[..3], &values.dims()[..3]);
    ensure!(fits, Invalid, "the keys and the values must both be [batch, heads, tokens, features]");
    Ok(())
}

impl Adapt for KvCache {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        walk.named("KvCache");
        walk.sizes_vary();
        Ok(Self {
            keys: walk.field(&"keys", &self.keys)?,
            values: walk.field(&"values", &self.values)?,
        })
    }
}
