//! Fusing a depthwise convolution with the 1×1 convolutions around it, for the CPU.

use overdub_core::context::Outputs;
use overdub_core::op::{Convolution, Fused, Separable, apply};
use overdub_core::{DType, Device, Result};

use super::pattern::is_private;
use crate::{Node, Pass, Value, Values};

pub(super) fn fuse_separable() -> impl Pass {
    FuseSeparable
}

struct FuseSeparable;

/// A convolution whose weights are constant, and so stay packed.
#[derive(Clone, Copy)]
struct Layer<'a> {
    node: Node<'a>,
    op: &'a Fused,
    input: Value<'a>,
}

impl<'a> Layer<'a> {
    fn of(node: Node<'a>) -> Option<Self> {
        let op = node.op().downcast_ref::<Fused>().filter(|op| op.convolution().is_some())?;
        let (input, weights) = (node.inputs().next()?, node.inputs().nth(1)?.constant()?);
        let fits = weights.dtype() == DType::F32 && *weights.device() == Device::cpu();
        fits.then_some(Self { node, op, input })
    }

    /// The layer that makes this one's input, if nothing else reads that and it adds no residual.
    fn before(self) -> Option<Self> {
        Self::of(self.input.maker().filter(|_| is_private(self.input))?)
            .filter(|layer| !layer.has_residual())
    }

    fn has_residual(self) -> bool {
        self.op.epilogue().terms(&Vec::from_iter(self.node.inputs()))[1].is_some()
    }

    fn is_depthwise(self) -> bool {
        let is_it = |op: &Convolution| op.weight[..2] == [op.options.group_count(), 1];
        self.op.convolution().is_some_and(is_it) && !self.has_residual()
    }

    fn is_pointwise(self) -> bool {
        self.op.convolution().is_some_and(Convolution::is_pointwise)
    }
}

/// Matches a block that ends at this node.
fn block(node: Node<'_>) -> Option<[Option<Layer<'_>>; 3]> {
    let last = Layer::of(node)?;
    let (depthwise, project) = match last.is_depthwise() {
        true => (last, None),
        false => {
            (last.before().filter(|layer| layer.is_depthwise() && last.is_pointwise())?, Some(last))
        }
    };
    // A 1×1 layer between two depthwise ones is the projection of the first.
    let is_free = |layer: &Layer<'_>| {
        layer.is_pointwise() && !layer.before().is_some_and(Layer::is_depthwise)
    };
    Some([depthwise.before().filter(is_free), Some(depthwise), project])
}

impl Pass for FuseSeparable {
    fn applies_to(&self, node: Node<'_>) -> bool {
        block(node).is_some()
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        let Some(layers @ [expand, Some(depthwise), project]) = block(node) else {
            return Ok(None);
        };
        let others = layers.iter().flatten().flat_map(|layer| layer.node.inputs().skip(1));
        let inputs = [expand.unwrap_or(depthwise).input].into_iter().chain(others);
        let [expand, project] = [expand, project].map(|layer| Some(layer?.op.clone()));
        let op = Separable::new(expand, depthwise.op.clone(), project);
        apply(&op, &Vec::from_iter(inputs.map(|value| &new[value]))).map(Some)
    }
}
