//! One run of a plan.

use std::sync::{Mutex, OnceLock};

use overdub_core::backend::Storage;
use overdub_core::context::{Handle, Outputs, is_intercepted};
use overdub_core::op::{Op, apply_in_place, apply_into};
use overdub_core::size::{Binding, Guard};
use overdub_core::{Error, ErrorKind, Result, Tensor, ensure};
use overdub_kernels::threads;
use smallvec::SmallVec;

use super::{Plan, Step};
use crate::{Node, control, lock};

pub(super) struct Run<'a> {
    pub(super) plan: &'a Plan,
    /// Each value's tensor while it is live. Constants aren't stored here, but read from the graph.
    pub(super) values: Vec<OnceLock<Tensor>>,
    /// The plan's buffers, or an empty slice if this run uses none.
    buffers: &'a [Mutex<Option<Storage>>],
    pub(super) binding: &'a Mutex<Binding>,
}

impl<'a> Run<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        buffers: &'a [Mutex<Option<Storage>>],
        binding: &'a Mutex<Binding>,
    ) -> Self {
        let values = plan.graph.values.iter().map(|_| OnceLock::new()).collect();
        Self { plan, values, buffers, binding }
    }

    pub(super) fn get(&self, value: usize) -> &Tensor {
        let constant = || self.plan.graph.values[value].source.constant();
        let tensor = self.values[value].get().or_else(constant);
        tensor.expect("a value is made before it is read, and dropped after")
    }

    pub(super) fn get_all(&self, values: &[usize]) -> Vec<Tensor> {
        values.iter().map(|&value| self.get(value).clone()).collect()
    }

    /// Returns each value's tensor or, if that has been donated, the one that took over its memory.
    pub(super) fn latest(&self, values: &[usize]) -> Vec<Tensor> {
        let latest = |&value: &usize| {
            let mut line = [value].into_iter().chain(self.plan.donations.successors(value));
            line.find(|&value| self.values[value].get().is_some()).unwrap_or(value)
        };
        self.get_all(&Vec::from_iter(values.iter().map(latest)))
    }

    pub(super) fn set_all(&mut self, values: &[usize], tensors: impl IntoIterator<Item = Tensor>) {
        values.iter().zip(tensors).for_each(|(&value, x)| self.values[value] = x.into());
    }

    pub(super) fn steps(&mut self, may_branch: bool) -> Result<()> {
        let plan = self.plan;
        for (step, dead) in plan.steps.iter().zip(&plan.dead) {
            match &step[..] {
                [only] if only.len() == 1 => self.alone(only[0])?,
                [_, _, ..] if may_branch && !is_intercepted() => self.side_by_side(step)?,
                _ => step.iter().try_for_each(|nodes| self.branch(nodes))?,
            }
            dead.iter().for_each(|&value| drop(self.values[value].take()));
        }
        Ok(())
    }

    /// Runs a node while no other is running, so that it may overwrite the inputs that are donated to it.
    pub(super) fn alone(&mut self, node: usize) -> Result<()> {
        match self.plan.donations.of(node).is_empty() {
            true => self.node(self.plan.graph.node(node)),
            false => self.in_place(self.plan.graph.node(node)),
        }
    }

    pub(super) fn branch(&self, nodes: &[usize]) -> Result<()> {
        nodes.iter().try_for_each(|&node| self.node(self.plan.graph.node(node)))
    }

    fn side_by_side(&self, step: &Step) -> Result<()> {
        let (handle, mut outcomes) =
            (Handle::current(), Vec::from_iter(step.iter().map(|_| Ok(()))));
        threads::for_each(step.iter().zip(&mut outcomes), |(nodes, outcome)| {
            *outcome = handle.enter(|| self.branch(nodes));
        });
        outcomes.into_iter().collect()
    }

    /// Returns the node's op with this call's sizes filled in, or `None` if it has no symbolic
    /// sizes.
    fn bound(&self, node: Node<'_>) -> Option<Box<dyn Op>> {
        let binding = &mut *node.data().has_formulas.then(|| lock(self.binding))?;
        node.op().map_sizes(&mut |size| binding.evaluate(size))
    }

    /// Runs one node, and offers it its buffers. A back end only overwrites a buffer that nothing
    /// else holds, so a wrong plan can cost time but can't corrupt results.
    fn node(&self, node: Node<'_>) -> Result<()> {
        let inputs: SmallVec<[_; 8]> = node.inputs().map(|value| self.get(value.index())).collect();
        let bound = self.bound(node);
        let op = bound.as_deref().unwrap_or(node.op());
        let places = node.outputs().map(|value| {
            let place = self.buffers.get(self.plan.assignment.buffers[value.index()]?);
            place.filter(|_| !is_intercepted())
        });
        let mut offered: SmallVec<[_; 2]> =
            places.clone().map(|place| lock(place?).take()).collect();
        let outputs = node.site().revisit(|| {
            let inlined = is_intercepted().then(|| control::inlined(op, &inputs)).flatten();
            inlined.unwrap_or_else(|| apply_into(op, &inputs, &mut offered))
        })?;
        let known = inputs.iter().copied().chain(outputs.iter());
        for (index, (place, unused)) in places.zip(offered).enumerate() {
            let Some(place) = place else { continue };
            // A result that is a view of an input or of another result must not keep that storage
            // as its own buffer.
            let storage = outputs[index].storage();
            let is_new =
                || !known.clone().take(inputs.len() + index).any(|x| x.storage().is(storage));
            *lock(place) = unused.or_else(|| is_new().then(|| storage.clone()));
        }
        self.keep(node, &outputs)
    }

    /// Runs a node in place, donating the inputs that nothing else will read.
    fn in_place(&mut self, node: Node<'_>) -> Result<()> {
        let (inputs, can_donate) = (&node.data().inputs, self.plan.donations.of(node.index()));
        let mut donated = self.get_all(&inputs[..can_donate.len()]);
        let given_up = inputs.iter().zip(can_donate).filter(|(_, can_donate)| **can_donate);
        given_up.for_each(|(&value, _)| drop(self.values[value].take()));
        let (others, bound) = (self.get_all(&inputs[can_donate.len()..]), self.bound(node));
        let op = bound.as_deref().unwrap_or(node.op());
        if let Err(error) =
            node.site().revisit(|| apply_in_place(op, &mut donated, &Vec::from_iter(&others)))
        {
            self.set_all(inputs, donated);
            return Err(error);
        }
        self.keep(node, &donated.into_iter().collect())
    }

    /// Stores a node's results, and binds the symbols that they settle.
    fn keep(&self, node: Node<'_>, outputs: &Outputs) -> Result<()> {
        for (value, y) in node.outputs().zip(outputs.iter()) {
            _ = self.values[value.index()].set(y.clone());
        }
        if node.data().binds.is_empty() {
            return Ok(());
        }
        let binding = &mut *lock(self.binding);
        for value in node.outputs() {
            let y = self.get(value.index());
            let fits =
                value.dims().iter().zip(y.dims()).all(|(&size, &found)| binding.unify(size, found));
            ensure!(
                fits,
                Guard,
                "{} gave {y:?}, which the graph wasn't captured for",
                node.op().name()
            );
        }
        let guards = self.plan.guards.iter().filter(|(after, _)| *after == Some(node.index()));
        check(guards.map(|(_, guard)| guard), binding)
    }
}

pub(super) fn check<'a>(
    mut guards: impl Iterator<Item = &'a Guard>,
    binding: &mut Binding,
) -> Result<()> {
    let Some(broken) = guards.find(|guard| !guard.holds(binding)) else { return Ok(()) };
    let what = if broken.is_check() {
        "don't pass the check"
    } else {
        "differ from those that were looked at"
    };
    Err(Error::new(ErrorKind::Guard, format!("the sizes {what} at {}", broken.location())))
}
