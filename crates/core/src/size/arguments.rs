//! The ways that a caller writes shapes, positions and ranges.

use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use smallvec::{Array, SmallVec};

use super::{Size, Sizes};

/// A position along an axis: a `usize`, a [`Size`], or an `i32`, `i64` or `isize` that counts from the end
/// if it is negative.
pub trait Position: sealed::Number {}

/// A range of [`Position`]s, such as `1..`, `..length` or `-3..-1`.
pub trait Span: sealed::Ends {}

/// The sizes of a tensor: an array, slice or vector of `usize` or of [`Size`], or a tuple, which can mix them, as in
/// `(batch, length, 64)`.
pub trait Shape: sealed::List {}

/// A [`Shape`] in which one size may be -1, to be inferred from the number of elements.
pub trait NewShape: sealed::List {}

pub(crate) mod sealed {
    use super::{Size, Sizes};

    pub trait Number: Copy + Into<Size> {
        /// Whether a negative value of this type has a meaning, such as counting from the end. A
        /// negative [`Size`] is a mistake instead.
        const IS_SIGNED: bool;

        /// The position from the start, on an axis of this size.
        fn on_axis(self, size: Size) -> Size {
            let position: Size = self.into();
            if Self::IS_SIGNED && position < 0 { size + position } else { position }
        }

        /// Whether it is the -1 that stands for whatever size is left.
        fn is_free(self) -> bool {
            Self::IS_SIGNED && self.into() == -1
        }
    }

    /// Marks the element types that a `Shape` can list. `usize` is the only integer type among
    /// them, so integer literals in a shape are inferred as `usize`.
    pub trait Unsigned: Number {}

    pub trait Ends {
        /// The first position, and the one after the last, on an axis of this size.
        fn on_axis(&self, size: Size) -> [Size; 2];
    }

    pub trait List {
        /// Calls `visit` with each size, and with whether it [is free](Number::is_free).
        fn for_each(&self, visit: &mut dyn FnMut(Size, bool));

        #[inline]
        fn sizes(&self) -> Sizes {
            let mut sizes = Sizes::new();
            self.for_each(&mut |size, _| sizes.push(size));
            sizes
        }
    }
}
use sealed::{Ends, List, Number, Unsigned};

impl Unsigned for usize {}
impl Unsigned for Size {}

macro_rules! numbers {
    ($($type:ty: $is_signed:literal),*) => {$(
        impl Position for $type {}
        impl Number for $type {
            const IS_SIGNED: bool = $is_signed;
        }
    )*};
}
numbers!(usize: false, Size: false, i32: true, i64: true, isize: true);

impl<S: Ends> Span for S {}

impl Ends for RangeFull {
    fn on_axis(&self, size: Size) -> [Size; 2] {
        [0.into(), size]
    }
}

macro_rules! ranges {
    ($($range:ty),*) => {$(
        impl<P: Position> Ends for $range {
            fn on_axis(&self, size: Size) -> [Size; 2] {
                ends::<P>(self.start_bound(), self.end_bound(), size)
            }
        }
    )*};
}
ranges!(
    Range<P>,
    RangeFrom<P>,
    RangeInclusive<P>,
    RangeTo<P>,
    RangeToInclusive<P>,
    (Bound<P>, Bound<P>)
);

fn ends<P: Position>(start: Bound<&P>, end: Bound<&P>, size: Size) -> [Size; 2] {
    let start = match start {
        Bound::Included(start) => start.on_axis(size),
        Bound::Excluded(before) => before.on_axis(size) + 1,
        Bound::Unbounded => 0.into(),
    };
    let end = match end {
        Bound::Included(last) => last.on_axis(size) + 1,
        Bound::Excluded(end) => end.on_axis(size),
        Bound::Unbounded => size,
    };
    [start, end]
}

impl<L: List + ?Sized> NewShape for L {}

impl<S: Shape + ?Sized> Shape for &S {}

impl<L: List + ?Sized> List for &L {
    #[inline]
    fn for_each(&self, visit: &mut dyn FnMut(Size, bool)) {
        (**self).for_each(visit);
    }
}

macro_rules! slices {
    ($([$($unsigned:tt)*] [$($generics:tt)*] $type:ty;)*) => {$(
        impl<$($unsigned)*> Shape for $type {}

        impl<$($generics)*> List for $type {
            #[inline]
            fn for_each(&self, visit: &mut dyn FnMut(Size, bool)) {
                self.iter().for_each(|&size| visit(size.into(), size.is_free()));
            }
        }
    )*};
    (arrays of $($len:literal)*) => { slices! { $([P: Unsigned] [P: Number] [P; $len];)* } };
}

slices! {
    [P: Unsigned] [P: Number] [P];
    [P: Unsigned] [P: Number] Vec<P>;
    [P: Unsigned] [P: Number] Box<[P]>;
    [A: Array<Item: Unsigned>] [A: Array<Item: Number>] SmallVec<A>;
    // The empty array is implemented for one element type only, so `[]` needs no annotation.
    [] [] [usize; 0];
}
slices!(arrays of 1 2 3 4 5 6 7 8 9 10 11 12);

macro_rules! tuples {
    ($(($($index:tt $type:ident),+))*) => {$(
        impl<$($type: Position),+> Shape for ($($type,)+) {}

        impl<$($type: Position),+> List for ($($type,)+) {
            #[inline]
            fn for_each(&self, visit: &mut dyn FnMut(Size, bool)) {
                $(visit(self.$index.into(), self.$index.is_free());)+
            }
        }
    )*};
}

tuples! {
    (0 A)
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H)
}
