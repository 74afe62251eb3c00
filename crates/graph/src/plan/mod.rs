//! Deciding when each op runs and where its results go, and running a graph that way.

mod branches;
mod buffers;
mod order;
mod stretch;

use std::fmt;
use std::sync::{Mutex, OnceLock};

use buffers::{Assignment, Footprint};
use order::Dependencies;
use overdub_core::backend::{Repeater, Storage};
use overdub_core::context::{Handle, is_intercepted};
use overdub_core::op::apply_into;
use overdub_core::{Adapt, Result, Tensor, ensure};
use overdub_kernels::threads;
use stretch::Stretch;

use crate::{Graph, Node, lock};

/// Runs of nodes that don't depend on each other, and that go side by side if there are several.
type Step = Vec<Vec<usize>>;

/// The storage in each of the plan's buffers. Each has its full size once the plan has run.
type Buffers = Vec<Mutex<Option<Storage>>>;

/// What one run leaves for the next.
struct Leftovers {
    buffers: Buffers,
    repeater: Option<Box<dyn Repeater>>,
}

/// A graph with an order for its ops, and with buffers that its intermediate values share.
pub struct Plan {
    graph: Graph,
    steps: Vec<Step>,
    /// The values that are dropped after each step.
    dead: Vec<Vec<usize>>,
    assignment: Assignment,
    stretch: Option<Stretch>,
    /// One for each run that has gone on at the same time.
    idle: Mutex<Vec<Leftovers>>,
}

impl Graph {
    /// Orders the ops to keep memory low, pairs up small ones for the current number of threads, and
    /// lets values that never exist together share a buffer.
    pub fn plan(self) -> Plan {
        let (footprint, dependencies) = (Footprint::of(&self), Dependencies::of(&self));
        let order = order::leanest(&self, &dependencies, &footprint);
        let steps = branches::side_by_side(&self, &dependencies, &order, threads::count());
        let mut times = vec![0; order.len()];
        for (time, step) in steps.iter().enumerate() {
            step.iter().flatten().for_each(|&node| times[node] = time);
        }
        let mut dead = vec![Vec::new(); steps.len()];
        for node in self.nodes() {
            for value in node.outputs().filter(|value| !value.is_result()) {
                let last = value.readers().chain([node]).map(|user| times[user.index()]).max();
                dead[last.unwrap_or_default()].push(value.index());
            }
        }
        Plan {
            assignment: footprint.assign(&self, &times),
            stretch: Stretch::of(&self, &dependencies, &order),
            graph: self,
            steps,
            dead,
            idle: Mutex::default(),
        }
    }
}

impl Plan {
    /// The graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The bytes of the buffers, which hold every value but the inputs, constants and results.
    pub fn buffer_bytes(&self) -> usize {
        self.assignment.bytes
    }

    /// The most bytes of those values that are needed at one time.
    pub fn live_bytes(&self) -> usize {
        self.assignment.live_bytes
    }

    /// The most branches that run side by side.
    pub fn branches(&self) -> usize {
        self.steps.iter().map(Vec::len).max().unwrap_or_default()
    }

    /// The graph's [outputs](Graph::outputs), for an argument like the one that it was captured with.
    /// Contexts see the graph's ops as they are now.
    pub fn run(&self, argument: &impl Adapt) -> Result<Vec<Tensor>> {
        let graph = &self.graph;
        let stale = "running state has changed since the graph was frozen; capture it again";
        ensure!(graph.is_up_to_date()?, Invalid, "{stale}");
        let mut leftovers = lock(&self.idle).pop().unwrap_or_else(|| Leftovers {
            buffers: (0..self.assignment.count).map(|_| Mutex::default()).collect(),
            repeater: self.stretch.as_ref().and_then(Stretch::repeater),
        });
        let whole = self.stretch.as_ref().zip(leftovers.repeater.as_mut());
        let whole = whole.filter(|_| !is_intercepted());
        let mut run = Run::new(self, if whole.is_some() { &[] } else { &leftovers.buffers });
        run.bind(argument)?;
        match whole {
            Some((stretch, repeater)) => stretch.run(&mut run, &mut **repeater)?,
            None => run.steps()?,
        }
        run.write_back(argument)?;
        let outputs = graph.outputs().map(|(_, value)| run.get(value.index()).clone()).collect();
        lock(&self.idle).push(leftovers);
        Ok(outputs)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ops, bytes) = (self.graph.nodes.len(), self.buffer_bytes());
        write!(f, "Plan({ops} ops in {} steps, with {bytes} bytes of buffers)", self.steps.len())
    }
}

struct Run<'a> {
    plan: &'a Plan,
    values: Vec<OnceLock<Tensor>>,
    /// Either all of the plan's, or none.
    buffers: &'a [Mutex<Option<Storage>>],
}

impl<'a> Run<'a> {
    fn new(plan: &'a Plan, buffers: &'a [Mutex<Option<Storage>>]) -> Self {
        let known = |constant: Option<Tensor>| constant.map_or_else(OnceLock::new, OnceLock::from);
        Self { plan, values: plan.graph.constants().map(known).collect(), buffers }
    }

    fn get(&self, value: usize) -> &Tensor {
        self.values[value].get().expect("a value is made before it is read, and dropped after")
    }

    fn bind(&mut self, argument: &impl Adapt) -> Result<()> {
        let mut inputs = self.plan.graph.inputs();
        let (count, mut given) = (inputs.len(), 0);
        argument.adapt(|leaf| {
            given += 1;
            if let Some((path, value)) = inputs.next() {
                self.values[value.index()] =
                    value.spec().matching(path, Some(leaf.tensor().clone()))?.into();
            }
            Ok(leaf.tensor().clone())
        })?;
        ensure!(given == count, Invalid, "the graph has {count} inputs, not {given}");
        Ok(())
    }

    fn write_back(&self, argument: &impl Adapt) -> Result<()> {
        let (mut updates, mut position) = (self.plan.graph.updates.iter().peekable(), 0);
        if updates.peek().is_some() {
            argument.adapt(|leaf| {
                if let Some(&(_, value)) = updates.next_if(|(input, _)| *input == position) {
                    leaf.state().map(|state| state.set(self.get(value))).transpose()?;
                }
                position += 1;
                Ok(leaf.tensor().clone())
            })?;
        }
        Ok(())
    }

    fn steps(&mut self) -> Result<()> {
        for (step, dead) in self.plan.steps.iter().zip(&self.plan.dead) {
            self.step(step)?;
            dead.iter().for_each(|&value| drop(self.values[value].take()));
        }
        Ok(())
    }

    fn step(&self, step: &Step) -> Result<()> {
        let branch = |nodes: &Vec<usize>| {
            nodes.iter().try_for_each(|&node| self.node(self.plan.graph.node(node)))
        };
        if step.len() == 1 || is_intercepted() {
            return step.iter().try_for_each(branch);
        }
        let (handle, mut outcomes) =
            (Handle::current(), Vec::from_iter(step.iter().map(|_| Ok(()))));
        threads::for_each(step.iter().zip(&mut outcomes), |(nodes, outcome)| {
            *outcome = handle.enter(|| branch(nodes));
        });
        outcomes.into_iter().collect()
    }

    /// A back end writes a buffer only if nothing else holds it, so a wrong plan could only be slow.
    fn node(&self, node: Node<'_>) -> Result<()> {
        let inputs = Vec::from_iter(node.inputs().map(|value| self.get(value.index())));
        let places = node.outputs().map(|value| {
            let place = self.buffers.get(self.plan.assignment.buffers[value.index()]?);
            place.filter(|_| !is_intercepted())
        });
        let mut offered = Vec::from_iter(places.clone().map(|place| lock(place?).take()));
        let outputs = node.site().revisit(|| apply_into(node.op(), &inputs, &mut offered))?;
        let known = inputs.iter().copied().chain(outputs.iter());
        for (index, (place, unused)) in places.zip(offered).enumerate() {
            // A view of an input or of another result must not hold on to that one's buffer.
            let storage = outputs[index].storage();
            let is_own =
                || !known.clone().take(inputs.len() + index).any(|x| x.storage().is(storage));
            place.inspect(|place| {
                *lock(place) = unused.or_else(|| is_own().then(|| storage.clone()))
            });
        }
        node.outputs()
            .zip(outputs.iter())
            .for_each(|(value, y)| _ = self.values[value.index()].set(y.clone()));
        Ok(())
    }
}
