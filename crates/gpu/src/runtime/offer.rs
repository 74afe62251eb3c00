//! Letting a driver run an op in its vendor's library.

use std::cell::Cell;
use std::fmt;
use std::sync::Mutex;

use overdub_core::op::{Op, Spec};
use overdub_core::{DType, Result, Tensor};

use super::Launcher;
use super::command::{Command, Work};
use super::session::Session;
use super::trials::Owner;
use crate::driver::Driver;
use crate::{Traffic, ops};

/// An op that a driver may run in place of the built-in kernel, with the helpers that it needs to
/// do so.
///
/// The work that the driver queues is kept, and queued again without another offer whenever the same
/// op comes with the same layouts, [`Settings`](crate::driver::Settings) and
/// [`revision`](Driver::revision). The driver may also call other ops, but is then asked every time.
pub struct Offer<'a, D: Driver> {
    pub(super) session: &'a Session<'a, D>,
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
        ops::blank(self.session, self.specs[0].device(), shape, order, dtype)
    }

    /// Allocates uninitialised gradients for a query, a key and a value, each with its order in memory. If
    /// those are slices of one tensor, so are the gradients, and joining them then takes no copy.
    pub fn blank_gradients(&self, inputs: [&Tensor; 3]) -> Result<[Tensor; 3]> {
        ops::blank_gradients(self.session, inputs)
    }

    /// Allocates a library's scratch memory. The tensor is its first byte.
    pub fn workspace(&self, bytes: usize) -> Result<Tensor> {
        self.session.allocate(self.specs[0].device(), DType::U8, bytes.max(1))?.into_tensor(&[])
    }

    /// Returns a dense copy of `x`. `order` lists its axes from the outermost in memory.
    pub fn copy(&self, x: &Tensor, order: &[usize]) -> Result<Tensor> {
        ops::copy(self.session, x, Some(order.to_vec()))
    }

    /// Queues `work`, which fills the [blank](Self::blank) tensors `writes` from `reads`. It is
    /// given the buffers of `writes` and then of `reads`. It is called again, with other buffers,
    /// whenever the op is repeated.
    pub fn queue(
        &self,
        writes: &[&Tensor],
        reads: &[&Tensor],
        work: impl Fn(&D, &[&D::Buffer]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let command = Command {
            work: Work::Library(Mutex::new(Box::new(work))),
            writes: writes.len(),
            check_site: None,
            traffic: Traffic::of_kernel(writes, reads),
        };
        self.session
            .submit(command, &Vec::from_iter(writes.iter().chain(reads).map(|x| x.storage())))
    }

    /// Asks to be offered this op again, because what the driver does now is a stopgap.
    pub fn offer_again(&self) {
        self.session.draft.borrow_mut().is_spoiled = true;
    }

    /// Whether the driver's fast path `name` may be used. The first call for each name runs `trial`,
    /// which should run the path on some samples, and [compare](crate::driver::expect_agreement) it with
    /// ordinary ops. Those don't take the path, since this returns `false` for it during its trial.
    ///
    /// If the trial fails, its error is shown as the reason why the path was dropped.
    pub fn trusts(&self, name: &str, trial: impl Fn() -> Result<()>) -> Result<bool> {
        self.session.runtime.trusts(name, Owner::Driver, &|| {
            self.offer_again();
            trial()
        })
    }

    /// Reports that a convolution used a transform (FFT or Winograd), in which one NaN or infinity
    /// spoils a whole tile. The results that aren't finite are then recomputed directly.
    pub fn spreads_non_finite(&self) {
        self.spreads.set(true);
    }
}
