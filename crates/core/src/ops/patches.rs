//! Rearranging images into patches or channels, and back.

use super::window::{Slide, spatial_axes, with_plain_spatial_sizes};
use super::{Conv, PerAxis, stack};
use crate::derivatives::pull_back;
use crate::error::ensure;
use crate::op::function;
use crate::{Result, Tensor, layout, size};

/// The patches that a convolution with this kernel and these options would read, from
/// `[batch, channels, …]` to `[batch, channels × taps, patches]`. Groups and flipping play no part.
#[track_caller]
pub fn unfold(x: &Tensor, kernel: impl Into<PerAxis>, options: &Conv) -> Result<Tensor> {
    function("unfold", &[x], || {
        let slides = options.motion.slides(&with_plain_spatial_sizes(x.dims()), &kernel.into())?;
        let taps = stack(Slide::all_taps(&slides, x)?, 2)?;
        let (shape, patches) = (taps.dims(), size::product(&taps.dims()[3..]));
        taps.reshape([shape[0], shape[1] * shape[2], patches])
    })
}

/// The transpose of [`unfold`]: adds patches up into images of `size`, which has one entry an axis.
#[track_caller]
pub fn fold(
    patches: &Tensor,
    size: impl AsRef<[usize]>,
    kernel: impl Into<PerAxis>,
    options: &Conv,
) -> Result<Tensor> {
    let (size, kernel) = (size.as_ref(), kernel.into());
    patches.formula("fold", |patches| {
        ensure!(patches.rank() == 3, Invalid, "patches must be [batch, channels × taps, patches]");
        let kernel = kernel.for_axes(size.len())?;
        let (taps, kernel) = (layout::count(&kernel)?, PerAxis::from(&kernel[..]));
        let leading = [patches.dims()[0], patches.dims()[1] / taps.max(1)];
        let shape = [&leading, size::of_shape(size)].concat();
        let count = options
            .motion
            .slides(&size::hints(&shape), &kernel)?
            .iter()
            .map(|slide| slide.output)
            .collect::<Vec<_>>();
        patches.expect(
            "the patches",
            (shape[0], shape[1] * taps, layout::count(&count)?),
            patches,
        )?;
        pull_back(&patches.scalar(0)?.broadcast_to(shape)?, patches, |x| unfold(x, kernel, options))
    })
}

/// The factor for each spatial axis of `x`.
fn factors(x: &Tensor, factor: &PerAxis) -> Result<Vec<usize>> {
    factor.for_axes(spatial_axes(x, factor)?.count())
}

/// Moves channels into space: each spatial axis grows by `factor`, and the channels shrink to match.
#[track_caller]
pub fn pixel_shuffle(x: &Tensor, factor: impl Into<PerAxis>) -> Result<Tensor> {
    function("pixel_shuffle", &[x], || {
        let (factors, size) = (factors(x, &factor.into())?, &x.dims()[2..]);
        let (batch, channels, block) = (x.dims()[0], x.dims()[1], layout::count(&factors)?);
        ensure!(
            (channels % block).must_equal(0),
            Invalid,
            "the channels must be a multiple of {block}"
        );
        let (cut, axes) = (
            x.reshape([&[batch, channels / block], size::of_shape(&factors), size].concat())?,
            size.len(),
        );
        let order = [0, 1].into_iter().chain((2..2 + axes).flat_map(|axis| [axis + axes, axis]));
        let grown = size.iter().zip(&factors).map(|(&size, &factor)| size * factor);
        let shape = [batch, channels / block].into_iter().chain(grown);
        cut.permute(Vec::from_iter(order))?.reshape(Vec::from_iter(shape))
    })
}

/// The inverse of [`pixel_shuffle`].
#[track_caller]
pub fn pixel_unshuffle(x: &Tensor, factor: impl Into<PerAxis>) -> Result<Tensor> {
    function("pixel_unshuffle", &[x], || {
        let (factors, size) = (factors(x, &factor.into())?, &x.dims()[2..]);
        let axes = || size.iter().zip(&factors);
        let divides = axes().all(|(&size, &factor)| (size % factor).must_equal(0));
        ensure!(divides, Invalid, "the spatial sizes must be multiples of {factors:?}");
        let (batch, channels) = (x.dims()[0], x.dims()[1]);
        let cut = [batch, channels]
            .into_iter()
            .chain(axes().flat_map(|(&size, &factor)| [size / factor, factor.into()]));
        let order = [0, 1]
            .into_iter()
            .chain([3, 2].into_iter().flat_map(|first| (first..).step_by(2).take(size.len())));
        let shape = [batch, channels * layout::count(&factors)?]
            .into_iter()
            .chain(axes().map(|(&size, &factor)| size / factor));
        x.reshape(Vec::from_iter(cut))?
            .permute(Vec::from_iter(order))?
            .reshape(Vec::from_iter(shape))
    })
}
