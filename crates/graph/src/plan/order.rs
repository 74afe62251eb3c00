//! Ordering the ops so that little memory is in use at once.

use std::collections::BTreeSet;

use super::buffers::Footprint;
use crate::{Graph, Node};

/// Which nodes must run before which. Effects keep their order.
pub(super) struct Dependencies {
    pub(super) before: Vec<Vec<usize>>,
    pub(super) after: Vec<Vec<usize>>,
}

impl Dependencies {
    pub(super) fn of(graph: &Graph) -> Self {
        let (mut before, mut after, mut last_effect) =
            (Vec::new(), vec![Vec::new(); graph.nodes.len()], None);
        for node in graph.nodes() {
            let effect = node.op().is_effect().then(|| last_effect.replace(node.index())).flatten();
            let makers = node.inputs().filter_map(|value| value.maker()).map(Node::index);
            let needed = Vec::from_iter(BTreeSet::from_iter(makers.chain(effect)));
            needed.iter().for_each(|&earlier| after[earlier].push(node.index()));
            before.push(needed);
        }
        Self { before, after }
    }

    /// Returns each node's position in depth-first order, which finishes one result before the
    /// next.
    fn depth_first(&self) -> Vec<usize> {
        let (mut positions, mut next) = (vec![None; self.before.len()], 0..);
        let ends = (0..self.after.len()).filter(|&node| self.after[node].is_empty());
        let mut stack = Vec::from_iter(ends.rev().map(|node| (node, 0)));
        while let Some((node, visited)) = stack.pop() {
            match self.before[node].get(visited) {
                _ if positions[node].is_some() => {}
                Some(&earlier) => stack.extend([(node, visited + 1), (earlier, 0)]),
                None => positions[node] = next.next(),
            }
        }
        positions.into_iter().flatten().collect()
    }
}

/// Returns the order with the lowest peak memory among a few candidates. The recorded order is one
/// of them, so the result is never worse than that.
pub(super) fn leanest(
    graph: &Graph,
    dependencies: &Dependencies,
    footprint: &Footprint,
) -> Vec<usize> {
    let written = Vec::from_iter(0..graph.nodes.len());
    let improved = [&written, &dependencies.depth_first()]
        .map(|ranks| freeing_first(graph, dependencies, footprint, ranks));
    let best = [written]
        .into_iter()
        .chain(improved)
        .min_by_key(|order| footprint.peak(graph, &positions(order)));
    best.unwrap_or_default()
}

/// Where each node stands in an order.
pub(super) fn positions(order: &[usize]) -> Vec<usize> {
    let mut positions = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &node)| positions[node] = position);
    positions
}

/// Orders the nodes by `ranks`, but runs a node as early as possible if it frees at least as much
/// as it allocates.
fn freeing_first(
    graph: &Graph,
    dependencies: &Dependencies,
    footprint: &Footprint,
    ranks: &[usize],
) -> Vec<usize> {
    let Footprint { owners, bytes, escapes } = footprint;
    let mut readers = vec![BTreeSet::new(); owners.len()];
    for node in graph.nodes() {
        node.inputs().for_each(|value| _ = readers[owners[value.index()]].insert(node.index()));
    }
    let mut growth = Vec::from_iter(
        graph.nodes().map(|node| node.outputs().map(|y| bytes[y.index()] as i128).sum::<i128>()),
    );
    // The node that would free an owner's memory, once only one is left to read it.
    let last_reader = |readers: &BTreeSet<usize>, owner: usize| {
        readers.first().copied().filter(|_| readers.len() == 1 && !escapes[owner])
    };
    for (owner, readers) in readers.iter().enumerate() {
        last_reader(readers, owner).inspect(|&node| growth[node] -= bytes[owner] as i128);
    }

    let key = |node: usize, growth: &[i128]| (growth[node] > 0, ranks[node], node);
    let mut waiting = Vec::from_iter(dependencies.before.iter().map(Vec::len));
    let mut ready = BTreeSet::from_iter(
        (0..ranks.len()).filter(|&node| waiting[node] == 0).map(|node| key(node, &growth)),
    );
    let mut order = Vec::new();
    while let Some((.., node)) = ready.pop_first() {
        order.push(node);
        for owner in graph.node(node).inputs().map(|value| owners[value.index()]) {
            if readers[owner].remove(&node)
                && let Some(last) = last_reader(&readers[owner], owner)
            {
                let is_ready = ready.remove(&key(last, &growth));
                growth[last] -= bytes[owner] as i128;
                ready.extend(is_ready.then(|| key(last, &growth)));
            }
        }
        for &later in &dependencies.after[node] {
            waiting[later] -= 1;
            ready.extend((waiting[later] == 0).then(|| key(later, &growth)));
        }
    }
    order
}
