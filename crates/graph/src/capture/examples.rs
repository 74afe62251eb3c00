//! Computing what a placeholder holds in the call that is being captured.
//!
//! The values give a hint for a data-dependent size. They are only computed when such a size
//! occurs, so most captures compute nothing. Effects are skipped, so a hint may be wrong. That is
//! safe, since each call checks its guards.

use std::collections::HashMap;

use overdub_core::backend::Watch;
use overdub_core::context::{Handle, Outputs};
use overdub_core::op::{ReadState, Spec, apply};
use overdub_core::{Adapt, Error, ErrorKind, Result, Size, Tensor};

use super::recorder::Placeholder;
use crate::graph::Source;
use crate::{Graph, Node, lock};

/// The example value of a graph's input.
pub(crate) enum Example {
    /// The input equals this tensor, which may be a placeholder of the enclosing graph.
    Like(Tensor),
    /// The input is this tensor's first slice along axis 0.
    FirstOf(Tensor),
    Zeros,
    /// There is no example, because the graph is being rewritten after its capture.
    Missing,
}

#[derive(Default)]
pub(super) struct Examples {
    inputs: HashMap<usize, Example>,
    /// The results computed so far that may still be read.
    results: HashMap<usize, Result<Tensor, (ErrorKind, String)>>,
    /// For each value, the newest placeholder that stands for it.
    placeholders: Vec<Option<Watch>>,
    /// The number of nodes that have run.
    done: usize,
}

/// Returns the concrete value that `tensor` has in the call that is being captured.
pub(crate) fn example_of(tensor: &Tensor) -> Result<Tensor> {
    let Some(placeholder) = tensor.storage().data::<Placeholder>() else {
        return Ok(tensor.clone());
    };
    let recorder = placeholder.recorder.upgrade().ok_or_else(missing)?;
    let draft = &mut *lock(&recorder.draft);
    draft.examples.of(&draft.graph, placeholder.value)
}

/// Like [`example_of`], but a `vmap`'s first sample stands for all of them.
fn example_of_input(tensor: &Tensor) -> Result<Tensor> {
    tensor.storage().batch().map_or_else(|| example_of(tensor), first_of)
}

/// Returns the example's first slice along axis 0, or zeros if it has none.
fn first_of(all: &Tensor) -> Result<Tensor> {
    match all.dims()[0].hint() {
        0 => zeros(&Spec::sized(&all.dims()[1..], all)),
        _ => example_of_input(all)?.at(0, 0),
    }
}

fn missing() -> Error {
    Error::new(
        ErrorKind::Captured,
        "a size depends on values, and there is no example to take them from",
    )
}

fn hint(size: Size) -> Size {
    size.hint().into()
}

fn zeros(spec: &Spec) -> Result<Tensor> {
    Tensor::zeros(spec.map_sizes(hint).dims(), spec.dtype())?.to(spec.device())
}

impl Examples {
    pub(super) fn set(&mut self, input: usize, example: Example) {
        self.inputs.insert(input, example);
    }

    pub(super) fn watch(&mut self, value: usize, placeholder: Watch) {
        self.placeholders.resize(self.placeholders.len().max(value + 1), None);
        self.placeholders[value] = Some(placeholder);
    }

    /// Returns the example tensor for `value`, after running the nodes up to the one that produces
    /// it.
    pub(super) fn of(&mut self, graph: &Graph, value: usize) -> Result<Tensor> {
        Handle::default().enter(|| {
            if let Source::Node(index) = graph.values[value].source {
                self.run(graph, index + 1)?;
            }
            self.known(graph, value)
        })
    }

    fn run(&mut self, graph: &Graph, end: usize) -> Result<()> {
        let mut last_reader = HashMap::new();
        for (index, node) in graph.nodes.iter().enumerate().skip(self.done) {
            last_reader.extend(node.inputs.iter().map(|&value| (value, index)));
        }
        let is_needed = |placeholders: &[Option<Watch>], value: usize, done: usize| {
            let placeholder = placeholders.get(value).and_then(Option::as_ref);
            placeholder.is_some_and(Watch::is_alive) || last_reader.get(&value) >= Some(&done)
        };
        self.results.retain(|&value, _| is_needed(&self.placeholders, value, self.done));
        for index in self.done..end {
            let (node, outcome) = (&graph.nodes[index], self.evaluate(graph, graph.node(index)));
            self.done = index + 1;
            // A node that fails may be dead code, so its error is only reported when its result is
            // read.
            let result = |output: usize| match &outcome {
                Ok(results) => Ok(results[output].clone()),
                Err(error) => Err((error.kind(), error.to_string())),
            };
            self.results.extend(node.outputs.clone().zip((0..).map(result)));
            for value in node.inputs.iter().copied().chain(node.outputs.clone()) {
                if !is_needed(&self.placeholders, value, self.done) {
                    self.results.remove(&value);
                }
            }
        }
        Ok(())
    }

    fn evaluate(&self, graph: &Graph, node: Node<'_>) -> Result<Outputs> {
        if node.data().is_abandoned {
            return Err(missing());
        }
        if node.op().is_effect() && !node.op().is::<ReadState>() {
            return node.outputs().map(|value| zeros(value.spec())).collect();
        }
        let inputs = node.inputs().map(|value| self.known(graph, value.index()));
        let (inputs, bound) = (inputs.collect::<Result<Vec<_>>>()?, node.op().map_sizes(&mut hint));
        node.site()
            .revisit(|| apply(bound.as_deref().unwrap_or(node.op()), &Vec::from_iter(&inputs)))
    }

    fn known(&self, graph: &Graph, value: usize) -> Result<Tensor> {
        let spec = graph.value(value).spec();
        match (&graph.values[value].source, self.inputs.get(&value)) {
            (Source::Constant(tensor), _) => example_of(tensor),
            (_, Some(Example::Like(tensor))) => example_of_input(tensor),
            (_, Some(Example::FirstOf(all))) => first_of(all),
            (_, Some(Example::Zeros)) => zeros(spec),
            (_, Some(Example::Missing)) => Err(missing()),
            (_, None) => {
                let result = self.results.get(&value).cloned().ok_or_else(missing)?;
                result.map_err(|(kind, message)| Error::new(kind, message))
            }
        }
    }
}
