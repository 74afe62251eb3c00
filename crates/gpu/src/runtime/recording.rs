//! A compiled graph as one piece of work, which the driver queues for the cost of one launch.
//!
//! A recording has fixed addresses. So it is made on the very buffers of the inputs that stay where
//! they are, and updates donated ones in place. Only the other inputs are copied in, and only the
//! other results are copied out.

use std::sync::Arc;

use overdub_core::backend::{Routine, Storage};
use overdub_core::{DType, Device, ErrorKind, Result, Tensor};

use super::deferred::Check;
use super::faults::{FAULT_BYTES, PendingChecks, RECORD_BYTES};
use super::tape::Tape;
use super::{Memory, Runtime, View, lock};
use crate::Traffic;
use crate::driver::{Driver, Recorder, Replay};

pub(super) struct Recording<D: Driver> {
    replay: Replay,
    tape: Tape<D>,
    inputs: Vec<Input>,
    outputs: Vec<Output>,
}

pub(super) enum Outcome<D: Driver> {
    Recorded(Box<Recording<D>>),
    /// Something happened that a replay would miss, perhaps only this time.
    Disturbed,
    Refused,
}

/// Where the recorded work reads an input.
struct Input {
    place: usize,
    offset: usize,
    /// The length of the storage that was there.
    len: usize,
    /// Whether no other input is in the same buffer, so that a new value can be copied there.
    is_alone: bool,
    /// The id, version and offset of the tensor that was last copied there.
    copied: Option<(u64, u64, usize)>,
}

enum Output {
    /// An unused gradient, which is a constant that must keep its identity.
    Unused(Tensor),
    /// A view of the input at this position, which the work has overwritten.
    InPlace(usize, View),
    /// A view of the buffer at this place, which the next replay will overwrite.
    Scratch(usize, View, DType, Device),
}

/// A guard that removes the tape if the routine panics.
struct Taping<'a, D: Driver>(&'a Runtime<D>);

impl<D: Driver> Taping<'_, D> {
    fn take(&self) -> Option<Tape<D>> {
        lock(&self.0.queue).tape.take_if(|tape| tape.is_this_threads())
    }
}

impl<D: Driver> Drop for Taping<'_, D> {
    fn drop(&mut self) {
        self.take();
    }
}

impl View {
    /// Returns the number of storage elements from the first element to the last, inclusive.
    fn span(&self) -> usize {
        let reaches =
            self.shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1) * stride);
        if self.shape.contains(&0) { 0 } else { 1 + reaches.sum::<usize>() }
    }

    /// Allocates a tensor with the same strides, and no offset.
    fn blank<D: Driver>(
        &self,
        runtime: &Runtime<D>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        runtime.allocate(device, dtype, self.span())?.into_view(&self.shape, &self.strides, 0)
    }
}

/// Queues a copy of the elements that `like` spans, between two buffers at these offsets.
fn copy<B>(
    recorder: &dyn Recorder<B>,
    like: &Tensor,
    from: (&B, usize),
    to: (&B, usize),
) -> Result<()> {
    let (size, len) = (like.dtype().size(), View::of(like).span());
    if len == 0 {
        return Ok(());
    }
    Traffic::of_copy(len * size).count();
    recorder.copy((from.0, from.1 * size), (to.0, to.1 * size), len * size)
}

impl<D: Driver> Runtime<D> {
    fn copy_of(&self, recorder: &dyn Recorder<D::Buffer>, x: &Tensor) -> Result<Tensor> {
        let y = View::of(x).blank(self, x.dtype(), x.device())?;
        let (source, target) = (self.memory(x.storage())?, self.memory(y.storage())?);
        let mut queue = lock(&self.queue);
        queue.tape_for(&[x.storage()]);
        lock(&target.pending).clone_from(&lock(&source.pending));
        copy(recorder, x, (source.buffer.get(), x.offset()), (target.buffer.get(), 0))?;
        drop(queue);
        Ok(y)
    }

    /// Allocates room for a copy of the values of each of the tape's checks, which a replay would
    /// overwrite.
    fn blank_checks(&self, tape: &Tape<D>) -> Result<Vec<Check<D::Buffer>>> {
        let blank = |(check, _, len): &Check<D::Buffer>| {
            Ok((check.clone(), Arc::new(self.take(len * size_of::<f32>())?), *len))
        };
        tape.checks.iter().map(blank).collect()
    }

    /// Copies the values of the tape's checks to `blanks`, and defers those to the next read.
    fn defer_checks(
        &self,
        recorder: &dyn Recorder<D::Buffer>,
        tape: &Tape<D>,
        blanks: Vec<Check<D::Buffer>>,
    ) -> Result<()> {
        let mut queue = lock(&self.queue);
        for ((_, values, len), (_, copy, _)) in tape.checks.iter().zip(&blanks) {
            recorder.copy((values.get(), 0), (copy.get(), 0), len * size_of::<f32>())?;
        }
        blanks.into_iter().for_each(|check| queue.deferred.push(check));
        Ok(())
    }
}

impl<D: Driver> Recording<D> {
    /// Runs the routine, and returns its results with a recording of its work, if one can be made.
    /// `are_stable` tells which inputs are expected in the same place at the next call.
    pub(super) fn make(
        runtime: &Runtime<D>,
        recorder: &dyn Recorder<D::Buffer>,
        routine: Routine<'_>,
        given: &mut Vec<Tensor>,
        are_stable: &[bool],
    ) -> Result<(Vec<Tensor>, Outcome<D>)> {
        // The routine may still fit in memory without all that a recording holds.
        let unrecorded = |given: &mut _, outcome| Ok((routine(given)?, outcome));
        let (tape, inputs, _copies) = match Self::prepare(runtime, recorder, given, are_stable) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                return unrecorded(given, Outcome::Refused);
            }
            prepared => prepared?,
        };
        let origins = |given: &[Tensor]| {
            Vec::from_iter(
                given
                    .iter()
                    .map(|x| runtime.memory(x.storage()).ok().map(|memory| origin(memory, x))),
            )
        };
        let (before, mut queue) = (origins(given), lock(&runtime.queue));
        if queue.tape.is_some() {
            drop(queue);
            return unrecorded(given, Outcome::Disturbed);
        }
        queue.tape = Some(tape);
        drop(queue);
        let (taping, ran) = (Taping(runtime), routine(given));
        let mut tape = taping.take().expect("only this thread takes its tape away");
        let results = match ran {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && origins(given) == before => {
                drop(tape);
                return unrecorded(given, Outcome::Refused);
            }
            ran => ran?,
        };
        // The work is done, so from here on a failure only costs the recording.
        let copied = runtime
            .blank_checks(&tape)
            .and_then(|blanks| runtime.defer_checks(recorder, &tape, blanks));
        if copied.is_err() {
            tape.checks.into_iter().for_each(|check| lock(&runtime.queue).deferred.push(check));
            return Ok((results, Outcome::Refused));
        }
        if tape.is_spoiled {
            return Ok((results, Outcome::Disturbed));
        }

        let outputs = Vec::from_iter(results.iter().map(|y| Output::new(y, &mut tape, &inputs)));
        let recorded = || {
            if let Some(device) = results.first().map(Tensor::device)
                && runtime.trusts_recordings(recorder, device)?
            {
                let kept = |(y, output): (&Tensor, &Output)| match output {
                    Output::Scratch(..) => runtime.copy_of(recorder, y),
                    _ => Ok(y.clone()),
                };
                let results = results.iter().zip(&outputs).map(kept).collect::<Result<Vec<_>>>()?;
                let _queue = lock(&runtime.queue);
                return Ok(Some((results, recorder.record(&|| tape.play(&runtime.driver))?)));
            }
            Result::<_>::Ok(None)
        };
        Ok(match recorded() {
            Ok(Some((results, replay))) => {
                (results, Outcome::Recorded(Box::new(Self { replay, tape, inputs, outputs })))
            }
            _ => (results, Outcome::Refused),
        })
    }

    /// Replaces each input that the recording can't keep with a copy, and puts all on a new tape. It
    /// also returns a second handle on each copy, which stops the routine from overwriting it.
    fn prepare(
        runtime: &Runtime<D>,
        recorder: &dyn Recorder<D::Buffer>,
        given: &mut [Tensor],
        are_stable: &[bool],
    ) -> Result<(Tape<D>, Vec<Input>, Vec<Tensor>)> {
        let (mut tape, mut inputs, mut copies) =
            (Tape::new(runtime.take(FAULT_BYTES)?), Vec::new(), Vec::new());
        for (x, &is_stable) in given.iter_mut().zip(are_stable) {
            // The routine's own constants may be in the buffer of a constant input.
            let is_kept =
                runtime.is_writable(x) || is_stable && !runtime.memory(x.storage())?.is_constant;
            let mut copied = None;
            if !is_kept {
                copied = Some(origin(runtime.memory(x.storage())?, x));
                *x = runtime.copy_of(recorder, x)?;
                copies.push(x.clone());
            }
            let place = tape.add_input(&runtime.memory(x.storage())?.buffer);
            inputs.push(Input {
                place,
                offset: x.offset(),
                len: x.storage().len(),
                is_alone: true,
                copied,
            });
        }
        let mut users = vec![0; inputs.len()];
        inputs.iter().for_each(|input| users[input.place] += 1);
        inputs.iter_mut().for_each(|input| input.is_alone = users[input.place] == 1);
        Ok((tape, inputs, copies))
    }

    /// Whether the work reads `x` where it is.
    fn is_in_place(&self, input: &Input, memory: &Memory<D::Buffer>, x: &Tensor) -> bool {
        Arc::ptr_eq(self.tape.buffer(input.place), &memory.buffer) && x.offset() == input.offset
    }

    /// Whether each input is where the work reads it, or can be copied there without changing a
    /// tensor that still exists.
    pub(super) fn accepts(&self, runtime: &Runtime<D>, given: &[Tensor]) -> Result<bool> {
        given.iter().zip(&self.inputs).try_fold(true, |all, (x, input)| {
            let is_free = input.is_alone && Arc::strong_count(self.tape.buffer(input.place)) == 1;
            Ok(all && (is_free || self.is_in_place(input, runtime.memory(x.storage())?, x)))
        })
    }

    /// Replays the work on inputs that it [`accepts`](Self::accepts), under the contract of a [`Routine`].
    pub(super) fn replay(
        &mut self,
        runtime: &Runtime<D>,
        recorder: &dyn Recorder<D::Buffer>,
        given: &mut Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let blank = |output: &Output| match output {
            Output::Scratch(_, view, dtype, device) => {
                view.blank(runtime, *dtype, device).map(Some)
            }
            _ => Ok(None),
        };
        // Everything is allocated first, so that running out of memory leaves the state as it was.
        let blanks = self.outputs.iter().map(blank).collect::<Result<Vec<_>>>()?;
        let checks = runtime.blank_checks(&self.tape)?;
        let pending = self.launch(runtime, recorder, given)?;
        for (x, input) in given.iter_mut().zip(&self.inputs) {
            if !self.tape.is_overwritten_input(input.place) {
                continue;
            }
            if !self.is_in_place(input, runtime.memory(x.storage())?, x) {
                let memory = Memory::new(Arc::clone(self.tape.buffer(input.place)));
                let storage = Storage::new(x.device(), x.dtype(), input.len, memory);
                *x = storage.into_view(x.shape(), x.strides(), input.offset)?;
            }
            x.data_mut::<Memory<D::Buffer>>().into_iter().for_each(|memory| memory.version += 1);
        }
        runtime.defer_checks(recorder, &self.tape, checks)?;

        let mut results = Vec::new();
        for (output, blank) in self.outputs.iter().zip(blanks) {
            let y = match (output, blank) {
                (Output::InPlace(input, view), _) => view.onto(given[*input].storage().clone())?,
                (Output::Scratch(place, view, ..), Some(y)) => {
                    let (_queue, target) = (lock(&runtime.queue), runtime.memory(y.storage())?);
                    copy(
                        recorder,
                        &y,
                        (self.tape.buffer(*place).get(), view.offset),
                        (target.buffer.get(), 0),
                    )?;
                    y
                }
                (Output::Unused(y), _) => {
                    results.push(y.clone());
                    continue;
                }
                (Output::Scratch(..), None) => unreachable!("each has been given a blank"),
            };
            // A failed check spoils every result, as on the CPU it ends the whole call.
            lock(&runtime.memory(y.storage())?.pending).clone_from(&pending);
            results.push(y);
        }
        given.clear();
        Ok(results)
    }

    /// Copies in the inputs that aren't in place, and queues the work. Returns the checks that its
    /// results depend on.
    fn launch(
        &mut self,
        runtime: &Runtime<D>,
        recorder: &dyn Recorder<D::Buffer>,
        given: &[Tensor],
    ) -> Result<PendingChecks> {
        let mut queue = lock(&runtime.queue);
        let (slot, mut pending) = queue.faults.admit(&runtime.driver, &self.tape.check_sites)?;
        let sources = Vec::from_iter(given.iter().map(Tensor::storage).chain(&self.tape.constants));
        queue.tape_for(&sources);
        for source in sources {
            pending.inherit(&lock(&runtime.memory(source)?.pending))?;
        }
        for (position, x) in given.iter().enumerate() {
            let (input, memory) = (&self.inputs[position], runtime.memory(x.storage())?);
            let current = Some(origin(memory, x));
            if !self.is_in_place(input, memory, x) && input.copied != current {
                let target = (self.tape.buffer(input.place).get(), input.offset);
                copy(recorder, x, (memory.buffer.get(), x.offset()), target)?;
                self.inputs[position].copied =
                    current.filter(|_| !self.tape.is_overwritten_input(input.place));
            }
        }
        let (records, bytes) =
            (self.tape.records.get(), self.tape.check_sites.len() * RECORD_BYTES);
        let all_records = queue.faults.buffer().filter(|_| bytes > 0);
        all_records.iter().try_for_each(|_| runtime.driver.write(records, &vec![0; bytes]))?;
        (self.replay)()?;
        self.tape.traffic.count();
        all_records
            .iter()
            .try_for_each(|all| recorder.copy((records, 0), (all, slot * RECORD_BYTES), bytes))?;
        Ok(pending)
    }
}

/// Two tensors with the same layout and origin have the same elements.
fn origin<B>(memory: &Memory<B>, x: &Tensor) -> (u64, u64, usize) {
    (memory.id, memory.version, x.offset())
}

impl Output {
    fn new<D: Driver>(y: &Tensor, tape: &mut Tape<D>, inputs: &[Input]) -> Self {
        if y.is_unused_gradient() {
            return Self::Unused(y.clone());
        }
        let place = tape.place(y.storage());
        match inputs
            .iter()
            .position(|input| input.place == place && tape.is_overwritten_input(place))
        {
            Some(input) => Self::InPlace(input, View::of(y)),
            None => Self::Scratch(place, View::of(y), y.dtype(), y.device().clone()),
        }
    }
}
