//! Products of a few rows with weights that are stored by columns, as a linear layer's are.
//!
//! The micro-kernel takes any left operand as it is, so `a × b` is computed as `(bᵀ × aᵀ)ᵀ`. The
//! weights are then read once, in the order that they lie in memory, and only the few rows are
//! packed. Each sum takes its terms in the same order as in any other product, and so has the same
//! bits.

use super::{
    Ahead, Gathered, Matrix, Onto, Output, Panels, Precision, TILE_ROWS, multiples, multiply,
    stretch,
};
use crate::simd::lanes;
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// With more rows than this, packing the right operand is a small part of a product.
pub const FEW_ROWS: usize = 64;
/// The number of columns in a band. The next band is prefetched while one is multiplied. A band
/// makes whole tiles, and whole squares to transpose.
const BAND: usize = 8 * TILE_ROWS;

/// Whether [`matmul`](super::matmul) reads `b` in place, for a left operand of this many rows. That
/// takes about as long as reading a packed copy that isn't in cache.
pub fn is_streamed<T: Float>(rows: usize, b: Matrix<'_, T>) -> bool {
    // The rows become the micro-kernel's columns, and a tile of one vector is nearly as slow as one of two.
    let fills_tiles = 8 * rows >= 7 * rows.next_multiple_of(2 * lanes::<T>());
    b.strides[0] == 1 && b.rows.min(b.columns) >= 2 * BAND && rows <= FEW_ROWS && fills_tiles
}

#[derive(Default)]
struct Scratch<T> {
    /// A band's sums, first in column-major order and then transposed to row-major order.
    sums: [Buffer<T>; 2],
    offsets: Vec<usize>,
}

/// Writes `a × b` and applies the epilogue. [`is_streamed`] must hold for the operands.
pub(super) fn multiply_streamed<T: Float>(
    a: Matrix<'_, T>,
    b: Matrix<'_, T>,
    c: Output<'_, T>,
) -> Result<()> {
    let (height, depth, pitch) = (a.rows, b.rows, b.strides[1]);
    let (mut packed, terms) = (Buffer::default(), Vec::from_iter(0..depth));
    let right = Panels::pack(a.transposed(), Precision::Full, &mut packed)?;
    let tasks = threads::tasks_for((height * b.columns).saturating_mul(depth));
    let pieces = c.grid(split(height, 1, 1), split(b.columns, BAND, tasks));
    threads::try_for_each(pieces.into_iter(), |scratch: &mut Scratch<T>, mut piece| {
        for band in split(piece.columns.len(), BAND, usize::MAX) {
            let (first, width) = (piece.columns.start + band.start, band.len());
            let rows = multiples(&mut scratch.offsets, width, pitch);
            let left = Gathered { data: &b.data[first * pitch..], rows, columns: &terms };
            let mut ahead = Ahead::new([stretch(b.data, (first + width) * pitch, BAND * depth)]);
            let [by_columns, by_rows] = &mut scratch.sums;
            let by_columns = by_columns.resized(width * height)?;
            multiply(left, right, Onto::Zero, Output::new(by_columns, height), None, &mut ahead);

            let by_rows = by_rows.resized(height * width)?;
            Matrix::with_pitch(by_columns, width, height, height)
                .transposed()
                .copy_to(by_rows, width);
            piece.output.part(0..height, band).copy_from(by_rows, width);
        }
        piece.output.apply_epilogue();
        Ok(())
    })
}
