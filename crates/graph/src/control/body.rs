//! Capturing a closure of a control-flow op, as a graph without effects.
//!
//! Running state and the position of the random generator are *threaded*: the graph takes each as an input, and
//! gives its new value as a result. So a derivative can run the graph again, and gets the same keys.

use std::sync::{Arc, Mutex};

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::{NextKey, SetNextKey, Spec, apply};
use overdub_core::random::{generator_id, next_key};
use overdub_core::{Result, State, Tensor, ensure, within};

use super::Subgraph;
use crate::capture::{Example, Recorder};
use crate::lock;

/// Something that effects read and change.
pub(super) enum Cell {
    NextKey,
    State(State),
}

impl Cell {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::State(a), Self::State(b)) => a.is(b),
            (a, b) => matches!((a, b), (Self::NextKey, Self::NextKey)),
        }
    }

    pub(super) fn get(&self) -> Result<Tensor> {
        match self {
            Self::NextKey => next_key(),
            Self::State(state) => state.get(),
        }
    }

    fn set(&self, value: &Tensor) -> Result<()> {
        match self {
            Self::NextKey => apply(&SetNextKey::default(), &[value]).map(drop),
            Self::State(state) => state.set(value),
        }
    }
}

/// The cells that the closures of one op use.
#[derive(Default)]
pub(super) struct Cells(Mutex<Vec<Usage>>);

struct Usage {
    cell: Cell,
    spec: Spec,
    is_written: bool,
}

impl Cells {
    /// What each holds before the op.
    pub(super) fn read(&self) -> Result<Vec<Tensor>> {
        lock(&self.0).iter().map(|usage| usage.cell.get()).collect()
    }

    /// Gives each what the op has left in it.
    pub(super) fn write(&self, values: &[Tensor]) -> Result<()> {
        let cells = lock(&self.0);
        let mut changed = cells.iter().zip(values).filter(|(usage, _)| usage.is_written);
        changed.try_for_each(|(usage, value)| usage.cell.set(value))
    }

    fn position(&self, cell: Cell, spec: Spec, is_written: bool) -> usize {
        let mut cells = lock(&self.0);
        let position = cells.iter().position(|usage| usage.cell.is(&cell)).unwrap_or_else(|| {
            cells.push(Usage { cell, spec, is_written });
            cells.len() - 1
        });
        cells[position].is_written |= is_written;
        position
    }
}

/// A closure that is being captured. It is also the innermost context of that.
pub(super) struct Body {
    recorder: Arc<Recorder>,
    cells: Arc<Cells>,
    /// What the first of those hold by now.
    values: Mutex<Vec<Tensor>>,
    generator: usize,
}

impl Body {
    pub(super) fn new(outer: &Recorder, cells: &Arc<Cells>) -> Arc<Self> {
        let (recorder, cells) = (outer.for_body(), Arc::clone(cells));
        Arc::new(Self { recorder, cells, values: Mutex::default(), generator: generator_id() })
    }

    /// The next of its inputs. Those of the cells come after them, and then the tensors from outside.
    pub(super) fn parameter(&self, spec: Spec, example: Example) -> Result<Tensor> {
        self.recorder.input("", spec, example)
    }

    pub(super) fn run<R>(self: &Arc<Self>, closure: impl FnOnce() -> R) -> R {
        self.recorder.divert(|| within(Arc::clone(self), closure))
    }

    /// What every cell holds by now.
    pub(super) fn cell_values(&self) -> Result<Vec<Tensor>> {
        let mut values = lock(&self.values);
        for usage in &lock(&self.cells.0)[values.len()..] {
            values.push(self.parameter(usage.spec.clone(), Example::Zeros)?);
        }
        Ok(values.clone())
    }

    /// The graph with these results, and the tensors from outside that are its last inputs. `order` has the
    /// position among the inputs so far of each of its first inputs.
    pub(super) fn close(
        &self,
        results: &[Tensor],
        order: &[usize],
    ) -> Result<(Subgraph, Vec<Tensor>)> {
        for result in results {
            self.recorder.output("", result)?;
        }
        let (lifted, mut graph) = (self.recorder.lifted(), self.recorder.finish()?);
        let reordered =
            Vec::from_iter(order.iter().map(|&position| graph.inputs[position].clone()));
        graph.inputs[..order.len()].clone_from_slice(&reordered);
        if let Some(node) = graph.nodes().find(|node| node.op().is_effect()) {
            let (name, line) = (node.op().name(), node.site().location());
            ensure!(
                false,
                Captured,
                "captured control flow can't hold the effect {name}, at {line}; do it outside"
            );
        }
        Ok((Subgraph::new(graph)?, lifted))
    }

    /// Runs an effect on the value that its cell has in here.
    fn thread(&self, cell: Cell, call: Call<'_>, inputs: &[Tensor]) -> Result<Outputs> {
        let draws = call.op().is::<NextKey>();
        let spec = inputs.first().map_or_else(|| call.specs()[0].clone(), Spec::like);
        let position = self.cells.position(cell, spec, draws || !inputs.is_empty());
        let old = self.cell_values()?.swap_remove(position);
        let (new, results) = match inputs.first() {
            Some(new) => (new.clone(), Outputs::default()),
            // A key is a seed and a position.
            None if draws => ((&old + Tensor::from_vec(vec![0i64, 1], [2]))?, old.into()),
            None => return Ok(old.into()),
        };
        lock(&self.values)[position] = new;
        Ok(results)
    }
}

impl Context for Body {
    /// The contexts further out never meet a tensor that they follow. They see the op that owns the graph instead, with that as an input.
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        // The ops of a body inside this one belong to that.
        if !Recorder::current().is_some_and(|current| Arc::ptr_eq(&current, &self.recorder)) {
            return call.proceed();
        }
        let inputs = call.inputs().iter().map(|x| self.recorder.localized(x));
        let (op, inputs) = (call.op(), inputs.collect::<Result<Vec<_>>>()?);
        if op.is::<NextKey>() || op.is::<SetNextKey>() {
            let message = "captured control flow can't enter a generator's scope; enter it outside";
            ensure!(generator_id() == self.generator, Captured, "{message}");
            return self.thread(Cell::NextKey, call, &inputs);
        }
        match State::used_by(op) {
            Some(state) => self.thread(Cell::State(state), call, &inputs),
            None => call.proceed_with(&Vec::from_iter(&inputs)),
        }
    }
}
