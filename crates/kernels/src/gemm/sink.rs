//! Storing a tile of sums from registers, with all of the epilogue that is cheap enough to apply there.
#![expect(unsafe_code, reason = "bounds are checked once for each product, not for each tile")]

use std::slice;

use super::Onto;
use crate::simd::{LINE, Simd, prefetch};
use crate::{Epilogue, Float};

/// A tile of up to this many terms is done before a prefetch of its own output could arrive.
const SHORT_DEPTH: usize = 32;
/// How far ahead such a tile prefetches instead.
const LEAD_BYTES: usize = 24 << 10;

/// Returns how many elements lie between a tile and the part of the output that it should prefetch.
/// They are whole rows, of `pitch` elements each.
#[inline(always)]
pub(super) fn lead<T>(depth: usize, pitch: usize) -> usize {
    if depth <= SHORT_DEPTH { LEAD_BYTES / size_of::<T>() / pitch.max(1) * pitch } else { 0 }
}

/// An output and its epilogue. A *position* counts elements from `start`, and holds for the
/// residual too.
///
/// Each method that is unsafe takes a tile, as its rows' positions and its first column. The tile
/// must lie inside an output that is borrowed exclusively, and has passed [`Self::assert_covers`].
#[derive(Clone, Copy)]
pub(super) struct Sink<'a, T> {
    pub(super) start: *mut T,
    pub(super) onto: Onto,
    pub(super) epilogue: Epilogue<'a, T>,
    pub(super) bounds: Option<[T; 2]>,
}

/// Runs a statement for each vector of a tile, with its distance from the output's start.
macro_rules! each_vector {
    ($sums:ident, $positions:ident, $first:ident, |$sum:ident, $at:ident| $body:expr) => {
        for (sums, position) in $sums.iter_mut().zip($positions) {
            for (index, $sum) in sums.iter_mut().enumerate() {
                let $at = position + $first + index * S::LANES;
                $body;
            }
        }
    };
}

impl<T: Float> Sink<'_, T> {
    /// Checks that the bias and the residual reach over an output of this size.
    #[inline(always)]
    pub(super) fn assert_covers(&self, rows: usize, columns: usize, pitch: usize) {
        let Epilogue { bias, residual, .. } = self.epilogue;
        assert!(bias.is_none_or(|bias| bias.len() >= columns));
        assert!(residual.is_none_or(|all| all.len() + pitch >= rows * pitch + columns));
    }

    /// Starts to fetch what a tile will read and write.
    #[inline(always)]
    pub(super) fn prefetch<const ROWS: usize>(
        &self,
        positions: [usize; ROWS],
        first: usize,
        width: usize,
    ) {
        let fetch = |start: *const T| {
            for position in positions {
                for byte in (0..width * size_of::<T>()).step_by(LINE) {
                    prefetch(start.wrapping_add(position + first).addr() + byte);
                }
            }
        };
        fetch(self.start);
        if let Some(residual) = self.epilogue.residual {
            fetch(residual.as_ptr());
        }
    }

    /// Adds the earlier sums, the bias and the residual to a tile of whole vectors, and clamps it.
    #[inline(always)]
    pub(super) unsafe fn finish<S: Simd<T>, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        mut sums: [[S::Vector; VECTORS]; ROWS],
        positions: [usize; ROWS],
        first: usize,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        // SAFETY: the caller guarantees the bounds.
        unsafe {
            if self.onto == Onto::Output {
                each_vector!(sums, positions, first, |sum, at| *sum +=
                    simd.read(self.start.add(at)));
            }
            if let Some(bias) = self.epilogue.bias {
                let columns = [0; ROWS];
                each_vector!(sums, columns, first, |sum, at| *sum +=
                    simd.read(bias.as_ptr().add(at)));
            }
            if let Some(all) = self.epilogue.residual {
                each_vector!(sums, positions, first, |sum, at| *sum +=
                    simd.read(all.as_ptr().add(at)));
            }
        }
        if let Some(bounds) = self.bounds {
            each_vector!(sums, positions, first, |sum, _at| *sum = simd.clamp(*sum, bounds));
        }
        sums
    }

    /// Stores a tile of whole vectors as it is.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd<T>, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        mut sums: [[S::Vector; VECTORS]; ROWS],
        positions: [usize; ROWS],
        first: usize,
    ) {
        // SAFETY: the caller guarantees the bounds.
        each_vector!(sums, positions, first, |sum, at| unsafe {
            simd.write(*sum, self.start.add(at))
        });
    }

    /// Finishes and stores a tile of `columns` columns, whose last vector is partial. All sizes of
    /// tile share this code.
    #[inline(never)]
    pub(super) unsafe fn store_partial<S: Simd<T>>(
        &self,
        simd: S,
        sums: &[S::Vector],
        positions: &[usize],
        first: usize,
        columns: usize,
    ) {
        simd.enter(
            #[inline(always)]
            || {
                let vectors = columns.div_ceil(S::LANES);
                let Epilogue { bias, residual, .. } = self.epilogue;
                let reads_rows = self.onto == Onto::Output || residual.is_some();
                for vector in 0..vectors {
                    let column = first + vector * S::LANES;
                    let len = S::LANES.min(columns - vector * S::LANES);
                    let bias =
                        bias.map_or(simd.zero(), |bias| simd.load_some(&bias[column..][..len]));
                    // After a short product, tests inside this loop would take longer than the sums did.
                    // So it has a copy for each common case, in which they are constants.
                    macro_rules! store_rows {
                        ($len:expr, $reads_rows:expr) => {
                            for (row, position) in positions.iter().enumerate() {
                                let (mut sum, at) =
                                    (sums[row * vectors + vector], position + column);
                                let start = self.start.wrapping_add(at);
                                // SAFETY: the caller guarantees the bounds.
                                let to = unsafe { slice::from_raw_parts_mut(start, $len) };
                                if $reads_rows && self.onto == Onto::Output {
                                    sum += simd.load_some(to);
                                }
                                sum += bias;
                                if let (true, Some(residual)) = ($reads_rows, residual) {
                                    sum += simd.load_some(&residual[at..][..$len]);
                                }
                                if let Some(bounds) = self.bounds {
                                    sum = simd.clamp(sum, bounds);
                                }
                                simd.store_some(sum, to);
                            }
                        };
                    }
                    match (len == S::LANES, reads_rows) {
                        (true, false) => store_rows!(S::LANES, false),
                        (false, false) => store_rows!(len, false),
                        (_, true) => store_rows!(len, true),
                    }
                }
            },
        );
    }
}
