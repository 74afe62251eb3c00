//! Counting the kernels that a thread queues, and the bytes that they move.

use std::cell::Cell;

use overdub_core::Tensor;

/// The work that was queued on GPUs. Most kernels are limited by the speed of memory, so `bytes`
/// over a device's bandwidth is the least time that they can take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The kernels, library calls and copies on the device, including those inside a replayed graph.
    pub kernels: u64,
    /// The bytes of the tensors that each of those reads, and of those that it writes. An element
    /// counts once, however often one kernel reads it.
    pub bytes: u64,
}

thread_local! {
    static TOTAL: Cell<Traffic> = const { Cell::new(Traffic { kernels: 0, bytes: 0 }) };
}

impl Traffic {
    /// Runs `body`, and returns its result with the work that it queued from this thread.
    pub fn of<R>(body: impl FnOnce() -> R) -> (R, Self) {
        let (before, result, after) = (TOTAL.get(), body(), TOTAL.get());
        (
            result,
            Self { kernels: after.kernels - before.kernels, bytes: after.bytes - before.bytes },
        )
    }

    pub(crate) fn of_kernel(writes: &[&Tensor], reads: &[&Tensor]) -> Self {
        Self { kernels: 1, bytes: (footprint(writes) + footprint(reads)) as u64 }
    }

    pub(crate) fn of_copy(bytes: usize) -> Self {
        Self { kernels: 1, bytes: 2 * bytes as u64 }
    }

    /// Adds this work to the thread's total.
    pub(crate) fn count(self) {
        TOTAL.set(TOTAL.get().plus(self));
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self { kernels: self.kernels + other.kernels, bytes: self.bytes + other.bytes }
    }
}

/// Returns the bytes in some views. Several views of one storage count for at most all of it.
fn footprint(views: &[&Tensor]) -> usize {
    let distinct = |x: &&Tensor| -> usize {
        x.shape()
            .iter()
            .zip(x.strides())
            .map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size })
            .product()
    };
    let mut views = views.to_vec();
    views.sort_by_key(|x| x.storage().address());
    let bytes = |same: &[&Tensor]| {
        same.iter().map(distinct).sum::<usize>().min(same[0].storage().len())
            * same[0].dtype().size()
    };
    views.chunk_by(|a, b| a.storage().is(b.storage())).map(bytes).sum()
}
