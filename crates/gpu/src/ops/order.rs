//! The order of a tensor's axes in memory. Keeping it lets a network stay channels-last for tensor cores.

use std::cmp::Reverse;

use overdub_core::{DType, Device, Result, Tensor, ensure};

use super::Job;
use crate::language::unravel;
use crate::runtime::Launcher;
use crate::{Value, thread};

/// Whether `x` is a broadcast view, in which several positions share one element.
fn repeats(x: &Tensor) -> bool {
    x.shape().iter().zip(x.strides()).any(|(&size, &stride)| size > 1 && stride == 0)
}

/// Returns the axes of `x` in memory order, from the outermost. An axis of size 1 or stride 0 keeps
/// its position.
pub(super) fn of(x: &Tensor) -> Vec<usize> {
    let is_telling = |axis: &usize| x.shape()[*axis] > 1 && x.strides()[*axis] > 0;
    let mut telling = Vec::from_iter((0..x.rank()).filter(is_telling));
    telling.sort_by_key(|&axis| Reverse(x.strides()[axis]));
    let mut sorted = telling.into_iter();
    (0..x.rank())
        .flat_map(|axis| if is_telling(&axis) { sorted.next() } else { Some(axis) })
        .collect()
}

/// Whether the elements lie without gaps or overlaps, in some order of the axes.
pub(crate) fn is_dense(x: &Tensor) -> bool {
    let mut stride = 1;
    of(x).into_iter().rev().all(|axis| {
        let fits = x.shape()[axis] == 1 || x.strides()[axis] == stride;
        stride *= x.shape()[axis];
        fits
    })
}

/// Whether two tensors have the same shape, and the same strides where those matter.
pub(super) fn are_alike(a: &Tensor, b: &Tensor) -> bool {
    let mut axes = a.shape().iter().zip(a.strides().iter().zip(b.strides()));
    a.shape() == b.shape() && axes.all(|(&size, (a, b))| size == 1 || a == b)
}

/// Returns the first tensor that has this shape and isn't a broadcast view.
pub(super) fn leader<'a>(tensors: &[&'a Tensor], shape: &[usize]) -> Option<&'a Tensor> {
    tensors.iter().copied().find(|x| x.shape() == shape && !repeats(x))
}

/// Returns the number of blocks along each axis of `x`. `block` has their sizes along the last few axes.
pub(super) fn blocks(x: &Tensor, block: &[usize]) -> Vec<usize> {
    let mut counts = x.shape().to_vec();
    for (count, &size) in counts.iter_mut().rev().zip(block.iter().rev()) {
        *count = count.div_ceil(size);
    }
    counts
}

/// Returns this thread's position among the [`blocks`] of `x`, chosen so that neighbouring threads
/// access neighbouring memory.
pub(super) fn position(x: &Tensor, block: &[usize]) -> Vec<Value> {
    let (order, sizes) = (of(x), blocks(x, block));
    let places = unravel(thread(), &Vec::from_iter(order.iter().map(|&axis| sizes[axis])));
    let mut at = places.clone();
    order.into_iter().zip(places).for_each(|(axis, place)| at[axis] = place);
    at
}

/// Allocates an uninitialised dense tensor. `order` lists its axes from the outermost in memory.
pub(crate) fn blank(
    launcher: &dyn Launcher,
    device: &Device,
    shape: &[usize],
    order: &[usize],
    dtype: DType,
) -> Result<Tensor> {
    let is_whole = order.len() == shape.len() && (0..shape.len()).all(|axis| order.contains(&axis));
    ensure!(is_whole, Invalid, "{order:?} is no order of the axes of {shape:?}");
    let (mut strides, mut len) = (vec![0; shape.len()], 1);
    for &axis in order.iter().rev() {
        (strides[axis], len) = (len, len * shape[axis]);
    }
    launcher.allocate(device, dtype, len)?.into_view(shape, &strides, 0)
}

/// Returns the tensors as one view with a new first axis, if they are evenly spaced in one storage, and
/// lie there without gaps or overlaps. Slices of one tensor often do.
fn stacked(parts: &[&Tensor]) -> Option<Tensor> {
    let (first, step) = (parts[0], parts.get(1)?.offset().checked_sub(parts[0].offset())?);
    let follows = |(number, x): (usize, &&Tensor)| {
        x.storage().is(first.storage())
            && are_alike(x, first)
            && x.offset() == first.offset() + number * step
    };
    parts.iter().enumerate().all(follows).then_some(())?;
    let (shape, strides) =
        ([&[parts.len()], first.shape()].concat(), [&[step], first.strides()].concat());
    first.storage().clone().into_view(&shape, &strides, first.offset()).ok().filter(is_dense)
}

/// Returns the concatenation of `parts` as a view, if they already lie end to end along `axis`.
pub(super) fn adjoined(parts: &[&Tensor], axis: usize) -> Option<Tensor> {
    let (stack, first) = (stacked(parts)?, parts[0]);
    let mut shape = first.shape().to_vec();
    let are_adjacent = stack.strides()[0] == shape[axis] * first.strides()[axis];
    shape[axis] *= parts.len();
    let whole = || first.storage().clone().into_view(&shape, first.strides(), first.offset()).ok();
    are_adjacent.then(whole)?
}

/// Allocates attention's gradients, so that they are [`adjoined`] if its inputs are.
pub(crate) fn blank_gradients(
    launcher: &dyn Launcher,
    inputs: [&Tensor; 3],
) -> Result<[Tensor; 3]> {
    let like = |x: &Tensor| blank(launcher, x.device(), x.shape(), &of(x), x.dtype());
    let Some(stack) = stacked(&inputs).as_ref().map(like).transpose()? else {
        return Ok([like(inputs[0])?, like(inputs[1])?, like(inputs[2])?]);
    };
    let (shape, strides) = (&stack.shape()[1..], stack.strides());
    let slice = |number: usize| {
        stack.storage().clone().into_view(shape, &strides[1..], number * strides[0])
    };
    Ok([slice(0)?, slice(1)?, slice(2)?])
}

impl Job<'_> {
    /// Allocates an uninitialised tensor with the memory order of `model`, which has the same rank.
    pub(super) fn blank_like(
        self,
        model: &Tensor,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        blank(self.launcher, self.device(), shape, &of(model), dtype)
    }

    /// Allocates an uninitialised tensor with the memory order of the inputs' [`leader`], if they have one.
    pub(super) fn blank_after(
        self,
        inputs: &[&Tensor],
        shape: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        match leader(inputs, shape) {
            Some(leader) => self.blank_like(leader, shape, dtype),
            None => self.blank(shape, dtype),
        }
    }
}
