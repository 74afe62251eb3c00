//! The ops of a graph that a GPU can run as one piece, and those that must come before and after them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use overdub_core::backend::Repeater;
use overdub_core::op::Progression;
use overdub_core::{Device, Result, Tensor};

use super::donation::Donations;
use super::order::Dependencies;
use super::run::Run;
use crate::{Graph, Node, Value};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Before,
    Inside,
    After,
}

pub(super) struct Stretch {
    device: Device,
    /// The nodes that run first: effects, transfers and other devices' ops, such as drawing a
    /// random key and uploading it.
    before: Vec<usize>,
    /// The nodes that the device records, each with the values that are dropped after it.
    inside: Vec<(usize, Vec<usize>)>,
    after: Vec<usize>,
    /// The non-constant values that the recorded part reads, and its results that are needed
    /// afterwards.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    /// The inputs that the recorded part may overwrite.
    donated: Vec<usize>,
    has_run: AtomicBool,
}

impl Stretch {
    /// Finds the part of the graph that a GPU can record. Returns `None` on the CPU, or if the
    /// device would have to wait for the host midway.
    pub(super) fn of(
        graph: &Graph,
        dependencies: &Dependencies,
        donations: &Donations,
        order: &[usize],
    ) -> Option<Self> {
        let mut devices = graph.values.iter().map(|value| value.spec.device());
        let device = devices.find(|&device| *device != Device::cpu())?;
        if graph.nodes().any(Node::reads_values) {
            return None;
        }
        let (mut phases, mut times) = (vec![Phase::Before; order.len()], vec![0; order.len()]);
        for (time, node) in order.iter().map(|&index| graph.node(index)).enumerate() {
            // A progression is uploaded, which a device can't record.
            let is_local = !node.op().is_effect()
                && !node.op().is::<Progression>()
                && node.inputs().chain(node.outputs()).all(|value| value.spec().device() == device);
            let latest =
                dependencies.before[node.index()].iter().map(|&earlier| phases[earlier]).max();
            times[node.index()] = time;
            phases[node.index()] = match (is_local, latest) {
                (true, Some(Phase::After)) => return None,
                (true, _) => Phase::Inside,
                (false, None | Some(Phase::Before)) => Phase::Before,
                (false, _) => Phase::After,
            };
        }

        let is_read_after =
            |value: Value<'_>| value.readers().any(|reader| phases[reader.index()] == Phase::After);
        let is_donated = |value: usize| donations.successors(value).next().is_some();
        let is_lost = |value: Value<'_>| is_donated(value.index()) && is_read_after(value);
        // The host would need a value after the device had overwritten it.
        if graph.nodes().flat_map(Node::outputs).any(is_lost) {
            return None;
        }
        let all =
            |phase| Vec::from_iter(order.iter().copied().filter(|&node| phases[node] == phase));
        let is_inside = |node: Node<'_>| phases[node.index()] == Phase::Inside;
        let is_given =
            |value: &Value<'_>| value.constant().is_none() && !value.maker().is_some_and(is_inside);
        let inside = || graph.nodes().filter(|&node| is_inside(node));
        let inputs =
            BTreeSet::from_iter(inside().flat_map(Node::inputs).filter(is_given).map(Value::index));
        // After an error, these stand in for the inputs that were donated.
        let successors =
            BTreeSet::from_iter(inputs.iter().flat_map(|&input| donations.successors(input)));
        let (mut outputs, mut dead) = (Vec::new(), vec![Vec::new(); order.len()]);
        for node in inside() {
            for value in node.outputs() {
                let last = value.readers().map(Node::index).max_by_key(|&reader| times[reader]);
                let is_successor = successors.contains(&value.index());
                if value.is_result()
                    || !value.readers().all(is_inside)
                    || is_successor && !is_donated(value.index())
                {
                    outputs.push(value.index());
                } else if !is_successor {
                    dead[last.unwrap_or(node.index())].push(value.index());
                }
            }
        }
        // A recording copies what enters and leaves it, and a device knows no complex storage.
        if inputs
            .iter()
            .chain(&outputs)
            .any(|&value| graph.value(value).spec().dtype().is_complex())
        {
            return None;
        }
        let with_dead = |node: usize| (node, std::mem::take(&mut dead[node]));
        Some(Self {
            device: device.clone(),
            before: all(Phase::Before),
            inside: all(Phase::Inside).into_iter().map(with_dead).collect(),
            after: all(Phase::After),
            donated: inputs
                .iter()
                .copied()
                .filter(|&input| is_donated(input) && !is_read_after(graph.value(input)))
                .collect(),
            inputs: inputs.into_iter().collect(),
            outputs,
            has_run: false.into(),
        })
    }

    pub(super) fn repeater(&self) -> Option<Box<dyn Repeater>> {
        self.device.repeater()
    }

    /// Runs the whole graph.
    pub(super) fn run(&self, run: &mut Run<'_>, repeater: &mut dyn Repeater) -> Result<()> {
        let (plan, binding) = (run.plan, run.binding);
        let routine = |inputs: &mut Vec<Tensor>| {
            let mut run = Run::new(plan, &[], binding);
            run.set_all(&self.inputs, inputs.drain(..));
            for (node, dead) in &self.inside {
                run.alone(*node).inspect_err(|_| *inputs = run.latest(&self.inputs))?;
                dead.iter().for_each(|&value| drop(run.values[value].take()));
            }
            Ok(run.get_all(&self.outputs))
        };
        run.branch(&self.before)?;
        let mut inputs = run.get_all(&self.inputs);
        self.donated.iter().for_each(|&value| drop(run.values[value].take()));
        if !self.has_run.swap(true, Ordering::Relaxed) {
            repeater.prepare(&routine, &inputs);
        }
        match repeater.call(&routine, &mut inputs) {
            Ok(outputs) => run.set_all(&self.outputs, outputs),
            Err(error) => {
                run.set_all(&self.inputs, inputs);
                return Err(error);
            }
        }
        run.branch(&self.after)
    }
}
