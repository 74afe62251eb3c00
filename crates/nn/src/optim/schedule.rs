//! Learning rates as functions of the number of updates so far.

use std::collections::BTreeMap;
use std::f64::consts::PI;
use std::fmt;
use std::sync::Arc;

use overdub_core::adapt::Walk;
use overdub_core::{Adapt, Result, Tensor};

use super::host::OnHost;
use super::plateau::Monitor;

/// The learning rate at each update, counted from 0. A number converts to a constant one, and a
/// [`Plateau`](super::Plateau) to one that watches the loss.
///
/// ```
/// use overdub::optim::Schedule;
///
/// let schedule = Schedule::linear(1.0, 0.0, 10).warmup(4);
/// assert_eq!([0, 3, 4, 9, 99].map(|step| schedule.rate(step)), [0.25, 1.0, 1.0, 0.5, 0.0]);
/// ```
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
#[must_use]
pub struct Schedule {
    pub(super) curve: Curve,
    /// The three parameters of the curve's formula.
    pub(super) settings: OnHost<3>,
    pub(super) warmup: u64,
    /// What lowers a constant rate when the loss stops falling.
    pub(super) monitor: Option<Monitor>,
}

#[derive(Clone)]
pub(super) enum Curve {
    /// A position in [`FORMULAS`].
    Formula(usize),
    Custom(Arc<dyn Fn(u64) -> f64 + Send + Sync>),
}

type Formula = fn([f64; 3], f64) -> f64;

/// Each formula with its name. The names are stored in checkpoints.
const FORMULAS: [(&str, Formula); 5] = [
    ("steps", |[first, factor, every], step| first * factor.powf((step / every).floor())),
    ("linear", |[first, last, steps], step| first + (last - first) * (step / steps).min(1.0)),
    ("cosine", |[first, last, steps], step| ease(first, last, (step / steps).min(1.0))),
    ("cosine_restarts", |[first, last, period], step| ease(first, last, step % period / period)),
    ("one_cycle", |[peak, _, steps], step| {
        let (start, top) = (peak / 25.0, (0.3 * steps - 1.0).max(0.0));
        match step - top {
            ..0.0 => ease(start, peak, step / top),
            past => ease(peak, start / 1e4, (past / (steps - 1.0 - top).max(1.0)).min(1.0)),
        }
    }),
];

/// Interpolates from `from` to `to` along half a cosine, as `share` goes from 0 to 1.
fn ease(from: f64, to: f64, share: f64) -> f64 {
    to + (from - to) * (1.0 + (PI * share).cos()) / 2.0
}

impl Schedule {
    fn formula(index: usize, [a, b]: [f64; 2], steps: u64) -> Self {
        let settings = OnHost::Known([a, b, steps.max(1) as f64]);
        Self { curve: Curve::Formula(index), settings, warmup: 0, monitor: None }
    }

    /// Starts at `first`, and multiplies the rate by `factor` every `every` updates. If `every` is
    /// 1, the decay is exponential.
    pub fn steps(first: f64, factor: f64, every: u64) -> Self {
        Self::formula(0, [first, factor], every)
    }

    /// Goes straight from `first` to `last`, and stays there.
    pub fn linear(first: f64, last: f64, steps: u64) -> Self {
        Self::formula(1, [first, last], steps)
    }

    /// Goes from `first` to `last` along half a cosine, and stays there.
    pub fn cosine(first: f64, last: f64, steps: u64) -> Self {
        Self::formula(2, [first, last], steps)
    }

    /// [`cosine`](Self::cosine), which starts again every `period` updates.
    pub fn cosine_restarts(first: f64, last: f64, period: u64) -> Self {
        Self::formula(3, [first, last], period)
    }

    /// One cycle (Smith and Topin, 2018). It climbs from 1/25 of the peak over the first 30% of the
    /// updates, and then falls to 1/250,000 of it, each along half a cosine.
    pub fn one_cycle(peak: f64, steps: u64) -> Self {
        Self::formula(4, [peak, 0.0], steps)
    }

    /// Creates a schedule from any function of the update count. A checkpoint can't store the
    /// function, so pass it again when you resume. A compiled step calls it on the host at each
    /// update.
    pub fn from_fn(rate: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        Self {
            curve: Curve::Custom(Arc::new(rate)),
            settings: OnHost::default(),
            warmup: 0,
            monitor: None,
        }
    }

    /// Adds a linear warm-up, which reaches the schedule's initial rate in this many updates.
    pub fn warmup(self, warmup: u64) -> Self {
        Self { warmup, ..self }
    }

    /// The rate at an update. That is NaN if the schedule is an argument of a function that is being captured.
    pub fn rate(&self, step: u64) -> f64 {
        let rate = |settings| self.curve.rate(settings, self.warmup, step);
        self.settings.known().map_or(f64::NAN, rate)
    }

    /// Adds `schedule/NAME`, which holds its settings and its warm-up, and any monitor's entry.
    pub(super) fn store(&self, state: &mut BTreeMap<String, Tensor>) -> Result<()> {
        if let Curve::Formula(index) = self.curve {
            let [a, b, steps] = self.settings.read()?;
            let settings = Tensor::from_vec(vec![a, b, steps, self.warmup as f64], [4])?;
            state.insert(format!("schedule/{}", FORMULAS[index].0), settings);
        }
        self.monitor.iter().try_for_each(|monitor| monitor.store(state))
    }

    /// Removes the entries that [`store`](Self::store) added, if any, and returns their schedule.
    pub(super) fn take(state: &mut BTreeMap<String, Tensor>) -> Result<Option<Self>> {
        for (index, (name, _)) in FORMULAS.iter().enumerate() {
            if let Some(settings) = state.remove(&format!("schedule/{name}")) {
                let all = settings.reshape([4])?.to_vec::<f64>()?;
                return Ok(Some(Self {
                    curve: Curve::Formula(index),
                    settings: OnHost::Known([all[0], all[1], all[2]]),
                    warmup: all[3] as u64,
                    monitor: Monitor::take(state)?,
                }));
            }
        }
        Ok(None)
    }
}

impl From<f64> for Schedule {
    fn from(rate: f64) -> Self {
        Self::steps(rate, 1.0, 1)
    }
}

impl Curve {
    pub(super) fn rate(&self, settings: [f64; 3], warmup: u64, step: u64) -> f64 {
        let share = if step < warmup { (step + 1) as f64 / warmup as f64 } else { 1.0 };
        let step = step.saturating_sub(warmup);
        match self {
            Self::Formula(index) => share * FORMULAS[*index].1(settings, step as f64),
            Self::Custom(rate) => share * rate(step),
        }
    }
}

impl Adapt for Curve {
    /// A closure is identified by its address, which can't be reused while a graph holds it.
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        match self {
            Self::Formula(index) => walk.field(&"formula", index)?,
            Self::Custom(rate) => walk.field(&"closure", &Arc::as_ptr(rate).addr())?,
        };
        Ok(self.clone())
    }
}

impl fmt::Debug for Curve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Formula(index) => f.write_str(FORMULAS[*index].0),
            Self::Custom(_) => f.write_str("custom"),
        }
    }
}
