//! The product of one row and packed weights, which is most of a step of decoding.
//!
//! Each weight is used once, so reading memory dominates the time. A core reads fastest from
//! several streams at a time, and without software prefetches. Each sum takes its terms in the same
//! order as in any other product, and so has the same bits.

use super::tile::{MAX_TILE_VECTORS, tile_vectors};
use super::{Matrix, Output, Panels, depth_blocks, panel_width};
use crate::simd::{Simd, Vector, with_simd};
use crate::threads::{self, split};
use crate::{Float, Result};

/// The panels that are read side by side.
const STREAMS: usize = 4;
/// Reading a weight takes about as long as this many multiply-adds.
const READ: usize = 8;

/// Writes `a × b` and applies the epilogue. `a` has one row, and `b` is packed in panels of the
/// full width, at full precision.
pub(super) fn multiply_one_row<T: Float>(
    a: Matrix<'_, T>,
    b: Panels<'_, T>,
    c: Output<'_, T>,
) -> Result<()> {
    let tasks = threads::even_tasks_for((READ * b.width).saturating_mul(b.depth));
    let pieces = c.grid(split(1, 1, 1), split(b.width, 2 * panel_width::<T>(), tasks));
    threads::try_for_each(pieces.into_iter(), |(): &mut (), piece| {
        multiply_row(a, b.part(0..b.depth, piece.columns), piece.output);
        Ok(())
    })
}

/// [`multiply_one_row`], on this thread.
pub(crate) fn multiply_row<T: Float>(a: Matrix<'_, T>, b: Panels<'_, T>, mut c: Output<'_, T>) {
    for group in split(b.width, STREAMS * panel_width::<T>(), usize::MAX) {
        let panels = b.part(0..b.depth, group.clone());
        with_simd!(simd => sum_terms(simd, a, panels, &mut c.row(0)[group]));
    }
    c.apply_epilogue();
}

/// Writes the sums for at most [`STREAMS`] panels.
fn sum_terms<T: Float, S: Simd<T>>(simd: S, a: Matrix<'_, T>, b: Panels<'_, T>, out: &mut [T]) {
    simd.enter(
        #[inline(always)]
        || {
            let (vectors, width) = (tile_vectors::<T, S>(), tile_vectors::<T, S>() * S::LANES);
            // If there are fewer panels than streams, the last is read again, from the cache.
            let last = (b.width - 1) / width;
            let panels: [_; STREAMS] =
                std::array::from_fn(|panel| &b.data[panel.min(last) * b.panel_step..]);
            for terms in depth_blocks(b.depth, b.precision) {
                let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; STREAMS];
                // Zipping the streams, instead of indexing them, leaves no bounds check in the loop.
                let [first, second, third, fourth] = panels
                    .map(|panel| panel[terms.start * width..terms.end * width].chunks_exact(width));
                let rows = first.zip(second).zip(third.zip(fourth));
                for (term, ((first, second), (third, fourth))) in terms.clone().zip(rows) {
                    let left = simd.splat(a.data[term * a.strides[1]]);
                    for (sums, weights) in sums.iter_mut().zip([first, second, third, fourth]) {
                        for (v, sum) in sums[..vectors].iter_mut().enumerate() {
                            *sum = left.mul_add(simd.load(&weights[v * S::LANES..]), *sum);
                        }
                    }
                }
                for (sums, out) in sums.into_iter().zip(out.chunks_mut(width)) {
                    for (mut sum, out) in sums.into_iter().zip(out.chunks_mut(S::LANES)) {
                        if terms.start > 0 {
                            sum += simd.load_some(out);
                        }
                        simd.store_some(sum, out);
                    }
                }
            }
        },
    );
}
