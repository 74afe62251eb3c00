//! The right operand of a product, cut into panels as wide as the micro-kernel's tile.

use std::ops::Range;

use super::Matrix;
use super::tile::panel_width;
use crate::error::volume;
use crate::simd::lanes;
use crate::{Buffer, Float, Result, threads};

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
    /// Reads `matrix` where it lies, if its rows are contiguous and whole vectors long.
    pub(crate) fn in_place(matrix: Matrix<'a, T>) -> Option<Self> {
        let Matrix { data, rows: depth, columns: width, strides: [pitch, step] } = matrix;
        let readable = step == 1 && width.is_multiple_of(lanes::<T>());
        readable.then(|| Self { data, depth, width, pitch, panel_step: panel_width::<T>() })
    }

    /// Copies `matrix` into `scratch`, unless it is laid out as one panel already.
    pub(crate) fn pack(matrix: Matrix<'a, T>, scratch: &'a mut Buffer<T>) -> Result<Self> {
        let Matrix { rows: depth, columns: width, .. } = matrix;
        let pitch = packed_pitch::<T>(width);
        if let Some(panels) = Self::in_place(matrix).filter(|panels| panels.pitch == pitch) {
            return Ok(panels);
        }
        let data = scratch.resized(width.div_ceil(pitch) * depth * pitch)?;
        for (panel, start) in data.chunks_mut(depth * pitch).zip((0..width).step_by(pitch)) {
            matrix.block(0..depth, start..width.min(start + pitch)).copy_to(panel, pitch);
        }
        Ok(Self { data, depth, width, pitch, panel_step: depth * pitch })
    }

    /// Some rows, and some columns from the start of a panel on.
    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let first = columns.start / panel_width::<T>() * self.panel_step + rows.start * self.pitch;
        Self { data: &self.data[first..], depth: rows.len(), width: columns.len(), ..self }
    }
}

/// The row length of packed panels: a tile's width, or less if one narrow panel holds everything.
/// Lanes past the matrix's last column hold anything, because their sums are never stored.
fn packed_pitch<T: Float>(width: usize) -> usize {
    width.next_multiple_of(lanes::<T>()).min(panel_width::<T>())
}

/// Several matrices of one size, packed as `[matrix][panel][depth][pitch]`.
pub(crate) struct Packed<T> {
    data: Buffer<T>,
    depth: usize,
    width: usize,
    pitch: usize,
}

impl<T: Float> Packed<T> {
    /// Packs `count` matrices in parallel. `fill(matrix, columns, panel, pitch)` writes one panel.
    pub(crate) fn new(
        [count, depth, width]: [usize; 3],
        fill: impl Fn(usize, Range<usize>, &mut [T], usize) + Sync,
    ) -> Result<Self> {
        let pitch = packed_pitch::<T>(width);
        let (panels, panel_len) = (width.div_ceil(pitch), (depth * pitch).max(1));
        let mut data = Buffer::new(volume(&[count, panels, depth, pitch])?)?;
        let per_task = threads::GRAIN.div_ceil(panel_len);
        threads::for_each(data.chunks_mut(per_task * panel_len).enumerate(), |(task, data)| {
            for (index, panel) in (task * per_task..).zip(data.chunks_mut(panel_len)) {
                let start = index % panels * pitch;
                fill(index / panels, start..width.min(start + pitch), panel, pitch);
            }
        });
        Ok(Self { data, depth, width, pitch })
    }

    pub(crate) fn matrix(&self, index: usize) -> Panels<'_, T> {
        let Self { depth, width, pitch, .. } = *self;
        let panel_step = depth * pitch;
        let data = &self.data[index * width.div_ceil(pitch) * panel_step..];
        Panels { data, depth, width, pitch, panel_step }
    }
}
