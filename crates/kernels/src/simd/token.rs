//! What differs between instruction sets: their registers, partial and narrow loads, and a transposition.
#![cfg_attr(
    any(target_arch = "x86_64", target_arch = "aarch64"),
    expect(unsafe_code, reason = "intrinsics")
)]

use super::{Baseline, Vector};
use crate::Float;

/// The proof that this CPU has an instruction set.
pub(crate) trait Token: Copy {
    /// A vector that fills one register.
    type Vector<T: Float>: Vector<Self, T>;
    const REGISTERS: usize;
    const IS_BASELINE: bool = false;
    /// The token of an instruction set with vectors half as long, or `Self` if there is none.
    type Half: Token;

    fn half(self) -> Self::Half;

    /// Runs `code` with the instruction set's features on.
    fn enter<R>(self, code: impl FnOnce() -> R) -> R;

    /// Returns a vector as it is, but keeps the compiler from moving its arithmetic, or any load, past
    /// this point. In a loop that needs every register, hoisting one load spills the sums.
    #[inline(always)]
    fn pin<V: Copy>(self, vector: V) -> V {
        vector
    }

    /// Copies `from` to the start of `lanes`, which is one whole vector of zeros and longer than
    /// `from`.
    #[inline(always)]
    fn load_prefix<T: Float>(self, from: &[T], lanes: &mut [T]) {
        lanes[..from.len()].copy_from_slice(from);
    }

    /// Fills `to` from the start of `lanes`, which is one whole vector and longer than `to`.
    #[inline(always)]
    fn store_prefix<T: Float>(self, lanes: &[T], to: &mut [T]) {
        to.copy_from_slice(&lanes[..to.len()]);
    }

    /// Converts `f16`s, whose bytes fill one vector's worth of `lanes`.
    #[inline(always)]
    fn widen_f16(self, bytes: &[u8], lanes: &mut [f32]) {
        #[cfg(target_arch = "aarch64")]
        for (bytes, lanes) in bytes.as_chunks::<8>().0.iter().zip(lanes.as_chunks_mut().0) {
            *lanes = arm::widen_f16(*bytes);
        }
        #[cfg(not(target_arch = "aarch64"))]
        for (&bytes, lane) in bytes.as_chunks().0.iter().zip(lanes) {
            *lane = half::f16::from_ne_bytes(bytes).to_f32();
        }
    }

    /// Converts 4-bit levels, the low one of each byte first, which fill one vector's worth of `lanes`.
    #[inline(always)]
    fn widen_u4(self, bytes: &[u8], lanes: &mut [f32]) {
        for (&byte, pair) in bytes.iter().zip(lanes.as_chunks_mut().0) {
            *pair = [f32::from(byte & 15), f32::from(byte >> 4)];
        }
    }

    /// If the instruction set has a quicker way than a plain loop, returns `round(steps) + zero` for
    /// each element, with ties to even and saturated. NaN becomes 0.
    #[inline(always)]
    fn nearest_bytes(self, _steps: [f32; 32], _zero: u8) -> Option<[u8; 32]> {
        None
    }

    /// Transposes a square of this side if the instruction set has a quicker way than portable
    /// shuffles, and returns whether it did. With `FLUSH`, subnormals become zero.
    #[inline(always)]
    fn transpose_square<T: Float, const FLUSH: bool>(
        self,
        _side: usize,
        _from: &[T],
        _step: usize,
        _to: &mut [T],
        _pitch: usize,
    ) -> bool {
        false
    }
}

/// [`Token::pin`], for an x86 instruction set with these registers.
#[cfg(target_arch = "x86_64")]
macro_rules! pin {
    ($register:ty, $class:ident, $feature:literal) => {
        #[inline(always)]
        fn pin<V: Copy>(self, vector: V) -> V {
            #[inline]
            #[target_feature(enable = $feature)]
            fn pinned(mut bits: $register) -> $register {
                // SAFETY: the assembly is only a comment.
                unsafe { std::arch::asm!("/* {} */", inout($class) bits, options(nostack, preserves_flags)) };
                bits
            }
            assert!(size_of::<V>() == size_of::<$register>());
            // SAFETY: the token proves the feature, and the same bits go from `V` back to `V`.
            unsafe { std::mem::transmute_copy(&pinned(std::mem::transmute_copy(&vector))) }
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use pin;

/// The items of a [`Token`] that is one of `fearless_simd`'s, and uses its vectors.
macro_rules! from_fearless_simd {
    () => {
        type Vector<T: Float> = T::Register<Self>;
        type Half = Self;

        #[inline(always)]
        fn half(self) -> Self {
            self
        }

        #[inline(always)]
        fn enter<R>(self, code: impl FnOnce() -> R) -> R {
            fearless_simd::Simd::vectorize(self, code)
        }
    };
}

impl Token for Baseline {
    from_fearless_simd!();
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };
    const IS_BASELINE: bool = true;
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::{float32x4_t, uint16x4_t};

    /// Rust has no stable intrinsic for this.
    #[inline(always)]
    pub(super) fn widen_f16(bytes: [u8; 8]) -> [f32; 4] {
        let (halves, floats): (uint16x4_t, float32x4_t);
        halves = bytemuck::cast(bytes);
        // SAFETY: every AArch64 CPU has the instruction, and only registers are touched.
        unsafe {
            std::arch::asm!(
                "fcvtl {:v}.4s, {:v}.4h",
                lateout(vreg) floats,
                in(vreg) halves,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        bytemuck::cast(floats)
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::{bytes_of, cast, cast_slice, cast_slice_mut, pod_read_unaligned};
    use fearless_simd::Avx2;

    use super::{Float, Token};

    /// Returns a mask of the 32-bit lanes that `slice` covers.
    #[inline(always)]
    fn covering<T>(slice: &[T]) -> __m256i {
        const RAMP: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
        pod_read_unaligned(cast_slice(&RAMP[8 - (size_of_val(slice) / 4).min(8)..][..8]))
    }

    impl Token for Avx2 {
        from_fearless_simd!();
        const REGISTERS: usize = 16;

        pin!(__m256, ymm_reg, "avx");

        #[inline(always)]
        fn load_prefix<T: Float>(self, from: &[T], lanes: &mut [T]) {
            // SAFETY: the token proves the feature, and the mask covers only `from`.
            let vector = unsafe { _mm256_maskload_ps(from.as_ptr().cast(), covering(from)) };
            lanes.copy_from_slice(cast_slice(bytes_of(&vector)));
        }

        #[inline(always)]
        fn widen_f16(self, bytes: &[u8], lanes: &mut [f32]) {
            // SAFETY: the token proves the feature.
            let vector = unsafe { _mm256_cvtph_ps(pod_read_unaligned(bytes)) };
            lanes.copy_from_slice(cast_slice(bytes_of(&vector)));
        }

        #[inline(always)]
        fn widen_u4(self, bytes: &[u8], lanes: &mut [f32]) {
            // SAFETY: the token proves the features.
            let vector = unsafe {
                let shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
                let shifted =
                    _mm256_srlv_epi32(_mm256_set1_epi32(pod_read_unaligned(bytes)), shifts);
                _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(15)))
            };
            lanes.copy_from_slice(cast_slice(bytes_of(&vector)));
        }

        #[inline(always)]
        fn nearest_bytes(self, steps: [f32; 32], zero: u8) -> Option<[u8; 32]> {
            let (steps, mut whole): ([__m256; 4], [__m256i; 4]) = (cast(steps), cast([0; 32]));
            // SAFETY: the token proves the features.
            unsafe {
                // Whatever is too large to convert would become the lowest integer, as NaN does.
                for (whole, &steps) in whole.iter_mut().zip(&steps) {
                    *whole = _mm256_cvtps_epi32(_mm256_min_ps(_mm256_set1_ps(256.0), steps));
                }
                let zero = _mm256_set1_epi16(zero.into());
                let low = _mm256_add_epi16(_mm256_packs_epi32(whole[0], whole[1]), zero);
                let high = _mm256_add_epi16(_mm256_packs_epi32(whole[2], whole[3]), zero);
                let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
                Some(cast(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order)))
            }
        }

        /// Shuffles across a vector's 128-bit halves are slow, so the loads move data between
        /// halves.
        #[inline(always)]
        fn transpose_square<T: Float, const FLUSH: bool>(
            self,
            side: usize,
            from: &[T],
            step: usize,
            to: &mut [T],
            pitch: usize,
        ) -> bool {
            if size_of::<T>() != 4 || side != 8 {
                return false;
            }
            let (from, to) = (&from[..7 * step + 8], &mut to[..7 * pitch + 8]);
            let (from, to) = (from.as_ptr().cast::<f32>(), to.as_mut_ptr().cast::<f32>());
            for half in [0, 4] {
                // SAFETY: the token proves the feature, and the slices above cover the square.
                unsafe {
                    let mut pairs = [_mm256_setzero_ps(); 4];
                    for (row, pair) in pairs.iter_mut().enumerate() {
                        *pair = _mm256_loadu2_m128(
                            from.add((row + 4) * step + half),
                            from.add(row * step + half),
                        );
                        if FLUSH {
                            // `vpsignd` zeroes the lanes whose exponent is zero, and keeps the rest.
                            let bits = _mm256_castps_si256(*pair);
                            let exponents = _mm256_and_si256(bits, _mm256_set1_epi32(0xFF << 23));
                            *pair = _mm256_castsi256_ps(_mm256_sign_epi32(bits, exponents));
                        }
                    }
                    let [a, b, c, d] = pairs;
                    let low = [_mm256_unpacklo_ps(a, c), _mm256_unpacklo_ps(b, d)];
                    let high = [_mm256_unpackhi_ps(a, c), _mm256_unpackhi_ps(b, d)];
                    for (row, [even, odd]) in [(half, low), (half + 2, high)] {
                        _mm256_storeu_ps(to.add(row * pitch), _mm256_unpacklo_ps(even, odd));
                        _mm256_storeu_ps(to.add((row + 1) * pitch), _mm256_unpackhi_ps(even, odd));
                    }
                }
            }
            true
        }

        /// Stores in pieces, because a masked store takes some twenty cycles on AMD's CPUs.
        #[inline(always)]
        fn store_prefix<T: Float>(self, lanes: &[T], to: &mut [T]) {
            let [mut rest, high]: [[u32; 4]; 2] = pod_read_unaligned(cast_slice(lanes));
            let mut to: &mut [u32] = cast_slice_mut(to);
            if let Some((four, _)) = to.split_first_chunk_mut() {
                (*four, rest) = (rest, high);
                to = &mut to[4..];
            }
            match to {
                [a] => *a = rest[0],
                [a, b] => [*a, *b] = [rest[0], rest[1]],
                [a, b, c] => [*a, *b, *c] = [rest[0], rest[1], rest[2]],
                _ => {}
            }
        }
    }
}
