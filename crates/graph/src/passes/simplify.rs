//! Leaving out work that is repeated or that cancels.

use std::collections::HashMap;

use overdub_core::context::Outputs;
use overdub_core::op::{
    Activation, Binary, Chain, ComplexView, Dropout, LayerNorm, MatMul, Reduce, Split, View, apply,
};
use overdub_core::{Result, Size, size};

use super::pattern::{is_generated, is_private, number, scaled, transposed};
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

/// Returns a pass that merges views of views, drops arithmetic that changes nothing, and decomposes
/// the composites that are planned or fused better in parts.
pub fn simplify() -> impl Pass {
    Simplify
}

struct Simplify;

impl Pass for Simplify {
    fn applies_to(&self, node: Node<'_>) -> bool {
        Simpler::form_of(node).is_some()
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        let y = match Simpler::form_of(node) {
            None => return Ok(None),
            Some(Simpler::Parts) => return node.op().decompose(&new.inputs(node)),
            Some(Simpler::Same(x)) => new[x].clone(),
            Some(Simpler::Square(x)) => new[x].square()?,
            Some(Simpler::Reshape(x, shape)) => new[x].reshape(shape)?,
            Some(Simpler::Permute(x, axes)) => new[x].permute(axes)?,
            Some(Simpler::Reapply(inner, inputs)) => {
                let inputs = Vec::from_iter(inputs.iter().map(|&x| &new[x]));
                return inner.site().revisit(|| apply(inner.op(), &inputs)).map(Some);
            }
            Some(Simpler::SwappedProduct([a, b])) => {
                new[b].transpose(0, 1)?.matmul(&new[a].transpose(0, 1)?)?
            }
            Some(Simpler::ReduceAndReshape(op, x, shape)) => {
                apply(&op, &[&new[x]])?.one()?.reshape(shape)?
            }
            Some(Simpler::ReshapeAndTranspose(x, shape)) => {
                new[x].reshape(shape)?.transpose(-1, -2)?
            }
        };
        Ok(Some(y.into()))
    }
}

/// What an op can be replaced by.
enum Simpler<'a> {
    /// Its decomposition.
    Parts,
    Same(Value<'a>),
    Square(Value<'a>),
    Reshape(Value<'a>, &'a [Size]),
    Permute(Value<'a>, Vec<usize>),
    ReshapeAndTranspose(Value<'a>, Vec<Size>),
    ReduceAndReshape(Reduce, Value<'a>, &'a [Size]),
    /// `bᵀ × aᵀ`, given `[a, b]`.
    SwappedProduct([Value<'a>; 2]),
    /// An earlier op, on other inputs.
    Reapply(Node<'a>, Vec<Value<'a>>),
}

impl<'a> Simpler<'a> {
    fn form_of(node: Node<'a>) -> Option<Self> {
        let (op, y) = (node.op(), node.outputs().next()?);
        let is_slow = op.is::<Activation>() && !Chain::accepts(op);
        let is_loose = is_slow || op.is::<Dropout>();
        if op.is::<Split>() || (is_loose && !y.spec().dtype().is_half()) {
            return Some(Self::Parts);
        }
        Self::view(y)
            .or_else(|| Self::complex_round_trip(y))
            .or_else(|| Self::transposed_product(y))
            .or_else(|| Self::reduced_rows(y))
            .or_else(|| Self::between_reshapes(y))
            .or_else(|| Self::arithmetic(y))
    }

    fn view(y: Value<'a>) -> Option<Self> {
        let (op, [x]) = y.made_by::<View, 1>()?;
        match (op, x.made_by::<View, 1>()) {
            (View::Reshape { .. }, Some((View::Reshape { .. }, [source]))) => {
                Some(Self::Reshape(source, y.dims()))
            }
            // Exporters merge the leading axes for a transpose, and split them again after it.
            (View::Reshape { .. }, Some((View::Permute { .. }, _))) if !x.is_shaped_like(y) => {
                let (View::Reshape { .. }, [source]) = transposed(x)?.made_by()? else {
                    return None;
                };
                let (leading, &[rows, columns]) = y.dims().split_last_chunk()?;
                let keeps_matrices =
                    size::are_same(&x.dims()[x.dims().len() - 2..], &[rows, columns]);
                let shape = [leading, &[columns, rows]].concat();
                keeps_matrices.then_some(Self::ReshapeAndTranspose(source, shape))
            }
            (View::Permute { axes, .. }, Some((View::Permute { axes: first, .. }, [source]))) => {
                let axes = Vec::from_iter(axes.iter().map(|&axis| first[axis]));
                Some(if axes.is_sorted() {
                    Self::Same(source)
                } else {
                    Self::Permute(source, axes)
                })
            }
            (View::Permute { axes, .. }, _) => axes.is_sorted().then_some(Self::Same(x)),
            (View::Slice { .. } | View::Reshape { .. } | View::Broadcast { .. }, _) => {
                x.is_shaped_like(y).then_some(Self::Same(x))
            }
            _ => None,
        }
    }

    /// Two views in a row between complex numbers and their parts undo each other.
    fn complex_round_trip(y: Value<'a>) -> Option<Self> {
        let (_, [x]) = y.made_by::<ComplexView, 1>()?;
        x.made_by::<ComplexView, 1>().map(|(_, [source])| Self::Same(source))
    }

    /// A linear layer's weight gradient is the transpose of a product. A GPU must have it in the
    /// weight's own layout, to update the weight at full speed.
    fn transposed_product(y: Value<'a>) -> Option<Self> {
        let product =
            transposed(y).filter(|&product| y.dims().len() == 2 && is_private(product))?;
        let (&MatMul::PLAIN, factors) = product.made_by()? else { return None };
        is_generated(y.maker()?).then_some(Self::SwappedProduct(factors))
    }

    /// A linear layer's bias gradient sums the rows of a reshaped tensor. Without the reshape, a GPU can
    /// sum them in the kernel that computes them.
    fn reduced_rows(y: Value<'a>) -> Option<Self> {
        let (op, [rows]) = y.made_by::<Reduce, 1>()?;
        let ((View::Reshape { .. }, [x]), [_, width]) = (rows.made_by()?, rows.dims()) else {
            return None;
        };
        let (last, leading) = x.dims().split_last()?;
        let mut whole = op.clone();
        whole.axes = (0..leading.len()).collect();
        let fits =
            op.axes == [0] && last.is(*width) && leading.len() > 1 && is_generated(y.maker()?);
        fits.then_some(Self::ReduceAndReshape(whole, x, y.dims()))
    }

    /// Removes a pair of reshapes around an element-wise or row-wise op, which needs neither. Such
    /// pairs are common between two matrix products, because those take matrices.
    fn between_reshapes(y: Value<'a>) -> Option<Self> {
        let (View::Reshape { .. }, [reshaped]) = y.made_by()? else { return None };
        let inner = reshaped.maker().filter(|_| is_private(reshaped))?;
        let source = |x: Value<'a>| match x.made_by()? {
            (View::Reshape { .. }, [source]) if source.is_shaped_like(y) => {
                x.is_shaped_like(reshaped).then_some(source)
            }
            _ => None,
        };
        let inputs = match inner.matching::<LayerNorm, 3>() {
            Some((_, [x, weight, bias])) if y.dims().last()?.is(*x.dims().last()?) => {
                vec![source(x)?, weight, bias]
            }
            _ if Chain::accepts(inner.op()) || inner.op().is::<Chain>() => {
                inner.inputs().map(source).collect::<Option<_>>()?
            }
            _ => return None,
        };
        Some(Self::Reapply(inner, inputs))
    }

    fn arithmetic(y: Value<'a>) -> Option<Self> {
        match y.made_by()? {
            (Binary::Pow, [x, power]) if number(power) == Some(2.0) && x.is_shaped_like(y) => {
                Some(Self::Square(x))
            }
            _ => scaled(y).filter(|&(_, factor)| factor == 1.0).map(|(x, _)| Self::Same(x)),
        }
    }
}
