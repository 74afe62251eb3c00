//! Buffer donation: finding the inputs that an op may overwrite with its results.

use std::collections::HashMap;

use crate::{Graph, Value};

#[derive(Default)]
pub(super) struct Donations {
    /// For each node, whether each of its leading inputs is donated. The list ends at the last node
    /// that accepts donations.
    by_node: Vec<Vec<bool>>,
    /// For each donated value, the result that takes over its memory.
    successors: HashMap<usize, usize>,
}

impl Donations {
    /// Returns whether each of a node's leading inputs is donated. The slice is empty if its op
    /// accepts no donations.
    pub(super) fn of(&self, node: usize) -> &[bool] {
        self.by_node.get(node).map_or(&[], Vec::as_slice)
    }

    /// Finds the donations of a graph, assuming that its nodes run in their recorded order.
    pub(super) fn find(graph: &Graph) -> Self {
        let mut donations = Self::default();
        // A run that fails a data-dependent guard is restarted, so its inputs must stay intact.
        if graph.guards.iter().any(|guard| guard.formula().depends_on_values() && !guard.is_check())
        {
            return donations;
        }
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
                donations.successors.insert(old.index(), new.index());
            }
            donations.by_node.resize(node.index(), Vec::new());
            donations.by_node.push(can_donate);
        }
        donations
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_node.is_empty()
    }

    /// Returns the values that take over this one's memory, earliest first.
    pub(super) fn successors(&self, value: usize) -> impl Iterator<Item = usize> {
        let next = |value: &usize| self.successors.get(value).copied();
        std::iter::successors(next(&value), next)
    }
}
