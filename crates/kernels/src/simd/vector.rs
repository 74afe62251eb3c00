//! The arithmetic that kernels do on vectors, which `fearless_simd`'s types provide for most instruction sets.

use std::ops::{Add, AddAssign, BitOr, Div, Mul, Neg, Sub};

use fearless_simd::{Select, SimdFloat, SimdMask};

use crate::Float;

/// A SIMD vector of `T`. Making one takes a token `K`, so having one proves that the CPU has its
/// instructions.
pub(crate) trait Vector<K, T>:
    Copy
    + Add<Output = Self>
    + AddAssign
    + Sub<Output = Self>
    + Neg<Output = Self>
    + Mul<Output = Self>
    + Mul<T, Output = Self>
    + Div<Output = Self>
    + Div<T, Output = Self>
{
    /// A truth value for each lane.
    type Mask: Copy + BitOr<Output = Self::Mask>;
    const LEN: usize;

    fn splat(token: K, value: T) -> Self;
    /// Loads from a slice of exactly `LEN` elements.
    fn load(token: K, from: &[T]) -> Self;
    /// Stores to a slice of exactly `LEN` elements.
    fn store(self, to: &mut [T]);
    fn lanes(&self) -> &[T];
    fn lanes_mut(&mut self) -> &mut [T];

    /// `self × factor + term`, rounded once if the instruction set can.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// [`mul_add`](Self::mul_add), with one factor for all lanes.
    fn scale_add(self, factor: T, term: Self) -> Self;
    /// The absolute values.
    fn magnitudes(self) -> Self;
    /// Returns the larger of each pair of lanes. Where one is NaN, the result may be either.
    fn maximum(self, other: Self) -> Self;
    /// Interleaves two vectors' lanes. The first result comes from their first halves, and the
    /// second from their second halves.
    fn interleave(self, other: Self) -> (Self, Self);

    fn above(self, other: Self) -> Self::Mask;
    fn at_most(self, other: Self) -> Self::Mask;
    fn equals(self, other: Self) -> Self::Mask;
    fn nans(self) -> Self::Mask;
    /// Takes `other`'s lanes where the mask is true, and `self`'s elsewhere.
    fn unless(self, mask: Self::Mask, other: Self) -> Self;

    fn has_nan(self) -> bool;
    fn total(self) -> T;
    /// Returns the largest lane. It may ignore a NaN.
    fn largest(self) -> T;
}

macro_rules! forward {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty = $value:expr;)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            $value
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
pub(super) use forward;

impl<K: fearless_simd::Simd, T: Float, V: SimdFloat<K, Element = T>> Vector<K, T> for V {
    type Mask = V::Mask;
    const LEN: usize = V::LEN;

    forward! {
        fn splat(token: K, value: T) -> Self = V::splat(token, value);
        fn load(token: K, from: &[T]) -> Self = V::from_slice(token, from);
        fn store(self, to: &mut [T]) -> () = self.store_slice(to);
        fn lanes(&self) -> &[T] = self.as_slice();
        fn lanes_mut(&mut self) -> &mut [T] = self.as_mut_slice();
        fn mul_add(self, factor: Self, term: Self) -> Self = SimdFloat::mul_add(self, factor, term);
        fn scale_add(self, factor: T, term: Self) -> Self = SimdFloat::mul_add(self, factor, term);
        fn magnitudes(self) -> Self = self.abs();
        fn maximum(self, other: Self) -> Self = self.max(other);
        fn interleave(self, other: Self) -> (Self, Self) = V::interleave(self, other);
        fn above(self, other: Self) -> V::Mask = self.simd_gt(other);
        fn at_most(self, other: Self) -> V::Mask = self.simd_le(other);
        fn equals(self, other: Self) -> V::Mask = self.simd_eq(other);
        fn nans(self) -> V::Mask = self.is_nan();
        fn unless(self, mask: V::Mask, other: Self) -> Self = mask.select(other, self);
        fn has_nan(self) -> bool = self.is_nan().any_true();
        fn total(self) -> T = self.reduce_sum();
        fn largest(self) -> T = self.reduce_max();
    }
}
