//! Attention and its gradients.

use overdub_kernels::Float;
use overdub_kernels::attention::{self, Gradients, Heads, KeyHead, Problem, QueryHead};

use super::memory::{Unwritten, read, row_major};
use super::products::matrix;
use crate::backend::Task;
use crate::error::ensure;
use crate::layout::resized;
use crate::op::*;
use crate::ops::Causal;
use crate::{DType, Result, Tensor};

pub(super) fn has_forward_kernel(op: &Attention) -> bool {
    op.options.dropout_chance() == 0.0
}

pub(super) fn has_gradient_kernel(op: &AttentionGrad) -> bool {
    has_forward_kernel(&op.attention) && !op.learns_mask && !op.has_second_gradient
}

pub(super) fn forward<T: Float>(op: &Attention, task: &mut Task<'_>) -> Result<Outputs> {
    let inputs = task.inputs();
    if inputs.iter().any(|x| x.is_empty()) {
        return Ok(op.decompose(inputs)?.unwrap_or_default());
    }
    let mut out = HeadsLike::new(task, 0, inputs[0])?;
    let mut log_sum_exp = Unwritten::new(task, 1, &row_major(inputs[0].rank() - 1))?;
    with_problem::<T>(op, inputs, |problem| {
        let sums = Heads { data: log_sum_exp.elements(), side_by_side: 1 };
        Ok(attention::attend(problem, out.heads(), sums)?)
    })?;
    Ok([out.result.finish(), log_sum_exp.finish()].into())
}

pub(super) fn gradient<T: Float>(op: &AttentionGrad, task: &mut Task<'_>) -> Result<Outputs> {
    if task.inputs().iter().any(|x| x.is_empty()) {
        return Ok(op.decompose(task.inputs())?.unwrap_or_default());
    }
    let [inputs, _, at_results] = op.split(task.inputs())?;
    let [query, key, value] = [0, 1, 2].map(|index| HeadsLike::new(task, index, inputs[index]));
    let mut results = [query?, key?, value?];
    with_problem::<T>(&op.attention, inputs, |problem| {
        let heads = 0..problem.query_heads.len();
        let at_outputs =
            heads.map(|head| matrix(at_results[0], head)).collect::<Result<Vec<_>>>()?;
        let [query, key, value] = results.each_mut().map(HeadsLike::heads);
        Ok(attention::attend_backward(problem, &at_outputs, Gradients { query, key, value })?)
    })?;
    Ok(results.map(|heads| heads.result.finish()).into())
}

/// Calls `kernel` with a description of the inputs, which refers to each head without copying it.
fn with_problem<T: Float>(
    op: &Attention,
    inputs: &[&Tensor],
    kernel: impl FnOnce(Problem<'_, T>) -> Result<()>,
) -> Result<()> {
    let AttentionInputs { query, key, value, mask, key_lengths, .. } = op.inputs(inputs)?;
    let axis = query.rank() - 2;
    let (queries, keys) = (query.shape()[axis], key.shape()[axis]);
    let count = |x: &Tensor| x.shape()[..axis].iter().product::<usize>();

    let added = |mask: &Tensor| {
        let terms = match mask.dtype() {
            DType::Bool => mask.select(&query.scalar(0)?, f64::NEG_INFINITY)?,
            _ => mask.clone(),
        };
        terms.broadcast_to(resized(query.shape(), axis + 1, keys))
    };
    let mask = mask.map(added).transpose()?;
    let query_head = |head: usize| {
        let mask = mask.as_ref().map(|mask| matrix(mask, head)).transpose()?;
        Ok(QueryHead { query: matrix(query, head)?, mask })
    };
    let query_heads = (0..count(query)).map(query_head).collect::<Result<Vec<_>>>()?;

    let lengths = key_lengths.map_or(Ok(vec![keys as i64]), read::<i64>)?;
    let heads_per_length = count(key) / lengths.len();
    let key_head = |head: usize| {
        let length = lengths[head / heads_per_length];
        let is_in_range = (0..=keys as i64).contains(&length);
        ensure!(is_in_range, Invalid, "the key length {length} isn't between 0 and {keys}");
        let first_sees = match op.options.causality() {
            None => keys as isize,
            Some(Causal::After(cached)) => cached.min(keys) as isize + 1,
            Some(Causal::AtEnd) => length as isize - queries as isize + 1,
        };
        let (key, value) = (matrix(key, head)?, matrix(value, head)?);
        Ok(KeyHead { key, value, length: length as usize, first_sees })
    };
    let key_heads = (0..count(key)).map(key_head).collect::<Result<Vec<_>>>()?;

    kernel(Problem {
        query_heads: &query_heads,
        key_heads: &key_heads,
        scale: op.options.scale_for(query.shape()[axis + 1]),
        precision: op.precision,
        zeroes_blind: !op.options.is_plain_softmax(),
    })
}

/// A result whose heads are laid out like an input's. Heads that were split from one row are stored
/// side by side again, so merging them copies nothing.
struct HeadsLike {
    result: Unwritten,
    side_by_side: usize,
}

impl HeadsLike {
    fn new(task: &mut Task<'_>, index: usize, input: &Tensor) -> Result<Self> {
        let (axis, mut order, mut side_by_side) = (input.rank() - 2, row_major(input.rank()), 1);
        if axis > 0 && input.strides()[axis - 1] < input.strides()[axis] {
            order.swap(axis - 1, axis);
            side_by_side = input.shape()[axis - 1];
        }
        Ok(Self { result: Unwritten::new(task, index, &order)?, side_by_side })
    }

    fn heads<T: Float>(&mut self) -> Heads<'_, T> {
        Heads { data: self.result.elements(), side_by_side: self.side_by_side }
    }
}
