//! Constant folding: evaluating ahead of time the ops that don't depend on the inputs.

use overdub_core::context::{Outputs, without_contexts};
use overdub_core::op::{Op, ReadState, WriteState, apply};
use overdub_core::{Result, Tensor};

use crate::graph::is_plain;
use crate::{Graph, Node, Pass, Values};

/// Runs every op that isn't an effect and whose inputs are all constants.
pub fn fold_constants() -> impl Pass {
    FoldConstants
}

struct FoldConstants;

/// Whether its results depend on nothing but its inputs.
fn is_pure(node: Node<'_>) -> bool {
    !node.op().is_effect() && !node.data().has_formulas
}

impl Pass for FoldConstants {
    fn applies_to(&self, node: Node<'_>) -> bool {
        is_pure(node) && node.inputs().all(|x| x.constant().is_some())
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        let is_known = is_pure(node) && node.inputs().all(|x| is_plain(&new[x]));
        is_known.then(|| without_contexts(|| apply(node.op(), &new.inputs(node)))).transpose()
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
