//! Gathering and scattering. An index may count from the end, and one that is out of range is an error.

use overdub_core::{DType, Result, Size, Tensor, ensure, ops, size};

use super::call::{self, along};
use super::elementwise::modulo;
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
    op("ScatterElements", 11, 3..=3, scatter_elements),
    op("ScatterND", 11, 3..=3, |node| {
        let reduction = Reduction::of(node);
        one(move |x| {
            let (rows, places) = by_tuples(x, 0)?;
            let shape = [places.shape(), &rows.shape()[1..]].concat();
            ensure!(x[2].shape() == shape, Invalid, "the updates must have the shape {shape:?}");
            reduction.scatter(x, &rows, &places)
        })
    }),
];

/// Indices that all count from the start.
fn forwards(indices: &Tensor, size: Size) -> Result<Tensor> {
    ensure!(
        matches!(indices.dtype(), DType::I64 | DType::I32),
        DType,
        "indices must be i32 or i64"
    );
    let indices = indices.cast(DType::I64)?;
    indices.lt(0)?.select(&(&indices + size)?, &indices)
}

/// The same, and checked now, since they will be added up to a position in a longer axis.
fn checked(x: &Call<'_>, indices: &Tensor, size: Size) -> Result<Tensor> {
    x.place(&Tensor::arange(size)?)?.index_select(0, &forwards(indices, size)?)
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

/// The data with the axes that tuples index merged into one, and each tuple's position along that.
/// The first `shared` axes are those of the data and of the tuples alike.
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
        (places * size)? + checked(x, &tuples.at(-1, part)?, size)
    })?;
    let (indexed, rest) = shape.split_at(shared + len);
    Ok((x[0].reshape([&[size::product(indexed)], rest].concat())?, places))
}

fn scatter_elements(node: &mut Setup<'_>) -> Kernel {
    let (axis, reduction) = (node.int("axis").unwrap_or(0), Reduction::of(node));
    one(move |x| {
        let (axis, shape, indices) = (call::axis(axis, x[0].rank())?, x[0].shape(), &x[1]);
        let is_inside = |other: usize| other == axis || indices.shape()[other] <= shape[other];
        let fits = indices.rank() == shape.len()
            && (0..shape.len()).all(is_inside)
            && x[2].shape() == indices.shape();
        ensure!(fits, Invalid, "the indices and the updates must have one shape, within {shape:?}");
        let places =
            (0..shape.len()).try_fold(indices.cast(DType::I64)?.full_like(0)?, |places, own| {
                let along = match own == axis {
                    true => checked(x, indices, shape[own].into())?,
                    false => {
                        along(&x.place(&Tensor::arange(indices.shape()[own])?)?, own, shape.len())?
                    }
                };
                (places * shape[own] as i64)? + along
            })?;
        reduction.scatter(x, &x[0].reshape([x[0].len()])?, &places)
    })
}

/// How the updates of one place are combined with each other and with what is there.
#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    Last,
    Add,
    Mean,
    Mul,
    Max,
    Min,
}

impl Reduction {
    fn of(node: &mut Setup<'_>) -> Self {
        use Reduction::*;
        node.choice(
            "reduction",
            &[
                ("none", Last),
                ("add", Add),
                ("mean", Mean),
                ("mul", Mul),
                ("max", Max),
                ("min", Min),
            ],
        )
    }

    fn combine(self, earlier: &Tensor, later: &Tensor) -> Result<Tensor> {
        match self {
            Self::Last => Ok(later.clone()),
            Self::Add | Self::Mean if earlier.dtype() != DType::Bool => earlier + later,
            Self::Mul if earlier.dtype() != DType::Bool => earlier * later,
            Self::Max | Self::Add | Self::Mean => earlier.maximum(later),
            Self::Min | Self::Mul => earlier.minimum(later),
        }
    }

    /// The node's result, from its data as `rows` and the row that each of its updates goes to.
    fn scatter(self, x: &Call<'_>, rows: &Tensor, places: &Tensor) -> Result<Tensor> {
        let (count, len) = (places.len(), rows.shape()[0]);
        if x[2].is_empty() {
            return Ok(x[0].clone());
        }
        // Once sorted, the updates of a row are neighbours. Each round doubles those that one covers.
        let (places, order) = places.reshape([count])?.sort(0, false)?;
        ensure!(x[2].dtype() == rows.dtype(), DType, "the updates must be {}", rows.dtype());
        let is_narrow = self == Self::Mean && matches!(rows.dtype(), DType::U8 | DType::I32);
        let wide = |x: &Tensor| if is_narrow { x.cast(DType::I64) } else { x.promoted() };
        let old = wide(&rows.reshape([len, x[2].len() / count])?)?;
        let mut updates =
            wide(&x[2].reshape([count, x[2].len() / count])?)?.index_select(0, &order)?;
        let rounds = if self == Self::Last { 0 } else { count.next_power_of_two().ilog2() };
        for shift in (0..rounds).map(|round| 1 << round) {
            let is_same =
                places.slice(0, shift..)?.eq(places.slice(0, ..count - shift))?.unsqueeze(1)?;
            let (earlier, later) = (updates.slice(0, ..count - shift)?, updates.slice(0, shift..)?);
            updates = updates.with_slice(
                0,
                shift..,
                is_same.select(&self.combine(&earlier, &later)?, &later),
            )?;
        }
        let following =
            ops::concat([places.slice(0, 1..)?, places.slice(0, ..1)?.full_like(-1)?], 0)?;
        let lasts = places
            .ne(following)?
            .select(&x.place(&Tensor::arange(count)?)?, 0)?
            .scatter(0, &places, len)?;
        let hits = places.full_like(1)?.scatter(0, &places, len)?.unsqueeze(1)?;

        let mut new = self.combine(&old, &updates.index_select(0, &lasts)?)?;
        if self == Self::Mean {
            let terms = (&hits + 1)?.cast(new.dtype())?;
            new = if new.dtype().is_float() {
                new / terms
            } else {
                (&new - modulo(&new, &terms))?.quotient(terms)
            }?;
        }
        hits.ne(0)?.select(&new, old)?.cast(x[0].dtype())?.reshape(x[0].shape())
    }
}
