//! Operators that make tensors, or rearrange them by their settings.

use overdub_core::{DType, Result, Size, Tensor, ensure, ops, size};

use super::call::{self, invalid, larger, listed_axes, resized, smaller};
use super::{Call, Kernel, MANY, Operator, Setup, one, op};
use crate::tensor::ints;

pub(super) const OPERATORS: &[Operator] = &[
    op("Constant", 1, 0..=0, constant),
    op("ConstantOfShape", 9, 1..=1, |node| {
        let value = node.tensor("value");
        one(move |x| {
            let value = value
                .clone()
                .map_or_else(|| Tensor::zeros([], DType::F32), |one| one.reshape([]))?;
            x.place(&value)?.broadcast_to(x.sizes(0)?.unwrap_or_default())
        })
    })
    .settings_from(0),
    op("Range", 11, 3..=3, range).settings_from(0),
    Operator { reads_only_sizes: true, ..op("Shape", 1, 1..=1, shape) },
    Operator {
        reads_only_sizes: true,
        ..op("Size", 1, 1..=1, |_| one(|x| Tensor::from_sizes(&[x[0].count()], [])))
    },
    op("Reshape", 5, 2..=2, reshape).settings_from(1),
    op("Flatten", 1, 1..=1, |node| {
        let axis = node.int("axis").unwrap_or(1);
        one(move |x| {
            let rank = x[0].rank();
            let (before, after) = x[0].dims().split_at(if axis == rank as i64 {
                rank
            } else {
                call::axis(axis, rank)?
            });
            x[0].reshape([before, after].map(size::product))
        })
    }),
    op("Squeeze", 1, 1..=2, squeeze).settings_from(1),
    op("Unsqueeze", 1, 1..=2, unsqueeze).settings_from(1),
    op("Transpose", 1, 1..=1, |node| {
        let order = node.sizes("perm", 0);
        one(move |x| {
            x[0].permute(order.clone().unwrap_or_else(|| (0..x[0].rank()).rev().collect()))
        })
    }),
    op("Expand", 8, 2..=2, |_| one(expand)).settings_from(1),
    op("Tile", 6, 2..=2, |_| {
        one(|x| {
            let times = x.sizes(1)?.unwrap_or_default();
            ensure!(
                times.len() == x[0].rank(),
                Invalid,
                "{times:?} doesn't have one count for each axis"
            );
            times
                .into_iter()
                .enumerate()
                .try_fold(x[0].clone(), |x, (axis, times)| x.repeat(axis, times))
        })
    })
    .settings_from(1),
    op("Concat", 4, 1..=MANY, |node| {
        let axis = node.required("axis", Setup::int);
        one(move |x| ops::concat(x.all(), call::axis(axis, x[0].rank())?))
    }),
    op("Split", 2, 1..=2, split).outputs(MANY).settings_from(1),
    op("Slice", 1, 1..=5, slice).settings_from(1),
    op("Pad", 2, 1..=4, pad).settings_from(1),
    op("DepthToSpace", 1, 1..=1, |node| blocks(node, true)),
    op("SpaceToDepth", 1, 1..=1, |node| blocks(node, false)),
    op("Trilu", 14, 1..=2, |node| match node.flag("upper", true) {
        true => one(|x| x[0].triu(x.scalar(1)?.unwrap_or(0))),
        false => one(|x| x[0].tril(x.scalar(1)?.unwrap_or(0))),
    })
    .settings_from(1),
];

fn constant(node: &mut Setup<'_>) -> Kernel {
    let forms = [
        node.tensor("value").map(Ok),
        node.float("value_float").map(|value| Tensor::from_vec(vec![value as f32], [])),
        node.floats("value_floats").map(|values| Tensor::from_vec(values.clone(), [values.len()])),
        node.int("value_int").map(|value| Tensor::from_vec(vec![value], [])),
        node.ints("value_ints").map(ints),
    ];
    let values = Vec::from_iter(forms.into_iter().flatten().flatten());
    if values.len() != 1 {
        node.refuse("anything but one number, list or dense tensor");
    }
    Box::new(move |_| Ok(values.clone()))
}

fn range(node: &mut Setup<'_>) -> Kernel {
    node.among("stash_type", &[1, 11]);
    one(|x| {
        let dtype = x[0].dtype();
        if dtype.is_float() {
            let [start, limit, step] =
                [0, 1, 2].map(|input| x.scalar::<f64>(input).map(Option::unwrap_or_default));
            let (start, step) = (start?, step?);
            let count = ((limit? - start) / step).ceil();
            ensure!(count.is_finite(), Invalid, "it has no end");
            return x.table(count as usize, |i| start + i as f64 * step)?.cast(dtype);
        }
        let [start, limit, step] =
            [0, 1, 2].map(|input| x.size(input).map(Option::unwrap_or_default));
        let (start, limit, step) = (start?, limit?, step?);
        ensure!(step != 0, Invalid, "it has no end");
        let distance = if step > 0 { limit - start } else { start - limit };
        let count = larger(distance.div_ceil(step.max(-step)), 0.into());
        call::check_entries(count.hint() as usize)?;
        x.place(&Tensor::progression(start, step, count)?.cast(dtype)?)
    })
}

/// Resolves a position that may count from the end, and clamps it between `low` and `size + high`.
fn clamped(position: Size, size: Size, [low, high]: [i64; 2]) -> Size {
    // Exporters write "to the end" as the largest integer, which needs no comparison with a size.
    match position.constant() {
        Some(far) if far >= i32::MAX.into() && size.hint() < i32::MAX.into() => size + high,
        Some(far) if far <= (-i32::MAX).into() && size.hint() < i32::MAX.into() => low.into(),
        _ => larger(
            smaller(if position < 0 { position + size } else { position }, size + high),
            low.into(),
        ),
    }
}

fn shape(node: &mut Setup<'_>) -> Kernel {
    let ends = [node.int("start").unwrap_or(0), node.int("end").unwrap_or(i64::MAX)];
    one(move |x| {
        let [start, end] =
            ends.map(|end| clamped(end.into(), x[0].rank().into(), [0, 0]).hint() as usize);
        let sizes = &x[0].dims()[start..end.max(start)];
        Tensor::from_sizes(sizes, [sizes.len()])
    })
}

fn reshape(node: &mut Setup<'_>) -> Kernel {
    let keeps_zeros = node.flag("allowzero", false);
    one(move |x| {
        let given = x.sizes(1)?.unwrap_or_default();
        let wrong = || invalid(format!("{:?} can't take the shape {given:?}", x[0].dims()));
        // A symbolic size was read from a tensor's shape, so if it is 0 it really means 0, and not
        // "copy the input's size".
        let free = given.iter().position(|size| size.is(-1));
        let size = |(axis, &size): (usize, &Size)| match size.constant() {
            Some(0) if !keeps_zeros => x[0].dims().get(axis).copied(),
            _ if Some(axis) == free => Some(1.into()),
            _ => Some(size).filter(|size| size.hint() >= 0),
        };
        let mut shape: Vec<Size> =
            given.iter().enumerate().map(size).collect::<Option<_>>().ok_or_else(wrong)?;
        if let Some(free) = free {
            shape[free] = Some(x[0].count() / size::product(&shape))
                .filter(|size| size.hint() >= 0)
                .ok_or_else(wrong)?;
        }
        x[0].reshape(shape)
    })
}

fn squeeze(node: &mut Setup<'_>) -> Kernel {
    let fixed = node.ints_before(13, "axes");
    one(move |x| {
        let shape = x[0].dims();
        let axes = match x.list_or(1, &fixed)? {
            Some(axes) => call::axes(&axes, shape.len())?,
            None => (0..shape.len()).filter(|&axis| shape[axis] == 1).collect(),
        };
        ensure!(
            axes.iter().all(|&axis| shape[axis].must_equal(1)),
            Invalid,
            "{shape:?} isn't 1 along {axes:?}"
        );
        x[0].reshape(Vec::from_iter(
            (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]),
        ))
    })
}

fn unsqueeze(node: &mut Setup<'_>) -> Kernel {
    let fixed = node.ints_before(13, "axes");
    one(move |x| {
        let (given, mut shape) =
            (x.list_or(1, &fixed)?.ok_or_else(|| invalid("it has no axes"))?, x[0].dims().to_vec());
        let mut axes = call::axes(&given, shape.len() + given.len())?;
        axes.sort();
        axes.into_iter().for_each(|axis| shape.insert(axis, 1.into()));
        x[0].reshape(shape)
    })
}

/// The input and the shape broadcast against each other.
fn expand(x: &Call<'_>) -> Result<Tensor> {
    x[0].broadcast_to(size::broadcast(x[0].dims(), &x.sizes(1)?.unwrap_or_default())?)
}

fn split(node: &mut Setup<'_>) -> Kernel {
    let (fixed, axis, count) =
        (node.ints_before(13, "split"), node.int("axis").unwrap_or(0), node.outputs());
    let may_be_uneven = node.count("num_outputs").is_some_and(|given| {
        if given != count {
            node.refuse("`num_outputs` that isn't its number of outputs");
        }
        true
    });
    Box::new(move |x| {
        let axis = call::axis(axis, x[0].rank())?;
        let (size, each) = (x[0].dims()[axis], x[0].dims()[axis].div_ceil(count.max(1)));
        let sizes = match x.sizes_or(1, &fixed)? {
            Some(sizes) => sizes,
            None if may_be_uneven => {
                (0..count).map(|part| smaller(larger(size - each * part, 0.into()), each)).collect()
            }
            None => vec![each; count],
        };
        ensure!(sizes.len() == count, Invalid, "it has {count} outputs, and the sizes {sizes:?}");
        x[0].split(axis, sizes)
    })
}

fn slice(node: &mut Setup<'_>) -> Kernel {
    let [starts, ends, axes] = ["starts", "ends", "axes"].map(|name| node.ints_before(10, name));
    one(move |x| {
        let given = x.sizes_or(1, &starts)?.zip(x.sizes_or(2, &ends)?);
        let (starts, ends) = given.ok_or_else(|| invalid("it needs starts and ends"))?;
        let axes = listed_axes(x.list_or(3, &axes)?, starts.len(), x[0].rank())?;
        let steps = x.list::<i64>(4)?.unwrap_or_else(|| vec![1; starts.len()]);
        let fits = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
        ensure!(fits, Invalid, "its starts, ends, axes and steps differ in length");
        axes.into_iter().enumerate().try_fold(x[0].clone(), |y, (i, axis)| {
            let (size, step) = (y.dims()[axis], steps[i].unsigned_abs() as usize);
            if steps[i] >= 0 || size == 0 {
                let [start, end] = [starts[i], ends[i]].map(|end| clamped(end, size, [0, 0]));
                return y.slice_by(axis, start..larger(end, start), step);
            }
            let [start, end] =
                [(starts[i], 0), (ends[i], -1)].map(|(end, low)| clamped(end, size, [low, -1]));
            y.slice(axis, smaller(end, start) + 1..=start)?.flip(axis)?.slice_by(axis, .., step)
        })
    })
}

fn pad(node: &mut Setup<'_>) -> Kernel {
    /// Maps a position outside an axis of this size to the position that is read in its place.
    type Source = Option<fn(i64, i64) -> i64>;
    let modes: [(_, Source); 4] = [
        ("constant", None),
        ("edge", Some(|at, size| at.clamp(0, size - 1))),
        ("wrap", Some(i64::rem_euclid)),
        (
            "reflect",
            Some(|at, size| size - 1 - (size - 1 - at.rem_euclid((2 * size - 2).max(1))).abs()),
        ),
    ];
    let (source, fixed) = (node.choice("mode", &modes), node.ints_before(11, "pads"));
    let value = if node.opset < 11 { node.float_or("value", 0.0) } else { 0.0 };
    one(move |x| {
        let (widths, axes) = (
            x.sizes_or(1, &fixed)?.unwrap_or_default(),
            listed_axes(x.list(3)?, x[0].rank(), x[0].rank())?,
        );
        ensure!(
            widths.len() == 2 * axes.len(),
            Invalid,
            "{widths:?} doesn't have two widths for each axis"
        );
        let filling = x.get(2).filter(|value| !value.is_empty());
        let filling = filling.map_or_else(
            || x.place(&Tensor::full([], value, x[0].dtype())?),
            |value| value.reshape([]),
        )?;
        axes.iter().enumerate().try_fold(x[0].clone(), |y, (i, &axis)| {
            // A negative width crops.
            let both = [widths[i], widths[axes.len() + i]];
            let ([head, tail], [before, after]) =
                (both.map(|n| larger(-n, 0.into())), both.map(|n| larger(n, 0.into())));
            let cut = |y: &Tensor| y.slice(axis, head..larger(y.dims()[axis] - tail, 0.into()));
            let border = |width| filling.broadcast_to(resized(y.dims(), axis, width));
            match source {
                _ if before.is(0) && after.is(0) => cut(&y),
                None => cut(&ops::concat([&border(before)?, &y, &border(after)?], axis)?),
                Some(source) => {
                    let y = cut(&y)?;
                    let (size, before, after) = (y.size(axis)?, before.get()?, after.get()?);
                    ensure!(size > 0, Invalid, "an empty axis can only be padded with a constant");
                    let len = size.saturating_add(before).saturating_add(after);
                    y.index_select(
                        axis,
                        &x.table(len, |at| source(at as i64 - before as i64, size as i64))?,
                    )
                }
            }
        })
    })
}

/// Moves square blocks of pixels out of the channels, or into them.
fn blocks(node: &mut Setup<'_>, to_space: bool) -> Kernel {
    let (side, is_channel_outer) = (
        node.required("blocksize", Setup::count),
        node.choice("mode", &[("DCR", false), ("CRD", true)]),
    );
    one(move |x| {
        // Our shuffles have the channel outermost. For DCR mode, this swaps the channel with the
        // position in the block.
        let swapped = |deep: &Tensor, outer: usize| match *deep.shape() {
            [batch, all, height, width] if !is_channel_outer && !deep.is_empty() => deep
                .reshape([batch, outer, all / outer, height, width])?
                .transpose(1, 2)?
                .reshape(deep.shape()),
            _ => Ok(deep.clone()),
        };
        ensure!(x[0].rank() == 4, Invalid, "it takes [batch, channels, height, width]");
        match to_space {
            true => ops::pixel_shuffle(&swapped(&x[0], side.saturating_mul(side))?, side),
            false => swapped(&ops::pixel_unshuffle(&x[0], side)?, x[0].shape()[1]),
        }
    })
}
