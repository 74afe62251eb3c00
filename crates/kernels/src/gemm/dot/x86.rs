//! Dot products of words on AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use fearless_simd::Avx2;

use super::{Dot, DotKernel, Factors, TILE_ROWS, Tile, compiled};
use crate::simd::Avx512;

pub(super) fn for_bytes_on_avx2(_: Avx2) -> DotKernel {
    match is_x86_feature_detected!("avxvnni") {
        true => compiled!(Quads256, "avx2,avxvnni"),
        false => compiled!(Pairs256, "avx2"),
    }
}

pub(super) fn for_bytes_on_avx512(_: Avx512) -> DotKernel {
    match is_x86_feature_detected!("avx512vnni") {
        true => compiled!(Quads512, "avx512bw,avx512vnni"),
        false => compiled!(Pairs512, "avx512bw"),
    }
}

pub(super) fn for_small_bytes_on_avx2(_: Avx2) -> [DotKernel; 2] {
    [compiled!(SmallQuads256<2>, "avx2"), compiled!(SmallQuads256<4>, "avx2")]
}

pub(super) fn for_small_bytes_on_avx512(_: Avx512) -> [DotKernel; 2] {
    [compiled!(SmallQuads512<2>, "avx512bw"), compiled!(SmallQuads512<4>, "avx512bw")]
}

pub(super) fn for_wide_pairs_on_avx2(_: Avx2) -> DotKernel {
    compiled!(WidePairs256, "avx2")
}

pub(super) fn for_wide_pairs_on_avx512(_: Avx512) -> DotKernel {
    compiled!(WidePairs512, "avx512bw")
}

/// Each row is a type, its factors, its tile, how it adds, and how it loads if that isn't plain.
macro_rules! dots {
    ($(
        $name:ident: $factors:ident in [$vector:ty; $vectors:literal] by $splat:ident,
        |$sums:ident, $left:ident, $right:ident| $add:expr $(, |$from:ident| $load:expr)?;
    )*) => {$(
        struct $name;

        impl Dot for $name {
            const FACTORS: Factors = Factors::$factors;
            const VECTORS: usize = $vectors;
            type Vector = $vector;

            #[inline(always)]
            unsafe fn splat(word: i32) -> $vector {
                // SAFETY: the caller guarantees the instructions.
                unsafe { $splat(word) }
            }

            #[inline(always)]
            unsafe fn add($sums: $vector, $left: $vector, $right: $vector) -> $vector {
                // SAFETY: the caller guarantees the instructions.
                unsafe { $add }
            }

            $(
                #[inline(always)]
                unsafe fn load_right($from: *const u8) -> $vector {
                    // SAFETY: the caller guarantees the instructions and the memory.
                    unsafe { $load }
                }
            )?
        }
    )*};
}

dots! {
    Quads256: UnsignedQuads in [__m256i; 2] by _mm256_set1_epi32,
        |sums, left, right| _mm256_dpbusd_avx_epi32(sums, left, right);
    Pairs256: Pairs in [__m256i; 2] by _mm256_set1_epi32,
        |sums, left, right| add_pairs_256(sums, left, right),
        |from| _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast()));
    WidePairs256: WidePairs in [__m256i; 2] by _mm256_set1_epi32,
        |sums, left, right| add_pairs_256(sums, left, right);
    Quads512: UnsignedQuads in [__m512i; 4] by _mm512_set1_epi32,
        |sums, left, right| _mm512_dpbusd_epi32(sums, left, right);
    Pairs512: Pairs in [__m512i; 4] by _mm512_set1_epi32,
        |sums, left, right| add_pairs_512(sums, left, right),
        |from| _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast()));
    WidePairs512: WidePairs in [__m512i; 4] by _mm512_set1_epi32,
        |sums, left, right| add_pairs_512(sums, left, right);
}

/// The compiler would reorder integer additions and hoist loads, which spills the sums. Assembly
/// keeps each product next to its addition.
macro_rules! add_pairs {
    ($name:ident, $vector:ty, $register:ident, $features:literal) => {
        #[inline]
        #[target_feature(enable = $features)]
        fn $name(mut sums: $vector, left: $vector, right: $vector) -> $vector {
            // SAFETY: the features are on, and only registers are touched.
            unsafe {
                asm!(
                    "vpmaddwd {products}, {left}, {right}",
                    "vpaddd {sums}, {sums}, {products}",
                    sums = inout($register) sums,
                    left = in($register) left,
                    right = in($register) right,
                    products = out($register) _,
                    options(nostack, preserves_flags),
                );
            }
            sums
        }
    };
}

add_pairs!(add_pairs_256, __m256i, ymm_reg, "avx2");
add_pairs!(add_pairs_512, __m512i, zmm_reg, "avx512bw");

/// Quads by `vpmaddubsw`, which saturates unless the left terms are small. Widening its results takes
/// a multiply too, so adding two of them first is faster still.
macro_rules! small_quads {
    ($name:ident, [$vector:ty; $vectors:literal] by $splat:ident, $register:ident, $features:literal) => {
        struct $name<const ADDENDS: usize>;

        impl<const ADDENDS: usize> Dot for $name<ADDENDS> {
            const FACTORS: Factors = Factors::UnsignedQuads;
            const VECTORS: usize = $vectors;
            // Two words at a time take more registers.
            const ROWS: usize = if ADDENDS == 4 { 4 } else { TILE_ROWS };
            const ADDENDS: usize = ADDENDS;
            type Vector = $vector;

            #[inline(always)]
            unsafe fn splat(word: i32) -> $vector {
                // SAFETY: the caller guarantees the instructions.
                unsafe { $splat(word) }
            }

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn add(mut sums: $vector, left: $vector, right: $vector) -> $vector {
                // SAFETY: the features are on, and only registers and a vector of `ONES` are touched.
                unsafe {
                    asm!(
                        "vpmaddubsw {products}, {left}, {right}",
                        "vpmaddwd {products}, {products}, [{ones}]",
                        "vpaddd {sums}, {sums}, {products}",
                        sums = inout($register) sums,
                        left = in($register) left,
                        right = in($register) right,
                        ones = in(reg) &ONES,
                        products = out($register) _,
                        options(readonly, nostack, preserves_flags),
                    );
                }
                sums
            }

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn add_two(mut sums: $vector, left: [$vector; 2], right: [$vector; 2]) -> $vector {
                // SAFETY: as for `add`.
                unsafe {
                    asm!(
                        "vpmaddubsw {products}, {left}, {right}",
                        "vpmaddubsw {others}, {next_left}, {next_right}",
                        "vpaddw {products}, {products}, {others}",
                        "vpmaddwd {products}, {products}, [{ones}]",
                        "vpaddd {sums}, {sums}, {products}",
                        sums = inout($register) sums,
                        left = in($register) left[0],
                        right = in($register) right[0],
                        next_left = in($register) left[1],
                        next_right = in($register) right[1],
                        ones = in(reg) &ONES,
                        products = out($register) _,
                        others = out($register) _,
                        options(readonly, nostack, preserves_flags),
                    );
                }
                sums
            }
        }
    };
}

/// A one in each `i16`. There is no register to spare for it.
static ONES: Ones = Ones([1; 32]);

#[repr(C, align(64))]
struct Ones([i16; 32]);

small_quads!(SmallQuads256, [__m256i; 2] by _mm256_set1_epi32, ymm_reg, "avx2");
small_quads!(SmallQuads512, [__m512i; 4] by _mm512_set1_epi32, zmm_reg, "avx512bw");
