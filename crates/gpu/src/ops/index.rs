//! Ops that move elements: joining, gathering, scattering and sorting.

use std::ops::Range;

use overdub_core::op::{ArgSort, Cast, Concat, Gather, Scatter};
use overdub_core::{DType, Result, Tensor};

use super::for_each::Application;
use super::{Job, order, wide};
use crate::grid::FULL;
use crate::language::{always_checked, unravel};
use crate::settings::Settings;
use crate::{Grid, Value, atomic_add, constant, kernel, thread};

/// The most positions along the scattered axis that one launch handles.
const SCATTER_RUN: usize = 8192;
/// The longest line that one thread scatters while a GPU has threads to spare.
const MAX_IDLE_RUN: usize = 64;
/// The longest axis that is sorted by counting, which takes time quadratic in its length.
const MAX_COUNTED: usize = 4096;

/// Returns the position `at`, with its index along `axis` replaced by `place`.
fn moved(at: &[Value], axis: usize, place: Value) -> Vec<Value> {
    let mut at = at.to_vec();
    at[axis] = place;
    at
}

pub(super) fn concat(op: &Concat, job: Job<'_>) -> Result<Tensor> {
    if let Some(whole) = order::adjoined(job.inputs, op.axis) {
        return Ok(whole);
    }
    let (y, mut parts, mut start) = (job.output(0)?, Vec::new(), 0);
    for x in job.inputs {
        let end = start + x.shape()[op.axis];
        parts.push(y.slice(op.axis, start..end)?);
        start = end;
    }
    let copy = |(&x, part)| Application { inputs: vec![x], outputs: vec![part] };
    job.apply_each(
        &Cast::new(y.dtype()),
        &Vec::from_iter(job.inputs.iter().zip(&parts).map(copy)),
    )?;
    Ok(y)
}

#[kernel(crate = "crate")]
fn pick(y: &mut Tensor, table: &Tensor, indices: &Tensor, axis: usize) {
    let at = unravel(thread(), y.shape());
    let from = moved(&at, axis, indices[&at]);
    y[thread()] = always_checked(|| table[&from]);
}

pub(super) fn gather(op: &Gather, job: Job<'_>) -> Result<Tensor> {
    let y = job.output(0)?;
    job.launch(Grid::threads(y.len()), &[&y], job.inputs, || {
        pick(&mut y.clone(), job.inputs[0], job.inputs[1], op.axis)
    })?;
    Ok(y)
}

/// Scatter-adds with one thread for each line along `axis`, so that the order of the sums is fixed.
#[kernel(crate = "crate")]
fn add_lines(
    y: &mut Tensor,
    [values, indices]: [&Tensor; 2],
    axis: usize,
    lines: &[usize],
    run: Range<usize>,
) {
    let line = unravel(thread(), lines);
    for place in run.start..run.end {
        let at = moved(&line, axis, place);
        let (to, value) = (moved(&line, axis, indices[&at]), values[&at]);
        always_checked(|| y[&to] += value);
    }
}

#[kernel(crate = "crate")]
fn add_at_once(y: &mut Tensor, [values, indices]: [&Tensor; 2], axis: usize) {
    let at = unravel(thread(), values.shape());
    let (to, value) = (moved(&at, axis, indices[&at]), values[&at]);
    always_checked(|| atomic_add(y, &to, value));
}

pub(super) fn scatter(op: &Scatter, job: Job<'_>) -> Result<Tensor> {
    let inputs @ [values, _] = [job.inputs[0], job.inputs[1]];
    let y = job.map((job.specs[0].shape(), wide(values.dtype())), &[], |_| constant(0))?;
    let mut lines = values.shape().to_vec();
    let (len, count) = (std::mem::replace(&mut lines[op.axis], 1), lines.iter().product::<usize>());
    // A few long lines would leave a GPU idle, so those use atomic additions, in any order.
    let may_race = match y.dtype() {
        DType::F32 => !Settings::current().is_deterministic,
        other => other == DType::I32,
    };
    if may_race && len > MAX_IDLE_RUN && count < FULL {
        job.launch(Grid::threads(values.len()), &[&y], &inputs, || {
            add_at_once(&mut y.clone(), inputs, op.axis)
        })?;
    } else {
        for start in (0..len).step_by(SCATTER_RUN) {
            let run = || start..len.min(start + SCATTER_RUN);
            job.launch(Grid::threads(count), &[&y], &inputs, || {
                add_lines(&mut y.clone(), inputs, op.axis, &lines, run())
            })?;
        }
    }
    job.conformed(&y, &job.specs[0])
}

/// Sorts by rank: each element counts those that sort before it, and writes its own index there.
#[kernel(crate = "crate")]
fn rank(places: &mut Tensor, x: &Tensor, op: &ArgSort) {
    let at = unravel(thread(), x.shape());
    let (element, place) = (x[&at].numeric(), at[op.axis]);
    let is_below = |a: Value, b: Value| (a < b) | !a.is_no_number() & b.is_no_number();
    let mut earlier = 0;
    for i in 0..x.shape()[op.axis] {
        let other = x[&moved(&at, op.axis, i)].numeric();
        let (first, second) = if op.descending { (element, other) } else { (other, element) };
        earlier += (is_below(first, second) | !is_below(second, first) & (i < place)) as i32;
    }
    places[&moved(&at, op.axis, earlier)] = place as i64;
}

pub(super) fn argsort(op: &ArgSort, job: Job<'_>) -> Result<Option<Tensor>> {
    let x = job.inputs[0];
    if x.shape()[op.axis] > MAX_COUNTED {
        return Ok(None);
    }
    let places = job.output(0)?;
    job.launch(Grid::threads(x.len()), &[&places], &[x], || rank(&mut places.clone(), x, op))?;
    Ok(Some(places))
}
