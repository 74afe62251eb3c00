//! Scaled dot-product attention, a block of queries at a time.
//!
//! Only one block's scores exist at once, and the backward pass computes them again, so memory grows
//! with the length of the sequence and not with its square.

use std::ops::Range;

use overdub_kernels::attention::Weighing;

use super::concat;
use super::create::table;
use crate::derivatives::vjp;
use crate::error::ensure;
use crate::op::{Derivative, Dropout, Forward, Op, Outputs, Spec, function, run};
use crate::random::keys::{check_key, next_key};
use crate::{Adapt, DType, Keep, Result, Tensor, layout};

/// The queries of a block: enough to repay packing the keys for them.
const BLOCK: usize = 128;
/// Floats would be added to the scores, and so would hide nothing.
const BOOL_MASK: &str = "a mask of zeros and ones must be bools; convert it with `ne(0)`";

/// The options of [`attention`]. By default every query sees every key, and nothing is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Attend {
    first_position: Option<usize>,
    scale: Option<f64>,
    dropout: f64,
    keeps_nan: bool,
}

impl Attend {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets query `i` see only the keys up to `i`.
    pub fn causal(self) -> Self {
        self.causal_after(0)
    }

    /// Lets query `i` see only the keys up to `cached + i`, for keys that start with a cache's.
    pub fn causal_after(self, cached: usize) -> Self {
        Self { first_position: Some(cached), ..self }
    }

    /// What the scores are multiplied by. The default is `1 / √features`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The chance that a weight is dropped, in any mode: it is the layer that asks whether this is training.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Gives a query that may look nowhere NaN, as a plain softmax does, in place of zeros.
    pub fn plain_softmax(self) -> Self {
        Self { keeps_nan: true, ..self }
    }

    fn scale_for(&self, query: &Tensor) -> f64 {
        self.scale.unwrap_or((query.shape()[query.rank() - 1].max(1) as f64).sqrt().recip())
    }
}

/// `softmax(query × keyᵀ × scale + mask) × value`, over the last two axes. The others broadcast.
///
/// The inputs are `[…, queries, features]`, `[…, keys, features]` and `[…, keys, outputs]`. A mask
/// broadcasts to `[…, queries, keys]`: floats are added, and bools are `true` where a query may look.
/// A query that may look nowhere gets zeros.
///
/// A mask that has fewer axes than the scores, and the batch's size first, could be meant for the batch or
/// not. That is an error until it has all of their axes, which [`key_mask`] or [`pair_mask`] gives it.
///
/// ```
/// use overdub::ops::{Attend, attention};
/// use overdub::prelude::*;
///
/// let same = Tensor::ones([3, 8], DType::F64)?;
/// let values = Tensor::from_vec(vec![2.0, 4.0, 9.0], [3, 1])?;
/// let means = attention(&same, &same, &values, None, &Attend::new().causal())?;
/// assert_eq!(means.round()?.to_vec::<f64>()?, [2.0, 3.0, 5.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn attention(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    mask: Option<&Tensor>,
    options: &Attend,
) -> Result<Tensor> {
    let given = [query, key, value];
    function("attention", &given, || {
        ensure!(given.iter().all(|x| x.rank() >= 2), Invalid, "each input needs at least two axes");
        let mut batch = layout::dims(&[]);
        for x in given {
            batch = layout::broadcast(&batch, &x.shape()[..x.rank() - 2])?;
        }
        let whole = |x: &Tensor| x.broadcast_to([&batch, &x.shape()[x.rank() - 2..]].concat());
        let mut inputs = given.into_iter().map(whole).collect::<Result<Vec<_>>>()?;
        if let Some(mask) = mask {
            check_unambiguous(mask, &batch)?;
            let leading = vec![1; (batch.len() + 2).saturating_sub(mask.rank())];
            inputs.push(mask.reshape([&leading, mask.shape()].concat())?);
        }
        if options.dropout != 0.0 {
            inputs.push(next_key()?.to(query.device())?);
        }
        run(&Attention { options: *options, has_mask: mask.is_some() }, &Vec::from_iter(&inputs))
    })
}

/// Broadcasting would take the first axis of such a mask for the queries or for the heads.
fn check_unambiguous(mask: &Tensor, batch: &[usize]) -> Result<()> {
    let (shape, rank) = (mask.shape(), batch.len() + 2);
    let starts_with_batch = shape.first() == batch.first().filter(|&&samples| samples > 1);
    let advice = match (shape.len(), rank) {
        (2, 4) => {
            "pass it through `ops::key_mask` if it is [batch, keys], or `ops::pair_mask` if it is [queries, keys]"
        }
        _ => "use `unsqueeze` to give it an axis of 1 for each that it lacks",
    };
    ensure!(
        !(starts_with_batch && (2..rank).contains(&shape.len())),
        Invalid,
        "a mask of {shape:?} has fewer than {rank} axes, and its first may or may not be the batch; {advice}"
    );
    Ok(())
}

/// A padding mask of `[batch, keys]`, which is `true` for the real tokens, as one for attention over `[batch, heads, queries, keys]`.
#[track_caller]
pub fn key_mask(mask: &Tensor) -> Result<Tensor> {
    function("key_mask", &[mask], || {
        ensure!(mask.rank() == 2, Invalid, "the mask must be [batch, keys]");
        ensure!(mask.dtype() == DType::Bool, DType, "{BOOL_MASK}");
        mask.unsqueeze(1)?.unsqueeze(1)
    })
}

/// A mask of `[queries, keys]`, as one for attention over `[batch, heads, queries, keys]`.
#[track_caller]
pub fn pair_mask(mask: &Tensor) -> Result<Tensor> {
    function("pair_mask", &[mask], || {
        ensure!(mask.rank() == 2, Invalid, "the mask must be [queries, keys]");
        mask.unsqueeze(0)?.unsqueeze(0)
    })
}

/// The composite behind [`attention`], of queries, keys and values with the same leading axes, then
/// any mask, and then a random key if there is dropout.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// The options.
    pub options: Attend,
    /// Whether there is a mask.
    pub has_mask: bool,
}

/// What the weights of a block depend on: its queries, the keys that they see, and its mask.
type Sources = (Tensor, Tensor, Option<Tensor>);

impl Attention {
    pub(crate) fn has_kernel(&self) -> bool {
        self.options.dropout == 0.0
    }

    pub(crate) fn weighing(self, query: &Tensor) -> Weighing {
        let Attend { first_position, keeps_nan, .. } = self.options;
        let last_seen = first_position.unwrap_or(usize::MAX);
        Weighing { scale: self.options.scale_for(query), last_seen, zeroes_blind: !keeps_nan }
    }

    /// Each block's queries, and the number of keys that they see.
    fn blocks(self, inputs: &[Tensor]) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        let [queries, keys] = [0, 1].map(|i| inputs[i].shape()[inputs[i].rank() - 2]);
        (0..queries.max(1)).step_by(BLOCK).map(move |start| {
            let end = queries.min(start + BLOCK);
            (
                start..end,
                self.options
                    .first_position
                    .map_or(keys, |first| first.saturating_add(end).min(keys)),
            )
        })
    }

    fn sources(self, inputs: &[Tensor], rows: &Range<usize>, keys: usize) -> Result<Sources> {
        let cut = |mask: &Tensor, axis: i32, range: Range<usize>| match mask.size(axis)? {
            1 => mask.slice(axis, ..range.len().min(1)),
            _ => mask.slice(axis, range),
        };
        let mask = self.has_mask.then(|| cut(&cut(&inputs[3], -2, rows.clone())?, -1, 0..keys));
        Ok((inputs[0].slice(-2, rows.clone())?, inputs[1].slice(-2, ..keys)?, mask.transpose()?))
    }

    fn weights(
        self,
        (query, key, mask): &Sources,
        start: usize,
        random_key: &Tensor,
    ) -> Result<Tensor> {
        let Attend { first_position, dropout, keeps_nan, .. } = self.options;
        let scores = (query * self.options.scale_for(query))?.matmul(&key.transpose(-1, -2)?)?;
        let (open, shut) = (scores.scalar(0)?, f64::NEG_INFINITY);
        let mut bias = match mask {
            Some(mask) if mask.dtype() == DType::Bool => Some(mask.select(&open, shut)?),
            mask => mask.clone(),
        };
        let last_seen = first_position.map(|first| first.saturating_add(start));
        if let Some(last_seen) =
            last_seen.filter(|&last| last.saturating_add(1) < key.shape()[key.rank() - 2])
        {
            let is_past = scores.diagonals()?.le(last_seen as i64)?;
            bias = Some(is_past.select(bias.as_ref().unwrap_or(&open), shut)?);
        }
        let weights = match bias {
            Some(bias) if mask.is_some() && !keeps_nan && !scores.is_empty() => {
                let can_look = bias.ne(shut)?.max(Keep(-1))?;
                can_look.select(&(scores + can_look.select(&bias, 0))?.softmax(-1)?, 0)?
            }
            Some(bias) => (scores + bias)?.softmax(-1)?,
            None => scores.softmax(-1)?,
        };
        if dropout == 0.0 {
            return Ok(weights);
        }
        // Each block has a seed of its own, far from those that users choose.
        let shift = (start as i64).wrapping_mul(0x2545_f491_4f6c_dd1d);
        let own_key = (random_key + table(2, |i| [shift, 0][i], random_key.device()))?;
        run(&Dropout { probability: dropout }, &[&weights, &own_key])
    }

    /// The gradients at the queries, the keys, the values and any mask that is `learnt`.
    fn gradients(
        self,
        inputs: &[Tensor],
        dy: &Tensor,
        learnt: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let (axis, all_keys) = (dy.rank() - 2, inputs[1].size(-2)?);
        let (mut at_queries, mut sums) = (Vec::new(), [None, None, None]);
        for (rows, keys) in self.blocks(inputs) {
            let (query, key, mask) = self.sources(inputs, &rows, keys)?;
            let at = (query, key, mask.clone().filter(|_| learnt));
            let (weights, pullback) = vjp(&at, |(query, key, learnt)| {
                let sources = (query.clone(), key.clone(), learnt.clone().or(mask));
                self.weights(&sources, rows.start, &inputs[inputs.len() - 1])
            })?;
            let (dy, values) = (dy.slice(-2, rows.clone())?, inputs[2].slice(-2, ..keys)?);
            let at_values = weights.transpose(-1, -2)?.matmul(&dy)?;
            drop(weights);
            let (at_query, at_keys, at_mask) =
                pullback.apply_once(&dy.matmul(&values.transpose(-1, -2)?)?)?;
            at_queries.push(at_query);
            let at_mask = at_mask.map(|part| {
                let shape = inputs[3].shape();
                let first = if shape[axis] == 1 { 0 } else { rows.start };
                part.spread(axis, first, 1, shape[axis])?.spread(axis + 1, 0, 1, shape[axis + 1])
            });
            let [at_keys, at_values] =
                [at_keys, at_values].map(|part| Some(part.spread(axis, 0, 1, all_keys)));
            for (sum, part) in sums.iter_mut().zip([at_keys, at_values, at_mask]) {
                *sum = part
                    .map(|part| {
                        sum.take().into_iter().try_fold(part?, |part, sum: Tensor| sum + part)
                    })
                    .transpose()?;
            }
        }
        Ok([Some(concat(at_queries, -2)?)].into_iter().chain(sums).collect())
    }
}

impl Op for Attention {
    fn name(&self) -> &str {
        "attention"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let Attend { scale, dropout, .. } = self.options;
        let count = 3 + usize::from(self.has_mask) + usize::from(dropout != 0.0);
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        ensure!(
            (0.0..=1.0).contains(&dropout),
            Invalid,
            "the dropout {dropout} isn't between 0 and 1"
        );
        ensure!(scale.is_none_or(f64::is_finite), Invalid, "the scale must be finite");
        let (query, key, value) = (inputs[0], inputs[1], inputs[2]);
        query.expect_float()?;
        let (queries, keys) = (query.size(-2)?, key.size(-2)?);
        let shape = |rows, columns| [&query.shape()[..query.rank() - 2], &[rows, columns]].concat();
        key.expect("the keys", &shape(keys, query.size(-1)?), query)?;
        value.expect("the values", &shape(keys, value.size(-1)?), query)?;
        if self.has_mask {
            let (mask, scores) = (inputs[3], shape(queries, keys));
            let fits = mask.rank() == scores.len()
                && layout::broadcast(mask.shape(), &scores)?[..] == scores;
            ensure!(fits, Invalid, "a mask of {:?} doesn't broadcast to {scores:?}", mask.shape());
            if mask.dtype() != DType::Bool {
                ensure!(mask.dtype().is_float(), DType, "{BOOL_MASK}");
                mask.expect_dtype(query.dtype())?;
            }
        }
        if dropout != 0.0 {
            check_key(inputs[count - 1])?;
        }
        Ok(Spec::shaped(&shape(queries, value.size(-1)?), query).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let inputs: Vec<_> = inputs.iter().copied().cloned().collect();
        let block = |(rows, keys): (Range<usize>, usize)| {
            let weights = self.weights(
                &self.sources(&inputs, &rows, keys)?,
                rows.start,
                &inputs[inputs.len() - 1],
            )?;
            weights.matmul(&inputs[2].slice(-2, ..keys)?)
        };
        Ok(Some(concat(self.blocks(&inputs).map(block).collect::<Result<Vec<_>>>()?, -2)?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let (op, inputs, learnt) = (*self, forward.all_inputs(), self.has_mask && forward.wants(3));
        let rule = move |dy: Vec<Tensor>| {
            let wide = inputs.iter().map(Tensor::promoted).collect::<Result<Vec<_>>>()?;
            op.gradients(&wide, &dy[0].promoted()?, learnt)?.cast_floats(dy[0].dtype())
        };
        (!forward.pushes_forward()).then(|| Derivative::dense(forward, rule)).transpose()
    }
}
