//! The context that records ops in a graph instead of running them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use overdub_core::backend::Storage;
use overdub_core::context::{
    Call, Context, Identity, Outputs, Site, is_intercepted, is_mapping, marked, marker, trace,
};
use overdub_core::op::{Op, Spec};
use overdub_core::size::{Guard, Origin, Symbols};
use overdub_core::{Handles, Result, Size, Tensor, within};

use super::examples::{Example, Examples};
use super::sizes::{self, Followed};
use crate::graph::{NodeData, Source, is_plain};
use crate::{Graph, lock};

pub(crate) struct Recorder {
    this: Weak<Self>,
    symbols: Symbols,
    /// See [`Graph::borrowed`]. A body's recorder shares this list with the enclosing graph's.
    borrowed: Arc<Mutex<Vec<Handles>>>,
    /// See [`is_mapped`](Self::is_mapped).
    is_mapped: bool,
    pub(super) draft: Mutex<Draft>,
}

#[derive(Default)]
pub(super) struct Draft {
    pub(super) graph: Graph,
    pub(super) examples: Examples,
    constants: HashMap<Identity, usize>,
    /// In a body, the tensors from outside that it uses, and the input that stands for each.
    lifted: Vec<(Tensor, usize)>,
}

/// What a placeholder's storage holds.
pub(super) struct Placeholder {
    pub(super) recorder: Weak<Recorder>,
    pub(super) value: usize,
    /// The tensor's elements, if they are known to be sizes.
    pub(super) sizes: Option<Vec<Size>>,
}

/// Marks the recorder that ops go to. In a loop's body, that differs from the recorder on the
/// context stack.
#[derive(Clone)]
struct Current(Weak<Recorder>);

impl Recorder {
    /// Creates a recorder that adds to `graph`, which has no values yet.
    pub(crate) fn new(graph: Graph) -> Arc<Self> {
        Self::sharing(graph, Arc::default())
    }

    fn sharing(graph: Graph, borrowed: Arc<Mutex<Vec<Handles>>>) -> Arc<Self> {
        let (symbols, is_mapped) = (graph.symbols.clone(), graph.is_body && is_mapping());
        let draft = Mutex::new(Draft { graph, ..Draft::default() });
        Arc::new_cyclic(|this| Self { this: this.clone(), symbols, borrowed, is_mapped, draft })
    }

    /// Returns the recorder that an op applied here would reach, if any.
    pub(crate) fn current() -> Option<Arc<Self>> {
        marker::<Current>().filter(|_| is_intercepted())?.0.upgrade()
    }

    /// Creates a recorder for the body of a control-flow op in this graph.
    pub(crate) fn for_body(&self) -> Arc<Self> {
        let graph = Graph {
            symbols: self.symbols.clone(),
            is_body: true,
            first_symbol: self.symbols.age(),
            ..Graph::default()
        };
        Self::sharing(graph, Arc::clone(&self.borrowed))
    }

    /// Whether this records the body of a control-flow op that a `vmap` will batch.
    pub(crate) fn is_mapped(&self) -> bool {
        self.is_mapped
    }

    pub(crate) fn symbols(&self) -> &Symbols {
        &self.symbols
    }

    /// Runs `function` with its ops recorded here. No context outside sees them.
    pub(crate) fn record<R>(self: &Arc<Self>, function: impl FnOnce() -> R) -> R {
        within(Arc::clone(self), || self.divert(function))
    }

    /// Runs `function`, and redirects to this recorder the ops that would reach the current one.
    pub(crate) fn divert<R>(&self, function: impl FnOnce() -> R) -> R {
        marked(Current(self.this.clone()), || trace(function))
    }

    pub(crate) fn input(&self, path: &str, spec: Spec, example: Example) -> Result<Tensor> {
        let draft = &mut *lock(&self.draft);
        let placeholder = self.add_input(draft, spec, example)?;
        draft.graph.inputs.push((path.to_owned(), draft.graph.values.len() - 1));
        Ok(placeholder)
    }

    /// Registers a size in the function's argument as an input, and returns the symbol for it.
    pub(crate) fn size_input(&self, size: Size) -> Size {
        let symbol = size.get().map_or(size, |hint| self.symbols.fresh(Origin::Input, hint));
        lock(&self.draft).graph.size_inputs.push(symbol);
        symbol
    }

    pub(crate) fn output(&self, path: &str, tensor: &Tensor) -> Result<()> {
        let draft = &mut *lock(&self.draft);
        let value = self.value(draft, tensor)?;
        draft.graph.outputs.push((path.to_owned(), value));
        Ok(())
    }

    pub(crate) fn size_outputs(&self, sizes: Vec<Size>) {
        lock(&self.draft).graph.size_outputs = sizes;
    }

    /// Records the final value of the running state at position `input`, if it has changed.
    pub(crate) fn update(&self, input: usize, tensor: &Tensor) -> Result<()> {
        let draft = &mut *lock(&self.draft);
        let value = self.value(draft, tensor)?;
        if value != draft.graph.inputs[input].1 {
            draft.graph.updates.push((input, value));
        }
        Ok(())
    }

    /// Returns the finished graph. A body's last inputs stand for its [`lifted`](Self::lifted)
    /// tensors.
    pub(crate) fn finish(&self) -> Result<Graph> {
        let Draft { mut graph, lifted, .. } = std::mem::take(&mut *lock(&self.draft));
        graph.inputs.extend(lifted.into_iter().map(|(_, value)| (String::new(), value)));
        graph.finished()
    }

    /// Takes the handles of the constants that this graph and its bodies use.
    pub(crate) fn borrowed(&self) -> Vec<Handles> {
        std::mem::take(&mut lock(&self.borrowed))
    }

    /// The tensors from outside that a body has used.
    pub(crate) fn lifted(&self) -> Vec<Tensor> {
        lock(&self.draft).lifted.iter().map(|(tensor, _)| tensor.clone()).collect()
    }

    /// Returns whether any of this recorder's placeholders still exists.
    pub(crate) fn has_placeholders(&self) -> bool {
        self.this.weak_count() > 1
    }

    /// A tensor that a body may use: `tensor` itself, or an input that stands for it.
    pub(crate) fn localized(&self, tensor: &Tensor) -> Result<Tensor> {
        if self.find(tensor).is_some() || is_plain(tensor) {
            return Ok(tensor.clone());
        }
        let draft = &mut *lock(&self.draft);
        let value = self.value(draft, tensor)?;
        let sizes = sizes::carried_by(tensor).map(<[_]>::to_vec);
        self.placeholder(draft, value, sizes)
    }

    /// Runs `function`, and returns its result if `accept` approves of that and of the guards that
    /// it made. Otherwise, what it recorded is discarded.
    pub(crate) fn attempt<R>(
        &self,
        function: impl FnOnce() -> R,
        accept: impl FnOnce(&R, &[Guard]) -> bool,
    ) -> Option<R> {
        let first = lock(&self.draft).graph.nodes.len();
        let result = self.symbols.attempt(function, accept);
        if result.is_none() {
            lock(&self.draft).graph.nodes[first..]
                .iter_mut()
                .for_each(|node| node.is_abandoned = true);
        }
        result
    }

    /// Adds an op whose results are known to be like `specs`.
    pub(crate) fn add_node(
        &self,
        op: &dyn Op,
        inputs: &[&Tensor],
        specs: impl Iterator<Item = Spec>,
        site: Site,
    ) -> Result<Outputs> {
        let draft = &mut *lock(&self.draft);
        self.push(draft, op, inputs, specs, site)?
            .map(|value| self.placeholder(draft, value, None))
            .collect()
    }

    fn push(
        &self,
        draft: &mut Draft,
        op: &dyn Op,
        inputs: &[&Tensor],
        specs: impl Iterator<Item = Spec>,
        site: Site,
    ) -> Result<std::ops::Range<usize>> {
        let inputs = inputs.iter().map(|input| self.value(draft, input)).collect::<Result<_>>()?;
        let graph = &mut draft.graph;
        let (source, first) = (Source::Node(graph.nodes.len()), graph.values.len());
        specs.for_each(|spec| _ = graph.add_value(spec, source.clone()));
        let outputs = first..graph.values.len();
        graph.nodes.push(NodeData::new(op.to_owned(), inputs, outputs.clone(), site));
        Ok(outputs)
    }

    fn add_input(&self, draft: &mut Draft, spec: Spec, example: Example) -> Result<Tensor> {
        let value = draft.graph.add_value(spec, Source::Input);
        draft.examples.set(value, example);
        self.placeholder(draft, value, None)
    }

    fn placeholder(
        &self,
        draft: &mut Draft,
        value: usize,
        sizes: Option<Vec<Size>>,
    ) -> Result<Tensor> {
        let data = Placeholder { recorder: self.this.clone(), value, sizes };
        let placeholder = Storage::placeholder(&draft.graph.values[value].spec, data)?;
        draft.examples.watch(value, placeholder.storage().watch());
        Ok(placeholder)
    }

    /// Returns the index of the value that `tensor` stands for, if it is a placeholder of this
    /// recorder.
    fn find(&self, tensor: &Tensor) -> Option<usize> {
        let placeholder = tensor.storage().data::<Placeholder>()?;
        placeholder.recorder.ptr_eq(&self.this).then_some(placeholder.value)
    }

    fn value(&self, draft: &mut Draft, tensor: &Tensor) -> Result<usize> {
        let identity = tensor.identity();
        if let Some(value) =
            self.find(tensor).or_else(|| draft.constants.get(identity.as_ref()?).copied())
        {
            return Ok(value);
        }
        let (value, spec) = (draft.graph.values.len(), Spec::like(tensor));
        if draft.graph.is_body && !is_plain(tensor) {
            self.add_input(draft, spec, Example::Like(tensor.clone()))?;
            draft.lifted.push((tensor.clone(), value));
        } else {
            lock(&self.borrowed).push(tensor.handles());
            draft.graph.add_value(spec, Source::Constant(tensor.uncounted()));
        }
        draft.constants.extend(identity.map(|identity| (identity, value)));
        Ok(value)
    }

    fn note(&self, call: Call<'_>) -> Result<Outputs> {
        let mut contents = match sizes::follow(call)? {
            Some(Followed::Numbers(results)) => return Ok(results),
            Some(Followed::Formulas(contents)) => contents.into_iter(),
            None => Vec::new().into_iter(),
        };
        let specs = call.specs().iter().map(crate::symbols::simplified);
        let draft = &mut *lock(&self.draft);
        let outputs = self.push(draft, call.op(), call.inputs(), specs, call.site())?;
        // The placeholders come first, because examples are only kept for values that have one.
        let results = outputs.clone().map(|value| self.placeholder(draft, value, contents.next()));
        let results = results.collect::<Result<Outputs>>()?;
        if !call.specs().iter().any(Spec::has_unknown_size) {
            return Ok(results);
        }
        let name_sizes = |value: usize| {
            let example = draft.examples.of(&draft.graph, value)?;
            let mut hints = example.shape().iter();
            let spec = &mut draft.graph.values[value].spec;
            *spec = spec.map_sizes(|size| {
                let hint = hints.next().copied().unwrap_or_default();
                if size.is_unknown() { self.symbols.fresh(Origin::Op, hint) } else { size }
            });
            self.placeholder(draft, value, None)
        };
        outputs.map(name_sizes).collect()
    }
}

impl Context for Recorder {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        match marker::<Current>().and_then(|current| current.0.upgrade()) {
            Some(current) => current.note(call),
            None => self.note(call),
        }
    }
}
