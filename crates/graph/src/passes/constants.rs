//! Constant folding: evaluating ahead of time the ops that don't depend on the inputs.

use overdub_core::context::{Outputs, without_contexts};
use overdub_core::op::{Dequantize, Op, ReadState, WriteState, apply};
use overdub_core::{DType, Device, Narrow, Result, Tensor};

use super::pattern::widened;
use crate::graph::is_plain;
use crate::{Graph, Node, Pass, Value, Values};

/// The fewest weights that are worth keeping narrow.
const MIN_NARROW: usize = 1 << 12;

/// Runs every op that isn't an effect and whose inputs are all constants. On the CPU, weights that
/// are widened to `f32` from 16 or 8 bits stay [narrow](Tensor::narrowed).
pub fn fold_constants() -> impl Pass {
    FoldConstants { keeps_levels: false }
}

/// Like [`fold_constants`], but leaves 8-bit weights quantised, for integer products to take.
pub(super) fn fold_all_but_levels() -> impl Pass {
    FoldConstants { keeps_levels: true }
}

struct FoldConstants {
    keeps_levels: bool,
}

impl FoldConstants {
    /// Whether the node may be folded, once its inputs are known.
    fn takes(&self, node: Node<'_>) -> bool {
        let is_of_bytes =
            |(_, [levels, ..]): (&Dequantize, [Value<'_>; 3])| levels.spec().dtype().size() == 1;
        let is_kept = self.keeps_levels && node.matching().is_some_and(is_of_bytes);
        !node.op().is_effect() && !node.data().has_formulas && !is_kept
    }
}

impl Pass for FoldConstants {
    fn applies_to(&self, node: Node<'_>) -> bool {
        self.takes(node) && node.inputs().all(|x| x.constant().is_some())
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        if !self.takes(node) || !node.inputs().all(|x| is_plain(&new[x])) {
            return Ok(None);
        }
        let inputs = new.inputs(node);
        without_contexts(|| match narrowly(node, &inputs)? {
            Some(weights) => Ok(Some(weights.into())),
            None => apply(node.op(), &inputs).map(Some),
        })
    }
}

/// Returns the node's result as a narrow tensor, if it widens weights on the CPU.
fn narrowly(node: Node<'_>, inputs: &[&Tensor]) -> Result<Option<Tensor>> {
    let is_weights = |x: &Tensor| {
        x.rank() >= 2 && x.storage().len() >= MIN_NARROW && *x.device() == Device::cpu()
    };
    match *inputs {
        [x] if widened(node).is_some() && is_weights(x) => {
            x.narrowed(if x.dtype() == DType::F16 { Narrow::F16 } else { Narrow::BF16 }).map(Some)
        }
        [levels, scale, zero] if node.op().is::<Dequantize>() && is_weights(levels) => {
            Dequantize::narrowly([levels, scale, zero])
        }
        _ => Ok(None),
    }
}

fn read(state: &ReadState) -> Result<Tensor> {
    without_contexts(|| apply(state, &[]))?.one()
}

impl Graph {
    /// Returns the graph with the running state that it reads turned into constants, unless it also
    /// writes running state. Running the frozen graph after that state has changed is an error.
    pub fn frozen(&self) -> Result<Self> {
        let uses = |is_it: fn(&dyn Op) -> bool| self.nodes().any(|node| is_it(node.op()));
        if uses(<dyn Op>::is::<WriteState>) || !uses(<dyn Op>::is::<ReadState>) {
            return Ok(self.clone());
        }
        let mut assumptions = self.assumptions.clone();
        let graph = self.rewritten(|node: Node<'_>, _: &Values| {
            let Some((state, [])) = node.matching::<ReadState, 0>() else { return Ok(None) };
            let value = read(state)?;
            assumptions.push((state.clone(), value.identity()));
            Ok(Some(value.into()))
        })?;
        Ok(Self { assumptions, ..graph })
    }

    pub(crate) fn is_up_to_date(&self) -> Result<bool> {
        let mut all = self.assumptions.iter();
        all.try_fold(true, |holds, (state, assumed)| {
            Ok(holds && read(state)?.identity() == *assumed)
        })
    }
}
