//! Letting a driver run an op in its vendor's library.

use std::cell::Cell;
use std::fmt;

use overdub_core::op::{Op, Spec};
use overdub_core::{DType, Result, Tensor};

use super::{Runtime, lock};
use crate::driver::Driver;
use crate::{Value, ops};

/// An op that a driver may run in place of the built-in kernel, with the helpers that it needs to
/// do so. The driver may also call other ops.
pub struct Offer<'a, D: Driver> {
    pub(super) runtime: &'a Runtime<D>,
    pub(super) op: &'a dyn Op,
    pub(super) inputs: &'a [&'a Tensor],
    pub(super) specs: &'a [Spec],
    pub(super) spreads: Cell<bool>,
}

impl<D: Driver> fmt::Debug for Offer<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offer")
            .field("op", &self.op)
            .field("inputs", &self.inputs)
            .finish_non_exhaustive()
    }
}

impl<'a, D: Driver> Offer<'a, D> {
    /// The op, which has been validated.
    pub fn op(&self) -> &'a dyn Op {
        self.op
    }

    /// Returns the op's inputs, which may have any strides and offsets.
    pub fn inputs(&self) -> &'a [&'a Tensor] {
        self.inputs
    }

    /// Returns the shapes, types and device that the results must have.
    pub fn specs(&self) -> &'a [Spec] {
        self.specs
    }

    /// Allocates an uninitialised dense tensor. `order` lists its axes from the outermost in
    /// memory.
    pub fn blank(&self, shape: &[usize], order: &[usize], dtype: DType) -> Result<Tensor> {
        ops::blank(self.runtime, self.specs[0].device(), shape, order, dtype)
    }

    /// Applies `function` to each element of `x` in one kernel, and returns a dense tensor with
    /// this `order` and `dtype`.
    pub fn map(
        &self,
        x: &Tensor,
        order: &[usize],
        dtype: DType,
        function: impl Fn(Value) -> Value,
    ) -> Result<Tensor> {
        let y = self.blank(x.shape(), order, dtype)?;
        ops::fill(self.runtime, &y, x, function).map(|()| y)
    }

    /// Queues `work`, which fills the [blank](Self::blank) tensors `writes` from `reads`. It is
    /// given the buffers of `writes` and then of `reads`. It may be called again while the driver
    /// is recording.
    pub fn queue(
        &self,
        writes: &[&Tensor],
        reads: &[&Tensor],
        work: impl Fn(&D, &[&D::Buffer]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (runtime, mut queue) = (self.runtime, lock(&self.runtime.queue));
        runtime.pass_checks_on(Default::default(), writes, reads)?;
        let storages = || writes.iter().chain(reads).map(|x| x.storage());
        let buffers = storages().map(|storage| Ok(runtime.memory(storage)?.buffer.get()));
        work(&runtime.driver, &buffers.collect::<Result<Vec<_>>>()?)?;
        if let Some(tape) = queue.tape_for(storages()) {
            let places = storages().map(|storage| tape.place(storage)).collect();
            tape.push(places, work);
        }
        Ok(())
    }

    /// Reports that a convolution used a transform (FFT or Winograd), in which one NaN or infinity
    /// spoils a whole tile. The results that aren't finite are then recomputed directly.
    pub fn spreads_non_finite(&self) {
        self.spreads.set(true);
    }
}
