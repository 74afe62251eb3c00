//! One update of each parameter: weight decay, the rule, master weights and the average.

use std::collections::BTreeMap;

use overdub_core::context::is_intercepted;
use overdub_core::op;
use overdub_core::{Adapt, DType, Device, Result, Tensor};

use super::clock::{Tick, filled};
use super::donation::{Changes, Donation};
use super::gradients::{Check, unless_skipped};
use super::progress::{ByPath, Memory, Progress};
use super::rules::Rule;
use super::step::{beside, for_parameter, moved};
use super::{Average, Optimizer, check_size};

/// An update that is being worked out. It changes neither the model nor the optimiser.
pub(super) struct Update<'a, R> {
    optimizer: &'a Optimizer<R>,
    tick: Tick,
    check: &'a Check,
    changes: Changes,
    cohorts: Vec<Cohort>,
}

/// The scalars that parameters share, if they have the same count, device, type and learning rate.
struct Cohort {
    /// The index in [`Progress::counts`] before this update, or `None` for the first update.
    old_count: Option<usize>,
    count: usize,
    rate_factor: f64,
    rate: Tensor,
    /// What [`Rule::scalars`] gave.
    scalars: Vec<Tensor>,
    /// Whether to apply the update, if only the device knows that.
    condition: Option<Tensor>,
}

impl<'a, R: Rule> Update<'a, R> {
    pub(super) fn new(
        optimizer: &'a Optimizer<R>,
        mut progress: Progress,
        tick: Tick,
        check: &'a Check,
    ) -> Self {
        progress.updates = tick.updates.clone();
        if progress.updates.known().is_some() {
            progress.unconfirmed.extend(check.unconfirmed().cloned());
        }
        let changes = Changes { progress, weights: ByPath::new(), donations: BTreeMap::new() };
        Self { optimizer, tick, check, changes, cohorts: Vec::new() }
    }

    /// Returns the changes that these gradients make. A parameter without a gradient stays
    /// unchanged.
    pub(super) fn of(mut self, weights: ByPath, mut gradients: ByPath) -> Result<Changes> {
        for (path, stored) in weights {
            for_parameter(&path, &stored, || {
                let mut full = self.changes.progress.in_full_precision(&path, &stored)?;
                if let Some(gradient) = gradients.remove(&path) {
                    let Some(new) = self.step(&path, &full, &gradient, stored.dtype())? else {
                        return Ok(());
                    };
                    let rounded = self.changes.progress.rounded_like(&path, &new, &stored)?;
                    self.changes.weights.insert(path.clone(), rounded);
                    full = new;
                }
                self.follow(&path, &full)
            })?;
        }
        Ok(self.changes)
    }

    /// Returns a parameter's new weights, or `None` if they will be updated in place once every
    /// parameter has been checked.
    fn step(
        &mut self,
        path: &str,
        weights: &Tensor,
        gradient: &Tensor,
        stored_type: DType,
    ) -> Result<Option<Tensor>> {
        let Optimizer { rule, groups, weight_decay, sign_decay, average, .. } = self.optimizer;
        let group = groups.of(path);
        let decay = group.weight_decay.unwrap_or(*weight_decay);
        check_size("weight decay", decay)?;
        let sign_decay = group.sign_decay.unwrap_or(*sign_decay);
        check_size("sign decay", sign_decay)?;
        let mut gradient = beside(gradient, weights)?;
        if sign_decay > 0.0 {
            gradient = (gradient + weights.sign()? * sign_decay)?;
        }
        if decay > 0.0 && !rule.decouples_decay() {
            gradient = (gradient + weights * decay)?;
        }
        let decay = if rule.decouples_decay() { decay } else { 0.0 };

        let (old_count, slots) =
            self.changes.progress.take_memory(path, weights, rule.slots().len())?;
        let place = self.cohort(old_count, weights, group.rate_factor.unwrap_or(1.0))?;
        let Cohort { count, rate, scalars, condition, .. } = &self.cohorts[place];
        let mut state = Vec::from_iter([weights.clone()].into_iter().chain(slots));
        let new = if let Some(op) = rule.fused(decay)? {
            let others = [gradient].into_iter().chain(scalars.iter().chain(condition).cloned());
            let others = Vec::from_iter(others);
            // Donating is ruled out if rounding or averaging follows, since those could fail, or if
            // a context is active, since it is shown the old tensors.
            if !stored_type.is_half() && average.is_none() && !is_intercepted() {
                self.changes.progress.masters.remove(path);
                let donation = Donation { op, state, others, count: *count };
                self.changes.donations.insert(path.to_owned(), donation);
                return Ok(None);
            }
            op::apply(&*op, &Vec::from_iter(state.iter().chain(&others)))?.to_vec()
        } else {
            let old = state.clone();
            let shrunk = match decay {
                0.0 => weights.clone(),
                _ => (weights * (1.0 - (rate * decay)?))?,
            };
            state[0] = rule.update(&shrunk, &gradient, &mut state[1..], scalars)?;
            let kept = |(new, old)| unless_skipped(condition.as_ref(), new, old);
            state.iter().zip(&old).map(kept).collect::<Result<_>>()?
        };
        let memory = Memory { count: *count, slots: new[1..].to_vec() };
        self.changes.progress.memories.insert(path.to_owned(), memory);
        Ok(Some(new[0].clone()))
    }

    /// Returns the index of a parameter's cohort, and creates the cohort if there is none yet.
    fn cohort(
        &mut self,
        old_count: Option<usize>,
        weights: &Tensor,
        rate_factor: f64,
    ) -> Result<usize> {
        let (device, dtype) = (weights.device(), weights.dtype());
        let counts_alike =
            |cohort: &Cohort| cohort.old_count == old_count && cohort.rate.device() == device;
        let is_same = |cohort: &Cohort| {
            counts_alike(cohort)
                && cohort.rate.dtype() == dtype
                && cohort.rate_factor == rate_factor
        };
        if let Some(place) = self.cohorts.iter().position(is_same) {
            return Ok(place);
        }
        check_size("learning rate's factor", rate_factor)?;
        let condition = self.check.condition.as_ref().map(|x| moved(x, device)).transpose()?;
        let counts = &mut self.changes.progress.counts;
        let count = match self.cohorts.iter().find(|cohort| counts_alike(cohort)) {
            Some(cohort) => cohort.count,
            None => {
                let increment = match &condition {
                    Some(condition) => condition.cast(DType::I32)?,
                    None => filled(1, DType::I32, device)?,
                };
                counts.push(match old_count {
                    Some(old) => (moved(&counts[old], device)? + increment)?,
                    None => increment,
                });
                counts.len() - 1
            }
        };
        // Only the CPU is sure to have `f64`.
        let wide = if *device == Device::cpu() { DType::F64 } else { dtype };
        let rate = self.tick.rate.times(rate_factor, wide, device)?;
        let scalars = self.optimizer.rule.scalars(&rate, &counts[count])?.cast_floats(dtype)?;
        let rate = rate.cast(dtype)?;
        self.cohorts.push(Cohort { old_count, count, rate_factor, rate, scalars, condition });
        Ok(self.cohorts.len() - 1)
    }

    /// Moves a parameter's average towards its weights, if one is kept.
    fn follow(&mut self, path: &str, weights: &Tensor) -> Result<()> {
        let (Some(average), averages) =
            (self.optimizer.average, &mut self.changes.progress.averages)
        else {
            return Ok(());
        };
        let old = beside(averages.get(path).unwrap_or(weights), weights)?;
        let share = self.tick.share.times(1.0, weights.dtype(), weights.device())?;
        let new = match average {
            Average::Exponential(_) => ((weights - &old)? * share + &old)?,
            // While updates are left out the share is 1, and this gives the weights exactly.
            Average::Uniform(_) => ((weights * &share)? + &old * (1.0 - share))?,
        };
        // An update skipped for overflow still enters the average, with the unchanged weights. An
        // update that failed doesn't.
        let has_passed =
            self.check.has_passed.as_ref().map(|x| moved(x, weights.device())).transpose()?;
        averages.insert(path.to_owned(), unless_skipped(has_passed.as_ref(), &new, &old)?);
        Ok(())
    }
}

impl Progress {
    /// Removes a parameter's state, and returns the index of its count and its slots. A new
    /// parameter has no count, and slots of zeros.
    fn take_memory(
        &mut self,
        path: &str,
        weights: &Tensor,
        slots: usize,
    ) -> Result<(Option<usize>, Vec<Tensor>)> {
        match self.memories.remove(path).filter(|memory| memory.slots.len() == slots) {
            Some(Memory { count, slots }) => {
                let slots = slots.iter().map(|slot| beside(slot, weights));
                Ok((Some(count), slots.collect::<Result<_>>()?))
            }
            None => Ok((None, vec![weights.full_like(0)?; slots])),
        }
    }

    /// Returns the weights in at least `f32`. For 16-bit weights, the master copy is used wherever
    /// it still rounds to them, so that values that the program has set since are respected.
    fn in_full_precision(&self, path: &str, stored: &Tensor) -> Result<Tensor> {
        let widened = stored.promoted()?;
        let Some(master) = self.masters.get(path).filter(|_| stored.dtype().is_half()) else {
            return Ok(widened);
        };
        let master = beside(master, &widened)?;
        master.cast(stored.dtype())?.eq(stored)?.select(&master, &widened)
    }

    /// Casts new weights to the type of `stored`. If that is a 16-bit type, it keeps `new` as the
    /// master copy.
    fn rounded_like(&mut self, path: &str, new: &Tensor, stored: &Tensor) -> Result<Tensor> {
        match stored.dtype().is_half() {
            true => self.masters.insert(path.to_owned(), new.clone()),
            false => self.masters.remove(path),
        };
        new.cast(stored.dtype())
    }
}
