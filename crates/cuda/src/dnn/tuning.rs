//! Collecting cuDNN's timings while a function runs, for the tuner that all back ends share.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use overdub_core::context::{Call, Context, Outputs, marked, marker};
use overdub_core::tuning::{Timings, Winners};
use overdub_core::{Result, within};

use super::Dnn;
use super::problem::{Choice, Problem};
use crate::discovery::Version;
use crate::lock;

/// Opens the cache of tuned algorithms for one model of GPU and one version of cuDNN.
pub(super) fn winners(model: &str, version: Version) -> Winners {
    let heading = format!("Overdub cuDNN tuning, format 1; {model}; cuDNN {version}");
    Winners::open("cudnn-*.txt", heading)
}

/// What has been measured in one call of [`tune`](crate::tune).
#[derive(Clone, Default)]
pub(super) struct Measurements(Arc<Mutex<Vec<Timings>>>);

/// This context changes no op, but any context makes a compiled function run op by op. A replay
/// would hide the convolutions from the tuner.
impl Context for Measurements {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        call.proceed()
    }
}

impl Measurements {
    pub(super) fn current() -> Option<Self> {
        marker()
    }

    pub(super) fn has(&self, problem: &Problem) -> bool {
        let convolution = problem.to_string();
        lock(&self.0).iter().any(|timings| timings.convolution == convolution)
    }

    pub(super) fn add(&self, dnn: &Dnn, timings: Timings) {
        dnn.winners.adopt(&timings);
        lock(&self.0).push(timings);
    }
}

impl Dnn {
    /// The algorithm that tuning chose for a problem, if it was tuned.
    pub(super) fn winner(&self, problem: &Problem) -> Option<Choice> {
        let name = self.winners.get(|| problem.to_string())?;
        problem.choices().find(|choice| choice.to_string() == name)
    }

    /// Changes when tuning starts, so that every convolution is offered again, and when it ends.
    pub(crate) fn revision(&self) -> u64 {
        self.revision.load(Ordering::Relaxed)
    }

    pub(crate) fn tune<R>(
        &self,
        body: impl FnOnce() -> Result<R>,
        report: impl FnMut(&Timings),
    ) -> Result<PathBuf> {
        self.winners.tune(|| {
            let measurements = Measurements::default();
            self.revision.fetch_add(1, Ordering::Relaxed);
            let outcome = marked(measurements.clone(), || within(measurements.clone(), body));
            self.revision.fetch_add(1, Ordering::Relaxed);
            outcome?;
            let measured = std::mem::take(&mut *lock(&measurements.0));
            measured.iter().for_each(report);
            Ok(measured)
        })
    }
}
