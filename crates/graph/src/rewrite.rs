//! Rewriting a graph by capturing it again, with a pass that may replace each op.

use std::ops::Index;

use overdub_core::context::Outputs;
use overdub_core::op::Op;
use overdub_core::{Result, Tensor, ensure, size};

use crate::capture::{Example, Recorder};
use crate::renamed::Rename;
use crate::{Graph, Node, Value};

/// A rewrite. It looks at the old graph, and writes the new one as ordinary tensor code.
///
/// To replace a pattern, match it backwards from its last op. The ops that are then unused go away.
///
/// ```
/// use overdub::graph::{Node, Pass, Values, capture};
/// use overdub::op::{Math, Outputs};
/// use overdub::prelude::*;
///
/// struct LogOfExp;
///
/// impl Pass for LogOfExp {
///     fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
///         let Some((Math::Log, [power])) = node.matching() else { return Ok(None) };
///         let Some((Math::Exp, [x])) = power.made_by() else { return Ok(None) };
///         Ok(Some(new[x].clone().into()))
///     }
/// }
///
/// let graph = capture(&Tensor::ones([3], DType::F32)?, |x| x.exp()?.log()?.sin())?;
/// assert_eq!(graph.rewritten(LogOfExp)?.nodes().len(), 1);
/// # Ok::<(), overdub::Error>(())
/// ```
pub trait Pass {
    /// Looks at the whole graph, before any of it is rewritten.
    fn prepare(&mut self, _graph: &Graph) {}

    /// Returns whether [`rewrite`](Self::rewrite) may replace this op. If it is false for every op,
    /// the graph is kept as it is, which saves capturing it again.
    fn applies_to(&self, _node: Node<'_>) -> bool {
        true
    }

    /// Returns replacements for this op's results, or `None` to keep the op. Ops are visited in
    /// order.
    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>>;
}

impl<F: FnMut(Node<'_>, &Values) -> Result<Option<Outputs>>> Pass for F {
    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        self(node, new)
    }
}

/// Maps each [`Value`] of the old graph to its tensor in the new one. A constant maps to a concrete
/// tensor.
///
/// Indexing panics for a value that hasn't been produced before the op being rewritten.
#[derive(Debug)]
pub struct Values(Vec<Option<Tensor>>);

impl Values {
    /// Returns the new graph's tensors for the inputs of `node`.
    pub fn inputs(&self, node: Node<'_>) -> Vec<&Tensor> {
        node.inputs().map(|value| &self[value]).collect()
    }
}

impl Index<Value<'_>> for Values {
    type Output = Tensor;

    fn index(&self, value: Value<'_>) -> &Tensor {
        self.0[value.index()].as_ref().expect("a pass may only use values that come before its op")
    }
}

/// A graph that is being captured from an old one.
pub(crate) struct Rewriter<'a> {
    recorder: &'a Recorder,
    pub(crate) new: Values,
}

impl Rewriter<'_> {
    /// Sets the tensors that stand for some of the old graph's values.
    pub(crate) fn define<'a>(
        &mut self,
        values: impl IntoIterator<Item = Value<'a>>,
        tensors: &[Tensor],
    ) {
        for (value, tensor) in values.into_iter().zip(tensors) {
            self.new.0[value.index()] = Some(tensor.clone());
        }
    }

    /// Adds a node as it is.
    pub(crate) fn copy(&mut self, node: Node<'_>) -> Result<()> {
        let specs = node.outputs().map(|value| value.spec().clone());
        let outputs = self.recorder.add_node(
            node.op(),
            &self.new.inputs(node),
            specs,
            node.site().clone(),
        )?;
        self.define(node.outputs(), &outputs);
        Ok(())
    }

    /// Adds an op, at the site of `node`, that computes some of the old graph's values from others.
    pub(crate) fn add(
        &mut self,
        node: Node<'_>,
        op: &dyn Op,
        inputs: &[Value<'_>],
        outputs: &[Value<'_>],
    ) -> Result<()> {
        let inputs = Vec::from_iter(inputs.iter().map(|&value| &self.new[value]));
        let specs = outputs.iter().map(|value| value.spec().clone());
        let results = self.recorder.add_node(op, &inputs, specs, node.site().clone())?;
        self.define(outputs.iter().copied(), &results);
        Ok(())
    }
}

impl Graph {
    /// The graph that a pass makes of this one.
    pub fn rewritten(&self, mut pass: impl Pass) -> Result<Self> {
        Ok(self.changed_by(&mut pass)?.unwrap_or_else(|| self.clone()))
    }

    /// Like [`rewritten`](Self::rewritten), but returns `None` if the pass applies to no op.
    pub(crate) fn changed_by(&self, pass: &mut dyn Pass) -> Result<Option<Self>> {
        pass.prepare(self);
        if !self.nodes().any(|node| pass.applies_to(node)) {
            return Ok(None);
        }
        let copy = |rewriter: &mut Rewriter<'_>, node: Node<'_>| match node
            .site()
            .revisit(|| pass.rewrite(node, &rewriter.new))?
        {
            Some(outputs) => {
                let outputs = checked(node, outputs, rewriter.recorder)?;
                rewriter.define(node.outputs(), &outputs);
                Ok(())
            }
            None => rewriter.copy(node),
        };
        self.recaptured(self.nodes(), copy).map(Some)
    }

    /// Captures a graph with the same inputs and results. `emit` is called for each of `parts`, and
    /// must between them define every value that is needed.
    pub(crate) fn recaptured<T>(
        &self,
        parts: impl IntoIterator<Item = T>,
        mut emit: impl FnMut(&mut Rewriter<'_>, T) -> Result<()>,
    ) -> Result<Self> {
        let recorder = Recorder::new(Self {
            assumptions: self.assumptions.clone(),
            size_inputs: self.size_inputs.clone(),
            size_outputs: self.size_outputs.clone(),
            symbols: self.symbols.clone(),
            is_body: self.is_body,
            first_symbol: self.first_symbol,
            ..Self::default()
        });
        let mut new =
            Values(self.values.iter().map(|value| value.source.constant().cloned()).collect());
        for (path, value) in self.inputs() {
            new.0[value.index()] =
                Some(recorder.input(path, value.spec().clone(), Example::Missing)?);
        }
        let mut rewriter = Rewriter { recorder: &recorder, new };
        recorder.record(|| parts.into_iter().try_for_each(|part| emit(&mut rewriter, part)))?;
        let new = rewriter.new;
        for (path, value) in self.outputs() {
            recorder.output(path, &new[value])?;
        }
        for &(input, value) in &self.updates {
            recorder.update(input, &new[self.value(value)])?;
        }
        recorder.finish()
    }
}

/// Checks a pass's replacements for a node's results, and returns them with the symbolic sizes that
/// the rest of the graph uses.
fn checked(node: Node<'_>, outputs: Outputs, recorder: &Recorder) -> Result<Outputs> {
    let binds_symbols = !node.data().binds.is_empty();
    let fits = |(value, y): (Value<'_>, &Tensor)| {
        let spec = value.spec();
        (spec.dtype(), spec.device(), spec.dims().len()) == (y.dtype(), y.device(), y.rank())
            && (binds_symbols || size::must_match(spec.dims(), y.dims()))
    };
    let (name, found) = (node.op().name(), &outputs[..]);
    let all_fit = found.len() == node.outputs().len() && node.outputs().zip(found).all(fits);
    ensure!(all_fit, Context, "a pass gave {name} the results {found:?}");
    if !binds_symbols {
        return Ok(outputs);
    }
    let rename = |(value, y): (Value<'_>, &Tensor)| {
        let spec = [value.spec().clone()].into_iter();
        recorder.add_node(&Rename::default(), &[y], spec, node.site().clone())?.one()
    };
    node.outputs().zip(found).map(rename).collect()
}
