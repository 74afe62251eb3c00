//! Making each graph of a file stand alone: functions are inlined, and a subgraph gets an input for each value that it
//! reads from the graphs around it.

use std::collections::{BTreeSet, HashMap, HashSet};

use overdub_core::{Result, ensure};

use crate::operators::canonical_domain;
use crate::proto::{self, kind};

/// The attribute that tells a node with subgraphs how many of its last inputs are values that they
/// capture from outside.
pub(crate) const CAPTURED: &str = "overdub.captured";
/// These limits stop functions that call each other from expanding enormously, or for ever.
const MAX_DEPTH: usize = 64;
const MAX_INLINED_NODES: usize = 1 << 20;

fn subgraphs(node: &mut proto::Node) -> impl Iterator<Item = &mut proto::Graph> {
    node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_deref_mut())
}

/// Passes each subgraph the outer values that it reads, as extra inputs. Returns the names that
/// `graph` itself reads from outside.
pub(super) fn pass_captured_values(graph: &mut proto::Graph) -> BTreeSet<String> {
    for node in &mut graph.nodes {
        if subgraphs(node).next().is_none() {
            continue;
        }
        let captured = BTreeSet::from_iter(subgraphs(node).flat_map(pass_captured_values));
        for subgraph in subgraphs(node) {
            subgraph.inputs.extend(
                captured.iter().map(|name| proto::ValueInfo { name: name.clone(), kind: None }),
            );
        }
        let count = Some(captured.len() as i64);
        node.attributes.push(proto::Attribute {
            name: CAPTURED.into(),
            int: count,
            kind: kind::INT,
            ..Default::default()
        });
        node.inputs.extend(captured);
    }
    let given = graph
        .inputs
        .iter()
        .map(|input| &input.name)
        .chain(graph.initializers.iter().map(|x| &x.name));
    let defined =
        HashSet::<_>::from_iter(given.chain(graph.nodes.iter().flat_map(|node| &node.outputs)));
    let read = graph
        .nodes
        .iter()
        .flat_map(|node| &node.inputs)
        .chain(graph.outputs.iter().map(|output| &output.name));
    read.filter(|name| !name.is_empty() && !defined.contains(name)).cloned().collect()
}

/// Replaces each call of one of the model's own functions by that function's nodes.
pub(super) fn inline_functions(
    graph: &mut proto::Graph,
    functions: &[proto::Function],
) -> Result<()> {
    let functions = functions.iter().map(|function| {
        ((canonical_domain(&function.domain), &*function.name, &*function.overload), function)
    });
    Inliner { functions: functions.collect(), calls: 0, nodes: 0 }.inline(&mut graph.nodes, 0)
}

struct Inliner<'a> {
    /// The model's functions, by domain, name and overload.
    functions: HashMap<(&'a str, &'a str, &'a str), &'a proto::Function>,
    calls: usize,
    nodes: usize,
}

impl Inliner<'_> {
    fn inline(&mut self, nodes: &mut Vec<proto::Node>, depth: usize) -> Result<()> {
        ensure!(
            depth <= MAX_DEPTH,
            Format,
            "its functions and subgraphs nest more than {MAX_DEPTH} deep"
        );
        for mut node in std::mem::take(nodes) {
            self.nodes += usize::from(self.calls > 0);
            ensure!(
                self.nodes <= MAX_INLINED_NODES,
                Format,
                "its functions come to over {MAX_INLINED_NODES} nodes"
            );
            let key = (canonical_domain(&node.domain), &*node.op_type, &*node.overload);
            let Some(function) = self.functions.get(&key).copied() else {
                subgraphs(&mut node)
                    .try_for_each(|graph| self.inline(&mut graph.nodes, depth + 1))?;
                nodes.push(node);
                continue;
            };
            self.calls += 1;
            let mut body = FunctionCall { function, node: &node, number: self.calls }.nodes();
            self.inline(&mut body, depth + 1)?;
            nodes.append(&mut body);
        }
        Ok(())
    }
}

struct FunctionCall<'a> {
    function: &'a proto::Function,
    node: &'a proto::Node,
    /// A serial number that keeps the names of this call's values apart from all others.
    number: usize,
}

impl FunctionCall<'_> {
    fn nodes(&self) -> Vec<proto::Node> {
        let mut nodes = self.function.nodes.clone();
        nodes.iter_mut().for_each(|node| self.specialize(node));
        // A result may be one of the inputs, or be returned twice, so each gets its own `Identity`
        // node.
        for (result, output) in self
            .function
            .outputs
            .iter()
            .zip(&self.node.outputs)
            .filter(|(_, name)| !name.is_empty())
        {
            let (inputs, outputs) = (vec![self.renamed(result)], vec![output.clone()]);
            nodes.push(proto::Node {
                op_type: "Identity".into(),
                name: self.node.name.clone(),
                inputs,
                outputs,
                ..Default::default()
            });
        }
        nodes
    }

    fn renamed(&self, name: &String) -> String {
        match self.function.inputs.iter().position(|input| input == name) {
            Some(position) => self.node.inputs.get(position).cloned().unwrap_or_default(),
            None if name.is_empty() => String::new(),
            None => format!("{}#{}/{name}", self.function.name, self.number),
        }
    }

    fn specialize(&self, node: &mut proto::Node) {
        node.inputs.iter_mut().chain(&mut node.outputs).for_each(|name| *name = self.renamed(name));
        node.name = format!("{}/{}", self.node.name, node.name);
        for graph in subgraphs(node) {
            let ports =
                graph.inputs.iter_mut().chain(&mut graph.outputs).map(|port| &mut port.name);
            ports
                .chain(graph.initializers.iter_mut().map(|x| &mut x.name))
                .for_each(|name| *name = self.renamed(name));
            graph.nodes.iter_mut().for_each(|node| self.specialize(node));
        }
        // If an attribute refers to one that the call omits and that has no default, it is dropped.
        node.attributes.retain_mut(|attribute| {
            if attribute.reference.is_empty() {
                return true;
            }
            let mut given = self.node.attributes.iter().chain(&self.function.defaults);
            let Some(value) = given.find(|given| given.name == attribute.reference) else {
                return false;
            };
            *attribute = proto::Attribute { name: attribute.name.clone(), ..value.clone() };
            true
        });
    }
}
