//! Sizes that may vary from one call of a compiled function to the next.
//!
//! [`Tensor::dim`](crate::Tensor::dim) gives a [`Size`]. For a real tensor that is a number. While a
//! function is being captured it may be a formula, which the graph works out anew at each call:
//!
//! ```
//! use overdub::prelude::*;
//!
//! let pairs = overdub::compile(|x: &Tensor| x.reshape((x.dim(0)? / 2, 2)));
//! assert_eq!(pairs.call(&Tensor::arange(6)?)?.shape(), [3, 2]);
//! assert_eq!(pairs.call(&Tensor::arange(10)?)?.shape(), [5, 2]);
//! assert_eq!(pairs.compilations(), 1);
//! # Ok::<(), overdub::Error>(())
//! ```

mod arguments;
mod binding;
mod guard;
mod polynomial;
mod symbols;

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Add, Div, Mul, Neg, Rem, Sub};

pub use arguments::{NewShape, Position, Shape, Span};
pub use binding::Binding;
use bytemuck::TransparentWrapper;
pub use guard::{Guard, Relation};
use smallvec::SmallVec;
pub use symbols::{Function, Origin, Part, Symbols};

use crate::Result;
use crate::context::is_tracing;
use crate::error::ensure;
use crate::layout::Dims;

/// One size for each axis. Up to five need no allocation.
pub(crate) type Sizes = SmallVec<[Size; 5]>;

/// The size of an axis, or a position along it: a whole number, or a formula in a captured function.
///
/// Arithmetic on it keeps the function valid for any size. It saturates, `/` rounds down, and dividing by
/// zero gives a size that no op accepts. A comparison, or [`get`](Self::get), makes a [`Guard`]: the
/// function is then captured again for sizes that give another answer.
#[derive(Clone, Copy, Default, TransparentWrapper)]
#[repr(transparent)]
pub struct Size(
    /// Read as an `isize`, a value from [`LEAST`] up is a plain number. A lower value identifies an
    /// entry in a table of [`Symbols`].
    usize,
);

/// The least number that a size can be.
const LEAST: isize = isize::MIN / 2;

/// What dividing by zero gives, and all arithmetic on that. Other numbers saturate just above it.
const UNDEFINED: Size = Size(LEAST as usize);

impl Size {
    /// For an op's `infer`: the size of an axis that depends on the inputs' values.
    pub const UNKNOWN: Self = Self(isize::MIN as usize);

    #[inline]
    const fn number(value: isize) -> Self {
        Self(if value <= LEAST { LEAST + 1 } else { value } as usize)
    }

    /// Returns the number, or `None` for a formula, even one whose symbols guards have since fixed.
    #[inline]
    fn as_number(self) -> Option<isize> {
        Some(self.0 as isize).filter(|&value| value >= LEAST)
    }

    /// Whether it is a formula, or [`UNKNOWN`](Self::UNKNOWN).
    #[inline]
    pub fn is_symbolic(self) -> bool {
        self.as_number().is_none()
    }

    /// Whether it is [`UNKNOWN`](Self::UNKNOWN).
    #[inline]
    pub fn is_unknown(self) -> bool {
        self.0 == Self::UNKNOWN.0
    }

    /// Returns the size as a number, if it is the same at every call. This makes no guard.
    #[inline]
    pub fn constant(self) -> Option<i64> {
        self.simplified().as_number().map(|value| value as i64)
    }

    /// Returns the size's value in the call that is being captured, which may differ in the next
    /// call. This makes no guard, so it is only for estimates, and for checks that an op's `infer`
    /// repeats at each call.
    #[inline]
    pub fn hint(self) -> i64 {
        self.as_number().unwrap_or_else(|| symbols::hint(self)) as i64
    }

    /// Returns the size as a number. A function that is being captured is then only valid for that
    /// number.
    #[track_caller]
    pub fn get(self) -> Result<usize> {
        ensure!(
            !self.is_symbolic() || is_tracing(),
            Captured,
            "a size that varies has no number outside the function that was captured"
        );
        ensure!(self.hint() >= 0, Invalid, "the size {self} is negative");
        Ok(self.pinned())
    }

    /// Returns the hint, and adds a guard that fixes the size to it. A negative size wraps to a
    /// number that is too large for any shape.
    #[inline]
    #[track_caller]
    pub(crate) fn pinned(self) -> usize {
        if self.is_symbolic() {
            guard::pin(self);
        }
        self.hint() as usize
    }

    /// Fails if a division by zero went into it.
    pub(crate) fn expect_defined(self) -> Result<()> {
        ensure!(self.0 != UNDEFINED.0, Invalid, "a size was divided by zero");
        Ok(())
    }

    /// Whether the two are the very same number or formula, whatever guards have shown.
    #[inline]
    pub fn is_identical(self, other: Self) -> bool {
        self.0 == other.0
    }

    /// Whether the two are equal at every call. This makes no guard, so `false` means that they may differ.
    #[inline]
    pub fn is(self, other: impl Into<Self>) -> bool {
        let other = other.into();
        self.0 == other.0 || (either_symbolic(self, other) && (self - other).constant() == Some(0))
    }

    /// Compares like `==`, for a check whose failure is an error. The guard that it makes doesn't
    /// prevent an export.
    #[inline]
    #[track_caller]
    pub fn must_equal(self, other: impl Into<Self>) -> bool {
        let other = other.into();
        self.0 == other.0 || (either_symbolic(self, other) && guard::require_zero(self - other))
    }

    /// The smaller of the two, without a guard.
    #[must_use]
    pub fn min(self, other: impl Into<Self>) -> Self {
        Function::Min.of(self, other.into())
    }

    /// The larger of the two, without a guard.
    #[must_use]
    pub fn max(self, other: impl Into<Self>) -> Self {
        Function::Max.of(self, other.into())
    }

    /// The quotient, rounded up.
    #[must_use]
    pub fn div_ceil(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + (divisor - 1)) / divisor
    }

    /// The size that two axes broadcast to, if they do.
    #[inline]
    #[track_caller]
    pub fn broadcast(self, other: Self) -> Option<Self> {
        match () {
            () if self.0 == other.0 || other.0 == 1 => Some(self),
            () if self.0 == 1 => Some(other),
            () if either_symbolic(self, other) => guard::broadcast(self, other),
            () => None,
        }
    }

    /// Returns the size with each symbol substituted out that guards have shown to equal a formula
    /// of others.
    #[inline]
    #[must_use]
    pub fn simplified(self) -> Self {
        if self.is_symbolic() { symbols::simplified(self) } else { self }
    }
}

#[inline]
fn either_symbolic(a: Size, b: Size) -> bool {
    a.is_symbolic() || b.is_symbolic()
}

/// Whether two shapes are equal at every call: see [`Size::is`].
#[inline]
pub fn are_same(a: &[Size], b: &[Size]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, &b)| a.is(b))
}

/// Whether two shapes are equal, for a check: see [`Size::must_equal`].
#[inline]
#[track_caller]
pub fn must_match(a: &[Size], b: &[Size]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, &b)| a.must_equal(b))
}

/// The number of elements of a shape.
pub fn product(sizes: &[Size]) -> Size {
    sizes.iter().copied().product()
}

/// Reinterprets a shape as sizes. The shape must have passed
/// [`layout::count`](crate::layout::count).
#[inline]
pub(crate) fn of_shape(shape: &[usize]) -> &[Size] {
    Size::wrap_slice(shape)
}

/// Reinterprets sizes that aren't symbolic as a shape. A negative size wraps to a number that is
/// too large for any shape.
#[inline]
pub(crate) fn as_shape(sizes: &[Size]) -> &[usize] {
    Size::peel_slice(sizes)
}

/// Returns the hint of each size, without making guards.
pub(crate) fn hints(sizes: &[Size]) -> Dims {
    sizes.iter().map(|size| size.hint() as usize).collect()
}

/// Returns each size as a number, and adds guards that fix the symbolic ones to those numbers.
#[track_caller]
pub(crate) fn pinned(sizes: &[Size]) -> Dims {
    let mut shape = Dims::new();
    for size in sizes {
        shape.push(size.pinned());
    }
    shape
}

/// The shape that two shapes broadcast to.
#[inline]
#[track_caller]
pub fn broadcast(a: &[Size], b: &[Size]) -> Result<SmallVec<[Size; 5]>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Sizes::from_slice(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        let joint = size.broadcast(other);
        ensure!(joint.is_some(), Invalid, "{a:?} and {b:?} don't broadcast");
        *size = joint.unwrap_or_default();
    }
    Ok(shape)
}

/// Replaces each of an op's sizes, for [`Op::map_sizes`](crate::op::Op::map_sizes).
pub fn replace_all(sizes: &mut [Size], replace: &mut dyn FnMut(Size) -> Size) {
    sizes.iter_mut().for_each(|size| *size = replace(*size));
}

/// Returns a copy of `shape` with `size` along `axis`.
pub(crate) fn resized(shape: &[Size], axis: usize, size: impl Into<Size>) -> Sizes {
    let mut shape = Sizes::from_slice(shape);
    shape[axis] = size.into();
    shape
}

macro_rules! conversions {
    ($($type:ty),*) => {$(
        impl From<$type> for Size {
            #[inline]
            fn from(value: $type) -> Self {
                Self::number((value as i128).clamp(isize::MIN as i128, isize::MAX as i128) as isize)
            }
        }
    )*};
}
conversions!(usize, isize, i32, i64);

macro_rules! operators {
    ($($trait:ident $method:ident |$a:ident, $b:ident| $body:expr;)*) => {$(
        impl<T: Into<Size>> $trait<T> for Size {
            type Output = Self;

            #[inline]
            fn $method(self, other: T) -> Self {
                let ($a, $b) = (self, other.into());
                $body
            }
        }
    )*};
}

operators! {
    Add add |a, b| Function::Add.of(a, b);
    Sub sub |a, b| Function::Add.of(a, -b);
    Mul mul |a, b| Function::Mul.of(a, b);
    Div div |a, b| Function::Div.of(a, b);
    Rem rem |a, b| a - a / b * b;
}

impl Neg for Size {
    type Output = Self;

    #[inline]
    fn neg(self) -> Self {
        self * -1
    }
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(0.into(), Add::add)
    }
}

impl std::iter::Product for Size {
    fn product<I: Iterator<Item = Self>>(factors: I) -> Self {
        factors.fold(1.into(), Mul::mul)
    }
}

impl<T: Into<Size> + Copy> PartialEq<T> for Size {
    #[inline]
    #[track_caller]
    fn eq(&self, other: &T) -> bool {
        let other = (*other).into();
        self.0 == other.0 || (either_symbolic(*self, other) && guard::is_zero(*self - other))
    }
}

impl Eq for Size {}

/// Each of `<`, `<=`, `>` and `>=` makes a guard only for its own answer, and not for the full
/// ordering.
impl<T: Into<Size> + Copy> PartialOrd<T> for Size {
    #[track_caller]
    fn partial_cmp(&self, other: &T) -> Option<Ordering> {
        Some(match () {
            () if self < other => Ordering::Less,
            () if self > other => Ordering::Greater,
            () => Ordering::Equal,
        })
    }

    #[track_caller]
    fn lt(&self, other: &T) -> bool {
        !guard::is_at_least(*self, (*other).into())
    }

    #[track_caller]
    fn le(&self, other: &T) -> bool {
        guard::is_at_least((*other).into(), *self)
    }

    #[track_caller]
    fn gt(&self, other: &T) -> bool {
        !guard::is_at_least((*other).into(), *self)
    }

    #[track_caller]
    fn ge(&self, other: &T) -> bool {
        guard::is_at_least(*self, (*other).into())
    }
}

/// Hashes the formula, and not its value, so that ops can be told apart without a guard.
impl Hash for Size {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// Prints the size's hint, or with `{:#}` its formula.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() { symbols::write_formula(*self, f) } else { self.hint().fmt(f) }
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.hint().fmt(f)
    }
}
