//! The Cholesky factorisation, as `A = UᵀU`.

use overdub_core::Result;
use overdub_kernels::Float;
use overdub_kernels::vectors::add_scaled;

use super::{Block, FEW_ROWS, divide, expect_finite, flaw, subtract_product};

/// The rows that one product updates. More would waste work below the diagonal, and fewer would spend
/// too much of the time packing the right operand.
const BAND: usize = 192;

/// A pivot of at most this many rounding errors of its diagonal element can't be told from zero.
const PIVOT_NOISE: f64 = 2.0;

/// Overwrites a symmetric matrix with `U`. Only its upper triangle is read.
pub(crate) fn factorize<T: Float>(matrix: &mut [T], size: usize) -> Result<()> {
    let noise = T::EPSILON * T::from_f64(PIVOT_NOISE);
    let floors = Vec::from_iter(matrix.iter().step_by(size + 1).map(|x| x.magnitude() * noise));
    factorize_band(matrix, 0, &floors)
}

/// Factorises the rows from `first` on that `band` holds. The rows above it have been subtracted
/// already. Each pivot must exceed its floor.
fn factorize_band<T: Float>(band: &mut [T], first: usize, floors: &[T]) -> Result<()> {
    let size = floors.len();
    let rows = band.len() / size;
    if rows <= FEW_ROWS {
        return factorize_by_rows(band, first, floors);
    }
    let top_rows = if rows > 2 * BAND { rows - BAND } else { rows / 2 };
    let (top, bottom) = band.split_at_mut(top_rows * size);
    factorize_band(top, first, floors)?;
    let next = first + top_rows;
    let above = Block::by_rows(&top[next..], size);
    subtract_product(bottom, [size, next], [above.transposed(), above], top_rows)?;
    factorize_band(bottom, next, floors)
}

fn factorize_by_rows<T: Float>(band: &mut [T], first: usize, floors: &[T]) -> Result<()> {
    let size = floors.len();
    for (index, diagonal) in (first..first + band.len() / size).enumerate() {
        let (above, rest) = band.split_at_mut(index * size);
        let (zeros, row) = rest[..size].split_at_mut(diagonal);
        zeros.fill(T::ZERO);
        for earlier in above.chunks(size) {
            add_scaled(row, -earlier[diagonal], &earlier[diagonal..]);
        }
        // Whatever isn't finite in the triangle reaches some pivot.
        expect_finite(&row[..1])?;
        if row[0] <= floors[diagonal] {
            let order = diagonal + 1;
            return Err(flaw(format_args!(
                "isn't positive definite, from its leading {order}×{order} block on"
            )));
        }
        row[0] = row[0].square_root();
        let root = row[0];
        divide(&mut row[1..], root);
    }
    Ok(())
}
