//! A back end made of a driver and the built-in kernels.

mod faults;
mod pool;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) use faults::FAULT_BYTES;
use faults::{Doubts, Faults, Suspect};
use overdub_core::backend::{Backend, Storage, Task};
use overdub_core::op::Outputs;
use overdub_core::{DType, Device, Error, ErrorKind, Result, ensure};
use pool::{Pool, Pooled};

use crate::driver::{Driver, Program};
use crate::language::trace::{self, Buffer, Request, Stage, Traced};
use crate::{Target, ops};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A runtime as the ops see it, whatever its driver.
pub(crate) trait Launcher {
    fn target(&self) -> Target;

    /// Storage with anything in it.
    fn allocate(&self, device: &Device, dtype: DType, len: usize) -> Result<Storage>;

    /// What is written must be storage that no tensor outside of the op has yet.
    fn launch(&self, request: Request<'_>, kernel: &dyn Fn()) -> Result<()>;
}

pub(crate) struct Runtime<D: Driver> {
    driver: D,
    pool: Pool<D::Buffer>,
    kernels: Mutex<HashMap<Program, Arc<D::Kernel>>>,
    /// It is held while a launch is queued, so that no round ends in the middle of one.
    faults: Mutex<Faults<D::Buffer>>,
}

/// A tensor's storage.
struct Memory<B> {
    buffer: Pooled<B>,
    doubts: Mutex<Doubts>,
}

impl<D: Driver> Runtime<D> {
    pub(crate) fn new(driver: D) -> Self {
        Self { driver, pool: Pool::new(), kernels: Mutex::default(), faults: Faults::new().into() }
    }

    fn take(&self, bytes: usize) -> Result<Pooled<D::Buffer>> {
        self.pool.take(bytes, |bytes| self.driver.allocate(bytes))
    }

    fn memory<'a>(&self, storage: &'a Storage) -> Result<&'a Memory<D::Buffer>> {
        let foreign =
            || Error::new(ErrorKind::Device, format!("{} didn't make this storage", self.name()));
        storage.data().ok_or_else(foreign)
    }

    fn compiled(&self, program: &Program) -> Result<Arc<D::Kernel>> {
        let mut kernels = lock(&self.kernels);
        if let Some(kernel) = kernels.get(program) {
            return Ok(Arc::clone(kernel));
        }
        let kernel = Arc::new(self.driver.compile(program)?);
        kernels.insert(program.clone(), Arc::clone(&kernel));
        Ok(kernel)
    }

    /// Memory for a buffer that isn't a tensor's or the device's own.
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
        let name = self.name();
        ensure!(
            self.target().has(dtype),
            Unsupported,
            "{name} has no {dtype}; cast to another type first"
        );
        let memory = Memory { buffer: self.take(len * dtype.size())?, doubts: Mutex::default() };
        Ok(Storage::new(device, dtype, len, memory))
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

        let mut faults = lock(&self.faults);
        let suspect = Suspect { name: request.name, sites, is_users: request.is_checked };
        let (slot, mut doubts) = match suspect.sites.is_empty() {
            true => Default::default(),
            false => faults.admit(&self.driver, suspect)?,
        };
        for x in request.reads.iter().chain(request.writes) {
            doubts.inherit(&lock(&self.memory(x.storage())?.doubts))?;
        }
        for x in request.writes {
            lock(&self.memory(x.storage())?.doubts).clone_from(&doubts);
        }
        for (Stage { mut parameters, buffers: own, fault_slot, .. }, kernel) in
            stages.into_iter().zip(kernels)
        {
            fault_slot.into_iter().for_each(|parameter| parameters[parameter] = slot as u32);
            let bound = own.into_iter().flatten().filter_map(|number| {
                let buffer = match &buffers[number] {
                    Buffer::Tensor { storage, .. } => self.memory(storage).ok()?.buffer.get(),
                    Buffer::Faults => faults.buffer()?,
                    Buffer::Queue(_) => scratch[number].as_ref()?.get(),
                };
                Some((buffer, buffers[number].bytes()))
            });
            self.driver.launch(&kernel, &Vec::from_iter(bound), &parameters)?;
        }
        Ok(())
    }
}

impl<D: Driver> Backend for Runtime<D> {
    fn name(&self) -> &str {
        self.driver.name()
    }

    fn description(&self) -> String {
        self.driver.description()
    }

    fn upload(&self, device: &Device, dtype: DType, bytes: &[u8]) -> Result<Storage> {
        let storage = self.allocate(device, dtype, bytes.len() / dtype.size())?;
        self.driver.write(self.memory(&storage)?.buffer.get(), bytes)?;
        Ok(storage)
    }

    fn download(&self, storage: &Storage, elements: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let Memory { buffer, doubts } = self.memory(storage)?;
        let doubts = lock(doubts).clone();
        if doubts.remain()? {
            lock(&self.faults).settle(&self.driver)?;
            doubts.remain()?;
        }
        self.driver.read(buffer.get(), elements.start * storage.dtype().size(), bytes)
    }

    fn run(&self, task: &mut Task<'_>) -> Result<Option<Outputs>> {
        ops::run(self, task)
    }
}
