//! The right operand of a product, cut into panels as wide as the micro-kernel's tile.

use std::ops::Range;

use super::Matrix;
use super::ahead::Runs;
use super::tile::panel_width;
use crate::error::volume;
use crate::simd::lanes;
use crate::{Buffer, Float, Result, threads};

/// The rows that are packed together: few enough streams for the processor to prefetch.
const BAND: usize = 8;

/// A `depth × width` matrix. With `w` for [`panel_width`], element `(k, j)` is at
/// `(j / w) * panel_step + k * pitch + j % w`, and every row can be read in whole vectors.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a, T> {
    pub(super) data: &'a [T],
    pub(super) depth: usize,
    pub(super) width: usize,
    pub(super) pitch: usize,
    pub(super) panel_step: usize,
}

impl<'a, T: Float> Panels<'a, T> {
    /// Views `matrix` as panels without copying it. Returns `None` unless its rows are contiguous
    /// and a whole number of vectors long, and a sample of it has no subnormal.
    pub(crate) fn in_place(matrix: Matrix<'a, T>) -> Option<Self> {
        let Matrix { data, rows: depth, columns: width, strides: [pitch, step] } = matrix;
        let readable =
            step == 1 && width.is_multiple_of(lanes::<T>()) && !matrix.sample_has_subnormal();
        readable.then(|| Self { data, depth, width, pitch, panel_step: panel_width::<T>() })
    }

    /// Copies `matrix` into `scratch`, unless it is laid out as one panel already.
    pub(crate) fn pack(matrix: Matrix<'a, T>, scratch: &'a mut Buffer<T>) -> Result<Self> {
        let packing @ Packing { depth, pitch, .. } = Packing::new::<T>(matrix.rows, matrix.columns);
        if matrix.strides[0] == pitch
            && let Some(panels) = Self::in_place(matrix)
        {
            return Ok(panels);
        }
        let data = scratch.resized(packing.len())?;
        // Rows that are contiguous are read along their length, a few at a time.
        let band = if matrix.strides[1] == 1 { BAND } else { depth };
        for rows in threads::split(depth, band.max(1), usize::MAX) {
            for (panel, columns) in data.chunks_mut(depth * pitch).zip(packing.panels()) {
                matrix
                    .block(rows.clone(), columns)
                    .pack_to(&mut panel[rows.start * pitch..], pitch);
            }
        }
        Ok(packing.view(data))
    }

    /// Returns a submatrix. `columns` must start at a panel boundary.
    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let first = columns.start / panel_width::<T>() * self.panel_step + rows.start * self.pitch;
        Self { data: &self.data[first..], depth: rows.len(), width: columns.len(), ..self }
    }

    /// Returns the address ranges of a submatrix, clipped to the matrix, for prefetching. They are
    /// empty unless the matrix is packed.
    #[inline(always)]
    pub(super) fn runs(self, rows: Range<usize>, columns: Range<usize>) -> Runs {
        let count = rows.end.min(self.depth).saturating_sub(rows.start);
        if count == 0 || self.pitch > self.panel_step {
            return Runs::default();
        }
        let (panel, size) = (panel_width::<T>(), size_of::<T>());
        let first = columns.start / panel * self.panel_step + rows.start * self.pitch;
        let (start, len) = (self.data.as_ptr().addr() + first * size, count * self.pitch * size);
        let further = (columns.end.min(self.width) - columns.start - 1) / panel;
        Runs { current: start..start + len, len, step: self.panel_step * size, further }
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
}

impl Packing {
    pub(crate) fn new<T: Float>(depth: usize, width: usize) -> Self {
        Self { depth, width, pitch: width.next_multiple_of(lanes::<T>()).min(panel_width::<T>()) }
    }

    pub(crate) fn len(self) -> usize {
        self.width.next_multiple_of(self.pitch) * self.depth
    }

    /// The columns of each panel.
    pub(crate) fn panels(self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        threads::split(self.width, self.pitch, usize::MAX)
    }

    /// Returns the offset of a row in the panel that starts at `column`.
    pub(crate) fn offset(self, row: usize, column: usize) -> usize {
        column * self.depth + row * self.pitch
    }

    pub(crate) fn view<T>(self, data: &[T]) -> Panels<'_, T> {
        let Self { depth, width, pitch } = self;
        Panels { data, depth, width, pitch, panel_step: depth * pitch }
    }

    /// Packs one matrix of this size.
    pub(crate) fn pack_matrix<T: Float>(self, matrix: Matrix<'_, T>) -> Result<Buffer<T>> {
        self.pack(1, |_, columns, panel| {
            matrix.block(0..self.depth, columns).pack_to(panel, self.pitch)
        })
    }

    /// Packs `count` matrices in parallel, one after another. `fill(matrix, columns, panel)` writes
    /// one panel.
    pub(crate) fn pack<T: Float>(
        self,
        count: usize,
        fill: impl Fn(usize, Range<usize>, &mut [T]) + Sync,
    ) -> Result<Buffer<T>> {
        let Self { depth, width, pitch } = self;
        let (panels, panel_len) = (width.div_ceil(pitch), (depth * pitch).max(1));
        let mut data = Buffer::new(volume(&[count, panels, depth, pitch])?)?;
        let per_task = threads::GRAIN.div_ceil(panel_len);
        threads::for_each(data.chunks_mut(per_task * panel_len).enumerate(), |(task, data)| {
            for (index, panel) in (task * per_task..).zip(data.chunks_mut(panel_len)) {
                let start = index % panels * pitch;
                fill(index / panels, start..width.min(start + pitch), panel);
            }
        });
        Ok(data)
    }
}
