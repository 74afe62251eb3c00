//! The LU factorisation with partial pivoting, of a matrix that is stored by columns.

use overdub_core::Result;
use overdub_kernels::vectors::add_scaled;
use overdub_kernels::{Buffer, Float};

use super::{Block, FEW_ROWS, divide, expect_finite, flaw, subtract_product, triangular};
use crate::Triangle;

/// The rounding errors that a pivot may gather for each row, relative to what was subtracted from it.
const NOISE_PER_ROW: f64 = 4.0;
/// That bound is far from tight for large matrices, and in `f32` it would refuse most of them.
const MAX_NOISE: f64 = 4e-6;

/// Overwrites a matrix, whose columns have `height` elements, with `U` and with the part of `L` below
/// its diagonal of ones. Returns the row that each row in turn was swapped with.
pub(crate) fn factorize<T: Float>(columns: &mut [T], height: usize) -> Result<Vec<usize>> {
    let mut swaps = vec![0; height.min(columns.len() / height)];
    let (leading, rest) = columns.split_at_mut(swaps.len() * height);
    factorize_band(leading, height, 0, &mut swaps)?;
    eliminate(leading, rest, height, 0, &swaps)?;
    expect_finite(columns)?;
    Ok(swaps)
}

/// Checks the factors of a square matrix for a pivot that is zero, or only rounding error. The test
/// doesn't depend on the scale of any row or column.
pub(crate) fn expect_invertible<T: Float>(columns: &[T], size: usize) -> Result<()> {
    let factors = Block::by_rows(columns, size).transposed();
    let magnitude = |row, column| factors.get(row, column).to_f64().abs();
    let noise = MAX_NOISE.min(NOISE_PER_ROW * size as f64 * T::EPSILON.to_f64());
    for pivot in 0..size {
        let terms = (0..pivot).map(|earlier| magnitude(pivot, earlier) * magnitude(earlier, pivot));
        if magnitude(pivot, pivot) <= noise * terms.sum::<f64>() {
            return Err(flaw("is singular"));
        }
    }
    Ok(())
}

/// Factorises the columns from `first` on that `band` holds, one for each of `swaps`.
fn factorize_band<T: Float>(
    band: &mut [T],
    height: usize,
    first: usize,
    swaps: &mut [usize],
) -> Result<()> {
    if swaps.len() <= FEW_ROWS {
        factorize_by_columns(band, height, first, swaps);
        return Ok(());
    }
    let half = swaps.len() / 2;
    let (left, right) = band.split_at_mut(half * height);
    let (left_swaps, right_swaps) = swaps.split_at_mut(half);
    factorize_band(left, height, first, left_swaps)?;
    eliminate(left, right, height, first, left_swaps)?;
    factorize_band(right, height, first + half, right_swaps)?;
    swap_rows(left, height, first + half, right_swaps);
    Ok(())
}

fn factorize_by_columns<T: Float>(
    band: &mut [T],
    height: usize,
    first: usize,
    swaps: &mut [usize],
) {
    for (index, swap) in swaps.iter_mut().enumerate() {
        let (diagonal, column) = (first + index, &band[index * height..][..height]);
        let (mut pivot, mut largest) = (diagonal, T::ZERO);
        for (row, value) in column.iter().enumerate().skip(diagonal) {
            if value.magnitude() > largest {
                (pivot, largest) = (row, value.magnitude());
            }
        }
        *swap = pivot;
        swap_rows(band, height, diagonal, &[pivot]);
        let (column, later) = band[index * height..].split_at_mut(height);
        let (upper, multipliers) = column.split_at_mut(diagonal + 1);
        if largest > T::ZERO {
            divide(multipliers, upper[diagonal]);
        }
        for column in later.chunks_mut(height) {
            let factor = -column[diagonal];
            add_scaled(&mut column[diagonal + 1..], factor, multipliers);
        }
    }
}

/// Repeats on the `later` columns the swaps and eliminations that gave the `factorized` ones, which
/// are those from `first` on.
fn eliminate<T: Float>(
    factorized: &[T],
    later: &mut [T],
    height: usize,
    first: usize,
    swaps: &[usize],
) -> Result<()> {
    swap_rows(later, height, first, swaps);
    let (depth, width) = (swaps.len(), later.len() / height);
    // These rows of `U` are solved for in a row-major copy.
    let mut upper = Buffer::new(depth * width)?;
    for (index, column) in later.chunks(height).enumerate() {
        let places = upper[index..].iter_mut().step_by(width);
        places.zip(&column[first..]).for_each(|(to, from)| *to = *from);
    }
    let lower = Block::by_rows(&factorized[first..], height).transposed();
    triangular::solve(lower, Triangle::UnitLower, &mut upper, width)?;
    for (index, column) in later.chunks_mut(height).enumerate() {
        let solved = upper[index..].iter().step_by(width);
        column[first..].iter_mut().zip(solved).for_each(|(to, from)| *to = *from);
    }
    if width == 0 || first + depth == height {
        return Ok(());
    }
    let factors = [Block::by_rows(&upper, width), lower.starting_at(depth, 0)];
    subtract_product(later, [height, first + depth], factors.map(Block::transposed), depth)
}

fn swap_rows<T>(columns: &mut [T], height: usize, first: usize, swaps: &[usize]) {
    for column in columns.chunks_mut(height) {
        (first..).zip(swaps).for_each(|(row, &other)| column.swap(row, other));
    }
}
