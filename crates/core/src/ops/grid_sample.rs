//! Reading images at arbitrary positions.

use super::Resize;
use super::window::{spatial_axes, spatial_rank, total};
use crate::error::ensure;
use crate::op::function;
use crate::{DType, Result, Tensor, size};

/// What [`grid_sample`] finds outside an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outside {
    /// Zeros.
    Zeros,
    /// The nearest pixel.
    Border,
    /// The image, mirrored at its ends.
    Reflection,
}

/// Reads `x` of `[batch, channels, …]` at each point of `grid`, which is `[batch, …, axes]`.
///
/// A point's coordinates run from -1 to 1 across the image, and the last axis comes first: `(x, y)`
/// or `(x, y, z)`. A point that is NaN gives NaN. On a pixel's centre, the gradient is the slope
/// towards the next pixel. Where [`Outside::Border`] clamps a point, the gradient is 0.
#[track_caller]
pub fn grid_sample(x: &Tensor, grid: &Tensor, method: Resize, outside: Outside) -> Result<Tensor> {
    function("grid_sample", &[x, grid], || {
        let axes =
            spatial_axes(x, &vec![1; spatial_rank(&size::hints(x.dims()))?][..].into())?.count();
        x.expect_float()?;
        grid.expect_dtype(x.dtype())?;
        let (batch, channels) = (x.dims()[0], x.dims()[1]);
        let fits = grid.rank() == x.rank()
            && grid.dims()[0].must_equal(batch)
            && grid.dims()[axes + 1].must_equal(axes);
        ensure!(
            fits,
            Invalid,
            "the grid must be [{batch}, …, {axes}], with as many axes as the images"
        );
        let sizes = &grid.dims()[1..=axes];
        let points = grid.promoted()?.reshape((batch, 1, size::product(sizes), axes))?;

        let mut taps = vec![Tap::origin(&points.at(-1, 0)?)?];
        for (coordinates, &size) in
            points.unstack(-1)?.iter().rev().zip(&size::pinned(&x.dims()[2..]))
        {
            let along = Line { size, method, outside }.taps(coordinates)?;
            let pairs =
                taps.iter().flat_map(|outer| along.iter().map(|inner| outer.then(inner, size)));
            taps = pairs.collect::<Result<_>>()?;
        }
        let pixels = x.promoted()?.flatten(2)?;
        let sum = total(taps.iter().map(|Tap { index, weight, is_inside }| {
            let values =
                pixels.gather(2, &index.broadcast_to([batch, channels, index.dims()[2]])?)?;
            is_inside.select(&values, 0)? * weight
        }))?;
        sum.reshape([&[batch, channels], sizes].concat())?.cast(x.dtype())
    })
}

/// One of the pixels that each point reads.
struct Tap {
    index: Tensor,
    weight: Tensor,
    is_inside: Tensor,
}

impl Tap {
    fn origin(like: &Tensor) -> Result<Self> {
        let weight = like.scalar(1)?;
        Ok(Self { index: like.scalar(0)?.cast(DType::I64)?, is_inside: weight.ne(0)?, weight })
    }

    /// Combines this tap with a tap along the next axis, which has `size` pixels.
    fn then(&self, inner: &Self, size: usize) -> Result<Self> {
        Ok(Self {
            index: (&self.index * size as i64 + &inner.index)?,
            weight: (&self.weight * &inner.weight)?,
            is_inside: self.is_inside.minimum(&inner.is_inside)?,
        })
    }
}

/// One axis of the images.
struct Line {
    size: usize,
    method: Resize,
    outside: Outside,
}

impl Line {
    fn taps(&self, coordinates: &Tensor) -> Result<Vec<Tap>> {
        let last = (self.size - 1) as f64;
        let span = if self.method.aligns_corners { last } else { last + 1.0 };
        let position = ((coordinates * (span / 2.0))? + last / 2.0)?;
        // Cubic interpolation applies the border rule to each tap. The other methods apply it to
        // the point itself first.
        let position =
            if self.method.taps == 4 { position } else { self.brought_inside(&position)? };
        let (first, weights) = if self.method.taps == 1 {
            (position.round()?, vec![position.is_nan()?.select(&position.floor()?, 1)?])
        } else {
            let below = position.floor()?;
            let past =
                below.abs()?.eq(f64::INFINITY)?.select(&below.scalar(0)?, &position - &below)?;
            ((below - self.method.lead() as f64)?, self.method.weights(&past)?)
        };
        let tap = |(tap, weight): (usize, Tensor)| {
            let at = self.brought_inside(&(&first + tap as f64)?)?;
            let is_inside = at.ge(0)?.minimum(at.le(last))?;
            Ok(Tap { index: is_inside.select(&at, 0)?.cast(DType::I64)?, weight, is_inside })
        };
        weights.into_iter().enumerate().map(tap).collect()
    }

    fn brought_inside(&self, position: &Tensor) -> Result<Tensor> {
        let last = (self.size - 1) as f64;
        let (low, span) = if self.method.aligns_corners { (0.0, last) } else { (-0.5, last + 1.0) };
        match self.outside {
            Outside::Zeros => Ok(position.clone()),
            Outside::Reflection if span > 0.0 => {
                let from_low = (position - low)?;
                let cycles = ((&from_low / (2.0 * span))? + 0.5)?.floor()?;
                ((from_low - cycles * (2.0 * span))?.abs()? + low)?.hard_tanh(0.0, last)
            }
            _ => position.hard_tanh(0.0, last),
        }
    }
}
