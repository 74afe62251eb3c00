//! Leaving out work that is repeated or that cancels.

use std::collections::HashMap;

use overdub_core::context::Outputs;
use overdub_core::op::{Activation, Binary, Chain, Dropout, Split, View};
use overdub_core::{Result, Tensor, size};

use super::pattern::{number, scaled, transposed};
use crate::{Node, Pass, Value, Values};

/// Runs an op only once for the same inputs, if it has a [`signature`](overdub_core::op::Op::signature).
pub fn merge_repeats() -> impl Pass {
    let mut earlier = HashMap::new();
    move |node: Node<'_>, new: &Values| -> Result<Option<Outputs>> {
        let (op, inputs) = (node.op(), new.inputs(node));
        let identities: Option<Vec<_>> = inputs.iter().map(|x| x.identity()).collect();
        let Some(key) = op.signature().filter(|_| !op.is_effect()).zip(identities) else {
            return Ok(None);
        };
        let first = node.sibling(*earlier.entry(key).or_insert(node.index()));
        let is_repeat = first.index() != node.index();
        Ok(is_repeat.then(|| first.outputs().map(|value| new[value].clone()).collect()))
    }
}

/// Merges views of views, drops arithmetic that changes nothing, and breaks up the composites whose
/// parts can be planned or fused better than they can whole.
pub fn simplify() -> impl Pass {
    |node: Node<'_>, new: &Values| -> Result<Option<Outputs>> {
        let op = node.op();
        let Some(y) = node.outputs().next() else { return Ok(None) };
        let is_slow = op.is::<Activation>() && !Chain::accepts(op);
        let is_loose = is_slow || op.is::<Dropout>();
        if op.is::<Split>() || (is_loose && !y.spec().dtype().is_half()) {
            return op.decompose(&new.inputs(node));
        }
        Ok(view(y, new).or_else(|| arithmetic(y, new)).transpose()?.map(Outputs::from))
    }
}

fn view(y: Value<'_>, new: &Values) -> Option<Result<Tensor>> {
    let (op, [x]) = y.made_by::<View, 1>()?;
    Some(match (op, x.made_by::<View, 1>()) {
        (View::Reshape { .. }, Some((View::Reshape { .. }, [source]))) => {
            new[source].reshape(y.dims())
        }
        // Exporters merge the leading axes for a transpose, and part them again after it.
        (View::Reshape { .. }, Some((View::Permute { .. }, _))) if !x.is_shaped_like(y) => {
            let (View::Reshape { .. }, [source]) = transposed(x)?.made_by()? else { return None };
            let (leading, &[rows, columns]) = y.dims().split_last_chunk()?;
            let keeps_matrices = size::are_same(&x.dims()[x.dims().len() - 2..], &[rows, columns]);
            let shape = [leading, &[columns, rows]].concat();
            keeps_matrices.then(|| new[source].reshape(shape)?.transpose(-1, -2))?
        }
        (View::Permute { axes, .. }, inner) => {
            let (source, axes) = match inner {
                Some((View::Permute { axes: first, .. }, [source])) => {
                    (source, axes.iter().map(|&axis| first[axis]).collect())
                }
                _ => (x, axes.clone()),
            };
            if axes.is_sorted() { Ok(new[source].clone()) } else { new[source].permute(axes) }
        }
        (View::Slice { .. } | View::Reshape { .. } | View::Broadcast { .. }, _)
            if x.is_shaped_like(y) =>
        {
            Ok(new[x].clone())
        }
        _ => return None,
    })
}

fn arithmetic(y: Value<'_>, new: &Values) -> Option<Result<Tensor>> {
    match y.made_by()? {
        (Binary::Pow, [x, power]) if number(power) == Some(2.0) && x.is_shaped_like(y) => {
            Some(new[x].square())
        }
        _ => scaled(y).filter(|&(_, factor)| factor == 1.0).map(|(x, _)| Ok(new[x].clone())),
    }
}
