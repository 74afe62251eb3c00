//! The ways that a caller names axes.

use crate::error::ensure;
use crate::layout::Dims;
use crate::{Error, ErrorKind, Result};

/// One axis: a `usize`, or an `i32` or `isize` that counts from the end if it is negative.
pub trait Axis: sealed::Position {}

/// Some axes: an [`Axis`], an array, slice or vector of them, `..` for all, or any of those in [`Keep`].
pub trait Axes: sealed::Positions {}

/// Makes a reduction keep its axes, with size 1, like PyTorch's `keepdim`: `x.sum(Keep([2, 3]))`.
#[derive(Clone, Copy, Debug)]
pub struct Keep<A>(pub A);

mod sealed {
    use super::{Dims, Result};

    pub trait Position: Copy {
        /// Returns the axis, counted from the start, for a tensor with `rank` axes.
        fn resolve(self, rank: usize) -> Result<usize>;
    }

    pub trait Positions {
        const KEEP: bool = false;
        /// Returns the axes, counted from the start, in the order given. A repeated axis is an
        /// error.
        fn resolve_all(&self, rank: usize) -> Result<Dims>;
    }
}
use sealed::{Position, Positions};

macro_rules! positions {
    ($($type:ty),*) => {$(
        impl Axis for $type {}
        impl Position for $type {
            fn resolve(self, rank: usize) -> Result<usize> {
                resolve(self as i128, rank)
            }
        }
    )*};
}
positions!(i32, isize, usize);

fn resolve(axis: i128, rank: usize) -> Result<usize> {
    let from_start = usize::try_from(if axis < 0 { axis + rank as i128 } else { axis });
    from_start.ok().filter(|&axis| axis < rank).ok_or_else(|| {
        Error::new(ErrorKind::Invalid, format!("there is no axis {axis} among {rank} axes"))
    })
}

impl<A: Positions> Axes for A {}

impl<A: Axis> Positions for A {
    fn resolve_all(&self, rank: usize) -> Result<Dims> {
        [*self].resolve_all(rank)
    }
}

impl<A: Axis> Positions for &[A] {
    fn resolve_all(&self, rank: usize) -> Result<Dims> {
        let mut axes = Dims::new();
        for axis in *self {
            let axis = axis.resolve(rank)?;
            ensure!(!axes.contains(&axis), Invalid, "axis {axis} is named twice");
            axes.push(axis);
        }
        Ok(axes)
    }
}

impl<A: Axis, const N: usize> Positions for [A; N] {
    fn resolve_all(&self, rank: usize) -> Result<Dims> {
        (&self[..]).resolve_all(rank)
    }
}

impl<A: Axis> Positions for Vec<A> {
    fn resolve_all(&self, rank: usize) -> Result<Dims> {
        (&self[..]).resolve_all(rank)
    }
}

impl Positions for std::ops::RangeFull {
    fn resolve_all(&self, rank: usize) -> Result<Dims> {
        Ok((0..rank).collect())
    }
}

impl<A: Positions> Positions for Keep<A> {
    const KEEP: bool = true;

    fn resolve_all(&self, rank: usize) -> Result<Dims> {
        self.0.resolve_all(rank)
    }
}
