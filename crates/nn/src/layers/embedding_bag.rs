//! Looking up several entries of a table, and pooling them into one vector.

use overdub_core::op::function;
use overdub_core::{Adapt, Result, Tensor, ensure, ops};

use super::Embedding;
use crate::Layer;
use crate::layer::scoped;

/// A table of vectors that returns the mean of each *bag* of entries. As a [`Layer`], it takes
/// integers of `[bags, entries]`. An empty bag gives zeros.
///
/// ```
/// use overdub::nn::EmbeddingBag;
/// use overdub::prelude::*;
///
/// let table = EmbeddingBag::from_weights(Tensor::from_vec(vec![1.0f32, 10.0, 100.0], [3, 1])?)?.sum();
/// let entries = Tensor::from_vec(vec![2, 0, 0, 1], [4])?;
/// assert_eq!(table.ragged(&entries, &[0, 3])?.to_vec::<f32>()?, [102.0, 10.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct EmbeddingBag {
    /// `[entries, features]`.
    pub weight: Tensor,
    mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Adapt)]
#[adapt(crate = "overdub_core")]
enum Mode {
    Mean,
    Sum,
    Max,
}

impl EmbeddingBag {
    /// A layer with this table.
    #[track_caller]
    pub fn from_weights(weight: Tensor) -> Result<Self> {
        Ok(Self { weight: Embedding::from_weights(weight)?.weight, mode: Mode::Mean })
    }

    /// Creates a table of values drawn from the standard normal distribution.
    #[track_caller]
    pub fn new(entries: usize, features: usize) -> Result<Self> {
        Self::from_weights(Embedding::new(entries, features)?.weight)
    }

    /// Takes the sum of each bag, in place of the mean.
    #[must_use]
    pub fn sum(self) -> Self {
        Self { mode: Mode::Sum, ..self }
    }

    /// Takes the maximum of each feature in each bag, in place of the mean.
    #[must_use]
    pub fn max(self) -> Self {
        Self { mode: Mode::Max, ..self }
    }

    /// Pools bags of different sizes, which lie one after another in a vector of `entries`. As in
    /// PyTorch, each offset is where a bag starts, and the first is 0.
    #[track_caller]
    pub fn ragged(&self, entries: &Tensor, offsets: &[usize]) -> Result<Tensor> {
        let body = || {
            ensure!(entries.rank() == 1, Invalid, "the entries must be a vector");
            let bounds = [offsets, &[entries.size(0)?]].concat();
            ensure!(
                bounds[0] == 0 && bounds.is_sorted(),
                Invalid,
                "the offsets must rise from 0 to at most the number of entries"
            );
            let sizes = Vec::from_iter(bounds.windows(2).map(|bag| bag[1] - bag[0]));
            let rows = self.weight.index_select(0, entries)?;
            if self.mode == Mode::Max && !sizes.is_empty() {
                let maxima = rows.split(0, sizes)?.into_iter().map(|bag| self.pool(&bag));
                return ops::stack(maxima.collect::<Result<Vec<_>>>()?, 0);
            }

            let column = |values: Vec<i64>| {
                let len = values.len();
                Tensor::from_vec(values, [len, 1])?.to(rows.device())
            };
            let bags = (0..).zip(&sizes).flat_map(|(bag, &size)| std::iter::repeat_n(bag, size));
            let bags = column(bags.collect())?.broadcast_to(rows.dims())?;
            let mut pooled = rows.promoted()?.scatter(0, &bags, sizes.len())?;
            if self.mode == Mode::Mean {
                let divisors = column(sizes.iter().map(|&size| size.max(1) as i64).collect())?;
                pooled = (&pooled / divisors.cast(pooled.dtype()))?;
            }
            pooled.cast(rows.dtype())
        };
        scoped(self, || function("embedding_bag", &[entries, &self.weight], body))
    }

    /// Pools `[…, entries, features]` into `[…, features]`.
    fn pool(&self, rows: &Tensor) -> Result<Tensor> {
        let count = rows.dim(-2)?;
        match self.mode {
            Mode::Max if !count.is(0) => rows.max(-2),
            Mode::Mean => (rows.promoted()?.sum(-2)? / count.max(1))?.cast(rows.dtype()),
            Mode::Sum | Mode::Max => rows.sum(-2),
        }
    }
}

impl Layer for EmbeddingBag {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let body = || {
            ensure!(x.rank() == 2, Invalid, "the input must be [bags, entries]; see also `ragged`");
            self.pool(&self.weight.index_select(0, x)?)
        };
        scoped(self, || function("embedding_bag", &[x, &self.weight], body))
    }
}
