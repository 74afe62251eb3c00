//! Finding a step length that meets the strong Wolfe conditions (Nocedal and Wright, "Numerical
//! Optimization", section 3.5). Its safeguards are PyTorch's, so it tries the same lengths.

use overdub_core::{Result, Tensor};

/// The share of the decrease that the first slope promises, which a step must achieve.
const SUFFICIENT_DECREASE: f64 = 1e-4;
/// The share of the first slope's magnitude that may remain after a step.
const CURVATURE: f64 = 0.9;
/// The share of a bracket, at each of its ends, where a trial makes too little progress.
const MARGIN: f64 = 0.1;

/// The loss at one length along the line. Where it isn't finite, the loss is infinite and the slope NaN.
#[derive(Clone)]
pub(super) struct Trial {
    pub(super) length: f64,
    pub(super) loss: f64,
    pub(super) slope: f64,
    pub(super) gradient: Tensor,
}

pub(super) struct LineSearch<'a> {
    /// The trial at length 0.
    pub(super) start: Trial,
    pub(super) evaluate: &'a mut dyn FnMut(f64) -> Result<Trial>,
    /// How many more trials may follow the first.
    pub(super) spare_trials: usize,
    /// The width of a bracket that is too narrow to search further.
    pub(super) least_width: f64,
}

impl LineSearch<'_> {
    /// Lengthens the step from `length` until an acceptable one is bracketed, and then narrows the
    /// bracket. If the trials run out, it returns the lower end, which is never above the start.
    pub(super) fn run(mut self, length: f64) -> Result<Trial> {
        let (mut shorter, mut trial) = (self.start.clone(), (self.evaluate)(length)?);
        for extensions in 0.. {
            if self.spare_trials == 0 {
                break;
            }
            let is_too_high =
                self.is_too_high(&trial) || (extensions > 1 && trial.loss >= shorter.loss);
            if !is_too_high && self.is_flat(&trial) {
                return Ok(trial);
            }
            if is_too_high || trial.slope >= 0.0 {
                return self.zoom(in_order(shorter, trial));
            }
            let bounds =
                [trial.length + 0.01 * (trial.length - shorter.length), trial.length * 10.0];
            let longer = self.attempt(cubic_minimum(&shorter, &trial, bounds))?;
            shorter = std::mem::replace(&mut trial, longer);
        }
        let [lowest, _] = in_order(self.start, trial);
        Ok(lowest)
    }

    /// Narrows a bracket, whose ends are named for their losses.
    fn zoom(mut self, [mut low, mut high]: [Trial; 2]) -> Result<Trial> {
        let mut was_near_end = false;
        while self.spare_trials > 0 {
            let [left, right] = [low.length.min(high.length), low.length.max(high.length)];
            if right - left < self.least_width {
                break;
            }
            let (mut length, margin) =
                (cubic_minimum(&low, &high, [left, right]), MARGIN * (right - left));
            // One trial near an end is allowed, but not two in a row, nor one at the end itself.
            let gap = (right - length).min(length - left);
            was_near_end = gap < margin && !was_near_end && gap > 0.0;
            if !was_near_end {
                length = length.max(left + margin).min(right - margin);
            }
            let trial = self.attempt(length)?;
            if self.is_too_high(&trial) || trial.loss >= low.loss {
                [low, high] = in_order(low, trial);
            } else if self.is_flat(&trial) {
                return Ok(trial);
            } else if trial.slope * (high.length - low.length) >= 0.0 {
                [low, high] = [trial, low];
            } else {
                low = trial;
            }
        }
        Ok(low)
    }

    fn attempt(&mut self, length: f64) -> Result<Trial> {
        self.spare_trials -= 1;
        (self.evaluate)(length)
    }

    fn is_too_high(&self, trial: &Trial) -> bool {
        trial.loss > self.start.loss + SUFFICIENT_DECREASE * trial.length * self.start.slope
    }

    fn is_flat(&self, trial: &Trial) -> bool {
        trial.slope.abs() <= -CURVATURE * self.start.slope
    }
}

/// Puts the trial with the lower loss first.
fn in_order(a: Trial, b: Trial) -> [Trial; 2] {
    if a.loss <= b.loss { [a, b] } else { [b, a] }
}

/// Returns the length within the bounds that is nearest to the minimum of the cubic with both trials'
/// losses and slopes. If that cubic has no minimum, it returns the middle of the bounds.
fn cubic_minimum(a: &Trial, b: &Trial, [least, most]: [f64; 2]) -> f64 {
    let (left, right) = if a.length <= b.length { (a, b) } else { (b, a) };
    let width = right.length - left.length;
    let bend = left.slope + right.slope - 3.0 * (right.loss - left.loss) / width;
    let root = (bend * bend - left.slope * right.slope).sqrt();
    let share = (right.slope + root - bend) / (right.slope - left.slope + 2.0 * root);
    match right.length - width * share {
        minimum if minimum.is_nan() => (least + most) / 2.0,
        minimum => minimum.max(least).min(most),
    }
}
