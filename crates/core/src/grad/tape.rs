//! The context that records how tensors were computed, and the backward pass over that record.
//!
//! The record is a graph that hangs off the tensors. It owns nothing but each op's pullback, so a
//! branch that is dropped frees its activations at once, and the backward pass frees them as it goes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::{SmallVec, smallvec};

use crate::context::{Backward, Call, Context, Key, Origin, Shared, marked};
use crate::error::{InOp, ensure};
use crate::op::{Forward, Outputs, Pullback, Spec};
use crate::{Error, ErrorKind, Result, Tensor, within};

#[derive(Default)]
pub(super) struct Tape {
    key: Key<Edge>,
    nodes: AtomicU64,
}

/// Which result of which node a tensor is.
#[derive(Clone)]
struct Edge {
    node: Shared<Node>,
    output: usize,
}

struct Node {
    /// Greater than that of every node it depends on.
    id: u64,
    specs: Outputs<Spec>,
    /// A leaf has none.
    step: Option<Step>,
}

struct Step {
    pullback: Pullback,
    inputs: SmallVec<[Option<Edge>; 2]>,
    origin: Origin,
}

impl Context for Tape {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let inputs: SmallVec<_> = call.inputs().iter().map(|x| self.key.get(x).cloned()).collect();
        if inputs.iter().all(Option::is_none) {
            return call.proceed();
        }
        // What goes outwards or into a pullback is off this tape, though it may be on an outer one.
        let plain: SmallVec<[_; 4]> = call.inputs().iter().map(|x| self.forget(x)).collect();
        let plain: SmallVec<[_; 4]> = plain.iter().collect();
        let mut forward = Forward { call: call.with_handles(&plain), outputs: None };
        if !call.specs().iter().any(|spec| spec.dtype().is_float()) {
            return forward.call.proceed();
        }
        let Some(mut pullback) = call.op().pullback(&mut forward)? else {
            let message = "it has no derivative rule, and no parts to get one from";
            return call.decompose()?.ok_or_else(|| Error::new(ErrorKind::Unsupported, message));
        };
        let outputs = forward.outputs.map_or_else(|| forward.call.proceed(), Ok)?;
        if !pullback.keep(|input| matches!(inputs.get(input), Some(Some(_)))) {
            return Ok(outputs);
        }
        let step = Step { pullback, inputs, origin: Origin::new(call.location()) };
        Ok(self.add_node(&outputs, Some(step)))
    }
}

impl Tape {
    /// A handle on `tensor` whose gradient can be asked for.
    pub(super) fn watch(&self, tensor: &Tensor) -> Tensor {
        self.add_node(std::slice::from_ref(tensor), None)[0].clone()
    }

    /// A handle on `tensor` that is off this tape.
    pub(super) fn forget(&self, tensor: &Tensor) -> Tensor {
        self.key.strip(tensor)
    }

    pub(super) fn record<R>(self: &Arc<Self>, body: impl FnOnce() -> R) -> R {
        self.key.requiring(|| within(Arc::clone(self), body))
    }

    fn add_node(&self, outputs: &[Tensor], step: Option<Step>) -> Outputs {
        let id = self.nodes.fetch_add(1, Ordering::Relaxed);
        let node = Shared::new(Node { id, specs: outputs.iter().map(Spec::like).collect(), step });
        let track = |(output, tensor): (usize, &Tensor)| match tensor.dtype().is_float() {
            true => self.key.attach(tensor, Edge { node: node.clone(), output }),
            false => tensor.clone(),
        };
        outputs.iter().enumerate().map(track).collect()
    }

    /// Runs the backward pass from `output`, whose gradient is `seed`.
    pub(super) fn pull_back(&self, output: Tensor, seed: Tensor) -> Result<Gradients<'_>> {
        let mut pending = Pending::default();
        if let Some(edge) = self.key.get(&output) {
            pending.add(edge, seed)?;
        }
        drop(output);
        let mut leaves = BTreeMap::new();
        // Every use of a node has a greater id, so its gradient is complete when its turn comes.
        while let Some((id, (node, mut gradients))) = pending.0.pop_last() {
            let Some(Step { pullback, inputs, origin }) = &node.step else {
                leaves.extend(gradients[0].take().map(|gradient| (id, gradient)));
                continue;
            };
            let add = |input: usize, gradient| match inputs.get(input) {
                Some(Some(edge)) => pending.add(edge, gradient),
                _ => Ok(()),
            };
            origin.revisit(|| marked(Backward, || pullback.run(&gradients, add)))?;
        }
        Ok(Gradients { tape: self, leaves })
    }
}

/// The gradient so far at each result of a node.
type Sums = SmallVec<[Option<Tensor>; 1]>;

/// The nodes that have been reached but not yet passed, by id.
#[derive(Default)]
struct Pending(BTreeMap<u64, (Shared<Node>, Sums)>);

impl Pending {
    fn add(&mut self, Edge { node, output }: &Edge, gradient: Tensor) -> Result<()> {
        let shape = node.specs[*output].shape();
        let check = || {
            ensure!(
                gradient.shape() == shape,
                Invalid,
                "a rule gave this gradient for the shape {shape:?}"
            );
            Ok(())
        };
        check().in_op("grad", &[&gradient])?;
        let new = || (node.clone(), smallvec![None; node.specs.len()]);
        let sum = &mut self.0.entry(node.id).or_insert_with(new).1[*output];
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
    /// The gradient at a watched tensor. Any other tensor's is zero.
    pub(super) fn at(&self, leaf: &Tensor) -> Result<Tensor> {
        let found = self.tape.key.get(leaf).and_then(|edge| self.leaves.get(&edge.node.id));
        found.cloned().map_or_else(|| leaf.full_like(0), Ok)
    }
}
