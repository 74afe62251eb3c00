//! Operators that put elements at positions which follow from indices or from sizes.

use overdub_core::ops::{self, Conv, Padding};
use overdub_core::{Adapt, DType, Result, Size, Tensor, ensure};

use super::call::{self, along, listed_axes};
use super::{Kernel, Operator, Setup, one, op, standard};

pub(super) const OPERATORS: &[Operator] = &[
    op("OneHot", 9, 3..=3, one_hot).settings_from(1),
    op("Hardmax", 1, 1..=1, hardmax),
    op("EyeLike", 9, 1..=1, eye_like),
    op("CenterCropPad", 18, 2..=2, center_crop_pad).settings_from(1),
    op("ReverseSequence", 10, 2..=2, reverse_sequence),
    op("Scatter", 9, 3..=3, |node| standard("ScatterElements", node)),
    op("TensorScatter", 24, 2..=3, |node| {
        let axis = node.int("axis").unwrap_or(-2);
        let is_circular = node.choice("mode", &[("linear", false), ("circular", true)]);
        one(move |x| {
            let axis = call::axis(axis, x[0].rank())?;
            ensure!(axis > 0, Invalid, "the first axis is the batch");
            let starts = x.place(&Tensor::zeros([x[0].size(0)?], DType::I64)?)?;
            overwrite(&x[0], axis, x.get(2).unwrap_or(&starts), &x[1], is_circular)
        })
    }),
    op("Col2Im", 18, 3..=3, col2im).settings_from(1),
    op("MaxUnpool", 9, 2..=3, max_unpool).settings_from(2),
];

/// Returns `0..len` along `axis` of a tensor of this rank, on the device of `like`. It broadcasts
/// along the other axes.
pub(super) fn positions(
    like: &Tensor,
    len: impl Into<Size>,
    axis: usize,
    rank: usize,
) -> Result<Tensor> {
    along(&Tensor::arange(len)?.to(like.device())?, axis, rank)
}

fn one_hot(node: &mut Setup<'_>) -> Kernel {
    let axis = node.int("axis").unwrap_or(-1);
    one(move |x| {
        let axis = call::axis(axis, x[0].rank() + 1)?;
        let depth = call::sizes(&[x.scalar::<f64>(1)?.unwrap_or_default() as i64])?[0];
        ensure!(x[2].shape() == [2], Invalid, "the values must be one for off and one for on");
        let indices = x[0].cast(DType::I64)?.unsqueeze(axis)?;
        let indices = indices.lt(0)?.select(&(&indices + depth as i64)?, &indices)?;
        let is_on = indices.eq(positions(&x[0], depth, axis, indices.rank()))?;
        is_on.select(&x[2].at(0, 1)?, x[2].at(0, 0))
    })
}

/// Before opset 13, `Hardmax` runs over all the axes from `axis` on.
fn hardmax(node: &mut Setup<'_>) -> Kernel {
    let flattens = node.opset < 13;
    let axis = node.int("axis").unwrap_or(if flattens { 1 } else { -1 });
    one(move |x| {
        let axis = call::axis(axis, x[0].rank())?;
        if x[0].is_empty() {
            return Ok(x[0].clone());
        }
        let scores = if flattens { x[0].flatten(axis)? } else { x[0].clone() };
        let winners = scores.argmax(axis)?.unsqueeze(axis)?;
        let wins = winners.eq(positions(&x[0], scores.size(axis)?, axis, scores.rank()))?;
        wins.cast(x[0].dtype())?.reshape(x[0].shape())
    })
}

fn eye_like(node: &mut Setup<'_>) -> Kernel {
    let (dtype, diagonal) =
        (node.int("dtype").map(|code| node.dtype(code)), node.int("k").unwrap_or(0));
    one(move |x| {
        ensure!(x[0].rank() == 2, Invalid, "it takes a matrix");
        let offsets =
            (Tensor::arange(x[0].size(1)?)? - Tensor::arange(x[0].size(0)?)?.unsqueeze(1))?;
        x.place(&offsets.eq(diagonal)?.cast(dtype.unwrap_or(x[0].dtype()))?)
    })
}

/// If a size changes by an odd amount, the extra element is cut from the end, or added there.
fn center_crop_pad(node: &mut Setup<'_>) -> Kernel {
    let axes = node.ints("axes");
    one(move |x| {
        let (rank, sizes) = (x[0].rank(), call::sizes(&x.list(1)?.unwrap_or_default())?);
        let axes = listed_axes(axes.clone(), rank, rank)?;
        ensure!(sizes.len() == axes.len(), Invalid, "it needs a size for each of {axes:?}");
        let (mut cropped, mut widths) = (x[0].clone(), vec![[0, 0]; rank]);
        for (axis, new) in axes.into_iter().zip(sizes) {
            let old = x[0].size(axis)?;
            let (start, missing) = (old.saturating_sub(new) / 2, new.saturating_sub(old));
            cropped = cropped.slice(axis, start..start + new.min(old))?;
            widths[axis] = [missing / 2, missing.div_ceil(2)];
        }
        ops::pad(&cropped, widths, Padding::Constant(0.0))
    })
}

fn reverse_sequence(node: &mut Setup<'_>) -> Kernel {
    let (batch_axis, time_axis) =
        (node.among("batch_axis", &[1, 0]) as usize, node.among("time_axis", &[0, 1]) as usize);
    if batch_axis == time_axis {
        node.refuse("one axis as both `batch_axis` and `time_axis`");
    }
    one(move |x| {
        let (rank, steps) = (x[0].rank(), x[0].size(time_axis)?);
        let fits = x[1].shape() == [x[0].size(batch_axis)?];
        ensure!(fits, Invalid, "it needs one length for each sequence");
        // Looking the lengths up checks that they are in range.
        let lengths = x.place(&Tensor::arange(steps + 1)?)?.index_select(0, &x[1])?;
        let lengths = along(&lengths, batch_axis, rank)?;
        let times = positions(&x[0], steps, time_axis, rank)?;
        let sources = times.lt(&lengths)?.select(&((lengths - 1)? - &times)?, &times)?;
        x[0].gather(time_axis, &sources.broadcast_to(x[0].shape())?)
    })
}

/// Returns `cache`, with each sample's `update` written along `axis` from that sample's start on.
pub(super) fn overwrite(
    cache: &Tensor,
    axis: usize,
    starts: &Tensor,
    update: &Tensor,
    is_circular: bool,
) -> Result<Tensor> {
    let (rank, room, len) = (cache.rank(), cache.size(axis)?, update.size(axis)?);
    let fits = len <= room && update.shape() == call::resized(cache.shape(), axis, len);
    ensure!(fits, Invalid, "an update of {:?} doesn't fit {:?}", update.shape(), cache.shape());
    ensure!(starts.shape() == [cache.size(0)?], Invalid, "it needs one start for each sample");
    if len == 0 {
        return Ok(cache.clone());
    }
    let mut places =
        (along(&starts.cast(DType::I64)?, 0, rank)? + positions(cache, len, axis, rank))?;
    if is_circular {
        places = places.remainder(room as i64)?;
    }
    // For each position of the cache, find the position of the update that goes there, counted from
    // 1, or 0 if there is none.
    let counted = (positions(cache, len, axis, rank)? + 1)?.broadcast_to(places.shape())?;
    let sources = counted.scatter(axis, &places, room)?;
    let indices = (&sources - 1)?.maximum(0)?.broadcast_to(cache.shape())?;
    sources.ne(0)?.select(&update.gather(axis, &indices)?, cache)
}

/// A node's `strides`, `dilations` and `pads`. A list that is left out is empty.
pub(super) struct Motion {
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Vec<usize>,
}

impl Motion {
    pub(super) fn of(node: &mut Setup<'_>) -> Self {
        let [strides, dilations, pads] = [("strides", 1), ("dilations", 1), ("pads", 0)]
            .map(|(name, least)| node.sizes(name, least).unwrap_or_default());
        Self { strides, dilations, pads }
    }

    /// The strides, the dilations, and the padding before and after, for each of so many axes.
    pub(super) fn for_axes(&self, axes: usize) -> Result<[Vec<usize>; 4]> {
        let filled = |given: &[usize], len: usize, default: usize| {
            let fits = given.is_empty() || given.len() == len;
            ensure!(fits, Invalid, "its strides, dilations and pads don't all fit {axes} axes");
            Ok(if given.is_empty() { vec![default; len] } else { given.to_vec() })
        };
        let mut before = filled(&self.pads, 2 * axes, 0)?;
        let after = before.split_off(axes);
        Ok([filled(&self.strides, axes, 1)?, filled(&self.dilations, axes, 1)?, before, after])
    }
}

fn col2im(node: &mut Setup<'_>) -> Kernel {
    let motion = Motion::of(node);
    one(move |x| {
        let image = call::sizes(&x.list(1)?.unwrap_or_default())?;
        let kernel = call::sizes(&x.list(2)?.unwrap_or_default())?;
        let [strides, dilations, before, after] = motion.for_axes(image.len())?;
        let options = Conv::new().stride(&strides[..]).dilation(&dilations[..]);
        let options = options.uneven_padding(&before[..], &after[..]);
        call::as_floats(&x[0], |patches| ops::fold(patches, &image, &kernel[..], &options))
    })
}

fn max_unpool(node: &mut Setup<'_>) -> Kernel {
    let kernel = node.required("kernel_shape", |node, name| node.sizes(name, 1));
    let motion = Motion::of(node);
    one(move |x| {
        let fits = x[0].rank() == kernel.len() + 2 && x[1].shape() == x[0].shape();
        ensure!(fits, Invalid, "the values, the indices and the kernel don't fit each other");
        let [strides, _, before, after] = motion.for_axes(kernel.len())?;
        let mut shape = x[0].shape().to_vec();
        for (axis, size) in shape[2..].iter_mut().enumerate() {
            let reach = size.saturating_sub(1).saturating_mul(strides[axis]);
            *size = reach.saturating_add(kernel[axis]).saturating_sub(before[axis] + after[axis]);
        }
        if let Some(given) = x.list(2)? {
            shape = call::sizes(&given)?;
        }

        // Overlapping windows may name one position twice, and the last of them then wins.
        let (count, len) =
            (x[0].len(), shape.iter().fold(1, |len, &size| size.saturating_mul(len)));
        if count == 0 {
            return x.place(&Tensor::zeros(shape, x[0].dtype())?);
        }
        let (places, order) = x[1].reshape([count])?.sort(0, false)?;
        let is_last = places.ne(places.roll(0, -1)?.with_slice(0, count - 1.., -1))?;
        let values = is_last.select(&x[0].reshape([count])?.gather(0, &order)?, 0)?;
        values.scatter(0, &places, len)?.reshape(shape)
    })
}
