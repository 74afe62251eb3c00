//! Rearrangements that are a line or two of views and indexing.

use std::borrow::Borrow;

use crate::error::ensure;
use crate::op::function;
use crate::{Axis, Result, Tensor};

/// Repeats each of several vectors along the axes of all the others, so that together they hold the
/// coordinates of a grid. Vector `i` runs along axis `i`, as with PyTorch's `indexing="ij"`.
///
/// ```
/// use overdub::prelude::*;
///
/// let grid = overdub::ops::meshgrid([Tensor::arange(2)?, Tensor::arange(3)?])?;
/// assert_eq!(grid[0].to_vec::<i64>()?, [0, 0, 0, 1, 1, 1]);
/// assert_eq!(grid[1].to_vec::<i64>()?, [0, 1, 2, 0, 1, 2]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn meshgrid(vectors: impl IntoIterator<Item: Borrow<Tensor>>) -> Result<Vec<Tensor>> {
    let vectors: Vec<_> = vectors.into_iter().collect();
    let vectors: Vec<&Tensor> = vectors.iter().map(Borrow::borrow).collect();
    function("meshgrid", &vectors, || {
        ensure!(vectors.iter().all(|x| x.rank() == 1), Invalid, "it takes vectors");
        let shape = Vec::from_iter(vectors.iter().map(|x| x.count()));
        vectors.iter().enumerate().map(|(axis, x)| x.along(axis, &shape)).collect()
    })
}

/// More rearrangements.
impl Tensor {
    /// Moves one axis to another position, and keeps the order of the rest.
    #[track_caller]
    pub fn move_axis(&self, from: impl Axis, to: impl Axis) -> Result<Self> {
        function("move_axis", &[self], || {
            let mut axes = Vec::from_iter(0..self.rank());
            let moved = axes.remove(from.resolve(self.rank())?);
            axes.insert(to.resolve(self.rank())?, moved);
            if axes.is_sorted() { Ok(self.passed_through()) } else { self.permute(axes) }
        })
    }

    /// Turns the last two axes anticlockwise by some quarter turns, or clockwise if `turns` is negative.
    #[track_caller]
    pub fn rot90(&self, turns: i32) -> Result<Self> {
        function("rot90", &[self], || match turns.rem_euclid(4) {
            0 => self.dim(-2).map(|_| self.clone()),
            1 => self.flip(-1)?.transpose(-2, -1),
            2 => self.flip([-2, -1]),
            _ => self.flip(-2)?.transpose(-2, -1),
        })
    }

    /// All the elements as a vector, in row-major order. Unlike `flatten`, it also takes a scalar.
    pub(super) fn elements(&self) -> Result<Self> {
        self.reshape([self.count()])
    }
}
