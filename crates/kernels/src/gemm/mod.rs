//! Matrix products.
//!
//! A subnormal factor may count as zero here, in convolutions and in attention, because many CPUs are
//! a hundred times slower on them.

mod ahead;
mod dot;
mod lanewise;
mod left;
mod matrix;
mod one_row;
mod output;
mod packed;
mod panels;
mod product;
mod rounded;
mod sink;
mod streamed;
mod tile;

use std::ops::Range;

pub(crate) use ahead::{Ahead, Runs, share, stretch};
pub(crate) use dot::{DotKernel, Factors};
pub(crate) use lanewise::multiply_lanewise;
pub use matrix::Matrix;
pub(crate) use one_row::multiply_row;
pub(crate) use output::{Output, Piece};
pub(crate) use packed::multiply_packed;
pub use packed::{Packed, matmul_packed, pack};
pub(crate) use panels::{Packing, Panels};
pub(crate) use product::{Right, multiply_pairs};
pub use rounded::Precision;
pub use streamed::{FEW_ROWS, is_streamed};
pub(crate) use tile::{BLOCK_DEPTH, Gathered, Onto, TILE_ROWS, multiply, panel_width};

use crate::block::lattice;
use crate::elementwise::copy;
use crate::error::{check_len, ensure, volume};
use crate::number::precompiled;
use crate::reduce::sum_of_shares;
pub use crate::simd::bf16::has_fast_bf16;
use crate::threads::{self, split};
use crate::{Buffer, Epilogue, Float, Result, Strided};

precompiled!(
    /// Multiplies each pair, and writes the row-major products one after another, applying the
    /// epilogue to each.
    ///
    /// All pairs must have the same sizes. Strides only affect which subnormal factors count as
    /// zero, and the order of very long sums whose left operand is stored by columns.
    pub fn matmul<T: Float>(
        pairs: &[(Matrix<'_, T>, Matrix<'_, T>)],
        precision: Precision,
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

        let precision = precision.for_rows(rows).for_product::<T>(depth, columns);
        if let [(a, b)] = *pairs
            && is_streamed(rows, b)
            && precision == Precision::Full
            && !b.sample_has_subnormal()
        {
            return streamed::multiply_streamed(
                a,
                b,
                Output::with_epilogue(out, columns, &epilogue),
            );
        }

        if let [(a, b)] = *pairs
            && epilogue.is_identity()
            && let shares @ 2.. = shares_of_depth(a, columns)
        {
            let pairs = Vec::from_iter(
                split(depth, 1, shares)
                    .map(|terms| (a.block(0..rows, terms.clone()), b.block(terms, 0..columns))),
            );
            return sum_of_shares(shares, out, |partial| {
                threads::try_for_each(
                    pairs.iter().zip(partial.chunks_mut(rows * columns)),
                    |(): &mut (), (&(a, b), to)| {
                        product::multiply_alone(a, &b, precision, Output::new(to, columns))
                    },
                )
            });
        }

        // Vectors run along the output's rows, so one column is computed as one row.
        let is_swapped = columns == 1 && epilogue.bias.is_none();
        let swapped = pairs.iter().map(|(a, b)| (b.transposed(), a.transposed()));
        let swapped = is_swapped.then(|| Vec::from_iter(swapped));
        let pairs = swapped.as_deref().unwrap_or(pairs);
        multiply_pairs(
            &Vec::from_iter(pairs.iter().map(|(a, b)| (*a, b as &dyn Right<T>))),
            precision,
            Output::with_epilogue(out, pairs[0].1.columns, &epilogue),
        )
    }
);

/// Returns into how many shares [`matmul`] cuts the sums of a product such as a weight gradient, whose
/// left operand is stored by columns and far larger than its result. Each task then reads its own part
/// of both operands, only once.
pub fn shares_of_depth<T>(a: Matrix<'_, T>, columns: usize) -> usize {
    let (depth, results) = (a.columns, (a.rows * columns).max(1));
    let affordable = (a.rows + columns).saturating_mul(depth) / (8 * results);
    let shares = threads::tasks_for(results.saturating_mul(depth)).min(affordable);
    if a.is_by_columns() { (shares - shares % threads::count()).max(1) } else { 1 }
}

/// Cuts the terms of a sum into the blocks that are added up separately.
pub(crate) fn depth_blocks(
    terms: usize,
    precision: Precision,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    split(terms, precision.terms(), precision.elements(terms).div_ceil(BLOCK_DEPTH))
}

/// Returns a row-major copy of `a`.
fn by_rows<T: Float>(a: Matrix<'_, T>) -> Result<Buffer<T>> {
    let mut elements = Buffer::new(volume(&[a.rows, a.columns])?)?;
    copy(&Strided::new(a.data, [a.rows, a.columns].into_iter().zip(a.strides))?, &mut elements)?;
    Ok(elements)
}

/// Fills `table` with the first `count` multiples of `step`.
pub(crate) fn multiples(table: &mut Vec<usize>, count: usize, step: usize) -> &[usize] {
    lattice(table, 0, [1, 1, 1, count], [0, 0, 0, step])
}
