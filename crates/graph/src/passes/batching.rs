//! Running the same element-wise op on many weights in one launch, for a device that generates kernels.
//!
//! Such ops are at a graph's two ends: they prepare weights that are among its inputs, or update
//! those among its results. So the first kind all move to the start, and the second to the end.

use std::cmp::Reverse;
use std::collections::HashMap;

use overdub_core::Result;
use overdub_core::op::ForEach;

use super::fusion::is_elementwise;
use super::pattern::is_generated;
use crate::rewrite::Rewriter;
use crate::{Graph, Node, Value};

/// The most ops in a row that move to the end, as an update and then an average of its result do.
/// Moving a long row, such as a sum over time steps, would keep all of its inputs alive.
const MAX_HEIGHT: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Stage {
    Start,
    /// It stays at this index.
    Middle(usize),
    /// The number is the most ops between it and a result.
    End(Reverse<usize>),
}

/// Whether every input has the results' shape, or is one number.
fn is_batchable(node: Node<'_>) -> bool {
    let is_plain =
        |x: Value<'_>| x.dims().is_empty() || node.outputs().all(|y| y.is_shaped_like(x));
    is_generated(node) && is_elementwise(node.op()) && node.inputs().all(is_plain)
}

fn stages(graph: &Graph) -> Vec<Stage> {
    let mut stages = Vec::from_iter((0..graph.nodes().len()).map(Stage::Middle));
    for node in graph.nodes().rev().filter(|&node| is_batchable(node)) {
        let mut readers = node.outputs().flat_map(Value::readers);
        let height = readers.try_fold(0, |height, reader| match stages[reader.index()] {
            Stage::End(Reverse(below)) if below < MAX_HEIGHT => Some(height.max(below + 1)),
            _ => None,
        });
        // An op that works in place must come after the other readers of what it overwrites.
        let can_start = node.op().donated() == 0 && node.inputs().all(|x| x.maker().is_none());
        stages[node.index()] = match height {
            Some(height) => Stage::End(Reverse(height)),
            None if can_start => Stage::Start,
            None => continue,
        };
    }
    stages
}

fn emit(rewriter: &mut Rewriter<'_>, nodes: &[Node<'_>]) -> Result<()> {
    if let [node] = *nodes {
        return rewriter.copy(node);
    }
    let op = ForEach::new(nodes[0].op(), nodes.len());
    let members = Vec::from_iter(nodes.iter().map(|node| Vec::from_iter(node.inputs())));
    let outputs = Vec::from_iter(nodes.iter().flat_map(|node| node.outputs()));
    rewriter.add(nodes[0], &op, &op.arrange(&members), &outputs)
}

/// Returns the graph with the like ops at each end as one [`ForEach`].
pub(super) fn batched(graph: &Graph) -> Result<Graph> {
    let (stages, mut batches, mut places) = (stages(graph), Vec::new(), HashMap::new());
    for node in graph.nodes() {
        let stage = stages[node.index()];
        let signature = node.op().signature().filter(|_| !matches!(stage, Stage::Middle(_)));
        let device = node.outputs().next().map(|y| y.spec().device());
        let key = (stage, signature.ok_or(node.index()), device, node.inputs().len());
        let place = *places.entry(key).or_insert(batches.len());
        batches.resize(batches.len().max(place + 1), Vec::new());
        batches[place].push(node);
    }
    batches.sort_by_key(|nodes: &Vec<Node<'_>>| stages[nodes[0].index()]);
    graph.recaptured(&batches, |rewriter, nodes| emit(rewriter, nodes))
}
