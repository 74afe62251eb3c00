//! Appending into spare capacity. A tensor with spare capacity is a view of the start of a longer
//! row-major tensor.

use overdub_kernels::Buffer;

use super::memory::{bytes_in_order, data_mut, is_writable, row_major, storage};
use crate::layout::{self, Layout, around};
use crate::op::{Append, InPlace};
use crate::{Result, Tensor};

/// The least spare capacity that is added, so that the first few tokens don't each cause a
/// reallocation.
const MIN_ROOM: usize = 32;

/// Returns how long `axis` could grow within the tensor's storage, if the tensor has the layout
/// that [`append`] produces.
fn capacity(x: &Tensor, axis: usize) -> Option<usize> {
    let [outer, _, inner] = around(x.shape(), axis);
    let capacity = x.storage().len().checked_div(outer * inner)?;
    let whole = Layout::row_major(&layout::resized(x.shape(), axis, capacity));
    (x.offset() == 0 && *x.strides() == whole.strides[..]).then_some(capacity)
}

/// Copies each row of `part` to the same row of `whole`, `start` bytes into it.
fn copy_rows(part: &Tensor, rows: usize, whole: &mut [u8], start: usize) -> Result<()> {
    if !part.is_empty() {
        let (bytes, pitch) = (bytes_in_order(part, &row_major(part.rank()))?, whole.len() / rows);
        for (from, to) in bytes.chunks(bytes.len() / rows).zip(whole.chunks_mut(pitch)) {
            to[start..][..from.len()].copy_from_slice(from);
        }
    }
    Ok(())
}

pub(super) fn append(job: &mut InPlace<'_>) -> Result<()> {
    let &Append { axis } = job.op().downcast_ref().expect("the kernel was chosen for this op");
    let (new, shape) = (job.others()[0], layout::dims(job.specs()[0].shape()));
    let (x, [rows, len, inner]) = (&mut job.donated_mut()[0], around(&shape, axis));
    let (slice_bytes, old_len) = (inner * x.dtype().size(), x.shape()[axis]);
    let room = capacity(x, axis).filter(|&capacity| capacity >= len && is_writable(x.storage()));
    // Growing by half keeps the copying linear in the final length.
    let capacity = room.unwrap_or(len + MIN_ROOM.max(len / 2));
    let whole = layout::resized(&shape, axis, capacity);
    let bytes = layout::count(&whole)? * x.dtype().size();
    let storage = match room {
        Some(_) => {
            copy_rows(new, rows, &mut data_mut(x)?[..bytes], old_len * slice_bytes)?;
            x.storage().clone()
        }
        None => {
            let mut buffer = Buffer::new(bytes)?;
            copy_rows(x, rows, &mut buffer, 0)?;
            copy_rows(new, rows, &mut buffer, old_len * slice_bytes)?;
            storage(x.dtype(), buffer)
        }
    };
    *x = Tensor::new(storage, Layout { shape, ..Layout::row_major(&whole) });
    Ok(())
}
