//! Resizing images, one axis at a time.

use super::create::{positions, table};
use super::window::{spatial_axes, total};
use super::{PerAxis, stack};
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Op, Outputs, Spec, exactly, function, run};
use crate::{Adapt, DType, Device, Result, Size, Tensor};

/// How values between pixels are found, for [`resize`] and [`grid_sample`](super::grid_sample).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Resize {
    /// The number of pixels that are read along each axis: 1, 2 or 4.
    pub(super) taps: usize,
    pub(super) aligns_corners: bool,
}

impl Resize {
    /// Takes the value of the nearest pixel. In [`resize`], output pixel `i` takes input pixel
    /// `⌊i × old size / new size⌋`.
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

    /// Returns how many pixels the first tap lies before the pixel at or below a position.
    pub(super) fn lead(self) -> usize {
        self.taps.saturating_sub(2) / 2
    }

    /// Returns the weight of each tap, for a position that lies the fraction `past` beyond a pixel.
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
        let (old, device) = (x.size(axis)?, x.device());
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
        let source = |at: usize| {
            (centre(at % new).floor() + (at / new) as f64 - self.lead() as f64) as usize
        };
        let sources = positions(self.taps * new, |at| source(at).min(old - 1), device)?;
        let weights = stack(weights, 0)?.cast(x.dtype())?.to(device)?;
        run(&Resample { axis }, &[x, &sources.reshape([self.taps, new])?, &weights])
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
        let sizes = Vec::from_iter(spatial_axes(x, &size.into())?);
        let old = crate::size::pinned(&x.dims()[2..]);
        let factor = |&(axis, size): &(usize, usize)| {
            size.is_multiple_of(old[axis - 2]).then(|| size / old[axis - 2])
        };
        if let Some(factors) =
            sizes.iter().rev().map(factor).collect::<Option<_>>().filter(|_| is_nearest)
        {
            return run(&Enlarge { factors }, &[x]);
        }
        sizes
            .into_iter()
            .filter(|&(axis, size)| size != old[axis - 2])
            .try_fold(x.promoted()?, |x, (axis, size)| method.along(&x, axis, size))?
            .cast(x.dtype())
    })
}

/// A composite op that interpolates along one axis. It takes `x`, and then the positions that each result
/// reads and their weights, both as `[taps, new size]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Resample {
    /// The axis.
    pub axis: usize,
}

impl Resample {
    /// Makes the op for an axis.
    pub fn new(axis: usize) -> Self {
        Self { axis }
    }
}

impl Op for Resample {
    identified_by_value!();

    fn name(&self) -> &str {
        "resample"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, positions, weights] = exactly(inputs)?;
        x.expect_float()?;
        positions.expect_dtype(DType::I64)?;
        let (taps, new) = (positions.size(0)?, positions.dim(1)?);
        ensure!(
            taps > 0 && self.axis < x.rank(),
            Invalid,
            "it needs a tap, and one of the input's axes"
        );
        positions.expect("the positions", [taps.into(), new], positions)?;
        weights.expect("the weights", positions.dims(), x)?;
        let mut shape = x.dims().to_vec();
        shape[self.axis] = new;
        Ok(Spec::sized(&shape, x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x, positions, weights] = exactly(inputs)?;
        let terms = (0..positions.size(0)?).map(|tap| {
            let values = x.index_select(self.axis, &positions.at(0, tap)?)?;
            &values * weights.at(0, tap)?.along(self.axis, values.dims())
        });
        Ok(Some(total(terms)?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self::new(self.axis + 1), ..1)
    }
}

/// The op for a nearest-neighbour [`resize`] by whole factors, which repeats each pixel.
#[derive(Clone, Debug, Hash)]
#[non_exhaustive]
pub struct Enlarge {
    /// How many times each pixel is repeated along each spatial axis.
    pub factors: Vec<usize>,
}

impl Enlarge {
    /// Makes the op that enlarges each spatial axis by its factor.
    pub fn new(factors: Vec<usize>) -> Self {
        Self { factors }
    }
}

impl Op for Enlarge {
    identified_by_value!();

    fn name(&self) -> &str {
        "enlarge"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        ensure!(
            x.rank() == 2 + self.factors.len(),
            Invalid,
            "it needs a factor for each spatial axis"
        );
        let factors = [1, 1].iter().chain(&self.factors);
        let shape = x.dims().iter().zip(factors).map(|(&size, &factor)| size * factor);
        Ok(Spec::sized(&Vec::from_iter(shape), x).into())
    }

    /// Works channels-last, so that the single copy moves whole pixels, and the result has the
    /// layout that convolutions prefer.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x] = exactly(inputs)?;
        let (&[batch, channels, ref sizes @ ..], last) = (x.dims(), x.rank().saturating_sub(1))
        else {
            return Ok(None);
        };
        let framed = |sizes: &[Size]| [&[batch], sizes, &[channels]].concat();
        let axes = || sizes.iter().zip(&self.factors);
        let spaced = Vec::from_iter(axes().flat_map(|(&size, _)| [size, 1.into()]));
        let repeated = Vec::from_iter(axes().flat_map(|(&size, &factor)| [size, factor.into()]));
        let merged = Vec::from_iter(axes().map(|(&size, &factor)| size * factor));
        let pixels = x.permute(Vec::from_iter([0].into_iter().chain(2..=last).chain([1])))?;
        let y = pixels
            .reshape(framed(&spaced))?
            .broadcast_to(framed(&repeated))?
            .reshape(framed(&merged))?;
        Ok(Some(y.permute(Vec::from_iter([0, last].into_iter().chain(1..last)))?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.merged(self, ..)
    }
}
