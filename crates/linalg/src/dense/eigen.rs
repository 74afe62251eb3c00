//! The eigenvalues and eigenvectors of a symmetric matrix, by reduction to three diagonals and the
//! implicit QR iteration.

use overdub_core::Result;
use overdub_kernels::vectors::{add_scaled, dot};

use super::householder::Reflectors;
use super::rotations::{Basis, ascending_order, diagonalize, givens, leading_sign, shift};
use super::{divide, normalize};

/// Writes the eigenvalues in ascending order, and the eigenvectors as rows unless `vectors` is empty.
/// Only the matrix's upper triangle is read, and it is overwritten.
pub(crate) fn decompose(matrix: &mut [f64], values: &mut [f64], vectors: &mut [f64]) -> Result<()> {
    let size = values.len();
    matrix.chunks_mut(size).enumerate().for_each(|(index, row)| row[..index].fill(0.0));
    let scale = normalize(matrix)?;
    let (mut diagonal, mut beside, reflectors) = tridiagonalize(matrix, size)?;
    let mut basis = Basis::identity(vectors.len() / size)?;
    diagonalize(&mut diagonal, &mut beside, |diagonal, beside, first| {
        sweep(diagonal, beside, first, &mut basis);
    })?;
    let order = ascending_order(&diagonal);
    values.iter_mut().zip(&order).for_each(|(value, &index)| *value = diagonal[index] * scale);
    basis.write(&order, vectors, size);
    reflectors.multiply(vectors)?;
    vectors.chunks_mut(size).for_each(|vector| divide(vector, leading_sign(vector)));
    Ok(())
}

/// Returns the main diagonal of `QᵀAQ`, the diagonal beside it, and `Q`.
fn tridiagonalize(matrix: &mut [f64], size: usize) -> Result<(Vec<f64>, Vec<f64>, Reflectors)> {
    let mut reflectors = Reflectors::new(size - 1, size, 1)?;
    let (mut beside, mut scratch) = (Vec::with_capacity(size), vec![0.0; size]);
    for step in 0..size - 1 {
        let (row, rest) = matrix[step * size..].split_at_mut(size);
        beside.push(reflectors.push(row));
        let (scale, v) = reflectors.get(step);
        // Reflecting the rest on both sides subtracts `v wᵀ + w vᵀ` from it.
        let w = &mut scratch[..v.len()];
        w.fill(0.0);
        for (index, row) in rest.chunks(size).enumerate() {
            let row = &row[step + 1 + index..];
            w[index] += scale * dot(row, &v[index..]);
            add_scaled(&mut w[index + 1..], scale * v[index], &row[1..]);
        }
        add_scaled(w, -scale / 2.0 * dot(w, v), v);
        for (index, row) in rest.chunks_mut(size).enumerate() {
            let row = &mut row[step + 1 + index..];
            add_scaled(row, -v[index], &w[index..]);
            add_scaled(row, -w[index], &v[index..]);
        }
    }
    Ok((matrix.iter().step_by(size + 1).copied().collect(), beside, reflectors))
}

/// Makes one shifted QR step on the block that starts at row `first`. Its first rotation puts a bulge
/// outside the three diagonals, and the others chase that off the end.
fn sweep(diagonal: &mut [f64], beside: &mut [f64], first: usize, basis: &mut Basis) {
    let last = beside.len();
    let mut kept = diagonal[0] - shift(diagonal[last - 1], beside[last - 1], diagonal[last]);
    let mut bulge = beside[0];
    for row in 0..last {
        let (cos, sin, length) = givens(kept, bulge);
        basis.rotate([first + row, first + row + 1], cos, sin);
        if row > 0 {
            beside[row - 1] = length;
        }
        let exchange = sin * (diagonal[row + 1] - diagonal[row]) + 2.0 * cos * beside[row];
        diagonal[row] += sin * exchange;
        diagonal[row + 1] -= sin * exchange;
        kept = cos * exchange - beside[row];
        if row + 1 < last {
            bulge = sin * beside[row + 1];
            beside[row + 1] *= cos;
        }
    }
    beside[last - 1] = kept;
}
