//! A right operand that is packed once, for many products.

use super::left::ROW_BLOCK;
use super::one_row::multiply_one_row;
use super::tile::{block_width, panel_width};
use super::{
    Ahead, Gathered, Matrix, Onto, Output, Packing, Panels, Precision, TILE_ROWS, by_rows,
    multiples, multiply, stretch,
};
use crate::error::{check_len, ensure};
use crate::number::precompiled;
use crate::threads::{self, split};
use crate::{Buffer, Epilogue, Float, Result};

/// The fewest rows that justify reading the right operand: from the second-level cache, and from
/// beyond it.
const MIN_ROWS: [usize; 2] = [4 * TILE_ROWS, 2 * ROW_BLOCK];
/// The size beyond which the right operand is likely to come from memory.
const SHARED_BYTES: usize = 1280 << 10;
/// The size of a band of the left operand. The next band is prefetched while one is multiplied.
const BAND_BYTES: usize = 96 << 10;

/// A matrix in the order that products read it. Packing takes as long as multiplying by some ten
/// rows, so this suits weights that stay as they are.
#[derive(Debug)]
pub struct Packed<T> {
    data: Buffer<T>,
    packing: Packing,
}

precompiled!(
    /// Packs a matrix, which must not be empty, for products at this precision.
    pub fn pack<T: Float>(b: Matrix<'_, T>, precision: Precision) -> Result<Packed<T>> {
        ensure!(b.rows > 0 && b.columns > 0, "an empty matrix can't be packed");
        let precision = precision.for_product::<T>(b.rows, b.columns);
        let packing = Packing::new::<T>(b.rows, b.columns).at(precision);
        Ok(Packed { data: packing.pack_matrix(b)?, packing })
    }
);

precompiled!(
    /// Writes the row-major product and applies the epilogue. Packing changes no bit of the result,
    /// except for which subnormal factors count as zero, and unless the sums would have been cut into
    /// [shares](super::shares_of_depth).
    pub fn matmul_packed<T: Float>(
        a: Matrix<'_, T>,
        b: &Packed<T>,
        epilogue: Epilogue<'_, T>,
        out: &mut [T],
    ) -> Result<()> {
        let Packing { depth, width, .. } = b.packing;
        ensure!(a.columns == depth, "the inner sizes {} and {depth} differ", a.columns);
        check_len("the output", out.len(), &[a.rows, width])?;
        epilogue.check(width, out.len())?;
        let copy = (a.is_by_columns() && a.rows > ROW_BLOCK).then(|| by_rows(a)).transpose()?;
        let a = copy.as_deref().map_or(a, |copy| Matrix::with_pitch(copy, a.rows, depth, depth));
        let mut flushed = Buffer::default();
        let a = a.without_subnormals(&mut flushed)?;
        let (b, c) = (b.packing.view(&b.data), Output::with_epilogue(out, width, &epilogue));
        match a.rows == 1 && width >= 2 * panel_width::<T>() && b.precision == Precision::Full {
            true => multiply_one_row(a, b, c),
            false => multiply_packed(a, b, c),
        }
    }
);

/// Writes `a × b` to `c` for a packed `b`, dividing the work among the threads.
pub(crate) fn multiply_packed<T: Float>(
    a: Matrix<'_, T>,
    b: Panels<'_, T>,
    c: Output<'_, T>,
) -> Result<()> {
    let (depth, width) = (b.depth, b.width);
    let stored = b.precision.elements(depth);
    let least = MIN_ROWS[usize::from(width > block_width::<T>(stored))];
    // With fewer than eight rows, reading `b` dominates the time.
    let tasks = threads::tasks_for((a.rows.max(8) * width).saturating_mul(depth));
    // Splitting by rows lets a thread read what it wrote in the previous layer, but each thread
    // must then read all of `b`.
    let rows_per_thread = MIN_ROWS[0] * if size_of_val(b.data) > SHARED_BYTES { 2 } else { 1 };
    let threads = threads::count().min(a.rows / rows_per_thread).clamp(1, tasks);
    let bands = ((a.rows / least).min(tasks) / threads).max(1) * threads;
    let columns = split(width, panel_width::<T>(), tasks.div_ceil(bands));
    let pieces = c.grid(split(a.rows, TILE_ROWS, bands), columns);
    let height = (BAND_BYTES / (depth * size_of::<T>())).max(least);
    let mut terms = Vec::new();
    multiples(&mut terms, depth, a.strides[1]);

    threads::try_for_each(pieces.into_iter(), |offsets, mut piece| {
        let right = b.part(0..depth, piece.columns.clone());
        for band in split(piece.rows.len(), TILE_ROWS, piece.rows.len() / height) {
            let first = (piece.rows.start + band.start) * a.strides[0];
            let rows = multiples(offsets, band.len(), a.strides[0]);
            let left = Gathered { data: &a.data[first..], rows, columns: &terms };
            // Prefetch what this thread is likely to need next: the next columns, or else the next
            // rows.
            let len = if a.strides == [depth, 1] { band.len() * depth } else { 0 };
            let next = match band.end == piece.rows.len() && piece.columns.end < width {
                true => stretch(
                    b.data,
                    piece.columns.end * stored,
                    (stored * b.pitch).min(BAND_BYTES / 2),
                ),
                false => stretch(a.data, first + len, len),
            };
            let right = if band.start == 0 { right.far() } else { right };
            let to = piece.output.part(band, 0..piece.columns.len());
            multiply(left, right, Onto::Zero, to, None, &mut Ahead::new([next]));
        }
        Ok(())
    })
}
