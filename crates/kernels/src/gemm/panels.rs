//! The right operand of a product, cut into panels as wide as the micro-kernel's tile.

use std::ops::Range;

use super::tile::{panel_width, tile_vectors};
use super::{Matrix, Precision, Runs, stretch};
use crate::error::volume;
use crate::simd::{Simd, lanes, vectorized};
use crate::{Buffer, Float, Result, threads};

/// The rows that are packed together: few enough streams for the processor to prefetch.
const BAND: usize = 8;

/// A `depth × width` matrix. With `w` for [`panel_width`], element `(k, j)` is at
/// `(j / w) * panel_step + k * pitch + j % w`, and every row can be read in whole vectors. At
/// [`Precision::Bf16`], the element that is stored for `k` holds those of rows `2 * k` and `2 * k + 1`.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a, T> {
    pub(super) data: &'a [T],
    pub(super) depth: usize,
    pub(super) width: usize,
    pub(super) pitch: usize,
    pub(super) panel_step: usize,
    pub(super) precision: Precision,
    /// Whether they are likely to lie beyond the second-level cache.
    pub(super) is_far: bool,
}

impl<'a, T: Float> Panels<'a, T> {
    /// Views `matrix` as panels without copying it. Returns `None` unless its rows are contiguous
    /// and a whole number of vectors long, and a sample of it has no subnormal.
    pub(crate) fn in_place(matrix: Matrix<'a, T>) -> Option<Self> {
        let Matrix { data, rows: depth, columns: width, strides: [pitch, step] } = matrix;
        let readable =
            step == 1 && width.is_multiple_of(lanes::<T>()) && !matrix.sample_has_subnormal();
        readable.then(|| Self {
            data,
            depth,
            width,
            pitch,
            panel_step: panel_width::<T>(),
            precision: Precision::Full,
            is_far: false,
        })
    }

    /// Copies `matrix` into `scratch`, unless it is laid out as one panel already.
    pub(crate) fn pack(
        matrix: Matrix<'a, T>,
        precision: Precision,
        scratch: &'a mut Buffer<T>,
    ) -> Result<Self> {
        let packing = Packing::new::<T>(matrix.rows, matrix.columns).at(precision);
        let has_plain_rows = matrix.strides[1] == 1 && precision == Precision::Full;
        if has_plain_rows
            && matrix.strides[0] == packing.pitch
            && let Some(panels) = Self::in_place(matrix)
        {
            return Ok(panels);
        }
        let (data, panel_len) = (scratch.resized(packing.len())?, packing.panel_len());
        let whole = if has_plain_rows { matrix.columns / panel_width::<T>() } else { 0 };
        if whole > 0 {
            vectorized!(simd => pack_whole_panels(simd, matrix, &mut data[..whole * panel_len]));
        }
        for (panel, columns) in data.chunks_mut(panel_len).zip(packing.panels()).skip(whole) {
            packing.write_panel(matrix.block(0..matrix.rows, columns), panel);
        }
        Ok(packing.view(data))
    }

    /// Marks them as likely to lie beyond the second-level cache.
    pub(crate) fn far(self) -> Self {
        Self { is_far: true, ..self }
    }

    /// Returns a submatrix. `columns` must start at a panel boundary, and `rows` at a stored element.
    /// If they end inside one, a product multiplies its other row by zeros.
    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        debug_assert!(rows.start.is_multiple_of(self.precision.terms()));
        let top = self.precision.elements(rows.start);
        let first = columns.start / panel_width::<T>() * self.panel_step + top * self.pitch;
        Self { data: &self.data[first..], depth: rows.len(), width: columns.len(), ..self }
    }

    /// Returns the address ranges of a submatrix, clipped to the matrix, for prefetching. They are
    /// empty unless the matrix is packed.
    #[inline(always)]
    pub(super) fn runs(self, rows: Range<usize>, columns: Range<usize>) -> Runs {
        let [top, end] =
            [rows.start, rows.end.min(self.depth)].map(|row| self.precision.elements(row));
        let count = end.saturating_sub(top);
        if count == 0 || self.pitch > self.panel_step {
            return Runs::default();
        }
        let (panel, size) = (panel_width::<T>(), size_of::<T>());
        let first = columns.start / panel * self.panel_step + top * self.pitch;
        let panels = (columns.end.min(self.width) - columns.start).div_ceil(panel);
        Runs::new(stretch(self.data, first, count * self.pitch), self.panel_step * size, panels)
    }
}

/// Fills `panels` from the first columns of a matrix whose rows are contiguous. It reads along the
/// rows, a few at a time.
#[inline(always)]
fn pack_whole_panels<T: Float, S: Simd<T>>(simd: S, matrix: Matrix<'_, T>, panels: &mut [T]) {
    let width = tile_vectors::<T, S>() * S::LANES;
    for rows in threads::split(matrix.rows, BAND, usize::MAX) {
        for (index, panel) in panels.chunks_exact_mut(matrix.rows * width).enumerate() {
            let band = panel[rows.start * width..rows.end * width].chunks_exact_mut(width);
            for (row, to) in rows.clone().zip(band) {
                let from = &matrix.data[row * matrix.strides[0] + index * width..][..width];
                for (from, to) in from.chunks_exact(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
                    simd.store(simd.flush(simd.load(from)), to);
                }
            }
        }
    }
}

/// The layout of a packed `depth × width` matrix, which is `[panel][depth][pitch]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub(crate) depth: usize,
    pub(crate) width: usize,
    /// The distance between a panel's rows: a tile's width, or less if one narrow panel holds
    /// everything. Lanes past the matrix's last column are multiplied too, but their sums are never
    /// stored.
    pub(crate) pitch: usize,
    pub(crate) precision: Precision,
}

impl Packing {
    pub(crate) fn new<T: Float>(depth: usize, width: usize) -> Self {
        let pitch = width.next_multiple_of(lanes::<T>()).min(panel_width::<T>());
        Self { depth, width, pitch, precision: Precision::Full }
    }

    /// The same at a precision that [`Precision::for_product`] has returned.
    pub(crate) fn at(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    pub(crate) fn len(self) -> usize {
        self.offset(0, self.width.next_multiple_of(self.pitch))
    }

    pub(crate) fn panel_len(self) -> usize {
        self.offset(self.depth, 0)
    }

    /// The columns of each panel.
    pub(crate) fn panels(self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        threads::split(self.width, self.pitch, usize::MAX)
    }

    /// Returns the offset of a row in the panel that starts at `column`.
    pub(crate) fn offset(self, row: usize, column: usize) -> usize {
        column * self.precision.elements(self.depth) + self.precision.elements(row) * self.pitch
    }

    pub(crate) fn view<T>(self, data: &[T]) -> Panels<'_, T> {
        let Self { depth, width, pitch, precision } = self;
        Panels { data, depth, width, pitch, panel_step: self.panel_len(), precision, is_far: false }
    }

    /// Writes one panel, from a matrix that has its columns.
    pub(crate) fn write_panel<T: Float>(self, columns: Matrix<'_, T>, panel: &mut [T]) {
        match self.precision {
            Precision::Full => columns.pack_to(panel, self.pitch),
            Precision::Bf16 => columns.round_to(panel, self.pitch),
        }
    }

    /// Packs one matrix of this size.
    pub(crate) fn pack_matrix<T: Float>(self, matrix: Matrix<'_, T>) -> Result<Buffer<T>> {
        self.pack(1, |_, columns, panel| {
            matrix.block(0..self.depth, columns).pack_to(panel, self.pitch)
        })
    }

    /// Packs `count` matrices in parallel, one after another. `fill(matrix, columns, panel)` writes
    /// one panel, at full precision.
    pub(crate) fn pack<T: Float>(
        self,
        count: usize,
        fill: impl Fn(usize, Range<usize>, &mut [T]) + Sync,
    ) -> Result<Buffer<T>> {
        let Self { depth, width, pitch, precision } = self;
        let (panels, panel_len) = (width.div_ceil(pitch), self.panel_len().max(1));
        let mut data = Buffer::new(volume(&[count, panels, precision.elements(depth), pitch])?)?;
        let per_task = threads::GRAIN.div_ceil(panel_len);
        let tasks = data.chunks_mut(per_task * panel_len).enumerate();
        threads::try_for_each(tasks, |unrounded: &mut Buffer<T>, (task, data)| {
            for (index, panel) in (task * per_task..).zip(data.chunks_mut(panel_len)) {
                let start = index % panels * pitch;
                let (matrix, columns) = (index / panels, start..width.min(start + pitch));
                if precision == Precision::Full {
                    fill(matrix, columns, panel);
                } else {
                    let unrounded = unrounded.resized(depth * pitch)?;
                    fill(matrix, columns, unrounded);
                    Matrix::with_pitch(unrounded, depth, pitch, pitch).round_to(panel, pitch);
                }
            }
            Ok(())
        })?;
        Ok(data)
    }
}
