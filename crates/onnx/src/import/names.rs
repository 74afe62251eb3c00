//! The names of a graph's values, and the order that its nodes can run in.

use std::collections::{BTreeSet, HashMap};

use overdub_core::{Result, ensure};

use crate::{malformed, proto};

/// Maps each value's name to its number, and to the node that makes it. The initialisers are
/// numbered first.
pub(super) struct Names<'a>(HashMap<&'a str, (usize, Option<usize>)>);

impl<'a> Names<'a> {
    pub(super) fn of(graph: &'a proto::Graph) -> Result<Self> {
        let mut names = HashMap::new();
        let stored = BTreeSet::from_iter(graph.initializers.iter().map(|tensor| &tensor.name));
        let inputs =
            graph.inputs.iter().map(|input| &input.name).filter(|name| !stored.contains(name));
        let given = graph
            .initializers
            .iter()
            .map(|tensor| &tensor.name)
            .chain(inputs)
            .map(|name| (name, None));
        let made = graph.nodes.iter().enumerate().flat_map(|(index, node)| {
            node.outputs.iter().filter(|name| !name.is_empty()).map(move |name| (name, Some(index)))
        });
        for (value, (name, maker)) in given.chain(made).enumerate() {
            ensure!(
                names.insert(name.as_str(), (value, maker)).is_none(),
                Format,
                "it defines `{name}` twice"
            );
        }
        Ok(Self(names))
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn find(&self, name: &str) -> Result<usize> {
        let value = self.0.get(name).map(|&(value, _)| value);
        value.ok_or_else(|| malformed(format!("it uses `{name}`, which nothing defines")))
    }

    pub(super) fn find_all(&self, names: &[String]) -> Result<Vec<Option<usize>>> {
        names.iter().map(|name| (!name.is_empty()).then(|| self.find(name)).transpose()).collect()
    }

    /// Returns the nodes in topological order, keeping the file's order where possible.
    pub(super) fn order(&self, graph: &proto::Graph) -> Result<Vec<usize>> {
        let (mut waiting, mut readers) =
            (vec![0; graph.nodes.len()], vec![Vec::new(); graph.nodes.len()]);
        for (index, node) in graph.nodes.iter().enumerate() {
            for maker in node.inputs.iter().filter_map(|name| self.0.get(name.as_str())?.1) {
                waiting[index] += 1;
                readers[maker].push(index);
            }
        }
        let (mut ready, mut order) = (
            BTreeSet::from_iter((0..waiting.len()).filter(|&node| waiting[node] == 0)),
            Vec::new(),
        );
        while let Some(node) = ready.pop_first() {
            order.push(node);
            for &reader in &readers[node] {
                waiting[reader] -= 1;
                ready.extend((waiting[reader] == 0).then_some(reader));
            }
        }
        match waiting.iter().position(|&count| count > 0).map(|stuck| &graph.nodes[stuck]) {
            Some(stuck) => Err(malformed(format!(
                "its nodes form a cycle, at or before the {} that makes {:?}",
                stuck.op_type, stuck.outputs
            ))),
            None => Ok(order),
        }
    }
}
