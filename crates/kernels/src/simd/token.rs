//! What needs an instruction set's own intrinsics: partial loads and stores, and a transposition.
#![cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "intrinsics"))]

use super::Baseline;
use crate::Float;

/// What an instruction set adds to `fearless_simd`'s token.
pub(crate) trait Token: fearless_simd::Simd {
    const REGISTERS: usize;
    /// One with vectors half as long, or else this one.
    type Half: Token;

    fn half(self) -> Self::Half;

    /// Copies `from` to the start of `lanes`, which is one whole vector of zeros, and longer.
    #[inline(always)]
    fn load_prefix<T: Float>(self, from: &[T], lanes: &mut [T]) {
        lanes[..from.len()].copy_from_slice(from);
    }

    /// Fills `to` from the start of `lanes`, which is one whole vector, and longer.
    #[inline(always)]
    fn store_prefix<T: Float>(self, lanes: &[T], to: &mut [T]) {
        to.copy_from_slice(&lanes[..to.len()]);
    }

    /// Transposes a square of this side, if there is a quicker way than by portable shuffles.
    #[inline(always)]
    fn transpose_square<T: Float>(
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

impl Token for Baseline {
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };
    type Half = Self;

    #[inline(always)]
    fn half(self) -> Self {
        self
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
    use fearless_simd::{Avx2, Avx512};

    use super::{Float, Token};

    /// The 32-bit lanes that `slice` covers, up to `most`.
    #[inline(always)]
    fn words<T>(slice: &[T], most: usize) -> usize {
        (size_of_val(slice) / 4).min(most)
    }

    #[inline(always)]
    fn avx512_mask<T>(slice: &[T]) -> __mmask16 {
        ((1u32 << words(slice, 16)) - 1) as __mmask16
    }

    #[inline(always)]
    fn avx2_mask<T>(slice: &[T]) -> __m256i {
        const RAMP: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
        pod_read_unaligned(cast_slice(&RAMP[8 - words(slice, 8)..][..8]))
    }

    impl Token for Avx512 {
        const REGISTERS: usize = 32;
        type Half = Avx2;

        #[inline(always)]
        fn half(self) -> Avx2 {
            fearless_simd::Level::Avx512(self).as_avx2().expect("AVX-512 includes AVX2")
        }

        #[inline(always)]
        fn load_prefix<T: Float>(self, from: &[T], lanes: &mut [T]) {
            // SAFETY: the token proves the feature, and the mask covers only `from`.
            let vector = unsafe { _mm512_maskz_loadu_ps(avx512_mask(from), from.as_ptr().cast()) };
            lanes.copy_from_slice(cast_slice(bytes_of(&vector)));
        }

        #[inline(always)]
        fn store_prefix<T: Float>(self, lanes: &[T], to: &mut [T]) {
            let (vector, mask) = (pod_read_unaligned(cast_slice(lanes)), avx512_mask(to));
            // SAFETY: the token proves the feature, and the mask covers only `to`.
            unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr().cast(), mask, vector) }
        }
    }

    impl Token for Avx2 {
        const REGISTERS: usize = 16;
        type Half = Self;

        #[inline(always)]
        fn half(self) -> Self {
            self
        }

        #[inline(always)]
        fn load_prefix<T: Float>(self, from: &[T], lanes: &mut [T]) {
            // SAFETY: the token proves the feature, and the mask covers only `from`.
            let vector = unsafe { _mm256_maskload_ps(from.as_ptr().cast(), avx2_mask(from)) };
            lanes.copy_from_slice(cast_slice(bytes_of(&vector)));
        }

        /// Shuffles across a vector's halves are slow, so the loads do that part.
        #[inline(always)]
        fn transpose_square<T: Float>(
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

        /// In pieces, because a masked store takes some twenty cycles on AMD's CPUs.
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
