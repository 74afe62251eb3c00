//! Extending a tensor past its edges.

use super::concat;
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
    /// A mirror image, with the edge: `b a a b c c b`.
    Symmetric,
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
    let size = x.dims()[axis];
    let widest = match padding {
        Padding::Constant(value) => {
            return x.bordered(axis, [before.into(), after.into()], Scalar::Float(value));
        }
        Padding::Reflect => size - 1,
        Padding::Replicate => size * i64::MAX,
        Padding::Symmetric | Padding::Circular => size,
    };
    // The slices below check this again at each call of a compiled function, so it needs no guard.
    ensure!(
        before.max(after) as i128 <= widest.hint().into(),
        Invalid,
        "axis {axis} is too short for {before} and {after} of {padding:?}"
    );
    let [head, tail] = match padding {
        Padding::Reflect => [x.slice(axis, 1..=before), x.slice(axis, size - 1 - after..size - 1)]
            .map(|part| part?.flip(axis)),
        Padding::Symmetric => {
            [x.slice(axis, ..before), x.slice(axis, size - after..)].map(|part| part?.flip(axis))
        }
        Padding::Circular => [x.slice(axis, size - before..), x.slice(axis, ..after)],
        _ => [(0, before), (-1, after)]
            .map(|(edge, width)| x.slice(axis, edge..=edge)?.repeat(axis, width)),
    };
    concat([&head?, x, &tail?], axis)
}
