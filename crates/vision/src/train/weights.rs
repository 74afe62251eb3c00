//! The copies of a network that a run keeps.

use overdub_core::adapt::Walk;
use overdub_core::{Adapt, Result};

use crate::model::{Network, TRAINING_PREFIX};

/// The steps between updates of the average, which reads every weight.
const AVERAGE_EVERY: u64 = 4;
/// The average looks back over about one in this many of the steps so far, so the first weights soon fade.
const AVERAGE_SPAN: u64 = 10;
/// The share of a batch's statistics that batch norm takes on.
const MOMENTUM: f64 = 0.1;

/// In a run's file, only the best have their plain names, so it loads as a model.
#[derive(Clone)]
pub(super) struct Weights {
    pub(super) best: Network,
    pub(super) current: Network,
    average: Option<Network>,
}

impl Adapt for Weights {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        Ok(Self {
            best: walk.inner(&self.best)?,
            current: walk.field(&format_args!("{TRAINING_PREFIX}current"), &self.current)?,
            average: walk.field(&format_args!("{TRAINING_PREFIX}average"), &self.average)?,
        })
    }
}

impl Weights {
    pub(super) fn new(first: Network, averages: bool) -> Self {
        Self { best: first.clone(), average: averages.then(|| first.clone()), current: first }
    }

    /// Follows up the step with this number, counted from 1.
    pub(super) fn settle(&mut self, step: u64) -> Result<()> {
        if step == 1 {
            self.take_on_batch_statistics()?;
        }
        if let Some(average) = self.average.as_mut().filter(|_| step.is_multiple_of(AVERAGE_EVERY))
        {
            let share = ((AVERAGE_SPAN * AVERAGE_EVERY) as f64 / step as f64).min(1.0);
            let new = self.current.tensors()?;
            *average = average
                .adapt(|leaf| leaf.tensor() + (&new[leaf.path()] - leaf.tensor())? * share)?;
        }
        Ok(())
    }

    /// Gives batch norm the whole of the first batch's statistics. A short run would otherwise end
    /// before the values that it started with, which `best` still has, had faded.
    fn take_on_batch_statistics(&mut self) -> Result<()> {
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

    /// Those that the model would have after so many steps.
    pub(super) fn candidate(&self, steps: u64) -> &Network {
        // Over the first steps the average is a copy, and one that lags.
        let is_ready = steps > AVERAGE_SPAN * AVERAGE_EVERY;
        self.average.as_ref().filter(|_| is_ready).unwrap_or(&self.current)
    }
}
