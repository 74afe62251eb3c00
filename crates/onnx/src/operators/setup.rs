//! Reads a node's attributes. An attribute that is invalid, or that the operator never reads, is a
//! fault.

use std::fmt::Display;
use std::sync::Arc;

use overdub_core::{DType, Tensor};

use super::{Kernel, MANY, Operator};
use crate::import::{Body, Loader};
use crate::proto::{self, Attribute, kind};
use crate::tensor;

/// A node that is being loaded. Loading continues after a fault, so that all of a model's faults
/// are reported together.
pub(crate) struct Setup<'a> {
    node: &'a proto::Node,
    pub(super) opset: i64,
    loader: &'a mut Loader,
    unread: Vec<&'a Attribute>,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(node: &'a proto::Node, opset: i64, loader: &'a mut Loader) -> Self {
        Self { node, opset, loader, unread: node.attributes.iter().collect() }
    }

    pub(crate) fn build(mut self, operator: &Operator) -> Kernel {
        let (proto::Node { inputs, outputs, .. }, opset) = (self.node, self.opset);
        if opset < operator.since {
            self.refuse(format_args!("opset {opset} (it needs {} or later)", operator.since));
        }
        let needed =
            if *operator.inputs.end() == MANY { inputs.len() } else { *operator.inputs.start() };
        if !operator.inputs.contains(&inputs.len())
            || inputs.iter().take(needed).any(String::is_empty)
        {
            self.refuse(format_args!(
                "{} inputs",
                inputs.iter().filter(|name| !name.is_empty()).count()
            ));
        }
        if outputs.len() > operator.outputs {
            self.refuse(format_args!("{} outputs", outputs.len()));
        }
        let kernel = (operator.build)(&mut self);
        for attribute in std::mem::take(&mut self.unread) {
            self.refuse(format_args!("the attribute `{}`", attribute.name));
        }
        kernel
    }

    /// Notes that this operator isn't supported with `what`.
    pub(super) fn refuse(&mut self, what: impl Display) {
        self.loader.faults.insert(format!("{} with {what}", self.node.op_type));
    }

    /// Reads a required attribute with `get`. If it is missing, this records a fault and returns a
    /// default.
    pub(super) fn required<T: Default>(
        &mut self,
        name: &str,
        get: fn(&mut Self, &str) -> Option<T>,
    ) -> T {
        get(self, name).unwrap_or_else(|| {
            self.refuse(format_args!("no `{name}`"));
            T::default()
        })
    }

    pub(super) fn inputs(&self) -> usize {
        self.node.inputs.len()
    }

    pub(super) fn outputs(&self) -> usize {
        self.node.outputs.len()
    }

    /// Whether the node names this input, and doesn't leave it out.
    pub(super) fn has_input(&self, input: usize) -> bool {
        self.node.inputs.get(input).is_some_and(|name| !name.is_empty())
    }

    /// Whether the node names this output, and doesn't leave it out.
    pub(super) fn has_output(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    fn take(&mut self, name: &str, kind: i32) -> Option<&'a Attribute> {
        let attribute =
            self.unread.remove(self.unread.iter().position(|attribute| attribute.name == name)?);
        if attribute.kind != kind {
            self.refuse(format_args!("`{name}` of the wrong type"));
        }
        Some(attribute)
    }

    pub(super) fn int(&mut self, name: &str) -> Option<i64> {
        self.take(name, kind::INT).map(Attribute::int)
    }

    pub(super) fn ints(&mut self, name: &str) -> Option<Vec<i64>> {
        self.take(name, kind::INTS).map(|attribute| attribute.ints.clone())
    }

    /// Reads a list that is an attribute before `opset`. From then on it is an input, and this
    /// returns `None`.
    pub(super) fn ints_before(&mut self, opset: i64, name: &str) -> Option<Vec<i64>> {
        if self.opset < opset { self.ints(name) } else { None }
    }

    pub(super) fn float(&mut self, name: &str) -> Option<f64> {
        self.take(name, kind::FLOAT).map(|attribute| attribute.float().into())
    }

    /// Reads a float attribute. The default is an `f32`, because that is how the format stores
    /// floats.
    pub(super) fn float_or(&mut self, name: &str, default: f32) -> f64 {
        self.float(name).unwrap_or(default.into())
    }

    pub(super) fn floats(&mut self, name: &str) -> Option<Vec<f32>> {
        self.take(name, kind::FLOATS).map(|attribute| attribute.floats.clone())
    }

    pub(super) fn text(&mut self, name: &str) -> Option<String> {
        self.take(name, kind::STRING)
            .map(|attribute| String::from_utf8_lossy(attribute.string()).into())
    }

    pub(super) fn texts(&mut self, name: &str) -> Option<Vec<String>> {
        let texts = self.take(name, kind::STRINGS)?.strings.iter();
        Some(texts.map(|text| String::from_utf8_lossy(text).into()).collect())
    }

    /// Reads an integer attribute that must be one of `allowed`, of which the first is the default.
    pub(super) fn among(&mut self, name: &str, allowed: &[i64]) -> i64 {
        let value = self.int(name).unwrap_or(allowed[0]);
        if !allowed.contains(&value) {
            self.refuse(format_args!("`{name}` {value}"));
        }
        value
    }

    pub(super) fn flag(&mut self, name: &str, default: bool) -> bool {
        self.among(name, &[default.into(), (!default).into()]) != 0
    }

    /// Reads a string attribute, and returns its value among `choices`, of which the first is the
    /// default.
    pub(super) fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> T {
        let Some(text) = self.text(name) else { return choices[0].1 };
        choices.iter().find(|(known, _)| *known == text).map(|&(_, value)| value).unwrap_or_else(
            || {
                self.refuse(format_args!("`{name}` \"{text}\""));
                choices[0].1
            },
        )
    }

    /// Reads a list of integers that must each be at least `least`.
    pub(super) fn sizes(&mut self, name: &str, least: i64) -> Option<Vec<usize>> {
        let values = self.ints(name)?;
        if values.iter().any(|value| !(least..=i32::MAX.into()).contains(value)) {
            self.refuse(format_args!("`{name}` {values:?}"));
        }
        Some(values.into_iter().map(|value| value as usize).collect())
    }

    /// Reads an integer attribute that must be positive.
    pub(super) fn count(&mut self, name: &str) -> Option<usize> {
        let value = self.int(name)?;
        if !(1..=i32::MAX.into()).contains(&value) {
            self.refuse(format_args!("`{name}` {value}"));
        }
        Some(value as usize)
    }

    pub(super) fn dtype(&mut self, code: i64) -> DType {
        let dtype = tensor::dtype(code.try_into().unwrap_or(-1));
        dtype.map_err(|fault| self.loader.faults.insert(fault)).unwrap_or(DType::F32)
    }

    /// Loads a graph attribute. If it is malformed, this records a fault and returns `None`.
    pub(super) fn graph(&mut self, name: &str) -> Option<Arc<Body>> {
        let graph = self.take(name, kind::GRAPH)?.graph.as_ref()?;
        let outcome = self.loader.body(graph).map(Arc::new);
        outcome
            .map_err(|error| self.refuse(format_args!("a `{name}` that can't be read ({error})")))
            .ok()
    }

    /// Reads a tensor attribute. If it is damaged, this records a fault and returns `None`.
    pub(super) fn tensor(&mut self, name: &str) -> Option<Tensor> {
        let stored = self.take(name, kind::TENSOR)?.tensor.clone().unwrap_or_default();
        let outcome = self.loader.store.read(&stored);
        outcome
            .map_err(|error| self.refuse(format_args!("a `{name}` that can't be read ({error})")))
            .ok()
    }
}
