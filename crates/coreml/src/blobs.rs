//! A network that is being written, and element-wise arithmetic in it.
//!
//! A tensor of `[1, a, b, c]` is a blob of `[a, b, c]`. One with fewer axes gains sizes of 1 at its end.

use std::collections::HashMap;

use overdub_core::{DType, Error, ErrorKind, Result, Tensor, ensure};
use overdub_graph::{Graph, Value};

use crate::features::IMAGE;
use crate::proto::Empty;
use crate::proto::layer::{Activation, Constant, Curve, Kind, Layer, Line, Weights};

#[derive(Default)]
pub(crate) struct Blobs {
    layers: Vec<Layer>,
    /// By the index of each value of the graph.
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
    Ok(std::array::from_fn(|axis| shape.get(axis + 1).copied().unwrap_or(1)))
}

pub(crate) fn sizes(sizes: &[usize]) -> Vec<u64> {
    sizes.iter().map(|&size| size as u64).collect()
}

pub(crate) fn weights(x: &Tensor) -> Result<Option<Weights>> {
    Ok(Some(Weights { values: x.cast(DType::F32)?.to_vec()? }))
}

/// The shortest form of an operand's shape that Core ML broadcasts to a result's, if there is one.
fn broadcastable(own: [usize; 3], result: [usize; 3]) -> Option<Vec<usize>> {
    match own {
        [channels, 1, 1] => Some(vec![channels]),
        [_, height, width] => ([height, width] == result[1..]).then(|| own.to_vec()),
    }
}

impl Blobs {
    /// With the graph's outputs under these names.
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
            // The last layer itself is the output where it can be, since a classifier should end in its softmax.
            let own = blobs.name(value)?;
            if outputs.len() > 1 || blobs.layers.last().is_none_or(|last| last.outputs[0] != own) {
                blobs.line(&own, 1.0, 0.0);
            }
            blobs
                .layers
                .last_mut()
                .into_iter()
                .for_each(|last| last.outputs = vec![name.to_owned()]);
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

    /// Multiplies `x` in place, if the newest layer makes it and is a line. So a mean's sum is never
    /// formed, which the 16 bits of Apple's Neural Engine might not hold.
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

    /// A sum or a product of two values, whose result has this shape.
    pub(crate) fn combine(
        &mut self,
        is_product: bool,
        [(a, a_shape), (b, b_shape)]: [(&String, &[usize]); 2],
        shape: &[usize],
    ) -> Result<String> {
        for own in [a_shape, b_shape] {
            let fits = own.len() == shape.len()
                && broadcastable(blob_shape(own)?, blob_shape(shape)?).is_some();
            ensure!(fits, Unsupported, "it can't broadcast {own:?} to {shape:?}");
        }
        Ok(self
            .add(if is_product { Kind::Multiply(Empty {}) } else { Kind::Add(Empty {}) }, &[a, b]))
    }

    /// A sum or a product of a value of this shape and a constant.
    pub(crate) fn adjust(
        &mut self,
        is_product: bool,
        x: &String,
        shape: &[usize],
        constant: &Tensor,
    ) -> Result<String> {
        let aligned =
            [&vec![1; shape.len().saturating_sub(constant.rank())], constant.shape()].concat();
        let (whole, constant) = (blob_shape(shape)?, constant.reshape(&aligned)?);
        let (own, constant) = match broadcastable(blob_shape(&aligned)?, whole) {
            Some(own) => (own, constant),
            None => (whole.to_vec(), constant.broadcast_to(shape)?),
        };
        let constant = Constant { shape: sizes(&own), weights: weights(&constant)? };
        Ok(self.add(if is_product { Kind::Scale(constant) } else { Kind::Bias(constant) }, &[x]))
    }
}
