//! Resizing images, one axis at a time.

use super::PerAxis;
use super::create::{positions, table};
use super::window::{spatial_axes, total};
use crate::error::ensure;
use crate::op::function;
use crate::{Adapt, Device, Result, Tensor};

/// How values between pixels are found, for [`resize`] and [`grid_sample`](super::grid_sample).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Resize {
    /// The pixels that are read along each axis: 1, 2 or 4.
    pub(super) taps: usize,
    pub(super) aligns_corners: bool,
}

impl Resize {
    /// The value of one pixel. In [`resize`], pixel `i` takes `⌊i × old size / new size⌋`.
    pub fn nearest() -> Self {
        Self { taps: 1, aligns_corners: false }
    }

    /// Linear along each axis.
    pub fn linear() -> Self {
        Self { taps: 2, aligns_corners: false }
    }

    /// Keys's cubic with `a = -0.75` along each axis, which may overshoot.
    pub fn cubic() -> Self {
        Self { taps: 4, aligns_corners: false }
    }

    /// Whether the centres of the corner pixels mark an image's ends. By default their outer edges do.
    pub fn align_corners(self, aligns_corners: bool) -> Self {
        Self { aligns_corners, ..self }
    }

    /// How far the first tap is before the pixel at or below a position.
    pub(super) fn lead(self) -> usize {
        self.taps.saturating_sub(2) / 2
    }

    /// The weight of each tap, for a position that is `past` beyond a pixel.
    pub(super) fn weights(self, past: &Tensor) -> Result<Vec<Tensor>> {
        const A: f64 = -0.75;
        let short = (1.0 - past)?;
        let near = |d: &Tensor| (((d * (A + 2.0))? - (A + 3.0)) * d * d)? + 1;
        let far = |d: &Tensor, rest: &Tensor| (d * rest * rest)? * A;
        Ok(match self.taps {
            2 => vec![short, past.clone()],
            _ => vec![far(past, &short)?, near(past)?, near(&short)?, far(&short, past)?],
        })
    }

    fn along(self, x: &Tensor, axis: usize, new: usize) -> Result<Tensor> {
        let (old, device) = (x.shape()[axis], x.device());
        if self.taps == 1 {
            let source = |i: usize| (i as u128 * old as u128 / new as u128) as usize;
            return x.index_select(axis, &positions(new, source, device)?);
        }
        let centre = |i: usize| match (self.aligns_corners, self.taps) {
            (true, _) => i as f64 * (old - 1) as f64 / (new.max(2) - 1) as f64,
            (false, 2) => ((i as f64 + 0.5) * old as f64 / new as f64 - 0.5).max(0.0),
            (false, _) => (i as f64 + 0.5) * old as f64 / new as f64 - 0.5,
        };
        let cpu = &Device::cpu();
        let weights = self.weights(&table(new, |i| centre(i) - centre(i).floor(), cpu)?)?;
        total(weights.iter().enumerate().map(|(tap, weights)| {
            let source = |i| (centre(i).floor() + tap as f64 - self.lead() as f64) as usize;
            let values =
                x.index_select(axis, &positions(new, |i| source(i).min(old - 1), device)?)?;
            &values * weights.cast(x.dtype())?.to(device)?.along(axis, values.shape())
        }))
    }
}

/// Resizes the spatial axes of `[batch, channels, …]`, as PyTorch's `interpolate` does. Shrinking
/// doesn't blur first: [`adaptive_avg_pool`](super::adaptive_avg_pool) does.
#[track_caller]
pub fn resize(x: &Tensor, size: impl Into<PerAxis>, method: Resize) -> Result<Tensor> {
    function("resize", &[x], || {
        let is_nearest = method.taps == 1;
        ensure!(
            !(is_nearest && method.aligns_corners),
            Invalid,
            "nearest pixels have no corners to align"
        );
        if !is_nearest {
            x.expect_float()?;
        }
        let mut changed =
            spatial_axes(x, &size.into())?.filter(|&(axis, size)| size != x.shape()[axis]);
        changed
            .try_fold(x.promoted()?, |x, (axis, size)| method.along(&x, axis, size))?
            .cast(x.dtype())
    })
}
