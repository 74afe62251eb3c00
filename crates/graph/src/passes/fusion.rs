//! Fusing element-wise ops with each other and with reductions and norms, for a device that generates kernels.
//!
//! Going backwards, a node joins the *cluster* of its first reader, and runs when that cluster's last
//! node would have. Every other reader comes later, so the cluster can hand it the value too.

use std::collections::{BTreeSet, HashMap};

use overdub_core::op::*;
use overdub_core::{Result, Size, size};

use super::pattern::{is_generated, widened};
use crate::rewrite::Rewriter;
use crate::{Graph, Node, Value};

/// The most nodes in a cluster, and the most tensors that it reads. Their buffers must all be bound
/// to one kernel, and Metal allows 31.
const MAX_NODES: usize = 24;
const MAX_INPUTS: usize = 14;
/// The most elements of a value whose computation is put off, which keeps its inputs alive.
const MAX_DELAYED: usize = 1 << 14;

/// Whether each element of the op's results follows from the same one of its inputs.
pub(super) fn is_elementwise(op: &dyn Op) -> bool {
    if let Some(fusion) = op.downcast_ref::<Fusion>() {
        return fusion.steps().all(|(op, _)| is_elementwise(op));
    }
    let activation = op.downcast_ref::<ActivationGrad>().map(|gradient| &gradient.activation as _);
    Chain::accepts(activation.unwrap_or(op))
        || op.is::<Cast>()
        || op.is::<MaskNan>()
        || op.is::<AdamStep>()
        || op.is::<SgdStep>()
}

/// Whether the op is one of those that reduce or normalise their first input.
fn is_reducing(op: &dyn Op) -> bool {
    macro_rules! is_any {
        ($($op:ty),*) => { $(op.is::<$op>())||* };
    }
    let is_sum_or_extreme =
        |op: &Reduce| matches!(op.reduction, Reduction::Sum | Reduction::Max | Reduction::Min);
    op.downcast_ref().is_some_and(is_sum_or_extreme)
        || is_any!(
            Softmax,
            SoftmaxGrad,
            LogSumExp,
            ClassLosses,
            ClassLossesGrad,
            LayerNorm,
            LayerNormGrad,
            Normalize
        )
        || is_any!(
            BatchNorm,
            BatchNormGrad,
            BatchMoments,
            BatchNormParameterGrad,
            BatchNormInputGrad
        )
}

/// Returns the shape that a node's kernel passes over, if the node can be fused.
fn domain(node: Node<'_>) -> Option<&[Size]> {
    let op = Some(node.op()).filter(|op| is_generated(node) && !op.is::<Fusion>())?;
    let mut values = node
        .outputs()
        .filter(|_| is_elementwise(op))
        .chain(node.inputs().filter(|_| is_reducing(op)));
    values.next().map(Value::dims)
}

/// Whether a reader can compute `value` as it goes, instead of reading it from memory.
fn can_inline(reader: Node<'_>, value: Value<'_>) -> bool {
    let is_donated = reader.inputs().take(reader.op().donated()).any(|input| input == value);
    !is_donated && domain(reader).is_some_and(|domain| size::are_same(domain, value.dims()))
}

/// Returns the nodes whose kernels read a value. Widening a 16-bit float costs less than reading it
/// as an `f32`, so each reader that can does that for itself.
fn consumers(value: Value<'_>) -> Vec<Node<'_>> {
    let mut all = Vec::new();
    for reader in value.readers() {
        match reader.outputs().next().filter(|_| is_inlined(reader)) {
            Some(wide) => all.extend(wide.readers()),
            None => all.push(reader),
        }
    }
    all
}

/// Whether the node is a widening cast that all of its readers do for themselves.
fn is_inlined(node: Node<'_>) -> bool {
    let is_local = |y: Value<'_>| !y.is_result() && y.readers().all(|reader| can_inline(reader, y));
    widened(node).is_some() && node.outputs().all(is_local)
}

/// Returns the nodes in the order that they are to run in. A reduction comes right after its input, so
/// that the two can be fused. Small side computations that only lead to results, such as running
/// statistics, go last, so that they keep no cluster apart.
fn schedule(graph: &Graph) -> Vec<Node<'_>> {
    let mut is_delayed = vec![false; graph.nodes().len()];
    for node in graph.nodes().rev() {
        let is_light = is_generated(node) && (is_elementwise(node.op()) || node.op().is::<View>());
        let can_wait = |y: Value<'_>| {
            y.usual_len() <= MAX_DELAYED && y.readers().all(|reader| is_delayed[reader.index()])
        };
        is_delayed[node.index()] = is_light && node.outputs().all(can_wait);
    }
    let mut nodes = Vec::from_iter(graph.nodes().filter(|&node| !is_inlined(node)));
    nodes.sort_by_key(|&node| {
        let source = node.matching::<Reduce, 1>().and_then(|(_, [x])| x.maker());
        (is_delayed[node.index()], source.filter(|_| is_generated(node)).unwrap_or(node).index())
    });
    nodes
}

/// Some nodes that run as one op, from the last to the first.
struct Cluster<'a>(Vec<Node<'a>>);

impl<'a> Cluster<'a> {
    fn contains(&self, node: Node<'_>) -> bool {
        self.0.iter().any(|member| member.index() == node.index())
    }

    /// Returns its nodes from first to last, with the casts that they do for themselves.
    fn steps(&self) -> Vec<Node<'a>> {
        let makers = self.0.iter().flat_map(|member| member.inputs()).filter_map(Value::maker);
        let all = makers.filter(|&maker| is_inlined(maker)).chain(self.0.iter().copied());
        BTreeSet::from_iter(all.map(Node::index))
            .into_iter()
            .map(|index| self.0[0].sibling(index))
            .collect()
    }

    /// Returns `firsts`, and then the other values that it reads from outside.
    fn inputs(&self, mut firsts: Vec<Value<'a>>) -> Vec<Value<'a>> {
        let steps = self.steps();
        let is_made =
            |value: Value<'a>| steps.iter().any(|step| step.outputs().any(|y| y == value));
        for value in steps.iter().flat_map(|step| step.inputs()) {
            if !is_made(value) && !firsts.contains(&value) {
                firsts.push(value);
            }
        }
        firsts
    }

    fn outputs(&self) -> Vec<Value<'a>> {
        if self.0[0].op().donated() > 0 {
            return self.0[0].outputs().collect();
        }
        let is_wanted = |y: &Value<'a>| {
            y.is_result() || consumers(*y).into_iter().any(|reader| !self.contains(reader))
        };
        self.0.iter().rev().flat_map(|member| member.outputs()).filter(is_wanted).collect()
    }

    /// Whether a node may join, given that this cluster comes first among those that read it.
    fn accepts(&self, node: Node<'a>) -> bool {
        let Some(shape) = domain(node).filter(|_| node.op().donated() == 0) else { return false };
        // An op that works in place has no room for further results.
        let hands_on = self.0[0].op().donated() == 0;
        let suits = |(position, y): (usize, Value<'a>)| {
            let is_streamed = position == 0 && size::are_same(y.dims(), shape);
            let reads_well = |reader: Node<'a>| match self.contains(reader) {
                true => is_streamed && can_inline(reader, y),
                false => hands_on,
            };
            (hands_on || !y.is_result()) && consumers(y).into_iter().all(reads_well)
        };
        let has_room = self.0.len() < MAX_NODES
            && self.inputs(Vec::new()).len() + node.inputs().len() <= MAX_INPUTS + 1;
        has_room && (hands_on || is_elementwise(node.op())) && node.outputs().enumerate().all(suits)
    }

    /// Returns the inputs that its results may overwrite. `replaced` has, for each result that is a
    /// new state, the input that held the old one.
    fn donated(
        &self,
        outputs: &[Value<'a>],
        replaced: &HashMap<usize, Value<'a>>,
    ) -> Vec<Value<'a>> {
        let last = self.0[0];
        match outputs {
            _ if last.op().donated() > 0 => last.inputs().take(last.op().donated()).collect(),
            [y] if self.0.iter().all(|member| is_elementwise(member.op())) => {
                let is_read = |old: &Value<'a>| self.inputs(Vec::new()).contains(old);
                replaced.get(&y.index()).copied().filter(is_read).into_iter().collect()
            }
            _ => Vec::new(),
        }
    }

    fn emit(
        &self,
        rewriter: &mut Rewriter<'_>,
        replaced: &HashMap<usize, Value<'a>>,
    ) -> Result<()> {
        let (last, steps) = (self.0[0], self.steps());
        if domain(last).is_none() {
            return rewriter.copy(last);
        }
        let outputs = self.outputs();
        let donated = self.donated(&outputs, replaced);
        if steps.len() == 1 && donated.len() == last.op().donated() {
            return rewriter.copy(last);
        }
        let (is_in_place, inputs) = (!donated.is_empty(), self.inputs(donated));
        let values = Vec::from_iter(
            inputs.iter().copied().chain(steps.iter().flat_map(|step| step.outputs())),
        );
        let position = |value| values.iter().position(|&other| other == value);
        let fusion = steps.iter().fold(Fusion::new(), |fusion, step| {
            fusion.then(step.op(), &Vec::from_iter(step.inputs().filter_map(position)))
        });
        let fusion =
            fusion.returning(&Vec::from_iter(outputs.iter().copied().filter_map(position)));
        rewriter.add(last, &if is_in_place { fusion.in_place() } else { fusion }, &inputs, &outputs)
    }
}

/// Returns, for each result that has the path and the spec of an input, that input.
fn replaced_inputs(graph: &Graph) -> HashMap<usize, Value<'_>> {
    let inputs = HashMap::<_, _>::from_iter(graph.inputs());
    let replaced = |(path, new): (&str, Value<'_>)| {
        let kind = |value: Value<'_>| (value.spec().dtype(), value.spec().device().clone());
        let old =
            inputs.get(path).filter(|&&old| old.is_shaped_like(new) && kind(old) == kind(new))?;
        Some((new.index(), *old))
    };
    graph.outputs().chain(graph.updates()).filter_map(replaced).collect()
}

/// Returns the graph with each cluster as one [`Fusion`].
pub(super) fn fused(graph: &Graph) -> Result<Graph> {
    // The clusters are made from the last to the first, so a greater index runs earlier.
    let (mut clusters, mut homes) = (Vec::<Cluster<'_>>::new(), vec![0; graph.nodes().len()]);
    for node in schedule(graph).into_iter().rev() {
        let first = node.outputs().flat_map(consumers).map(|reader| homes[reader.index()]).max();
        match first.filter(|&first| clusters[first].accepts(node)) {
            Some(first) => {
                homes[node.index()] = first;
                clusters[first].0.push(node);
            }
            None => {
                homes[node.index()] = clusters.len();
                clusters.push(Cluster(vec![node]));
            }
        }
    }
    let replaced = replaced_inputs(graph);
    graph.recaptured(clusters.iter().rev(), |rewriter, cluster| cluster.emit(rewriter, &replaced))
}
