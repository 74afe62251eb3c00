//! A strided view of a matrix, and copying one into row-major order.

use std::ops::Range;

use super::Runs;
use crate::error::{check_len, ensure};
use crate::simd::{LINE, Pack, Simd, Token, Vector, for_packs, prefetch, vectorized};
use crate::subnormal::flush;
use crate::{Float, Result};

/// A matrix whose element `(i, j)` is `data[i * strides[0] + j * strides[1]]`.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) strides: [usize; 2],
}

impl<'a, T> Matrix<'a, T> {
    /// A view with any strides, zero included. It is an error if it reaches past `data`.
    pub fn new(data: &'a [T], [rows, columns]: [usize; 2], strides: [usize; 2]) -> Result<Self> {
        let reach = |len: usize, stride: usize| (len as u128 - 1) * stride as u128;
        let last = || reach(rows, strides[0]).saturating_add(reach(columns, strides[1]));
        ensure!(
            rows == 0 || columns == 0 || last() < data.len() as u128,
            "a {rows}×{columns} matrix with strides {strides:?} doesn't fit in {} elements",
            data.len()
        );
        Ok(Self { data, rows, columns, strides })
    }

    /// A view of exactly `rows × columns` elements, row after row.
    pub fn row_major(data: &'a [T], rows: usize, columns: usize) -> Result<Self> {
        check_len("the matrix", data.len(), &[rows, columns])?;
        Ok(Self::with_pitch(data, rows, columns, columns))
    }

    /// Views `data` as contiguous rows that start `pitch` elements apart.
    pub(crate) fn with_pitch(data: &'a [T], rows: usize, columns: usize, pitch: usize) -> Self {
        Self { data, rows, columns, strides: [pitch, 1] }
    }

    /// The same elements with rows and columns swapped.
    #[must_use]
    pub fn transposed(self) -> Self {
        let [row, column] = self.strides;
        Self { data: self.data, rows: self.columns, columns: self.rows, strides: [column, row] }
    }

    /// Whether reading along its rows would touch a cache line for each element.
    pub(crate) fn is_by_columns(&self) -> bool {
        self.strides[1] > 1 && self.rows > 1
    }

    /// Returns one row. The matrix's rows must be contiguous.
    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &'a [T] {
        debug_assert_eq!(self.strides[1], 1);
        &self.data[row * self.strides[0]..][..self.columns]
    }

    /// Returns its addresses, for prefetching. There are none unless its rows or its columns are
    /// contiguous.
    pub(crate) fn addresses(self) -> Runs {
        match if self.strides[1] == 1 { self } else { self.transposed() } {
            lines @ Self { strides: [pitch, 1], .. } => {
                Runs::new(lines.row(0).as_ptr_range(), pitch * size_of::<T>(), lines.rows)
            }
            _ => Runs::default(),
        }
    }

    /// Returns a submatrix, which must not be empty.
    pub(crate) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let data = &self.data[rows.start * self.strides[0] + columns.start * self.strides[1]..];
        Self { data, rows: rows.len(), columns: columns.len(), strides: self.strides }
    }
}

impl<T: Float> Matrix<'_, T> {
    /// Writes row `i` at `to[i * pitch..]`, and nothing between rows.
    pub(crate) fn copy_to(self, to: &mut [T], pitch: usize) {
        self.copy::<false>(to, pitch);
    }

    /// Writes row `i` at `to[i * pitch..]` for a product to read, with its subnormals flushed to zero.
    ///
    /// Each row is padded to the pitch with zeros. The padding is multiplied too, and the stale bits
    /// that it would otherwise hold are often subnormal.
    pub(crate) fn pack_to(self, to: &mut [T], pitch: usize) {
        if self.columns < pitch {
            to[..self.rows * pitch].fill(T::ZERO);
        }
        self.copy::<true>(to, pitch);
    }

    /// Like [`copy_to`](Self::copy_to), with its subnormals flushed to zero.
    pub(crate) fn flush_to(self, to: &mut [T], pitch: usize) {
        self.copy::<true>(to, pitch);
    }

    fn copy<const FLUSH: bool>(self, to: &mut [T], pitch: usize) {
        match self.strides {
            [_, 1] => vectorized!(simd => self.copy_rows::<_, FLUSH>(simd, to, pitch)),
            [1, _] if [self.columns, pitch] == [3, 3] && !FLUSH => self.interleave_colours(to),
            [1, _] => vectorized!(simd => self.copy_columns::<_, FLUSH>(simd, to, pitch)),
            [row, column] => {
                for i in 0..self.rows {
                    for (j, to) in to[i * pitch..][..self.columns].iter_mut().enumerate() {
                        let value = self.data[i * row + j * column];
                        *to = if FLUSH { flush(value) } else { value };
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn copy_rows<S: Simd<T>, const FLUSH: bool>(self, simd: S, to: &mut [T], pitch: usize) {
        for i in 0..self.rows {
            let from = &self.data[i * self.strides[0]..][..self.columns];
            let to = &mut to[i * pitch..][..self.columns];
            for_packs!(S, self.columns, |N, lanes| {
                let pack = Pack::<T, S, N>::load(simd, &from[lanes()]);
                if FLUSH { pack.flush() } else { pack }.store(&mut to[lanes()]);
            });
        }
    }

    /// Copies three contiguous columns, as a photo's planes are. Squares would be mostly empty.
    fn interleave_colours(self, to: &mut [T]) {
        let [red, green, blue] = [0, 1, 2].map(|j| &self.data[j * self.strides[1]..][..self.rows]);
        let pixels = to.as_chunks_mut().0.iter_mut().zip(red).zip(green).zip(blue);
        vectorized!(for (((pixel, &red), &green), &blue) in pixels {
            *pixel = [red, green, blue];
        });
    }

    /// Transposes squares of `LANES × LANES` in registers.
    #[inline(always)]
    fn copy_columns<S: Simd<T>, const FLUSH: bool>(self, simd: S, to: &mut [T], pitch: usize) {
        // Rows a power of two apart evict each other, so each cache line is written whole.
        let (line, step) = (LINE / size_of::<T>(), self.strides[1]);
        for first in (0..self.columns).step_by(line) {
            for i in (0..self.rows).step_by(S::LANES) {
                for j in (first..self.columns.min(first + line)).step_by(S::LANES) {
                    let (from, to) = (&self.data[j * step + i..], &mut to[i * pitch + j..]);
                    if i.is_multiple_of(line) {
                        (2 * line..2 * line + S::LANES).for_each(|later| {
                            prefetch(from.as_ptr().wrapping_add(later.wrapping_mul(step)).addr())
                        });
                    }
                    let size = [self.rows - i, self.columns - j];
                    if size[0] < S::LANES || size[1] < S::LANES {
                        let size = size.map(|len| len.min(S::LANES));
                        transpose::<T, S, FLUSH>(simd, from, step, to, pitch, size);
                    } else if !simd.token().transpose_square::<T, FLUSH>(
                        S::LANES,
                        from,
                        step,
                        to,
                        pitch,
                    ) {
                        transpose::<T, S, FLUSH>(simd, from, step, to, pitch, [S::LANES; 2]);
                    }
                }
            }
        }
    }
}

/// Reads `columns` vectors of `rows` elements, and writes `rows` vectors of `columns` elements.
#[inline(always)]
fn transpose<T: Float, S: Simd<T>, const FLUSH: bool>(
    simd: S,
    from: &[T],
    from_pitch: usize,
    to: &mut [T],
    to_pitch: usize,
    [rows, columns]: [usize; 2],
) {
    let square = transposed(
        simd,
        #[inline(always)]
        |j| if j < columns { simd.load_some(&from[j * from_pitch..][..rows]) } else { simd.zero() },
    );
    for (i, &vector) in square[..S::LANES].iter().enumerate() {
        if i < rows {
            let vector = if FLUSH { simd.flush(vector) } else { vector };
            simd.store_some(vector, &mut to[i * to_pitch..][..columns]);
        }
    }
}

/// The most lanes in a vector.
const MAX_LANES: usize = 16;

/// Returns the columns of the square whose rows `row` loads, as its first `LANES` vectors.
#[inline(always)]
pub(super) fn transposed<T: Float, S: Simd<T>>(
    simd: S,
    row: impl Fn(usize) -> S::Vector,
) -> [S::Vector; MAX_LANES] {
    let mut square = [simd.zero(); MAX_LANES];
    for (index, vector) in square[..S::LANES].iter_mut().enumerate() {
        *vector = row(index);
    }
    // A perfect shuffle rotates the bits of each element's (vector, lane) index by one place.
    for _ in 0..S::LANES.ilog2() {
        let before = square;
        for j in 0..S::LANES / 2 {
            (square[2 * j], square[2 * j + 1]) = before[j].interleave(before[j + S::LANES / 2]);
        }
    }
    square
}
