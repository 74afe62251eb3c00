//! A schedule that lowers the learning rate when a loss stops falling.

use std::collections::BTreeMap;

use overdub_core::op::function;
use overdub_core::{Adapt, Error, ErrorKind, Result, Tensor};

use super::host::OnHost;
use super::{Optimizer, Schedule, check_setting, check_size};

/// The name of its entry in an optimiser's state.
const ENTRY: &str = "plateau";
/// As in PyTorch, the rate is left alone if it would fall by no more than this.
const LEAST_CHANGE: f64 = 1e-8;

/// A constant learning rate that is lowered whenever a loss has stopped falling: PyTorch's
/// `ReduceLROnPlateau`. Give it in place of a rate, and report each loss with [`Optimizer::observe`].
///
/// What it has seen is part of the optimiser's state, so a [`Run`](crate::checkpoint::Run) resumes it.
/// A compiled step takes the new rate without being compiled again.
///
/// ```
/// use overdub::optim::{Plateau, Sgd};
///
/// let mut sgd = Sgd::new(Plateau::new(0.5).factor(0.5).patience(1));
/// for validation_loss in [3.0, 2.0, 2.0, 2.5] {
///     sgd.observe(validation_loss)?;
/// }
/// assert_eq!(sgd.rate(), 0.25);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Plateau {
    rate: f64,
    factor: f64,
    patience: u32,
    cooldown: u32,
    least_rate: f64,
    threshold: f64,
    is_relative: bool,
    maximizes: bool,
}

impl Plateau {
    /// A schedule that starts at this rate.
    pub fn new(rate: f64) -> Self {
        Self {
            rate,
            factor: 0.1,
            patience: 10,
            cooldown: 0,
            least_rate: 0.0,
            threshold: 1e-4,
            is_relative: true,
            maximizes: false,
        }
    }

    /// What the rate is multiplied by. The default is 0.1.
    pub fn factor(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    /// How many losses in a row may fail to improve before the next such loss lowers the rate. The
    /// default is 10.
    pub fn patience(self, patience: u32) -> Self {
        Self { patience, ..self }
    }

    /// How many losses don't count against the patience after the rate is lowered. The default is 0.
    pub fn cooldown(self, cooldown: u32) -> Self {
        Self { cooldown, ..self }
    }

    /// The rate is never lowered below this. The default is 0.
    pub fn least_rate(self, least_rate: f64) -> Self {
        Self { least_rate, ..self }
    }

    /// A loss improves if it beats the best so far by this share of that. The default is 0.0001.
    pub fn threshold(self, share: f64) -> Self {
        Self { threshold: share, is_relative: true, ..self }
    }

    /// A loss improves if it beats the best so far by this amount. Use this for one that may be negative.
    pub fn absolute_threshold(self, amount: f64) -> Self {
        Self { threshold: amount, is_relative: false, ..self }
    }

    /// Watches a score that should rise, such as accuracy.
    pub fn maximize(self) -> Self {
        Self { maximizes: true, ..self }
    }

    fn check(&self) -> Result<()> {
        check_setting("plateau's factor", self.factor, 0.0..1.0)?;
        check_size("least rate", self.least_rate)?;
        let most = if self.is_relative { 1.0 } else { f64::INFINITY };
        check_setting("plateau's threshold", self.threshold, 0.0..most)
    }

    fn improves(&self, loss: f64, best: f64) -> bool {
        let margin = if self.maximizes { self.threshold } else { -self.threshold };
        let bar = if self.is_relative { best * (1.0 + margin) } else { best + margin };
        if self.maximizes { loss > bar } else { loss < bar }
    }
}

impl From<Plateau> for Schedule {
    fn from(plateau: Plateau) -> Self {
        let best = if plateau.maximizes { f64::NEG_INFINITY } else { f64::INFINITY };
        let history = History { best, stale: 0.0, cooling: 0.0 };
        Self { monitor: Some(Monitor::new(plateau, history)), ..plateau.rate.into() }
    }
}

/// What a [`Plateau`] has seen.
struct History {
    best: f64,
    /// The number of losses since one improved.
    stale: f64,
    /// The number of losses that the cooldown has left.
    cooling: f64,
}

/// A [`Plateau`] and its [`History`], as the numbers that a checkpoint stores. The current rate is
/// the schedule's own.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub(super) struct Monitor {
    numbers: OnHost<10>,
}

impl Monitor {
    fn new(plateau: Plateau, History { best, stale, cooling }: History) -> Self {
        let Plateau { factor, least_rate, threshold, .. } = plateau;
        let [patience, cooldown] = [plateau.patience, plateau.cooldown].map(f64::from);
        let [is_relative, maximizes] = [plateau.is_relative, plateau.maximizes].map(f64::from);
        #[rustfmt::skip]
        let numbers = [factor, patience, cooldown, least_rate, threshold, is_relative, maximizes, best, stale, cooling];
        Self { numbers: OnHost::Known(numbers) }
    }

    fn unpack(&self, rate: f64) -> Result<(Plateau, History)> {
        let [factor, patience, cooldown, least_rate, threshold, rest @ ..] = self.numbers.read()?;
        let [is_relative, maximizes, best, stale, cooling] = rest;
        let [patience, cooldown] = [patience as u32, cooldown as u32];
        let [is_relative, maximizes] = [is_relative != 0.0, maximizes != 0.0];
        let plateau = Plateau {
            rate,
            factor,
            patience,
            cooldown,
            least_rate,
            threshold,
            is_relative,
            maximizes,
        };
        Ok((plateau, History { best, stale, cooling }))
    }

    /// Takes note of a loss, and returns the rate that follows `rate`.
    fn observe(&mut self, loss: f64, rate: f64) -> Result<f64> {
        let (mut plateau, mut history) = self.unpack(rate)?;
        plateau.check()?;
        history.stale += 1.0;
        if plateau.improves(loss, history.best) {
            (history.best, history.stale) = (loss, 0.0);
        }
        if history.cooling > 0.0 {
            (history.cooling, history.stale) = (history.cooling - 1.0, 0.0);
        }
        if history.stale > plateau.patience.into() {
            (history.cooling, history.stale) = (plateau.cooldown.into(), 0.0);
            let lower = (rate * plateau.factor).max(plateau.least_rate);
            if rate - lower > LEAST_CHANGE {
                plateau.rate = lower;
            }
        }
        *self = Self::new(plateau, history);
        Ok(plateau.rate)
    }

    pub(super) fn store(&self, state: &mut BTreeMap<String, Tensor>) -> Result<()> {
        let numbers = self.numbers.read()?;
        state.insert(ENTRY.to_owned(), Tensor::from_vec(numbers.to_vec(), [numbers.len()])?);
        Ok(())
    }

    /// Removes the entry that [`store`](Self::store) added, if any, and returns its monitor.
    pub(super) fn take(state: &mut BTreeMap<String, Tensor>) -> Result<Option<Self>> {
        let Some(entry) = state.remove(ENTRY) else { return Ok(None) };
        let damaged = |_| Error::new(ErrorKind::Format, "the plateau's state is damaged");
        Ok(Some(Self { numbers: OnHost::Known(entry.to_vec()?.try_into().map_err(damaged)?) }))
    }
}

impl<R> Optimizer<R> {
    /// Reports a loss, usually each epoch's validation loss, to the optimiser's [`Plateau`]. That may
    /// lower the rate. A loss that is NaN is no improvement. It is an error if the schedule is of
    /// another kind.
    ///
    /// With a compiled step, call this between the calls. With several ranks, give each the same loss.
    #[track_caller]
    pub fn observe(&mut self, loss: impl Into<f64>) -> Result<()> {
        function("observe", &[], || {
            let Schedule { settings, monitor: Some(monitor), .. } = &mut self.schedule else {
                let message = "this schedule doesn't watch the loss; make it a `Plateau`";
                return Err(Error::new(ErrorKind::Invalid, message));
            };
            let [rate, factor, every] = settings.read()?;
            *settings = OnHost::Known([monitor.observe(loss.into(), rate)?, factor, every]);
            Ok(())
        })
    }
}
