//! Joining tensors along an axis, and cutting them apart.

use std::borrow::Borrow;

use super::create::positions;
use super::view::within;
use crate::error::{InOp, ensure};
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, apply, exactly, function, run};
use crate::size::{self, Shape, Size, Span, resized};
use crate::{Axis, Result, Scalar, Tensor};

/// The composite behind [`concat`](fn@concat), of one input or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Concat {
    /// The axis that they are joined along.
    pub axis: usize,
}

impl Op for Concat {
    identified_by_value!();

    fn name(&self) -> &str {
        "concat"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        ensure!(!inputs.is_empty(), Invalid, "there is nothing to join");
        let (first, mut total) = (inputs[0], Size::from(0));
        first.dim(self.axis)?;
        for x in inputs {
            let size = x.dim(self.axis)?;
            x.expect("each part", resized(first.dims(), self.axis, size), first)?;
            total = total + size;
        }
        Ok(Spec::sized(&resized(first.dims(), self.axis, total), first).into())
    }

    /// Joins each half of the inputs, extends both halves to the whole length, and selects between
    /// them. This is exact for every element type.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let axis = self.axis;
        let parts: Vec<_> = inputs.iter().copied().filter(|x| x.shape()[axis] > 0).collect();
        if parts.len() < 2 {
            return Ok(Some((*parts.first().unwrap_or(&inputs[0])).clone().into()));
        }
        let (left, right) = parts.split_at(parts.len() / 2);
        let (left, right) = (run(self, left)?, run(self, right)?);
        let (cut, device) = (left.shape()[axis], left.device());
        let len = cut + right.shape()[axis];
        let left = left.index_select(axis, &positions(len, |i| i.min(cut - 1), device)?)?;
        let right =
            right.index_select(axis, &positions(len, |i| i.saturating_sub(cut), device)?)?;
        let is_left = positions(len, |i| i, device)?.lt(cut as i64)?.along(axis, left.shape())?;
        Ok(Some(is_left.select(&left, right)?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let sizes = forward.inputs.iter().map(|x| x.dims()[self.axis]).collect();
        let split = Split { axis: self.axis, sizes };
        Ok(Some(
            Derivative::dense(forward, move |dy| Ok(apply(&split, &[&dy[0]])?.to_vec()))?.linear(),
        ))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axis: self.axis + 1 }, ..)
    }
}

/// The composite behind [`Tensor::split`]. Its gradient takes one copy in all, where separate
/// slices would take one each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Split {
    /// The axis that is cut.
    pub axis: usize,
    /// Each result's size along it.
    pub sizes: Vec<Size>,
}

impl Op for Split {
    identified_by_value!();

    fn name(&self) -> &str {
        "split"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let ([x], sizes) = (exactly(inputs)?, &self.sizes);
        let (size, total) = (x.dim(self.axis)?, sizes.iter().copied().sum::<Size>());
        ensure!(total.must_equal(size), Invalid, "the sizes {sizes:?} don't add up to {size}");
        Ok(sizes.iter().map(|&size| Spec::sized(&resized(x.dims(), self.axis, size), x)).collect())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let mut op = self.clone();
        size::replace_all(&mut op.sizes, replace);
        Some(Box::new(op))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let mut end = Size::from(0);
        let part = |&size: &Size| {
            end = end + size;
            inputs[0].slice(self.axis, end - size..end)
        };
        self.sizes.iter().map(part).collect::<Result<_>>().map(Some)
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let axis = self.axis;
        Ok(Some(Derivative::dense(forward, move |parts| Ok(vec![concat(parts, axis)?]))?.linear()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axis: self.axis + 1, sizes: self.sizes.clone() }, ..)
    }
}

/// Joins tensors along an axis that they have. Their other sizes must agree.
///
/// ```
/// use overdub::prelude::*;
///
/// let (a, b) = (Tensor::ones([2, 3], DType::F32)?, Tensor::zeros([2, 1], DType::F32)?);
/// assert_eq!(overdub::ops::concat([&a, &b], -1)?.shape(), [2, 4]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn concat(parts: impl IntoIterator<Item: Borrow<Tensor>>, axis: impl Axis) -> Result<Tensor> {
    let parts: Vec<_> = parts.into_iter().collect();
    let parts: Vec<&Tensor> = parts.iter().map(Borrow::borrow).collect();
    let axis =
        parts.first().map_or(Ok(0), |first| axis.resolve(first.rank())).in_op("concat", &parts)?;
    if let [only] = parts[..] { Ok(only.clone()) } else { run(&Concat { axis }, &parts) }
}

/// Joins tensors of one shape along a new axis, which is the result's `axis`.
#[track_caller]
pub fn stack(parts: impl IntoIterator<Item: Borrow<Tensor>>, axis: impl Axis) -> Result<Tensor> {
    let parts: Vec<_> = parts.into_iter().collect();
    let parts: Vec<&Tensor> = parts.iter().map(Borrow::borrow).collect();
    function("stack", &parts, || {
        let lifted = |x: &&Tensor| {
            x.expect("each part", parts[0].dims(), parts[0]).and_then(|()| x.unsqueeze(axis))
        };
        concat(parts.iter().map(lifted).collect::<Result<Vec<_>>>()?, axis)
    })
}

/// Splitting, which returns views, and functions that return copies with a part changed or
/// repeated.
impl Tensor {
    /// Consecutive parts along an axis, whose sizes must add up to its own.
    #[track_caller]
    pub fn split(&self, axis: impl Axis, sizes: impl Shape) -> Result<Vec<Self>> {
        let op = Split { axis: self.axis("split", axis)?, sizes: sizes.sizes().into_vec() };
        Ok(apply(&op, &[self])?.to_vec())
    }

    /// `N` equal parts along an axis: `let [query, key, value] = x.chunk(-1)?`.
    #[track_caller]
    pub fn chunk<const N: usize>(&self, axis: impl Axis) -> Result<[Self; N]> {
        function("chunk", &[self], || {
            let (axis, size) = (axis.resolve(self.rank())?, self.dim(axis)?);
            ensure!(
                N > 0 && (size % N).must_equal(0),
                Invalid,
                "{size} doesn't divide into {N} equal parts"
            );
            apply(&Split { axis, sizes: vec![size / N; N] }, &[self])?.array()
        })
    }

    /// Returns the slice at each position along an axis, without that axis. This is the inverse of
    /// [`stack`].
    #[track_caller]
    pub fn unstack(&self, axis: impl Axis) -> Result<Vec<Self>> {
        function("unstack", &[self], || {
            // A broadcast axis can be too long for a list of its parts to be allocated.
            let (mut sizes, size) = (Vec::new(), self.size(axis)?);
            ensure!(sizes.try_reserve(size).is_ok(), OutOfMemory, "there are too many parts");
            sizes.resize(size, 1);
            self.split(axis, sizes)?.iter().map(|part| part.squeeze(axis)).collect()
        })
    }

    /// A copy with a range along one axis replaced by `values`, which broadcast to it.
    #[track_caller]
    pub fn with_slice(
        &self,
        axis: impl Axis,
        range: impl Span,
        values: impl crate::Operand,
    ) -> Result<Self> {
        let values = values.beside(self)?;
        function("with_slice", &[self, &values], || {
            let size = self.dim(axis)?;
            let [start, end] = within(range, size)?;
            let mut parts = self.split(axis, [start, end - start, size - end])?;
            parts[1] = values.broadcast_to(parts[1].dims())?;
            concat(parts, axis)
        })
    }

    /// Repeats the whole tensor `times` times along an axis.
    #[track_caller]
    pub fn repeat(&self, axis: impl Axis, times: impl Into<Size>) -> Result<Self> {
        function("repeat", &[self], || self.repeated(axis.resolve(self.rank())?, 0, times.into()))
    }

    /// Repeats each position along an axis `times` times in a row.
    #[track_caller]
    pub fn repeat_interleave(&self, axis: impl Axis, times: impl Into<Size>) -> Result<Self> {
        function("repeat_interleave", &[self], || {
            self.repeated(axis.resolve(self.rank())?, 1, times.into())
        })
    }

    /// Moves every element `shift` positions up an axis. Those that pass an end come in at the other.
    #[track_caller]
    pub fn roll(&self, axis: impl Axis, shift: isize) -> Result<Self> {
        function("roll", &[self], || {
            let size = self.dim(axis)?;
            let shift = Size::from(shift) % size.max(1);
            concat(self.split(axis, [size - shift, shift])?.iter().rev(), axis)
        })
    }

    /// Repeats along a new axis, `after` places past `axis`, and merges the two.
    fn repeated(&self, axis: usize, after: usize, times: Size) -> Result<Self> {
        let lifted = self.unsqueeze(axis + after)?;
        let copies = lifted.broadcast_to(resized(lifted.dims(), axis + after, times))?;
        copies.reshape(resized(self.dims(), axis, self.dims()[axis] * times))
    }

    /// Pads one axis with `value`, by `widths` positions before and after.
    pub(crate) fn bordered(&self, axis: usize, widths: [Size; 2], value: Scalar) -> Result<Self> {
        let value = self.scalar(value)?;
        let [before, after] =
            widths.map(|width| value.broadcast_to(resized(self.dims(), axis, width)));
        concat([&before?, self, &after?], axis)
    }
}
