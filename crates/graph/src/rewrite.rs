//! Rewriting a graph by capturing it again, with a pass that may stand in for each op.

use std::ops::Index;
use std::sync::Arc;

use overdub_core::context::{Outputs, rehearse};
use overdub_core::op::{Spec, apply};
use overdub_core::{Result, Tensor, ensure, within};

use crate::capture::Recorder;
use crate::graph::Source;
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

    /// Other tensors for this op's results, or `None` to keep it. The ops come in order.
    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>>;
}

impl<F: FnMut(Node<'_>, &Values) -> Result<Option<Outputs>>> Pass for F {
    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        self(node, new)
    }
}

/// The new graph's tensor for each [`Value`] of the old one. A constant's has its elements.
///
/// Indexing panics for a value that the op being rewritten comes before.
#[derive(Debug)]
pub struct Values(Vec<Option<Tensor>>);

impl Values {
    /// Those that a node reads.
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

impl Graph {
    /// The graph that a pass makes of this one.
    pub fn rewritten(&self, mut pass: impl Pass) -> Result<Self> {
        pass.prepare(self);
        let recorder = Arc::new(Recorder::default());
        let mut new = Values(self.constants().collect());
        for (path, value) in self.inputs() {
            new.0[value.index()] = Some(recorder.input(path, value.spec().clone())?);
        }
        let mut copy = |node: Node<'_>| {
            let outputs = node.site().revisit(|| match pass.rewrite(node, &new)? {
                Some(outputs) => Ok(outputs),
                None => apply(node.op(), &new.inputs(node)),
            })?;
            let specs = node.outputs().map(|value| value.spec().clone());
            let (name, found) = (node.op().name(), &outputs[..]);
            ensure!(
                specs.eq(outputs.iter().map(Spec::like)),
                Context,
                "a pass gave {name} the results {found:?}"
            );
            for (value, tensor) in node.outputs().zip(outputs.iter()) {
                new.0[value.index()] = Some(tensor.clone());
            }
            Ok(())
        };
        rehearse(|| within(Arc::clone(&recorder), || self.nodes().try_for_each(&mut copy)))?;
        self.outputs().for_each(|(path, value)| recorder.output(path, &new[value]));
        self.updates
            .iter()
            .for_each(|&(input, value)| recorder.update(input, &new[self.value(value)]));
        Ok(Self { assumptions: self.assumptions.clone(), ..recorder.finish() })
    }

    /// For each value, its tensor if it is a constant.
    pub(crate) fn constants(&self) -> impl Iterator<Item = Option<Tensor>> {
        self.values.iter().map(|value| match &value.source {
            Source::Constant(tensor) => Some(tensor.clone()),
            _ => None,
        })
    }
}
