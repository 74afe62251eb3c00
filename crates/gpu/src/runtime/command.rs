//! One piece of a device's work, in a form that can be queued again on other buffers.

use std::sync::{Arc, Mutex};

use overdub_core::Result;
use overdub_core::backend::Storage;
use smallvec::SmallVec;

use super::faults::{CheckSite, FAULT_BYTES};
use super::{Runtime, lock, rehearsal};
use crate::Traffic;
use crate::driver::Driver;

/// A library's call, which is given a buffer for each operand.
pub(super) type Call<D> = Box<dyn Fn(&D, &[&<D as Driver>::Buffer]) -> Result<()> + Send>;

pub(super) struct Command<D: Driver> {
    pub(super) work: Work<D>,
    /// How many of the leading operands it writes.
    pub(super) writes: usize,
    pub(super) check_site: Option<Arc<CheckSite>>,
    pub(super) traffic: Traffic,
}

pub(super) enum Work<D: Driver> {
    /// A kernel, and then the kernels of its children.
    Kernels(Vec<Launch<D>>),
    Library(Mutex<Call<D>>),
}

pub(super) struct Launch<D: Driver> {
    pub(super) kernel: Arc<D::Kernel>,
    pub(super) parameters: Vec<u32>,
    /// The index of the parameter that says which record a failed check is written to.
    pub(super) fault_slot: Option<usize>,
    /// For each binding, its operand and the bytes of it that are in use. `None` is the records of
    /// failed checks.
    pub(super) bindings: Vec<Option<(usize, usize)>>,
}

impl<D: Driver> Command<D> {
    /// Whether the host must prepare its operands before each launch, which a replay would miss.
    pub(super) fn has_children(&self) -> bool {
        matches!(&self.work, Work::Kernels(launches) if launches.len() > 1)
    }

    /// Hands the work to the driver. `record` is the buffer and the slot for any failed check.
    pub(super) fn issue(
        &self,
        driver: &D,
        operands: &[&D::Buffer],
        record: Option<(&D::Buffer, usize)>,
    ) -> Result<()> {
        let launches = match &self.work {
            Work::Library(call) => return lock(call)(driver, operands),
            Work::Kernels(launches) => launches,
        };
        launches.iter().try_for_each(|Launch { kernel, parameters, fault_slot, bindings }| {
            let bound = |binding: &Option<(usize, usize)>| match *binding {
                Some((operand, bytes)) => Some((operands[operand], bytes)),
                None => record.map(|(records, _)| (records, FAULT_BYTES)),
            };
            let buffers = SmallVec::<[_; 8]>::from_iter(bindings.iter().filter_map(bound));
            let Some((position, (_, slot))) = fault_slot.zip(record) else {
                return driver.launch(kernel, &buffers, parameters);
            };
            let mut parameters = parameters.clone();
            parameters[position] = slot as u32;
            driver.launch(kernel, &buffers, &parameters)
        })
    }
}

impl<D: Driver> Runtime<D> {
    /// Queues a command, and adds it to the tape if this thread is recording one.
    pub(super) fn submit(&self, command: &Arc<Command<D>>, operands: &[&Storage]) -> Result<()> {
        let memories = operands.iter().map(|storage| self.memory(storage));
        let memories = memories.collect::<Result<SmallVec<[_; 8]>>>()?;
        let buffers =
            SmallVec::<[_; 8]>::from_iter(memories.iter().map(|memory| memory.buffer.get()));
        let mut queue = lock(&self.queue);
        if rehearsal::is_running() {
            // Only a driver's call of its library gets this far.
            return command.issue(&self.driver, &buffers, None);
        }
        // Outputs inherit the inputs' pending checks, so that reading one reports a failure
        // upstream. They also keep their own, since an op may fill one result in several launches.
        let (slot, mut pending) =
            queue.faults.admit(&self.driver, command.check_site.as_slice())?;
        memories.iter().try_for_each(|memory| pending.inherit(&lock(&memory.pending)))?;
        for memory in &memories[..command.writes] {
            lock(&memory.pending).clone_from(&pending);
        }
        command.issue(&self.driver, &buffers, queue.faults.buffer().zip(Some(slot)))?;
        command.traffic.count();
        if let Some(tape) = queue.tape_for(operands) {
            tape.push(command, operands);
        }
        Ok(())
    }
}
