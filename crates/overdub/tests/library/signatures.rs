//! The items of returned iterators, which rustdoc leaves out of some lines of `api/library.txt`.
//!
//! If one changes, this fails to compile.

use overdub::graph::{Graph, Node, Value};

fn yields<T>(_: impl Iterator<Item = T>) {}

const _: fn(&Graph, Node<'_>, Value<'_>) = |graph, node, value| {
    yields::<Node<'_>>(graph.nodes());
    yields::<(&str, Value<'_>)>(graph.inputs());
    yields::<(&str, Value<'_>)>(graph.outputs());
    yields::<(&str, Value<'_>)>(graph.updates());
    yields::<Value<'_>>(node.inputs());
    yields::<Value<'_>>(node.outputs());
    yields::<Node<'_>>(value.readers());
};

#[cfg(feature = "vision")]
const _: fn(&overdub::vision::Split) = |split| {
    yields::<overdub::vision::Example<'_>>(split.examples());
};
