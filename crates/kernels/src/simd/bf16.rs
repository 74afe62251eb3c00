//! Products of `bf16`s, on CPUs that do two of those in the time of one in `f32`.
//!
//! A *word* is the `bf16`s of two consecutive terms of a sum, in the 32 bits of one `f32` element. So
//! the loads, broadcasts and tiles that serve `f32`s serve words too.
#![cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "assembly"))]

use super::{Isa, Simd};
use crate::Float;

/// An instruction set whose [`Simd::add_product`] takes words. `T` must be `f32`.
pub(crate) trait Words<T: Float>: Simd<T> {
    /// Rounds the elements of two vectors to nearest, with ties to even, and keeps their order.
    /// Subnormals become zero.
    fn round(self, first: Self::Vector, second: Self::Vector) -> Self::Vector;
}

/// Whether this CPU multiplies `bf16`s faster than `f32`s.
pub fn has_fast_bf16() -> bool {
    match Isa::current() {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(token) => x86::Bf16::detect(token).is_some(),
        #[cfg(feature = "simulation")]
        Isa::Wide(_) => true,
        _ => false,
    }
}

/// Runs `$body` with `$simd` bound to the current [`Words`]. It panics unless `$T` is `f32` and this
/// CPU [has them](has_fast_bf16).
macro_rules! with_words {
    ($T:ty, $simd:ident => $body:expr) => {
        match $crate::simd::Isa::current() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512(token) if const { size_of::<$T>() == 4 } => {
                let $simd = $crate::simd::bf16::x86::Bf16::detect(token).expect("the CPU has bf16");
                $body
            }
            #[cfg(feature = "simulation")]
            $crate::simd::Isa::Wide(token) if const { size_of::<$T>() == 4 } => {
                let $simd = $crate::simd::bf16::stand_in::Bf16(token);
                $body
            }
            isa => {
                // This has the body checked on every target, without compiling a copy of it.
                let _ = |$simd: $crate::simd::bf16::Absent| $body;
                unreachable!("{isa:?} has no bf16 products of this type")
            }
        }
    };
}
pub(crate) use with_words;

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid, __m512, CpuidResult};
    use std::sync::LazyLock;

    use super::{Float, Simd, Words};
    use crate::simd::Avx512;
    use crate::simd::avx512::Zmm;

    /// The proof that this CPU has AVX-512 BF16.
    #[derive(Clone, Copy)]
    pub(crate) struct Bf16(Avx512);

    impl Bf16 {
        /// On AMD's CPUs `vdpbf16ps` has the throughput of a multiply-add, and does two. Intel's run
        /// it so slowly that `f32` is faster.
        #[inline]
        pub(crate) fn detect(token: Avx512) -> Option<Self> {
            static IS_FAST: LazyLock<bool> =
                LazyLock::new(|| is_x86_feature_detected!("avx512bf16") && is_amd());
            IS_FAST.then_some(Self(token))
        }
    }

    fn is_amd() -> bool {
        #[allow(unused_unsafe, reason = "it is safe from Rust 1.94 on")]
        // SAFETY: every x86-64 CPU has `cpuid`.
        let CpuidResult { ebx, ecx, edx, .. } = unsafe { __cpuid(0) };
        bytemuck::bytes_of(&[ebx, edx, ecx]) == b"AuthenticAMD"
    }

    // These are assembly so that they can be inlined into code that only has AVX-512's usual features.
    impl<T: Float> Simd<T> for Bf16 {
        type Token = Avx512;
        type Vector = Zmm<T>;
        const REGISTERS: usize = 32;
        const TERMS: usize = 2;

        #[inline(always)]
        fn token(self) -> Avx512 {
            self.0
        }

        #[inline(always)]
        fn add_product(self, left: Zmm<T>, right: Zmm<T>, mut sums: Zmm<T>) -> Zmm<T> {
            #[inline]
            #[target_feature(enable = "avx512f")]
            unsafe fn dot(left: __m512, right: __m512, mut sums: __m512) -> __m512 {
                // SAFETY: the caller guarantees the instruction, and only registers are touched.
                unsafe {
                    asm!(
                        "vdpbf16ps {}, {}, {}",
                        inout(zmm_reg) sums,
                        in(zmm_reg) left,
                        in(zmm_reg) right,
                        options(nostack, preserves_flags),
                    );
                }
                sums
            }
            // SAFETY: `self` proves the instruction.
            sums.0 = unsafe { dot(left.0, right.0, sums.0) };
            sums
        }
    }

    impl<T: Float> Words<T> for Bf16 {
        #[inline(always)]
        fn round(self, mut first: Zmm<T>, second: Zmm<T>) -> Zmm<T> {
            #[inline]
            #[target_feature(enable = "avx512f")]
            unsafe fn convert(first: __m512, second: __m512) -> __m512 {
                let words;
                // SAFETY: the caller guarantees the instruction, and only registers are touched.
                unsafe {
                    asm!(
                        "vcvtne2ps2bf16 {}, {}, {}",
                        lateout(zmm_reg) words,
                        in(zmm_reg) second,
                        in(zmm_reg) first,
                        options(pure, nomem, nostack, preserves_flags),
                    );
                }
                words
            }
            // SAFETY: `self` proves the instruction.
            first.0 = unsafe { convert(first.0, second.0) };
            first
        }
    }
}

/// The same instructions in plain Rust, so that the tests run this logic on any CPU.
#[cfg(feature = "simulation")]
pub(crate) mod stand_in {
    use bytemuck::{cast_slice, cast_slice_mut};
    use half::bf16;

    use super::{Float, Simd, Words};
    use crate::simd::{Baseline, Vector};
    use crate::subnormal::flush;

    #[derive(Clone, Copy)]
    pub(crate) struct Bf16(pub(crate) Baseline);

    impl<T: Float> Simd<T> for Bf16 {
        type Token = Baseline;
        type Vector = T::Wide<Baseline>;
        const REGISTERS: usize = 32;
        const TERMS: usize = 2;

        fn token(self) -> Baseline {
            self.0
        }

        /// `vdpbf16ps` adds the upper pair first, and takes subnormals as zero.
        #[inline(never)]
        fn add_product(
            self,
            left: Self::Vector,
            right: Self::Vector,
            mut sums: Self::Vector,
        ) -> Self::Vector {
            let words =
                cast_slice::<_, u32>(left.lanes()).iter().zip(cast_slice::<_, u32>(right.lanes()));
            for (sum, (&left, &right)) in
                cast_slice_mut::<_, f32>(sums.lanes_mut()).iter_mut().zip(words)
            {
                for half in [[left, right].map(|word| word & !0xFFFF), [left << 16, right << 16]] {
                    let [left, right] = half.map(f32::from_bits);
                    *sum = flush(left.mul_add(right, *sum));
                }
            }
            sums
        }
    }

    impl<T: Float> Words<T> for Bf16 {
        #[inline(never)]
        fn round(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
            let mut words = first;
            let values = [first.lanes(), second.lanes()].into_iter().flat_map(cast_slice::<_, f32>);
            for (to, &value) in cast_slice_mut::<_, u16>(words.lanes_mut()).iter_mut().zip(values) {
                *to = bf16::from_f32(flush(value)).to_bits();
            }
            words
        }
    }
}

/// The [`Words`] of a CPU that has none. No value of it exists.
#[derive(Clone, Copy)]
pub(crate) enum Absent {}

impl<T: Float> Simd<T> for Absent {
    type Token = super::Baseline;
    type Vector = <super::Baseline as super::Token>::Vector<T>;
    const REGISTERS: usize = 16;

    fn token(self) -> Self::Token {
        match self {}
    }
}

impl<T: Float> Words<T> for Absent {
    fn round(self, _: Self::Vector, _: Self::Vector) -> Self::Vector {
        match self {}
    }
}
