//! The micro-kernel for integers narrower than 32 bits.
//!
//! Each instruction for such factors takes a *word* of two or four terms from both operands, and
//! adds their dot product to a sum of 32 bits. So one kernel serves them all. It broadcasts a word
//! of the left operand, which is gathered as in any product, against a word for each column.
#![expect(unsafe_code, reason = "intrinsics, and bounds that are checked once for each product")]

#[cfg(target_arch = "aarch64")]
mod arm;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::Pod;

use super::ahead::ROUND;
use super::{Ahead, Gathered, TILE_ROWS};
use crate::simd::Isa;
use crate::threads::split;

/// What the words of the left and the right operand hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Factors {
    /// Four `u8`s, and four `i8`s.
    #[cfg(any(target_arch = "x86_64", feature = "simulation"))]
    UnsignedQuads,
    /// Four `i8`s on both sides.
    #[cfg(target_arch = "aarch64")]
    SignedQuads,
    /// Two `i16`s, and two `i8`s that are widened as they are loaded.
    Pairs,
    /// Two `i16`s on both sides.
    WidePairs,
}

impl Factors {
    /// The terms in a word.
    pub(crate) const fn terms(self) -> usize {
        match self {
            #[cfg(any(target_arch = "x86_64", feature = "simulation"))]
            Self::UnsignedQuads => 4,
            #[cfg(target_arch = "aarch64")]
            Self::SignedQuads => 4,
            _ => 2,
        }
    }

    /// The bytes that a word of the right operand takes in memory.
    const fn right_bytes(self) -> usize {
        if matches!(self, Self::Pairs) { 2 } else { 4 }
    }
}

/// One instruction set's arithmetic on words. Integer sums wrap.
///
/// Every method is unsafe to call unless the CPU has the instructions.
trait Dot {
    const FACTORS: Factors;
    /// The vectors in a row of a tile.
    const VECTORS: usize;
    const ROWS: usize = TILE_ROWS;
    /// See [`DotKernel::addends`].
    const ADDENDS: usize = 0;
    type Vector: Pod;
    const LANES: usize = size_of::<Self::Vector>() / 4;

    unsafe fn splat(word: i32) -> Self::Vector;
    /// Adds to each lane of `sums` the dot product of that lane's two words.
    unsafe fn add(sums: Self::Vector, left: Self::Vector, right: Self::Vector) -> Self::Vector;

    /// Adds the dot products of two words for each lane. It is only called if there are four addends.
    #[inline(always)]
    unsafe fn add_two(
        sums: Self::Vector,
        left: [Self::Vector; 2],
        right: [Self::Vector; 2],
    ) -> Self::Vector {
        // SAFETY: the conditions are those of this function.
        unsafe { Self::add(Self::add(sums, left[0], right[0]), left[1], right[1]) }
    }

    /// Loads a word for each lane. They must all be readable.
    #[inline(always)]
    unsafe fn load_right(from: *const u8) -> Self::Vector {
        // SAFETY: the caller guarantees the memory, and any bits are a valid vector.
        unsafe { from.cast::<Self::Vector>().read_unaligned() }
    }
}

/// A compiled kernel that this CPU can run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DotKernel {
    pub(crate) factors: Factors,
    /// The columns of a panel. The right operand is `[panel][word][column]`.
    pub(crate) width: usize,
    /// The rows of a tile.
    pub(crate) rows: usize,
    /// How many products are added in 16 bits before their sum is widened, or 0 if none are. The
    /// results are then only exact if the left terms of such products sum to 256 at most.
    ///
    /// Two addends are half of a word. Four are the same half of an even and an odd word.
    pub(crate) addends: usize,
    tile: unsafe fn(&mut Tile<'_>),
}

/// Makes the [`DotKernel`] for a [`Dot`], with the given features on. The CPU must have them.
macro_rules! compiled {
    ($dot:ty $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn tile(tile: &mut Tile<'_>) {
            // SAFETY: the conditions are those of this function.
            unsafe { tile.run::<$dot>() }
        }
        let (width, rows) = (<$dot>::VECTORS * <$dot>::LANES, <$dot>::ROWS);
        DotKernel { factors: <$dot>::FACTORS, width, rows, addends: <$dot>::ADDENDS, tile }
    }};
}
use compiled;

impl DotKernel {
    /// The fastest exact kernel whose right operand is `i8`s.
    pub(crate) fn for_bytes() -> Self {
        match Isa::current() {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(token) => x86::for_bytes_on_avx512(token),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(token) => x86::for_bytes_on_avx2(token),
            #[cfg(target_arch = "aarch64")]
            Isa::Baseline(_) => arm::for_bytes(),
            #[cfg(not(target_arch = "aarch64"))]
            Isa::Baseline(_) => compiled!(portable::Pairs<false>),
            #[cfg(feature = "simulation")]
            Isa::Wide(_) => compiled!(portable::UnsignedQuads),
        }
    }

    /// The kernels with two and with four addends, on a CPU where they beat [`Self::for_bytes`].
    pub(crate) fn for_small_bytes() -> Option<[Self; 2]> {
        match Isa::current() {
            _ if Self::for_bytes().factors != Factors::Pairs => None,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(token) => Some(x86::for_small_bytes_on_avx512(token)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(token) => Some(x86::for_small_bytes_on_avx2(token)),
            _ => None,
        }
    }

    /// The kernel for [`Factors::WidePairs`].
    pub(crate) fn for_wide_pairs() -> Self {
        match Isa::current() {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(token) => x86::for_wide_pairs_on_avx512(token),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(token) => x86::for_wide_pairs_on_avx2(token),
            _ => compiled!(portable::Pairs<true>),
        }
    }

    /// The bytes of a panel that is `words` deep.
    pub(crate) fn panel_bytes(self, words: usize) -> usize {
        words * self.width * self.factors.right_bytes()
    }

    /// Writes the row-major product of `left` with the whole panels in `right`. It issues the
    /// prefetches in `ahead` as it goes.
    pub(crate) fn multiply(
        self,
        left: Gathered<'_, i32>,
        right: &[u8],
        sums: &mut [i32],
        ahead: &mut Ahead,
    ) {
        let (rows, words) = (left.rows.len(), left.columns.len());
        let panels = right.len() / self.panel_bytes(words);
        let columns = panels * self.width;
        assert_eq!((right.len(), sums.len()), (panels * self.panel_bytes(words), rows * columns));
        assert!(self.addends < 4 || words.is_multiple_of(2));
        crate::simd::vectorized!(left.assert_inside(1));
        let tiles = split(rows, 1, rows.div_ceil(self.rows));
        ahead.start(tiles.len() * panels * (words / ROUND), 2);
        for rows in tiles {
            let sums = &mut sums[rows.start * columns..rows.end * columns];
            let left = Gathered { rows: &left.rows[rows], ..left };
            // SAFETY: a kernel is only made for a CPU that can run it, and the sizes were checked.
            unsafe { (self.tile)(&mut Tile { left, right, sums, columns, ahead }) };
        }
    }
}

/// Up to [`TILE_ROWS`] rows of a product, across all of its panels.
struct Tile<'a> {
    left: Gathered<'a, i32>,
    right: &'a [u8],
    sums: &'a mut [i32],
    columns: usize,
    ahead: &'a mut Ahead,
}

impl Tile<'_> {
    /// # Safety
    ///
    /// The CPU must have `D`'s instructions, every element of `left` must lie inside its data, and
    /// `right` must hold a word for each term and column.
    #[inline(always)]
    unsafe fn run<D: Dot>(&mut self) {
        // SAFETY: the conditions are those of this function.
        unsafe {
            match self.left.rows.len() {
                1 => self.rows::<D, 1>(),
                2 => self.rows::<D, 2>(),
                3 => self.rows::<D, 3>(),
                4 => self.rows::<D, 4>(),
                _ if const { D::ROWS <= 4 } => unreachable!("the tile has too many rows"),
                5 => self.rows::<D, 5>(),
                _ => self.rows::<D, TILE_ROWS>(),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn rows<D: Dot, const ROWS: usize>(&mut self) {
        const MAX_VECTORS: usize = 4;
        let Gathered { data, rows, columns: words } = self.left;
        let mut starts = [data.as_ptr(); ROWS];
        for (start, &offset) in starts.iter_mut().zip(&rows[..ROWS]) {
            *start = start.wrapping_add(offset);
        }
        let (mut next_right, (rounds, rest)) = (self.right.as_ptr(), words.as_chunks::<ROUND>());
        let zero: D::Vector = bytemuck::Zeroable::zeroed();
        for first in (0..self.columns).step_by(D::VECTORS * D::LANES) {
            let mut sums = [[zero; MAX_VECTORS]; ROWS];
            macro_rules! add_words {
                ($offsets:expr) => {
                    for offsets in $offsets.chunks_exact(if D::ADDENDS == 4 { 2 } else { 1 }) {
                        let (mut left, mut right) = ([zero; 2], [[zero; 2]; MAX_VECTORS]);
                        // SAFETY: the caller guarantees the instructions and both operands' bounds.
                        unsafe {
                            for word in 0..offsets.len() {
                                for right in &mut right[..D::VECTORS] {
                                    right[word] = D::load_right(next_right);
                                    next_right =
                                        next_right.add(D::LANES * D::FACTORS.right_bytes());
                                }
                            }
                            let columns = [offsets[0], offsets[offsets.len() - 1]];
                            for (sums, start) in sums.iter_mut().zip(starts) {
                                for word in 0..offsets.len() {
                                    left[word] = D::splat(*start.add(columns[word]));
                                }
                                for (sum, &right) in sums[..D::VECTORS].iter_mut().zip(&right) {
                                    *sum = match D::ADDENDS {
                                        4 => D::add_two(*sum, left, right),
                                        _ => D::add(*sum, left[0], right[0]),
                                    };
                                }
                            }
                        }
                    }
                };
            }
            let mut pace = self.ahead.take(rounds.len());
            for round in rounds {
                pace.round(2);
                add_words!(round);
            }
            add_words!(rest);
            for (row, sums) in sums.iter().enumerate() {
                let to = &mut self.sums[row * self.columns + first..][..D::VECTORS * D::LANES];
                to.copy_from_slice(bytemuck::cast_slice(&sums[..D::VECTORS]));
            }
        }
    }
}
