//! The context that records how tensors were computed, and the backward pass over that record.
//!
//! The record is a graph that hangs off the tensors. It owns nothing but each op's derivative, so a
//! branch that is dropped frees its activations at once, and the backward pass frees them as it goes.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::{SmallVec, smallvec};

use super::recompute::{Deferred, Replays, Scope};
use super::{needs_rule, through_parts};
use crate::context::{Backward, Call, Context, Key, Origin, Shared, marked};
use crate::op::derivative::{Changes, Forwards};
use crate::op::{Derivative, Forward, Outputs, Spec};
use crate::{Result, Tensor, size, within};

pub(super) struct Tape {
    key: Key<Edge>,
    nodes: AtomicU64,
    /// The scope of a `recompute` that began before this tape did. The tape ignores that scope.
    outer_scope: Option<Scope>,
}

/// Identifies a tensor on the tape, as one result of one node.
#[derive(Clone)]
pub(super) struct Edge {
    node: Shared<Node>,
    output: usize,
}

struct Node {
    /// The node's id, which is greater than the id of every node that it depends on.
    id: u64,
    specs: Outputs<Spec>,
    /// How the results were computed. It is `None` for a leaf.
    step: Option<Step>,
}

struct Step {
    rule: Rule,
    inputs: SmallVec<[Option<Edge>; 2]>,
    origin: Origin,
}

enum Rule {
    Kept(Derivative),
    Deferred(Deferred),
}

impl Context for Tape {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let inputs: SmallVec<_> = call.inputs().iter().map(|x| self.edge(x)).collect();
        let scope = Scope::current().filter(|scope| Some(scope) != self.outer_scope.as_ref());
        let segment =
            scope.filter(|_| !call.op().is_effect()).and_then(|scope| scope.segment(self));
        if segment.is_none() && inputs.iter().all(Option::is_none) {
            return call.proceed();
        }
        // The tensors that go to outer contexts or into a rule are taken off this tape, though they
        // may still be on an outer one.
        let stripped = self.key.strip_all(call.inputs());
        let plain: SmallVec<[_; 4]> = stripped.iter().map(|x| &**x).collect();
        let needs_rule = needs_rule(&call);
        let wanted: SmallVec<[_; 8]> = inputs.iter().map(|x| needs_rule && x.is_some()).collect();
        let mut forward = Forward::new(call.with_handles(&plain), &wanted, false);
        let Some(derivative) = backward_rule(&mut forward)? else { return through_parts(call) };
        let (mut outputs, is_constant) = (forward.finish()?, !derivative.has_backward_rule());
        let rule = match segment {
            Some(segment) => Rule::Deferred(segment.log(&forward, call.location(), &mut outputs)),
            None => Rule::Kept(derivative),
        };
        if is_constant {
            return Ok(outputs);
        }
        let step = Step { rule, inputs, origin: Origin::new(call.location()) };
        Ok(self.add_node(&outputs, Some(step)))
    }
}

/// Returns the op's derivative, keeping only the backward rules for the inputs that need gradients.
pub(crate) fn backward_rule(forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
    if !forward.wanted.contains(&true) {
        return Ok(Some(Derivative::new()));
    }
    let Some(mut derivative) = forward.op.derivative(forward)? else { return Ok(None) };
    if let Some(Forwards::Rule(rule)) = derivative.forwards.take()
        && !derivative.has_backward_rule()
    {
        let inputs = forward.inputs.iter().zip(forward.wanted);
        let specs: Vec<_> = inputs.map(|(x, wanted)| wanted.then(|| Spec::like(x))).collect();
        derivative = Derivative::joint(move |at_outputs| transposed(&specs, &rule, at_outputs));
    }
    derivative.keep(forward.wanted);
    Ok(Some(derivative))
}

/// Applies the transpose of a linear `map` to `seeds`. The map takes tensors like `specs`.
pub(super) fn transposed(
    specs: &[Option<Spec>],
    map: impl FnOnce(&[Option<Tensor>]) -> Result<Changes>,
    seeds: &[Option<Tensor>],
) -> Result<Changes> {
    // A linear map has the same derivative everywhere. It is taken at ones, since zeros would mask a
    // slope that isn't finite.
    let tape = Tape::new();
    let ones = |spec: &Spec| Ok(tape.watch(&spec.filled(1)?));
    let point = specs.iter().map(|spec| spec.as_ref().map(ones).transpose());
    let point = point.collect::<Result<Changes>>()?;
    let seed =
        |(y, seed): (Option<Tensor>, &Option<Tensor>)| Some((tape.edge(&y?)?, seed.clone()?));
    let results = tape.record(|| map(&point))?;
    let gradients = tape.pull_back(results.into_iter().zip(seeds).filter_map(seed).collect())?;
    Ok(point.iter().map(|x| gradients.at(x.as_ref()?)).collect())
}

impl Tape {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { key: Key::new(), nodes: AtomicU64::new(0), outer_scope: Scope::current() })
    }

    /// A handle on `tensor` whose gradient can be asked for.
    pub(super) fn watch(&self, tensor: &Tensor) -> Tensor {
        self.add_node(std::slice::from_ref(tensor), None)[0].clone()
    }

    /// Returns a handle on `tensor` that this tape doesn't track.
    pub(super) fn forget(&self, tensor: &Tensor) -> Tensor {
        self.key.strip(tensor)
    }

    /// Whether `tensor` depends on one that is watched.
    pub(super) fn has(&self, tensor: &Tensor) -> bool {
        self.key.get(tensor).is_some()
    }

    /// Returns the position of `tensor` on this tape, if it depends on a watched tensor.
    pub(super) fn edge(&self, tensor: &Tensor) -> Option<Edge> {
        self.key.get(tensor).cloned()
    }

    pub(super) fn record<R>(self: &Arc<Self>, body: impl FnOnce() -> R) -> R {
        self.key.requiring(|| within(Arc::clone(self), body))
    }

    fn add_node(&self, outputs: &[Tensor], step: Option<Step>) -> Outputs {
        let id = self.nodes.fetch_add(1, Ordering::Relaxed);
        let node = Shared::new(Node { id, specs: outputs.iter().map(Spec::like).collect(), step });
        let track = |(output, tensor): (usize, &Tensor)| match tensor.dtype().is_differentiable() {
            true => self.key.attach(tensor, Edge { node: node.clone(), output }),
            false => tensor.clone(),
        };
        outputs.iter().enumerate().map(track).collect()
    }

    /// Runs the backward pass from some results, each with its gradient.
    pub(super) fn pull_back(&self, seeds: Vec<(Edge, Tensor)>) -> Result<Gradients<'_>> {
        let (mut pending, mut replays) = (Pending::default(), Replays::default());
        for (edge, seed) in seeds {
            // A seed with several elements may use zeros as a mask, as each row of a Jacobian does.
            let is_masked = !seed.count().is(1);
            pending.add(&edge, seed, is_masked)?;
        }
        let mut leaves = BTreeMap::new();
        // Every use of a node has a greater id, so its gradient is complete when its turn comes.
        while let Some((id, Reached { node, mut gradients, is_masked })) = pending.0.pop_last() {
            let Some(Step { rule, inputs, origin }) = &node.step else {
                leaves.extend(gradients[0].take().map(|gradient| (id, gradient)));
                continue;
            };
            let derivative = match rule {
                Rule::Kept(derivative) => derivative,
                Rule::Deferred(deferred) => &replays.take(deferred)?,
            };
            let edge = |input: usize| inputs.get(input).and_then(Option::as_ref);
            let shape = |input| edge(input).map(|edge| edge.node.specs[edge.output].dims());
            let are_inputs_masked = is_masked || !derivative.masks_nothing;
            let add = |input, gradient| {
                edge(input).map_or(Ok(()), |edge| pending.add(edge, gradient, are_inputs_masked))
            };
            let run = || {
                let outcome = derivative.pull_back(&gradients, is_masked, shape, add);
                outcome.map_err(|error| error.or_in_op("grad"))
            };
            origin.revisit(|| marked(Backward, run))?;
        }
        Ok(Gradients { tape: self, leaves })
    }
}

/// Returns the number of elements in all the tensors that a backward pass from `results` may hold
/// a gradient for.
pub(super) fn elements_behind<'a>(results: impl Iterator<Item = &'a Edge>) -> usize {
    let (mut waiting, mut seen, mut total) = (Vec::from_iter(results), HashSet::new(), 0usize);
    while let Some(Edge { node, .. }) = waiting.pop() {
        if seen.insert(node.id) {
            let counts = node.specs.iter().map(|spec| size::product(spec.dims()).hint() as usize);
            total = counts.fold(total, usize::saturating_add);
            waiting.extend(node.step.iter().flat_map(|step| step.inputs.iter().flatten()));
        }
    }
    total
}

/// A node that has received a gradient, but whose backward rule hasn't run yet.
struct Reached {
    node: Shared<Node>,
    /// The gradient so far at each result.
    gradients: SmallVec<[Option<Tensor>; 1]>,
    /// Whether an op on the way here may have masked elements out: see
    /// `Derivative::masking_nothing`.
    is_masked: bool,
}

/// The nodes that are waiting for their backward rules to run, by id.
#[derive(Default)]
struct Pending(BTreeMap<u64, Reached>);

impl Pending {
    fn add(
        &mut self,
        Edge { node, output }: &Edge,
        gradient: Tensor,
        is_masked: bool,
    ) -> Result<()> {
        let new = || Reached {
            node: node.clone(),
            gradients: smallvec![None; node.specs.len()],
            is_masked,
        };
        let reached = self.0.entry(node.id).or_insert_with(new);
        reached.is_masked |= is_masked;
        let sum = &mut reached.gradients[*output];
        *sum = Some(match sum.take() {
            Some(earlier) => (earlier + gradient)?,
            None => gradient,
        });
        Ok(())
    }
}

pub(super) struct Gradients<'a> {
    tape: &'a Tape,
    leaves: BTreeMap<u64, Tensor>,
}

impl Gradients<'_> {
    /// Returns the gradient of a watched tensor, or `None` if the backward pass didn't reach it.
    pub(super) fn at(&self, leaf: &Tensor) -> Option<Tensor> {
        self.leaves.get(&self.tape.key.get(leaf)?.node.id).cloned()
    }
}
