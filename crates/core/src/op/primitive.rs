//! The ops that every back end must run, as one enum. A `match` on it is a table that the compiler checks.

use std::any::Any;

use super::Op;
pub use super::functions::{Binary, Compare, Extreme, Reduction, Unary};
pub use crate::ops::create::Full;
pub use crate::ops::elementwise::{Cast, Select};
pub use crate::ops::index::{Gather, Scatter};
pub use crate::ops::matmul::MatMul;
pub use crate::ops::reduce::{Locate, Reduce};
pub use crate::ops::scalar::Math;
pub use crate::ops::view::Contiguous;
pub use crate::random::keys::Uniform;

macro_rules! primitives {
    ($($op:ident),*) => {
        /// An op that every back end must run, for the element types that it supports.
        ///
        /// A few primitives also have a decomposition, which runs if the back end declines them:
        /// [`Unary::Relu`], [`Binary::Gate`], [`Reduction::Prod`], and a [`MatMul`] that promotes.
        #[derive(Clone, Copy, Debug)]
        pub enum Primitive<'a> {$(
            #[doc = concat!("[`", stringify!($op), "`].")]
            $op(&'a $op),
        )*}

        impl dyn Op {
            /// Which primitive the op is, if it is one.
            #[inline(always)]
            pub fn primitive(&self) -> Option<Primitive<'_>> {
                // The type id is fetched once, so that all the comparisons share one virtual call.
                let (op, id) = (self as &dyn Any, (self as &dyn Any).type_id());
                $(if id == std::any::TypeId::of::<$op>() {
                    return op.downcast_ref().map(Primitive::$op);
                })*
                None
            }
        }
    };
}

// The most common ops come first, since they are tested in this order.
primitives!(
    Binary, Full, Unary, Math, Compare, Select, Cast, Contiguous, MatMul, Reduce, Locate, Gather,
    Scatter, Uniform
);
