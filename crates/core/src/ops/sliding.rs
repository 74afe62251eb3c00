//! Cutting an axis into windows that may overlap, and adding such windows up again.
//!
//! Both cut the axis into blocks of one step, and move whole blocks. That takes one index for each
//! block of a window, and not one for each element.

use super::create::arange;
use crate::error::ensure;
use crate::op::function;
use crate::{Axis, Device, Result, Size, Tensor};

/// The number of windows of `size` that fit in `len` positions, if they start `step` apart.
pub(super) fn window_count(len: Size, size: usize, step: usize) -> Result<Size> {
    ensure!(step > 0, Invalid, "the step must be at least 1");
    ensure!(size as i128 <= len.hint().into(), Invalid, "a window of {size} doesn't fit in {len}");
    Ok((len - size) / step + 1)
}

/// The `span` blocks that each of `count` windows covers.
fn covered_blocks(count: Size, span: usize, device: &Device) -> Result<Tensor> {
    arange(count, device)?.unsqueeze(1)? + arange(span.into(), device)
}

impl Tensor {
    /// Copies the windows of `size` positions that start `step` apart along an axis: PyTorch's
    /// `Tensor.unfold`. That axis then counts the windows, and a new last axis runs through each.
    #[track_caller]
    pub fn windows(&self, axis: impl Axis, size: usize, step: usize) -> Result<Self> {
        function("windows", &[self], || {
            let (axis, len) = (axis.resolve(self.rank())?, self.dim(axis)?);
            let count = window_count(len, size, step)?;
            let (before, after) = (&self.dims()[..axis], &self.dims()[axis + 1..]);
            let shape =
                |first: Size, second: usize| [before, &[first, second.into()], after].concat();
            let windows = if step > size {
                // Blocks would hold what lies between the windows too.
                let starts = (arange(count, self.device())?.unsqueeze(1)? * Size::from(step))?;
                self.index_select(axis, &(starts + arange(size.into(), self.device()))?)?
            } else {
                let span = size.div_ceil(step);
                let (blocks, covered) =
                    (count + (span - 1), covered_blocks(count, span, self.device())?);
                let padded = self.spread(axis, 0, 1, len + (span * step - size))?;
                let cut = padded.slice(axis, ..blocks * step)?.reshape(shape(blocks, step))?;
                let whole = cut.index_select(axis, &covered)?.reshape(shape(count, span * step))?;
                whole.slice(axis + 1, ..size)?
            };
            windows.move_axis(axis + 1, -1)
        })
    }
}

/// The transpose of [`Tensor::windows`] along the last axis: adds up `[…, count, size]` as `[…, len]`.
pub(crate) fn overlap_add(windows: &Tensor, step: usize) -> Result<Tensor> {
    let (axis, count, size) = (windows.rank() - 2, windows.dim(-2)?, windows.size(-1)?);
    let (batch, span) = (&windows.dims()[..axis], size.div_ceil(step));
    let padded = windows.spread(axis + 1, 0, 1, span * step)?;
    let cut = padded.reshape([batch, &[count * span, step.into()]].concat())?;
    let places = covered_blocks(count, span, windows.device())?.along(axis, cut.dims())?;
    let blocks = cut.scatter(axis, &places, count + (span - 1))?;
    blocks.flatten(axis)?.slice(axis, ..(count - 1) * step + size)
}
