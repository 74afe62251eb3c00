//! Fusing neighbouring element-wise ops into one pass over memory.

use overdub_core::context::Outputs;
use overdub_core::op::{Chain, Select, apply};
use overdub_core::{DType, Result};

use super::pattern::is_generated;
use crate::{Graph, Node, Pass, Value, Values};

/// The most ops in a chain, so that its inputs and intermediate values stay in cache.
const MAX_STEPS: usize = 32;

/// Returns a pass that fuses each single-result group of element-wise float ops into one op.
/// It leaves alone the ops of a device that generates kernels, which can fuse more.
pub fn fuse_chains() -> impl Pass {
    Chains(Vec::new())
}

/// For each node that ends a chain, the chain's nodes from the last to the first.
struct Chains(Vec<Vec<usize>>);

/// Returns the node's result and the type that it computes in, if it can be part of a chain.
fn step(node: Node<'_>) -> Option<(Value<'_>, DType)> {
    let numbers = node.inputs().nth(usize::from(node.op().is::<Select>()))?;
    let dtype = numbers.spec().dtype();
    let fits =
        Chain::accepts(node.op()) && dtype.is_float() && !dtype.is_half() && !is_generated(node);
    node.outputs().next().filter(|_| fits).map(|y| (y, dtype))
}

impl Pass for Chains {
    /// Going backwards, a node joins the chain that all its readers are in, or else starts one.
    fn prepare(&mut self, graph: &Graph) {
        let mut ends = vec![None; graph.nodes().len()];
        self.0 = vec![Vec::new(); ends.len()];
        for node in graph.nodes().rev() {
            let Some((y, dtype)) = step(node) else { continue };
            let shared =
                y.readers().map(|reader| ends[reader.index()]).reduce(|a, b| a.filter(|_| a == b));
            let fits = |&end: &usize| {
                let is_alike = |(last, last_dtype): (Value<'_>, _)| {
                    last.is_shaped_like(y) && last_dtype == dtype
                };
                !y.is_result()
                    && self.0[end].len() < MAX_STEPS
                    && step(graph.node(end)).is_some_and(is_alike)
            };
            let new_chain = (y.spec().dtype() == dtype).then_some(node.index());
            ends[node.index()] = shared.flatten().filter(fits).or(new_chain);
            ends[node.index()].inspect(|&end| self.0[end].push(node.index()));
        }
    }

    fn applies_to(&self, node: Node<'_>) -> bool {
        self.0[node.index()].len() > 1
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        if !self.applies_to(node) {
            return Ok(None);
        }
        let members =
            Vec::from_iter(self.0[node.index()].iter().rev().map(|&index| node.sibling(index)));
        let results = Vec::from_iter(members.iter().flat_map(|member| member.outputs()));
        let mut inputs = Vec::new();
        for value in members.iter().flat_map(|member| member.inputs()) {
            if !results.contains(&value) && !inputs.contains(&value) {
                inputs.push(value);
            }
        }
        let position = |value| inputs.iter().chain(&results).position(|&other| other == value);
        let chain = members.iter().try_fold(Chain::new(), |chain, member| {
            chain.then(member.op(), &Vec::from_iter(member.inputs().filter_map(position)))
        })?;
        apply(&chain, &Vec::from_iter(inputs.iter().map(|&value| &new[value]))).map(Some)
    }
}
