//! An LSTM over a whole sequence, and its gradient.
//!
//! Arrays are `[time][batch][units]`, and a row of gates is `[input, forget, new, output]`, each as
//! long as a row of the cell. A task computes both the product and the gates for its share of the
//! units, so the threads synchronise once a step, and each keeps its own part of the weights in
//! cache.

use std::ops::Range;

use crate::elementwise::activation::sigmoid;
use crate::error::{check_len, ensure};
use crate::gemm::{
    Ahead, Gathered, Matrix, Onto, Output, Packing, Piece, TILE_ROWS, multiples, multiply,
    panel_width,
};
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::subnormal::{flush, flush_decayed};
use crate::threads::{self, split};
use crate::{Buffer, Epilogue, Float, Result};

/// The hidden weights, packed for one of the two passes.
#[derive(Debug)]
pub struct Weights<T> {
    /// The packed weights. For the forward pass, there is one matrix for each gate.
    data: Buffer<T>,
    packing: Packing,
}

precompiled!(
    /// Packs weights of `4 units × units`, for [`forward`] or for [`gradient`].
    pub fn pack<T: Float>(weights: Matrix<'_, T>, for_gradient: bool) -> Result<Weights<T>> {
        let units = weights.columns;
        ensure!(
            units > 0 && Some(weights.rows) == units.checked_mul(4),
            "the weights need four rows for each column"
        );
        let packing = Packing::new::<T>(if for_gradient { 4 * units } else { units }, units);
        let data = match for_gradient {
            true => packing.pack_matrix(weights),
            false => packing.pack(4, |gate, panel_units, panel| {
                let rows = gate * units + panel_units.start..gate * units + panel_units.end;
                weights.block(rows, 0..units).transposed().pack_to(panel, packing.pitch);
            }),
        };
        Ok(Weights { data: data?, packing })
    }
);

precompiled!(
    /// Runs the LSTM from the initial `[hidden, cell]` in `first`, adding `terms` to each step's
    /// product with the hidden weights. `out` receives
    /// `[each hidden, last cell, the cell before each step, each step's gates]`.
    ///
    /// ```text
    /// cell'  = σ(forget) cell + σ(input) tanh(new)
    /// hidden = σ(output) tanh(cell')
    /// ```
    pub fn forward<T: Float>(
        weights: &Weights<T>,
        is_reversed: bool,
        terms: &[T],
        first: [&[T]; 2],
        out: [&mut [T]; 4],
    ) -> Result<()> {
        let [hiddens, last_cell, cells, gates] = out;
        let sizes = Sizes::new(
            weights,
            1,
            &[first[0], first[1], last_cell],
            &[hiddens, cells],
            &[terms, gates],
        )?;
        let mut cells = in_order(cells.chunks_mut(sizes.state()), is_reversed).chain([last_cell]);
        let (mut hidden, mut cell) = (first[0], first[1]);
        cells.next().into_iter().for_each(|place| place.copy_from_slice(cell));
        let steps = terms
            .chunks(4 * sizes.state())
            .zip(gates.chunks_mut(4 * sizes.state()))
            .zip(hiddens.chunks_mut(sizes.state()));
        for (((terms, gates), next_hidden), next_cell) in in_order(steps, is_reversed).zip(cells) {
            let epilogue = Epilogue { residual: Some(terms), ..Epilogue::default() };
            let tasks = sizes.tasks([
                (gates, 4, Some(&epilogue)),
                (next_hidden, 1, None),
                (next_cell, 1, None),
            ]);
            threads::try_for_each(
                tasks,
                |scratch: &mut Scratch, [mut gates, mut to_hidden, mut to_cell]| {
                    let (rows, units) = (to_cell.rows.clone(), to_cell.columns.clone());
                    for gate in 0..4 {
                        scratch.product(
                            hidden,
                            weights,
                            (gate, 4),
                            (&rows, &units),
                            &mut gates.output,
                        );
                    }
                    for (local_row, row) in rows.enumerate() {
                        let (sums, cell) = (
                            gates.output.four_rows(4 * local_row),
                            &cell[row * sizes.units + units.start..],
                        );
                        let (hidden, next) =
                            (to_hidden.output.row(local_row), to_cell.output.row(local_row));
                        vectorized!(step_row(
                            sums.each_ref().map(|sums| &**sums),
                            cell,
                            hidden,
                            next
                        ));
                    }
                    Ok(())
                },
            )?;
            (hidden, cell) = (next_hidden, next_cell);
        }
        Ok(())
    }
);

precompiled!(
    /// Writes the gradients `[terms, first hidden, first cell]` of [`forward`], from the
    /// `[cells, gates]` that it wrote, and from the gradients at
    /// `[each hidden, last hidden, last cell]`.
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
        let ([cells, gates], [at_hiddens, at_last_hidden, at_last_cell]) = (kept, out_grads);
        let [at_gates, at_hidden, at_cell] = gradients;
        let states: [&[T]; 4] = [at_last_hidden, at_last_cell, at_hidden, at_cell];
        let sizes = Sizes::new(weights, 4, &states, &[cells, at_hiddens], &[gates, at_gates])?;
        at_hidden.copy_from_slice(at_last_hidden);
        at_cell.copy_from_slice(at_last_cell);
        let given = cells
            .chunks(sizes.state())
            .zip(gates.chunks(4 * sizes.state()))
            .zip(at_hiddens.chunks(sizes.state()));
        let mut later: Option<&[T]> = None;
        for (((cell, gates), at_output), at_gates) in
            in_order(given.zip(at_gates.chunks_mut(4 * sizes.state())), !is_reversed)
        {
            let tasks =
                sizes.tasks([(at_gates, 4, None), (at_hidden, 1, None), (at_cell, 1, None)]);
            threads::try_for_each(
                tasks,
                |scratch: &mut Scratch, [mut to_gates, mut at_hidden, mut at_cell]| {
                    let (rows, units) = (at_cell.rows.clone(), at_cell.columns.clone());
                    later.inspect(|later| {
                        scratch.product(
                            later,
                            weights,
                            (0, 1),
                            (&rows, &units),
                            &mut at_hidden.output,
                        )
                    });
                    for (local_row, row) in rows.enumerate() {
                        let first = row * sizes.units + units.start;
                        let sums = [0, 1, 2, 3]
                            .map(|gate| &gates[first + (3 * row + gate) * sizes.units..]);
                        let given =
                            [&cell[first..], &at_output[first..], at_hidden.output.row(local_row)];
                        let ([input, forget, new, output], at_cell) = (
                            to_gates.output.four_rows(4 * local_row),
                            at_cell.output.row(local_row),
                        );
                        vectorized!(gradient_row(sums, given, input, forget, new, output, at_cell));
                    }
                    Ok(())
                },
            )?;
            later = Some(at_gates);
        }
        threads::try_for_each(
            sizes.tasks([(at_hidden, 1, None)]),
            |scratch: &mut Scratch, [mut piece]| {
                later.inspect(|first| {
                    scratch.product(
                        first,
                        weights,
                        (0, 1),
                        (&piece.rows, &piece.columns),
                        &mut piece.output,
                    )
                });
                Ok(())
            },
        )
    }
);

fn in_order<I: DoubleEndedIterator>(
    mut steps: I,
    is_reversed: bool,
) -> impl Iterator<Item = I::Item> {
    std::iter::from_fn(move || if is_reversed { steps.next_back() } else { steps.next() })
}

#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    units: usize,
}

/// An array that a step writes: that step's slice, the number of rows for each example, and the
/// epilogue of the product that writes it.
type Written<'a, T> = (&'a mut [T], usize, Option<&'a Epilogue<'a, T>>);

impl Sizes {
    /// Checks that the packed weights have `depth` times as many rows as columns, and that the
    /// states, the sequences and the gates have matching lengths.
    fn new<T>(
        weights: &Weights<T>,
        depth: usize,
        states: &[&[T]],
        sequences: &[&[T]],
        gates: &[&[T]],
    ) -> Result<Self> {
        let units = weights.packing.width;
        ensure!(
            weights.packing.depth == depth * units,
            "the weights were packed for the other pass"
        );
        let (batch, len) = (states[0].len() / units, sequences[0].len());
        ensure!(batch > 0 && len > 0, "the batch and the sequence can't be empty");
        states.iter().try_for_each(|state| check_len("a state", state.len(), &[batch, units]))?;
        let shape = [len / (batch * units), batch, units];
        sequences
            .iter()
            .try_for_each(|sequence| check_len("a sequence", sequence.len(), &shape))?;
        gates.iter().try_for_each(|gates| check_len("the gates", gates.len(), &[4, len]))?;
        Ok(Self { batch, units })
    }

    fn state(self) -> usize {
        self.batch * self.units
    }

    /// Cuts each array in the same way, by units first, and then by examples.
    fn tasks<'a, T: Float, const N: usize>(
        self,
        arrays: [Written<'a, T>; N],
    ) -> impl ExactSizeIterator<Item = [Piece<'a, T>; N]> {
        // With fewer than eight examples, reading the weights dominates the time.
        let tasks =
            threads::tasks_for((4 * self.batch.max(8) * self.units).saturating_mul(self.units));
        let columns = split(self.units, panel_width::<T>(), tasks);
        let bands = split(self.batch, 1, (tasks / columns.len()).min(self.batch / (2 * TILE_ROWS)));
        let mut pieces = arrays.map(|(array, rows, epilogue)| {
            let whole = match epilogue {
                Some(epilogue) => Output::with_epilogue(array, self.units, epilogue),
                None => Output::new(array, self.units),
            };
            whole
                .grid(bands.clone().map(|band| rows * band.start..rows * band.end), columns.clone())
                .into_iter()
        });
        (0..pieces[0].len()).map(move |_| {
            pieces.each_mut().map(|array| array.next().expect("each array has as many"))
        })
    }
}

#[derive(Default)]
struct Scratch {
    offsets: [Vec<usize>; 3],
}

impl Scratch {
    /// Multiplies `rows` of `left` by `columns` of one of the `count` weight matrices. Each example
    /// has `count` rows in `to`, and the product goes to row `matrix` of those.
    fn product<T: Float>(
        &mut self,
        left: &[T],
        Weights { data, packing }: &Weights<T>,
        (matrix, count): (usize, usize),
        (rows, columns): (&Range<usize>, &Range<usize>),
        to: &mut Output<'_, T>,
    ) {
        let ([starts, terms, places], depth) = (&mut self.offsets, packing.depth);
        if terms.len() != depth {
            multiples(terms, depth, 1);
        }
        let left = Gathered {
            data: &left[rows.start * depth..],
            rows: multiples(starts, rows.len(), depth),
            columns: terms,
        };
        let right = packing.view(&data[matrix * packing.len()..]).part(0..depth, columns.clone());
        let (to, places) =
            (to.part(matrix..to.rows(), 0..columns.len()), multiples(places, rows.len(), count));
        multiply(left, right, Onto::Zero, to, Some(places), &mut Ahead::default());
    }
}

/// Returns the four gates after their activations, followed by the new cell state.
#[inline(always)]
fn activated<T: Float>([input, forget, new, output]: [T; 4], cell: T) -> [T; 5] {
    let (input, forget, new) = (sigmoid(input), sigmoid(forget), new.hyperbolic_tangent());
    [input, forget, new, sigmoid(output), forget * cell + input * new]
}

#[inline(always)]
fn step_row<T: Float>([a, b, c, d]: [&[T]; 4], cell: &[T], hidden: &mut [T], next: &mut [T]) {
    let len = hidden.len();
    let (a, b, c, d, cell, next) =
        (&a[..len], &b[..len], &c[..len], &d[..len], &cell[..len], &mut next[..len]);
    for i in 0..len {
        let [.., output, new_cell] = activated([a[i], b[i], c[i], d[i]], cell[i]);
        (hidden[i], next[i]) = (flush(output * new_cell.hyperbolic_tangent()), new_cell);
    }
}

/// Backpropagates through one example's gates. Each result is an argument of its own, so that the
/// compiler knows that they don't overlap. `at_cell` comes in as the gradient at the next cell.
#[inline(always)]
fn gradient_row<T: Float>(
    [a, b, c, d]: [&[T]; 4],
    [cell, at_step, at_later]: [&[T]; 3],
    at_input: &mut [T],
    at_forget: &mut [T],
    at_new: &mut [T],
    at_output: &mut [T],
    at_cell: &mut [T],
) {
    let len = at_cell.len();
    let (a, b, c, d) = (&a[..len], &b[..len], &c[..len], &d[..len]);
    let (cell, at_step, at_later) = (&cell[..len], &at_step[..len], &at_later[..len]);
    let (at_input, at_forget) = (&mut at_input[..len], &mut at_forget[..len]);
    let (at_new, at_output) = (&mut at_new[..len], &mut at_output[..len]);
    for i in 0..len {
        let [input, forget, new, output, next] = activated([a[i], b[i], c[i], d[i]], cell[i]);
        let (squashed, at_hidden) =
            (next.hyperbolic_tangent(), flush_decayed(at_step[i] + at_later[i]));
        let total = flush_decayed(at_cell[i] + at_hidden * output * (T::ONE - squashed * squashed));
        at_input[i] = total * new * input * (T::ONE - input);
        at_forget[i] = total * cell[i] * forget * (T::ONE - forget);
        at_new[i] = total * input * (T::ONE - new * new);
        at_output[i] = at_hidden * squashed * output * (T::ONE - output);
        at_cell[i] = total * forget;
    }
}
