//! A recurrent layer's steps.

use std::sync::Arc;

use overdub_kernels::Float;
use overdub_kernels::recurrent::{self, Cell};

use super::memory::{Dense, Unwritten, dense, row_major};
use super::narrow::widened;
use super::packed::{Purpose, kept};
use super::products::matrix;
use crate::backend::Task;
use crate::op::*;
use crate::{Result, Tensor};

pub(super) fn forward<T: Float>(op: &RecurrentSteps, task: &mut Task<'_>) -> Result<Outputs> {
    let [weight, hidden, memory, terms] = exactly(task.inputs())?;
    if memory.is_empty() {
        return Ok(op.decompose(task.inputs())?.unwrap_or_default());
    }
    let (weights, mut results) =
        (packed::<T>(op.kind, weight, false)?, unwritten(task, [0, 2, 3, 4])?);
    let out = results.each_mut().map(Unwritten::elements);
    recurrent::forward(
        &weights,
        op.is_reversed,
        &rows(terms)?,
        [&rows(hidden)?, &rows(memory)?],
        out,
    )?;
    let [hiddens, memory, memories, gates] = results.map(Unwritten::finish);
    let last = hiddens.at(0, if op.is_reversed { 0 } else { terms.shape()[0] - 1 })?;
    Ok([hiddens, last, memory, memories, gates].into())
}

pub(super) fn gradient<T: Float>(op: &RecurrentStepsGrad, task: &mut Task<'_>) -> Result<Outputs> {
    let [weight, rest @ ..] = exactly::<6>(task.inputs())?;
    if rest[0].is_empty() {
        return Ok(op.decompose(task.inputs())?.unwrap_or_default());
    }
    let (weights, mut results) =
        (packed::<T>(op.steps.kind, weight, true)?, unwritten(task, [0, 1, 2])?);
    let [memories, gates, at_hiddens, at_hidden, at_memory] = rest.map(rows);
    let out = results.each_mut().map(Unwritten::elements);
    recurrent::gradient(
        &weights,
        op.steps.is_reversed,
        [&memories?, &gates?],
        [&at_hiddens?, &at_hidden?, &at_memory?],
        out,
    )?;
    Ok(results.map(Unwritten::finish).into())
}

fn rows<T: Float>(x: &Tensor) -> Result<Dense<'_, T>> {
    dense(x, &row_major(x.rank()))
}

fn packed<T: Float>(
    kind: CellKind,
    weight: &Tensor,
    for_gradient: bool,
) -> Result<Arc<recurrent::Weights<T>>> {
    let cell = match kind {
        CellKind::Tanh => Cell::Tanh,
        CellKind::Relu => Cell::Relu,
        CellKind::Gru => Cell::Gru,
        CellKind::Lstm => Cell::Lstm,
    };
    let pack = || Ok(recurrent::pack(cell, matrix(&widened(weight)?, 0)?, for_gradient)?);
    kept(weight, Purpose::Recurrence { kind, for_gradient }, pack)?
        .map_or_else(|| pack().map(Arc::new), Ok)
}

fn unwritten<const N: usize>(task: &mut Task<'_>, results: [usize; N]) -> Result<[Unwritten; N]> {
    let each =
        |index: usize| Unwritten::new(task, index, &row_major(task.specs()[index].shape().len()));
    results.into_iter().map(each).collect::<Result<Outputs<_>>>()?.array()
}
