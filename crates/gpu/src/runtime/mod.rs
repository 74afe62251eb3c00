//! A back end made of a driver and the built-in kernels.

mod deferred;
mod faults;
mod offer;
mod pool;
mod replay;
mod tape;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use deferred::Deferred;
pub(crate) use faults::FAULT_BYTES;
use faults::{CheckSite, Faults, PendingChecks};
pub use offer::Offer;
use overdub_core::backend::{Backend, Repeater, Storage, Task};
use overdub_core::op::{InPlace, Op, Outputs, RequireFinite, Spec};
use overdub_core::{DType, Device, Error, ErrorKind, Result, Tensor, ensure};
use pool::{Pool, Pooled};
use replay::Replayer;
use tape::Tape;

use crate::driver::{Driver, Program};
use crate::language::trace::{self, Buffer, Request, Stage, Traced};
use crate::{Target, ops};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The interface through which ops use a runtime, whatever its driver.
pub(crate) trait Launcher {
    fn target(&self) -> Target;

    /// Allocates uninitialised storage.
    fn allocate(&self, device: &Device, dtype: DType, len: usize) -> Result<Storage>;

    /// Traces and queues a kernel. It may write only to storage that no tensor outside the op
    /// shares.
    fn launch(&self, request: Request<'_>, kernel: &dyn Fn()) -> Result<()>;

    /// Defers `check` of these contiguous values to the next read of any tensor. That read fails if
    /// the check does.
    fn defer(&self, check: &RequireFinite, values: &Tensor) -> Result<()>;

    /// Offers an op to the driver. If the driver runs it, this returns the results and whether the
    /// algorithm [spread](Offer::spreads_non_finite) NaNs.
    fn offer(
        &self,
        op: &dyn Op,
        inputs: &[&Tensor],
        specs: &[Spec],
    ) -> Result<Option<(Outputs, bool)>>;
}

pub(crate) struct Gpu<D: Driver>(Arc<Runtime<D>>);

struct Runtime<D: Driver> {
    driver: D,
    pool: Pool<D::Buffer>,
    kernels: Mutex<HashMap<Program, Arc<D::Kernel>>>,
    /// This lock is held while work is queued, so that no round of checks ends in the middle of a
    /// launch.
    queue: Mutex<Queue<D>>,
}

struct Queue<D: Driver> {
    faults: Faults<D::Buffer>,
    deferred: Deferred<D::Buffer>,
    tape: Option<Tape<D>>,
}

/// A tensor's storage.
struct Memory<B> {
    buffer: Arc<Pooled<B>>,
    /// A number that is unique to this storage, and that changes when the storage is written in
    /// place.
    serial: u64,
    pending: Mutex<PendingChecks>,
}

fn next_serial() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    COUNT.fetch_add(1, Ordering::Relaxed)
}

impl<D: Driver> Gpu<D> {
    pub(crate) fn new(driver: D) -> Self {
        let queue =
            Mutex::new(Queue { faults: Faults::new(), deferred: Deferred::new(), tape: None });
        Self(Arc::new(Runtime { driver, pool: Pool::new(), kernels: Mutex::default(), queue }))
    }
}

impl<D: Driver> Queue<D> {
    /// Returns the tape, if this thread is recording one. If another thread is, this tells the tape
    /// that `used` is accessed outside it.
    fn tape_for<'a>(&mut self, used: impl Iterator<Item = &'a Storage>) -> Option<&mut Tape<D>> {
        let tape = self.tape.as_mut()?;
        if tape.is_this_threads() {
            return Some(tape);
        }
        used.for_each(|storage| tape.note_outside_use(storage));
        None
    }
}

impl<D: Driver> Runtime<D> {
    fn take(&self, bytes: usize) -> Result<Pooled<D::Buffer>> {
        self.pool.take(bytes, |bytes| self.driver.allocate(bytes))
    }

    fn storage(
        &self,
        device: &Device,
        dtype: DType,
        len: usize,
        take: impl FnOnce(usize) -> Result<Arc<Pooled<D::Buffer>>>,
    ) -> Result<Storage> {
        ensure!(
            self.target().has(dtype),
            Unsupported,
            "{device} has no {dtype}; cast to another type first"
        );
        let (buffer, serial) = (take(len * dtype.size())?, next_serial());
        Ok(Storage::new(device, dtype, len, Memory { buffer, serial, pending: Mutex::default() }))
    }

    fn memory<'a>(&self, storage: &'a Storage) -> Result<&'a Memory<D::Buffer>> {
        let name = self.driver.name();
        let foreign = || Error::new(ErrorKind::Device, format!("{name} didn't make this storage"));
        storage.data().ok_or_else(foreign)
    }

    /// Returns the storage's serial and the offset of `x`. Two tensors with the same layout and
    /// origin have the same elements.
    fn origin(&self, x: &Tensor) -> Result<(u64, usize)> {
        Ok((self.memory(x.storage())?.serial, x.offset()))
    }

    /// Outputs inherit these pending checks and those of the inputs, so that reading one reports a failure upstream. The queue must be held.
    fn pass_checks_on(
        &self,
        mut pending: PendingChecks,
        writes: &[&Tensor],
        reads: &[&Tensor],
    ) -> Result<()> {
        for x in reads {
            pending.inherit(&lock(&self.memory(x.storage())?.pending))?;
        }
        for x in writes {
            lock(&self.memory(x.storage())?.pending).clone_from(&pending);
        }
        Ok(())
    }

    fn compiled(&self, program: &Program) -> Result<Arc<D::Kernel>> {
        let mut kernels = lock(&self.kernels);
        if let Some(kernel) = kernels.get(program) {
            return Ok(Arc::clone(kernel));
        }
        let kernel = Arc::new(self.pool.making_room(|| self.driver.compile(program))?);
        kernels.insert(program.clone(), Arc::clone(&kernel));
        Ok(kernel)
    }

    /// Allocates the memory for a queue of child launches. Returns `None` for any other buffer.
    fn scratch(&self, buffer: &Buffer) -> Result<Option<Pooled<D::Buffer>>> {
        let Buffer::Queue(_) = buffer else { return Ok(None) };
        let queue = self.take(buffer.bytes())?;
        self.driver.write(queue.get(), &[0; 4])?;
        Ok(Some(queue))
    }
}

impl<D: Driver> Launcher for Runtime<D> {
    fn target(&self) -> Target {
        self.driver.target()
    }

    fn allocate(&self, device: &Device, dtype: DType, len: usize) -> Result<Storage> {
        self.storage(device, dtype, len, |bytes| {
            match lock(&self.queue).tape_for(std::iter::empty()) {
                Some(tape) => tape.scratch(bytes, || self.take(bytes)),
                None => self.take(bytes).map(Arc::new),
            }
        })
    }

    fn launch(&self, request: Request<'_>, kernel: &dyn Fn()) -> Result<()> {
        request.grid.check()?;
        if request.grid.thread_count() == 0 {
            return Ok(());
        }
        let Traced { stages, buffers, sites } = trace::trace(self.target(), request, kernel)?;
        let kernels =
            stages.iter().map(|stage| self.compiled(&stage.program)).collect::<Result<Vec<_>>>()?;
        let scratch =
            buffers.iter().map(|buffer| self.scratch(buffer)).collect::<Result<Vec<_>>>()?;

        let check_site = (!sites.is_empty()).then(|| {
            Arc::new(CheckSite { name: request.name, sites, is_users: request.is_checked })
        });

        let mut queue = lock(&self.queue);
        let (slot, pending) = queue.faults.admit(&self.driver, check_site.as_slice())?;
        // An op may fill one result in several launches.
        let used = [request.reads, request.writes].concat();
        self.pass_checks_on(pending, request.writes, &used)?;
        let mut taped_slot = None;
        for (Stage { mut parameters, buffers: stage_buffers, fault_slot, .. }, kernel) in
            stages.into_iter().zip(kernels)
        {
            let stage_buffers = Vec::from_iter(stage_buffers.into_iter().flatten());
            fault_slot.into_iter().for_each(|parameter| parameters[parameter] = slot as u32);
            let bound = stage_buffers.iter().filter_map(|&number| {
                let buffer = match &buffers[number] {
                    Buffer::Tensor { storage, .. } => self.memory(storage).ok()?.buffer.get(),
                    Buffer::Faults => queue.faults.buffer()?,
                    Buffer::Queue(_) => scratch[number].as_ref()?.get(),
                };
                Some((buffer, buffers[number].bytes()))
            });
            self.driver.launch(&kernel, &Vec::from_iter(bound), &parameters)?;

            if let Some(tape) = queue.tape_for(used.iter().map(|x| x.storage())) {
                if let Some((parameter, check_site)) = fault_slot.zip(check_site.as_ref()) {
                    parameters[parameter] =
                        *taped_slot.get_or_insert_with(|| tape.admit(check_site)) as u32;
                }
                tape.launch(
                    kernel,
                    stage_buffers.iter().map(|&number| &buffers[number]),
                    parameters,
                );
            }
        }
        Ok(())
    }

    fn defer(&self, check: &RequireFinite, values: &Tensor) -> Result<()> {
        let (buffer, mut queue) = (&self.memory(values.storage())?.buffer, lock(&self.queue));
        if let Some(tape) = queue.tape_for([values.storage()].into_iter()) {
            tape.checks.push((check.clone(), Arc::clone(buffer), values.len()));
            return Ok(());
        }
        queue.deferred.push(&self.driver, check, Arc::clone(buffer), values.len())
    }

    fn offer(
        &self,
        op: &dyn Op,
        inputs: &[&Tensor],
        specs: &[Spec],
    ) -> Result<Option<(Outputs, bool)>> {
        let offer = Offer { runtime: self, op, inputs, specs, spreads: false.into() };
        Ok(self.driver.accept(&offer)?.map(|outputs| (outputs, offer.spreads.get())))
    }
}

impl<D: Driver> Backend for Gpu<D> {
    fn name(&self) -> &str {
        self.0.driver.name()
    }

    fn description(&self) -> String {
        self.0.driver.description()
    }

    fn has_fast_bf16(&self) -> bool {
        self.0.driver.has_fast_bf16()
    }

    /// A tape treats an upload as a constant, so an upload never uses the tape's scratch memory.
    fn upload(&self, device: &Device, dtype: DType, bytes: &[u8]) -> Result<Storage> {
        let (Self(runtime), len) = (self, bytes.len() / dtype.size());
        let storage =
            runtime.storage(device, dtype, len, |size| runtime.take(size).map(Arc::new))?;
        runtime.driver.write(runtime.memory(&storage)?.buffer.get(), bytes)?;
        Ok(storage)
    }

    fn download(&self, storage: &Storage, elements: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let Self(runtime) = self;
        let Memory { buffer, pending, .. } = runtime.memory(storage)?;
        let (mut queue, pending) = (lock(&runtime.queue), lock(pending).clone());
        queue.tape.iter_mut().for_each(|tape| tape.note_outside_use(storage));
        if pending.are_open()? {
            queue.faults.settle(&runtime.driver)?;
            pending.are_open()?;
        }
        queue.deferred.conclude(&runtime.driver)?;
        drop(queue);
        runtime.driver.read(buffer.get(), elements.start * storage.dtype().size(), bytes)
    }

    fn run(&self, task: &mut Task<'_>) -> Result<Option<Outputs>> {
        ops::run(&*self.0, task)
    }

    fn accepts_in_place(&self, job: &InPlace<'_>) -> bool {
        ops::accepts_in_place(&*self.0, job)
    }

    fn run_in_place(&self, job: &mut InPlace<'_>) -> Result<()> {
        for x in job.donated_mut() {
            if let Some(memory) = x.data_mut::<Memory<D::Buffer>>() {
                memory.serial = next_serial();
            }
        }
        ops::run_in_place(&*self.0, job)
    }

    fn repeater(&self) -> Option<Box<dyn Repeater>> {
        Some(Box::new(Replayer::new(Arc::clone(&self.0))))
    }
}
