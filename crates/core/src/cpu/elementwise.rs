//! Ops whose every result depends on one position of the inputs.

use overdub_kernels::{Float, Number, Strided, elementwise as kernels, optim, random};

use super::memory::{Unwritten, data, dense, read, row_major, strided};
use super::typed;
use crate::backend::Task;
use crate::layout::{Dims, Layout};
use crate::op::*;
use crate::{Result, Scalar, Tensor};

/// How to walk the inputs of an element-wise op, so that its result is stored as they are.
struct Traversal<'a> {
    shape: &'a [usize],
    /// `None` is row-major.
    order: Option<Dims>,
}

impl<'a> Traversal<'a> {
    /// Follows the first input that isn't broadcast.
    #[inline]
    fn new(task: &Task<'a>) -> Self {
        let shape = task.specs()[0].shape();
        let mut layouts = task.inputs().iter().map(|x| x.layout());
        let lead = layouts.find(|layout| layout.shape.iter().eq(shape) && !layout.repeats());
        Self { shape, order: lead.filter(|lead| !lead.is_row_major()).map(Layout::order) }
    }

    #[inline]
    fn input<'x, T: Number>(&self, x: &'x Tensor) -> Result<Strided<'x, T>> {
        match &self.order {
            None if x.shape().iter().eq(self.shape) && x.layout().is_row_major() => {
                Ok(data(x)?[..x.len()].into())
            }
            None => strided(x, self.shape, &row_major(self.shape.len())),
            Some(order) => strided(x, self.shape, order),
        }
    }

    #[inline]
    fn output(&self, task: &mut Task<'_>) -> Result<Unwritten> {
        match &self.order {
            None => Unwritten::with_layout(task, 0, Layout::row_major(self.shape)),
            Some(order) => Unwritten::new(task, 0, order),
        }
    }
}

/// `map!(task, |a, b => out| kernel)` binds the inputs as views and `out` as the result's elements.
macro_rules! map {
    ($task:ident, |$($input:ident),* => $out:ident| $kernel:expr) => {{
        let (walk, [$($input),*]) = (Traversal::new($task), exactly($task.inputs())?);
        $(let $input = &walk.input($input)?;)*
        walk.output($task)?.write(|$out| $kernel)
    }};
}

pub(super) fn unary<T: Number>(op: &Unary, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |x => out| kernels::unary::<T>(op.kernel(), x, out))
}

pub(super) fn math<T: Float>(op: &Math, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |x => out| kernels::math::<T>(op.kernel(), x, out))
}

pub(super) fn binary<T: Number>(op: &Binary, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |a, b => out| kernels::binary::<T>(op.kernel(), a, b, out))
}

pub(super) fn compare<T: Number>(op: &Compare, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |a, b => out| kernels::compare::<T>(op.kernel(), a, b, out))
}

pub(super) fn select<T: Number>(_: &Select, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |mask, a, b => out| kernels::select::<T>(mask, a, b, out))
}

pub(super) fn cast<T: Number>(op: &Cast, task: &mut Task<'_>) -> Result<Outputs> {
    typed!(Number, op.dtype, U => map!(task, |x => out| kernels::convert::<T, U>(x, out)))
}

pub(super) fn contiguous<T: Number>(_: &Contiguous, task: &mut Task<'_>) -> Result<Outputs> {
    let x = task.inputs()[0];
    let walk = Traversal { shape: x.shape(), order: None };
    let x = walk.input::<T>(x)?;
    walk.output(task)?.write(|out| kernels::copy(&x, out))
}

pub(super) fn full<T: Number>(op: &Full, task: &mut Task<'_>) -> Result<Outputs> {
    let mut one = Unwritten::with_layout(task, 0, Layout::row_major(&[]))?;
    one.elements()[0] = match op.value {
        Scalar::Float(value) => T::from_f64(value),
        Scalar::Int(value) => T::from_i64(value),
    };
    let (one, shape) = (one.finish(), op.spec.shape());
    if shape.is_empty() {
        return Ok(one.into());
    }
    Ok(one.storage().clone().into_view(shape, &Dims::from_elem(0, shape.len()), 0)?.into())
}

pub(super) fn uniform<T: Float>(op: &Uniform, task: &mut Task<'_>) -> Result<Outputs> {
    let key = read::<i64>(task.inputs()[0])?;
    let mut out = Unwritten::new(task, 0, &row_major(op.shape.len()))?;
    random::uniform::<T>(key[0] as u64, key[1] as u64, out.elements());
    Ok(out.finish().into())
}

/// The results are stored as the gradient is, so from the second step on nothing is rearranged, and
/// the weights lie as the kernels that made the gradient like them.
pub(super) fn adam<T: Float>(op: &AdamStep, task: &mut Task<'_>) -> Result<Outputs> {
    let order = Traversal::new(task).order.unwrap_or_else(|| row_major(task.inputs()[0].rank()));
    let [gradient, weights, mean, square] = exactly(task.inputs())?.map(|x| dense::<T>(x, &order));
    let [a, b, c] = [0, 1, 2].map(|index| Unwritten::new(task, index, &order));
    let mut new = [a?, b?, c?];
    let (rate, epsilon) = (T::from_f64(op.rate), T::from_f64(op.epsilon));
    let old = [&*weights?, &*mean?, &*square?];
    optim::adam(op.betas, rate, epsilon, &gradient?, old, new.each_mut().map(Unwritten::elements))?;
    Ok(new.map(Unwritten::finish).into())
}
