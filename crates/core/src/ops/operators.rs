//! Arithmetic, logical and bitwise operators, between tensors, numbers and the results of other operators.

use std::borrow::Cow;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

use crate::op::{Binary, BitOperator, Bitwise, Compare, Op, Unary, function, run};
use crate::{DType, Element, Result, Size, Tensor};

/// The second operand of an element-wise op: a tensor, a reference to one, a `Result` of one, or a
/// number or [`Size`], which takes the first operand's element type and device.
pub trait Operand: sealed::Beside {}

impl<T: sealed::Beside> Operand for T {}

mod sealed {
    use super::{Cow, Result, Tensor};

    pub trait Beside {
        fn beside<'a>(self, first: &Tensor) -> Result<Cow<'a, Tensor>>
        where
            Self: 'a;
    }
}
use sealed::Beside;

macro_rules! operands {
    ($([$($generics:tt)*] $type:ty: |$value:ident, $first:pat_param| $tensor:expr;)*) => {$(
        impl<$($generics)*> Beside for $type {
            #[inline]
            #[track_caller]
            fn beside<'a>(self, $first: &Tensor) -> Result<Cow<'a, Tensor>>
            where
                Self: 'a,
            {
                let $value = self;
                Ok($tensor)
            }
        }
    )*};
}

operands! {
    [] &Tensor: |tensor, _| Cow::Borrowed(tensor);
    [] Tensor: |tensor, _| Cow::Owned(tensor);
    [] Result<Tensor>: |result, _| Cow::Owned(result?);
    [] Size: |size, first| Cow::Owned(first.scalar_from_size(size)?);
    [T: Element] T: |number, first| Cow::Owned(first.scalar(number)?);
}

macro_rules! operators {
    (arithmetic $($trait:ident $method:ident),*) => {$(
        impl<R: Operand> $trait<R> for &Tensor {
            type Output = Result<Tensor>;

            #[inline]
            #[track_caller]
            fn $method(self, other: R) -> Result<Tensor> {
                run(&Binary::$trait, &[self, &*other.beside(self)?])
            }
        }
        operators!(@ $trait $method [R: Operand] Tensor, R, |a, b| (&a).$method(b));
        operators!(@ $trait $method [] Result<Tensor>, Tensor, |a, b| a?.$method(b));
        operators!(@ $trait $method [] Result<Tensor>, &Tensor, |a, b| a?.$method(b));
        operators!(@ $trait $method [] f64, Tensor, |a, b| a.$method(&b));
        operators!(@ $trait $method [] f64, &Tensor, |a, b| b.scalar(a)?.$method(b));
    )*};
    (bits $($trait:ident $method:ident $operator:ident),*) => {$(
        operators!(@ $trait $method [R: Operand] &Tensor, R, |a, b| on_bits(BitOperator::$operator, a, &*b.beside(a)?));
        operators!(@ $trait $method [R: Operand] Tensor, R, |a, b| (&a).$method(b));
        operators!(@ $trait $method [] Result<Tensor>, Tensor, |a, b| a?.$method(b));
        operators!(@ $trait $method [] Result<Tensor>, &Tensor, |a, b| a?.$method(b));
    )*};
    (@ $trait:ident $method:ident [$($generics:tt)*] $left:ty, $right:ty, |$a:ident, $b:ident| $body:expr) => {
        impl<$($generics)*> $trait<$right> for $left {
            type Output = Result<Tensor>;

            #[inline]
            #[track_caller]
            fn $method(self, $b: $right) -> Result<Tensor> {
                let $a = self;
                $body
            }
        }
    };
}
operators!(arithmetic Add add, Sub sub, Mul mul, Div div);
operators!(bits BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight);

/// Applies an operator to two masks, or to the bits of integers.
#[track_caller]
fn on_bits(operator: BitOperator, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let logical = |name, op: &dyn Op| function(name, &[a, b], || run(op, &[a, b]));
    match (operator, a.dtype()) {
        (BitOperator::And, DType::Bool) => logical("and", &Binary::Minimum),
        (BitOperator::Or, DType::Bool) => logical("or", &Binary::Maximum),
        (BitOperator::Xor, DType::Bool) => logical("xor", &Compare::Ne),
        _ => run(&Bitwise { operator }, &[a, b]),
    }
}

/// The opposite of each bool, or of each bit of an integer.
impl Not for &Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn not(self) -> Result<Tensor> {
        match self.dtype() {
            DType::U8 => self.scalar(u8::MAX)? - self,
            dtype if dtype.is_integer() => self.scalar(-1)? - self,
            _ => Tensor::not(self),
        }
    }
}

impl Not for Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn not(self) -> Result<Tensor> {
        !&self
    }
}

impl Neg for &Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn neg(self) -> Result<Tensor> {
        run(&Unary::Neg, &[self])
    }
}

impl Neg for Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn neg(self) -> Result<Tensor> {
        -&self
    }
}
