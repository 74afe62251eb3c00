//! Letting a driver run an op in its vendor's library.

use std::cell::Cell;
use std::fmt;

use overdub_core::op::{Op, Spec};
use overdub_core::{DType, Result, Tensor};

use super::{Runtime, lock};
use crate::driver::Driver;
use crate::{Value, ops};

/// An op that a driver may run in place of the built-in kernel, and what it needs for that. It may also use
/// other ops.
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

    /// Its inputs, which may be any views.
    pub fn inputs(&self) -> &'a [&'a Tensor] {
        self.inputs
    }

    /// What its results must be.
    pub fn specs(&self) -> &'a [Spec] {
        self.specs
    }

    /// A dense tensor with anything in it. `order` lists its axes from the outermost in memory.
    pub fn blank(&self, shape: &[usize], order: &[usize], dtype: DType) -> Result<Tensor> {
        ops::blank(self.runtime, self.specs[0].device(), shape, order, dtype)
    }

    /// A dense tensor with a function of each element of `x`, in one kernel.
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

    /// Queues work that fills `writes`, which are [blank](Self::blank), from `reads`. It is given the buffers
    /// of both, in that order. It may be called again while the driver is recording.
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

    /// Says that a convolution went through a transform, in which one NaN or infinity spoils a whole tile.
    /// The results that aren't finite are then computed again directly.
    pub fn spreads_non_finite(&self) {
        self.spreads.set(true);
    }
}
