//! Gathering and scattering. An index may count from the end, and one that is out of range is an error.

use overdub_core::op::apply;
use overdub_core::{Adapt, DType, Result, Size, Tensor, ensure, size};

use super::call;
use super::scatter::{Reduction, ScatterElements};
use super::{Call, Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("Gather", 1, 2..=2, gather),
    op("GatherElements", 11, 2..=2, |node| {
        let axis = node.int("axis").unwrap_or(0);
        one(move |x| {
            let (axis, indices) = (call::axis(axis, x[0].rank())?, &x[1]);
            let mut others = indices.dims().iter().enumerate().filter(|&(other, _)| other != axis);
            let table = others
                .try_fold(x[0].clone(), |table, (other, &size)| table.slice(other, ..size))?;
            table.gather(axis, &forwards(indices, table.dims()[axis])?)
        })
    }),
    op("GatherND", 11, 2..=2, |node| {
        let shared = node.int("batch_dims").unwrap_or(0);
        one(move |x| {
            let (rows, places) = by_tuples(x, call::sizes(&[shared])?[0])?;
            rows.index_select(0, &places)
        })
    }),
    op("ScatterElements", 11, 3..=3, |node| {
        let (axis, reduction) = (node.int("axis").unwrap_or(0), Reduction::of(node));
        one(move |x| {
            let op = ScatterElements { axis: call::axis(axis, x[0].rank())?, reduction };
            apply(&op, &[&x[0], &x[1], &x[2]])?.one()
        })
    }),
    op("ScatterND", 11, 3..=3, |node| {
        let reduction = Reduction::of(node);
        one(move |x| {
            let (rows, places) = by_tuples(x, 0)?;
            let shape = [places.shape(), &rows.shape()[1..]].concat();
            ensure!(x[2].shape() == shape, Invalid, "the updates must have the shape {shape:?}");
            reduction.scatter(&rows, &places, &x[2])?.reshape(x[0].shape())
        })
    }),
];

/// Converts negative indices, which count from the end, to ones that count from the start.
fn forwards(indices: &Tensor, size: Size) -> Result<Tensor> {
    ensure!(
        matches!(indices.dtype(), DType::I64 | DType::I32),
        DType,
        "indices must be i32 or i64"
    );
    let indices = indices.cast(DType::I64)?;
    indices.lt(0)?.select(&(&indices + size)?, &indices)
}

/// Like `forwards`, but also checks the bounds. These indices will be combined into a flat index,
/// where one that is out of range could go unnoticed.
pub(super) fn checked(indices: &Tensor, size: Size) -> Result<Tensor> {
    Tensor::arange(size)?.to(indices.device())?.index_select(0, &forwards(indices, size)?)
}

fn gather(node: &mut Setup<'_>) -> Kernel {
    let axis = node.int("axis").unwrap_or(0);
    one(move |x| {
        let axis = call::axis(axis, x[0].rank())?;
        let size = x[0].dims()[axis];
        let only = if x[1].rank() == 0 && x.is_known(1) { x.scalar::<i64>(1)? } else { None };
        match only.filter(|index| (-size.hint()..size.hint()).contains(index)) {
            Some(position) => x[0].at(axis, position),
            None => x[0].index_select(axis, &forwards(&x[1], size)?),
        }
    })
}

/// Returns the data with its tuple-indexed axes merged into one, and each index tuple's position
/// along that axis. The first `shared` axes are batch axes of both the data and the tuples.
fn by_tuples(x: &Call<'_>, shared: usize) -> Result<(Tensor, Tensor)> {
    let (shape, tuples, len) = (x[0].dims(), &x[1], x[1].size(-1)?);
    let fits = shared < tuples.rank()
        && shared + len <= shape.len()
        && size::must_match(&tuples.dims()[..shared], &shape[..shared]);
    ensure!(fits, Invalid, "indices of {:?} don't fit data of {shape:?}", tuples.dims());
    let (each, count) = (&tuples.dims()[..tuples.rank() - 1], size::product(&shape[..shared]));
    let starts = x
        .place(&Tensor::arange(count)?)?
        .reshape([&each[..shared], &vec![1.into(); each.len() - shared]].concat())?;
    let places = (0..len).try_fold(starts.broadcast_to(each)?, |places, part| {
        let size = shape[shared + part];
        (places * size)? + checked(&tuples.at(-1, part)?, size)
    })?;
    let (indexed, rest) = shape.split_at(shared + len);
    Ok((x[0].reshape([&[size::product(indexed)], rest].concat())?, places))
}
