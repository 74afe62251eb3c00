//! How an op states its batching rule, which computes it for every sample of a `vmap` at once.

use std::cell::Cell;
use std::fmt;
use std::ops::RangeBounds;

use smallvec::SmallVec;

use super::{Op, Outputs, Spec, apply};
use crate::batching::Level;
use crate::context::seam::decompose;
use crate::error::ensure;
use crate::ops::stack;
use crate::size::{self, Size, Sizes};
use crate::{Result, Tensor, within};

/// The call that a [batching rule](Op::batch) is asked about.
///
/// Each input is either *batched*, with one sample at each position of a new first axis, or
/// *shared* by all samples. The rule returns batched results. Most rules are one call of a method
/// below:
///
/// | The op | Its rule |
/// |---|---|
/// | Is element-wise, and its inputs broadcast | `batch.elementwise(self)` |
/// | Takes any leading axes, as `[…, rows, columns]` | `batch.leading(self, ..)` |
/// | Works along an axis | `batch.leading(&Self { axis: self.axis + 1 }, ..)` |
/// | Takes one batch axis on its first input, and then weights | `batch.merged(self, ..1)` |
///
/// ```
/// use overdub::op::{self, Batch, Op, Outputs, Spec};
/// use overdub::prelude::*;
///
/// #[derive(Clone, Debug)]
/// struct CubeRoot;
///
/// impl Op for CubeRoot {
///     fn name(&self) -> &str {
///         "cube_root"
///     }
///
///     fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
///         let [x] = op::exactly(inputs)?;
///         Ok(Spec::like(x).into())
///     }
///
///     fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
///         let roots = inputs[0].to_vec::<f64>()?.into_iter().map(f64::cbrt).collect();
///         Ok(Some(Tensor::from_vec::<f64>(roots, inputs[0].shape())?.into()))
///     }
///
///     fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
///         batch.elementwise(self)
///     }
/// }
///
/// let xs = Tensor::from_vec(vec![8.0, 27.0], [2])?;
/// let roots = overdub::vmap(&xs, |x| op::apply(&CubeRoot, &[x])?.one())?;
/// assert_eq!(roots.round()?.to_vec::<f64>()?, [2.0, 3.0]);
/// # Ok::<(), overdub::Error>(())
/// ```
pub struct Batch<'a> {
    pub(crate) level: Level,
    /// The inputs as the mapped function holds them.
    samples: &'a [&'a Tensor],
    inputs: SmallVec<[&'a Tensor; 4]>,
    specs: &'a [Spec],
    /// Whether the rule has said that some of its results lack the batch axis.
    may_share: Cell<bool>,
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("size", &self.size())
            .field("inputs", &self.inputs)
            .finish_non_exhaustive()
    }
}

impl<'a> Batch<'a> {
    pub(crate) fn new(level: Level, samples: &'a [&'a Tensor], specs: &'a [Spec]) -> Self {
        let inputs = samples.iter().map(|x| level.unwrapped(x)).collect();
        Self { level, samples, inputs, specs, may_share: false.into() }
    }

    /// The number of samples, which may [vary](crate::size) in a compiled function.
    pub fn size(&self) -> Size {
        self.level.size
    }

    /// The inputs. Those that [are batched](Self::is_batched) have the batch as their first axis.
    pub fn inputs(&self) -> &[&'a Tensor] {
        &self.inputs
    }

    /// Whether this input differs from sample to sample.
    pub fn is_batched(&self, index: usize) -> bool {
        self.samples.get(index).is_some_and(|sample| self.inputs[index].rank() > sample.rank())
    }

    /// The sizes of one sample of this input.
    pub fn sample_dims(&self, index: usize) -> &'a [Size] {
        self.samples.get(index).map_or(&[], |sample| sample.dims())
    }

    /// This input with the batch axis. One that is shared is repeated along it, as a view.
    pub fn batched(&self, index: usize) -> Result<Tensor> {
        ensure!(index < self.samples.len(), Invalid, "there is no input {index}");
        self.level.batched(self.samples[index])
    }

    /// The rule for an element-wise `op`, whose inputs broadcast against each other.
    pub fn elementwise(&self, op: &dyn Op) -> Result<Option<Outputs>> {
        let rank = self.samples.iter().map(|sample| sample.rank()).max().unwrap_or_default();
        self.apply_changed(op, |index| self.is_batched(index).then(|| self.aligned(index, rank)))
            .map(Some)
    }

    /// The rule for an `op` that accepts one more leading axis on this range of its inputs, and
    /// then has it on each result. It returns `None` if any other input is batched.
    pub fn leading(&self, op: &dyn Op, inputs: impl RangeBounds<usize>) -> Result<Option<Outputs>> {
        if self.is_any_batched(|index| !inputs.contains(&index)) {
            return Ok(None);
        }
        let lacks_axis = |index: usize| inputs.contains(&index) && !self.is_batched(index);
        self.apply_changed(op, |index| lacks_axis(index).then(|| self.batched(index))).map(Some)
    }

    /// The rule for an `op` that has a batch of its own, as the first axis of this range of its
    /// inputs and of each result. The two batches become one. It returns `None` if any other input
    /// is batched.
    pub fn merged(&self, op: &dyn Op, inputs: impl RangeBounds<usize>) -> Result<Option<Outputs>> {
        let axes = (0..self.samples.len()).map(|index| inputs.contains(&index).then_some(0));
        self.merged_along(op, &Vec::from_iter(axes), &vec![0; self.specs.len()])
    }

    /// Like [`merged`](Self::merged), with the axis of each input and each result along which the
    /// samples lie end to end. An input that has no such axis must be shared.
    pub fn merged_along(
        &self,
        op: &dyn Op,
        input_axes: &[Option<usize>],
        result_axes: &[usize],
    ) -> Result<Option<Outputs>> {
        let axis_of = |index: usize| input_axes.get(index).copied().flatten();
        if self.is_any_batched(|index| axis_of(index).is_none()) {
            return Ok(None);
        }
        let merge = |index: usize, axis: usize| {
            let merged = self.samples[index].dim(axis)? * self.size();
            let moved = self.batched(index)?.move_axis(0, axis)?;
            moved.reshape(size::resized(self.sample_dims(index), axis, merged))
        };
        let results = self.apply_changed(op, |index| Some(merge(index, axis_of(index)?)))?;
        let split = |((y, spec), &axis): ((&Tensor, &Spec), &usize)| {
            ensure!(axis < spec.dims().len(), Invalid, "a result has no axis {axis}");
            let mut dims = Sizes::from(spec.dims());
            dims.insert(axis, self.size());
            y.reshape(dims)?.move_axis(axis, 0)
        };
        results.iter().zip(self.specs).zip(result_axes).map(split).collect::<Result<_>>().map(Some)
    }

    /// Batches each part of a composite `op`, or returns `None` if it has no parts. A derivative
    /// around the `vmap` then follows those parts, and not the op's own rule.
    pub fn decomposed(&self, op: &dyn Op) -> Result<Option<Outputs>> {
        let parts = within(self.level, || decompose(op, self.samples, self.specs))?;
        let Some(results) = parts else { return Ok(None) };
        self.sharing(results.iter().map(|y| self.level.unwrapped(y).clone()).collect())
    }

    /// Runs `op` on one sample after another, and stacks the results.
    pub fn looped(&self, op: &dyn Op) -> Result<Option<Outputs>> {
        let count = self.size().get()?;
        if count == 0 {
            let empty = self.specs.iter().map(|spec| self.level.batched_spec(spec).filled(0));
            return empty.collect::<Result<_>>().map(Some);
        }
        let slices = (0..self.samples.len())
            .map(|index| self.is_batched(index).then(|| self.inputs[index].unstack(0)).transpose());
        let slices = slices.collect::<Result<Vec<_>>>()?;
        let run = |sample: usize| {
            self.apply_changed(op, |index| Some(Ok(slices[index].as_ref()?[sample].clone())))
        };
        let results = (0..count).map(run).collect::<Result<Vec<_>>>()?;
        let stacked = |index: usize| stack(results.iter().map(|all| &all[index]), 0);
        (0..self.specs.len()).map(stacked).collect::<Result<_>>().map(Some)
    }

    /// Returns results of which some are the same for every sample. Those lack the batch axis.
    pub fn sharing(&self, results: Outputs) -> Result<Option<Outputs>> {
        self.may_share.set(true);
        Ok(Some(results))
    }

    /// This input, which is batched, with axes of size 1 after the batch so that a sample has
    /// `rank` axes.
    pub(crate) fn aligned(&self, index: usize, rank: usize) -> Result<Tensor> {
        let dims = self.sample_dims(index);
        let mut aligned = Sizes::from_elem(1.into(), 1 + rank - dims.len());
        aligned[0] = self.size();
        aligned.extend_from_slice(dims);
        self.inputs[index].reshape(aligned)
    }

    /// Whether an input is batched whose index `is_among` accepts.
    pub(crate) fn is_any_batched(&self, is_among: impl Fn(usize) -> bool) -> bool {
        (0..self.samples.len()).any(|index| is_among(index) && self.is_batched(index))
    }

    /// Checks what a rule returned, and gives it the form that the mapped function holds.
    pub(crate) fn samples_of(&self, results: &Outputs) -> Result<Outputs> {
        let (found, expected) = (results.len(), self.specs.len());
        ensure!(found == expected, Context, "its batching rule gave {found} of {expected} results");
        let sample = |(y, spec): (&Tensor, &Spec)| {
            if self.may_share.get() && y.rank() == spec.dims().len() {
                return Ok(y.clone());
            }
            let expected = self.level.batched_spec(spec);
            let fits = expected.fits(y) && y.dtype() == spec.dtype();
            ensure!(fits, Context, "its batching rule gave {y:?} in place of {expected:?}");
            self.level.sample(y.clone())
        };
        results.iter().zip(self.specs).map(sample).collect()
    }

    /// Applies `op` to the inputs, with each replaced for which `change` returns a tensor.
    fn apply_changed(
        &self,
        op: &dyn Op,
        change: impl Fn(usize) -> Option<Result<Tensor>>,
    ) -> Result<Outputs> {
        let changed = (0..self.inputs.len()).map(|index| change(index).transpose());
        let changed = changed.collect::<Result<SmallVec<[_; 4]>>>()?;
        let inputs = changed.iter().zip(&self.inputs).map(|(new, old)| new.as_ref().unwrap_or(old));
        apply(op, &SmallVec::<[_; 4]>::from_iter(inputs))
    }
}
