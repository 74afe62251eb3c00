//! The copies of a network that a run keeps.

use overdub_core::adapt::Walk;
use overdub_core::{Adapt, Result};

use crate::model_file::TRAINING_PREFIX;

/// The steps between updates of the average, which reads every weight.
const AVERAGE_EVERY: u64 = 4;
/// The average spans about the last tenth of the steps so far, so the initial weights soon fade.
const AVERAGE_SPAN: u64 = 10;
/// The momentum of batch norm's running statistics.
const MOMENTUM: f64 = 0.1;

/// The weights that are being trained, their moving average, and the best so far. Only the best
/// keep their plain names in a file, so an unfinished run also opens as a model.
#[derive(Clone)]
pub(super) struct Weights<N> {
    pub(super) best: N,
    pub(super) current: N,
    average: Option<N>,
}

impl<N: Adapt> Adapt for Weights<N> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        Ok(Self {
            best: walk.inner(&self.best)?,
            current: walk.field(&format_args!("{TRAINING_PREFIX}current"), &self.current)?,
            average: walk.field(&format_args!("{TRAINING_PREFIX}average"), &self.average)?,
        })
    }
}

impl<N: Adapt + Clone> Weights<N> {
    pub(super) fn new(first: N, averages: bool) -> Self {
        Self { best: first.clone(), average: averages.then(|| first.clone()), current: first }
    }

    /// Updates the statistics and the average after a step. Steps are counted from 1.
    pub(super) fn after_step(&mut self, step: u64) -> Result<()> {
        if step == 1 {
            self.adopt_batch_statistics()?;
        }
        if let Some(average) = &mut self.average
            && step.is_multiple_of(AVERAGE_EVERY)
        {
            let fraction = ((AVERAGE_SPAN * AVERAGE_EVERY) as f64 / step as f64).min(1.0);
            let new = self.current.tensors()?;
            *average = average
                .adapt(|leaf| leaf.tensor() + (&new[leaf.path()] - leaf.tensor())? * fraction)?;
        }
        Ok(())
    }

    /// Sets batch norm's running statistics to those of the first batch. Otherwise a short run
    /// would end before their initial values, which `best` still has, had faded.
    fn adopt_batch_statistics(&mut self) -> Result<()> {
        let first = self.best.tensors()?;
        self.current = self.current.adapt(|leaf| {
            let (Some(_), first) = (leaf.state(), &first[leaf.path()]) else {
                return Ok(leaf.tensor().clone());
            };
            let whole = (first + (leaf.tensor() - first)? / MOMENTUM)?;
            // Rounding may take a variance below zero.
            if leaf.path().ends_with("running_var") { whole.relu() } else { Ok(whole) }
        })?;
        Ok(())
    }

    /// The weights that the model would have if the run ended after so many steps.
    pub(super) fn candidate(&self, steps: u64) -> &N {
        // During the first steps, the average is only a stale copy of the current weights.
        let is_ready = steps > AVERAGE_SPAN * AVERAGE_EVERY;
        self.average.as_ref().filter(|_| is_ready).unwrap_or(&self.current)
    }
}
