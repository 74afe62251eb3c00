//! Deciding when a compiled graph is recorded, and when it is replayed.
//!
//! The first call runs op by op, after a [rehearsal] has compiled its kernels. It shows which inputs
//! stay where they are, as weights do. The second call is [recorded](Recording).

use std::sync::Arc;

use overdub_core::backend::{Repeater, Routine};
use overdub_core::{Adapt, Device, Result, Tensor};

use super::recording::{Outcome, Recording};
use super::session::Session;
use super::tape::Tape;
use super::trials::Owner;
use super::{Runtime, expect_agreement, lock, rehearsal};
use crate::driver::{Driver, Recorder, Settings};
use crate::ops;

/// The replays after which a recording has repaid what it cost.
const WORTHWHILE_REPLAYS: usize = 16;
/// A generous number of optimisers' checks for one call.
const CHECKS_PER_CALL: usize = 16;

pub(super) struct Replayer<D: Driver> {
    runtime: Arc<Runtime<D>>,
    circumstances: Option<Circumstances>,
    /// How many calls are watched before one is recorded. It doubles whenever a recording is wasted.
    patience: usize,
    state: State<D>,
}

/// What a call's work depends on, besides its shapes.
#[derive(PartialEq)]
struct Circumstances {
    settings: Settings,
    revision: u64,
    strides: Vec<usize>,
    /// Whether each input may be overwritten.
    are_writable: Vec<bool>,
}

enum State<D: Driver> {
    /// The number of calls so far, and the location of each input that was the same in all of them.
    Watching(usize, Vec<Option<(u64, usize)>>),
    /// A recording, and the number of its replays.
    Recorded(Box<Recording<D>>, usize),
    Refused,
}

impl<D: Driver> Replayer<D> {
    pub(super) fn new(runtime: Arc<Runtime<D>>) -> Self {
        Self { runtime, circumstances: None, patience: 1, state: State::Watching(0, Vec::new()) }
    }

    /// Whether another routine has called this one, whose work then belongs to that one's tape or rehearsal.
    fn is_nested(&self) -> bool {
        rehearsal::is_running()
            || lock(&self.runtime.queue).tape.as_ref().is_some_and(Tape::is_this_threads)
    }

    /// Drops any recording, and starts to watch the inputs again.
    fn restart(&mut self) {
        if let State::Recorded(_, replays) = self.state {
            self.patience = if replays < WORTHWHILE_REPLAYS { 2 * self.patience } else { 1 };
        }
        self.state = State::Watching(0, Vec::new());
    }
}

impl<D: Driver> Repeater for Replayer<D> {
    fn prepare(&self, routine: Routine<'_>, inputs: &[Tensor]) {
        if !self.is_nested() {
            self.runtime.rehearse(routine, inputs);
        }
    }

    fn call(&mut self, routine: Routine<'_>, inputs: &mut Vec<Tensor>) -> Result<Vec<Tensor>> {
        let runtime = &*Arc::clone(&self.runtime);
        lock(&runtime.queue).deferred.make_room(&runtime.driver, CHECKS_PER_CALL)?;
        let Some(recorder) = runtime.driver.recorder().filter(|_| !self.is_nested()) else {
            return routine(inputs);
        };
        let circumstances = Some(Circumstances {
            settings: Settings::current(),
            revision: runtime.driver.revision(),
            strides: inputs.iter().flat_map(Tensor::strides).copied().collect(),
            are_writable: inputs.iter().map(|x| runtime.is_writable(x)).collect(),
        });
        if self.circumstances != circumstances {
            (self.circumstances, self.state) = (circumstances, State::Watching(0, Vec::new()));
        }
        if let State::Recorded(recording, replays) = &mut self.state {
            if recording.accepts(runtime, inputs)? {
                *replays += 1;
                return recording.replay(runtime, recorder, inputs);
            }
            self.restart();
        }
        let State::Watching(calls, locations) = &mut self.state else { return routine(inputs) };
        for (position, x) in inputs.iter().enumerate() {
            let location = Some((runtime.memory(x.storage())?.id, x.offset()));
            match locations.get_mut(position) {
                Some(earlier) => *earlier = earlier.filter(|_| *earlier == location),
                None => locations.push(location),
            }
        }
        *calls += 1;
        if *calls <= self.patience {
            return routine(inputs);
        }
        let are_stable = Vec::from_iter(locations.iter().map(Option::is_some));
        let (results, outcome) = Recording::make(runtime, recorder, routine, inputs, &are_stable)?;
        match outcome {
            Outcome::Recorded(recording) => self.state = State::Recorded(recording, 0),
            Outcome::Disturbed => self.patience *= 2,
            Outcome::Refused => self.state = State::Refused,
        }
        Ok(results)
    }
}

impl<D: Driver> Runtime<D> {
    /// Whether the driver's recordings may be used. The trial records a kernel that squares a
    /// vector, and replays it on new values.
    pub(super) fn trusts_recordings(
        &self,
        recorder: &dyn Recorder<D::Buffer>,
        device: &Device,
    ) -> Result<bool> {
        self.trusts("replaying recorded graphs", Owner::Runtime, &|| {
            let vector = |values: [f32; 2]| Tensor::from_vec(values.to_vec(), [2]);
            let (x, y) = (vector([1.0; 2])?, vector([0.0; 2])?).to(device)?;
            let session = Session::new(self, &[&y, &x]);
            ops::fill(&session, &y, &x, |x| x.powf(2))?;
            let buffers =
                [self.memory(y.storage())?.buffer.get(), self.memory(x.storage())?.buffer.get()];
            let (command, _) = &session.draft.borrow().commands[0];
            let replay = {
                let queue = lock(&self.queue);
                let record = queue.faults.buffer().zip(Some(0));
                recorder.record(&|| command.issue(&self.driver, &buffers, record))?
            };
            self.driver.write(buffers[1], &vector([2.0, 3.0])?.to_bytes()?)?;
            let queue = lock(&self.queue);
            replay()?;
            drop(queue);
            expect_agreement(std::slice::from_ref(&y), &[vector([4.0, 9.0])?], 1e-5)
        })
    }
}
