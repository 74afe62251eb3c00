//! One step of an optimiser: accumulating, clipping, updating and averaging.

use overdub_core::adapt::Role;
use overdub_core::context::{attributed_to, caller, region};
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Error, ErrorKind, Result, Tensor, ensure};

use super::gradients::{self, PendingCheck, unless_skipped};
use super::progress::{ByPath, Memory, Progress, Unconfirmed};
use super::rules::Rule;
use super::{Average, Optimizer, check_setting, check_size};

fn check_shape(x: &Tensor, weights: &Tensor) -> Result<()> {
    let found = x.shape();
    ensure!(found == weights.shape(), Invalid, "its gradient or its state has the shape {found:?}");
    Ok(())
}

/// Something remembered, brought to where these weights are now and to the type that updates them.
fn beside(remembered: &Tensor, weights: &Tensor) -> Result<Tensor> {
    check_shape(remembered, weights)?;
    remembered.to(weights.device())?.cast(weights.dtype())
}

/// Runs `body` for one parameter, so that an error names it.
fn for_parameter<T>(path: &str, weights: &Tensor, body: impl FnOnce() -> Result<T>) -> Result<T> {
    region(path, || function("step", &[weights], body))
}

impl<R: Rule> Optimizer<R> {
    /// Moves each parameter of `model` against its gradient. After an error, nothing has changed.
    ///
    /// A gradient that isn't finite is an error. A GPU isn't waited for: it skips the update, and the next
    /// read from it fails.
    #[track_caller]
    pub fn step<M: Adapt>(&mut self, model: &mut M, gradients: &M) -> Result<()> {
        self.advance(model, Some(gradients.tensors()?))
    }

    /// Updates with the gradients that have been [accumulated](Self::accumulate) so far, if any.
    #[track_caller]
    pub fn flush<M: Adapt>(&mut self, model: &mut M) -> Result<()> {
        if self.progress.pending == 0 { Ok(()) } else { self.advance(model, None) }
    }

    /// A copy of `model` with the [average](Self::average) of its weights. Its running state is the
    /// model's own, which a pass over the data in training mode brings up to date.
    #[track_caller]
    pub fn averaged<M: Adapt>(&self, model: &M) -> Result<M> {
        function("averaged", &[], || {
            ensure!(
                self.average.is_some(),
                Invalid,
                "this optimiser keeps no average; set one with `average`"
            );
            model.adapt(|leaf| {
                beside(
                    self.progress.averages.get(leaf.path()).unwrap_or(leaf.tensor()),
                    leaf.tensor(),
                )
            })
        })
    }

    #[track_caller]
    fn advance<M: Adapt>(&mut self, model: &mut M, gradients: Option<ByPath>) -> Result<()> {
        attributed_to(caller(), || {
            let mut progress = self.progress.confirmed();
            let weights = function("step", &[], || self.trained(model))?;
            let is_due = gradients.is_none() || progress.pending + 1 >= self.batches;
            if let Some(gradients) = gradients {
                progress.add(&weights, &gradients)?;
            }
            progress.sums.retain(|path, _| weights.contains_key(path));
            let is_clipped = self.max_value.or(self.max_norm).is_some();
            let check =
                function("step", &[], || gradients::check_finite(&progress.sums, is_clipped))?;
            if is_due {
                let mut updated = self.update(&weights, &mut progress, check)?;
                *model = model.adapt(|leaf| {
                    Ok(updated.remove(leaf.path()).unwrap_or_else(|| leaf.tensor().clone()))
                })?;
            }
            self.progress = progress;
            Ok(())
        })
    }

    /// Checks the settings, and returns the parameters that aren't frozen.
    fn trained(&self, model: &impl Adapt) -> Result<ByPath> {
        let advice = "step it outside the function, or a clone of it inside";
        ensure!(
            !self.birthplace.is_outside(),
            Captured,
            "a graph can't advance an optimiser; {advice}"
        );
        check_size("learning rate", self.rate())?;
        self.max_value
            .iter()
            .chain(&self.max_norm)
            .try_for_each(|&max| check_size("clipping bound", max))?;
        ensure!(self.batches > 0, Invalid, "an update needs at least one batch");
        if let Some(Average::Exponential(kept)) = self.average {
            check_setting("average's share", kept, 0.0..1.0)?;
        }
        let mut weights = ByPath::new();
        model.adapt(|leaf| {
            if leaf.role() == Role::Parameter {
                weights.insert(leaf.path().to_owned(), leaf.tensor().clone());
            }
            Ok(leaf.tensor().clone())
        })?;
        self.groups.check(weights.keys())?;
        weights.retain(|path, _| self.groups.of(path).is_frozen != Some(true));
        Ok(weights)
    }

    /// The new weights of the parameters that have gradients.
    fn update(
        &self,
        weights: &ByPath,
        progress: &mut Progress,
        check: Option<PendingCheck>,
    ) -> Result<ByPath> {
        let gradients = self.take_gradients(progress)?;
        let (rate, mut updated) = (self.schedule.rate(progress.updates), ByPath::new());
        progress.updates += 1;
        for (path, stored) in weights {
            for_parameter(path, stored, || {
                let mut full = progress.in_full_precision(path, stored)?;
                if let Some(gradient) = gradients.get(path) {
                    let gradient = beside(gradient, &full)?;
                    let before = progress.take_memory(path, &full, self.rule.slots().len())?;
                    let mut memory = before.clone();
                    let new = self.update_one(path, &full, gradient, &mut memory, rate)?;
                    for (slot, old) in memory.slots.iter_mut().zip(&before.slots) {
                        *slot = unless_skipped(&check, slot, old)?;
                    }
                    full = unless_skipped(&check, &new, &full)?;
                    progress.memories.insert(path.clone(), memory);
                    updated.insert(path.clone(), progress.rounded_like(path, &full, stored)?);
                }
                self.follow(path, &full, progress, &check)
            })?;
        }
        if let Some(PendingCheck { check, .. }) = check {
            progress
                .unconfirmed
                .push(Unconfirmed { check, paths: gradients.into_keys().collect() });
        }
        Ok(updated)
    }

    /// The mean of the gradients that have been accumulated, clipped.
    fn take_gradients(&self, progress: &mut Progress) -> Result<ByPath> {
        let (mut gradients, pending) =
            (std::mem::take(&mut progress.sums), std::mem::take(&mut progress.pending));
        for gradient in gradients.values_mut() {
            if pending > 1 {
                *gradient = (&*gradient / pending as f64)?;
            }
            if let Some(max) = self.max_value {
                *gradient = gradient.clamp(-max, max)?;
            }
        }
        if let Some(max) = self.max_norm {
            gradients::clip_norm(&mut gradients, max)?;
        }
        Ok(gradients)
    }

    fn update_one(
        &self,
        path: &str,
        weights: &Tensor,
        gradient: Tensor,
        memory: &mut Memory,
        rate: f64,
    ) -> Result<Tensor> {
        let group = self.groups.of(path);
        let rate = rate * group.rate_factor.unwrap_or(1.0);
        let decay = group.weight_decay.unwrap_or(self.weight_decay);
        check_size("learning rate", rate).and(check_size("weight decay", decay))?;
        let (weights, gradient) = match decay {
            0.0 => (weights.clone(), gradient),
            _ if self.rule.decouples_decay() => ((weights * (1.0 - rate * decay))?, gradient),
            _ => (weights.clone(), (gradient + weights * decay)?),
        };
        memory.steps += 1;
        self.rule.update(&weights, &gradient, &mut memory.slots, rate, memory.steps)
    }

    /// Moves a parameter's average towards its weights, if one is kept.
    fn follow(
        &self,
        path: &str,
        weights: &Tensor,
        progress: &mut Progress,
        check: &Option<PendingCheck>,
    ) -> Result<()> {
        let share = match self.average {
            None => return Ok(()),
            Some(Average::Exponential(kept)) => 1.0 - kept,
            Some(Average::Uniform(skipped)) => {
                1.0 / progress.updates.saturating_sub(skipped).max(1) as f64
            }
        };
        let old = beside(progress.averages.get(path).unwrap_or(weights), weights)?;
        let new = if share < 1.0 { &((weights - &old)? * share + &old)? } else { weights };
        progress.averages.insert(path.to_owned(), unless_skipped(check, new, &old)?);
        Ok(())
    }
}

impl Progress {
    fn add(&mut self, weights: &ByPath, gradients: &ByPath) -> Result<()> {
        for (path, weights) in weights {
            for_parameter(path, weights, || {
                let missing =
                    || Error::new(ErrorKind::Invalid, "the gradients lack this parameter");
                let gradient = gradients.get(path).ok_or_else(missing)?.promoted()?;
                let dtype = if weights.dtype().is_half() { DType::F32 } else { weights.dtype() };
                let is_alike = (gradient.dtype(), gradient.device()) == (dtype, weights.device());
                ensure!(is_alike, DType, "its gradient is {gradient:?}");
                check_shape(&gradient, weights)?;
                if !gradient.is_unused_gradient() {
                    let sum = match self.sums.get(path) {
                        Some(sum) => (&gradient + beside(sum, &gradient))?,
                        None => gradient,
                    };
                    self.sums.insert(path.clone(), sum);
                }
                Ok(())
            })?;
        }
        self.pending += 1;
        Ok(())
    }

    /// What the rule remembers of a parameter, which starts as `slots` tensors of zeros.
    fn take_memory(&mut self, path: &str, weights: &Tensor, slots: usize) -> Result<Memory> {
        Ok(match self.memories.remove(path).filter(|memory| memory.slots.len() == slots) {
            Some(Memory { steps, slots }) => Memory {
                steps,
                slots: slots.iter().map(|slot| beside(slot, weights)).collect::<Result<_>>()?,
            },
            None => Memory { steps: 0, slots: vec![weights.full_like(0)?; slots] },
        })
    }

    /// The weights as `f32` at least. The master copy of 16-bit ones counts wherever it still rounds to
    /// them, and so not where the program has set them since.
    fn in_full_precision(&self, path: &str, stored: &Tensor) -> Result<Tensor> {
        let widened = stored.promoted()?;
        let Some(master) = self.masters.get(path).filter(|_| stored.dtype().is_half()) else {
            return Ok(widened);
        };
        let master = beside(master, &widened)?;
        master.cast(stored.dtype())?.eq(stored)?.select(&master, &widened)
    }

    /// New weights in the type that the model stores them in. If that rounds them, it keeps the master copy.
    fn rounded_like(&mut self, path: &str, new: &Tensor, stored: &Tensor) -> Result<Tensor> {
        match stored.dtype().is_half() {
            true => self.masters.insert(path.to_owned(), new.clone()),
            false => self.masters.remove(path),
        };
        new.cast(stored.dtype())
    }
}
