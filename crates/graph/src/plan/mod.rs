//! Deciding when each op runs and where its results go, and running a graph that way.

mod branches;
mod buffers;
mod donation;
mod order;
mod run;
mod stretch;

use std::collections::HashSet;
use std::fmt;
use std::sync::Mutex;

use buffers::{Assignment, Footprint};
use donation::Donations;
use order::Dependencies;
use overdub_core::backend::{Repeater, Storage};
use overdub_core::context::is_intercepted;
use overdub_core::size::{Binding, Guard};
use overdub_core::{Adapt, Error, ErrorKind, Result, Size, Tensor, ensure};
use overdub_kernels::threads;
use run::Run;
use smallvec::SmallVec;
use stretch::Stretch;

use crate::flat::Flat;
use crate::{Graph, Node, lock};

/// The most argument sizes for which a device's recording is cached.
const MAX_REPEATERS: usize = 8;

/// One step of a plan: independent branches of nodes, which run in parallel if there are several.
///
/// A model's weights evict the plan from the CPU caches at each run. So the short lists that a run
/// reads for each node are stored inline, and not behind pointers.
type Step = SmallVec<[Branch; 1]>;
type Branch = SmallVec<[usize; 2]>;

/// The storage in each of the plan's buffers. Each grows to the most that has been asked of it.
type Buffers = Vec<Mutex<Option<Storage>>>;

/// The buffers and device recordings that one run leaves for the next to reuse.
struct Leftovers {
    buffers: Buffers,
    /// The device's recordings, each with its argument's sizes, most recently used first.
    repeaters: Vec<(Vec<i64>, Box<dyn Repeater>)>,
}

/// A graph with an order for its ops, and with buffers that its intermediate values share.
pub struct Plan {
    graph: Graph,
    steps: Vec<Step>,
    /// The values that are dropped after each step.
    dead: Vec<SmallVec<[usize; 2]>>,
    assignment: Assignment,
    donations: Donations,
    /// Each guard, with the node after which it is checked, or `None` if it is checked at the
    /// start.
    guards: Vec<(Option<usize>, Guard)>,
    stretch: Option<Stretch>,
    /// The leftovers that no run is using. Concurrent runs each take their own.
    idle: Mutex<Vec<Leftovers>>,
}

impl Graph {
    /// Orders the ops to keep memory low, pairs up small ones for the current number of threads, and
    /// lets values that never exist together share a buffer.
    pub fn plan(self) -> Plan {
        let (footprint, dependencies) = (Footprint::of(&self), Dependencies::of(&self));
        let donations = Donations::find(&self);
        // An op must come after those that bind its symbols, and a donation after every other use.
        let keeps_order =
            !donations.is_empty() || self.nodes.iter().any(|node| !node.binds.is_empty());
        let (order, threads) = match keeps_order {
            true => (Vec::from_iter(0..self.nodes.len()), 1),
            false => (order::leanest(&self, &dependencies, &footprint), threads::count()),
        };
        let steps = branches::side_by_side(&self, &dependencies, &order, threads);
        let mut times = vec![0; order.len()];
        for (time, step) in steps.iter().enumerate() {
            step.iter().flatten().for_each(|&node| times[node] = time);
        }
        let mut dead = vec![SmallVec::new(); steps.len()];
        let successors = HashSet::<_>::from_iter(
            self.inputs.iter().flat_map(|&(_, input)| donations.successors(input)),
        );
        for node in self.nodes() {
            for value in node
                .outputs()
                .filter(|value| !value.is_result() && !successors.contains(&value.index()))
            {
                let last = value.readers().chain([node]).map(|user| times[user.index()]).max();
                dead[last.unwrap_or_default()].push(value.index());
            }
        }
        let last_binder = |guard: &Guard| {
            let symbols = guard.formula().symbols();
            let binds = |size: &Size| symbols.iter().any(|symbol| symbol.is_identical(*size));
            self.nodes.iter().rposition(|node| node.binds.iter().any(binds))
        };
        Plan {
            guards: self.guards.iter().map(|guard| (last_binder(guard), *guard)).collect(),
            assignment: footprint.assign(&self, &times),
            stretch: Stretch::of(&self, &dependencies, &donations, &order),
            donations,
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

    /// Returns the buffers' total bytes, for the sizes at capture. The buffers hold every value but
    /// the inputs, constants and results.
    pub fn buffer_bytes(&self) -> usize {
        self.assignment.bytes
    }

    /// Returns the peak number of bytes that the values in the buffers need at one time.
    pub fn live_bytes(&self) -> usize {
        self.assignment.live_bytes
    }

    /// The most branches that run side by side.
    pub fn branches(&self) -> usize {
        self.steps.iter().map(Step::len).max().unwrap_or_default()
    }

    /// Runs the plan on an argument like the one at capture, and returns the graph's
    /// [outputs](Graph::outputs). Contexts see the graph's ops, including any rewrites.
    pub fn run(&self, argument: &impl Adapt) -> Result<Vec<Tensor>> {
        let stale = "running state has changed since the graph was frozen; capture it again";
        ensure!(self.graph.is_up_to_date()?, Invalid, "{stale}");
        let ((mut flat, _), mut binding) = (Flat::split(argument)?, Binding::default());
        self.bind(&flat.tensors, &flat.sizes, &mut binding)?;
        let (results, updates) = self.results(&mut flat.tensors, &mut binding)?;
        self.write_back(argument, updates)?;
        Ok(results.tensors)
    }

    /// Gives the symbols of the inputs their values. It fails if the graph isn't valid for those.
    pub(crate) fn bind(
        &self,
        inputs: &[Tensor],
        sizes: &[Size],
        binding: &mut Binding,
    ) -> Result<()> {
        let graph = &self.graph;
        let (count, given) =
            (graph.inputs.len() + graph.size_inputs.len(), inputs.len() + sizes.len());
        let is_complete = given == count && inputs.len() == graph.inputs.len();
        ensure!(is_complete, Invalid, "the graph has {count} inputs, not {given}");
        for ((path, value), x) in graph.inputs().zip(inputs) {
            let spec = value.spec();
            let fits = (spec.dtype(), spec.device(), spec.dims().len())
                == (x.dtype(), x.device(), x.rank())
                && spec
                    .dims()
                    .iter()
                    .zip(x.dims())
                    .all(|(&size, &found)| binding.unify(size, found));
            if !fits {
                spec.map_sizes(|size| binding.evaluate(size).hint().into())
                    .matching(path, Some(x.clone()))?;
            }
        }
        for (&size, &found) in graph.size_inputs.iter().zip(sizes) {
            let fits = (found >= 0 || !size.is_symbolic()) && binding.unify(size, found);
            ensure!(fits, Invalid, "the graph wasn't captured for the size {found}");
        }
        run::check(
            self.guards.iter().filter(|(after, _)| after.is_none()).map(|(_, guard)| guard),
            binding,
        )
    }

    /// Runs the plan on inputs that have been [bound](Self::bind), and returns the outputs and the
    /// new running state. It drains `inputs`. After an error, `inputs` holds each input again, or
    /// the value that took over its memory.
    pub(crate) fn results(
        &self,
        inputs: &mut Vec<Tensor>,
        binding: &mut Binding,
    ) -> Result<(Flat, Vec<Tensor>)> {
        let graph = &self.graph;
        let mut leftovers = lock(&self.idle).pop().unwrap_or_else(|| Leftovers {
            buffers: (0..self.assignment.count).map(|_| Mutex::default()).collect(),
            repeaters: Vec::new(),
        });
        let stretch = self.stretch.as_ref().filter(|_| !is_intercepted());
        let repeater = stretch.and_then(|stretch| {
            let sizes = graph.size_inputs.iter().map(|&size| binding.evaluate(size));
            let sizes = inputs.iter().flat_map(|x| x.dims()).copied().chain(sizes);
            repeater_for(stretch, sizes.map(Size::hint).collect(), &mut leftovers.repeaters)
        });
        // Branches were chosen because their ops were small, so they run in turn if an input has
        // more than doubled.
        let may_branch = self.branches() > 1
            && graph
                .inputs()
                .zip(&*inputs)
                .all(|((_, value), x)| x.count().hint() as usize <= 2 * value.usual_len());
        let shared = Mutex::new(std::mem::take(binding));
        let mut run =
            Run::new(self, if repeater.is_some() { &[] } else { &leftovers.buffers }, &shared);
        let input_values = Vec::from_iter(graph.inputs.iter().map(|&(_, value)| value));
        run.set_all(&input_values, inputs.drain(..));
        let outcome = match stretch.zip(repeater) {
            Some((stretch, repeater)) => stretch.run(&mut run, repeater),
            None => run.steps(may_branch),
        };
        if let Err(error) = outcome {
            *inputs = run.latest(&input_values);
            return Err(error);
        }
        let tensors = graph.outputs().map(|(_, value)| run.get(value.index()).clone()).collect();
        let updates = graph.updates().map(|(_, value)| run.get(value.index()).clone()).collect();
        *binding = std::mem::take(&mut lock(&shared));
        let sizes = graph.size_outputs.iter().map(|&size| binding.evaluate(size)).collect();
        lock(&self.idle).push(leftovers);
        Ok((Flat { tensors, sizes }, updates))
    }

    /// Gives the running state in `argument` its new values.
    pub(crate) fn write_back(&self, argument: &impl Adapt, values: Vec<Tensor>) -> Result<()> {
        let (mut updates, mut position) = (self.graph.updates.iter().zip(values).peekable(), 0);
        if updates.peek().is_some() {
            argument.adapt(|leaf| {
                if let Some((_, value)) = updates.next_if(|((input, _), _)| *input == position) {
                    leaf.state().map(|state| state.set(&value)).transpose()?;
                }
                position += 1;
                Ok(leaf.tensor().clone())
            })?;
        }
        Ok(())
    }

    /// Whether a run that ended in this error may be repeated with another plan.
    pub(crate) fn can_start_afresh(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Guard
            && self.donations.is_empty()
            && !self.graph.nodes().any(Node::must_run)
    }
}

/// The device's recording for an argument of these sizes.
fn repeater_for<'a>(
    stretch: &Stretch,
    sizes: Vec<i64>,
    recent: &'a mut Vec<(Vec<i64>, Box<dyn Repeater>)>,
) -> Option<&'a mut (dyn Repeater + 'static)> {
    let repeater = match recent.iter().position(|(known, _)| *known == sizes) {
        Some(position) => recent.remove(position).1,
        None => stretch.repeater()?,
    };
    recent.insert(0, (sizes, repeater));
    recent.truncate(MAX_REPEATERS);
    Some(&mut *recent[0].1)
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ops, bytes) = (self.graph.nodes.len(), self.buffer_bytes());
        write!(f, "Plan({ops} ops in {} steps, with {bytes} bytes of buffers)", self.steps.len())
    }
}
