//! A program as data, and handles for walking it.

use std::fmt;
use std::ops::Range;

use overdub_core::context::{Identity, Site};
use overdub_core::op::{Op, ReadState, Spec};
use overdub_core::size::{self, Guard, Size, Symbols};
use overdub_core::{Handles, Tensor};
use smallvec::SmallVec;

use crate::control;
use crate::deferred::Deferred;
use crate::symbols::{UsedSymbols, sizes_of};

/// The ops of a function, for inputs whose sizes meet its [guards](Self::guards). Each op comes
/// after those whose results it reads, and either contributes to a result or has an effect.
///
/// It prints as one line for each op.
#[derive(Clone, Default)]
pub struct Graph {
    pub(crate) values: Vec<ValueData>,
    pub(crate) nodes: Vec<NodeData>,
    /// Each input's field path and value index, in the order that `Adapt` visits them.
    pub(crate) inputs: Vec<(String, usize)>,
    pub(crate) outputs: Vec<(String, usize)>,
    /// Running state among the inputs that has changed: its position there, and its new value.
    pub(crate) updates: Vec<(usize, usize)>,
    /// Running state that has been frozen into constants, with the identity of the tensor that it
    /// held.
    pub(crate) assumptions: Vec<(ReadState, Option<Identity>)>,
    /// The handle counters of the constants that the function used, here or in a subgraph. They
    /// don't count the references that graphs hold.
    pub(crate) borrowed: Vec<Handles>,
    /// The sizes that the function's argument and its result hold, beside their tensors.
    pub(crate) size_inputs: Vec<Size>,
    pub(crate) size_outputs: Vec<Size>,
    pub(crate) symbols: Symbols,
    pub(crate) guards: Vec<Guard>,
    /// Whether a control-flow op owns this graph, which then shares the enclosing graph's symbols.
    pub(crate) is_body: bool,
    /// Symbols whose [age](Size::age) is below this belong to an enclosing graph.
    pub(crate) first_symbol: usize,
}

#[derive(Clone)]
pub(crate) struct ValueData {
    pub(crate) spec: Spec,
    pub(crate) source: Source,
    /// The nodes that read this value, listed once for each use.
    pub(crate) readers: SmallVec<[usize; 2]>,
    pub(crate) is_result: bool,
}

#[derive(Clone)]
pub(crate) enum Source {
    Input,
    Constant(Tensor),
    Node(usize),
}

impl Source {
    pub(crate) fn constant(&self) -> Option<&Tensor> {
        let Self::Constant(tensor) = self else { return None };
        Some(tensor)
    }
}

#[derive(Clone)]
pub(crate) struct NodeData {
    pub(crate) op: Box<dyn Op>,
    pub(crate) inputs: SmallVec<[usize; 4]>,
    pub(crate) outputs: Range<usize>,
    pub(crate) site: Site,
    /// Whether some setting of its op varies from call to call.
    pub(crate) has_formulas: bool,
    /// The symbols that get their values from the sizes of its results.
    pub(crate) binds: Vec<Size>,
    /// Whether the node was recorded in an attempt that was discarded.
    pub(crate) is_abandoned: bool,
}

impl NodeData {
    pub(crate) fn new(
        op: Box<dyn Op>,
        inputs: SmallVec<[usize; 4]>,
        outputs: Range<usize>,
        site: Site,
    ) -> Self {
        Self {
            op,
            inputs,
            outputs,
            site,
            has_formulas: false,
            binds: Vec::new(),
            is_abandoned: false,
        }
    }

    /// Whether it has an effect that counts even if its results aren't used.
    fn must_run(&self) -> bool {
        self.op.is_effect() && !self.op.is::<ReadState>() && !self.is_abandoned
    }
}

impl Graph {
    /// Each op as a [`Node`], in an order that they can run in.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = Node<'_>> + DoubleEndedIterator {
        (0..self.nodes.len()).map(|index| self.node(index))
    }

    /// The field path and [`Value`] of each tensor in the function's argument.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&str, Value<'_>)> {
        self.inputs.iter().map(|(path, index)| (path.as_str(), self.value(*index)))
    }

    /// The field path and [`Value`] of each tensor in the function's result.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, Value<'_>)> {
        self.outputs.iter().map(|(path, index)| (path.as_str(), self.value(*index)))
    }

    /// The field path and new [`Value`] of each piece of running state that the function changes.
    pub fn updates(&self) -> impl ExactSizeIterator<Item = (&str, Value<'_>)> {
        self.updates
            .iter()
            .map(|&(input, index)| (self.inputs[input].0.as_str(), self.value(index)))
    }

    /// Returns the conditions on sizes that the graph relies on, beyond those in its inputs'
    /// shapes.
    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    /// Returns every guard made during capture, including those folded into the inputs' shapes.
    pub fn history(&self) -> Vec<Guard> {
        self.symbols.guards()
    }

    pub(crate) fn node(&self, index: usize) -> Node<'_> {
        Node { graph: self, index }
    }

    pub(crate) fn value(&self, index: usize) -> Value<'_> {
        Value { graph: self, index }
    }

    pub(crate) fn add_value(&mut self, spec: Spec, source: Source) -> usize {
        self.values.push(ValueData { spec, source, readers: SmallVec::new(), is_result: false });
        self.values.len() - 1
    }

    fn results(&mut self) -> impl Iterator<Item = &mut usize> {
        let outputs = self.outputs.iter_mut().map(|(_, value)| value);
        outputs.chain(self.updates.iter_mut().map(|(_, value)| value))
    }

    /// Drops dead code, and notes who reads each value.
    pub(crate) fn pruned(mut self) -> Self {
        let mut is_needed =
            Vec::from_iter(self.values.iter().map(|v| matches!(v.source, Source::Input)));
        self.results().for_each(|value| is_needed[*value] = true);
        let (mut nodes, mut used) = (Vec::new(), UsedSymbols::default());
        let has_binder = self.nodes.iter().any(|node| !node.binds.is_empty());
        used.add(self.guards.iter().map(Guard::formula).chain(self.size_outputs.iter().copied()));
        for node in std::mem::take(&mut self.nodes).into_iter().rev() {
            let binds_a_used_symbol = node.binds.iter().any(|&symbol| used.contains(symbol));
            if node.must_run()
                || binds_a_used_symbol
                || is_needed[node.outputs.clone()].contains(&true)
            {
                if has_binder {
                    let results = self.values[node.outputs.clone()]
                        .iter()
                        .flat_map(|value| value.spec.dims());
                    used.add(results.copied().chain(sizes_of(&*node.op)));
                }
                node.inputs
                    .iter()
                    .copied()
                    .chain(node.outputs.clone())
                    .for_each(|v| is_needed[v] = true);
                nodes.push(node);
            }
        }

        let mut places = Vec::new();
        for (value, is_needed) in std::mem::take(&mut self.values).into_iter().zip(is_needed) {
            places.push(self.values.len());
            self.values.extend(is_needed.then_some(value));
        }
        for (index, mut node) in nodes.into_iter().rev().enumerate() {
            for input in &mut node.inputs {
                *input = places[*input];
                self.values[*input].readers.push(index);
            }
            let first = places.get(node.outputs.start).copied().unwrap_or_default();
            node.outputs = first..first + node.outputs.len();
            self.values[node.outputs.clone()]
                .iter_mut()
                .for_each(|v| v.source = Source::Node(index));
            self.nodes.push(node);
        }
        self.inputs.iter_mut().for_each(|(_, value)| *value = places[*value]);
        self.results().for_each(|value| *value = places[*value]);
        for value in Vec::from_iter(self.results().map(|value| *value)) {
            self.values[value].is_result = true;
        }
        self
    }
}

/// One op of a [`Graph`].
#[derive(Clone, Copy)]
pub struct Node<'a> {
    graph: &'a Graph,
    index: usize,
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("index", &self.index)
            .field("op", &self.op())
            .finish_non_exhaustive()
    }
}

impl<'a> Node<'a> {
    /// Its position among [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.index
    }

    /// The op.
    pub fn op(self) -> &'a dyn Op {
        &*self.data().op
    }

    /// Each [`Value`] that it reads.
    pub fn inputs(self) -> impl ExactSizeIterator<Item = Value<'a>> + Clone {
        self.data().inputs.iter().map(|&index| self.graph.value(index))
    }

    /// Each [`Value`] that it makes.
    pub fn outputs(self) -> impl ExactSizeIterator<Item = Value<'a>> + Clone {
        self.data().outputs.clone().map(|index| self.graph.value(index))
    }

    /// Returns the op and its inputs, if the op is a `T` and has `N` inputs.
    pub fn matching<T: Op, const N: usize>(self) -> Option<(&'a T, [Value<'a>; N])> {
        let (op, inputs) =
            (self.op().downcast_ref()?, <[usize; N]>::try_from(&self.data().inputs[..]));
        Some((op, inputs.ok()?.map(|index| self.graph.value(index))))
    }

    /// Returns the source line and the regions that the op comes from.
    pub fn site(self) -> &'a Site {
        &self.data().site
    }

    /// Returns the node at `index` in the same graph.
    pub(crate) fn sibling(self, index: usize) -> Self {
        Self { index, ..self }
    }

    /// Returns whether the host reads the node's inputs, to decide what to run or a result's size.
    pub(crate) fn reads_values(self) -> bool {
        let op = self.op();
        !self.data().binds.is_empty() || op.is::<Deferred>() || !control::subgraphs(op).is_empty()
    }

    pub(crate) fn must_run(self) -> bool {
        self.data().must_run()
    }

    pub(crate) fn data(self) -> &'a NodeData {
        &self.graph.nodes[self.index]
    }
}

/// One tensor of a [`Graph`]: an input, a constant, or a result of an op.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    graph: &'a Graph,
    index: usize,
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Value")
            .field("index", &self.index)
            .field("spec", &self.spec())
            .finish_non_exhaustive()
    }
}

impl PartialEq for Value<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index && std::ptr::eq(self.graph, other.graph)
    }
}

impl<'a> Value<'a> {
    /// Returns the value's index, which is unique within its graph.
    pub fn index(self) -> usize {
        self.index
    }

    /// Its shape, element type and device.
    pub fn spec(self) -> &'a Spec {
        &self.data().spec
    }

    /// Returns the size of each axis as a plain number. If a pass reads these, the graph that it
    /// produces is only valid for those sizes.
    #[track_caller]
    pub fn shape(self) -> &'a [usize] {
        self.spec().shape()
    }

    /// The size along each axis, which may vary from call to call.
    pub fn dims(self) -> &'a [Size] {
        self.spec().dims()
    }

    /// Whether it has the sizes of `other` at every call.
    pub fn is_shaped_like(self, other: Self) -> bool {
        size::are_same(self.dims(), other.dims())
    }

    /// Returns the node that produces this value, or `None` for an input or a constant.
    pub fn maker(self) -> Option<Node<'a>> {
        if let Source::Node(index) = self.data().source {
            Some(self.graph.node(index))
        } else {
            None
        }
    }

    /// Calls [`Node::matching`] on the node that produces this value.
    pub fn made_by<T: Op, const N: usize>(self) -> Option<(&'a T, [Value<'a>; N])> {
        self.maker()?.matching()
    }

    /// Returns the value's tensor, if it is a constant with known elements that no context tracks.
    pub fn constant(self) -> Option<&'a Tensor> {
        self.data().source.constant().filter(|tensor| is_plain(tensor))
    }

    /// Each [`Node`] that reads it, once for each time that it does.
    pub fn readers(self) -> impl ExactSizeIterator<Item = Node<'a>> {
        self.data().readers.iter().map(|&index| self.graph.node(index))
    }

    /// Whether it is needed after the graph has run.
    pub fn is_result(self) -> bool {
        self.data().is_result
    }

    /// The number of elements.
    pub(crate) fn count(self) -> Size {
        size::product(self.dims())
    }

    /// Returns the number of elements in the call that was captured.
    pub(crate) fn usual_len(self) -> usize {
        self.dims().iter().map(|size| size.hint() as usize).product()
    }

    fn data(self) -> &'a ValueData {
        &self.graph.values[self.index]
    }
}

/// Returns whether a tensor is concrete (not a placeholder), and no context tracks it.
pub(crate) fn is_plain(tensor: &Tensor) -> bool {
    !tensor.storage().is_placeholder() && tensor.identity().is_some()
}
