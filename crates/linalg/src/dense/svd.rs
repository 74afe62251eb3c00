//! The singular value decomposition of a matrix that is no wider than it is tall, by reduction to two
//! diagonals and Golub and Kahan's iteration.

use overdub_core::Result;
use overdub_kernels::Buffer;
use overdub_kernels::vectors::add_scaled;

use super::householder::{Reflectors, triangularize};
use super::rotations::{
    Basis, NEGLIGIBLE, ascending_order, diagonalize, givens, leading_sign, shift,
};
use super::{divide, largest_magnitude, normalize};

/// Writes the singular values in descending order, and the singular vectors as rows unless `left` and
/// `right` are empty. The matrix is stored by columns, one for each value, and is overwritten.
pub(crate) fn decompose(
    columns: &mut [f64],
    values: &mut [f64],
    left: &mut [f64],
    right: &mut [f64],
) -> Result<()> {
    let size = values.len();
    let height = columns.len() / size;
    let scale = normalize(columns)?;
    if 2 * height < 3 * size {
        decompose_normalized(columns, values, left, right)?;
    } else {
        // QR runs on matrix products, and leaves a smaller matrix for the slower reduction.
        let (mut r, mut left_of_r) = (Buffer::new(size * size)?, Buffer::new(right.len())?);
        let q = triangularize(columns, height, &mut r)?;
        decompose_normalized(&mut r, values, &mut left_of_r, right)?;
        left.fill(0.0);
        for (to, from) in left.chunks_mut(height).zip(left_of_r.chunks(size)) {
            to[..size].copy_from_slice(from);
        }
        q.multiply(left)?;
    }
    values.iter_mut().for_each(|value| *value *= scale);
    for (left, right) in left.chunks_mut(height).zip(right.chunks_mut(size)) {
        let sign = leading_sign(right);
        divide(left, sign);
        divide(right, sign);
    }
    Ok(())
}

fn decompose_normalized(
    columns: &mut [f64],
    values: &mut [f64],
    left: &mut [f64],
    right: &mut [f64],
) -> Result<()> {
    let size = values.len();
    let height = columns.len() / size;
    let (mut diagonal, mut above, [left_reflectors, right_reflectors]) =
        bidiagonalize(columns, height)?;
    let identity = || Basis::identity(right.len() / size);
    let mut bases = Bases { left: identity()?, right: identity()? };
    diagonalize(&mut diagonal, &mut above, |diagonal, above, first| {
        let largest = largest_magnitude(diagonal).max(largest_magnitude(above));
        let floor = NEGLIGIBLE.max(f64::EPSILON * largest);
        match diagonal.iter().rposition(|value| value.abs() <= floor) {
            Some(zero) if zero == above.len() => bases.clear_last_column(diagonal, above, first),
            Some(zero) => bases.clear_row(&mut diagonal[zero..], &mut above[zero..], first + zero),
            None => bases.sweep(diagonal, above, first),
        }
    })?;

    let order = ascending_order(&Vec::from_iter(diagonal.iter().map(|value| -value.abs())));
    values.iter_mut().zip(&order).for_each(|(value, &index)| *value = diagonal[index].abs());
    bases.left.write(&order, left, height);
    bases.right.write(&order, right, size);
    for (vector, &index) in right.chunks_mut(size).zip(&order) {
        divide(vector, diagonal[index].signum());
    }
    left_reflectors.multiply(left)?;
    right_reflectors.multiply(right)
}

/// Returns the main diagonal of `QᵀAP`, the diagonal above it, and `Q` and `P`.
fn bidiagonalize(
    columns: &mut [f64],
    height: usize,
) -> Result<(Vec<f64>, Vec<f64>, [Reflectors; 2])> {
    let size = columns.len() / height;
    let (mut left, mut right) =
        (Reflectors::new(size, height, 0)?, Reflectors::new(size - 1, size, 1)?);
    let (mut diagonal, mut above) = (Vec::with_capacity(size), Vec::with_capacity(size));
    let (mut row, mut scratch) = (vec![0.0; size], vec![0.0; height]);
    for step in 0..size {
        let (column, later) = columns[step * height..].split_at_mut(height);
        diagonal.push(left.push(column));
        if later.is_empty() {
            break;
        }
        left.reflect(step..step + 1, later)?;
        for (to, column) in row[step + 1..].iter_mut().zip(later.chunks(height)) {
            *to = column[step];
        }
        above.push(right.push(&row));
        let ((scale, v), sum) = (right.get(step), &mut scratch[step + 1..]);
        sum.fill(0.0);
        for (column, &weight) in later.chunks(height).zip(v) {
            add_scaled(sum, weight, &column[step + 1..]);
        }
        for (column, &weight) in later.chunks_mut(height).zip(v) {
            add_scaled(&mut column[step + 1..], -scale * weight, sum);
        }
    }
    Ok((diagonal, above, [left, right]))
}

/// The rotations so far of the rows and of the columns. Each method takes a block's two diagonals, and
/// the block's first row.
struct Bases {
    left: Basis,
    right: Basis,
}

impl Bases {
    /// Makes one shifted QR step on `BᵀB`, without forming it. Rotations of columns and of rows
    /// alternate, and chase a bulge off the end.
    fn sweep(&mut self, diagonal: &mut [f64], above: &mut [f64], first: usize) {
        let last = above.len();
        let squared_norm = |column: usize| {
            diagonal[column].powi(2) + column.checked_sub(1).map_or(0.0, |row| above[row].powi(2))
        };
        let overlap = diagonal[last - 1] * above[last - 1];
        let shift = shift(squared_norm(last - 1), overlap, squared_norm(last));
        let (mut kept, mut bulge) = (squared_norm(0) - shift, diagonal[0] * above[0]);
        for row in 0..last {
            let pair = [first + row, first + row + 1];
            let (cos, sin, length) = givens(kept, bulge);
            self.right.rotate(pair, cos, sin);
            if row > 0 {
                above[row - 1] = length;
            }
            (kept, bulge) = (cos * diagonal[row] + sin * above[row], sin * diagonal[row + 1]);
            let (upper, lower) = (cos * above[row] - sin * diagonal[row], cos * diagonal[row + 1]);

            let (cos, sin, length) = givens(kept, bulge);
            self.left.rotate(pair, cos, sin);
            diagonal[row] = length;
            (kept, diagonal[row + 1]) = (cos * upper + sin * lower, cos * lower - sin * upper);
            if row + 1 < last {
                bulge = sin * above[row + 1];
                above[row + 1] *= cos;
            }
        }
        above[last - 1] = kept;
    }

    /// Zeroes the first row of a block whose first diagonal element is negligible, which splits it.
    fn clear_row(&mut self, diagonal: &mut [f64], above: &mut [f64], first: usize) {
        diagonal[0] = 0.0;
        let mut bulge = std::mem::take(&mut above[0]);
        for (row, value) in diagonal.iter_mut().enumerate().skip(1) {
            let (cos, sin, length) = givens(*value, bulge);
            self.left.rotate([first + row, first], cos, sin);
            *value = length;
            if let Some(next) = above.get_mut(row) {
                (bulge, *next) = (-sin * *next, cos * *next);
            }
        }
    }

    /// Zeroes the last column of a block whose last diagonal element is negligible.
    fn clear_last_column(&mut self, diagonal: &mut [f64], above: &mut [f64], first: usize) {
        let last = above.len();
        diagonal[last] = 0.0;
        let mut bulge = std::mem::take(&mut above[last - 1]);
        for column in (0..last).rev() {
            let (cos, sin, length) = givens(diagonal[column], bulge);
            self.right.rotate([first + column, first + last], cos, sin);
            diagonal[column] = length;
            if let Some(next) = above[..column].last_mut() {
                (bulge, *next) = (-sin * *next, cos * *next);
            }
        }
    }
}
