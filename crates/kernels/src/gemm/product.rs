//! Cutting products into tasks, each of which packs its own blocks of the right operand.

use std::ops::Range;

use super::left::{self, Form, ROW_BLOCK, Slab};
use super::tile::block_width;
use super::{Ahead, Matrix, Onto, Output, Panels, Runs, TILE_ROWS};
use super::{Precision, depth_blocks, multiply, panel_width};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The most rows in a piece, which bounds its copy of the left operand.
const MAX_ROWS: usize = 2048;

/// A right operand, from which blocks can be packed.
pub(crate) trait Right<T>: Sync {
    fn columns(&self) -> usize;

    /// Returns a block as panels. If it `is_read_once`, reading it in place is better than packing it.
    fn panels<'s>(
        &'s self,
        block: [Range<usize>; 2],
        precision: Precision,
        is_read_once: bool,
        scratch: &'s mut [Buffer<T>; 2],
    ) -> Result<Panels<'s, T>>;

    /// Returns the addresses of a block, for prefetching.
    fn runs(&self, block: [Range<usize>; 2]) -> Runs;
}

impl<T: Float> Right<T> for Matrix<'_, T> {
    fn columns(&self) -> usize {
        self.columns
    }

    fn panels<'s>(
        &'s self,
        [depth, columns]: [Range<usize>; 2],
        precision: Precision,
        is_read_once: bool,
        [scratch, _]: &'s mut [Buffer<T>; 2],
    ) -> Result<Panels<'s, T>> {
        let block = self.block(depth, columns);
        (is_read_once && precision == Precision::Full)
            .then(|| Panels::in_place(block))
            .flatten()
            .map_or_else(|| Panels::pack(block, precision, scratch), Ok)
    }

    fn runs(&self, [depth, columns]: [Range<usize>; 2]) -> Runs {
        self.block(depth, columns).addresses()
    }
}

/// Writes each pair's product, one below the other. All have the same sizes, and none is empty.
/// `precision` must be the one [for such a product](Precision::for_product).
pub(crate) fn multiply_pairs<T: Float>(
    pairs: &[(Matrix<'_, T>, &dyn Right<T>)],
    precision: Precision,
    c: Output<'_, T>,
) -> Result<()> {
    let (first, columns) = (pairs[0].0, pairs[0].1.columns());
    let (rows, depth) = (first.rows, first.columns);
    // With fewer than eight rows, reading the right operand dominates the time.
    let tasks = threads::tasks_for((pairs.len() * rows.max(8) * columns).saturating_mul(depth));
    let form = Form::of(first, columns, precision);
    let [row_parts, column_parts] = grid::<T>([rows, columns], form, tasks.div_ceil(pairs.len()));

    let bands = (0..pairs.len()).flat_map(|pair| {
        let bands = split(rows, TILE_ROWS, row_parts);
        bands.map(move |band| pair * rows + band.start..pair * rows + band.end)
    });
    let mut pieces = c.grid(bands, split(columns, panel_width::<T>(), column_parts));
    let runs = threads::split_mut(&mut pieces, 4 * tasks);
    threads::try_for_each(runs, |scratch: &mut Scratch<T>, pieces| {
        pieces.iter_mut().try_for_each(|piece| {
            let (a, b) = pairs[piece.rows.start / rows];
            let first = piece.rows.start % rows;
            let a = a.block(first..first + piece.rows.len(), 0..depth);
            scratch.product(a, b, precision, piece.columns.start, &mut piece.output)
        })
    })
}

/// Writes one product on this thread.
pub(super) fn multiply_alone<T: Float>(
    a: Matrix<'_, T>,
    b: &dyn Right<T>,
    precision: Precision,
    mut c: Output<'_, T>,
) -> Result<()> {
    Scratch::default().product(a, b, precision, 0, &mut c)
}

/// Returns how many parts to cut the rows and the columns into, to get up to `tasks` pieces. Each
/// piece packs its own columns of the right operand, and reads all of its rows of the left. So pieces
/// are only made small if a thread would otherwise have none.
fn grid<T: Float>([rows, columns]: [usize; 2], form: Form, tasks: usize) -> [usize; 2] {
    // With this many rows and columns, copying is a small part of a piece's time.
    let ample = [512, if form == Form::InPlace { 128 } else { 512 }];
    let panels = columns.div_ceil(panel_width::<T>());
    let (mut row_parts, mut column_parts) = (rows.div_ceil(MAX_ROWS).next_power_of_two(), 1);
    while row_parts * column_parts < tasks {
        let (height, width) = (rows / row_parts, columns / column_parts);
        let is_ample = height >= 2 * ample[0] || width >= 2 * ample[1];
        if !is_ample && (row_parts * column_parts).is_multiple_of(threads::count()) {
            break;
        } else if column_parts < panels && height * ample[1] <= width * ample[0] {
            column_parts = (2 * column_parts).min(panels);
        } else if height >= 4 * TILE_ROWS {
            row_parts *= 2;
        } else {
            break;
        }
    }
    [row_parts, column_parts]
}

#[derive(Default)]
struct Scratch<T> {
    left: left::Scratch<T>,
    right: [Buffer<T>; 2],
}

impl<T: Float> Scratch<T> {
    /// Writes the product of `a` with the columns of `b` from `first` on.
    fn product(
        &mut self,
        a: Matrix<'_, T>,
        b: &dyn Right<T>,
        precision: Precision,
        first: usize,
        c: &mut Output<'_, T>,
    ) -> Result<()> {
        let (form, depths) =
            (Form::of(a, c.columns(), precision), depth_blocks(a.columns, precision));
        let stored = precision.elements(a.columns).div_ceil(depths.len());
        let parts = c.columns().div_ceil(block_width::<T>(stored));
        let widths = split(c.columns(), panel_width::<T>(), parts);
        let widths = widths.map(|local| first + local.start..first + local.end);
        let blocks = depths
            .clone()
            .flat_map(|depth| widths.clone().map(move |columns| [depth.clone(), columns]));
        let mut upcoming = blocks.skip(1);
        for depth in depths {
            let mut slab =
                Slab::new(a.block(0..a.rows, depth.clone()), form, parts == 1, &mut self.left)?;
            for columns in widths.clone() {
                let panels = b.panels(
                    [depth.clone(), columns.clone()],
                    precision,
                    a.rows <= TILE_ROWS,
                    &mut self.right,
                )?;
                let (mut ahead, next) = (Ahead::default(), upcoming.next());
                // The next block is fetched as late as can be, since it takes this one's room.
                let mut next_right = next.clone().map(|next| b.runs(next));
                for rows in split(a.rows, ROW_BLOCK, usize::MAX) {
                    if let Some(runs) = next_right.take_if(|_| rows.start + 4 * ROW_BLOCK >= a.rows)
                    {
                        ahead.follow_right(runs);
                    }
                    let first_rows = 0..a.rows.min(ROW_BLOCK);
                    ahead.follow_left(match &next {
                        _ if rows.end < a.rows => {
                            slab.addresses(rows.end..a.rows.min(rows.end + ROW_BLOCK))
                        }
                        Some([later, _]) if *later != depth => {
                            a.block(first_rows, later.clone()).addresses()
                        }
                        Some(_) if rows.start > 0 => slab.addresses(first_rows),
                        _ => Runs::default(),
                    });
                    let to = c.part(rows.clone(), columns.start - first..columns.end - first);
                    let to = to.with_epilogue_if(depth.end == a.columns);
                    multiply(
                        slab.rows(rows),
                        panels,
                        Onto::Zero.part(&depth),
                        to,
                        None,
                        &mut ahead,
                    );
                }
            }
        }
        Ok(())
    }
}
