//! Factorisations of one matrix in a slice. These know no tensor.
//!
//! Each routine splits its matrix into bands of whole rows, which are disjoint slices, and updates one
//! band from another with the kernels' matrix product. An algorithm that books state by columns is
//! therefore given the transpose. Golub and Van Loan's *Matrix Computations* describes them all.

pub(crate) mod cholesky;
pub(crate) mod eigen;
pub(crate) mod householder;
pub(crate) mod lu;
mod rotations;
pub(crate) mod svd;
pub(crate) mod triangular;

use std::fmt::Display;

use overdub_core::{Error, ErrorKind, Result};
use overdub_kernels::gemm::{self, Matrix, Precision};
use overdub_kernels::vectors::add_scaled;
use overdub_kernels::{Buffer, Epilogue, Float, threads};

/// Up to this many rows are eliminated one by one, since a matrix product would take longer to set up.
const FEW_ROWS: usize = 8;

/// Returns the error for a matrix that can't be factorised. The caller puts the matrix's name before
/// the `predicate`.
pub(crate) fn flaw(predicate: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, predicate)
}

fn expect_finite<T: Float>(values: &[T]) -> Result<()> {
    // Without an early exit, the loop is vectorised.
    match values.iter().fold(true, |all, value| all & value.to_f64().is_finite()) {
        true => Ok(()),
        false => Err(flaw("holds a NaN or an infinity, or is too large for its type")),
    }
}

/// Returns the largest absolute value, or 0 if there is none.
pub(crate) fn largest_magnitude(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// Divides by the power of two that brings the largest element near 1, and returns that power. Sums of
/// squares then can't overflow, and only underflow where they are negligible.
fn normalize(matrix: &mut [f64]) -> Result<f64> {
    const EXPONENT_BITS: u64 = f64::INFINITY.to_bits();
    expect_finite(matrix)?;
    let scale = f64::from_bits(largest_magnitude(matrix).to_bits() & EXPONENT_BITS);
    let scale = scale.max(f64::MIN_POSITIVE);
    divide(matrix, scale);
    Ok(scale)
}

fn divide<T: Float>(values: &mut [T], divisor: T) {
    values.iter_mut().for_each(|value| *value /= divisor);
}

fn zeros(len: usize) -> Result<Buffer<f64>> {
    let mut buffer = Buffer::new(len)?;
    buffer.fill(0.0);
    Ok(buffer)
}

/// A strided matrix, whose size is stated where it is used.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a, T> {
    data: &'a [T],
    strides: [usize; 2],
}

impl<'a, T: Float> Block<'a, T> {
    /// A matrix whose contiguous rows start `pitch` elements apart.
    pub(crate) fn by_rows(data: &'a [T], pitch: usize) -> Self {
        Self { data, strides: [pitch, 1] }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// Returns the part whose first element is at this row and column.
    fn starting_at(self, row: usize, column: usize) -> Self {
        Self { data: &self.data[row * self.strides[0] + column * self.strides[1]..], ..self }
    }

    fn get(self, row: usize, column: usize) -> T {
        self.starting_at(row, column).data[0]
    }
}

/// Returns the row-major product of `a`, which is `rows × depth`, and `b`, which is `depth × columns`.
fn product<T: Float>(
    a: Block<'_, T>,
    b: Block<'_, T>,
    [rows, depth, columns]: [usize; 3],
) -> Result<Buffer<T>> {
    let a = Matrix::new(a.data, [rows, depth], a.strides)?;
    let b = Matrix::new(b.data, [depth, columns], b.strides)?;
    let mut product = Buffer::new(rows * columns)?;
    gemm::matmul(&[(a, b)], Precision::Full, Epilogue::default(), &mut product)?;
    Ok(product)
}

/// Subtracts `a × b`, whose sums have `depth` terms, from the columns of `band` from `first` on. The
/// band's rows have `width` elements.
fn subtract_product<T: Float>(
    band: &mut [T],
    [width, first]: [usize; 2],
    [a, b]: [Block<'_, T>; 2],
    depth: usize,
) -> Result<()> {
    /// Enough elements to be worth handing to another thread.
    const TASK_ELEMENTS: usize = 1 << 15;
    let columns = width - first;
    let product = product(a, b, [band.len() / width, depth, columns])?;
    let rows = TASK_ELEMENTS.div_ceil(columns);
    let tasks = band.chunks_mut(rows * width).zip(product.chunks(rows * columns));
    threads::for_each(tasks, |(band, product)| {
        for (row, terms) in band.chunks_mut(width).zip(product.chunks(columns)) {
            add_scaled(&mut row[first..], -T::ONE, terms);
        }
    });
    Ok(())
}
