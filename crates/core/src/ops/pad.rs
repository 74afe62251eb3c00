//! Extending a tensor past its edges.

use super::create::positions;
use crate::error::ensure;
use crate::op::function;
use crate::{Result, Scalar, Tensor};

/// What lies past an edge. The examples extend `a b c` by two on each side.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Padding {
    /// One value: `0 0 a b c 0 0`.
    Constant(f64),
    /// A mirror image, without the edge: `c b a b c b a`.
    Reflect,
    /// The edge: `a a a b c c c`.
    Replicate,
    /// The other end: `b c a b c a b`.
    Circular,
}

/// Pads the last axes of `x`, each by `[before, after]`. The widths are in the order of the axes,
/// which is the reverse of PyTorch's.
///
/// ```
/// use overdub::ops::{Padding, pad};
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![1, 2, 3], [3])?;
/// assert_eq!(pad(&x, [[2, 1]], Padding::Reflect)?.to_vec::<i32>()?, [3, 2, 1, 2, 3, 2]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn pad(x: &Tensor, widths: impl AsRef<[[usize; 2]]>, padding: Padding) -> Result<Tensor> {
    let widths = widths.as_ref();
    function("pad", &[x], || {
        ensure!(widths.len() <= x.rank(), Invalid, "there are widths for {} axes", widths.len());
        let axes = (x.rank() - widths.len()..).zip(widths).filter(|(_, widths)| **widths != [0, 0]);
        axes.into_iter()
            .try_fold(x.clone(), |x, (axis, &widths)| pad_axis(&x, axis, widths, padding))
    })
}

fn pad_axis(
    x: &Tensor,
    axis: usize,
    [before, after]: [usize; 2],
    padding: Padding,
) -> Result<Tensor> {
    let size = x.shape()[axis];
    let (source, widest): (fn(isize, isize) -> isize, _) = match padding {
        Padding::Constant(value) => return x.bordered(axis, [before, after], Scalar::Float(value)),
        Padding::Reflect => {
            (|at, size| (size - 1) - (size - 1 - at.abs()).abs(), size.saturating_sub(1))
        }
        Padding::Replicate => {
            (|at, size| at.clamp(0, size - 1), if size > 0 { usize::MAX } else { 0 })
        }
        Padding::Circular => (isize::rem_euclid, size),
    };
    ensure!(
        before.max(after) <= widest,
        Invalid,
        "axis {axis} is too short for {before} and {after} of {padding:?}"
    );
    let len = size.saturating_add(before).saturating_add(after);
    let source = |i: usize| source(i as isize - before as isize, size as isize) as usize;
    x.index_select(axis, &positions(len, source, x.device())?)
}
