//! Attention as an op: its validation, its parts and its derivative.

use super::blocks::Blocks;
use super::{Attend, AttentionGrad, BOOL_MASK};
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Precision, Spec, apply};
use crate::ops::concat;
use crate::random::keys::check_key;
use crate::size::{self, Sizes};
use crate::{DType, Result, Tensor};

/// The composite behind [`attention`](super::attention), of some [`AttentionInputs`].
///
/// Its results are the output, and the log-sum-exp of each query's scores as `[…, queries]`. The
/// log-sum-exp is `f32` for 16-bit inputs. It is 0 for a query that gets zeros because all its keys
/// are masked.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub struct Attention {
    /// The options.
    pub options: Attend,
    /// Whether there is a mask.
    pub has_mask: bool,
    /// Whether each sample has a key length.
    pub has_key_lengths: bool,
    /// How exactly the `f32` factors of its products are taken.
    pub precision: Precision,
}

/// The inputs of an [`Attention`], in their order.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AttentionInputs<'a> {
    /// `[…, queries, features]`.
    pub query: &'a Tensor,
    /// The keys, of `[…, keys, features]`, with the queries' leading axes. If there are at least
    /// two leading axes, the last is the heads, and their number need only divide the number of
    /// query heads.
    pub key: &'a Tensor,
    /// `[…, keys, outputs]`, with the keys' leading axes.
    pub value: &'a Tensor,
    /// The mask, of bools or floats. It has as many axes as `[…, queries, keys]`, and broadcasts to
    /// that shape.
    pub mask: Option<&'a Tensor>,
    /// The number of valid keys in each sample, as an `i64` for each position along the first axis.
    pub key_lengths: Option<&'a Tensor>,
    /// The random key for dropout, which is present only if there is dropout.
    pub random_key: Option<&'a Tensor>,
}

impl Attention {
    /// The number of queries whose weights the decomposition holds at once, which is enough to repay
    /// the cost of packing the keys.
    ///
    /// It also defines dropout on every device. Each block is one [`Dropout`](crate::op::Dropout) of
    /// `[…, its queries, keys]`, over the keys that causality lets its last query see, or one key if
    /// that is none.
    pub const BLOCK: usize = 128;
    /// A block's seed is the random key's, plus its first query times this. So each block has its
    /// own, far from those that users choose.
    pub const SEED_STEP: i64 = 0x2545_f491_4f6c_dd1d;

    /// Makes the op from its options and from which optional inputs it takes.
    pub fn new(options: Attend, has_mask: bool, has_key_lengths: bool) -> Self {
        Self { options, has_mask, has_key_lengths, precision: Precision::Full }
    }

    /// Names the inputs. It is an error if there are too few or too many.
    pub fn inputs<'a>(&self, inputs: &[&'a Tensor]) -> Result<AttentionInputs<'a>> {
        let is_given = [self.has_mask, self.has_key_lengths, self.options.dropout_chance() != 0.0];
        let count = 3 + is_given.iter().filter(|&&is_given| is_given).count();
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        let mut rest = inputs[3..].iter().copied();
        let [mask, key_lengths, random_key] =
            is_given.map(|is_given| if is_given { rest.next() } else { None });
        let [query, key, value] = [inputs[0], inputs[1], inputs[2]];
        Ok(AttentionInputs { query, key, value, mask, key_lengths, random_key })
    }

    /// The batching rule of `op`, which is this op or its gradient.
    pub(super) fn batch_as(&self, op: &dyn Op, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let query = batch.sample_dims(0);
        let has_own_batch =
            query.len() > 2 && (!self.has_mask || batch.sample_dims(3)[0].is(query[0]));
        match () {
            // One op has one random key, but each sample needs its own.
            () if self.options.dropout_chance() != 0.0 => Ok(None),
            () if has_own_batch => batch.merged(op, ..),
            // Key lengths belong to the first axis, so no other may come before it.
            () if self.has_key_lengths => Ok(None),
            () => batch.leading(op, ..),
        }
    }
}

impl Op for Attention {
    identified_by_value!();

    fn name(&self) -> &str {
        "attention"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let AttentionInputs { query, key, value, mask, key_lengths, random_key } =
            self.inputs(inputs)?;
        let dropout = self.options.dropout_chance();
        ensure!(
            (0.0..=1.0).contains(&dropout),
            Invalid,
            "the dropout {dropout} isn't between 0 and 1"
        );
        ensure!(self.options.scale_for(1).is_finite(), Invalid, "the scale must be finite");
        query.expect_float()?;
        let (queries, keys) = (query.dim(-2)?, key.dim(-2)?);
        let batch = &query.dims()[..query.rank() - 2];
        let mut key_batch = Sizes::from(batch);
        if let [_, .., heads] = &mut key_batch[..] {
            // Each call of a compiled function checks this again, so it needs no guard.
            let (all, shared) = (heads.hint() as usize, key.dim(-3)?);
            if all > 0 && all.is_multiple_of(shared.hint() as usize) {
                *heads = shared;
            }
        }
        key.expect("the keys", [&key_batch[..], &[keys, query.dim(-1)?]].concat(), query)?;
        value.expect("the values", [&key_batch[..], &[keys, value.dim(-1)?]].concat(), query)?;
        if let Some(mask) = mask {
            let scores = [batch, &[queries, keys]].concat();
            let fits = mask.rank() == scores.len()
                && size::must_match(&size::broadcast(mask.dims(), &scores)?, &scores);
            ensure!(fits, Invalid, "a mask of {:?} doesn't broadcast to {scores:?}", mask.dims());
            if mask.dtype() != DType::Bool && mask.dtype() != query.dtype().promoted() {
                ensure!(mask.dtype().is_float(), DType, "{BOOL_MASK}");
                mask.expect_dtype(query.dtype())?;
            }
        }
        if let Some(lengths) = key_lengths {
            ensure!(!batch.is_empty(), Invalid, "key lengths need inputs that have a batch axis");
            let (found, expected) = (lengths.dims(), &batch[..1]);
            ensure!(
                size::must_match(found, expected),
                Invalid,
                "the key lengths must be {expected:?}, not {found:?}"
            );
            lengths.expect_dtype(DType::I64)?;
        }
        random_key.map(check_key).transpose()?;
        let out = Spec::sized(&[batch, &[queries, value.dim(-1)?]].concat(), query);
        let rows = [batch, &[queries]].concat();
        Ok([out, Spec::with_dims(&rows, query.dtype().promoted(), query.device())].into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let blocks = Blocks::new(self, inputs)?;
        let (mut outputs, mut sums) = (Vec::new(), Vec::new());
        for block in blocks.iter()? {
            let block = block?;
            let (weights, log_sum_exp) =
                block.weights(block.products()?, block.mask.as_ref(), true)?;
            let weights = block.grouped(&weights.cast(block.value.dtype())?)?;
            outputs.push(block.ungrouped(&weights.matmul(&block.value)?)?);
            sums.extend(log_sum_exp);
        }
        Ok(Some([concat(outputs, -2)?, concat(sums, -1)?].into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        if forward.pushes_forward() {
            return Ok(None);
        }
        let (attention, learns_mask) = (*self, self.has_mask && forward.wants(3));
        let (inputs, results) = (forward.all_inputs(), [forward.output(0)?, forward.output(1)?]);
        Ok(Some(Derivative::joint(move |at_results| {
            let at_output = Spec::like(&results[0]).or_zeros(&at_results[0])?;
            let at_log_sum_exp = at_results[1].as_ref();
            let op = AttentionGrad {
                attention,
                learns_mask,
                has_second_gradient: at_log_sum_exp.is_some(),
            };
            let all = inputs.iter().chain(&results).chain([&at_output]).chain(at_log_sum_exp);
            Ok(apply(&op, &Vec::from_iter(all))?.iter().cloned().map(Some).collect())
        })))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        self.batch_as(self, batch)
    }
}
