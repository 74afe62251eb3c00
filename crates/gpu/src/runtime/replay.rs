//! Running a compiled graph as one piece of work.
//!
//! The first call runs op by op, and so compiles the kernels and chooses the algorithms. The second does too,
//! while a tape lists its work, which the driver then records. A recording has fixed addresses, and tensors
//! never change, so inputs are copied in and results are copied out.

use std::sync::Arc;

use overdub_core::backend::{Repeater, Routine};
use overdub_core::{ErrorKind, Result, Tensor};

use super::faults::{FAULT_BYTES, RECORD_BYTES};
use super::tape::Tape;
use super::{Launcher, Runtime, lock};
use crate::driver::{Driver, Recorder, Replay, Settings};

pub(super) struct Replayer<D: Driver> {
    runtime: Arc<Runtime<D>>,
    /// What the last call's work depended on, besides its shapes: the settings, and the inputs'
    /// strides.
    last: Option<(Settings, Vec<usize>)>,
    state: State<D>,
}

enum State<D: Driver> {
    Warm,
    Recorded(Box<Recording<D>>),
    Refused,
}

struct Recording<D: Driver> {
    replay: Replay,
    tape: Tape<D>,
    /// The copies of the inputs, each with the [`origin`](Runtime::origin) of the tensor that it
    /// was copied from.
    inputs: Vec<(Tensor, (u64, usize))>,
    outputs: Vec<Tensor>,
}

impl<D: Driver> Replayer<D> {
    pub(super) fn new(runtime: Arc<Runtime<D>>) -> Self {
        Self { runtime, last: None, state: State::Warm }
    }
}

impl<D: Driver> Repeater for Replayer<D> {
    fn call(&mut self, routine: Routine<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let runtime = &*self.runtime;
        // Inside another routine, the work belongs on the outer routine's tape.
        let is_nested = || lock(&runtime.queue).tape.as_ref().is_some_and(Tape::is_this_threads);
        let Some(recorder) = runtime.driver.recorder().filter(|_| !is_nested()) else {
            return routine(inputs);
        };
        let strides = inputs.iter().flat_map(Tensor::strides).copied().collect();
        let this = Some((Settings::current(), strides));
        if self.last != this {
            (self.last, self.state) = (this, State::Warm);
            return routine(inputs);
        }
        let session = Session { runtime, recorder };
        match &mut self.state {
            State::Refused => routine(inputs),
            State::Recorded(recording) => session.replay(recording, inputs),
            State::Warm => match session.record(routine, inputs) {
                Ok((outputs, state)) => {
                    self.state = state;
                    Ok(outputs)
                }
                // The routine may still fit in memory without the copies that a recording needs.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    self.state = State::Refused;
                    routine(inputs)
                }
                Err(error) => Err(error),
            },
        }
    }
}

struct Session<'a, D: Driver> {
    runtime: &'a Runtime<D>,
    recorder: &'a dyn Recorder<D::Buffer>,
}

/// A guard that removes the tape if the routine fails or panics.
struct Taping<'a, D: Driver>(&'a Runtime<D>);

impl<D: Driver> Drop for Taping<'_, D> {
    fn drop(&mut self) {
        let tape = lock(&self.0.queue).tape.take_if(|tape| tape.is_this_threads());
        drop(tape);
    }
}

/// Returns the number of storage elements from the first element of `x` to its last, inclusive.
fn span(x: &Tensor) -> usize {
    let reach = |(size, stride): (&usize, &usize)| (size - 1) * stride;
    if x.is_empty() { 0 } else { 1 + x.shape().iter().zip(x.strides()).map(reach).sum::<usize>() }
}

impl<D: Driver> Session<'_, D> {
    fn record(&self, routine: Routine<'_>, inputs: &[Tensor]) -> Result<(Vec<Tensor>, State<D>)> {
        let copies = inputs.iter().map(|x| self.copy_of(x)).collect::<Result<Vec<_>>>()?;
        let runtime = self.runtime;
        let tape = Tape::new(runtime.take(FAULT_BYTES)?, copies.iter().map(Tensor::storage));
        let mut queue = lock(&runtime.queue);
        if queue.tape.is_some() {
            drop(queue);
            return Ok((routine(inputs)?, State::Warm));
        }
        queue.tape = Some(tape);
        drop(queue);
        let _taping = Taping(runtime);
        let outputs = routine(&copies)?;

        let mut queue = lock(&runtime.queue);
        let mut tape = queue.tape.take().expect("only this thread takes its tape away");
        let record = || self.recorder.record(&|| tape.play(&runtime.driver)).ok();
        let replay = if tape.is_spoiled { None } else { record() };
        drop(queue);
        self.defer_checks(&tape)?;
        let Some(replay) = replay else { return Ok((outputs, State::Refused)) };
        // A result may be a view of a constant that no launch has read.
        outputs.iter().for_each(|y| _ = tape.place(y.storage()));
        let origins = inputs.iter().map(|x| runtime.origin(x)).collect::<Result<Vec<_>>>()?;
        let (results, inputs) =
            (self.results(&outputs)?, copies.into_iter().zip(origins).collect());
        Ok((results, State::Recorded(Box::new(Recording { replay, tape, inputs, outputs }))))
    }

    fn replay(&self, recording: &mut Recording<D>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (runtime, Recording { replay, tape, inputs: copies, outputs }) =
            (self.runtime, recording);
        for (x, (copy, origin)) in inputs.iter().zip(copies) {
            let current = runtime.origin(x)?;
            if *origin != current {
                self.copy(x, copy)?;
                *origin = current;
            }
        }

        let (mut queue, bytes) = (lock(&runtime.queue), tape.check_sites.len() * RECORD_BYTES);
        let (slot, mut pending) = queue.faults.admit(&runtime.driver, &tape.check_sites)?;
        for source in &tape.sources {
            pending.inherit(&lock(&runtime.memory(source)?.pending))?;
        }
        let records = queue.faults.buffer().filter(|_| bytes > 0);
        records.iter().try_for_each(|_| runtime.driver.write(tape.records(), &vec![0; bytes]))?;
        replay()?;
        records.iter().try_for_each(|all| {
            self.recorder.copy((tape.records(), 0), (all, slot * RECORD_BYTES), bytes)
        })?;
        drop(queue);
        self.defer_checks(tape)?;
        // A failed check spoils every result, as on the CPU it ends the whole call.
        let results = self.results(outputs)?;
        for y in results.iter().filter(|y| !y.is_unused_gradient()) {
            lock(&runtime.memory(y.storage())?.pending).clone_from(&pending);
        }
        Ok(results)
    }

    /// Defers the optimisers' checks to the next read. Their values are copied, so that no replay
    /// overwrites them.
    fn defer_checks(&self, tape: &Tape<D>) -> Result<()> {
        for (check, values, len) in &tape.checks {
            let bytes = len * size_of::<f32>();
            let (copy, mut queue) = (self.runtime.take(bytes)?, lock(&self.runtime.queue));
            self.recorder.copy((values.get(), 0), (copy.get(), 0), bytes)?;
            queue.deferred.push(&self.runtime.driver, check, Arc::new(copy), *len)?;
        }
        Ok(())
    }

    /// Copies the outputs, so that the next replay won't overwrite them. An unused gradient is a
    /// constant that must keep its identity, so it isn't copied.
    fn results(&self, outputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let result =
            |y: &Tensor| if y.is_unused_gradient() { Ok(y.clone()) } else { self.copy_of(y) };
        outputs.iter().map(result).collect()
    }

    fn copy_of(&self, x: &Tensor) -> Result<Tensor> {
        let storage = self.runtime.allocate(x.device(), x.dtype(), span(x))?;
        let y = storage.into_view(x.shape(), x.strides(), 0)?;
        self.copy(x, &y).map(|()| y)
    }

    /// Queues a copy of `from` into `to`, which must have the same strides and no offset.
    fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        let (runtime, size) = (self.runtime, from.dtype().size());
        let mut queue = lock(&runtime.queue);
        queue.tape.iter_mut().for_each(|tape| tape.note_outside_use(from.storage()));
        let (source, target) = (runtime.memory(from.storage())?, runtime.memory(to.storage())?);
        lock(&target.pending).clone_from(&lock(&source.pending));
        let (source, target) = (source.buffer.get(), target.buffer.get());
        match span(from) {
            0 => Ok(()),
            len => self.recorder.copy((source, from.offset() * size), (target, 0), len * size),
        }
    }
}
