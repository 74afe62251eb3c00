//! Computing only the rows that are used.
//!
//! A classifier reads one token of a transformer's last layer, and a decoder the last token's logits.
//! Everything since the last attention works on each row by itself, and so can leave out the rest.

use std::collections::HashMap;

use overdub_core::context::Outputs;
use overdub_core::op::{Chain, Fused, LayerNorm, MatMul, View, apply};
use overdub_core::{Result, Size, Tensor, size};

use crate::{Graph, Node, Pass, Value, Values};

pub(super) fn skip_unused_rows() -> impl Pass {
    UsedRows::default()
}

/// Some rows of a value that is viewed as `[groups, rows, last axis]`: the same ones in each group.
#[derive(Clone, Copy)]
struct Rows {
    groups: Size,
    rows: Size,
    start: Size,
    len: Size,
}

impl Rows {
    fn is(self, other: Self) -> bool {
        size::are_same(
            &[self.groups, self.rows, self.start, self.len],
            &[other.groups, other.rows, other.start, other.len],
        )
    }

    /// Takes these rows of `x`, as a matrix.
    fn of(self, x: &Tensor) -> Result<Tensor> {
        let width = x.dim(-1)?;
        let chosen = x
            .reshape([self.groups, self.rows, width])?
            .slice(1, self.start..self.start + self.len)?;
        chosen.reshape([self.groups * self.len, width])
    }
}

#[derive(Default)]
struct UsedRows {
    /// For each node that computes fewer rows, which.
    used: HashMap<usize, Rows>,
    /// Those rows of its result, in the new graph.
    computed: HashMap<usize, Tensor>,
}

/// Matches a slice along the axis before the last, and returns what it is taken from and its rows.
fn sliced(node: Node<'_>) -> Option<(Value<'_>, Rows)> {
    let (View::Slice { axis, start, len, step: 1, .. }, [x]) = node.matching()? else {
        return None;
    };
    let (groups, &[rows, _]) = x.dims().split_last_chunk()?;
    (*axis == groups.len())
        .then(|| (x, Rows { groups: size::product(groups), rows, start: *start, len: *len }))
}

/// If each row of the node's result follows from the same row of some inputs, returns for each input
/// whether it is one of those. The others are the same for every row.
fn by_rows(node: Node<'_>) -> Option<Vec<bool>> {
    let (op, y) = (node.op(), node.outputs().next()?);
    let first_only = || (0..node.inputs().len()).map(|index| index == 0).collect();
    let is_matmul = op.is::<MatMul>()
        || op.downcast_ref::<Fused>().is_some_and(|op| op.convolution().is_none());
    if let Some((View::Reshape { .. }, [x])) = node.matching() {
        x.dims().last()?.is(*y.dims().last()?).then(first_only)
    } else if op.is::<LayerNorm>() {
        Some(first_only())
    } else if is_matmul && y.dims().len() == 2 {
        Some(
            node.inputs()
                .enumerate()
                .map(|(index, x)| index == 0 || (index > 1 && x.dims().len() == 2))
                .collect(),
        )
    } else if Chain::accepts(op) {
        let kind =
            |x: Value<'_>| (x.is_shaped_like(y) || x.dims().len() <= 1).then(|| x.dims().len() > 1);
        node.inputs().map(kind).collect()
    } else {
        None
    }
}

impl UsedRows {
    /// The rows of `x` that a node reads, if it doesn't read them all.
    fn read_by(&self, reader: Node<'_>, x: Value<'_>) -> Option<Rows> {
        let passed_on = || {
            let is_by_rows =
                reader.inputs().zip(by_rows(reader)?).all(|(input, is_it)| input != x || is_it);
            self.used.get(&reader.index()).copied().filter(|_| is_by_rows)
        };
        sliced(reader).map(|(_, rows)| rows).or_else(passed_on)
    }

    fn computed(&self, x: Value<'_>) -> Option<&Tensor> {
        self.computed.get(&x.maker()?.index())
    }
}

impl Pass for UsedRows {
    fn prepare(&mut self, graph: &Graph) {
        for node in graph.nodes().rev().filter(|&node| by_rows(node).is_some()) {
            let Some(y) = node.outputs().next().filter(|y| !y.is_result()) else { continue };
            let wanted = y.readers().map(|reader| self.read_by(reader, y));
            let shared = wanted.reduce(|a, b| a.zip(b).filter(|(a, b)| a.is(*b)).and(a)).flatten();
            self.used.extend(shared.map(|rows| (node.index(), rows)));
        }
        // Without a product to shorten, copying the rows would cost as much as it saves.
        let is_product = |index: &usize| {
            graph.node(*index).op().is::<MatMul>() || graph.node(*index).op().is::<Fused>()
        };
        if !self.used.keys().any(is_product) {
            self.used.clear();
        }
    }

    fn applies_to(&self, node: Node<'_>) -> bool {
        self.used.contains_key(&node.index())
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        if let Some(rows) = sliced(node).and_then(|(x, _)| self.computed(x)) {
            return node.outputs().map(|y| rows.reshape(y.dims())).collect::<Result<_>>().map(Some);
        }
        let (Some(&rows), Some(is_by_rows)) = (self.used.get(&node.index()), by_rows(node)) else {
            return Ok(None);
        };
        let input = |(x, is_by_rows): (Value<'_>, bool)| match is_by_rows {
            true => self.computed(x).map_or_else(|| rows.of(&new[x]), |rows| Ok(rows.clone())),
            false => Ok(new[x].clone()),
        };
        let inputs = node.inputs().zip(is_by_rows).map(input).collect::<Result<Vec<_>>>()?;
        let y = match node.op().is::<View>() {
            true => inputs[0].clone(),
            false => apply(node.op(), &Vec::from_iter(&inputs))?.one()?,
        };
        // The node itself is kept too, but nothing reads it any more.
        self.computed.insert(node.index(), y);
        Ok(None)
    }
}
