//! A list of the work that one thread queues, with the memory that is needed to replay it.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use overdub_core::Result;
use overdub_core::backend::Storage;

use super::Memory;
use super::deferred::Check;
use super::faults::{CheckSite, SLOTS};
use super::pool::Pooled;
use crate::driver::Driver;
use crate::language::trace::Buffer;

type Work<D> = Box<dyn Fn(&D, &[&<D as Driver>::Buffer]) -> Result<()> + Send>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The buffer is filled before each replay.
    Input,
    /// The recorded work fills the buffer.
    Scratch,
    Constant,
}

pub(super) struct Tape<D: Driver> {
    thread: ThreadId,
    /// The buffers that the work uses, which stay out of the pool while the tape lasts. The first
    /// holds the records of its checks.
    buffers: Vec<(Arc<Pooled<D::Buffer>>, Role)>,
    /// Each buffer's place in that list, by its address.
    places: HashMap<usize, usize>,
    /// Each piece of work, with the indices of its buffers in `buffers`.
    commands: Vec<(Work<D>, Vec<usize>)>,
    /// The inputs and the constants.
    pub(super) sources: Vec<Storage>,
    /// The launches that have checks, one for each record.
    pub(super) check_sites: Vec<Arc<CheckSite>>,
    /// The optimisers' checks, which each run leaves for the next read.
    pub(super) checks: Vec<Check<D::Buffer>>,
    /// Whether something has happened that a replay would miss.
    pub(super) is_spoiled: bool,
}

impl<D: Driver> Tape<D> {
    const RECORDS: usize = 0;

    /// Creates an empty tape that records this thread's work.
    pub(super) fn new<'a>(
        records: Pooled<D::Buffer>,
        inputs: impl Iterator<Item = &'a Storage>,
    ) -> Self {
        let mut tape = Self {
            thread: thread::current().id(),
            buffers: vec![(records.into(), Role::Input)],
            places: HashMap::new(),
            commands: Vec::new(),
            sources: Vec::new(),
            check_sites: Vec::new(),
            checks: Vec::new(),
            is_spoiled: false,
        };
        inputs.for_each(|storage| _ = tape.place_as(storage, Role::Input));
        tape
    }

    pub(super) fn is_this_threads(&self) -> bool {
        self.thread == thread::current().id()
    }

    pub(super) fn records(&self) -> &D::Buffer {
        self.buffers[Self::RECORDS].0.get()
    }

    fn find(&self, storage: &Storage) -> Option<usize> {
        let memory = storage.data::<Memory<D::Buffer>>()?;
        self.places.get(&Arc::as_ptr(&memory.buffer).addr()).copied()
    }

    fn add(&mut self, buffer: &Arc<Pooled<D::Buffer>>, role: Role) -> usize {
        self.places.insert(Arc::as_ptr(buffer).addr(), self.buffers.len());
        self.buffers.push((Arc::clone(buffer), role));
        self.buffers.len() - 1
    }

    fn place_as(&mut self, storage: &Storage, role: Role) -> usize {
        self.find(storage).unwrap_or_else(|| {
            let memory = storage.data::<Memory<D::Buffer>>().expect("it has been queued with");
            self.sources.push(storage.clone());
            self.add(&memory.buffer, role)
        })
    }

    /// Returns the index of the storage's buffer. Storage that the tape hasn't seen is added as a
    /// constant.
    pub(super) fn place(&mut self, storage: &Storage) -> usize {
        self.place_as(storage, Role::Constant)
    }

    /// Notes that `storage` is used by work that isn't on the tape. That spoils the tape if the
    /// storage is one of its inputs or scratch buffers.
    pub(super) fn note_outside_use(&mut self, storage: &Storage) {
        self.is_spoiled |=
            self.find(storage).is_some_and(|at| self.buffers[at].1 != Role::Constant);
    }

    /// Returns the tape's smallest scratch buffer that fits and that no tensor holds, or else a new
    /// one.
    pub(super) fn scratch(
        &mut self,
        bytes: usize,
        new: impl FnOnce() -> Result<Pooled<D::Buffer>>,
    ) -> Result<Arc<Pooled<D::Buffer>>> {
        let idle = self.buffers.iter().filter(|(buffer, role)| {
            *role == Role::Scratch && Arc::strong_count(buffer) == 1 && buffer.suits(bytes)
        });
        if let Some((buffer, _)) = idle.min_by_key(|(buffer, _)| buffer.bytes()) {
            return Ok(Arc::clone(buffer));
        }
        let buffer = Arc::new(new()?);
        self.add(&buffer, Role::Scratch);
        Ok(buffer)
    }

    /// Adds a launch that has checks, and returns the slot of its record.
    pub(super) fn admit(&mut self, check_site: &Arc<CheckSite>) -> usize {
        self.check_sites.push(Arc::clone(check_site));
        self.is_spoiled |= self.check_sites.len() > SLOTS;
        self.check_sites.len() - 1
    }

    pub(super) fn push(
        &mut self,
        places: Vec<usize>,
        work: impl Fn(&D, &[&D::Buffer]) -> Result<()> + Send + 'static,
    ) {
        self.commands.push((Box::new(work), places));
    }

    pub(super) fn launch<'a>(
        &mut self,
        kernel: Arc<D::Kernel>,
        buffers: impl Iterator<Item = &'a Buffer>,
        parameters: Vec<u32>,
    ) {
        let (mut places, mut sizes) = (Vec::new(), Vec::new());
        for buffer in buffers {
            sizes.push(buffer.bytes());
            match buffer {
                Buffer::Tensor { storage, .. } => places.push(self.place(storage)),
                Buffer::Faults => places.push(Self::RECORDS),
                // The host resets a queue of child launches before each launch, which a replay
                // would miss.
                Buffer::Queue(_) => self.is_spoiled = true,
            }
        }
        self.push(places, move |driver, buffers| {
            let bound = Vec::from_iter(buffers.iter().copied().zip(sizes.iter().copied()));
            driver.launch(&kernel, &bound, &parameters)
        });
    }

    /// Queues all of the tape's work again.
    pub(super) fn play(&self, driver: &D) -> Result<()> {
        self.commands.iter().try_for_each(|(work, places)| {
            work(driver, &Vec::from_iter(places.iter().map(|&at| self.buffers[at].0.get())))
        })
    }
}
