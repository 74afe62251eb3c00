//! An ONNX graph that is being written: its ports, names, constants and nodes.

use std::collections::{HashMap, HashSet};

use overdub_core::context::{Identity, without_contexts};
use overdub_core::{DType, Error, ErrorKind, Result, Scalar, Size, Tensor, ensure};
use overdub_graph::{Graph, Node, Value};

use super::sizes::Sizes;
use crate::proto::{self, kind};
use crate::tensor::{self, signed};

/// A graph whose initialisers are still tensors.
#[derive(Default)]
pub(super) struct Draft {
    pub(super) graph: proto::Graph,
    pub(super) constants: Vec<(String, Tensor)>,
    taken: HashSet<String>,
    /// The ONNX name of each value of the graph that is being written, by the value's index.
    pub(super) names: HashMap<usize, String>,
    pub(super) sizes: Sizes,
    /// The names that weights should get. The next field has the names that constants have been
    /// given so far.
    weight_names: HashMap<Identity, String>,
    constant_names: HashMap<Identity, String>,
    /// The names that some node reads.
    read: HashSet<String>,
}

/// An attribute's value.
pub(super) enum Setting {
    Int(i64),
    Float(f64),
    Ints(Vec<i64>),
    Text(&'static str),
    Texts(&'static [&'static str]),
    Graph(proto::Graph),
}

pub(super) type Settings = Vec<(&'static str, Setting)>;

/// Returns the ONNX name of the input or output at this field path.
pub(super) fn port_name(role: &str, path: &str) -> String {
    match path.chars().next() {
        None => role.to_owned(),
        Some(first) if first.is_ascii_digit() => format!("{role}_{path}"),
        Some(_) => path.to_owned(),
    }
}

/// Describes a value's name, type and shape. A size that varies gets a name if it is one of
/// `symbols`. Complex numbers are reals with a last axis of size 2, as ONNX's `DFT` has them.
pub(super) fn value_info(
    name: &str,
    dtype: DType,
    dims: &[Size],
    symbols: &[(Size, String)],
) -> proto::ValueInfo {
    let parts = dtype.is_complex().then_some(Size::from(2));
    let dims = dims.iter().chain(&parts).map(|size| proto::Dimension {
        size: size.constant(),
        name: symbols.iter().find(|(symbol, _)| symbol.is(*size)).map(|(_, name)| name.clone()),
    });
    let shape = Some(proto::Shape { dims: dims.collect() });
    let tensor = Some(proto::TensorType { data_type: tensor::code(dtype.real()), shape });
    proto::ValueInfo { name: name.to_owned(), kind: Some(proto::Type { tensor }) }
}

impl Draft {
    pub(super) fn of(
        graph: &Graph,
        weights: &HashMap<Identity, String>,
        symbols: &[(Size, String)],
    ) -> Result<Self> {
        let mut draft = Self { weight_names: weights.clone(), ..Self::default() };
        draft.graph.name = "main".into();
        let mut port = |role: &str, (path, value): (&str, Value<'_>)| {
            value_info(
                &draft.unique(&port_name(role, path)),
                value.spec().dtype(),
                value.dims(),
                symbols,
            )
        };
        let inputs = Vec::from_iter(graph.inputs().map(|input| port("input", input)));
        let outputs = Vec::from_iter(graph.outputs().map(|output| port("output", output)));
        for (port, (_, value)) in inputs.iter().zip(graph.inputs()) {
            draft.define(value, port.name.clone());
        }
        draft.nodes(graph)?;
        for (port, (_, value)) in outputs.iter().zip(graph.outputs()) {
            draft.add("Identity", &[&draft.name(value)?], vec![]);
            draft.rename_last(&port.name);
        }
        (draft.graph.inputs, draft.graph.outputs) = (inputs, outputs);
        draft.constants.retain(|(name, _)| draft.read.contains(name));
        Ok(draft)
    }

    /// Writes the constants and the ops of a graph whose inputs have names.
    pub(super) fn nodes(&mut self, graph: &Graph) -> Result<()> {
        let read =
            graph.nodes().flat_map(Node::inputs).chain(graph.outputs().map(|(_, value)| value));
        for (value, tensor) in read.filter_map(|value| Some((value, value.constant()?))) {
            let Some(identity) = tensor.identity() else { continue };
            if !self.constant_names.contains_key(&identity) {
                let wanted =
                    self.weight_names.get(&identity).map_or("constant", |path| path).to_owned();
                let reals = match tensor.dtype().is_complex() {
                    true => without_contexts(|| tensor.view_as_real())?,
                    false => tensor.clone(),
                };
                let name = self.constant(&wanted, reals);
                self.constant_names.insert(identity.clone(), name);
            }
            self.names.insert(value.index(), self.constant_names[&identity].clone());
        }
        for node in graph.nodes() {
            let (name, line) = (node.op().name(), node.site().location());
            let advice = "export it outside `training`, and with no random numbers";
            ensure!(
                !node.op().is_effect(),
                Unsupported,
                "ONNX can't hold the effect {name}, at {line}; {advice}"
            );
            for (value, name) in node.outputs().zip(self.node(node)?) {
                self.define(value, name);
            }
        }
        Ok(())
    }

    fn define(&mut self, value: Value<'_>, name: String) {
        self.sizes.offer(&name, value.dims());
        self.names.insert(value.index(), name);
    }

    pub(super) fn unique(&mut self, wanted: &str) -> String {
        let numbered = (self.taken.len()..).map(|number| format!("{wanted}_{number}"));
        let name =
            [wanted.to_owned()].into_iter().chain(numbered).find(|name| !self.taken.contains(name));
        let name = name.unwrap_or_default();
        self.taken.insert(name.clone());
        name
    }

    pub(super) fn name(&self, value: Value<'_>) -> Result<String> {
        let message =
            "it uses a tensor that is being differentiated or captured; export it outside that";
        self.names
            .get(&value.index())
            .cloned()
            .ok_or_else(|| Error::new(ErrorKind::Context, message))
    }

    pub(super) fn constant(&mut self, name: &str, tensor: Tensor) -> String {
        let name = self.unique(name);
        self.constants.push((name.clone(), tensor));
        name
    }

    pub(super) fn ints(&mut self, sizes: &[usize]) -> Result<String> {
        Ok(self.constant("sizes", tensor::ints(signed(sizes))?))
    }

    pub(super) fn scalar(&mut self, value: impl Into<Scalar>, dtype: DType) -> Result<String> {
        Ok(self.constant("scalar", Tensor::full([], value, dtype)?))
    }

    /// Adds a node, and returns the name of its output.
    pub(super) fn add(&mut self, op_type: &str, inputs: &[&String], settings: Settings) -> String {
        self.add_with_outputs(op_type, inputs, settings, 1).remove(0)
    }

    /// Adds a node, and returns the names of its outputs.
    pub(super) fn add_with_outputs(
        &mut self,
        op_type: &str,
        inputs: &[&String],
        settings: Settings,
        count: usize,
    ) -> Vec<String> {
        let attribute = |(name, setting): (&str, Setting)| {
            let blank = proto::Attribute { name: name.into(), ..Default::default() };
            match setting {
                Setting::Int(value) => {
                    proto::Attribute { kind: kind::INT, int: Some(value), ..blank }
                }
                Setting::Float(value) => {
                    proto::Attribute { kind: kind::FLOAT, float: Some(value as f32), ..blank }
                }
                Setting::Ints(ints) => proto::Attribute { kind: kind::INTS, ints, ..blank },
                Setting::Text(text) => {
                    proto::Attribute { kind: kind::STRING, string: Some(text.into()), ..blank }
                }
                Setting::Texts(texts) => {
                    let strings = texts.iter().map(|&text| text.into()).collect();
                    proto::Attribute { kind: kind::STRINGS, strings, ..blank }
                }
                Setting::Graph(graph) => {
                    proto::Attribute { kind: kind::GRAPH, graph: Some(graph.into()), ..blank }
                }
            }
        };
        self.read.extend(inputs.iter().map(|&name| name.clone()));
        let outputs = Vec::from_iter((0..count).map(|_| self.unique(&op_type.to_lowercase())));
        self.graph.nodes.push(proto::Node {
            inputs: inputs.iter().map(|&name| name.clone()).collect(),
            outputs: outputs.clone(),
            name: outputs.first().cloned().unwrap_or_default(),
            op_type: op_type.into(),
            attributes: settings.into_iter().map(attribute).collect(),
            ..Default::default()
        });
        outputs
    }

    /// Gives the output of the newest node this name.
    pub(super) fn rename_last(&mut self, name: &str) {
        self.graph
            .nodes
            .last_mut()
            .into_iter()
            .for_each(|node| node.outputs = vec![name.to_owned()]);
    }
}
