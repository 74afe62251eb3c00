//! A list of the work that one thread queues, with the memory that is needed to replay it.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use foldhash::HashMap;
use overdub_core::Result;
use overdub_core::backend::Storage;

use super::Memory;
use super::command::Command;
use super::deferred::Check;
use super::faults::{CheckSite, SLOTS};
use super::pool::Pooled;
use crate::Traffic;
use crate::driver::Driver;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The buffer holds one of the inputs of each replay.
    Input,
    /// The recorded work fills the buffer.
    Scratch,
    Constant,
}

struct Entry<B> {
    buffer: Arc<Pooled<B>>,
    role: Role,
    is_written: bool,
}

/// A buffer is named by its *place*: its position in the tape's list.
pub(super) struct Tape<D: Driver> {
    thread: ThreadId,
    /// The buffer for the records of the work's checks.
    pub(super) records: Pooled<D::Buffer>,
    /// The buffers that the work uses, which stay out of the pool while the tape lasts.
    entries: Vec<Entry<D::Buffer>>,
    /// Each buffer's place, by its address.
    places: HashMap<usize, usize>,
    /// Each command, with its operands' places and the slot of its record.
    commands: Vec<(Arc<Command<D>>, Vec<usize>, usize)>,
    pub(super) traffic: Traffic,
    pub(super) constants: Vec<Storage>,
    /// The launches that have checks, one for each record.
    pub(super) check_sites: Vec<Arc<CheckSite>>,
    /// The optimisers' checks, which each run leaves for the next read.
    pub(super) checks: Vec<Check<D::Buffer>>,
    /// Whether something has happened that a replay would miss.
    pub(super) is_spoiled: bool,
}

impl<D: Driver> Tape<D> {
    /// Creates an empty tape that records this thread's work.
    pub(super) fn new(records: Pooled<D::Buffer>) -> Self {
        Self {
            thread: thread::current().id(),
            records,
            entries: Vec::new(),
            places: HashMap::default(),
            commands: Vec::new(),
            traffic: Traffic::default(),
            constants: Vec::new(),
            check_sites: Vec::new(),
            checks: Vec::new(),
            is_spoiled: false,
        }
    }

    pub(super) fn is_this_threads(&self) -> bool {
        self.thread == thread::current().id()
    }

    pub(super) fn buffer(&self, place: usize) -> &Arc<Pooled<D::Buffer>> {
        &self.entries[place].buffer
    }

    /// Whether the work overwrites the input at this place.
    pub(super) fn is_overwritten_input(&self, place: usize) -> bool {
        matches!(self.entries[place], Entry { role: Role::Input, is_written: true, .. })
    }

    fn find(&self, buffer: &Arc<Pooled<D::Buffer>>) -> Option<usize> {
        self.places.get(&Arc::as_ptr(buffer).addr()).copied()
    }

    fn add(&mut self, buffer: &Arc<Pooled<D::Buffer>>, role: Role) -> usize {
        self.places.insert(Arc::as_ptr(buffer).addr(), self.entries.len());
        self.entries.push(Entry { buffer: Arc::clone(buffer), role, is_written: false });
        self.entries.len() - 1
    }

    /// Adds an input's buffer, and returns its place.
    pub(super) fn add_input(&mut self, buffer: &Arc<Pooled<D::Buffer>>) -> usize {
        self.find(buffer).unwrap_or_else(|| self.add(buffer, Role::Input))
    }

    /// Returns the place of the storage's buffer. Storage that the tape hasn't seen is added as a
    /// constant.
    pub(super) fn place(&mut self, storage: &Storage) -> usize {
        let memory = storage.data::<Memory<D::Buffer>>().expect("it is on this device");
        self.find(&memory.buffer).unwrap_or_else(|| {
            self.constants.push(storage.clone());
            self.add(&memory.buffer, Role::Constant)
        })
    }

    /// Notes that `storage` is used by work that isn't on the tape. That spoils the tape if the
    /// storage is one of its inputs or scratch buffers.
    pub(super) fn note_outside_use(&mut self, storage: &Storage) {
        let place =
            storage.data::<Memory<D::Buffer>>().and_then(|memory| self.find(&memory.buffer));
        self.is_spoiled |= place.is_some_and(|place| self.entries[place].role != Role::Constant);
    }

    /// Returns the tape's smallest scratch buffer that fits and that no tensor holds, or else a new
    /// one.
    pub(super) fn scratch(
        &mut self,
        bytes: usize,
        new: impl FnOnce() -> Result<Pooled<D::Buffer>>,
    ) -> Result<Arc<Pooled<D::Buffer>>> {
        let idle = self.entries.iter().filter(|Entry { buffer, role, .. }| {
            *role == Role::Scratch && Arc::strong_count(buffer) == 1 && buffer.suits(bytes)
        });
        if let Some(entry) = idle.min_by_key(|entry| entry.buffer.bytes()) {
            return Ok(Arc::clone(&entry.buffer));
        }
        let buffer = Arc::new(new()?);
        self.add(&buffer, Role::Scratch);
        Ok(buffer)
    }

    pub(super) fn push(&mut self, command: &Arc<Command<D>>, operands: &[&Storage]) {
        let places = Vec::from_iter(operands.iter().map(|storage| self.place(storage)));
        places[..command.writes].iter().for_each(|&place| self.entries[place].is_written = true);
        self.commands.push((Arc::clone(command), places, self.check_sites.len()));
        self.check_sites.extend(command.check_site.clone());
        self.traffic = self.traffic.plus(command.traffic);
        self.is_spoiled |= self.check_sites.len() > SLOTS || command.has_children();
    }

    /// Queues all of the tape's work again.
    pub(super) fn play(&self, driver: &D) -> Result<()> {
        self.commands.iter().try_for_each(|(command, places, slot)| {
            let operands = Vec::from_iter(places.iter().map(|&place| self.buffer(place).get()));
            command.issue(driver, &operands, Some((self.records.get(), *slot)))
        })
    }
}
