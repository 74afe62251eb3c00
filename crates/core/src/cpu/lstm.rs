//! An LSTM's steps.

use std::sync::Arc;

use overdub_kernels::{Float, lstm};

use super::memory::{Dense, Unwritten, dense, row_major};
use super::packed::{Purpose, kept};
use super::products::matrix;
use crate::backend::Task;
use crate::op::*;
use crate::{Result, Tensor};

pub(super) fn forward<T: Float>(op: &Lstm, task: &mut Task<'_>) -> Result<Outputs> {
    let [weight, hidden, cell, terms] = exactly(task.inputs())?;
    if cell.is_empty() {
        return Ok(op.decompose(task.inputs())?.unwrap_or_default());
    }
    let (weights, mut results) = (packed::<T>(weight, false)?, unwritten(task, [0, 2, 3, 4])?);
    let out = results.each_mut().map(Unwritten::elements);
    lstm::forward(&weights, op.is_reversed, &rows(terms)?, [&rows(hidden)?, &rows(cell)?], out)?;
    let [hiddens, cell, cells, gates] = results.map(Unwritten::finish);
    let last = hiddens.at(0, if op.is_reversed { 0 } else { terms.shape()[0] - 1 })?;
    Ok([hiddens, last, cell, cells, gates].into())
}

pub(super) fn gradient<T: Float>(op: &LstmGrad, task: &mut Task<'_>) -> Result<Outputs> {
    let [weight, rest @ ..] = exactly::<6>(task.inputs())?;
    if rest[0].is_empty() {
        return Ok(op.decompose(task.inputs())?.unwrap_or_default());
    }
    let (weights, mut results) = (packed::<T>(weight, true)?, unwritten(task, [0, 1, 2])?);
    let [cells, gates, at_hiddens, at_hidden, at_cell] = rest.map(rows);
    let out = results.each_mut().map(Unwritten::elements);
    lstm::gradient(
        &weights,
        op.lstm.is_reversed,
        [&cells?, &gates?],
        [&at_hiddens?, &at_hidden?, &at_cell?],
        out,
    )?;
    Ok(results.map(Unwritten::finish).into())
}

fn rows<T: Float>(x: &Tensor) -> Result<Dense<'_, T>> {
    dense(x, &row_major(x.rank()))
}

fn packed<T: Float>(weight: &Tensor, for_gradient: bool) -> Result<Arc<lstm::Weights<T>>> {
    let pack = || Ok(lstm::pack(matrix(weight, 0)?, for_gradient)?);
    kept(weight, Purpose::Lstm { for_gradient }, pack)?.map_or_else(|| pack().map(Arc::new), Ok)
}

fn unwritten<const N: usize>(task: &mut Task<'_>, results: [usize; N]) -> Result<[Unwritten; N]> {
    let each =
        |index: usize| Unwritten::new(task, index, &row_major(task.specs()[index].shape().len()));
    results.into_iter().map(each).collect::<Result<Outputs<_>>>()?.array()
}
