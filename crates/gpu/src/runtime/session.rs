//! One op that runs without a script: its kernels are traced and compiled, and its work is written down.

use std::cell::RefCell;
use std::sync::Arc;

use overdub_core::backend::Storage;
use overdub_core::op::{Op, Outputs, RequireFinite, Spec};
use overdub_core::{DType, Device, Result, Tensor};

use super::command::{Command, Launch, Work};
use super::faults::CheckSite;
use super::scripts::Draft;
use super::trials::{self, Owner};
use super::{Launcher, Offer, Runtime, lock, rehearsal};
use crate::driver::Driver;
use crate::language::trace::{self, Buffer, Request, Traced};
use crate::ops::features::FEATURES;
use crate::{Target, Traffic};

pub(super) struct Session<'a, D: Driver> {
    pub(super) runtime: &'a Runtime<D>,
    pub(super) draft: RefCell<Draft<D>>,
}

impl<'a, D: Driver> Session<'a, D> {
    pub(super) fn new(runtime: &'a Runtime<D>, inputs: &[&Tensor]) -> Self {
        Self { runtime, draft: Draft::new(inputs).into() }
    }

    pub(super) fn submit(&self, command: Command<D>, operands: &[&Storage]) -> Result<()> {
        let command = Arc::new(command);
        self.runtime.submit(&command, operands)?;
        self.draft.borrow_mut().add_command(command, operands);
        Ok(())
    }

    /// Traces a kernel with those of the device's features that have passed their trials.
    fn trace(&self, request: Request<'_>, kernel: &dyn Fn()) -> Result<Traced> {
        let (mut target, device) = (self.target(), request.writes[0].device());
        let mut traced = trace::trace(target, request, kernel)?;
        for feature in FEATURES {
            let is_used = traced.stages.iter().any(|stage| (feature.is_used_by)(&stage.program));
            if is_used && !self.trusts(feature.name, &|| (feature.trial)(device))? {
                (feature.disable)(&mut target);
                traced = trace::trace(target, request, kernel)?;
            }
        }
        Ok(traced)
    }

    /// Allocates an empty queue of child launches, with room for `words`.
    fn child_queue(&self, device: &Device, words: usize) -> Result<Storage> {
        let queue = self.runtime.allocate(device, DType::I32, words)?;
        self.runtime.driver.write(self.runtime.memory(&queue)?.buffer.get(), &[0; 4])?;
        Ok(queue)
    }
}

impl<D: Driver> Launcher for Session<'_, D> {
    fn target(&self) -> Target {
        self.runtime.target
    }

    fn allocate(&self, device: &Device, dtype: DType, len: usize) -> Result<Storage> {
        let storage = self.runtime.allocate(device, dtype, len)?;
        self.draft.borrow_mut().add_allocation(&storage);
        Ok(storage)
    }

    fn launch(&self, request: Request<'_>, kernel: &dyn Fn()) -> Result<()> {
        let Request { name, grid, writes, reads, is_checked } = request;
        grid.check()?;
        if grid.thread_count() == 0 {
            return Ok(());
        }
        let Traced { stages, buffers, sites } = self.trace(request, kernel)?;
        if rehearsal::is_running() {
            self.draft.borrow_mut().is_spoiled = true;
            let (programs, kernels) =
                (stages.into_iter().map(|stage| stage.program), lock(&self.runtime.kernels));
            rehearsal::note_missing(programs.filter(|program| !kernels.contains_key(program)));
            return Ok(());
        }
        let (mut operands, mut bindings) = (Vec::new(), Vec::new());
        for buffer in buffers {
            let binding = (operands.len(), buffer.bytes());
            let storage = match buffer {
                Buffer::Tensor { storage, .. } => Some(storage),
                Buffer::Queue(words) => Some(self.child_queue(writes[0].device(), words)?),
                Buffer::Faults => None,
            };
            bindings.push(storage.is_some().then_some(binding));
            operands.extend(storage);
        }
        let launches = stages.into_iter().map(|stage| {
            Ok(Launch {
                kernel: self.runtime.compiled(&stage.program)?,
                parameters: stage.parameters,
                fault_slot: stage.fault_slot,
                bindings: stage.buffers.iter().flatten().map(|&buffer| bindings[buffer]).collect(),
            })
        });
        let command = Command {
            work: Work::Kernels(launches.collect::<Result<_>>()?),
            writes: writes.len(),
            check_site: (!sites.is_empty())
                .then(|| Arc::new(CheckSite { name, sites, is_users: is_checked })),
            traffic: Traffic::of_kernel(writes, reads),
        };
        self.submit(command, &Vec::from_iter(&operands))
    }

    fn defer(&self, check: &RequireFinite, values: &Tensor) -> Result<()> {
        self.draft.borrow_mut().is_spoiled = true;
        if rehearsal::is_running() {
            return Ok(());
        }
        let (buffer, mut queue) =
            (&self.runtime.memory(values.storage())?.buffer, lock(&self.runtime.queue));
        let check = (check.clone(), Arc::clone(buffer), values.len());
        if let Some(tape) = queue.tape_for(&[values.storage()]) {
            tape.checks.push(check);
            return Ok(());
        }
        queue.deferred.make_room(&self.runtime.driver, 1).map(|()| queue.deferred.push(check))
    }

    fn offer(
        &self,
        op: &dyn Op,
        inputs: &[&Tensor],
        specs: &[Spec],
    ) -> Result<Option<(Outputs, bool)>> {
        // A trial of a built-in kernel would prove nothing if a library ran in its place.
        if trials::current_owner() == Some(Owner::Runtime) {
            return Ok(None);
        }
        let offer = Offer { session: self, op, inputs, specs, spreads: false.into() };
        Ok(self.runtime.driver.accept(&offer)?.map(|outputs| (outputs, offer.spreads.get())))
    }

    fn trusts(&self, name: &str, trial: &dyn Fn() -> Result<()>) -> Result<bool> {
        self.runtime.trusts(name, Owner::Runtime, trial)
    }
}
