//! A network that is being written, and the simple layers that ops are built from.
//!
//! A tensor of `[1, a, b, c]` is a blob of `[a, b, c]`. One with fewer axes gains sizes of 1 at its end.

use std::collections::HashMap;

use overdub_core::{DType, Error, ErrorKind, Result, Tensor, ensure};
use overdub_graph::{Graph, Value};

use crate::features::IMAGE;
use crate::proto::layer::{Activation, Curve, Kind, Layer, Line, Sizes, Weights};

#[derive(Default)]
pub(crate) struct Blobs {
    layers: Vec<Layer>,
    /// The name of the blob that holds each value of the graph, keyed by the value's index.
    names: HashMap<usize, String>,
}

pub(crate) fn refusal(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, reason)
}

pub(crate) fn blob_shape(shape: &[usize]) -> Result<[usize; 3]> {
    ensure!(
        shape.len() <= 4 && shape.first() == Some(&1),
        Unsupported,
        "it holds tensors of up to four axes with a batch of 1, not {shape:?}"
    );
    ensure!(!shape.contains(&0), Unsupported, "it holds no empty tensors, such as {shape:?}");
    Ok(std::array::from_fn(|axis| shape.get(axis + 1).copied().unwrap_or(1)))
}

pub(crate) fn sizes(sizes: &[usize]) -> Vec<u64> {
    sizes.iter().map(|&size| size as u64).collect()
}

pub(crate) fn weights(x: &Tensor) -> Result<Option<Weights>> {
    let values: Vec<f32> = x.cast(DType::F32)?.to_vec()?;
    ensure!(!values.iter().any(|value| value.is_nan()), Invalid, "its weights include NaN");
    Ok(Some(Weights { values }))
}

impl Blobs {
    /// Converts the graph to Core ML layers, and gives its outputs these names.
    pub(crate) fn layers_of(graph: &Graph, outputs: &[&str]) -> Result<Vec<Layer>> {
        let mut blobs = Self::default();
        blobs.names.extend(graph.inputs().map(|(_, image)| (image.index(), IMAGE.to_owned())));
        for node in graph.nodes() {
            let (op, line) = (node.op().name(), node.site().location());
            let (y, name) = blobs.node(node).map_err(|error| {
                refusal(format_args!("Core ML can't hold {op}, at {line}: {error}"))
            })?;
            blobs.names.insert(y.index(), name);
        }
        for (&name, (_, value)) in outputs.iter().zip(graph.outputs()) {
            // The last layer writes the output directly if it can, since a classifier should end in
            // its softmax. Otherwise an identity layer is added.
            let blob = blobs.name(value)?;
            if outputs.len() > 1 || blobs.layers.last().is_none_or(|last| last.outputs[0] != blob) {
                blobs.line(&blob, 1.0, 0.0);
            }
            if let Some(last) = blobs.layers.last_mut() {
                last.outputs = vec![name.to_owned()];
            }
        }
        Ok(blobs.layers)
    }

    pub(crate) fn name(&self, value: Value<'_>) -> Result<String> {
        self.names.get(&value.index()).cloned().ok_or_else(|| {
            refusal("a tensor that doesn't depend on the image is in the place of one that must")
        })
    }

    /// Adds a layer, and returns the name of its output.
    pub(crate) fn add(&mut self, kind: Kind, inputs: &[&String]) -> String {
        let name = format!("layer_{}", self.layers.len());
        let inputs = inputs.iter().map(|&input| input.clone()).collect();
        self.layers.push(Layer {
            name: name.clone(),
            inputs,
            outputs: vec![format!("{name}_output")],
            kind: Some(kind),
        });
        format!("{name}_output")
    }

    pub(crate) fn curve(&mut self, x: &String, curve: Curve) -> String {
        self.add(Kind::Activation(Activation { curve: Some(curve) }), &[x])
    }

    pub(crate) fn line(&mut self, x: &String, slope: f32, intercept: f32) -> String {
        self.curve(x, Curve::Linear(Line { slope, intercept }))
    }

    /// Folds `factor` into the newest layer, if that is a linear activation that produces `x`, and
    /// returns whether it did. This way a mean never forms its sum, which might overflow the 16-bit
    /// floats of Apple's Neural Engine.
    pub(crate) fn steepen(&mut self, x: &String, factor: f32) -> bool {
        let last = self
            .layers
            .last_mut()
            .filter(|last| last.outputs[0] == *x)
            .and_then(|last| last.kind.as_mut());
        let Some(Kind::Activation(Activation { curve: Some(Curve::Linear(line)) })) = last else {
            return false;
        };
        *line = Line { slope: line.slope * factor, intercept: line.intercept * factor };
        true
    }

    pub(crate) fn reshape(&mut self, x: &String, from: [usize; 3], to: [usize; 3]) -> String {
        if from == to {
            return x.clone();
        }
        let [channels, height, width] = to;
        self.add(Kind::Reshape(Sizes { values: sizes(&[1, channels, height, width]) }), &[x])
    }

    /// Repeats each row and each column this many times.
    pub(crate) fn upsample(&mut self, x: &String, factors: [usize; 2]) -> String {
        if factors == [1, 1] {
            return x.clone();
        }
        self.add(Kind::Upsample(Sizes { values: sizes(&factors) }), &[x])
    }

    /// Swaps the channel axis with `axis`.
    pub(crate) fn swap(&mut self, x: &String, axis: usize) -> String {
        let mut axes = [0, 1, 2, 3];
        axes.swap(1, axis);
        self.permute(x, axes)
    }

    pub(crate) fn permute(&mut self, x: &String, axes: [usize; 4]) -> String {
        if axes.is_sorted() {
            x.clone()
        } else {
            self.add(Kind::Permute(Sizes { values: sizes(&axes) }), &[x])
        }
    }
}
