//! Matrix products.
//!
//! A subnormal factor may count as zero here, in convolutions and in attention, because many CPUs are
//! a hundred times slower on them.

mod ahead;
mod lanewise;
mod matrix;
mod one_row;
mod output;
mod packed;
mod panels;
mod streamed;
mod tile;

pub(crate) use ahead::{Ahead, share, stretch};
pub(crate) use lanewise::multiply_lanewise;
pub use matrix::Matrix;
pub(crate) use output::{Output, Piece};
pub(crate) use packed::multiply_packed;
pub use packed::{Packed, matmul_packed, pack};
pub(crate) use panels::{Packing, Panels};
pub use streamed::{FEW_ROWS, is_streamed};
pub(crate) use tile::{Gathered, Onto, TILE_ROWS, block_depth, multiply, panel_width};

use tile::block_width;

use crate::elementwise::copy;
use crate::error::{check_len, ensure, volume};
use crate::number::precompiled;
use crate::threads::{self, split};
use crate::{Buffer, Epilogue, Float, Result, Strided};

/// The rows of the left operand that are copied to row-major order, or fetched ahead, at a time.
const ROW_BLOCK: usize = 8 * TILE_ROWS;
/// The most elements that are copied to row-major order as a whole.
const MAX_TRANSPOSED: usize = 1 << 24;

precompiled!(
    /// Multiplies each pair, and writes the row-major products one after another, applying the
    /// epilogue to each.
    ///
    /// All pairs must have the same sizes. Strides don't affect a single bit of the result, except
    /// for which subnormal factors count as zero.
    pub fn matmul<T: Float>(
        pairs: &[(Matrix<'_, T>, Matrix<'_, T>)],
        epilogue: Epilogue<'_, T>,
        out: &mut [T],
    ) -> Result<()> {
        let (rows, depth, columns) =
            pairs.first().map_or((0, 0, 0), |(a, b)| (a.rows, a.columns, b.columns));
        for (a, b) in pairs {
            let found = [a.rows, a.columns, b.rows, b.columns];
            let expected = [rows, depth, depth, columns];
            ensure!(found == expected, "the factors' sizes are {found:?}, not {expected:?}");
        }
        check_len("the output", out.len(), &[pairs.len(), rows, columns])?;
        if out.is_empty() {
            return Ok(());
        }
        epilogue.check(columns, out.len())?;
        if depth == 0 {
            out.fill(T::ZERO);
            Output::with_epilogue(out, columns, &epilogue).apply_epilogue();
            return Ok(());
        }

        if let [(a, b)] = *pairs
            && is_streamed(rows, b)
            && !b.sample_has_subnormal()
        {
            return streamed::multiply_streamed(
                a,
                b,
                Output::with_epilogue(out, columns, &epilogue),
            );
        }

        let block = block_width::<T>(depth.min(block_depth::<T>()));
        // Each block of columns would transpose the left operand again, so that is done once beforehand.
        if let [(a, b)] = *pairs
            && a.is_by_columns()
            && columns > block
            && rows.saturating_mul(depth) <= MAX_TRANSPOSED
        {
            return matmul(&[(Matrix::row_major(&by_rows(a)?, rows, depth)?, b)], epilogue, out);
        }

        // Vectors run along the output's rows, so one column is computed as one row.
        let swapped = columns == 1 && epilogue.bias.is_none();
        let (rows, columns) = if swapped { (1, rows) } else { (rows, columns) };
        let tasks = threads::tasks_for(out.len().saturating_mul(depth));
        let [row_parts, column_parts] = grid::<T>(rows, columns, tasks.div_ceil(pairs.len()));
        // Blocks of columns are packed separately anyway, so making each its own piece costs
        // nothing.
        let column_parts = column_parts.max(columns / block);
        let bands = (0..pairs.len()).flat_map(|pair| {
            split(rows, TILE_ROWS, row_parts)
                .map(move |band| pair * rows + band.start..pair * rows + band.end)
        });
        let mut pieces = Output::with_epilogue(out, columns, &epilogue)
            .grid(bands, split(columns, panel_width::<T>(), column_parts));
        let per_task = (pieces.len() / (4 * tasks)).max(1);
        threads::try_for_each(pieces.chunks_mut(per_task), |scratch: &mut Scratch<T>, pieces| {
            pieces.iter_mut().try_for_each(|piece| {
                let ((a, b), first) = (pairs[piece.rows.start / rows], piece.rows.start % rows);
                let (a, b) = if swapped { (b.transposed(), a.transposed()) } else { (a, b) };
                let a = a.block(first..first + piece.rows.len(), 0..depth);
                scratch.product(a, b.block(0..depth, piece.columns.clone()), &mut piece.output)
            })
        })
    }
);

/// Returns a row-major copy of `a`.
fn by_rows<T: Float>(a: Matrix<'_, T>) -> Result<Buffer<T>> {
    let mut elements = Buffer::new(volume(&[a.rows, a.columns])?)?;
    copy(&Strided::new(a.data, [a.rows, a.columns].into_iter().zip(a.strides))?, &mut elements)?;
    Ok(elements)
}

/// Returns how many parts to cut the rows and the columns into, to get about `tasks` pieces. Each
/// piece packs its own columns of the right operand, so cutting rows repeats work, and pieces are
/// kept tall.
fn grid<T: Float>(rows: usize, columns: usize, tasks: usize) -> [usize; 2] {
    let panels = columns.div_ceil(panel_width::<T>());
    let (mut row_parts, mut column_parts) = (1, 1);
    while row_parts * column_parts < tasks {
        if column_parts < panels && rows / row_parts < 8 * columns / column_parts {
            column_parts = (2 * column_parts).min(panels);
        } else if rows / row_parts >= 4 * TILE_ROWS {
            row_parts *= 2;
        } else {
            break;
        }
    }
    [row_parts, column_parts]
}

#[derive(Default)]
struct Scratch<T> {
    a: Buffer<T>,
    b: Buffer<T>,
    rows: Vec<usize>,
    columns: Vec<usize>,
}

impl<T: Float> Scratch<T> {
    fn product(&mut self, a: Matrix<'_, T>, b: Matrix<'_, T>, c: &mut Output<'_, T>) -> Result<()> {
        let (copy_a, terms) = (a.is_by_columns() || a.sample_has_subnormal(), a.columns);
        for depth in split(a.columns, 1, a.columns.div_ceil(block_depth::<T>())) {
            let width = block_width::<T>(depth.len());
            for columns in split(b.columns, width, usize::MAX) {
                let b = b.block(depth.clone(), columns.clone());
                let is_read_once = a.rows <= TILE_ROWS;
                let b = match is_read_once.then(|| Panels::in_place(b)).flatten() {
                    Some(in_place) => in_place,
                    None => Panels::pack(b, &mut self.b)?,
                };
                for rows in split(a.rows, ROW_BLOCK, usize::MAX) {
                    // If the rows are whole and contiguous, the next block is one address range to
                    // prefetch.
                    let is_whole = a.strides == [depth.len(), 1];
                    let next = stretch(
                        a.data,
                        rows.end * depth.len(),
                        usize::from(is_whole) * ROW_BLOCK * depth.len(),
                    );
                    let mut a = a.block(rows.clone(), depth.clone());
                    if copy_a {
                        a = a.flushed_copy(&mut self.a)?;
                    }
                    let a = Gathered {
                        data: a.data,
                        rows: multiples(&mut self.rows, a.rows, a.strides[0]),
                        columns: multiples(&mut self.columns, a.columns, a.strides[1]),
                    };
                    multiply(
                        a,
                        b,
                        Onto::Zero.part(&depth),
                        c.part(rows, columns.clone()).with_epilogue_if(depth.end == terms),
                        None,
                        &mut Ahead::new([next]),
                    );
                }
            }
        }
        Ok(())
    }
}

/// Fills `table` with the first `count` multiples of `step`.
pub(crate) fn multiples(table: &mut Vec<usize>, count: usize, step: usize) -> &[usize] {
    table.clear();
    table.extend((0..count).map(|i| i * step));
    table
}
