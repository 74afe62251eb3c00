//! Running a 16-bit model in `f32` on the CPU, with only its weights left narrow.
//!
//! The CPU computes in `f32` anyway, so rounding between ops only costs time, and keeps them from
//! being fused. Casts that the program asked for, and its results, are still rounded.

use std::collections::HashMap;

use overdub_core::context::Outputs;
use overdub_core::op::*;
use overdub_core::{DType, Device, Result, Tensor};

use crate::{Graph, Node, Pass, Value, Values};

pub(super) fn promote_halves() -> impl Pass {
    Promote { has_weights: false, wide: HashMap::new() }
}

struct Promote {
    /// Whether some product has constant 16-bit weights. A graph without any is likely to be a
    /// training step, whose activations would take twice the memory.
    has_weights: bool,
    /// The `f32` form, in the new graph, of each 16-bit value that has been computed as one.
    wide: HashMap<usize, Tensor>,
}

fn is_half(value: Value<'_>) -> bool {
    value.spec().dtype().is_half() && *value.spec().device() == Device::cpu()
}

fn is_product(op: &dyn Op) -> bool {
    op.is::<MatMul>() || op.is::<Fused>() || op.is::<Convolution>()
}

impl Promote {
    /// Whether the op does the same on `f32`s, and wouldn't be better off reading 16 bits.
    fn suits(&self, node: Node<'_>) -> bool {
        macro_rules! is_any {
            ($($op:ty),*) => { $(node.op().is::<$op>())||* };
        }
        let is_wide = |index: usize| {
            let is_it = |x: Value<'_>| x.constant().is_some() || self.wide.contains_key(&x.index());
            node.inputs().nth(index).is_some_and(is_it)
        };
        if is_product(node.op()) || is_any!(Attention) {
            is_wide(1)
        } else if is_any!(View, Gather, Cast) {
            is_wide(0)
        } else if is_any!(Concat) {
            (0..node.inputs().len()).all(is_wide)
        } else {
            Chain::accepts(node.op())
                || is_any!(Activation, Reduce, Softmax, LayerNorm, Normalize, Pooling, Enlarge)
                || is_any!(Resample, RecurrentSteps)
        }
    }
}

impl Pass for Promote {
    fn prepare(&mut self, graph: &Graph) {
        let is_weight = |value: Value<'_>| is_half(value) && value.constant().is_some();
        self.has_weights = graph
            .nodes()
            .any(|node| is_product(node.op()) && node.inputs().nth(1).is_some_and(is_weight));
    }

    fn applies_to(&self, _: Node<'_>) -> bool {
        self.has_weights
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        if !node.inputs().any(is_half) || !self.suits(node) {
            return Ok(None);
        }
        let widened = |x: Value<'_>| {
            self.wide.get(&x.index()).map_or_else(|| new[x].promoted(), |x| Ok(x.clone()))
        };
        let inputs = node.inputs().map(widened).collect::<Result<Vec<_>>>()?;
        let is_bf16 = node.inputs().any(|x| x.spec().dtype() == DType::BF16);
        let rounding = with_precision(node.op(), Precision::Bf16).filter(|_| is_bf16);
        let results = apply(rounding.as_deref().unwrap_or(node.op()), &Vec::from_iter(&inputs))?;
        let narrowed = |(value, y): (Value<'_>, &Tensor)| {
            if is_half(value) && !y.dtype().is_half() {
                self.wide.insert(value.index(), y.clone());
            }
            y.cast(value.spec().dtype())
        };
        node.outputs().zip(results.iter()).map(narrowed).collect::<Result<_>>().map(Some)
    }
}
