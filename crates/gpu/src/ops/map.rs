//! Element-wise maps, which compute each output element from the inputs at the same position.

use overdub_core::op::Spec;
use overdub_core::{DType, Result, Tensor};

use super::circuit::{Circuit, Wire};
use super::streams::{Streams, vector_or_tail};
use super::{Job, order};
use crate::grid::FULL;
use crate::language::unravel;
use crate::{Grid, Value, kernel, thread};

/// The rows that a thread takes in turn, if some input is the same in every row. Whatever depends
/// only on that input, such as a channel's factor in a norm, is then computed once for all of them.
const ROWS_PER_THREAD: usize = 4;

/// Has each thread do one vector in each of several rows, which are `bands` apart.
#[kernel(crate = "crate")]
fn in_bands([rows, columns]: [usize; 2], bands: usize, work: &dyn Fn(&[Value])) {
    let (band, column) = (thread() / columns, thread() % columns);
    for row in (band..rows).step_by(bands) {
        work(&[row, column]);
    }
}

impl Job<'_> {
    /// Writes each of `wires` to its tensor. The tensors have one shape, which the leaves broadcast to.
    pub(super) fn map_wires(
        self,
        circuit: &Circuit,
        wires: &[Wire],
        outputs: &[&Tensor],
    ) -> Result<()> {
        let (part, shape, len) = (circuit.part(wires), outputs[0].shape(), outputs[0].len());
        let streams = Streams::new(outputs, &part.tensors(), shape, [&[], &order::of(outputs[0])])?;
        let work = |at: &[Value], lanes| {
            let values = part.evaluate(streams.load(at, lanes));
            streams.store(at, lanes, wires.iter().map(|&wire| values.unrounded(wire)));
        };
        let launch = |threads, kernel: &dyn Fn()| {
            self.launch(Grid::threads(threads), outputs, &part.reads(), kernel)
        };
        let (lanes, widest) = (streams.lanes(), streams.widest_lanes());
        let sizes = streams.inner_vectors(lanes);
        match sizes[..] {
            [_] if lanes < widest => launch(len.div_ceil(widest), &|| {
                vector_or_tail(thread(), widest, len.into(), &|index, lanes| work(&[index], lanes));
            }),
            [rows, columns]
                if streams.repeats_a_row() && rows * columns >= ROWS_PER_THREAD * FULL =>
            {
                let bands = rows.div_ceil(ROWS_PER_THREAD);
                launch(bands * columns, &|| in_bands([rows, columns], bands, &|at| work(at, lanes)))
            }
            _ => launch(len / lanes, &|| work(&unravel(thread(), &sizes), lanes)),
        }
    }

    /// Fills `y` with a function of `inputs`, which broadcast to its shape.
    pub(super) fn map_into(
        self,
        y: &Tensor,
        inputs: &[&Tensor],
        function: impl Fn(&[Value]) -> Value,
    ) -> Result<()> {
        let mut circuit = Circuit::default();
        let operands = Vec::from_iter(inputs.iter().map(|x| circuit.stored(x)));
        let result = circuit.computed(y.dtype(), &operands, function);
        self.map_wires(&circuit, &[result], &[y])
    }

    /// Like `map_into`, but returns a new row-major tensor.
    pub(super) fn map(
        self,
        (shape, dtype): (&[usize], DType),
        inputs: &[&Tensor],
        function: impl Fn(&[Value]) -> Value,
    ) -> Result<Tensor> {
        let y = self.blank(shape, dtype)?;
        self.map_into(&y, inputs, function).map(|()| y)
    }

    /// Returns a row-major copy of `x`, converted to `dtype`.
    pub(super) fn converted(self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        self.map((x.shape(), dtype), &[x], |values| values[0])
    }

    /// Casts and reshapes the row-major `x` to a spec that has as many elements.
    pub(super) fn conformed(self, x: &Tensor, spec: &Spec) -> Result<Tensor> {
        let x =
            if x.dtype() == spec.dtype() { x.clone() } else { self.converted(x, spec.dtype())? };
        x.storage().clone().into_tensor(spec.shape())
    }
}
