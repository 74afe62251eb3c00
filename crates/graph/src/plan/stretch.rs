//! The ops of a graph that a GPU can run as one piece, and those that must come before and after them.

use std::collections::BTreeSet;

use overdub_core::backend::Repeater;
use overdub_core::op::Progression;
use overdub_core::{Device, Result, Tensor};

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
}

impl Stretch {
    /// Finds the part of the graph that a GPU can record. Returns `None` on the CPU, or if the
    /// device would have to wait for the host midway.
    pub(super) fn of(graph: &Graph, dependencies: &Dependencies, order: &[usize]) -> Option<Self> {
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

        let all =
            |phase| Vec::from_iter(order.iter().copied().filter(|&node| phases[node] == phase));
        let is_inside = |node: Node<'_>| phases[node.index()] == Phase::Inside;
        let is_given =
            |value: &Value<'_>| value.constant().is_none() && !value.maker().is_some_and(is_inside);
        let (mut inputs, mut outputs) = (BTreeSet::new(), Vec::new());
        let mut dead = vec![Vec::new(); order.len()];
        for node in graph.nodes().filter(|&node| is_inside(node)) {
            inputs.extend(node.inputs().filter(is_given).map(Value::index));
            for value in node.outputs() {
                let last = value.readers().map(Node::index).max_by_key(|&reader| times[reader]);
                match value.is_result() || !value.readers().all(is_inside) {
                    true => outputs.push(value.index()),
                    false => dead[last.unwrap_or(node.index())].push(value.index()),
                }
            }
        }
        let with_dead = |node: usize| (node, std::mem::take(&mut dead[node]));
        Some(Self {
            device: device.clone(),
            before: all(Phase::Before),
            inside: all(Phase::Inside).into_iter().map(with_dead).collect(),
            after: all(Phase::After),
            inputs: inputs.into_iter().collect(),
            outputs,
        })
    }

    pub(super) fn repeater(&self) -> Option<Box<dyn Repeater>> {
        self.device.repeater()
    }

    /// Runs the whole graph.
    pub(super) fn run(&self, run: &mut Run<'_>, repeater: &mut dyn Repeater) -> Result<()> {
        let (plan, graph, binding) = (run.plan, &run.plan.graph, run.binding);
        let routine = |inputs: &[Tensor]| {
            let mut run = Run::new(plan, &[], binding);
            run.set_all(&self.inputs, inputs.iter().cloned());
            for (node, dead) in &self.inside {
                run.node(graph.node(*node))?;
                dead.iter().for_each(|&value| drop(run.values[value].take()));
            }
            Ok(run.get_all(&self.outputs))
        };
        run.branch(&self.before)?;
        let outputs = repeater.call(&routine, &run.get_all(&self.inputs))?;
        run.set_all(&self.outputs, outputs);
        run.branch(&self.after)
    }
}
