//! A recurrent layer over a whole sequence, and its gradient.
//!
//! Arrays are `[time][batch][units]`, and gates `[time][batch][gate][units]`. A task computes both the
//! product and the cell for its share of the units, so the threads synchronise once a step, and each
//! keeps its own part of the weights in cache.

mod cell;

use std::ops::Range;

pub use cell::Cell;

use crate::error::{check_len, ensure};
use crate::gemm::{
    Ahead, Gathered, Matrix, Onto, Output, Packing, Piece, TILE_ROWS, multiply, multiply_row,
    panel_width,
};
use crate::number::precompiled;
use crate::threads::{self, split};
use crate::{Buffer, Epilogue, Float, Result};

/// The hidden weights, packed for one of the two passes.
#[derive(Debug)]
pub struct Weights<T> {
    cell: Cell,
    /// For the forward pass, there is one matrix for each gate.
    data: Buffer<T>,
    packing: Packing,
}

precompiled!(
    /// Packs weights that have `units` rows for each gate, for [`forward`] or for [`gradient`].
    pub fn pack<T: Float>(
        cell: Cell,
        weights: Matrix<'_, T>,
        for_gradient: bool,
    ) -> Result<Weights<T>> {
        let (units, products) = (weights.columns, cell.products());
        ensure!(
            units > 0 && Some(weights.rows) == units.checked_mul(products),
            "the weights need {products} rows for each column"
        );
        let packing = Packing::new::<T>(if for_gradient { weights.rows } else { units }, units);
        let data = match for_gradient {
            true => packing.pack_matrix(weights),
            false => packing.pack(products, |gate, panel_units, panel| {
                let rows = gate * units + panel_units.start..gate * units + panel_units.end;
                weights.block(rows, 0..units).transposed().pack_to(panel, packing.pitch);
            }),
        };
        Ok(Weights { cell, data: data?, packing })
    }
);

precompiled!(
    /// Runs the steps from the `[hidden, memory]` in `first`. A step's gates are its `terms`, plus the
    /// product of the hidden values and the weights. `out` receives
    /// `[each hidden, last memory, the memory before each step, each step's gates]`.
    pub fn forward<T: Float>(
        weights: &Weights<T>,
        is_reversed: bool,
        terms: &[T],
        first: [&[T]; 2],
        out: [&mut [T]; 4],
    ) -> Result<()> {
        let ([hiddens, last, memories, gates], cell) = (out, weights.cell);
        let steps = Steps::new(
            weights,
            false,
            &[first[0], first[1], last],
            &[hiddens, memories],
            &[terms, gates],
        )?;
        let (state, count) = (steps.batch * steps.units, cell.gates());
        let mut memories = in_order(memories.chunks_mut(state), is_reversed).chain([last]);
        let [mut hidden, mut memory] = first;
        memories.next().into_iter().for_each(|place| place.copy_from_slice(memory));
        let all = terms
            .chunks(count * state)
            .zip(gates.chunks_mut(count * state))
            .zip(hiddens.chunks_mut(state));
        for (done, (((terms, gates), next_hidden), next_memory)) in
            in_order(all, is_reversed).zip(memories).enumerate()
        {
            let epilogue = Epilogue { residual: Some(terms), ..Epilogue::default() };
            let gates = Output::with_epilogue(gates, steps.units, &epilogue);
            let [to_hidden, to_memory] =
                [&mut *next_hidden, &mut *next_memory].map(|x| Output::new(x, steps.units));
            threads::for_each(
                steps.tasks([gates, to_hidden, to_memory]),
                |[mut gates, mut to_hidden, mut to_memory]| {
                    let (rows, units) = (to_memory.rows.clone(), to_memory.columns.clone());
                    // Going back and forth starts each step with the weights that are still in cache.
                    for gate in in_order(0..cell.products(), done % 2 == 1) {
                        let to = gates.output.part(gate..gates.rows.len(), 0..units.len());
                        steps.product(hidden, gate, [&rows, &units], to);
                    }
                    for (local, row) in rows.enumerate() {
                        let gates = gates_of(&mut gates.output, local, count);
                        for gate in cell.products()..count {
                            gates[gate].copy_from_slice(
                                &terms[(row * count + gate) * steps.units..][units.clone()],
                            );
                        }
                        let out = [to_hidden.output.row(local), to_memory.output.row(local)];
                        cell.step(
                            gates.map(|gate| &*gate),
                            &memory[row * steps.units + units.start..],
                            out,
                        );
                    }
                },
            );
            (hidden, memory) = (next_hidden, next_memory);
        }
        Ok(())
    }
);

precompiled!(
    /// Writes the gradients `[terms, first hidden, first memory]` of [`forward`], from the
    /// `[memories, gates]` that it wrote, and from the gradients at
    /// `[each hidden, last hidden, last memory]`.
    ///
    /// A gradient that vanishes on its way back becomes zero below about 10⁻³¹ in `f32`, because
    /// tiny numbers are slow to multiply.
    pub fn gradient<T: Float>(
        weights: &Weights<T>,
        is_reversed: bool,
        kept: [&[T]; 2],
        out_grads: [&[T]; 3],
        gradients: [&mut [T]; 3],
    ) -> Result<()> {
        let ([memories, gates], [at_hiddens, at_last_hidden, at_last_memory]) = (kept, out_grads);
        let ([at_gates, at_hidden, at_memory], cell) = (gradients, weights.cell);
        let states: [&[T]; 4] = [at_last_hidden, at_last_memory, at_hidden, at_memory];
        let steps =
            Steps::new(weights, true, &states, &[memories, at_hiddens], &[gates, at_gates])?;
        let (state, count) = (steps.batch * steps.units, cell.gates());
        at_hidden.copy_from_slice(at_last_hidden);
        at_memory.copy_from_slice(at_last_memory);
        let given =
            memories.chunks(state).zip(gates.chunks(count * state)).zip(at_hiddens.chunks(state));
        let mut later: Option<&[T]> = None;
        for (((memory, gates), at_output), at_gates) in
            in_order(given.zip(at_gates.chunks_mut(count * state)), !is_reversed)
        {
            let arrays = [&mut *at_gates, &mut *at_hidden, &mut *at_memory]
                .map(|x| Output::new(x, steps.units));
            threads::for_each(
                steps.tasks(arrays),
                |[mut to_gates, mut at_hidden, mut at_memory]| {
                    let (rows, units) = (at_memory.rows.clone(), at_memory.columns.clone());
                    if let Some(later) = later {
                        steps.product(
                            later,
                            0,
                            [&rows, &units],
                            at_hidden.output.part(0..rows.len(), 0..units.len()),
                        );
                    }
                    for (local, row) in rows.enumerate() {
                        let first = row * steps.units + units.start;
                        let gates = [0, 1, 2, 3].map(|gate| {
                            &gates[(row * count + gate % count) * steps.units + units.start..]
                        });
                        let given =
                            [&memory[first..], &at_output[first..], at_hidden.output.row(local)];
                        cell.gradient(
                            gates,
                            given,
                            gates_of(&mut to_gates.output, local, count),
                            at_memory.output.row(local),
                        );
                    }
                },
            );
            later = Some(at_gates);
        }
        threads::for_each(steps.tasks([Output::new(at_hidden, steps.units)]), |[piece]| {
            steps.product(
                later.unwrap_or_default(),
                0,
                [&piece.rows, &piece.columns],
                piece.output,
            );
        });
        Ok(())
    }
);

fn in_order<I: DoubleEndedIterator>(
    mut steps: I,
    is_reversed: bool,
) -> impl Iterator<Item = I::Item> {
    std::iter::from_fn(move || if is_reversed { steps.next_back() } else { steps.next() })
}

/// Returns one example's `count` rows, and empty slices in place of any others.
fn gates_of<'a, T>(all: &'a mut Output<'_, T>, example: usize, count: usize) -> [&'a mut [T]; 4] {
    if count == 4 {
        all.four_rows(4 * example)
    } else {
        [all.row(example), &mut [], &mut [], &mut []]
    }
}

/// What the steps of one pass share.
struct Steps<'a, T> {
    weights: &'a Weights<T>,
    batch: usize,
    units: usize,
    /// The elements of the left factor for each example.
    pitch: usize,
    /// The offsets of the left factor's rows and terms, and the rows that the product goes to.
    starts: Vec<usize>,
    terms: Vec<usize>,
    places: Vec<usize>,
}

impl<'a, T: Float> Steps<'a, T> {
    /// Checks that the states, the sequences and the gates have matching lengths.
    fn new(
        weights: &'a Weights<T>,
        is_gradient: bool,
        states: &[&[T]],
        sequences: &[&[T]],
        gates: &[&[T]],
    ) -> Result<Self> {
        let (Packing { depth, width: units, .. }, cell) = (weights.packing, weights.cell);
        ensure!(
            depth == units * if is_gradient { cell.products() } else { 1 },
            "the weights were packed for the other pass"
        );
        let (batch, len) = (states[0].len() / units, sequences[0].len());
        ensure!(batch > 0 && len > 0, "the batch and the sequence can't be empty");
        states.iter().try_for_each(|state| check_len("a state", state.len(), &[batch, units]))?;
        let shape = [len / (batch * units), batch, units];
        sequences
            .iter()
            .try_for_each(|sequence| check_len("a sequence", sequence.len(), &shape))?;
        gates
            .iter()
            .try_for_each(|gates| check_len("the gates", gates.len(), &[cell.gates(), len]))?;

        let [pitch, spacing] =
            if is_gradient { [cell.gates() * units, 1] } else { [units, cell.gates()] };
        let [starts, places] =
            [pitch, spacing].map(|step| Vec::from_iter((0..batch).map(|row| row * step)));
        Ok(Self { weights, batch, units, pitch, starts, terms: Vec::from_iter(0..depth), places })
    }

    /// Cuts each array in the same way, by units first, and then by examples. There is at most one
    /// task for each thread, so that its weights stay with it.
    fn tasks<'b, const N: usize>(
        &self,
        arrays: [Output<'b, T>; N],
    ) -> impl ExactSizeIterator<Item = [Piece<'b, T>; N]> + use<'b, T, N> {
        // With fewer than eight examples, reading the weights dominates the time.
        let tasks = threads::tasks_for(self.weights.data.len().saturating_mul(self.batch.max(8)))
            .min(threads::count());
        let columns = split(self.units, panel_width::<T>(), tasks);
        let bands = split(self.batch, 1, (tasks / columns.len()).min(self.batch / TILE_ROWS));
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

    /// Multiplies some rows of `left` by some columns of one of the matrices.
    fn product(
        &self,
        left: &[T],
        matrix: usize,
        [rows, columns]: [&Range<usize>; 2],
        to: Output<'_, T>,
    ) {
        let Weights { data, packing, .. } = self.weights;
        let right =
            packing.view(&data[matrix * packing.len()..]).part(0..packing.depth, columns.clone());
        let data = &left[rows.start * self.pitch..];
        if rows.len() == 1 && columns.len() >= 2 * panel_width::<T>() {
            let row = Matrix::with_pitch(data, 1, packing.depth, self.pitch);
            return multiply_row(row, right, to.into_part(0..1, 0..columns.len()));
        }
        let left = Gathered { data, rows: &self.starts[..rows.len()], columns: &self.terms };
        multiply(
            left,
            right,
            Onto::Zero,
            to,
            Some(&self.places[..rows.len()]),
            &mut Ahead::default(),
        );
    }
}
