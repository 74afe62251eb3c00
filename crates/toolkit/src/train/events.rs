//! What a run reports as it goes.

use std::time::Duration;

use crate::Notice;
use crate::scores::Summary;

/// Something that has happened during training.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A line to show the user, such as the plan, or why training ends early.
    Note(&'a str),
    /// More examples have been read, before the first step.
    #[non_exhaustive]
    Read {
        /// How many have been read so far.
        examples: usize,
        /// How many there are in all.
        of: usize,
    },
    /// An example that passed the first checks couldn't be decoded after all, and is left out.
    Skipped(&'a Notice),
    /// A step has been taken.
    Step(Progress),
}

/// Where training stands after a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The epoch, counted from 1.
    pub epoch: usize,
    /// The number of epochs in all, or as many as seem to fit in a time limit.
    pub epochs: usize,
    /// The mean loss of this epoch so far.
    pub loss: f64,
    /// The examples trained on in each second.
    pub speed: f64,
    /// How much of the run is done, from 0 to 1.
    pub share: f64,
    /// The time that the rest will likely take.
    pub time_left: Duration,
    /// How the epoch went, if this was its last step.
    pub ended: Option<Epoch>,
}

/// How one pass over the training examples went.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// The mean loss.
    pub loss: f64,
    /// The metrics on the validation split, if there is one.
    pub validation: Option<Summary>,
}
