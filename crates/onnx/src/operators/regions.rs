//! Pooling regions of images into grids of one size.

use overdub_core::op::{Op, Outputs, Spec, apply, exactly};
use overdub_core::{DType, Element, Result, Tensor, ensure, ops, size};
use overdub_kernels::roi_align::{Sampling, roi_align};

use super::call::check_entries;
use super::host::{Elements, expect_floats, with_floats, written};
use super::{Call, Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("RoiAlign", 10, 3..=3, |node| align(node, false)),
    op("RoiAlign", 16, 3..=3, |node| {
        let mappings = [("half_pixel", true), ("output_half_pixel", false)];
        let is_half_pixel = node.choice("coordinate_transformation_mode", &mappings);
        align(node, is_half_pixel)
    }),
    op("MaxRoiPool", 1, 2..=2, |node| {
        let bins = node.sizes("pooled_shape", 1).and_then(|bins| bins.try_into().ok());
        if bins.is_none() {
            node.refuse("a `pooled_shape` that isn't a height and a width");
        }
        let scale = node.float_or("spatial_scale", 1.0) as f32;
        one(move |x| max_roi_pool(x, bins.unwrap_or_default(), scale))
    })
    .settings_from(1),
];

fn align(node: &mut Setup<'_>, is_half_pixel: bool) -> Kernel {
    let ratio = node.int("sampling_ratio").unwrap_or(0);
    let align = RoiAlign(Sampling {
        bins: ["output_height", "output_width"].map(|name| node.count(name).unwrap_or(1)),
        samples: usize::try_from(ratio).ok().filter(|&samples| samples > 0),
        scale: node.float_or("spatial_scale", 1.0),
        is_half_pixel,
        takes_max: node.choice("mode", &[("avg", false), ("max", true)]),
    });
    one(move |x| apply(&align, &[&x[0], &x[1], &x[2]])?.one())
}

/// The RoIAlign op. It takes images, boxes and each box's image index, and returns
/// `[boxes, channels, rows, columns]`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct RoiAlign(Sampling);

impl Op for RoiAlign {
    fn name(&self) -> &str {
        "roi_align"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let ([images, boxes, sources], [rows, columns]) = (exactly(inputs)?, self.0.bins);
        expect_floats(images)?;
        ensure!(images.rank() == 4, Invalid, "the images must be [batch, channels, height, width]");
        let fits =
            sources.rank() == 1 && size::must_match(boxes.dims(), &[sources.count(), 4.into()]);
        ensure!(fits, Invalid, "boxes of [count, 4] need indices of [count]");
        ensure!(!sources.dtype().is_float(), DType, "the indices must be integers");
        Ok(Spec::sized(&[sources.count(), images.dim(1)?, rows.into(), columns.into()], images)
            .into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let ([images, boxes, sources], [rows, columns]) = (exactly(inputs)?, self.0.bins);
        // Convolutions store images channels-last, so this seldom copies.
        let images = images.permute([0, 2, 3, 1])?;
        let shape = [0, 1, 2, 3].map(|axis| images.shape()[axis]);
        let pooled = [sources.len(), rows, columns, shape[3]];
        let sources = Elements::of(sources, DType::I64)?;
        with_floats!(images, T => written(&pooled, images.device(), |out: &mut [T]| {
            let (images, boxes) = (Elements::of(&images, T::DTYPE)?, Elements::of(boxes, T::DTYPE)?);
            Ok(roi_align(images.get()?, shape, boxes.get()?, sources.get()?, self.0, out)?)
        })?.permute([0, 3, 1, 2]))
    }
}

/// Fast R-CNN's pooling, of regions that are rounded to whole pixels. A bin outside its image is 0.
fn max_roi_pool(x: &Call<'_>, [rows, columns]: [usize; 2], scale: f32) -> Result<Tensor> {
    let fits = x[0].rank() == 4 && matches!(x[1].shape(), [_, 5]);
    ensure!(fits, Invalid, "it takes images of four axes, and regions of [count, 5]");
    let (count, channels) = (x[1].size(0)?, x[0].size(1)?);
    check_entries(count.saturating_mul(rows * columns))?;
    let zeros = x.place(&Tensor::zeros([channels], x[0].dtype())?)?;
    if count == 0 {
        return zeros.per_channel(4)?.broadcast_to([0, channels, rows, columns]);
    }

    let mut maxima = Vec::new();
    for region in x.list::<f32>(1)?.unwrap_or_default().chunks(5) {
        ensure!(region[0] >= 0.0, Invalid, "there is no image {}", region[0]);
        let image = x[0].at(0, region[0] as usize)?;
        let [left, top, right, bottom] = [1, 2, 3, 4].map(|at| (region[at] * scale).round());
        let span = |[first, last]: [f32; 2], bin: usize, bins: usize, size: usize| {
            let step = (last - first + 1.0).max(1.0) / bins as f32;
            let [start, end] = [(bin as f32 * step).floor(), ((bin + 1) as f32 * step).ceil()];
            ((first + start) as usize).min(size)..((first + end) as usize).min(size)
        };
        for bin in 0..rows * columns {
            let down = span([top, bottom], bin / columns, rows, image.size(1)?);
            let across = span([left, right], bin % columns, columns, image.size(2)?);
            maxima.push(match down.is_empty() || across.is_empty() {
                true => zeros.clone(),
                false => image.slice(1, down)?.slice(2, across)?.max([1, 2])?,
            });
        }
    }
    ops::stack(maxima, 0)?.reshape([count, rows, columns, channels])?.permute([0, 3, 1, 2])
}
