//! Arithmetic and logical operators, between tensors, numbers and the results of other operators.

use std::borrow::Cow;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Sub};

use crate::op::{Binary, Compare, Op, Unary, function, run};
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
    (logical $($trait:ident $method:ident $name:literal $op:expr),*) => {$(
        operators!(@ $trait $method [R: Operand] &Tensor, R, |a, b| logical($name, &$op, a, &*b.beside(a)?));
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
operators!(logical BitAnd bitand "and" Binary::Minimum, BitOr bitor "or" Binary::Maximum, BitXor bitxor "xor" Compare::Ne);

/// Runs `op` as a logical operator. It requires bools, since `op` means something else on numbers.
#[track_caller]
fn logical(name: &str, op: &dyn Op, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    function(name, &[a, b], || a.expect_dtype(DType::Bool).and_then(|()| run(op, &[a, b])))
}

impl Not for &Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn not(self) -> Result<Tensor> {
        Tensor::not(self)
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
