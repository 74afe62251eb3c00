//! Complex numbers, as a pair of parts.

use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};

/// A complex number. It is laid out as in C, NumPy and `num-complex`: the real part, and then the
/// imaginary one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

#[expect(unsafe_code, reason = "bytemuck can't derive this for a generic struct")]
// SAFETY: both fields may be all zeros.
unsafe impl<T: bytemuck::Zeroable> bytemuck::Zeroable for Complex<T> {}

#[expect(unsafe_code, reason = "bytemuck can't derive this for a generic struct")]
// SAFETY: both fields are `Pod`, and `repr(C)` puts no padding between two fields of one type.
unsafe impl<T: bytemuck::Pod> bytemuck::Pod for Complex<T> {}

impl<T> Complex<T> {
    /// The number `re + im × i`.
    #[inline(always)]
    pub const fn new(re: T, im: T) -> Self {
        Self { re, im }
    }
}

impl<T: Neg<Output = T>> Complex<T> {
    /// The conjugate, `re - im × i`.
    #[inline(always)]
    #[must_use]
    pub fn conj(self) -> Self {
        Self::new(self.re, -self.im)
    }

    #[inline(always)]
    pub(crate) fn times_minus_i(self) -> Self {
        Self::new(self.im, -self.re)
    }
}

impl<T: Neg<Output = T>> Neg for Complex<T> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self::new(-self.re, -self.im)
    }
}

impl<T: Add<Output = T>> Add for Complex<T> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self::new(self.re + other.re, self.im + other.im)
    }
}

impl<T: Sub<Output = T>> Sub for Complex<T> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self::new(self.re - other.re, self.im - other.im)
    }
}

impl<T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T>> Mul for Complex<T> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self::new(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)
    }
}

/// Prints in the form `1.5-2i`. A precision applies to both parts.
impl<T: fmt::Display> fmt::Display for Complex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match f.precision() {
            Some(decimals) => write!(f, "{:.decimals$}{:+.decimals$}i", self.re, self.im),
            None => write!(f, "{}{:+}i", self.re, self.im),
        }
    }
}
