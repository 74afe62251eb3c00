//! A back end made of a driver and the built-in kernels.

mod command;
mod constants;
mod deferred;
mod faults;
mod offer;
mod pool;
mod recording;
mod rehearsal;
mod replay;
mod scripts;
mod session;
mod tape;
mod trials;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use constants::Constants;
use deferred::Deferred;
pub(crate) use faults::FAULT_BYTES;
use faults::{Faults, PendingChecks};
use foldhash::HashMap;
pub use offer::Offer;
use overdub_core::backend::{Backend, DroppedPath, Repeater, Storage, Task};
use overdub_core::op::{ForEach, InPlace, Op, Outputs, RequireFinite, Spec};
use overdub_core::{DType, Device, Error, ErrorKind, Result, Tensor, ensure};
use pool::{Pool, Pooled};
use replay::Replayer;
use scripts::{Key, Scripts};
use session::Session;
use tape::Tape;
use trials::Verdicts;
pub use trials::expect_agreement;

use crate::driver::{Driver, Program};
use crate::language::trace::Request;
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

    /// Whether a built-in fast path may be used. The first call runs `trial`, whose ops take the
    /// path, and which fails if their results are wrong.
    fn trusts(&self, name: &str, trial: &dyn Fn() -> Result<()>) -> Result<bool>;
}

pub(crate) struct Gpu<D: Driver>(Arc<Runtime<D>>);

struct Runtime<D: Driver> {
    driver: D,
    target: Target,
    pool: Pool<D::Buffer>,
    kernels: Mutex<HashMap<Program, Arc<D::Kernel>>>,
    scripts: Scripts<D>,
    constants: Constants<D::Buffer>,
    verdicts: Mutex<Verdicts>,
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
    /// A number that is unique to this storage, or to the value of a constant.
    id: u64,
    /// How many times it has been overwritten in place.
    version: u64,
    /// Whether other storage has the same buffer, which must therefore never be written.
    is_constant: bool,
    pending: Mutex<PendingChecks>,
}

impl<B> Memory<B> {
    fn new(buffer: Arc<Pooled<B>>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let id = COUNT.fetch_add(1, Ordering::Relaxed);
        Self { buffer, id, version: 0, is_constant: false, pending: Mutex::default() }
    }
}

/// A tensor without its storage.
struct View {
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

impl View {
    fn of(x: &Tensor) -> Self {
        Self { shape: x.shape().to_vec(), strides: x.strides().to_vec(), offset: x.offset() }
    }

    fn onto(&self, storage: Storage) -> Result<Tensor> {
        storage.into_view(&self.shape, &self.strides, self.offset)
    }
}

impl<D: Driver> Gpu<D> {
    pub(crate) fn new(driver: D) -> Self {
        let queue = Queue { faults: Faults::new(), deferred: Deferred::new(), tape: None };
        Self(Arc::new(Runtime {
            target: driver.target(),
            driver,
            pool: Pool::new(),
            kernels: Mutex::default(),
            scripts: Scripts::new(),
            constants: Constants::default(),
            verdicts: Mutex::default(),
            queue: queue.into(),
        }))
    }
}

impl<D: Driver> Queue<D> {
    /// Returns the tape, if this thread is recording one. If another thread is, this tells the tape
    /// that `used` is accessed outside it.
    fn tape_for(&mut self, used: &[&Storage]) -> Option<&mut Tape<D>> {
        let tape = self.tape.as_mut()?;
        if tape.is_this_threads() && trials::current_owner().is_none() {
            return Some(tape);
        }
        used.iter().for_each(|storage| tape.note_outside_use(storage));
        None
    }
}

impl<D: Driver> Runtime<D> {
    fn take(&self, bytes: usize) -> Result<Pooled<D::Buffer>> {
        self.pool.take(bytes, |bytes| self.driver.allocate(bytes))
    }

    fn compiled(&self, program: &Program) -> Result<Arc<D::Kernel>> {
        if let Some(kernel) = lock(&self.kernels).get(program) {
            return Ok(Arc::clone(kernel));
        }
        // Compiling is slow, so it holds no lock.
        let kernel = Arc::new(self.pool.making_room(|| self.driver.compile(program))?);
        Ok(Arc::clone(lock(&self.kernels).entry(program.clone()).or_insert(kernel)))
    }

    /// A tape treats an upload as a constant, so an upload never uses the tape's scratch memory.
    fn uploaded(&self, bytes: &[u8]) -> Result<Pooled<D::Buffer>> {
        let buffer = self.take(bytes.len())?;
        self.driver.write(buffer.get(), bytes).map(|()| buffer)
    }

    fn expect_dtype(&self, device: &Device, dtype: DType) -> Result<()> {
        ensure!(
            self.target.has(dtype),
            Unsupported,
            "{device} has no {dtype}; cast to another type first"
        );
        Ok(())
    }

    /// Allocates uninitialised storage.
    fn allocate(&self, device: &Device, dtype: DType, len: usize) -> Result<Storage> {
        self.expect_dtype(device, dtype)?;
        let bytes = len * dtype.size();
        let buffer = match lock(&self.queue).tape_for(&[]) {
            Some(tape) => tape.scratch(bytes, || self.take(bytes))?,
            None => Arc::new(self.take(bytes)?),
        };
        Ok(Storage::new(device, dtype, len, Memory::new(buffer)))
    }

    fn memory<'a>(&self, storage: &'a Storage) -> Result<&'a Memory<D::Buffer>> {
        storage.data().ok_or_else(|| {
            Error::new(
                ErrorKind::Device,
                format!("{} didn't make this storage", self.driver.name()),
            )
        })
    }

    /// Whether `x` may be overwritten: no other tensor can see its elements, and they are dense.
    fn is_writable(&self, x: &Tensor) -> bool {
        !x.storage().is_shared()
            && ops::is_dense(x)
            && self.memory(x.storage()).is_ok_and(|memory| !memory.is_constant)
    }

    /// Runs an op from its script. If it has none, this calls `run`, and keeps a script of that.
    fn scripted(
        &self,
        (op, inputs, device): (&dyn Op, &[&Tensor], &Device),
        is_in_place: bool,
        run: impl FnOnce(&dyn Launcher) -> Result<Option<Outputs>>,
    ) -> Result<Option<Outputs>> {
        let key = Key::new(op, inputs, is_in_place, self.driver.revision());
        let key = key.filter(|_| trials::current_owner().is_none());
        if let Some(script) = key.as_ref().and_then(|key| self.scripts.get(key)) {
            match script.run(self, device, inputs) {
                // The op may have another way to run, which needs no library or less memory.
                Err(error)
                    if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Unsupported)
                        && !is_in_place => {}
                outcome => return outcome,
            }
        }
        let session = Session::new(self, inputs);
        let outputs = run(&session)?;
        if let Some((key, script)) = key.zip(session.draft.into_inner().finish(outputs.as_ref())) {
            self.scripts.insert(key, script);
        }
        Ok(outputs)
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

    fn generates_kernels(&self) -> bool {
        true
    }

    fn dropped_paths(&self) -> Vec<DroppedPath> {
        self.0.dropped_paths()
    }

    fn upload(&self, device: &Device, dtype: DType, bytes: &[u8]) -> Result<Storage> {
        self.0.expect_dtype(device, dtype)?;
        if bytes.len() == dtype.size() {
            return self.0.constant(device, dtype, bytes);
        }
        let memory = Memory::new(Arc::new(self.0.uploaded(bytes)?));
        Ok(Storage::new(device, dtype, bytes.len() / dtype.size(), memory))
    }

    fn download(&self, storage: &Storage, elements: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        ensure!(!rehearsal::is_running(), Unsupported, "a rehearsal has no values to read");
        let Self(runtime) = self;
        let Memory { buffer, pending, .. } = runtime.memory(storage)?;
        let (mut queue, pending) = (lock(&runtime.queue), lock(pending).clone());
        queue.tape.iter_mut().for_each(|tape| tape.note_outside_use(storage));
        if pending.are_open()? {
            queue.faults.settle(&runtime.driver)?;
            pending.are_open()?;
        }
        if trials::current_owner().is_none() {
            queue.deferred.conclude(&runtime.driver)?;
        }
        drop(queue);
        runtime.driver.read(buffer.get(), elements.start * storage.dtype().size(), bytes)
    }

    fn run(&self, task: &mut Task<'_>) -> Result<Option<Outputs>> {
        let (op, inputs, specs) = (task.op(), task.inputs(), task.specs());
        if let Some(full) = op.downcast_ref() {
            return Ok(Some(self.0.full(full)?.into()));
        }
        let call = (op, inputs, specs[0].device());
        self.0.scripted(call, false, |launcher| ops::run(launcher, op, inputs, specs))
    }

    fn accepts_in_place(&self, job: &InPlace<'_>) -> bool {
        let inputs = Vec::from_iter(job.donated().iter().chain(job.others().iter().copied()));
        // An error here is met again when the op runs with new results.
        let fits =
            || ops::accepts_in_place(&Session::new(&self.0, &[]), job.op(), &inputs, job.specs());
        let mut donated = job.donated().iter();
        // One tensor that is held elsewhere mustn't stop many others from being updated in place.
        let has_room = match job.op().is::<ForEach>() {
            true => donated.any(|x| self.0.is_writable(x)),
            false => donated.all(|x| self.0.is_writable(x)),
        };
        has_room && fits().unwrap_or(false)
    }

    fn run_in_place(&self, job: &mut InPlace<'_>) -> Result<()> {
        let inputs = Vec::from_iter(job.donated().iter().chain(job.others().iter().copied()));
        let orders = ops::better_orders(job.op(), &inputs)?;
        for (x, order) in job.donated_mut().iter_mut().zip(orders) {
            if order.is_some() || !self.0.is_writable(x) {
                *x = ops::copy(&Session::new(&self.0, &[]), x, order)?;
            }
            x.data_mut::<Memory<D::Buffer>>().into_iter().for_each(|memory| memory.version += 1);
        }
        let (op, specs) = (job.op(), job.specs());
        let inputs = Vec::from_iter(job.donated().iter().chain(job.others().iter().copied()));
        let run = |launcher: &dyn Launcher| {
            ops::run_in_place(launcher, op, &inputs, specs).map(|()| None)
        };
        self.0.scripted((op, &inputs, specs[0].device()), true, run).map(drop)
    }

    fn repeater(&self) -> Option<Box<dyn Repeater>> {
        Some(Box::new(Replayer::new(Arc::clone(&self.0))))
    }
}
