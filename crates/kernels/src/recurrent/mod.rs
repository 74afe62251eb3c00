//! A recurrent layer over a whole sequence, and its gradient.
//!
//! Arrays are `[time][batch][units]`, and gates `[time][batch][gate][units]`.

mod cell;
mod step;

use std::ops::Range;
use std::vec::IntoIter;

pub use cell::Cell;

use crate::error::{check_len, ensure};
use crate::gemm::{Matrix, Output, Packing};
use crate::number::precompiled;
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};
use step::Steps;

/// With this many examples, a thread can afford to read all of the weights at each step, provided that
/// those stay in the third-level cache.
const MIN_BAND: usize = 8;
const SHARED_BYTES: usize = 4 << 20;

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
        let [hiddens, last, memories, gates] = out;
        let bands = Bands::new(
            weights,
            false,
            &[first[0], first[1], last],
            &[hiddens, memories],
            &[terms, gates],
        )?;
        let (units, width) = (weights.packing.width, weights.cell.gates() * weights.packing.width);
        let sequences =
            bands.cut(gates, width).zip(bands.cut(hiddens, units)).zip(bands.cut(memories, units));
        let tasks = bands.examples.iter().zip(sequences).zip(bands.cut(last, units));
        threads::for_each(tasks, |((examples, ((gates, hiddens), memories)), last)| {
            let steps = Steps::new(weights, false, examples.len(), bands.threads);
            let [mut hidden, mut memory] =
                first.map(|state| &state[examples.start * units..examples.end * units]);
            let mut memories = in_order(memories, is_reversed).chain(last);
            memories.next().into_iter().for_each(|place| place.copy_from_slice(memory));
            let all =
                in_order(bands.read(terms, width, examples).zip(gates).zip(hiddens), is_reversed);
            for (done, (((terms, gates), next_hidden), next_memory)) in
                all.zip(memories).enumerate()
            {
                steps.forward(
                    done % 2 == 1,
                    [terms, hidden, memory],
                    [gates, next_hidden, next_memory],
                );
                (hidden, memory) = (next_hidden, next_memory);
            }
        });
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
        let [at_gates, at_hidden, at_memory] = gradients;
        let states: [&[T]; 4] = [at_last_hidden, at_last_memory, at_hidden, at_memory];
        let bands =
            Bands::new(weights, true, &states, &[memories, at_hiddens], &[gates, at_gates])?;
        let (units, width) = (weights.packing.width, weights.cell.gates() * weights.packing.width);
        at_hidden.copy_from_slice(at_last_hidden);
        at_memory.copy_from_slice(at_last_memory);
        let states = bands.cut(at_hidden, units).zip(bands.cut(at_memory, units));
        let tasks = bands.examples.iter().zip(bands.cut(at_gates, width)).zip(states);
        threads::for_each(tasks, |((examples, at_gates), (at_hidden, at_memory))| {
            let steps = Steps::new(weights, true, examples.len(), bands.threads);
            let Some((at_hidden, at_memory)) = at_hidden.zip(at_memory).next() else { return };
            let given =
                bands.read(memories, units, examples).zip(bands.read(gates, width, examples));
            let mut later: &[T] = &[];
            for (((memory, gates), at_output), at_gates) in in_order(
                given.zip(bands.read(at_hiddens, units, examples)).zip(at_gates),
                !is_reversed,
            ) {
                steps.backward([later, memory, gates, at_output], [at_gates, at_hidden, at_memory]);
                later = at_gates;
            }
            steps.back_to_start(later, at_hidden);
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

/// The examples that go through the sequence together. Bands never wait for each other, while threads
/// that share one band meet at every step.
struct Bands {
    examples: Vec<Range<usize>>,
    batch: usize,
    /// The threads that share a band.
    threads: usize,
}

impl Bands {
    /// Checks that the states, the sequences and the gates have matching lengths.
    fn new<T>(
        weights: &Weights<T>,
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

        // With fewer than eight examples, reading the weights dominates the time.
        let step = cell.products() * units * units;
        let [in_step, in_all] = [batch.max(8), len / units]
            .map(|rows| threads::tasks_for(step.saturating_mul(rows)).min(threads::count()));
        let is_shared =
            in_step > 1 && (batch < MIN_BAND * in_step || step * size_of::<T>() > SHARED_BYTES);
        let (bands, threads) =
            if is_shared { (1, in_step) } else { (in_all.min(batch / (MIN_BAND / 2)), 1) };
        Ok(Self { examples: split(batch, 1, bands).collect(), batch, threads })
    }

    /// Returns for each band its part of each step of an array, which has `width` elements an example.
    fn cut<'a, T>(
        &self,
        array: &'a mut [T],
        width: usize,
    ) -> impl ExactSizeIterator<Item = IntoIter<&'a mut [T]>> + use<'a, T> {
        let all = Output::new(array, self.batch * width);
        let (steps, columns) = (
            split(all.rows(), 1, 1),
            self.examples.iter().map(|band| band.start * width..band.end * width),
        );
        all.grid(steps, columns)
            .into_iter()
            .map(|piece| Vec::from_iter(piece.output.into_rows()).into_iter())
    }

    /// Returns one band's part of each step of an array.
    fn read<'a, T>(
        &self,
        array: &'a [T],
        width: usize,
        band: &'a Range<usize>,
    ) -> impl DoubleEndedIterator<Item = &'a [T]> + ExactSizeIterator + use<'a, T> {
        array
            .chunks(self.batch * width)
            .map(move |step| &step[band.start * width..band.end * width])
    }
}
