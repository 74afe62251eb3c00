//! Capturing a closure of a control-flow op, as a graph without effects.
//!
//! Running state and the random generator's position are *threaded*: the graph takes each as an
//! input, and returns its new value. So a derivative can run the graph again with the same random
//! keys.

use std::sync::{Arc, Mutex};

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::{NextKey, SetNextKey, Spec, apply};
use overdub_core::random::{generator_id, next_key};
use overdub_core::{Result, State, Tensor, ensure, within};

use super::Subgraph;
use crate::capture::{Example, Recorder};
use crate::lock;

/// Mutable state that effects read and write: the next random key, or running state.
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
    /// Returns each cell's value before the op.
    pub(super) fn read(&self) -> Result<Vec<Tensor>> {
        lock(&self.0).iter().map(|usage| usage.cell.get()).collect()
    }

    /// Stores the op's results in the cells that it writes.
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

/// A closure that is being captured. It also acts as the innermost context while the closure runs.
pub(super) struct Body {
    recorder: Arc<Recorder>,
    cells: Arc<Cells>,
    /// The current values of the first cells. `cell_values` extends this list to all of them.
    values: Mutex<Vec<Tensor>>,
    generator: usize,
}

impl Body {
    pub(super) fn new(outer: &Recorder, cells: &Arc<Cells>) -> Arc<Self> {
        let (recorder, cells) = (outer.for_body(), Arc::clone(cells));
        Arc::new(Self { recorder, cells, values: Mutex::default(), generator: generator_id() })
    }

    /// Adds an input to the body, and returns its placeholder. The cells' inputs come after the
    /// closure's own, and the tensors from outside come last.
    pub(super) fn parameter(&self, spec: Spec, example: Example) -> Result<Tensor> {
        self.recorder.input("", spec, example)
    }

    pub(super) fn run<R>(self: &Arc<Self>, closure: impl FnOnce() -> R) -> R {
        self.recorder.divert(|| within(Arc::clone(self), closure))
    }

    /// Returns every cell's current value, and adds an input for each cell that is new to this
    /// body.
    pub(super) fn cell_values(&self) -> Result<Vec<Tensor>> {
        let mut values = lock(&self.values);
        for usage in &lock(&self.cells.0)[values.len()..] {
            values.push(self.parameter(usage.spec.clone(), Example::Zeros)?);
        }
        Ok(values.clone())
    }

    /// Finishes the graph with these results, and returns it with the outside tensors that are its
    /// last inputs. The first inputs are reordered so that input `i` is the one at `order[i]`.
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

    /// Applies an effect to this body's value of `cell`, instead of to the real state.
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
    /// Replaces outside tensors by inputs of the body, so that outer contexts never meet a tensor
    /// that they track in here. They see it as an input of the op that owns the graph instead.
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        // The ops of a nested body are handled by that body.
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
