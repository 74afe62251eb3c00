//! Which inputs of an op can be given up, for it to write its results there.

use std::collections::HashMap;

use crate::{Graph, Value};

#[derive(Default)]
pub(super) struct Donations {
    /// For each node up to the last that takes a donation, whether each of its first inputs is given up.
    by_node: Vec<Vec<bool>>,
    /// Values that have taken over the memory of one of the graph's inputs, with its position, from the earliest.
    successors: Vec<(usize, usize)>,
}

impl Donations {
    /// Whether each of a node's first inputs is given up. There are none if its op takes no donation.
    pub(super) fn of(&self, node: usize) -> &[bool] {
        self.by_node.get(node).map_or(&[], Vec::as_slice)
    }

    /// For a graph that runs in the order that it was written.
    pub(super) fn find(graph: &Graph) -> Self {
        let mut donations = Self::default();
        // A run that breaks such a guard starts afresh, and so needs its inputs.
        if graph.guards.iter().any(|guard| guard.formula().depends_on_values() && !guard.is_check())
        {
            return donations;
        }
        let mut positions =
            HashMap::<_, _>::from_iter(graph.inputs().map(|(_, value)| value.index()).zip(0..));
        for node in graph.nodes().filter(|node| node.op().donated() > 0) {
            let is_last_use = |value: Value<'_>| {
                !value.is_result()
                    && value.readers().filter(|reader| reader.index() >= node.index()).count() == 1
            };
            let can_donate =
                Vec::from_iter(node.inputs().take(node.op().donated()).map(is_last_use));
            for ((old, new), _) in
                node.inputs().zip(node.outputs()).zip(&can_donate).filter(|(_, can)| **can)
            {
                if let Some(position) = positions.remove(&old.index()) {
                    positions.insert(new.index(), position);
                    donations.successors.push((new.index(), position));
                }
            }
            donations.by_node.resize(node.index(), Vec::new());
            donations.by_node.push(can_donate);
        }
        donations
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_node.is_empty()
    }

    /// Each value that stands for an input once that has been given up, with the input's position.
    pub(super) fn successors(&self) -> &[(usize, usize)] {
        &self.successors
    }
}
