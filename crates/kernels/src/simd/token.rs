//! What differs between instruction sets: their registers, partial loads and stores, and a transposition.
#![cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "intrinsics"))]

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

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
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

        #[inline(always)]
        fn load_prefix<T: Float>(self, from: &[T], lanes: &mut [T]) {
            // SAFETY: the token proves the feature, and the mask covers only `from`.
            let vector = unsafe { _mm256_maskload_ps(from.as_ptr().cast(), covering(from)) };
            lanes.copy_from_slice(cast_slice(bytes_of(&vector)));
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
