//! Element-wise arithmetic, comparisons, conversions and copies.
//!
//! Operands are any strided views, and the output is dense. Each function is one loop over slices,
//! which the compiler vectorises for every instruction set. An operand that isn't a slice is
//! gathered into one a block at a time, so strides and broadcasts cost no further loops.

pub mod activation;
pub mod chain;
mod copy;
pub(crate) mod functions;
mod math;

pub use copy::{concat, copy};
pub use math::{Math, math};

use crate::number::{Arithmetic, precompiled};
use crate::simd::vectorized;
use crate::threads::{self, GRAIN};
use crate::{Error, Number, Result, Strided};

/// The elements that are gathered at a time: a few such blocks fit the first-level cache.
const BLOCK: usize = 1024;

/// A function of one number of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Unary {
    /// `-x`. Integers wrap.
    Neg,
    /// `|x|`. Integers wrap.
    Abs,
    /// -1, 0 or 1. The sign of NaN is 0, as in PyTorch.
    Sign,
    /// `max(x, 0)`, which keeps NaN.
    Relu,
}

/// A function of two numbers. Integers wrap on overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Binary {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a × b`.
    Mul,
    /// `a / b`, for floats only.
    Div,
    /// `aᵇ`, for floats only.
    Pow,
    /// `a / b`, rounded towards zero. An integer divisor of 0 is an error.
    Quotient,
    /// The remainder of `Quotient`, which has the sign of `a`. An integer divisor of 0 is an error.
    Rem,
    /// The larger, or NaN if either is.
    Maximum,
    /// The smaller, or NaN if either is.
    Minimum,
    /// 0 where `b ≤ 0`, and `a` elsewhere: the gradient `a` passed back through a ReLU's output `b`.
    Gate,
}

/// A comparison. Only `Ne` holds for NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compare {
    /// `a = b`.
    Eq,
    /// `a ≠ b`.
    Ne,
    /// `a < b`.
    Lt,
    /// `a ≤ b`.
    Le,
}

/// `by_blocks!(out, |a, b| apply)` calls `apply(a, b, out)` with matching slices of the operands and
/// the output, until it has covered them.
macro_rules! by_blocks {
    ($out:ident, |$($operand:ident),*| $apply:expr) => {{
        $($operand.check_len($out.len())?;)*
        let apply: &(dyn Fn($(by_blocks!(@slice $operand),)* &mut [_]) + Sync) = &$apply;
        match ($($operand.as_slice(),)*) {
            ($(Some($operand),)*) if $out.len() <= GRAIN => apply($($operand,)* $out),
            _ => in_parallel($out, &|first, out| {
                $(let mut $operand = (&$operand, Vec::new());)*
                for (start, out) in (first..).step_by(BLOCK).zip(out.chunks_mut(BLOCK)) {
                    apply($($operand.0.read(start, out.len(), &mut $operand.1),)* out);
                }
            }),
        }
        Ok(())
    }};
    (@slice $operand:ident) => { &[_] };
}

/// `map!(out, |a: T, b: T| expression)` evaluates the expression for the elements of `a` and `b`.
macro_rules! map {
    ($out:ident, |$($operand:ident: $type:ty),*| $value:expr) => {
        by_blocks!($out, |$($operand),*| |$($operand: &[$type],)* out: &mut [_]| {
            vectorized!({
                $(let $operand = &$operand[..out.len()];)*
                for (i, out) in out.iter_mut().enumerate() {
                    $(let $operand = $operand[i];)*
                    *out = $value;
                }
            })
        })
    };
}

use by_blocks;

/// Calls `task` with each part of `out` and the position that it starts at.
fn in_parallel<U: Send>(out: &mut [U], task: &(dyn Fn(usize, &mut [U]) + Sync)) {
    if out.len() <= GRAIN {
        return task(0, out);
    }
    threads::for_each(out.chunks_mut(GRAIN).enumerate(), |(index, out)| task(index * GRAIN, out));
}

precompiled!(
    /// Applies `function` to every element.
    pub fn unary<T: Number>(function: Unary, x: &Strided<'_, T>, out: &mut [T]) -> Result<()> {
        let unit = |holds: bool| if holds { T::ONE } else { T::ZERO };
        match function {
            Unary::Neg => map!(out, |x: T| x.times(T::ZERO.minus(T::ONE))),
            Unary::Abs => map!(out, |x: T| if x <= T::ZERO { T::ZERO.minus(x) } else { x }),
            Unary::Sign => map!(out, |x: T| unit(x > T::ZERO).minus(unit(x < T::ZERO))),
            Unary::Relu => map!(out, |x: T| if x < T::ZERO { T::ZERO } else { x }),
        }
    }
);

precompiled!(
    /// Applies `function` to every pair of elements.
    pub fn binary<T: Number>(
        function: Binary,
        a: &Strided<'_, T>,
        b: &Strided<'_, T>,
        out: &mut [T],
    ) -> Result<()> {
        match function {
            Binary::Add => map!(out, |a: T, b: T| a.plus(b)),
            Binary::Sub => map!(out, |a: T, b: T| a.minus(b)),
            Binary::Mul => map!(out, |a: T, b: T| a.times(b)),
            // A quotient of two `f32`s rounds the same through `f64`, and compiles to one division.
            Binary::Div if T::IS_FLOAT => {
                map!(out, |a: T, b: T| T::from_f64(a.to_f64() / b.to_f64()))
            }
            Binary::Pow if T::IS_FLOAT => {
                map!(out, |a: T, b: T| T::from_f64(a.to_f64().powf(b.to_f64())))
            }
            Binary::Div | Binary::Pow => Err(Error::Invalid(format!("{function:?} needs floats"))),
            Binary::Quotient | Binary::Rem if !T::IS_FLOAT && b.contains(T::ZERO) => {
                Err(Error::Invalid("an integer was divided by zero".into()))
            }
            Binary::Quotient => map!(out, |a: T, b: T| a.quotient(b)),
            Binary::Rem => map!(out, |a: T, b: T| a.remainder(b)),
            Binary::Maximum => map!(out, |a: T, b: T| a.larger(b)),
            Binary::Minimum => map!(out, |a: T, b: T| a.smaller(b)),
            Binary::Gate => map!(out, |a: T, b: T| if b <= T::ZERO { T::ZERO } else { a }),
        }
    }
);

precompiled!(
    /// Writes 1 where the comparison holds, and 0 elsewhere.
    pub fn compare<T: Number>(
        comparison: Compare,
        a: &Strided<'_, T>,
        b: &Strided<'_, T>,
        out: &mut [u8],
    ) -> Result<()> {
        match comparison {
            Compare::Eq => map!(out, |a: T, b: T| u8::from(a == b)),
            Compare::Ne => map!(out, |a: T, b: T| u8::from(a != b)),
            Compare::Lt => map!(out, |a: T, b: T| u8::from(a < b)),
            Compare::Le => map!(out, |a: T, b: T| u8::from(a <= b)),
        }
    }
);

precompiled!(
    /// Takes `a` where `mask` isn't zero, and `b` where it is.
    pub fn select<T: Number>(
        mask: &Strided<'_, u8>,
        a: &Strided<'_, T>,
        b: &Strided<'_, T>,
        out: &mut [T],
    ) -> Result<()> {
        map!(out, |mask: u8, a: T, b: T| if mask != 0 { a } else { b })
    }
);

/// Converts every element as Rust's `as` does: a float is truncated towards zero and saturates, NaN
/// becomes the integer 0, and an integer that doesn't fit another integer type wraps.
pub fn convert<T: Number, U: Number>(x: &Strided<'_, T>, out: &mut [U]) -> Result<()> {
    precompiled!(
        fn to<T: Number>(x: &Strided<'_, T>, index: usize, out: &mut [u8]) -> Result<()> {
            fn typed<T: Number, U: Number>(x: &Strided<'_, T>, out: &mut [u8]) -> Result<()> {
                let out: &mut [U] = bytemuck::cast_slice_mut(out);
                map!(out, |x: T| x.convert())
            }
            match index {
                _ if index == T::INDEX => copy(x, bytemuck::cast_slice_mut(out)),
                f32::INDEX => typed::<T, f32>(x, out),
                f64::INDEX => typed::<T, f64>(x, out),
                i64::INDEX => typed::<T, i64>(x, out),
                i32::INDEX => typed::<T, i32>(x, out),
                i8::INDEX => typed::<T, i8>(x, out),
                _ => typed::<T, u8>(x, out),
            }
        }
    );
    to(x, U::INDEX, bytemuck::cast_slice_mut(out))
}
