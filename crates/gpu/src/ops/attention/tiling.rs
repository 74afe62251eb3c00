//! Choosing the sizes of attention's tiles, to fit a device's shared memory and registers.

use overdub_core::DType;

use crate::grid::WARP;
use crate::ops::wide;
use crate::{Grid, Target};

pub(super) const ROWS_PER_WARP: usize = 16;
/// The most sums that a thread holds at once, counting those of the scores. The second limit is for heads
/// that are too wide for the first. Their tiles are narrow, which leaves more registers for the sums.
const MAX_SUMS: [usize; 2] = [112, 144];

/// The features of each matrix that a kernel has, or 0 for one that it lacks.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub(super) own: [usize; 2],
    pub(super) streamed: [usize; 2],
    /// The results, which stay in registers.
    pub(super) summed: [usize; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub(super) dtype: DType,
    pub(super) on_tensor_cores: bool,
    /// The rows that a group owns.
    pub(super) rows: usize,
    /// The rows of a streamed tile, which are the columns of the scores.
    pub(super) columns: usize,
    pub(super) threads: usize,
}

impl Tiling {
    /// Returns the largest tiling that fits the device's shared memory and registers.
    pub(super) fn fitting(
        target: Target,
        dtype: DType,
        on_tensor_cores: bool,
        needs: Needs,
    ) -> Option<Self> {
        let widths: &[usize] = if on_tensor_cores { &[64, 32, 16] } else { &[32, 16] };
        let tiling = |warps: usize, &columns| Self {
            dtype,
            on_tensor_cores,
            rows: warps * ROWS_PER_WARP,
            columns,
            threads: warps * WARP,
        };
        let all = [4, 2, 1]
            .into_iter()
            .flat_map(|warps| widths.iter().map(move |columns| tiling(warps, columns)));
        let registers = wide(dtype).size() / 4;
        let all = all.filter(|tiling| tiling.shared_bytes(needs) <= target.max_shared_bytes);
        let within = |most| all.clone().find(|tiling| tiling.sums(needs) * registers <= most);
        MAX_SUMS.into_iter().find_map(within)
    }

    fn shared_bytes(self, Needs { own, streamed, .. }: Needs) -> usize {
        let pitches = |all: [usize; 2]| {
            all.into_iter().filter(|&len| len > 0).map(|len| self.pitch(len)).sum::<usize>()
        };
        let tiles = self.rows * pitches(own) + self.columns * pitches(streamed);
        // A reduction may need two values for each thread.
        let (size, exchanged) = (wide(self.dtype).size(), 2 * self.threads);
        match self.on_tensor_cores {
            true => tiles * self.dtype.size() + exchanged * size,
            false => (tiles + self.rows * (self.columns + 1) + exchanged) * size,
        }
    }

    /// Each matrix of its own gives a thread a matrix of scores.
    fn sums(self, Needs { own, summed, .. }: Needs) -> usize {
        let scores = own.into_iter().filter(|&len| len > 0).count() * self.columns;
        (scores + self.width(summed[0]) + self.width(summed[1])) / 2
    }

    /// Returns the features with the zeros that fill up the last block.
    pub(super) fn width(self, features: usize) -> usize {
        features.next_multiple_of(if self.on_tensor_cores { 16 } else { 8 })
    }

    /// Returns the elements in 16 bytes of a tile.
    pub(super) fn lanes(self) -> usize {
        if self.on_tensor_cores { 8 } else { 4 }
    }

    /// Returns the distance between a tile's rows. Its 16 spare bytes put neighbouring rows in
    /// different banks.
    pub(super) fn pitch(self, features: usize) -> usize {
        self.width(features) + self.lanes()
    }

    /// Returns the launch that has a group for each tile of `len` rows, in each of `heads`.
    pub(super) fn grid(self, heads: usize, len: usize) -> Grid {
        Grid::groups(heads * self.count(len), self.threads)
    }

    pub(super) fn count(self, len: usize) -> usize {
        len.div_ceil(self.rows)
    }

    /// Returns the number of a thread's cells in a matrix of scores.
    pub(super) fn cells(self) -> usize {
        self.columns / 2
    }
}
