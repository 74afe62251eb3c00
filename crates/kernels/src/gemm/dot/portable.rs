//! Dot products of words in plain Rust. Pairs run on CPUs that have nothing better. Quads stand
//! in for AVX-512's VNNI in the tests, with the same tiles.

use bytemuck::cast;

use super::{Dot, Factors};

/// Pairs of `i16`s on the left. Those on the right are stored as `i8`s, unless `IS_WIDE`.
pub(super) struct Pairs<const IS_WIDE: bool>;

impl<const IS_WIDE: bool> Dot for Pairs<IS_WIDE> {
    const FACTORS: Factors = if IS_WIDE { Factors::WidePairs } else { Factors::Pairs };
    const VECTORS: usize = 2;
    type Vector = [i32; 4];

    #[inline(always)]
    unsafe fn splat(word: i32) -> [i32; 4] {
        [word; 4]
    }

    #[inline(always)]
    unsafe fn add(sums: [i32; 4], left: [i32; 4], right: [i32; 4]) -> [i32; 4] {
        let [left, right]: [[i16; 8]; 2] = cast([left, right]);
        let product = |term: usize| i32::from(left[term]) * i32::from(right[term]);
        std::array::from_fn(|lane| {
            sums[lane].wrapping_add(product(2 * lane).wrapping_add(product(2 * lane + 1)))
        })
    }

    #[inline(always)]
    unsafe fn load_right(from: *const u8) -> [i32; 4] {
        // SAFETY: the caller guarantees a word for each lane, of the size that `FACTORS` gives.
        unsafe {
            match IS_WIDE {
                true => from.cast::<[i32; 4]>().read_unaligned(),
                false => cast(from.cast::<[i8; 8]>().read().map(i16::from)),
            }
        }
    }
}

/// `vpdpbusd`.
#[cfg(feature = "simulation")]
pub(super) struct UnsignedQuads;

#[cfg(feature = "simulation")]
impl Dot for UnsignedQuads {
    const FACTORS: Factors = Factors::UnsignedQuads;
    const VECTORS: usize = 4;
    type Vector = [i32; 16];

    unsafe fn splat(word: i32) -> [i32; 16] {
        [word; 16]
    }

    #[inline(never)]
    unsafe fn add(sums: [i32; 16], left: [i32; 16], right: [i32; 16]) -> [i32; 16] {
        std::array::from_fn(|lane| {
            let terms =
                cast::<_, [u8; 4]>(left[lane]).into_iter().zip(cast::<_, [i8; 4]>(right[lane]));
            terms.fold(sums[lane], |sum, (left, right)| {
                sum.wrapping_add(i32::from(left) * i32::from(right))
            })
        })
    }
}
