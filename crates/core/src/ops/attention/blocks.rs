//! Attention in simpler ops, a block of queries at a time.
//!
//! Only one block's scores exist at once, and the backward pass computes them again, so memory
//! grows with the length of the sequence and not with its square. Matrix products take 16-bit
//! inputs directly, and the scores then stay in `f32` until softmax has turned them into weights.

use std::ops::Range;

use super::{Attend, Attention, AttentionInputs, Causal};
use crate::op::{Dropout, MatMul, run};
use crate::ops::create::{arange, progression, table};
use crate::size::{self, Size};
use crate::{DType, Keep, Result, Tensor};

const BLOCK: usize = Attention::BLOCK;
/// The score of a key that the query may not attend to.
const HIDDEN: f64 = f64::NEG_INFINITY;

/// The whole inputs of one attention call, from which its blocks are sliced.
pub(super) struct Blocks<'a> {
    options: Attend,
    inputs: AttentionInputs<'a>,
    /// The keys and the values, with zeros beyond each sample's length.
    key: Tensor,
    value: Tensor,
    /// The key lengths, with as many axes as the scores.
    lengths: Option<Tensor>,
}

/// Some queries of every head, with the keys and values that they can see.
pub(super) struct Block<'a> {
    whole: &'a Blocks<'a>,
    pub(super) rows: Range<Size>,
    /// The block's queries, after `grouped` and `scaled_as_query`.
    pub(super) query: Tensor,
    pub(super) key: Tensor,
    pub(super) value: Tensor,
    /// Bools, or floats of the scores' type.
    pub(super) mask: Option<Tensor>,
}

impl<'a> Blocks<'a> {
    pub(super) fn new(op: &Attention, inputs: &[&'a Tensor]) -> Result<Self> {
        let inputs = op.inputs(inputs)?;
        let (mut key, mut value, mut lengths) = (inputs.key.clone(), inputs.value.clone(), None);
        if let Some(given) = inputs.key_lengths {
            let keys = key.dim(-2)?;
            // Looking each length up makes one that is out of range an error on any device.
            let allowed = arange(keys + 1, key.device())?;
            let mut checked = allowed.gather(0, given)?;
            for _ in 1..key.rank() {
                checked = checked.unsqueeze(1)?;
            }
            // Padding is replaced with zeros, because a weight of zero wouldn't hide a NaN in it.
            let is_real = allowed.slice(0, ..keys)?.unsqueeze(1)?.lt(&checked)?;
            (key, value) = (is_real.select(&key, 0)?, is_real.select(&value, 0)?);
            lengths = Some(checked);
        }
        Ok(Self { options: op.options, inputs, key, value, lengths })
    }

    /// Iterates over the blocks. A graph can't hold a varying number of blocks, so symbolic sizes
    /// give a single block. The exception is dropout, which draws a mask for each block, and so
    /// fixes the sizes to their current values.
    pub(super) fn iter(&self) -> Result<impl Iterator<Item = Result<Block<'_>>>> {
        let [queries, keys] = self.counts();
        let varies = queries.constant().is_none() || keys.constant().is_none();
        let mut cuts = vec![(0.into()..queries, keys)];
        if !varies || self.inputs.random_key.is_some() {
            let cut = |start: usize| {
                let end = queries.min(start + BLOCK);
                // A block whose queries see no key keeps one masked key, so that each query still
                // has a row of scores.
                (start.into()..end, self.seen_by(end - 1).max(1).min(keys))
            };
            keys.get()?;
            cuts = (0..queries.get()?.max(1)).step_by(BLOCK).map(cut).collect();
        }
        Ok(cuts.into_iter().map(|(rows, keys)| self.block(rows, keys)))
    }

    /// The numbers of queries and of keys.
    fn counts(&self) -> [Size; 2] {
        [self.inputs.query, self.inputs.key].map(|x| x.dims()[x.rank() - 2])
    }

    /// How many keys a query sees, unless a mask or a length hides some.
    fn seen_by(&self, query: Size) -> Size {
        let [queries, keys] = self.counts();
        match self.options.causality() {
            None => keys,
            Some(Causal::After(cached)) => (query + 1 + cached).min(keys),
            Some(Causal::AtEnd) => (keys + query + 1 - queries).max(0).min(keys),
        }
    }

    fn block(&self, rows: Range<Size>, keys: Size) -> Result<Block<'_>> {
        let [all_queries, all_keys] = self.counts();
        let cut = |mask: &Tensor, axis: i32, range: Range<Size>, whole: Size| {
            let is_needless = (range.end - range.start).is(whole) || mask.dim(axis)? == 1;
            if is_needless { Ok(mask.clone()) } else { mask.slice(axis, range) }
        };
        let cut_mask = |mask| {
            let mask = cut(mask, -2, rows.clone(), all_queries)?;
            cut(&mask, -1, 0.into()..keys, all_keys)?.promoted()
        };
        let mut block = Block {
            whole: self,
            query: self.inputs.query.slice(-2, rows.clone())?,
            key: self.key.slice(-2, ..keys)?,
            value: self.value.slice(-2, ..keys)?,
            mask: self.inputs.mask.map(cut_mask).transpose()?,
            rows,
        };
        block.query = block.grouped(&block.scaled_as_query(&block.query)?)?;
        Ok(block)
    }
}

impl Block<'_> {
    fn scale(&self) -> Result<f64> {
        Ok(self.whole.options.scale_for(self.key.size(-1)?))
    }

    /// Multiplies `x` by the attention scale, unless the inputs have 16 bits. Scaling the queries
    /// is cheaper than scaling the scores, but in 16 bits it would round them.
    pub(super) fn scaled_as_query(&self, x: &Tensor) -> Result<Tensor> {
        if self.key.dtype().is_half() { Ok(x.clone()) } else { x * self.scale()? }
    }

    /// Reshapes `[…, heads, rows, columns]` to `[…, key heads, group × rows, columns]`, so that one
    /// product with a key head serves all the heads that share it.
    pub(super) fn grouped(&self, x: &Tensor) -> Result<Tensor> {
        let axis = x.rank() - 2;
        if size::are_same(&x.dims()[..axis], &self.key.dims()[..axis]) {
            return Ok(x.clone());
        }
        let rows = x.dim(-3)? / self.key.dim(-3)? * x.dim(-2)?;
        x.reshape([&self.key.dims()[..axis], &[rows, x.dim(-1)?]].concat())
    }

    /// Undoes [`grouped`](Self::grouped).
    pub(super) fn ungrouped(&self, x: &Tensor) -> Result<Tensor> {
        let batch = &self.whole.inputs.query.dims()[..x.rank() - 2];
        x.reshape([batch, &[self.rows.end - self.rows.start, x.dim(-1)?]].concat())
    }

    /// `query × keyᵀ`.
    pub(super) fn products(&self) -> Result<Tensor> {
        self.ungrouped(&MatMul::promoting(&self.query, &self.key.transpose(-1, -2)?)?)
    }

    /// Returns the attention weights after dropout, and the scores' log-sum-exp if that is wanted.
    pub(super) fn weights(
        &self,
        products: Tensor,
        mask: Option<&Tensor>,
        wants_log_sum_exp: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let options = self.whole.options;
        let mut scores =
            if self.key.dtype().is_half() { (products * self.scale()?)? } else { products };
        let may_precede_keys = options.causality() == Some(Causal::AtEnd)
            && self.whole.seen_by(self.rows.start).constant().is_none_or(|seen| seen == 0);
        let may_be_blind = !options.is_plain_softmax()
            && (mask.is_some() || self.whole.lengths.is_some() || may_precede_keys);
        let mut can_look = None;
        if let Some(mut bias) = self.bias(mask, &scores)?.filter(|_| !scores.is_empty()) {
            if may_be_blind {
                let has_open_key = bias.ne(HIDDEN)?.max(Keep(-1))?;
                bias = has_open_key.select(&bias, 0)?;
                can_look = Some(has_open_key);
            }
            scores = (scores + bias)?;
        }
        let unless_blind = |x: Tensor| match &can_look {
            Some(can_look) => can_look.select(&x, 0),
            None => Ok(x),
        };
        let log_sum_exp = || match scores.is_empty() {
            true => scores.sum(-1),
            false => unless_blind(scores.logsumexp(Keep(-1))?)?.squeeze(-1),
        };
        let log_sum_exp = wants_log_sum_exp.then(log_sum_exp).transpose()?;
        let weights = unless_blind(scores.softmax(-1)?)?;
        let Some(random_key) = self.whole.inputs.random_key else {
            return Ok((weights, log_sum_exp));
        };
        let shift = self.rows.start.hint().wrapping_mul(Attention::SEED_STEP);
        let block_key = (random_key + table(2, |i| [shift, 0][i], random_key.device()))?;
        let dropout = Dropout { probability: options.dropout_chance() };
        Ok((run(&dropout, &[&weights, &block_key])?, log_sum_exp))
    }

    /// What is added to the scores: the mask, with -∞ wherever a query may not look.
    fn bias(&self, mask: Option<&Tensor>, scores: &Tensor) -> Result<Option<Tensor>> {
        let open = scores.scalar(0)?;
        let bias = match mask {
            Some(mask) if mask.dtype() == DType::Bool => Some(mask.select(&open, HIDDEN)?),
            mask => mask.cloned(),
        };
        match self.visible()? {
            Some(visible) => visible.select(bias.as_ref().unwrap_or(&open), HIDDEN).map(Some),
            None => Ok(bias),
        }
    }

    /// Returns a mask of the keys that the causal mode and the key lengths let each query see, or
    /// `None` if every query sees every key.
    fn visible(&self) -> Result<Option<Tensor>> {
        let Blocks { options, lengths, .. } = self.whole;
        let (keys, device) = (self.key.dim(-2)?, self.key.device());
        let Range { start, end } = self.rows;
        if lengths.is_none() && (keys - self.whole.seen_by(start)).max(0).is(0) {
            return Ok(None);
        }
        // Each query sees one more key than the query before it.
        let rising_from = |first| progression(first, 1.into(), end - start, device)?.unsqueeze(1);
        let [all_queries, all_keys] = self.whole.counts();
        let seen = match (lengths, options.causality()) {
            (None, Some(Causal::AtEnd)) => rising_from(all_keys + start + 1 - all_queries)?,
            (None, _) => rising_from(self.whole.seen_by(start))?,
            (Some(lengths), None) => lengths.clone(),
            (Some(lengths), Some(Causal::After(_))) => {
                lengths.minimum(rising_from(self.whole.seen_by(start))?)?
            }
            (Some(lengths), Some(Causal::AtEnd)) => {
                (lengths + rising_from(start + 1 - all_queries))?
            }
        };
        arange(keys, device)?.lt(&seen).map(Some)
    }
}
