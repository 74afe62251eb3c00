//! The types that [`math!`](crate::math!) expands to. They are needed because Rust lets no crate
//! implement an operator between `Result` and a number.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::context::without_contexts;
use crate::op::{Binary, run};
use crate::{Complex, DType, Element, Error, ErrorKind, Result, Scalar, Size, Tensor};

/// A formula of tensors and numbers, written as in NumPy or PyTorch. It gives a `Result<Tensor>`.
///
/// It has `+`, `-`, `*`, `/` and parentheses. An operand is any Rust expression for a tensor, a `Result` of one, a number or
/// a [`Size`]. Tensors are borrowed. Numbers combine with each other as floats, so `1 / 6` isn't 0. A size
/// that meets a float or a division in that way is read as a plain number.
///
/// ```
/// use overdub::math;
/// use overdub::prelude::*;
///
/// // One step of Runge and Kutta's method for y' = -y.
/// let (y, h, slope) = (Tensor::ones([], DType::F64)?, 0.1, |y: &Tensor| -y);
/// let k1 = slope(&y)?;
/// let k2 = slope(&math!(y + h / 2 * k1)?)?;
/// let k3 = slope(&math!(y + h / 2 * k2)?)?;
/// let k4 = slope(&math!(y + h * k3)?)?;
/// let next = math!(y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4))?;
/// assert!((next.item::<f64>()? - f64::exp(-h)).abs() < 1e-6);
/// # Ok::<(), overdub::Error>(())
/// ```
#[macro_export]
macro_rules! math {
    ($($formula:tt)+) => { $crate::math::expand!($crate $($formula)+) };
}

pub use overdub_derive::math as expand;

/// An operand, or the result so far.
#[derive(Debug)]
pub enum Term {
    /// A number.
    Number(Scalar),
    /// A size, which may vary.
    Size(Size),
    /// A tensor, or the first error.
    Tensor(Result<Tensor>),
}

/// A value that can be an operand in `math!`.
pub trait IntoTerm {
    /// Converts the operand to a term.
    fn into_term(self) -> Term;
}

impl IntoTerm for &Tensor {
    #[track_caller]
    fn into_term(self) -> Term {
        Term::Tensor(Ok(self.passed_through()))
    }
}

impl IntoTerm for Result<Tensor> {
    fn into_term(self) -> Term {
        Term::Tensor(self)
    }
}

impl IntoTerm for Size {
    fn into_term(self) -> Term {
        Term::Size(self)
    }
}

impl IntoTerm for usize {
    fn into_term(self) -> Term {
        Term::Size(self.into())
    }
}

impl<T: Element> IntoTerm for T {
    fn into_term(self) -> Term {
        Term::Number(self.into())
    }
}

impl Term {
    /// Returns the formula's result. It is an error if the formula contains no tensor.
    #[track_caller]
    pub fn finish(self) -> Result<Tensor> {
        let Self::Tensor(result) = self else {
            return Err(
                Error::new(ErrorKind::Invalid, "it has no tensor in it").in_op("math!", &[])
            );
        };
        result
    }

    /// Converts the term to a tensor. A number or a size takes the type and the device of `like`.
    #[track_caller]
    fn beside(self, like: &Tensor) -> Result<Tensor> {
        match self {
            Self::Number(number) => like.scalar(number),
            Self::Size(size) => like.scalar_from_size(size),
            Self::Tensor(result) => result,
        }
    }

    #[track_caller]
    fn number(&self) -> Result<f64> {
        match self {
            Self::Number(number) => Ok(number.to_f64()),
            Self::Size(size) => size.get().map(|size| size as f64),
            Self::Tensor(_) => unreachable!("a tensor is combined as one"),
        }
    }

    fn is_complex_number(&self) -> bool {
        matches!(self, Self::Number(Scalar::Complex(_)))
    }

    /// Keeps a size that varies a formula, if the other term and the result are whole numbers too.
    fn combined_as_sizes(&self, op: Binary, other: &Self) -> Option<Size> {
        let [a, b] = [self, other].map(|term| match *term {
            Self::Size(size) => Some(size),
            Self::Number(Scalar::Int(number)) => Some(number.into()),
            _ => None,
        });
        let (a, b) = a.zip(b).filter(|(a, b)| a.is_symbolic() || b.is_symbolic())?;
        match op {
            Binary::Add => Some(a + b),
            Binary::Sub => Some(a - b),
            Binary::Mul => Some(a * b),
            _ => None,
        }
    }

    #[track_caller]
    fn combined(self, op: Binary, of_numbers: fn(f64, f64) -> f64, other: Self) -> Result<Self> {
        if let Some(size) = self.combined_as_sizes(op, &other) {
            return Ok(Self::Size(size));
        }
        let [a, b] = match (self, other) {
            (Self::Tensor(a), b) => a.and_then(|a| Ok([b.beside(&a)?, a])).map(|[b, a]| [a, b])?,
            (a, Self::Tensor(b)) => b.and_then(|b| Ok([a.beside(&b)?, b]))?,
            (a, b) if a.is_complex_number() || b.is_complex_number() => {
                let like = without_contexts(|| Tensor::zeros([], DType::C128))?;
                let [a, b] = [a, b].map(|term| match term {
                    Self::Number(number) => Ok(number),
                    size => size.number().map(Scalar::from),
                });
                let result = without_contexts(|| run(&op, &[&like.scalar(a?)?, &like.scalar(b?)?]));
                return Ok(Self::Number(result?.item::<Complex<f64>>()?.into()));
            }
            (a, b) => return Ok(Self::Number(of_numbers(a.number()?, b.number()?).into())),
        };
        Ok(Self::Tensor(run(&op, &[&a, &b])))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Term {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: Self) -> Self {
                self.combined(Binary::$trait, $trait::$method, other).unwrap_or_else(|error| Self::Tensor(Err(error)))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Term {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        match self {
            Self::Number(Scalar::Int(number)) => Self::Number(number.saturating_neg().into()),
            Self::Number(Scalar::Float(number)) => Self::Number((-number).into()),
            Self::Number(Scalar::Complex(number)) => Self::Number((-number).into()),
            Self::Size(size) => Self::Size(-size),
            Self::Tensor(Ok(x)) => Self::Tensor(-x),
            failed @ Self::Tensor(Err(_)) => failed,
        }
    }
}
