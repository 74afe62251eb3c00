//! The attention of today's decoders: grouped heads, rotary embeddings, and a cache of keys and values.
//!
//! Samples are padded on the right, so each sample's new keys follow its last unpadded key in the
//! cache.

use overdub_core::op::{Op, Outputs, Spec, apply, exactly};
use overdub_core::ops::{self, Padding};
use overdub_core::{DType, Result, Tensor, ensure};

use super::refuse_inputs;
use crate::operators::arrange::{overwrite, positions};
use crate::operators::attention::{
    Alignment, Heads, Scoring, Stage, appended, join_heads, split_heads,
};
use crate::operators::call::{self, along};
use crate::operators::host::Elements;
use crate::operators::rotary::rotation;
use crate::operators::{Call, Operator, Setup, op};

pub(super) const OPERATORS: &[Operator] = &[op("GroupQueryAttention", 1, 1..=17, |node| {
    let attention = GroupQuery::of(node);
    Box::new(move |x| attention.run(x))
})
.outputs(4)
.settings_from(5)];

// The positions of the inputs after the query, the key and the value.
const PAST: [usize; 2] = [3, 4];
/// The input that holds, for each sample, the position of its last key that isn't padding.
const LAST_KEYS: usize = 5;
/// The input that holds the number of keys in the longest sample.
const TOTAL: usize = 6;
const TABLES: [usize; 2] = [7, 8];
const POSITIONS: usize = 9;
const BIAS: usize = 10;
const SINKS: usize = 11;

struct GroupQuery {
    query_heads: usize,
    key_heads: usize,
    scoring: Scoring,
    /// Whether the rotary pairs are interleaved, or `None` if there is no rotary embedding.
    rotary: Option<bool>,
    /// Whether softmax has an attention sink of score 0, when no input provides sinks.
    is_smooth: bool,
}

impl GroupQuery {
    fn of(node: &mut Setup<'_>) -> Self {
        let shown = match node.among("qk_output", &[0, 1, 2]) {
            1 => Some(Stage::Masked),
            2 => Some(Stage::Weights),
            _ => None,
        };
        // The window counts the query's own key.
        let window = node.int("local_window_size").filter(|&size| size > 0).map(|size| size - 1);
        let scoring = Scoring {
            scale: node.float("scale").filter(|&scale| scale != 0.0),
            softcap: node.float("softcap").filter(|&cap| cap > 0.0),
            is_causal: node.among("causal", &[1]) == 1,
            window: [window, None],
            shown,
        };
        let is_interleaved = node.flag("rotary_interleaved", false);
        let rotary = node.flag("do_rotary", false).then_some(is_interleaved);

        node.among("sliding_window_cache", &[0]);
        let unsupported = [
            (12, "k_scale"),
            (13, "v_scale"),
            (14, "q_norm_weight"),
            (15, "k_norm_weight"),
            (16, "query_seqlens"),
        ];
        refuse_inputs(node, &unsupported);
        let is_complete = [LAST_KEYS, TOTAL].into_iter().all(|input| node.has_input(input))
            && (rotary.is_none() || TABLES.into_iter().all(|input| node.has_input(input)))
            && [[1, 2], PAST].into_iter().all(|[a, b]| node.has_input(a) == node.has_input(b));
        if !is_complete {
            node.refuse("an input left out that it needs");
        }
        Self {
            query_heads: node.required("num_heads", Setup::count),
            key_heads: node.required("kv_num_heads", Setup::count),
            scoring,
            rotary,
            is_smooth: node.int("smooth_softmax") == Some(1),
        }
    }

    fn run(&self, x: &Call<'_>) -> Result<Vec<Tensor>> {
        let [mut query, mut key, value] = self.split(x)?;
        let (batch, tokens) = (query.size(0)?, query.size(2)?);
        let total = call::sizes(&[x.scalar(TOTAL)?.unwrap_or_default()])?[0];
        let lengths = (x[LAST_KEYS].cast(DType::I64)?.reshape([batch])? + 1)?;
        // A prompt may be padded, but has no keys before it. Tokens after the prompt are never
        // padding.
        let is_prompt = tokens == total;
        let starts = if is_prompt { lengths.full_like(0)? } else { (&lengths - tokens as i64)? };

        if let Some(is_interleaved) = self.rotary {
            let offsets = positions(&query, tokens, 1, 2)?;
            let positions = match x.get(POSITIONS) {
                // For a prompt, ONNX Runtime reads only the first position.
                Some(given) if is_prompt => (given.slice(0, ..1)?.slice(1, ..1)? + offsets)?,
                Some(given) => given.clone(),
                None => (starts.unsqueeze(1)? + offsets)?,
            };
            let rotation =
                rotation(TABLES.map(|input| &x[input]), Some(&positions), is_interleaved)?;
            (query, key) = (rotation.apply(&query)?, rotation.apply(&key)?);
        }
        let key = updated_cache(x.get(PAST[0]), key, &starts, total)?;
        let value = updated_cache(x.get(PAST[1]), value, &starts, total)?;

        let sinks = match x.get(SINKS) {
            None if self.is_smooth => Some(x.place(&Tensor::zeros([1], query.dtype())?)?),
            sinks => sinks.cloned(),
        };
        let (y, scores) = self.scoring.attend(&Heads {
            query,
            key: key.slice(2, ..total)?,
            value: value.slice(2, ..total)?,
            mask: x.get(BIAS).cloned(),
            lengths: Some(lengths),
            alignment: if is_prompt { Alignment::After(0.into()) } else { Alignment::AtEnd },
            sinks,
        })?;
        Ok([join_heads(&y)?, key, value].into_iter().chain(scores).collect())
    }

    /// Returns the queries, keys and values, split into heads. They may all be packed into the
    /// first input.
    fn split(&self, x: &Call<'_>) -> Result<[Tensor; 3]> {
        let counts = [self.query_heads, self.key_heads, self.key_heads];
        let [query, key, value] = match x.get(1) {
            Some(_) => [0, 1, 2].map(|input| split_heads(&x[input], counts[input])),
            None => {
                let parts = split_heads(&x[0], counts.iter().sum())?.split(1, counts)?;
                [0, 1, 2].map(|part| Ok(parts[part].clone()))
            }
        };
        Ok([query?, key?, value?])
    }
}

/// Returns the cache with each sample's `new` rows written from its start on, and zeros after them.
/// The cache grows to `total` rows, unless it is a buffer that already has room.
fn updated_cache(
    past: Option<&Tensor>,
    new: Tensor,
    starts: &Tensor,
    total: usize,
) -> Result<Tensor> {
    let cached = past.map_or(Ok(0), |past| past.size(2))?;
    if cached + new.size(2)? == total {
        return apply(&Realign, &[&appended(past, new.clone())?, &new, starts])?.one();
    }
    let past = past.cloned().map_or_else(|| new.slice(2, ..0), Ok)?;
    let room =
        ops::pad(&past, [[0, total.saturating_sub(cached)], [0, 0]], Padding::Constant(0.0))?;
    written_at(&room, &new, starts)
}

fn written_at(cache: &Tensor, new: &Tensor, starts: &Tensor) -> Result<Tensor> {
    let is_past = positions(cache, cache.size(2)?, 2, 4)?.lt(along(starts, 0, 4))?;
    overwrite(&is_past.select(cache, 0)?, 2, starts, new, false)
}

/// An op that does [`written_at`] for a cache that already ends in the new rows. Its inputs are
/// that cache, those rows and the starts. Unless some sample is padded, the rows are already in
/// place and nothing is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Realign;

impl Op for Realign {
    fn name(&self) -> &str {
        "realign_cache"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [cache, _, _] = exactly(inputs)?;
        ensure!(cache.rank() == 4, Invalid, "the cache must be [batch, heads, tokens, features]");
        Ok(Spec::like(cache).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [cache, new, starts] = exactly(inputs)?;
        let end = (cache.size(2)? - new.size(2)?) as i64;
        let is_aligned =
            Elements::of(starts, DType::I64)?.get::<i64>()?.iter().all(|&at| at == end);
        Ok(is_aligned.then(|| cache.clone().into()))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [cache, new, starts] = exactly(inputs)?;
        Ok(Some(written_at(cache, new, starts)?.into()))
    }
}
