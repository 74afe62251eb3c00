//! AVX-512 as x86-64-v4 defines it.
//!
//! `fearless_simd`'s AVX-512 level needs Ice Lake's extensions. Those do nothing for floats, and
//! would hold Skylake and Cascade Lake servers to half of their speed.
#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};
use std::slice;

use bytemuck::pod_read_unaligned;
use fearless_simd::Avx2;

use super::token::{Token, pin};
use super::vector::{Vector, forward};
use crate::Float;

/// The proof that this CPU has AVX-512 F, BW, CD, DQ and VL.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub(super) fn detect(avx2: Avx2) -> Option<Self> {
        let is_there = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512cd")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        is_there.then_some(Self(avx2))
    }
}

/// Returns a mask of the 32-bit lanes that `slice` covers.
#[inline(always)]
fn covering<T>(slice: &[T]) -> __mmask16 {
    ((1u32 << (size_of_val(slice) / 4).min(16)) - 1) as __mmask16
}

impl Token for Avx512 {
    type Vector<T: Float> = Zmm<T>;
    const REGISTERS: usize = 32;
    type Half = Avx2;

    pin!(__m512, zmm_reg, "avx512f");

    #[inline(always)]
    fn half(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, code: impl FnOnce() -> R) -> R {
        // The second list holds `Avx2`'s features. Without them, AVX2 code wouldn't be inlined
        // here.
        #[inline]
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl")]
        #[target_feature(
            enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,fxsr,lzcnt,movbe,popcnt,xsave"
        )]
        fn entered<R>(code: impl FnOnce() -> R) -> R {
            code()
        }
        // SAFETY: this token and the one inside it prove the features.
        unsafe { entered(code) }
    }

    #[inline(always)]
    fn load_prefix<T: Float>(self, from: &[T], lanes: &mut [T]) {
        // SAFETY: the token proves the feature, and the mask covers only `from`.
        let vector = unsafe { _mm512_maskz_loadu_ps(covering(from), from.as_ptr().cast()) };
        Zmm(vector, PhantomData).store(lanes);
    }

    #[inline(always)]
    fn widen_f16(self, bytes: &[u8], lanes: &mut [f32]) {
        // SAFETY: the token proves the feature.
        Zmm(unsafe { _mm512_cvtph_ps(pod_read_unaligned(bytes)) }, PhantomData).store(lanes);
    }

    #[inline(always)]
    fn widen_u4(self, bytes: &[u8], lanes: &mut [f32]) {
        // SAFETY: the token proves the features.
        let vector = unsafe {
            let bytes = _mm_cvtsi64_si128(pod_read_unaligned(bytes));
            let levels = _mm_and_si128(
                _mm_unpacklo_epi8(bytes, _mm_srli_epi16::<4>(bytes)),
                _mm_set1_epi8(15),
            );
            _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(levels))
        };
        Zmm(vector, PhantomData).store(lanes);
    }

    #[inline(always)]
    fn store_prefix<T: Float>(self, lanes: &[T], to: &mut [T]) {
        let (vector, mask) = (Zmm::load(self, lanes).0, covering(to));
        // SAFETY: the token proves the feature, and the mask covers only `to`.
        unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr().cast(), mask, vector) }
    }
}

/// One register of `f32` or `f64`.
#[derive(Clone, Copy)]
pub(crate) struct Zmm<T>(pub(super) __m512, PhantomData<T>);

/// Evaluates the expression for `T`, in which the named vectors are `__m512` or `__m512d`.
macro_rules! by_type {
    (|$($name:ident = $vector:ident),*| $single:expr, $double:expr) => {{
        let ($($name,)*) = ($($vector.0,)*);
        // SAFETY: a `Zmm` is only made with a token, which proves the features. No memory is touched.
        unsafe {
            if const { size_of::<T>() == 4 } {
                $single
            } else {
                let ($($name,)*) = ($(_mm512_castps_pd($name),)*);
                $double
            }
        }
    }};
}

/// [`by_type`], for a result that is a vector.
macro_rules! lanewise {
    (|$($name:ident = $vector:ident),*| $single:expr, $double:expr) => {
        Zmm(by_type!(|$($name = $vector),*| $single, _mm512_castpd_ps($double)), PhantomData)
    };
}

impl<T: Float> Zmm<T> {
    /// Returns a vector with `value` in every lane. `self` only proves that the CPU has AVX-512.
    #[inline(always)]
    fn filled(self, value: T) -> Self {
        lanewise!(|_a = self| _mm512_set1_ps(bytemuck::cast(value)), _mm512_set1_pd(bytemuck::cast(value)))
    }

    #[inline(always)]
    fn compare<const HOW: i32>(self, other: Self) -> __mmask16 {
        by_type!(
            |a = self, b = other| _mm512_cmp_ps_mask::<HOW>(a, b),
            _mm512_cmp_pd_mask::<HOW>(a, b).into()
        )
    }

    /// Interleaves the lanes of both vectors, starting at lane `first` of each.
    #[inline(always)]
    fn zip(self, other: Self, first: i32) -> Self {
        lanewise!(
            |a = self, b = other| {
                let order = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                _mm512_permutex2var_ps(a, _mm512_add_epi32(order, _mm512_set1_epi32(first)), b)
            },
            {
                let order = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
                _mm512_permutex2var_pd(a, _mm512_add_epi64(order, _mm512_set1_epi64(first.into())), b)
            }
        )
    }
}

impl<T: Float> Vector<Avx512, T> for Zmm<T> {
    type Mask = __mmask16;
    const LEN: usize = 64 / size_of::<T>();

    // `bytemuck` would test each pointer for null, which makes the products' sums spill to the stack.
    #[inline(always)]
    fn load(_: Avx512, from: &[T]) -> Self {
        assert!(from.len() == Self::LEN);
        // SAFETY: the token proves the feature, and the slice has 64 bytes.
        Self(unsafe { _mm512_loadu_ps(from.as_ptr().cast()) }, PhantomData)
    }

    #[inline(always)]
    fn store(self, to: &mut [T]) {
        assert!(to.len() == Self::LEN);
        // SAFETY: the vector proves the feature, and the slice has 64 bytes, for which any bits are valid.
        unsafe { _mm512_storeu_ps(to.as_mut_ptr().cast(), self.0) }
    }

    #[inline(always)]
    fn lanes(&self) -> &[T] {
        // SAFETY: the register is `LEN` elements long, and aligned for them.
        unsafe { slice::from_raw_parts((&raw const self.0).cast(), Self::LEN) }
    }

    #[inline(always)]
    fn lanes_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and any bits are valid for it.
        unsafe { slice::from_raw_parts_mut((&raw mut self.0).cast(), Self::LEN) }
    }

    forward! {
        fn splat(_token: Avx512, value: T) -> Self =
            Self(bytemuck::Zeroable::zeroed(), PhantomData).filled(value);
        fn mul_add(self, factor: Self, term: Self) -> Self =
            lanewise!(|a = self, b = factor, c = term| _mm512_fmadd_ps(a, b, c), _mm512_fmadd_pd(a, b, c));
        fn scale_add(self, factor: T, term: Self) -> Self = self.mul_add(self.filled(factor), term);
        fn magnitudes(self) -> Self = lanewise!(|a = self| _mm512_abs_ps(a), _mm512_abs_pd(a));
        fn maximum(self, other: Self) -> Self =
            lanewise!(|a = self, b = other| _mm512_max_ps(a, b), _mm512_max_pd(a, b));
        fn interleave(self, other: Self) -> (Self, Self) =
            (self.zip(other, 0), self.zip(other, 32 / size_of::<T>() as i32));
        fn above(self, other: Self) -> __mmask16 = self.compare::<_CMP_GT_OQ>(other);
        fn at_most(self, other: Self) -> __mmask16 = self.compare::<_CMP_LE_OQ>(other);
        fn equals(self, other: Self) -> __mmask16 = self.compare::<_CMP_EQ_OQ>(other);
        fn nans(self) -> __mmask16 = self.compare::<_CMP_UNORD_Q>(self);
        fn unless(self, mask: __mmask16, other: Self) -> Self = lanewise!(
            |a = self, b = other| _mm512_mask_blend_ps(mask, a, b),
            _mm512_mask_blend_pd(mask as __mmask8, a, b)
        );
        fn has_nan(self) -> bool = self.nans() != 0;
        fn total(self) -> T =
            T::from_f64(by_type!(|a = self| _mm512_reduce_add_ps(a).into(), _mm512_reduce_add_pd(a)));
        fn largest(self) -> T =
            T::from_f64(by_type!(|a = self| _mm512_reduce_max_ps(a).into(), _mm512_reduce_max_pd(a)));
    }
}

macro_rules! operators {
    ($($trait:ident::$name:ident = $single:ident, $double:ident;)*) => {$(
        impl<T: Float> $trait for Zmm<T> {
            type Output = Self;
            forward! {
                fn $name(self, other: Self) -> Self =
                    lanewise!(|a = self, b = other| $single(a, b), $double(a, b));
            }
        }
    )*};
}

operators! {
    Add::add = _mm512_add_ps, _mm512_add_pd;
    Sub::sub = _mm512_sub_ps, _mm512_sub_pd;
    Mul::mul = _mm512_mul_ps, _mm512_mul_pd;
    Div::div = _mm512_div_ps, _mm512_div_pd;
}

impl<T: Float> Mul<T> for Zmm<T> {
    type Output = Self;
    forward!(fn mul(self, factor: T) -> Self = self * self.filled(factor););
}

impl<T: Float> Div<T> for Zmm<T> {
    type Output = Self;
    forward!(fn div(self, divisor: T) -> Self = self / self.filled(divisor););
}

impl<T: Float> AddAssign for Zmm<T> {
    forward!(fn add_assign(&mut self, other: Self) -> () = *self = *self + other;);
}

impl<T: Float> Neg for Zmm<T> {
    type Output = Self;
    forward!(fn neg(self) -> Self = self.filled(-T::ZERO) - self;);
}
