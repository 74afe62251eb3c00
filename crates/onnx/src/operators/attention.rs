//! Attention: the standard operator, and what it shares with ONNX Runtime's three.

use overdub_core::ops::{self, Attend, Padding};
use overdub_core::{DType, Keep, Result, Size, Tensor, ensure};

use super::arrange::positions;
use super::call::invalid;
use super::{Kernel, Operator, Setup, op};

pub(super) const OPERATORS: &[Operator] = &[op("Attention", 23, 3..=7, attention).outputs(4)];

/// From `[batch, tokens, heads × features]` to `[batch, heads, tokens, features]`.
pub(super) fn split_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    let &[batch, tokens, width] = x.dims() else {
        return Err(invalid("it takes [batch, tokens, heads × features]"));
    };
    let divides = heads > 0 && (width % heads).must_equal(0);
    ensure!(divides, Invalid, "{width} features can't be shared among {heads} heads");
    x.reshape((batch, tokens, heads, width / heads))?.transpose(1, 2)
}

/// The inverse of [`split_heads`].
pub(super) fn join_heads(x: &Tensor) -> Result<Tensor> {
    x.transpose(1, 2)?.flatten(2)
}

/// Appends new keys or values to any that are cached.
pub(super) fn appended(past: Option<&Tensor>, new: Tensor) -> Result<Tensor> {
    match past {
        Some(past) => ops::concat([past, &new], 2),
        None => Ok(new),
    }
}

/// The settings of an attention.
#[derive(Clone, Copy, Default)]
pub(super) struct Scoring {
    /// The factor that scales the scores. The default is `1 / √features`.
    pub(super) scale: Option<f64>,
    /// The bound that a `tanh` holds the scores within.
    pub(super) softcap: Option<f64>,
    pub(super) is_causal: bool,
    /// How many keys a query sees before its own position, and after it.
    pub(super) window: [Option<i64>; 2],
    /// The stage at which the scores are returned as a second result, if they are wanted.
    pub(super) shown: Option<Stage>,
}

/// A stage in turning the query-key products into attention weights.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Scaled,
    Capped,
    Masked,
    Weights,
}

/// The inputs of an attention. The keys and the values may have fewer heads than the queries.
pub(super) struct Heads {
    /// These three are `[batch, heads, tokens, features]`.
    pub(super) query: Tensor,
    pub(super) key: Tensor,
    pub(super) value: Tensor,
    /// A mask of up to four axes: floats to add to the scores, or bools that are `true` where a
    /// query may attend.
    pub(super) mask: Option<Tensor>,
    /// For each sample, how many of its keys aren't padding. By default none is padding.
    pub(super) lengths: Option<Tensor>,
    pub(super) alignment: Alignment,
    /// For each head, the score of an attention sink: an extra key whose value is zero.
    pub(super) sinks: Option<Tensor>,
}

/// How the queries' positions line up with the keys'.
#[derive(Clone, Copy)]
pub(super) enum Alignment {
    /// The first query comes after this many keys.
    After(Size),
    /// The last query lines up with its sample's last key that isn't padding.
    AtEnd,
}

impl Heads {
    fn made_causal(&self, options: Attend) -> Result<Attend> {
        let Alignment::After(cached) = self.alignment else { return Ok(options.causal_at_end()) };
        // `causal_at_end` doesn't need the cache's length, so it serves a cache of any length.
        let ends_together = (cached + self.query.dim(2)?).is(self.key.dim(2)?);
        match ends_together && self.lengths.is_none() {
            true => Ok(options.causal_at_end()),
            false => Ok(options.causal_after(cached.get()?)),
        }
    }
}

impl Scoring {
    /// Returns each head's attention output, and the scores if `shown` asks for them.
    pub(super) fn attend(self, heads: &Heads) -> Result<(Tensor, Option<Tensor>)> {
        let Heads { query, key, value, .. } = heads;
        let has_four_axes = [query, key, value].iter().all(|x| x.rank() == 4);
        ensure!(has_four_axes, Invalid, "it takes [batch, heads, tokens, features]");
        let (count, key_count) = (query.size(1)?, key.size(1)?);
        let divides = key_count > 0 && count.is_multiple_of(key_count);
        ensure!(divides, Invalid, "{count} query heads can't share {key_count} key heads equally");
        if self.softcap.is_some() || self.shown.is_some() || heads.sinks.is_some() {
            return self.attend_in_steps(heads);
        }

        let mut options = Attend::new();
        if let Some(scale) = self.scale {
            options = options.scale(scale);
        }
        let mask = if self.window == [None; 2] {
            options = if self.is_causal { heads.made_causal(options)? } else { options };
            heads.mask.as_ref().map(with_four_axes).transpose()?
        } else {
            Some(self.bias(heads, query.dtype())?)
        };
        let (value, mask) = (&value.cast(query.dtype())?, mask.as_ref());
        let y = match &heads.lengths {
            Some(lengths) => {
                ops::attention_with_lengths(query, key, value, lengths, mask, &options)
            }
            None => ops::attention(query, key, value, mask, &options),
        };
        Ok((y?, None))
    }

    /// Attention with all its scores in memory, for the settings that the fused op lacks.
    fn attend_in_steps(self, heads: &Heads) -> Result<(Tensor, Option<Tensor>)> {
        let (query, dtype) = (heads.query.promoted()?, heads.query.dtype());
        let copies = query.size(1)? / heads.key.size(1)?;
        let [key, value] =
            [&heads.key, &heads.value].map(|x| x.cast(query.dtype())?.repeat_interleave(1, copies));
        let scale = self.scale.unwrap_or((query.size(3)? as f64).sqrt().recip());

        let scaled = (query.matmul(&key?.transpose(2, 3)?)? * scale)?;
        let capped = match self.softcap {
            Some(cap) => ((&scaled / cap)?.tanh()? * cap)?,
            None => scaled.clone(),
        };
        let bias = self.bias(heads, scaled.dtype())?;
        let masked = (&capped + &bias)?.reshape(scaled.dims())?;
        let weights = match &heads.sinks {
            Some(sinks) => {
                let shape = (masked.dim(0)?, masked.dim(1)?, masked.dim(2)?, 1);
                let sinks = sinks.cast(masked.dtype())?.per_channel(4)?.broadcast_to(shape)?;
                ops::concat([&sinks, &masked], 3)?.softmax(3)?.slice(3, 1..)?
            }
            // A query whose keys are all masked gets zeros.
            None => bias.ne(f64::NEG_INFINITY)?.max(Keep(3))?.select(&masked.softmax(3)?, 0)?,
        };
        let stages = [scaled, capped, masked, weights.clone()];
        let shown = self.shown.map(|stage| stages[stage as usize].cast(dtype)).transpose()?;
        Ok((weights.matmul(&value?)?.cast(dtype)?, shown))
    }

    /// Combines the mask, the lengths, the window and causality into one bias to add to the scores.
    fn bias(self, heads: &Heads, dtype: DType) -> Result<Tensor> {
        let Heads { query, key, .. } = heads;
        let queries = positions(query, query.dim(2)?, 2, 4)?;
        let keys = positions(query, key.dim(2)?, 3, 4)?;
        let lengths = match &heads.lengths {
            Some(lengths) => lengths.cast(DType::I64)?.reshape((query.dim(0)?, 1, 1, 1))?,
            None => (keys.full_like(0)? + key.dim(2)?)?,
        };
        let queries = match heads.alignment {
            Alignment::After(cached) => (queries + cached)?,
            Alignment::AtEnd => ((&lengths - query.dim(2)?)? + queries)?,
        };
        let mut conditions = vec![keys.lt(lengths)?];
        let ahead = (keys - queries)?;
        if let Some(before) = self.window[0] {
            conditions.push(ahead.ge(-before)?);
        }
        if let Some(after) = if self.is_causal { Some(0) } else { self.window[1] } {
            conditions.push(ahead.le(after)?);
        }

        let mut bias = ahead.full_like(0)?.cast(dtype)?;
        match heads.mask.as_ref().map(with_four_axes).transpose()? {
            Some(mask) if mask.dtype() == DType::Bool => conditions.push(mask),
            Some(mask) => bias = mask.cast(dtype)?,
            None => {}
        }
        for may_look in conditions {
            bias = may_look.select(&bias, f64::NEG_INFINITY)?;
        }
        Ok(bias)
    }
}

fn with_four_axes(mask: &Tensor) -> Result<Tensor> {
    ensure!(mask.rank() <= 4, Invalid, "the mask has more than four axes");
    (mask.rank()..4).try_fold(mask.clone(), |mask, _| mask.unsqueeze(0))
}

fn attention(node: &mut Setup<'_>) -> Kernel {
    let stages = [Stage::Scaled, Stage::Capped, Stage::Masked, Stage::Weights];
    let stage = stages.get(node.among("qk_matmul_output_mode", &[0, 1, 2, 3]) as usize);
    let window = ["left_window_size", "right_window_size"].map(|name| node.int(name));
    if window.iter().flatten().any(|&size| size < -1) {
        node.refuse("a window size below -1");
    }
    let scoring = Scoring {
        scale: node.float("scale"),
        softcap: node.float("softcap").filter(|&cap| cap > 0.0),
        is_causal: node.flag("is_causal", false),
        window: window.map(|size| size.filter(|&size| size >= 0)),
        shown: stage.copied().filter(|_| node.has_output(3)),
    };
    // Softmax runs in `f32` at least, whatever is asked for.
    let needs_f64 = node.among("softmax_precision", &[1, 10, 11, 16]) == 11;
    let [query_heads, key_heads] = ["q_num_heads", "kv_num_heads"].map(|name| node.count(name));
    if node.has_input(4) != node.has_input(5) || (node.has_input(4) && node.has_input(6)) {
        node.refuse("only one of the past keys and values, or both those and lengths");
    }

    Box::new(move |x| {
        let by_head = |input: usize, heads: Option<usize>| match x[input].rank() {
            4 => Ok(x[input].clone()),
            _ => split_heads(&x[input], heads.ok_or_else(|| invalid("it has no count of heads"))?),
        };
        let key = appended(x.get(4), by_head(1, key_heads)?)?;
        let value = appended(x.get(5), by_head(2, key_heads)?)?;
        let dtype = if needs_f64 { DType::F64 } else { x[0].dtype() };
        let (y, scores) = scoring.attend(&Heads {
            query: by_head(0, query_heads)?.cast(dtype)?,
            key: key.cast(dtype)?,
            value: value.cast(dtype)?,
            mask: x.get(3).map(|mask| padded_mask(mask, &key, dtype)).transpose()?,
            lengths: x.get(6).cloned(),
            alignment: match (x.get(4), x.get(6)) {
                (Some(past), _) => Alignment::After(past.dim(2)?),
                (None, Some(_)) => Alignment::AtEnd,
                (None, None) => Alignment::After(0.into()),
            },
            sinks: None,
        })?;
        let y = if x[0].rank() == 4 { y } else { join_heads(&y)? };
        let scores = scores.map(|scores| scores.cast(x[0].dtype())).transpose()?;
        Ok([y.cast(x[0].dtype())?, key, value].into_iter().chain(scores).collect())
    })
}

/// Pads a mask that is shorter than the keys, so that it hides the keys that it doesn't cover.
fn padded_mask(mask: &Tensor, key: &Tensor, dtype: DType) -> Result<Tensor> {
    let (mask, hidden) = match mask.dtype() {
        DType::Bool => (mask.clone(), 0.0),
        _ => (mask.cast(dtype)?, f64::NEG_INFINITY),
    };
    let missing = key.dim(2)? - mask.dim(-1)?;
    if missing <= 0 {
        return Ok(mask);
    }
    ops::pad(&mask, [[0, missing.get()?]], Padding::Constant(hidden))
}
