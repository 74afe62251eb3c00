//! Pooling to a given size. Of `new` windows on `old` pixels, window `i` runs from `⌊i × old / new⌋`
//! up to `⌈(i + 1) × old / new⌉`.

use std::ops::Range;

use super::create::positions;
use super::window::{THREE_AXES, could_be_one_picture, spatial_axes, spatial_rank};
use super::{PerAxis, Pool, avg_pool, max_pool};
use crate::error::ensure;
use crate::op::function;
use crate::{Result, Tensor, layout, size};

/// The mean of each of `size` windows along each spatial axis of `[batch, channels, …]`.
#[track_caller]
pub fn adaptive_avg_pool(x: &Tensor, size: impl Into<PerAxis>) -> Result<Tensor> {
    x.formula("adaptive_avg_pool", |x| {
        adaptive(x, &size.into(), avg_pool, |windows, axis, counts| {
            let taps = positions(windows.size(axis + 1)?, |tap| tap, x.device())?;
            let is_real =
                taps.along(axis + 1, windows.dims())?.lt(counts.along(axis, windows.dims()))?;
            let sums = is_real.select(windows, 0)?.sum(axis + 1)?;
            &sums / counts.cast(x.dtype())?.along(axis, sums.dims())
        })
    })
}

/// The largest value of each of `size` windows along each spatial axis, or NaN if it holds one. The
/// gradient goes to the first of equal values, in row-major order.
#[track_caller]
pub fn adaptive_max_pool(x: &Tensor, size: impl Into<PerAxis>) -> Result<Tensor> {
    x.formula("adaptive_max_pool", |x| {
        adaptive(x, &size.into(), max_pool, |windows, axis, _| {
            let first = windows.argmax(axis + 1)?.unsqueeze(axis + 1)?;
            windows.gather(axis + 1, &first)?.squeeze(axis + 1)
        })
    })
}

/// The mean of each channel of each image, as `[batch, channels]`. For signals, use `mean(2)`.
#[track_caller]
pub fn global_avg_pool(x: &Tensor) -> Result<Tensor> {
    function("global_avg_pool", &[x], || {
        ensure!(
            !could_be_one_picture(x.dims()),
            Invalid,
            "{THREE_AXES}, and signals take `mean(2)`"
        );
        let hints = size::hints(x.dims());
        ensure!(!hints[2.min(x.rank())..].contains(&0), Invalid, "an image can't have a size of 0");
        x.mean(Vec::from_iter((2..2 + spatial_rank(&hints)?).rev()))
    })
}

/// [`adaptive_max_pool`] of each whole image, as `[batch, channels]`. For signals, use `max(2)`.
#[track_caller]
pub fn global_max_pool(x: &Tensor) -> Result<Tensor> {
    function("global_max_pool", &[x], || {
        ensure!(
            !could_be_one_picture(x.dims()),
            Invalid,
            "{THREE_AXES}, and signals take `max(2)`"
        );
        adaptive_max_pool(x, 1)?.reshape(&x.dims()[..2])
    })
}

/// Uses `even` if the windows are all alike. Otherwise `uneven(windows, axis, counts)` reduces each
/// axis's windows, whose taps lie along the axis after it. A short window repeats its last tap.
fn adaptive(
    x: &Tensor,
    size: &PerAxis,
    even: fn(&Tensor, &Pool) -> Result<Tensor>,
    uneven: impl Fn(&Tensor, usize, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let axes: Vec<_> = spatial_axes(x, size)?.collect();
    let sizes = crate::size::pinned(&x.dims()[2..]);
    if axes.iter().all(|&(axis, new)| sizes[axis - 2].is_multiple_of(new)) {
        let windows: Vec<_> = axes.iter().rev().map(|&(axis, new)| sizes[axis - 2] / new).collect();
        return even(x, &Pool::new(&windows[..]));
    }
    axes.into_iter().try_fold(x.clone(), |x, (axis, new)| {
        let old = sizes[axis - 2];
        let window = |i: usize| -> Range<usize> {
            let edge = |i: usize| i as u128 * old as u128;
            (edge(i) / new as u128) as usize..edge(i + 1).div_ceil(new as u128) as usize
        };
        let taps = old.div_ceil(new) + 1;
        let source =
            |at: usize| (window(at / taps).start + at % taps).min(window(at / taps).end - 1);
        let sources =
            positions(layout::count(&[new, taps])?, source, x.device())?.reshape([new, taps])?;
        uneven(
            &x.index_select(axis, &sources)?,
            axis,
            &positions(new, |i| window(i).len(), x.device())?,
        )
    })
}
