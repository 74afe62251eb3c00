//! Element-wise maps, which compute each output element from the inputs at the same position.

use overdub_core::{DType, Result, Tensor};

use super::{Job, order};
use crate::language::unravel;
use crate::{Grid, Value, kernel, thread};

/// Returns views of `tensors` broadcast to `shape`, and the sizes of each of `groups`. The axes of
/// each group are merged as far as all the tensors allow, so that a thread has the fewest divisions
/// to do.
pub(super) fn merged<const N: usize>(
    tensors: &[&Tensor],
    shape: &[usize],
    groups: [&[usize]; N],
) -> Result<(Vec<Tensor>, [Vec<usize>; N])> {
    let stride = |x: &Tensor, axis: usize| {
        let source_axis = (axis + x.rank())
            .checked_sub(shape.len())
            .filter(|&source_axis| x.shape()[source_axis] != 1);
        source_axis.map_or(0, |source_axis| x.strides()[source_axis])
    };
    // For each merged axis, this holds the innermost of its original axes.
    let mut innermost = Vec::new();
    let sizes = groups.map(|axes| {
        let mut sizes = Vec::new();
        for &axis in axes.iter().filter(|&&axis| shape[axis] != 1) {
            let follows = |&outer: &usize| {
                tensors.iter().all(|x| stride(x, outer) == stride(x, axis) * shape[axis])
            };
            match sizes.last_mut().zip(innermost.last_mut().filter(|outer| follows(outer))) {
                Some((size, outer)) => (*size, *outer) = (*size * shape[axis], axis),
                None => {
                    sizes.push(shape[axis]);
                    innermost.push(axis);
                }
            }
        }
        sizes
    });
    let view = |x: &&Tensor| {
        let strides = Vec::from_iter(innermost.iter().map(|&axis| stride(x, axis)));
        x.storage().clone().into_view(&sizes.concat(), &strides, x.offset())
    };
    Ok((tensors.iter().map(view).collect::<Result<_>>()?, sizes))
}

#[kernel(crate = "crate")]
pub(super) fn load_all(tensors: &[Tensor], at: &[Value]) -> Vec<Value> {
    tensors.iter().map(|x| x[at]).collect()
}

/// Stores each value in its tensor at `at`, converted to that tensor's type.
#[kernel(crate = "crate")]
pub(super) fn store_all(tensors: &[Tensor], at: &[Value], values: &[Value]) {
    for (x, value) in tensors.iter().zip(values) {
        x.clone()[at] = value.cast(x.dtype());
    }
}

impl Job<'_> {
    /// Fills `outputs`, which have one shape, with a function of `inputs`, which broadcast to it.
    pub(super) fn map_into<const N: usize>(
        self,
        outputs: [&Tensor; N],
        inputs: &[&Tensor],
        function: impl Fn(&[Value]) -> [Value; N],
    ) -> Result<()> {
        let (shape, order) = (outputs[0].shape(), order::of(outputs[0]));
        let (views, [sizes]) = merged(&[&outputs[..], inputs].concat(), shape, [&order])?;
        self.launch(Grid::threads(outputs[0].len()), &outputs, inputs, || {
            let at = unravel(thread(), &sizes);
            store_all(&views[..N], &at, &function(&load_all(&views[N..], &at)));
        })
    }

    /// Like `map_into`, but returns a new row-major tensor.
    pub(super) fn map(
        self,
        (shape, dtype): (&[usize], DType),
        inputs: &[&Tensor],
        function: impl Fn(&[Value]) -> Value,
    ) -> Result<Tensor> {
        let y = self.blank(shape, dtype)?;
        self.map_into([&y], inputs, |values| [function(values)])?;
        Ok(y)
    }

    /// Like `map_into`, but returns the op's first result. It has the memory layout of the first
    /// input that has the full shape and isn't a broadcast view.
    pub(super) fn map_result(
        self,
        inputs: &[&Tensor],
        function: impl Fn(&[Value]) -> Value,
    ) -> Result<Tensor> {
        let (shape, dtype) = (self.specs[0].shape(), self.specs[0].dtype());
        let y = match inputs.iter().find(|x| x.shape() == shape && !order::repeats(x)) {
            Some(leader) => self.blank_like(leader, shape, dtype)?,
            None => self.blank(shape, dtype)?,
        };
        self.map_into([&y], inputs, |values| [function(values)])?;
        Ok(y)
    }

    /// Returns a row-major copy of `x`, converted to `dtype`.
    pub(super) fn converted(self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        self.map((x.shape(), dtype), &[x], |values| values[0])
    }

    /// Casts and reshapes the row-major `x` to be the op's result `index`, which must have as many
    /// elements.
    pub(super) fn rounded(self, x: Tensor, index: usize) -> Result<Tensor> {
        let spec = &self.specs[index];
        let x = if x.dtype() == spec.dtype() { x } else { self.converted(&x, spec.dtype())? };
        x.storage().clone().into_tensor(spec.shape())
    }
}
