//! A mutable rectangle of a row-major matrix, which can be cut up among threads.
#![expect(unsafe_code, reason = "rectangles that share rows interleave in memory")]

use std::marker::PhantomData;
use std::ops::Range;

use crate::simd::{LINE, Pack, Simd, for_packs, prefetch, vectorized, with_simd};
use crate::{Epilogue, Float};

/// Exclusive access to `rows` runs of `columns` elements that start `pitch` apart.
///
/// It can carry an [`Epilogue`] for the kernel that writes it to apply. Each part of the rectangle
/// then finds its own part of the bias and the residual.
pub(crate) struct Output<'a, T> {
    start: *mut T,
    rows: usize,
    columns: usize,
    pitch: usize,
    epilogue: Option<&'a Epilogue<'a, T>>,
    /// The row and the column at which this rectangle starts in the whole matrix.
    corner: [usize; 2],
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: an `Output` amounts to one `&mut [T]` for each row, and the epilogue's `&[T]`s.
unsafe impl<T: Send + Sync> Send for Output<'_, T> {}

impl<'a, T> Output<'a, T> {
    /// All of `data`, as rows of `columns` elements. `columns` must not be zero.
    pub(crate) fn new(data: &'a mut [T], columns: usize) -> Self {
        let (start, rows, pitch) = (data.as_mut_ptr(), data.len() / columns, columns);
        Self { start, rows, columns, pitch, epilogue: None, corner: [0, 0], borrow: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub(crate) fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub(crate) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row is inside the rectangle, which `self` borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.pitch), self.columns) }
    }

    pub(crate) fn into_rows(
        self,
    ) -> impl DoubleEndedIterator<Item = &'a mut [T]> + ExactSizeIterator {
        // SAFETY: as for `row`, and each row is handed out once.
        (0..self.rows).map(move |row| unsafe {
            std::slice::from_raw_parts_mut(self.start.add(row * self.pitch), self.columns)
        })
    }

    /// Borrows four rows at once, starting at row `first`.
    #[inline(always)]
    pub(crate) fn four_rows(&mut self, first: usize) -> [&mut [T]; 4] {
        assert!(first + 4 <= self.rows);
        // SAFETY: as for `row`, and rows don't overlap.
        [0, 1, 2, 3].map(|i| unsafe {
            std::slice::from_raw_parts_mut(self.start.add((first + i) * self.pitch), self.columns)
        })
    }

    /// Lends a part of the rectangle.
    #[inline(always)]
    pub(crate) fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> Output<'_, T> {
        self.alias(rows, columns)
    }

    /// Narrows the rectangle to a part.
    #[inline(always)]
    pub(crate) fn into_part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        self.alias(rows, columns)
    }

    /// Returns a pointer to the first element, and the distance between rows.
    #[inline(always)]
    pub(crate) fn as_raw(&mut self) -> (*mut T, usize) {
        (self.start, self.pitch)
    }

    /// Cuts the rectangle along both axes, and returns each piece with its columns, row by row.
    /// The ranges of each axis must ascend without overlapping.
    pub(crate) fn grid(
        self,
        rows: impl Iterator<Item = Range<usize>>,
        columns: impl Iterator<Item = Range<usize>> + Clone,
    ) -> Vec<Piece<'a, T>> {
        let mut pieces = Vec::new();
        let mut next_row = 0;
        for (band, rows) in rows.enumerate() {
            assert!(std::mem::replace(&mut next_row, rows.end) <= rows.start);
            let mut next_column = 0;
            for columns in columns.clone() {
                assert!(std::mem::replace(&mut next_column, columns.end) <= columns.start);
                let output = self.alias(rows.clone(), columns.clone());
                pieces.push(Piece { band, rows: rows.clone(), columns, output });
            }
        }
        pieces
    }

    /// Returns a second handle on a part. Callers must not use it at the same time as `self` or as
    /// an overlapping part.
    #[inline(always)]
    fn alias(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        assert!(columns.start <= columns.end && columns.end <= self.columns);
        let start = self.start.wrapping_add(rows.start * self.pitch + columns.start);
        let corner = [self.corner[0] + rows.start, self.corner[1] + columns.start];
        Self { start, rows: rows.len(), columns: columns.len(), corner, ..*self }
    }
}

impl<'a, T: Float> Output<'a, T> {
    /// An output whose sums go through `epilogue` as they are written.
    pub(crate) fn with_epilogue(
        data: &'a mut [T],
        columns: usize,
        epilogue: &'a Epilogue<'a, T>,
    ) -> Self {
        Self {
            epilogue: Some(epilogue).filter(|epilogue| !epilogue.is_identity()),
            ..Self::new(data, columns)
        }
    }

    /// Drops the epilogue unless these are the last terms of the sums.
    #[inline(always)]
    pub(crate) fn with_epilogue_if(self, is_last: bool) -> Self {
        Self { epilogue: self.epilogue.filter(|_| is_last), ..self }
    }

    /// Returns the epilogue, offset to this part's first element. The residual's rows are `pitch`
    /// apart.
    #[inline(always)]
    pub(crate) fn epilogue(&self) -> Option<Epilogue<'a, T>> {
        let (whole, [row, column]) = (self.epilogue?, self.corner);
        let first = row * self.pitch + column;
        Some(Epilogue {
            bias: whole.bias.map(|bias| &bias[column..]),
            residual: whole.residual.map(|all| all.get(first..).unwrap_or_default()),
            activation: whole.activation,
        })
    }

    /// Applies the epilogue's activation to rows that a kernel has just stored, unless it is a
    /// clamp, which the kernel has applied already.
    pub(crate) fn activate(&mut self, rows: impl IntoIterator<Item = usize>) {
        if let Some(activation) = self.epilogue.and_then(Epilogue::late_activation) {
            self.for_runs(rows, &|run| activation.apply(run));
        }
    }

    /// Calls `apply` with each of these rows. Rows with nothing between them are one slice, which
    /// wastes less on their ends.
    fn for_runs(&mut self, rows: impl IntoIterator<Item = usize>, apply: &dyn Fn(&mut [T])) {
        let mut rows = rows.into_iter().peekable();
        while let Some(first) = rows.next() {
            let mut end = first + 1;
            while self.pitch == self.columns && rows.next_if_eq(&end).is_some() {
                end += 1;
            }
            let run = self.alias(first..end, 0..self.columns);
            // SAFETY: the rows are inside the rectangle, and are one row or have no gaps.
            apply(unsafe { std::slice::from_raw_parts_mut(run.start, run.rows * run.columns) });
        }
    }

    /// Starts to fetch its rows, and their residuals.
    pub(crate) fn prefetch(&self) {
        let residual = self.epilogue().and_then(|epilogue| epilogue.residual);
        for start in [self.start.cast_const()].into_iter().chain(residual.map(<[T]>::as_ptr)) {
            for row in 0..self.rows {
                let first = start.wrapping_add(row * self.pitch).addr();
                (first..first + self.columns * size_of::<T>()).step_by(LINE).for_each(prefetch);
            }
        }
    }

    /// Fills it from rows that start `pitch` apart, without any epilogue.
    pub(crate) fn copy_from(&mut self, from: &[T], pitch: usize) {
        fn copy<T: Float, S: Simd<T>>(simd: S, from: &[T], pitch: usize, to: &mut Output<'_, T>) {
            simd.enter(
                #[inline(always)]
                || {
                    for (row, from) in (0..to.rows).zip(from.chunks(pitch)) {
                        let to = to.row(row);
                        for_packs!(S, to.len(), |N, lanes| {
                            Pack::<T, S, N>::load(simd, &from[lanes()]).store(&mut to[lanes()]);
                        });
                    }
                },
            );
        }
        with_simd!(simd => copy(simd, from, pitch, self));
    }

    /// Applies the whole epilogue in place, to sums that were stored without it.
    pub(crate) fn apply_epilogue(&mut self) {
        let Some(Epilogue { bias, residual, activation }) = self.epilogue() else { return };
        vectorized!(for index in 0..self.rows {
            let residual = residual.map(|all| &all[index * self.pitch..]);
            let row = self.row(index);
            for terms in [bias, residual].into_iter().flatten() {
                for (sum, &term) in row.iter_mut().zip(terms) {
                    *sum += term;
                }
            }
        });
        if let Some(activation) = activation {
            self.for_runs(0..self.rows, &|run| activation.apply(run));
        }
    }
}

/// One task's share of an [`Output`], and where it lies in the whole.
pub(crate) struct Piece<'a, T> {
    /// The position of `rows` among the row ranges.
    pub(crate) band: usize,
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
    pub(crate) output: Output<'a, T>,
}
