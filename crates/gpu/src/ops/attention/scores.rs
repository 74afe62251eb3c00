//! From the product of a query and a key to its score: the scale, the masks and dropout.

use std::f64::consts::LOG2_E;

use overdub_core::op::{Attention, AttentionInputs};
use overdub_core::ops::{Attend, Causal};
use overdub_core::{DType, Result, Tensor};

use super::tiling::Tiling;
use crate::grid::MAX_THREADS;
use crate::language::{checked_index, unravel};
use crate::ops::random;
use crate::{Value, constant, group, kernel, select};

pub(super) struct Scores {
    pub(super) options: Attend,
    pub(super) query: Tensor,
    pub(super) key: Tensor,
    pub(super) value: Tensor,
    /// The mask, broadcast to the scores' shape.
    mask: Option<Tensor>,
    key_lengths: Option<Tensor>,
    random_key: Option<Tensor>,
    pub(super) queries: usize,
    pub(super) keys: usize,
    /// The number of query heads that share each key head.
    pub(super) group: usize,
}

/// One query head of one sample.
pub(super) struct Head {
    /// Its row-major index among all of them.
    pub(super) number: Value,
    /// Its position along the leading axes of the queries, and of the keys.
    pub(super) of_queries: Vec<Value>,
    pub(super) of_keys: Vec<Value>,
    /// The number of its keys that are real.
    pub(super) length: Value,
    /// If attention is causal, query `i` sees the keys up to this plus `i`.
    pub(super) lead: Option<Value>,
}

impl Scores {
    pub(super) fn new(op: &Attention, inputs: &[&Tensor]) -> Result<Self> {
        let AttentionInputs { query, key, value, mask, key_lengths, random_key, .. } =
            op.inputs(inputs)?;
        let (axis, keys) = (query.rank() - 2, key.size(-2)?);
        let [query_heads, key_heads] =
            [query, key].map(|x| x.shape()[..axis].iter().product::<usize>());
        let shape = [&query.shape()[..=axis], &[keys]].concat();
        Ok(Self {
            options: op.options,
            query: query.clone(),
            key: key.clone(),
            value: value.clone(),
            mask: mask.map(|mask| mask.broadcast_to(&shape[..])).transpose()?,
            key_lengths: key_lengths.cloned(),
            random_key: random_key.cloned(),
            queries: shape[axis],
            keys,
            group: query_heads / key_heads.max(1),
        })
    }

    fn batch(&self) -> &[usize] {
        &self.query.shape()[..self.query.rank() - 2]
    }

    /// Returns the number of query heads, over all samples.
    pub(super) fn heads(&self) -> usize {
        self.batch().iter().product()
    }

    /// Returns the features of a key, and of a value.
    pub(super) fn features(&self) -> [usize; 2] {
        [&self.key, &self.value].map(|x| x.shape()[x.rank() - 1])
    }

    pub(super) fn scale(&self) -> f64 {
        self.options.scale_for(self.features()[0])
    }

    /// Whether some query might have no key to look at.
    pub(super) fn may_be_blind(&self) -> bool {
        let precedes_keys =
            self.options.causality() == Some(Causal::AtEnd) && self.queries > self.keys;
        self.mask.is_some() || self.key_lengths.is_some() || precedes_keys
    }

    /// Whether an `i32` can count the random numbers of one block of dropout.
    pub(super) fn can_number_draws(&self) -> bool {
        let draws = self
            .heads()
            .saturating_mul(self.queries.min(Attention::BLOCK))
            .saturating_mul(self.keys);
        self.random_key.is_none() || draws <= MAX_THREADS
    }

    fn kept_scale(&self) -> f64 {
        let chance = self.options.dropout_chance();
        if chance < 1.0 { 1.0 / (1.0 - chance) } else { 0.0 }
    }
}

/// Returns `exp(x)`, for a weight whose last bits don't matter.
#[kernel(crate = "crate")]
pub(super) fn weight(x: Value) -> Value {
    (x * LOG2_E).exp2()
}

#[kernel(crate = "crate")]
impl Scores {
    fn lead(&self, length: Value) -> Option<Value> {
        self.options.causality().map(|causality| match causality {
            Causal::After(cached) => Value::from(cached.min(self.keys)),
            Causal::AtEnd => length - self.queries,
        })
    }

    pub(super) fn head(&self, number: Value) -> Head {
        let of_queries = unravel(number, self.batch());
        let of_keys = unravel(number / self.group, &self.key.shape()[..self.batch().len()]);
        let length = match &self.key_lengths {
            Some(lengths) => checked_index(lengths[of_queries[0]], self.keys.saturating_add(1)),
            None => self.keys.into(),
        };
        Head { number, of_queries, of_keys, length, lead: self.lead(length) }
    }

    /// Returns the head and the first query that this group owns. If attention is causal, the last
    /// queries have the most work, so they start first.
    pub(super) fn own_queries(&self, tiling: Tiling) -> (Head, Value) {
        let count = tiling.count(self.queries);
        (self.head(group() / count), (count - 1 - group() % count) * constant(tiling.rows))
    }

    /// Returns how many keys the last of a group's queries sees, given the first.
    pub(super) fn seen_by_group(&self, head: &Head, first: Value, tiling: Tiling) -> Value {
        self.seen(head, (first + constant(tiling.rows)).min(self.queries) - 1)
    }

    /// Returns how many keys a query sees, unless the mask hides some. It may be negative.
    fn seen(&self, head: &Head, query: Value) -> Value {
        head.lead.map_or(head.length, |lead| (query + lead + 1).min(head.length))
    }

    /// Returns the score for a product, which is -∞ if the query may not look at the key. Both
    /// positions may be past the end.
    pub(super) fn score(&self, head: &Head, product: Value, [query, key]: [Value; 2]) -> Value {
        let (scaled, hidden) = (product * self.scale(), product.like(f64::NEG_INFINITY));
        let masked = self.mask.as_ref().map_or(scaled, |mask| {
            let at = [query.min(self.queries - 1), key.min(self.keys - 1)];
            let element = mask[&[&head.of_queries[..], &at].concat()];
            match mask.dtype() {
                DType::Bool => select(element, scaled, hidden),
                _ => scaled + element,
            }
        });
        select(key < self.seen(head, query), masked, hidden)
    }

    /// Whether dropout keeps a weight, by the rule that [`Attention::BLOCK`] states.
    fn keeps(&self, head: &Head, random_key: &Tensor, [query, key]: [Value; 2]) -> Value {
        let first = query / Attention::BLOCK * Attention::BLOCK;
        let rows = (self.queries - first).min(constant(Attention::BLOCK));
        let seen = self
            .lead(self.keys.into())
            .map(|lead| (first + rows + lead).min(self.keys).max(constant(1)));
        let draw = (head.number * rows + query - first) * seen.unwrap_or(self.keys.into()) + key;
        let seed = random_key[0] + first as i64 * Attention::SEED_STEP;
        let [a, b, c, d] = random::words(draw >> 2, [seed, random_key[1]]);
        let word = select(draw & 2 == 0, select(draw & 1 == 0, a, b), select(draw & 1 == 0, c, d));
        random::fraction(word) >= self.options.dropout_chance()
    }

    /// Returns the function that applies dropout to the value of one of a thread's `cells`. There
    /// are at most 32, and `position` gives the query and the key of each.
    pub(super) fn dropout(
        &self,
        head: &Head,
        cells: usize,
        position: &dyn Fn(Value) -> [Value; 2],
    ) -> impl Fn(usize, Value) -> Value {
        // A loop keeps the code small, since a random number takes about a hundred instructions.
        let kept = self.random_key.as_ref().map(|random_key| {
            let mut bits = 0u32;
            for cell in 0..constant(cells) {
                bits |= (self.keeps(head, random_key, position(cell)) as u32) << cell;
            }
            bits
        });
        move |cell, x| {
            kept.map_or(x, |bits| {
                x * select(bits >> constant(cell) & 1 == 1, x.like(self.kept_scale()), x.like(0))
            })
        }
    }
}
