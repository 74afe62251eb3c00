//! Dot products of words on NEON.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Dot, DotKernel, Factors, Tile, compiled, portable};

pub(super) fn for_bytes() -> DotKernel {
    match is_aarch64_feature_detected!("dotprod") {
        true => compiled!(Quads, "neon,dotprod"),
        false => compiled!(portable::Pairs<false>),
    }
}

struct Quads;

impl Dot for Quads {
    const FACTORS: Factors = Factors::SignedQuads;
    const VECTORS: usize = 4;
    type Vector = int32x4_t;

    #[inline(always)]
    unsafe fn splat(word: i32) -> int32x4_t {
        // SAFETY: every AArch64 CPU has NEON.
        unsafe { vdupq_n_s32(word) }
    }

    /// Rust has no stable intrinsic for `sdot`.
    #[inline]
    #[target_feature(enable = "neon,dotprod")]
    unsafe fn add(mut sums: int32x4_t, left: int32x4_t, right: int32x4_t) -> int32x4_t {
        // SAFETY: the caller guarantees the instruction, and only registers are touched.
        unsafe {
            asm!(
                "sdot {sums:v}.4s, {left:v}.16b, {right:v}.16b",
                sums = inout(vreg) sums,
                left = in(vreg) left,
                right = in(vreg) right,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}
