//! The ways to pass an argument to a compiled function.

use std::ops::Deref;

use overdub_core::adapt::lending;
use overdub_core::{Adapt, Result};

/// What a compiled function of `T` is called with: a `&T`, or for a tuple, a tuple of references.
///
/// So `step.call((&net, &x))` needs no clone of the model, and updates the running state of `net` itself.
pub trait Argument<T>: sealed::Lend<T> {}

impl<T, A: sealed::Lend<T>> Argument<T> for A {}

pub(super) mod sealed {
    use super::{Deref, Result};

    pub trait Lend<T> {
        /// Returns the argument as a `T` that shares its running state with the original.
        fn lend(self) -> Result<impl Deref<Target = T>>;
    }
}
use sealed::Lend;

impl<T> Lend<T> for &T {
    fn lend(self) -> Result<impl Deref<Target = T>> {
        Ok(self)
    }
}

macro_rules! tuples {
    ($(($($index:tt $type:ident),+))*) => {$(
        impl<$($type: Adapt),+> Lend<($($type,)+)> for ($(&$type,)+) {
            fn lend(self) -> Result<impl Deref<Target = ($($type,)+)>> {
                lending(|walk| Ok(Box::new(($(walk.field(&$index, self.$index)?,)+))))
            }
        }

        impl<$($type: Adapt),+> Lend<($($type,)+)> for &($(&$type,)+) {
            fn lend(self) -> Result<impl Deref<Target = ($($type,)+)>> {
                Lend::lend(*self)
            }
        }
    )*};
}

tuples! {
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}
