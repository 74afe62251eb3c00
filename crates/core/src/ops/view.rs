//! Views, which rearrange a tensor without copying it.

use std::ops::{Bound, Range, RangeBounds};

use super::create::positions;
use crate::error::{InOp, ensure};
use crate::layout::{self, Dims, Layout};
use crate::op::{Derivative, Forward, Op, Outputs, Spec, exactly, run};
use crate::{Axes, Axis, Result, Tensor};

/// A rearrangement of one input. The core runs these itself, for every device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum View {
    /// The same elements in row-major order. It copies if no strides can express that.
    #[non_exhaustive]
    Reshape {
        /// The result's shape.
        shape: Vec<usize>,
    },
    /// The axes in another order.
    #[non_exhaustive]
    Permute {
        /// The input's axis for each of the result's.
        axes: Vec<usize>,
    },
    /// Elements repeated along new leading axes, and along axes of size 1.
    #[non_exhaustive]
    Broadcast {
        /// The result's shape.
        shape: Vec<usize>,
    },
    /// Evenly spaced positions along one axis.
    #[non_exhaustive]
    Slice {
        /// The axis.
        axis: usize,
        /// The first position.
        start: usize,
        /// The number of positions.
        len: usize,
        /// The distance between them.
        step: usize,
    },
    /// The same values, but no gradient.
    StopGradient,
}

impl Op for View {
    fn name(&self) -> &str {
        match self {
            Self::Reshape { .. } => "reshape",
            Self::Permute { .. } => "permute",
            Self::Broadcast { .. } => "broadcast_to",
            Self::Slice { .. } => "slice",
            Self::StopGradient => "stop_gradient",
        }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        let shape: Dims = match *self {
            Self::Reshape { ref shape } => {
                let (len, needed) = (x.len(), layout::count(shape)?);
                ensure!(len == needed, Invalid, "{shape:?} needs {needed} elements, not {len}");
                shape[..].into()
            }
            Self::Permute { ref axes } => {
                let each_once = axes.len() == x.rank() && (0..x.rank()).all(|a| axes.contains(&a));
                ensure!(each_once, Invalid, "{axes:?} doesn't name each axis once");
                axes.iter().map(|&axis| x.shape()[axis]).collect()
            }
            Self::Broadcast { ref shape } => {
                let joint = layout::broadcast(x.shape(), shape)?;
                ensure!(joint[..] == shape[..], Invalid, "it doesn't broadcast to {shape:?}");
                joint
            }
            Self::Slice { axis, start, len, step } => {
                let size = x.size(axis)?;
                ensure!(step > 0, Invalid, "the step must be at least 1");
                let end =
                    (len as u128 * step as u128).saturating_sub(step as u128 - 1) + start as u128;
                ensure!(end <= size as u128, Invalid, "axis {axis} ends at {size}, before {end}");
                layout::resized(x.shape(), axis, len)
            }
            Self::StopGradient => x.shape().into(),
        };
        Ok(Spec::shaped(&shape, x).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x] = exactly(inputs)?;
        let mut new = x.layout().clone();
        match *self {
            Self::Reshape { ref shape } => match x.layout().reshaped(shape) {
                Some(layout) => new = layout,
                None => {
                    let dense = run(&Contiguous, &[x])?;
                    ensure!(dense.layout().is_row_major(), Device, "its copy isn't row-major");
                    return self.evaluate(&[&dense]);
                }
            },
            Self::Permute { ref axes } => {
                new.shape = axes.iter().map(|&axis| x.shape()[axis]).collect();
                new.strides = axes.iter().map(|&axis| x.strides()[axis]).collect();
            }
            Self::Broadcast { ref shape } => {
                let strides = (0..shape.len()).map(|axis| new.broadcast_stride(shape.len(), axis));
                new = Layout { shape: shape[..].into(), strides: strides.collect(), ..new };
            }
            Self::Slice { axis, start, len, step } => {
                new.offset += start * new.strides[axis];
                new.shape[axis] = len;
                new.strides[axis] *= if len > 1 { step } else { 1 };
            }
            Self::StopGradient => {}
        }
        Ok(Some(Tensor::new(x.storage().clone(), new).into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([shape], rule) = (forward.inputs()?.map(|x| Dims::from(x.shape())), Derivative::new());
        let rule = match *self {
            Self::Reshape { .. } => rule.input(0, move |dy| dy.reshape(&shape)),
            Self::Permute { ref axes } => {
                let mut inverse: Vec<_> = (0..axes.len()).collect();
                inverse.sort_by_key(|&position| axes[position]);
                rule.input(0, move |dy| dy.permute(&inverse[..]))
            }
            Self::Broadcast { .. } => rule.input(0, move |dy| dy.sum_to(&shape)),
            Self::Slice { axis, start, step, .. } => {
                rule.input(0, move |dy| dy.spread(axis, start, step, shape[axis]))
            }
            Self::StopGradient => return Ok(Some(rule)),
        };
        let rule = if matches!(self, Self::Slice { .. }) { rule } else { rule.masking_nothing() };
        Ok(Some(rule.linear()))
    }
}

/// The primitive that copies a view into new row-major storage. Only back ends see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contiguous;

impl Op for Contiguous {
    fn name(&self) -> &str {
        "contiguous"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        Ok(Spec::like(x).into())
    }
}

/// A range of the positions of an axis of this size.
pub(super) fn within(range: impl RangeBounds<usize>, size: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => size,
    };
    ensure!(start <= end && end <= size, Invalid, "{start}..{end} isn't within 0..{size}");
    Ok(start..end)
}

/// Views. They share the tensor's storage.
impl Tensor {
    /// The size along one axis.
    #[track_caller]
    pub fn size(&self, axis: impl Axis) -> Result<usize> {
        Ok(self.shape()[self.axis("size", axis)?])
    }

    /// The same elements, in row-major order, under another shape. It copies only if it must.
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.unless_shaped(shape.as_ref(), |shape| View::Reshape { shape })
    }

    /// Merges the axes from `first` on into one.
    #[track_caller]
    pub fn flatten(&self, first: impl Axis) -> Result<Self> {
        let (kept, merged) = self.shape().split_at(self.axis("flatten", first)?);
        self.reshape([kept, &[merged.iter().product()]].concat())
    }

    /// Adds an axis of size 1, which is the result's `axis`.
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Axis) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        shape.insert(axis.resolve(self.rank() + 1).in_op("unsqueeze", &[self])?, 1);
        self.reshape(shape)
    }

    /// Removes an axis, which must have size 1.
    #[track_caller]
    pub fn squeeze(&self, axis: impl Axis) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        let remove = || {
            let size = shape.remove(axis.resolve(self.rank())?);
            ensure!(size == 1, Invalid, "the axis has size {size}, not 1");
            Ok(shape)
        };
        self.reshape(remove().in_op("squeeze", &[self])?)
    }

    /// Reorders the axes: the result's axis `i` is this tensor's `axes[i]`.
    #[track_caller]
    pub fn permute(&self, axes: impl Axes) -> Result<Self> {
        let axes = axes.resolve_all(self.rank()).in_op("permute", &[self])?;
        run(&View::Permute { axes: axes.into_vec() }, &[self])
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, a: impl Axis, b: impl Axis) -> Result<Self> {
        let mut axes: Vec<_> = (0..self.rank()).collect();
        axes.swap(self.axis("transpose", a)?, self.axis("transpose", b)?);
        run(&View::Permute { axes }, &[self])
    }

    /// Repeats the elements along new leading axes, and along axes of size 1.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.unless_shaped(shape.as_ref(), |shape| View::Broadcast { shape })
    }

    /// A range of positions along one axis. A range that runs past the end is an error.
    #[track_caller]
    pub fn slice(&self, axis: impl Axis, range: impl RangeBounds<usize>) -> Result<Self> {
        self.slice_by(axis, range, 1)
    }

    /// One position along an axis, without that axis: PyTorch's `select`.
    #[track_caller]
    pub fn at(&self, axis: impl Axis, position: usize) -> Result<Self> {
        self.slice(axis, position..=position)?.squeeze(axis)
    }

    /// Every `step`th position of a range along one axis.
    #[track_caller]
    pub fn slice_by(
        &self,
        axis: impl Axis,
        range: impl RangeBounds<usize>,
        step: usize,
    ) -> Result<Self> {
        let view = || {
            let axis = axis.resolve(self.rank())?;
            let Range { start, end } = within(range, self.shape()[axis])?;
            ensure!(step > 0, Invalid, "the step must be at least 1");
            Ok(View::Slice { axis, start, len: (end - start).div_ceil(step), step })
        };
        run(&view().in_op("slice", &[self])?, &[self])
    }

    /// The same values, as a constant to every derivative.
    #[track_caller]
    pub fn stop_gradient(&self) -> Result<Self> {
        run(&View::StopGradient, &[self])
    }

    /// The transpose of a slice: these elements at `start`, `start + step` and so on, among zeros.
    pub(crate) fn spread(
        &self,
        axis: usize,
        start: usize,
        step: usize,
        size: usize,
    ) -> Result<Self> {
        let len = self.shape()[axis];
        if len == size {
            return Ok(self.clone());
        }
        if step == 1 {
            return self.bordered(axis, [start, size - start - len], 0.into());
        }
        let places = positions(len, |i| start + i * step, self.device())?;
        self.scatter(axis, &places.along(axis, self.shape())?, size)
    }

    /// Lays this vector along one axis, and repeats it along the others of `shape`.
    #[track_caller]
    pub(crate) fn along(&self, axis: usize, shape: &[usize]) -> Result<Self> {
        let line = self.reshape(layout::resized(&vec![1; shape.len()], axis, self.len()))?;
        line.broadcast_to(layout::resized(shape, axis, self.len()))
    }

    /// Resolves an axis that was passed to the function `name`.
    #[track_caller]
    pub(crate) fn axis(&self, name: &str, axis: impl Axis) -> Result<usize> {
        axis.resolve(self.rank()).in_op(name, &[self])
    }

    #[track_caller]
    fn unless_shaped(&self, shape: &[usize], view: fn(Vec<usize>) -> View) -> Result<Self> {
        if shape == self.shape() {
            Ok(self.passed_through())
        } else {
            run(&view(shape.to_vec()), &[self])
        }
    }
}
