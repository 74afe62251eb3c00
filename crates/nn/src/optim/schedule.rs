//! Learning rates as functions of the step, which leaves nothing to save.

use std::f64::consts::PI;

/// The one-cycle schedule (Smith and Topin, 2018), with PyTorch's defaults for the rate.
///
/// It climbs from 1/25 of the peak over the first 30% of the steps, then falls to 1/250,000 of it,
/// each along half a cosine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OneCycle {
    peak: f64,
    steps: u64,
}

impl OneCycle {
    /// A cycle of this many steps.
    pub fn new(peak: f64, steps: u64) -> Self {
        Self { peak, steps }
    }

    /// The rate at a step, counted from 0. After the last it stays the same.
    pub fn rate(&self, step: u64) -> f64 {
        let ease =
            |from: f64, to: f64, share: f64| to + (from - to) * (1.0 + (PI * share).cos()) / 2.0;
        let (step, steps) = (step as f64, self.steps as f64);
        let (start, top) = (self.peak / 25.0, (0.3 * steps - 1.0).max(0.0));
        match step - top {
            ..0.0 => ease(start, self.peak, step / top),
            past => ease(self.peak, start / 1e4, (past / (steps - 1.0 - top).max(1.0)).min(1.0)),
        }
    }
}
