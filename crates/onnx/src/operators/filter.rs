//! Operators that choose elements by their values. Except for `TopK`, the size of their results
//! depends on those values.

use std::cmp::Ordering;

use overdub_core::{DType, Element, Result, Size, Tensor, ensure};
use overdub_kernels::filter;

use super::call::{self, invalid};
use super::host::Elements;
use super::{Kernel, Operator, Setup, one, op};
use crate::tensor::{ints, read};

pub(super) const OPERATORS: &[Operator] = &[
    op("NonZero", 9, 1..=1, |_| one(|x| x[0].nonzero()?.transpose(0, 1))),
    op("Compress", 9, 2..=2, |node| {
        let axis = node.int("axis");
        one(move |x| {
            let fits = x[1].rank() == 1 && x[1].dtype() == DType::Bool;
            ensure!(fits, Invalid, "the condition must be a vector of bools");
            let (data, axis) = along_or_flat(&x[0], axis)?;
            data.index_select(axis, &x.place(&ints(nonzero_positions(&x[1])?)?)?)
        })
    }),
    op("Unique", 11, 1..=1, unique).outputs(4),
    op("TopK", 1, 1..=2, top_k).outputs(2).settings_from(1),
];

/// A tensor and one of its axes, or all its elements as a vector if there is no axis.
fn along_or_flat(x: &Tensor, axis: Option<i64>) -> Result<(Tensor, usize)> {
    match axis {
        Some(axis) => Ok((x.clone(), call::axis(axis, x.rank())?)),
        None => Ok((x.reshape([x.len()])?, 0)),
    }
}

/// The row-major positions of the elements that aren't zero.
fn nonzero_positions(x: &Tensor) -> Result<Vec<i64>> {
    Ok(filter::nonzero(Elements::of(x, DType::Bool)?.get()?))
}

fn unique(node: &mut Setup<'_>) -> Kernel {
    let (axis, is_sorted) = (node.int("axis"), node.flag("sorted", true));
    Box::new(move |x| {
        let (data, axis) = along_or_flat(&x[0], axis)?;
        let others = (0..data.rank()).filter(|&other| other != axis);
        let slices = data.permute(Vec::from_iter([axis].into_iter().chain(others)))?;
        let mut groups = match data.dtype().is_float() {
            true => equal_slices::<f64>(&slices)?,
            false => equal_slices::<i64>(&slices)?,
        };
        if !is_sorted {
            groups.sort_by_key(|group| group[0]);
        }

        let mut inverse = vec![0; data.size(axis)?];
        for (index, group) in groups.iter().enumerate() {
            for &member in group {
                inverse[member] = index as i64;
            }
        }
        let firsts = x.table(groups.len(), |index| groups[index][0] as i64)?;
        let counts = x.table(groups.len(), |index| groups[index].len() as i64)?;
        Ok(vec![data.index_select(axis, &firsts)?, firsts, x.place(&ints(inverse)?)?, counts])
    })
}

/// Groups the positions along the first axis whose slices are equal, in ascending order of slice.
/// NaN counts as the largest number, and equals itself.
fn equal_slices<T: Element + PartialOrd>(x: &Tensor) -> Result<Vec<Vec<usize>>> {
    let (values, count) = (read::<T>(x)?, x.size(0)?);
    let len = values.len() / count.max(1);
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    let compare = |&first: &usize, &second: &usize| {
        let pairs = values[first * len..][..len].iter().zip(&values[second * len..]);
        let mut orders =
            pairs.map(|(a, b)| a.partial_cmp(b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b))));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    call::check_entries(count)?;
    let mut order = Vec::from_iter(0..count);
    order.sort_by(compare);
    Ok(order.chunk_by(|a, b| compare(a, b).is_eq()).map(<[usize]>::to_vec).collect())
}

fn top_k(node: &mut Setup<'_>) -> Kernel {
    let fixed = (node.opset < 10).then(|| node.required("k", Setup::int));
    let (axis, descending) = (node.int("axis").unwrap_or(-1), node.flag("largest", true));
    // We always sort, which is also correct when any order is allowed.
    node.flag("sorted", true);
    Box::new(move |x| {
        let axis = call::axis(axis, x[0].rank())?;
        let k = x.size(1)?.or(fixed.map(Size::from)).ok_or_else(|| invalid("it has no k"))?;
        let (values, positions) =
            if descending { x[0].top_k(axis, k) } else { x[0].bottom_k(axis, k) }?;
        Ok(vec![values, positions])
    })
}
