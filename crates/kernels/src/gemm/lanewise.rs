//! A product in which every column has a left operand of its own, as in a depthwise weight gradient.
#![expect(unsafe_code, reason = "bounds are checked once for each product, not for each multiply")]

use super::{Ahead, Gathered, Matrix, Onto, Output};
use crate::Float;
use crate::simd::{Simd, Vector, for_lanes, vectorized};

/// The rows that share each load of the right operand. Five hide a multiply-add's latency, and
/// waste little on the 9, 25 or 49 rows of a weight gradient.
const ROWS: usize = 5;

/// As [`multiply`](super::multiply), but column `j` reads `a` from `j` elements further on:
/// `c[i][j] = onto + Σ a.data[a.rows[i] + a.columns[k] + j] × b[k][j]`.
pub(crate) fn multiply_lanewise<T: Float>(
    a: Gathered<'_, T>,
    b: Matrix<'_, T>,
    onto: Onto,
    mut c: Output<'_, T>,
    ahead: &mut Ahead,
) {
    vectorized!(simd => kernel(simd, a, b, onto, &mut c, ahead));
}

#[inline(always)]
fn kernel<T: Float, S: Simd<T>>(
    simd: S,
    a: Gathered<'_, T>,
    b: Matrix<'_, T>,
    onto: Onto,
    c: &mut Output<'_, T>,
    ahead: &mut Ahead,
) {
    let width = c.columns();
    a.assert_inside(width);
    assert!(a.columns.is_empty() || (a.columns.len() - 1) * b.strides[0] + width <= b.data.len());
    let rounds = a.columns.len();
    ahead.start(a.rows.len().div_ceil(ROWS) * width.div_ceil(S::LANES) * rounds, 1);
    for (first, rows) in (0..).step_by(ROWS).zip(a.rows.chunks(ROWS)) {
        let mut starts = [a.data.as_ptr(); ROWS];
        for (i, start) in starts.iter_mut().enumerate() {
            *start = start.wrapping_add(rows[i.min(rows.len() - 1)]);
        }
        for_lanes!(S, width, |lanes| {
            let (mut sums, len) = ([simd.zero(); ROWS], lanes().end - lanes().start);
            let mut b_row = b.data.as_ptr().wrapping_add(lanes().start);
            let mut pace = ahead.take(rounds);
            for &column in a.columns {
                pace.round(1);
                // SAFETY: the assertions above cover the last row of `b`.
                let factor = unsafe { simd.read_some(b_row, len) };
                b_row = b_row.wrapping_add(b.strides[0]);
                for (sum, start) in sums.iter_mut().zip(starts) {
                    let start = start.wrapping_add(column + lanes().start);
                    // SAFETY: the assertions above also cover the largest offsets of `a`.
                    *sum = unsafe { simd.read_some(start, len) }.mul_add(factor, *sum);
                }
            }
            for (i, sum) in sums.into_iter().enumerate() {
                if i < rows.len() {
                    let to = &mut c.row(first + i)[lanes()];
                    let base = match onto {
                        Onto::Zero => simd.zero(),
                        Onto::Output => simd.load_some(to),
                    };
                    simd.store_some(base + sum, to);
                }
            }
        });
    }
}
