//! How far a run has come, by its steps and by the clock.

use std::time::{Duration, Instant};

use super::{Record, Session};

/// Measures a run from where this session took it up.
pub(super) struct Pace {
    start: Instant,
    steps_at_start: u64,
    total_steps: u64,
    /// The fraction of the time limit that had gone at the start.
    time_used_at_start: f64,
    examples_seen: u64,
}

impl Pace {
    pub(super) fn new<S>(record: &Record<S>, session: &Session<'_>) -> Self {
        Self {
            start: Instant::now(),
            steps_at_start: record.steps_done,
            total_steps: record.steps(),
            time_used_at_start: session.time_used,
            examples_seen: 0,
        }
    }

    pub(super) fn count_examples(&mut self, examples: u64) {
        self.examples_seen += examples;
    }

    /// How much of the run is done after so many steps, from 0 to 1. If the time limit would end the
    /// run first, this follows the clock, so that the learning rate still falls to its end.
    pub(super) fn progress(&self, steps_done: u64, session: &Session<'_>) -> f64 {
        let by_steps = steps_done as f64 / self.total_steps as f64;
        if session.options.time_limit.is_none() {
            return by_steps;
        }
        let time_available = (1.0 - self.time_used_at_start).max(1e-9);
        let time_spent = (session.time_used - self.time_used_at_start) / time_available;
        let at_start = self.progress_at_start();
        by_steps.max(at_start + (1.0 - at_start) * time_spent.min(1.0))
    }

    /// The steps that the run will have taken in all, if it keeps this pace.
    pub(super) fn likely_steps(&self, steps_done: u64, progress: f64) -> u64 {
        let at_start = self.progress_at_start();
        let session_progress = (progress - at_start) / (1.0 - at_start);
        let session_steps = (steps_done - self.steps_at_start) as f64 / session_progress;
        let steps = (self.steps_at_start as f64 + session_steps).round() as u64;
        steps.min(self.total_steps).max(steps_done)
    }

    pub(super) fn examples_per_second(&self) -> f64 {
        self.examples_seen as f64 / self.start.elapsed().as_secs_f64()
    }

    pub(super) fn time_left(&self, progress: f64) -> Duration {
        let remaining = (1.0 - progress) / (progress - self.progress_at_start());
        Duration::try_from_secs_f64(self.start.elapsed().as_secs_f64() * remaining)
            .unwrap_or_default()
    }

    fn progress_at_start(&self) -> f64 {
        self.steps_at_start as f64 / self.total_steps as f64
    }
}
