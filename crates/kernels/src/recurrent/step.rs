//! One step of some examples, in either pass.
//!
//! A task computes both the product and the cell for its share of the units, so the threads
//! synchronise once a step, and each keeps its own part of the weights in cache.

use std::ops::Range;

use super::{Weights, in_order};
use crate::gemm::{
    Ahead, Gathered, Matrix, Onto, Output, Piece, TILE_ROWS, multiply, multiply_row, panel_width,
    stretch,
};
use crate::threads::{self, split};
use crate::{Epilogue, Float};

/// What the steps of one pass share.
pub(super) struct Steps<'a, T> {
    weights: &'a Weights<T>,
    batch: usize,
    units: usize,
    threads: usize,
    /// The elements of the left factor for each example.
    pitch: usize,
    /// The offsets of the left factor's rows and terms, and the rows that the product goes to.
    starts: Vec<usize>,
    terms: Vec<usize>,
    places: Vec<usize>,
}

/// Returns one example's `count` rows, and empty slices in place of any others.
fn gates_of<'a, T>(all: &'a mut Output<'_, T>, example: usize, count: usize) -> [&'a mut [T]; 4] {
    if count == 4 {
        all.four_rows(4 * example)
    } else {
        [all.row(example), &mut [], &mut [], &mut []]
    }
}

impl<'a, T: Float> Steps<'a, T> {
    pub(super) fn new(
        weights: &'a Weights<T>,
        is_gradient: bool,
        batch: usize,
        threads: usize,
    ) -> Self {
        let (units, gates) = (weights.packing.width, weights.cell.gates());
        let [pitch, spacing] = if is_gradient { [gates * units, 1] } else { [units, gates] };
        let [starts, places] =
            [pitch, spacing].map(|step| Vec::from_iter((0..batch).map(|row| row * step)));
        let terms = Vec::from_iter(0..weights.packing.depth);
        Self { weights, batch, units, threads, pitch, starts, terms, places }
    }

    /// Writes the gates and the next state. Taking the gates in reverse at every other step starts
    /// each with the weights that are still in cache.
    pub(super) fn forward(
        &self,
        is_odd: bool,
        [terms, hidden, memory]: [&[T]; 3],
        [gates, next_hidden, next_memory]: [&mut [T]; 3],
    ) {
        let (cell, epilogue) =
            (self.weights.cell, Epilogue { residual: Some(terms), ..Epilogue::default() });
        let gates = Output::with_epilogue(gates, self.units, &epilogue);
        let [to_hidden, to_memory] = [next_hidden, next_memory].map(|x| Output::new(x, self.units));
        threads::for_each(
            self.tasks([gates, to_hidden, to_memory]),
            |[mut gates, mut to_hidden, mut to_memory]| {
                let (rows, units) = (to_memory.rows.clone(), to_memory.columns.clone());
                to_hidden.output.prefetch();
                to_memory.output.prefetch();
                for gate in in_order(0..cell.products(), is_odd) {
                    let next = if is_odd {
                        gate.saturating_sub(1)
                    } else {
                        (gate + 1).min(cell.products() - 1)
                    };
                    let ahead = Ahead::new([self.first_weights(next, &units)]);
                    let to = gates.output.part(gate..gates.rows.len(), 0..units.len());
                    self.product(hidden, gate, [&rows, &units], to, ahead);
                }
                for (local, row) in rows.enumerate() {
                    let gates = gates_of(&mut gates.output, local, cell.gates());
                    for gate in cell.products()..cell.gates() {
                        gates[gate].copy_from_slice(
                            &terms[(row * cell.gates() + gate) * self.units..][units.clone()],
                        );
                    }
                    let out = [to_hidden.output.row(local), to_memory.output.row(local)];
                    cell.step(
                        gates.map(|gate| &*gate),
                        &memory[row * self.units + units.start..],
                        out,
                    );
                }
            },
        );
    }

    /// Writes the gradient at the gates, and takes that at the memory back by a step. `later` is the
    /// gradient at the next step's gates. If there is none, `at_hidden` has what would come from it.
    pub(super) fn backward(
        &self,
        [later, memory, gates, at_output]: [&[T]; 4],
        arrays: [&mut [T]; 3],
    ) {
        let (cell, count) = (self.weights.cell, self.weights.cell.gates());
        let tasks = self.tasks(arrays.map(|x| Output::new(x, self.units)));
        threads::for_each(tasks, |[mut to_gates, mut at_hidden, mut at_memory]| {
            let (rows, units) = (at_memory.rows.clone(), at_memory.columns.clone());
            if !later.is_empty() {
                let ahead = Ahead::new([gates, memory, at_output].map(<[T]>::as_ptr_range));
                let to = at_hidden.output.part(0..rows.len(), 0..units.len());
                self.product(later, 0, [&rows, &units], to, ahead);
            }
            for (local, row) in rows.enumerate() {
                let first = row * self.units + units.start;
                let gates = [0, 1, 2, 3]
                    .map(|gate| &gates[(row * count + gate % count) * self.units + units.start..]);
                let given = [&memory[first..], &at_output[first..], at_hidden.output.row(local)];
                cell.gradient(
                    gates,
                    given,
                    gates_of(&mut to_gates.output, local, count),
                    at_memory.output.row(local),
                );
            }
        });
    }

    /// Writes the gradient at the first hidden state, from that at the first step's gates.
    pub(super) fn back_to_start(&self, at_gates: &[T], at_hidden: &mut [T]) {
        threads::for_each(self.tasks([Output::new(at_hidden, self.units)]), |[piece]| {
            self.product(
                at_gates,
                0,
                [&piece.rows, &piece.columns],
                piece.output,
                Ahead::default(),
            );
        });
    }

    /// Cuts each array in the same way, by units first, and then by examples. There is at most one
    /// task for each thread, so that its weights stay with it.
    fn tasks<'b, const N: usize>(
        &self,
        arrays: [Output<'b, T>; N],
    ) -> impl ExactSizeIterator<Item = [Piece<'b, T>; N]> + use<'b, T, N> {
        let columns = split(self.units, panel_width::<T>(), self.threads);
        let bands =
            split(self.batch, 1, (self.threads / columns.len()).min(self.batch / TILE_ROWS));
        let mut pieces = arrays.map(|array| {
            let rows = array.rows() / self.batch;
            array
                .grid(bands.clone().map(|band| rows * band.start..rows * band.end), columns.clone())
                .into_iter()
        });
        (0..pieces[0].len()).map(move |_| {
            pieces.each_mut().map(|array| array.next().expect("each array has as many"))
        })
    }

    /// The addresses of the weights with which a product with these columns starts.
    fn first_weights(&self, matrix: usize, columns: &Range<usize>) -> Range<*const T> {
        let Weights { data, packing, .. } = self.weights;
        stretch(
            data,
            matrix * packing.len() + packing.offset(0, columns.start),
            2 * packing.offset(packing.depth, 0),
        )
    }

    /// Multiplies some rows of `left` by some columns of one of the matrices.
    fn product(
        &self,
        left: &[T],
        matrix: usize,
        [rows, columns]: [&Range<usize>; 2],
        to: Output<'_, T>,
        mut ahead: Ahead,
    ) {
        let Weights { data, packing, .. } = self.weights;
        let right =
            packing.view(&data[matrix * packing.len()..]).part(0..packing.depth, columns.clone());
        let data = &left[rows.start * self.pitch..];
        if rows.len() == 1 && columns.len() >= 2 * panel_width::<T>() {
            let (row, to) = (
                Matrix::with_pitch(data, 1, packing.depth, self.pitch),
                to.into_part(0..1, 0..columns.len()),
            );
            to.prefetch();
            return multiply_row(row, right, to);
        }
        let left = Gathered { data, rows: &self.starts[..rows.len()], columns: &self.terms };
        multiply(left, right.far(), Onto::Zero, to, Some(&self.places[..rows.len()]), &mut ahead);
    }
}
