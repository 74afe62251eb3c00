//! One step of an LSTM after its matrix products, and the gradient of that, each in one pass.
//!
//! A row of gates is `[input, forget, new, output]`, each as long as a row of the cell. The gates come
//! as two terms, from the input and from the hidden values, so that adding them takes no pass of its own.

use crate::elementwise::activation::sigmoid;
use crate::error::{check_len, check_rows};
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::threads::{self, GRAIN};
use crate::{Buffer, Float, Result};

/// The units of one task. Each takes five exponentials.
const TASK: usize = GRAIN / 16;

precompiled!(
    /// Writes `[hidden, cell]` for rows of `units` units.
    ///
    /// ```text
    /// cell'  = σ(forget) cell + σ(input) tanh(new)
    /// hidden = σ(output) tanh(cell')
    /// ```
    pub fn step<T: Float>(
        units: usize,
        terms: [&[T]; 2],
        cell: &[T],
        out: [&mut [T]; 2],
    ) -> Result<()> {
        let [hidden, next] = out;
        let task = check(units, &terms, &[cell, hidden, next])?;
        let results = hidden.chunks_mut(task).zip(next.chunks_mut(task));
        threads::try_for_each(results.enumerate(), |sums, (index, (hidden, next))| {
            let rows = hidden.chunks_mut(units).zip(next.chunks_mut(units));
            for (start, (hidden, next)) in (index * task..).step_by(units).zip(rows) {
                let gates = gates(terms, start, units, sums)?;
                vectorized!(step_row(gates, &cell[start..], hidden, next));
            }
            Ok(())
        })
    }
);

precompiled!(
    /// The gradients `[gates, cell]` of [`step`], from those at its `[hidden, cell]`.
    pub fn gradient<T: Float>(
        units: usize,
        terms: [&[T]; 2],
        cell: &[T],
        out_grads: [&[T]; 2],
        gradients: [&mut [T]; 2],
    ) -> Result<()> {
        let [at_gates, at_cell] = gradients;
        let task = check(
            units,
            &[terms[0], terms[1], at_gates],
            &[cell, out_grads[0], out_grads[1], at_cell],
        )?;
        let results = at_gates.chunks_mut(4 * task).zip(at_cell.chunks_mut(task));
        threads::try_for_each(results.enumerate(), |sums, (index, (at_gates, at_cell))| {
            let rows = at_gates.chunks_mut(4 * units).zip(at_cell.chunks_mut(units));
            for (start, (at_gates, at_cell)) in (index * task..).step_by(units).zip(rows) {
                let given = [cell, out_grads[0], out_grads[1]].map(|all| &all[start..]);
                let (first, second) = at_gates.split_at_mut(2 * units);
                let ((input, forget), (new, output)) =
                    (first.split_at_mut(units), second.split_at_mut(units));
                let gates = gates(terms, start, units, sums)?;
                vectorized!(gradient_row(gates, given, input, forget, new, output, at_cell));
            }
            Ok(())
        })
    }
);

/// Returns the units of a task, in whole rows.
fn check<T>(units: usize, gates: &[&[T]], cells: &[&[T]]) -> Result<usize> {
    let len = cells[0].len();
    check_rows(len, units)?;
    gates.iter().try_for_each(|gates| check_len("the gates", gates.len(), &[4, len]))?;
    cells.iter().try_for_each(|cell| check_len("a state", cell.len(), &[len]))?;
    Ok(TASK.next_multiple_of(units.max(1)))
}

/// The gates of the row whose cell starts at `start`, summed in `sums`.
fn gates<'a, T: Float>(
    terms: [&[T]; 2],
    start: usize,
    units: usize,
    sums: &'a mut Buffer<T>,
) -> Result<[&'a [T]; 4]> {
    let (sums, [a, b]) = (sums.resized(4 * units)?, terms.map(|term| &term[4 * start..]));
    vectorized!(for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
        *sum = a + b;
    });
    Ok([0, 1, 2, 3].map(|gate| &sums[gate * units..]))
}

/// The four gates' values, and then the new cell's.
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
        (hidden[i], next[i]) = (output * new_cell.hyperbolic_tangent(), new_cell);
    }
}

/// Each result is an argument of its own, so that the compiler knows that they don't overlap.
#[inline(always)]
fn gradient_row<T: Float>(
    [a, b, c, d]: [&[T]; 4],
    [cell, at_hidden, at_next]: [&[T]; 3],
    at_input: &mut [T],
    at_forget: &mut [T],
    at_new: &mut [T],
    at_output: &mut [T],
    at_cell: &mut [T],
) {
    let len = at_cell.len();
    let (a, b, c, d) = (&a[..len], &b[..len], &c[..len], &d[..len]);
    let (cell, at_hidden, at_next) = (&cell[..len], &at_hidden[..len], &at_next[..len]);
    let (at_input, at_forget) = (&mut at_input[..len], &mut at_forget[..len]);
    let (at_new, at_output) = (&mut at_new[..len], &mut at_output[..len]);
    for i in 0..len {
        let [input, forget, new, output, next] = activated([a[i], b[i], c[i], d[i]], cell[i]);
        let squashed = next.hyperbolic_tangent();
        let total = at_next[i] + at_hidden[i] * output * (T::ONE - squashed * squashed);
        at_input[i] = total * new * input * (T::ONE - input);
        at_forget[i] = total * cell[i] * forget * (T::ONE - forget);
        at_new[i] = total * input * (T::ONE - new * new);
        at_output[i] = at_hidden[i] * squashed * output * (T::ONE - output);
        at_cell[i] = total * forget;
    }
}
