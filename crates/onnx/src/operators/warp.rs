//! Operators that work out where to read an image: affine grids and deformable convolutions.

use overdub_core::ops::{self, Outside, Padding, Resize};
use overdub_core::{Result, Tensor, ensure};

use super::arrange::Motion;
use super::call::{self, along};
use super::{Call, Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("AffineGrid", 20, 2..=2, affine_grid).settings_from(1),
    op("DeformConv", 19, 3..=5, |node| {
        let conv = DeformConv {
            motion: Motion::of(node),
            kernel: node.sizes("kernel_shape", 1),
            groups: node.count("group").unwrap_or(1),
            offset_groups: node.count("offset_group").unwrap_or(1),
        };
        one(move |x| conv.run(x))
    }),
];

fn affine_grid(node: &mut Setup<'_>) -> Kernel {
    let aligns_corners = node.flag("align_corners", false);
    one(move |x| {
        let size = call::sizes(&x.list(1)?.unwrap_or_default())?;
        ensure!(matches!(size.len(), 4 | 5), Invalid, "the size must have four or five entries");
        ensure!(x[0].size(0)? == size[0], Invalid, "there must be {} matrices", size[0]);
        size[2..].iter().try_for_each(|&len| call::check_entries(len))?;
        // With aligned corners, ONNX puts a lone pixel at -1, where PyTorch puts it at 0.
        let is_lone = |&len: &usize| aligns_corners && len == 1;
        let padded = size[2..].iter().map(|len| len + usize::from(is_lone(len)));
        let mut grid = ops::affine_grid(&x[0], Vec::from_iter(padded), aligns_corners)?;
        for (axis, _) in (1usize..).zip(&size[2..]).filter(|(_, len)| is_lone(len)) {
            grid = grid.slice(axis, ..1)?;
        }
        Ok(grid)
    })
}

/// A convolution whose every tap is moved by an offset, and weighted by any mask.
struct DeformConv {
    motion: Motion,
    kernel: Option<Vec<usize>>,
    groups: usize,
    /// The number of groups of channels that have their own offsets.
    offset_groups: usize,
}

impl DeformConv {
    fn run(&self, x: &Call<'_>) -> Result<Tensor> {
        let (images, weight, rank) = (x[0].promoted()?, x[1].promoted()?, x[0].rank());
        let fits = rank > 2 && weight.rank() == rank && x[2].rank() == rank;
        ensure!(fits, Invalid, "the images, the weight and the offsets need the same axes");
        let (batch, channels, filters) = (images.size(0)?, images.size(1)?, weight.size(0)?);
        let (kernel, output) = (&weight.shape()[2..], &x[2].shape()[2..]);
        let fits = self.kernel.as_ref().is_none_or(|given| given == kernel)
            && channels == weight.size(1)? * self.groups
            && filters.is_multiple_of(self.groups)
            && channels.is_multiple_of(self.offset_groups);
        ensure!(fits, Invalid, "the weight doesn't fit the images, the kernel and the groups");
        let (taps, pixels) = (kernel.iter().product::<usize>(), output.iter().product::<usize>());

        // Each group of channels with its own offsets is sampled as a separate image. A grid runs
        // from -1 to 1 across the image, and a row of zero padding makes that possible even for an
        // axis of one pixel.
        let (copies, depth) = (batch * self.offset_groups, channels / self.offset_groups);
        let images = images.reshape([&[copies, depth], &images.shape()[2..]].concat())?;
        let images = ops::pad(&images, vec![[0, 1]; rank - 2], Padding::Constant(0.0))?;
        let grid = self.grid(x, [taps, pixels])?.cast(images.dtype())?;
        let linear = Resize::linear().align_corners(true);
        let mut patches = ops::grid_sample(&images, &grid, linear, Outside::Zeros)?;
        if let Some(mask) = x.get(4) {
            let expected = [&[batch, self.offset_groups * taps], output].concat();
            ensure!(mask.shape() == expected, Invalid, "the mask must be {expected:?}");
            patches = (&patches * mask.promoted()?.reshape(call::resized(patches.shape(), 1, 1)))?;
        }

        let terms = channels / self.groups * taps;
        let product = weight
            .reshape([self.groups, filters / self.groups, terms])?
            .matmul(&patches.reshape([batch, self.groups, terms, pixels])?)?;
        let mut y = product.reshape([&[batch, filters], output].concat())?;
        if let Some(bias) = x.get(3) {
            y = (y + along(&bias.promoted()?, 1, rank))?;
        }
        y.cast(x[0].dtype())
    }

    /// Returns the position that each tap of each output pixel reads, as
    /// `[batch × offset groups, taps × pixels, 1, …, axes]`.
    fn grid(&self, x: &Call<'_>, [taps, pixels]: [usize; 2]) -> Result<Tensor> {
        let (batch, image, kernel) = (x[0].size(0)?, &x[0].shape()[2..], &x[1].shape()[2..]);
        let (axes, copies) = (image.len(), batch * self.offset_groups);
        let [strides, dilations, before, after] = self.motion.for_axes(axes)?;
        let output = Vec::from_iter((0..axes).map(|axis| {
            let reach = kernel[axis].saturating_sub(1).saturating_mul(dilations[axis]);
            let padded = image[axis] + before[axis] + after[axis];
            padded.saturating_sub(reach).div_ceil(strides[axis])
        }));
        let expected = [&[batch, self.offset_groups * taps * axes], &output[..]].concat();
        ensure!(x[2].shape() == expected, Invalid, "the offsets must be {expected:?}");
        ensure!(!image.contains(&0), Invalid, "the images are empty");

        let offsets = x[2].promoted()?.reshape([copies, taps, axes, pixels])?;
        let coordinates = (0..axes).rev().map(|axis| {
            let position = |index: usize, sizes: &[usize]| {
                (index / sizes[axis + 1..].iter().product::<usize>() % sizes[axis]) as i64
            };
            let by_tap = x.table(taps, |tap| position(tap, kernel) * dilations[axis] as i64)?;
            let by_pixel = x.table(pixels, |pixel| {
                position(pixel, &output) * strides[axis] as i64 - before[axis] as i64
            })?;
            let regular = (by_tap.unsqueeze(1)? + by_pixel)?.cast(offsets.dtype())?;
            ((offsets.at(2, axis)? + regular)? * (2.0 / image[axis] as f64))? - 1
        });
        let shape = [&[copies, taps * pixels], &vec![1; axes - 1][..], &[axes]].concat();
        ops::stack(coordinates.collect::<Result<Vec<_>>>()?, -1)?.reshape(shape)
    }
}
