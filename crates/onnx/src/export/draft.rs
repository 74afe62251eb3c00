//! An ONNX graph that is being written: its ports, names, constants and nodes.

use std::collections::{HashMap, HashSet};

use overdub_core::context::Identity;
use overdub_core::{DType, Error, ErrorKind, Result, Scalar, Tensor, ensure};
use overdub_graph::{Graph, Node, Value};

use crate::proto::{self, kind};
use crate::tensor::{self, signed};

/// A graph whose initialisers are still tensors.
#[derive(Default)]
pub(super) struct Draft {
    pub(super) graph: proto::Graph,
    pub(super) constants: Vec<(String, Tensor)>,
    taken: HashSet<String>,
    /// By the index of each value of the graph that is being written.
    names: HashMap<usize, String>,
}

/// An attribute's value.
pub(super) enum Setting {
    Int(i64),
    Float(f64),
    Ints(Vec<i64>),
    Text(&'static str),
}

pub(super) type Settings = Vec<(&'static str, Setting)>;

impl Draft {
    pub(super) fn of(graph: &Graph, weights: &HashMap<Identity, String>) -> Result<Self> {
        let mut draft = Self::default();
        draft.graph.name = "main".into();
        for (path, value) in graph.inputs() {
            let port = draft.port("input", path, value);
            draft.names.insert(value.index(), port.name.clone());
            draft.graph.inputs.push(port);
        }
        let outputs =
            Vec::from_iter(graph.outputs().map(|(path, value)| draft.port("output", path, value)));
        let read =
            graph.nodes().flat_map(Node::inputs).chain(graph.outputs().map(|(_, value)| value));
        for (value, tensor) in read.filter_map(|value| Some((value, value.constant()?))) {
            if !draft.names.contains_key(&value.index()) {
                let path = tensor.identity().and_then(|identity| weights.get(&identity));
                let name = draft.constant(path.map_or("constant", |path| path), tensor.clone());
                draft.names.insert(value.index(), name);
            }
        }
        for node in graph.nodes() {
            let (name, line) = (node.op().name(), node.site().location());
            let advice = "export it outside `training`, and with no random numbers";
            ensure!(
                !node.op().is_effect(),
                Unsupported,
                "ONNX can't hold the effect {name}, at {line}; {advice}"
            );
            for (position, y) in node.outputs().enumerate() {
                let name = draft.node(node, position, y)?;
                draft.names.insert(y.index(), name);
            }
        }
        for (port, (_, value)) in outputs.into_iter().zip(graph.outputs()) {
            draft.add("Identity", &[&draft.name(value)?], vec![]);
            draft.rename_last(&port.name);
            draft.graph.outputs.push(port);
        }
        Ok(draft)
    }

    fn port(&mut self, role: &str, path: &str, value: Value<'_>) -> proto::ValueInfo {
        let name = match path.chars().next() {
            None => role.to_owned(),
            Some(first) if first.is_ascii_digit() => format!("{role}_{path}"),
            Some(_) => path.to_owned(),
        };
        let dims = signed(value.shape())
            .into_iter()
            .map(|size| proto::Dimension { size: Some(size), name: None });
        let shape = Some(proto::Shape { dims: dims.collect() });
        let tensor =
            Some(proto::TensorType { data_type: tensor::code(value.spec().dtype()), shape });
        proto::ValueInfo { name: self.unique(&name), kind: Some(proto::Type { tensor }) }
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

    pub(super) fn sizes(&mut self, sizes: &[usize]) -> Result<String> {
        Ok(self.constant("sizes", tensor::ints(signed(sizes))?))
    }

    pub(super) fn scalar(&mut self, value: impl Into<Scalar>, dtype: DType) -> Result<String> {
        Ok(self.constant("scalar", Tensor::full([], value, dtype)?))
    }

    /// Adds a node, and returns the name of its output.
    pub(super) fn add(&mut self, op_type: &str, inputs: &[&String], settings: Settings) -> String {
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
            }
        };
        let name = self.unique(&op_type.to_lowercase());
        self.graph.nodes.push(proto::Node {
            inputs: inputs.iter().map(|&name| name.clone()).collect(),
            outputs: vec![name.clone()],
            name: name.clone(),
            op_type: op_type.into(),
            attributes: settings.into_iter().map(attribute).collect(),
            domain: String::new(),
        });
        name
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
