//! How far a run has come, by its steps and by the clock.

use std::time::{Duration, Instant};

use super::{Record, Watch};

pub(super) struct Pace {
    start: Instant,
    /// The steps that were done at the start, and those of the whole run.
    first: u64,
    steps: u64,
    /// The share of the time limit that had gone at the start.
    time_before: f64,
    images: u64,
    pub(super) is_out_of_time: bool,
}

impl Pace {
    pub(super) fn new(record: &Record, watch: &Watch<'_>) -> Self {
        let (first, steps, time_before) = (record.steps_done, record.steps(), watch.time_used);
        Self { start: Instant::now(), first, steps, time_before, images: 0, is_out_of_time: false }
    }

    /// From 0 to 1 after so many steps. It runs ahead of them if the time would end first.
    pub(super) fn share(&self, done: u64, watch: &Watch<'_>) -> f64 {
        let [begun, by_steps] = [self.first, done].map(|done| done as f64 / self.steps as f64);
        if watch.trainer.time_limit.is_none() {
            return by_steps;
        }
        let time = (watch.time_used - self.time_before) / (1.0 - self.time_before).max(1e-9);
        by_steps.max(begun + (1.0 - begun) * time.min(1.0))
    }

    /// Notes a step over this many images.
    pub(super) fn count(&mut self, images: u64, watch: &Watch<'_>) {
        self.images += images;
        self.is_out_of_time = watch.time_used >= 1.0;
    }

    /// The steps that the run will have taken in all, if it keeps this pace to its end or its time limit.
    pub(super) fn likely_steps(&self, done: u64, watch: &Watch<'_>) -> u64 {
        let begun = self.first as f64 / self.steps as f64;
        let part = (self.share(done, watch) - begun) / (1.0 - begun);
        let steps = self.first as f64 + (done - self.first) as f64 / part;
        (steps.round() as u64).min(self.steps).max(done)
    }

    /// The images a second, the [`share`](Self::share), and the time that is left.
    pub(super) fn forecast(&self, done: u64, watch: &Watch<'_>) -> (f64, f64, Duration) {
        let (seconds, share) = (self.start.elapsed().as_secs_f64(), self.share(done, watch));
        let left = seconds * (1.0 - share) / (share - self.first as f64 / self.steps as f64);
        (self.images as f64 / seconds, share, Duration::try_from_secs_f64(left).unwrap_or_default())
    }
}
