//! The element types that kernels work on, and how generic entry points stay precompiled.

use std::fmt::Debug;
use std::ops::{Add, Mul, Rem, Sub};

use fearless_simd::{Simd, SimdFloat, SimdFloatElement, f32x16, f64x8};

use crate::elementwise::functions::{cos, erf, exp, sin, tanh};

/// An element type: `f32`, `f64`, `i64`, `i32`, `u8` or `i8`. Booleans are `u8`s that hold 0 or 1.
pub trait Number: Arithmetic {}

/// A floating-point element type: `f32` or `f64`.
pub trait Float: Number + Real {}

pub(crate) use sealed::{Arithmetic, Real};

mod sealed {
    use super::*;

    /// Scalar arithmetic in which integers wrap, and conversions act as `as` does.
    pub trait Arithmetic: bytemuck::Pod + PartialOrd + Debug + Send + Sync {
        /// The position of this type in the tables of `precompiled!`.
        const INDEX: usize;
        const IS_FLOAT: bool = Self::INDEX < 2;
        const ZERO: Self;
        const ONE: Self;
        const LOWEST: Self;
        const HIGHEST: Self;
        fn plus(self, other: Self) -> Self;
        fn minus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
        /// Divides, rounding towards zero. Here and in `remainder`, an integer `other` must not be
        /// 0.
        fn quotient(self, other: Self) -> Self;
        fn remainder(self, other: Self) -> Self;
        fn from_f64(value: f64) -> Self;
        fn from_i64(value: i64) -> Self;
        fn to_f64(self) -> f64;
        fn convert<U: Arithmetic>(self) -> U;

        #[inline(always)]
        #[expect(clippy::eq_op, reason = "only a NaN differs from itself")]
        fn is_unordered(self) -> bool {
            self != self
        }

        /// The larger of the two, or NaN if either is.
        #[inline(always)]
        fn larger(self, other: Self) -> Self {
            self.unless_unordered(if self > other { self } else { other })
        }

        /// The smaller of the two, or NaN if either is.
        #[inline(always)]
        fn smaller(self, other: Self) -> Self {
            self.unless_unordered(if self < other { self } else { other })
        }

        /// Returns `value`, or NaN if `self` is. It sets bits, since a choice would make an update in
        /// place a masked store, which is very slow on AMD's CPUs.
        fn unless_unordered(self, value: Self) -> Self;
    }

    /// What only floats have: SIMD vectors and the elementary functions.
    pub trait Real: SimdFloatElement + std::ops::Neg<Output = Self> {
        /// A vector that fills one register of an instruction set.
        type Register<S: Simd>: SimdFloat<S, Element = Self>;
        /// A vector of 512 bits, however many registers that takes.
        type Wide<S: Simd>: SimdFloat<S, Element = Self>;
        const SMALLEST_NORMAL: Self;
        /// The distance from 1 to the next number.
        const EPSILON: Self;
        fn magnitude(self) -> Self;
        fn square_root(self) -> Self;
        fn exponential(self) -> Self;
        /// Returns the sine. It and `cosine` accept magnitudes up to
        /// [`MAX_ANGLE`](crate::elementwise::functions::MAX_ANGLE).
        fn sine(self) -> Self;
        fn cosine(self) -> Self;
        fn hyperbolic_tangent(self) -> Self;
        fn error_function(self) -> Self;
    }
}

macro_rules! number {
    ($type:ty, $bits:ty, $index:literal, $from:ident, [$lowest:ident, $highest:ident], $ops:tt) => {
        impl Number for $type {}
        impl Arithmetic for $type {
            const INDEX: usize = $index;
            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;
            const LOWEST: Self = Self::$lowest;
            const HIGHEST: Self = Self::$highest;
            number!(@arithmetic $ops);
            #[inline(always)]
            fn unless_unordered(self, value: Self) -> Self {
                bytemuck::cast(bytemuck::cast::<_, $bits>(value) | -<$bits>::from(self.is_unordered()))
            }
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn from_i64(value: i64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
            #[inline(always)]
            fn convert<U: Arithmetic>(self) -> U {
                U::$from(self as _)
            }
        }
    };
    (@arithmetic [$($name:ident = $function:expr),*]) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            let function: fn(Self, Self) -> Self = $function;
            function(self, other)
        }
    )*};
}

macro_rules! integer {
    ($type:ty, $bits:ty, $index:literal) => {
        number!(
            $type,
            $bits,
            $index,
            from_i64,
            [MIN, MAX],
            [
                plus = Self::wrapping_add,
                minus = Self::wrapping_sub,
                times = Self::wrapping_mul,
                quotient = Self::wrapping_div,
                remainder = Self::wrapping_rem
            ]
        );
    };
}

macro_rules! float {
    ($type:ty, $bits:ty, $index:literal, $native:ident, $wide:ident, [$($name:ident = $function:path),*]) => {
        number!(
            $type,
            $bits,
            $index,
            from_f64,
            [NEG_INFINITY, INFINITY],
            [plus = Add::add, minus = Sub::sub, times = Mul::mul, quotient = |a, b| (a / b).trunc(), remainder = Rem::rem]
        );
        impl Float for $type {}
        impl Real for $type {
            type Register<S: Simd> = S::$native;
            type Wide<S: Simd> = $wide<S>;
            const SMALLEST_NORMAL: Self = <$type>::MIN_POSITIVE;
            const EPSILON: Self = <$type>::EPSILON;
            $(
                #[inline(always)]
                fn $name(self) -> Self {
                    $function(self)
                }
            )*
        }
    };
}

float!(
    f32,
    i32,
    0,
    f32s,
    f32x16,
    [
        magnitude = f32::abs,
        square_root = f32::sqrt,
        exponential = exp,
        sine = sin,
        cosine = cos,
        hyperbolic_tangent = tanh,
        error_function = erf
    ]
);
float!(
    f64,
    i64,
    1,
    f64s,
    f64x8,
    [
        magnitude = f64::abs,
        square_root = f64::sqrt,
        exponential = f64::exp,
        sine = f64::sin,
        cosine = f64::cos,
        hyperbolic_tangent = f64::tanh,
        error_function = libm::erf
    ]
);
integer!(i64, i64, 2);
integer!(i32, i32, 3);
integer!(u8, i8, 4);
integer!(i8, i8, 5);

/// Defines a generic entry point whose body is compiled here, once for each element type.
///
/// A generic function is otherwise compiled in its caller's crate, at the caller's optimisation
/// level, which would leave the kernels of a debug build unoptimised. The body's instances are kept
/// in a static table, and all that the caller compiles is the look-up. The few unit tests do without
/// the table, which would have them build every kernel again.
macro_rules! precompiled {
    (
        $(#[$meta:meta])*
        $vis:vis fn $name:ident<T: $bound:ident>($($arg:ident: $type:ty),* $(,)?) -> $result:ty $body:block
    ) => {
        $(#[$meta])*
        $vis fn $name<T: $bound>($($arg: $type),*) -> $result {
            fn body<T: $bound>($($arg: $type),*) -> $result $body
            #[cfg(test)]
            let instance = body::<T>;
            #[cfg(not(test))]
            let instance = {
                static INSTANCES: &[&(dyn std::any::Any + Sync)] =
                    precompiled!(@each $bound, body, fn($($type),*) -> $result);
                let instance: &dyn std::any::Any = INSTANCES[T::INDEX];
                let instance = instance.downcast_ref::<fn($($type),*) -> $result>();
                instance.expect("the table is in the order of `INDEX`")
            };
            instance($($arg),*)
        }
    };
    (@each Float, $($rest:tt)*) => { precompiled!(@table [f32, f64], $($rest)*) };
    (@each Number, $($rest:tt)*) => { precompiled!(@table [f32, f64, i64, i32, u8, i8], $($rest)*) };
    (@table [$($element:ty),*], $body:ident, $signature:ty) => {
        &[$({
            type T = $element;
            &($body::<T> as $signature)
        }),*]
    };
}
pub(crate) use precompiled;
