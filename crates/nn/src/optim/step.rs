//! One step of an optimiser: accumulating, clipping, updating and averaging.

use std::collections::BTreeMap;

use overdub_core::adapt::Role;
use overdub_core::context::{attributed_to, caller, region};
use overdub_core::op::function;
use overdub_core::{Adapt, Error, ErrorKind, Result, Tensor, ensure};

use super::rules::Rule;
use super::{Average, Memory, Optimizer, Progress, check_setting, check_size};

type ByPath = BTreeMap<String, Tensor>;

/// Something remembered, brought to where these weights are now and to the type that updates them.
fn beside(remembered: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let found = remembered.shape();
    ensure!(found == weights.shape(), Invalid, "its gradient or its state has the shape {found:?}");
    remembered.to(weights.device())?.cast(weights.dtype())
}

/// Runs `body` for one parameter, so that an error names it.
fn for_parameter<T>(path: &str, weights: &Tensor, body: impl FnOnce() -> Result<T>) -> Result<T> {
    region(path, || function("step", &[weights], body))
}

impl<R: Rule> Optimizer<R> {
    /// Moves each parameter of `model` against its gradient. After an error, nothing has changed.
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
            let (mut weights, mut progress) =
                (function("step", &[], || self.trained(model))?, self.progress.clone());
            let is_due = gradients.is_none() || progress.pending + 1 >= self.batches;
            if let Some(gradients) = gradients {
                progress.add(&weights, &gradients)?;
            }
            if is_due {
                self.update(&mut weights, &mut progress)?;
                *model = model.adapt(|leaf| match weights.remove(leaf.path()) {
                    Some(new) => new.cast(leaf.tensor().dtype()),
                    None => Ok(leaf.tensor().clone()),
                })?;
            }
            self.progress = progress;
            Ok(())
        })
    }

    /// Checks the settings, and returns the parameters that aren't frozen, as `f32` at least.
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
                weights.insert(leaf.path().to_owned(), leaf.tensor().promoted()?);
            }
            Ok(leaf.tensor().clone())
        })?;
        self.groups.check(weights.keys())?;
        weights.retain(|path, _| self.groups.of(path).is_frozen != Some(true));
        Ok(weights)
    }

    fn update(&self, weights: &mut ByPath, progress: &mut Progress) -> Result<()> {
        let (mut gradients, pending) =
            (std::mem::take(&mut progress.sums), std::mem::take(&mut progress.pending));
        gradients.retain(|path, _| weights.contains_key(path));
        for gradient in gradients.values_mut() {
            if pending > 1 {
                *gradient = (&*gradient / pending as f64)?;
            }
            if let Some(max) = self.max_value {
                *gradient = gradient.clamp(-max, max)?;
            }
        }
        let factor = self.max_norm.map(|max| shrinking(&gradients, max)).transpose()?.flatten();
        progress.updates += 1;
        for (path, gradient) in gradients {
            let old = weights[&path].clone();
            let new = for_parameter(&path, &old, || {
                let gradient =
                    factor.iter().try_fold(beside(&gradient, &old)?, |gradient, factor| {
                        gradient * factor.to(old.device())?.cast(old.dtype())
                    })?;
                let new = self.update_one(&path, &old, gradient, progress)?;
                self.follow(&path, &new, progress)?;
                Ok(new)
            })?;
            weights.insert(path, new);
        }
        Ok(())
    }

    fn update_one(
        &self,
        path: &str,
        weights: &Tensor,
        gradient: Tensor,
        progress: &mut Progress,
    ) -> Result<Tensor> {
        let group = self.groups.of(path);
        let rate = self.rate() * group.rate_factor.unwrap_or(1.0);
        let decay = group.weight_decay.unwrap_or(self.weight_decay);
        check_size("learning rate", rate).and(check_size("weight decay", decay))?;
        let (weights, gradient) = match decay {
            0.0 => (weights.clone(), gradient),
            _ if self.rule.decouples_decay() => ((weights * (1.0 - rate * decay))?, gradient),
            _ => (weights.clone(), (gradient + weights * decay)?),
        };
        let count = self.rule.slots().len();
        let mut memory = match progress
            .memories
            .remove(path)
            .filter(|memory| memory.slots.len() == count)
        {
            Some(Memory { steps, slots }) => Memory {
                steps,
                slots: slots.iter().map(|slot| beside(slot, &weights)).collect::<Result<_>>()?,
            },
            None => Memory { steps: 0, slots: vec![weights.full_like(0)?; count] },
        };
        memory.steps += 1;
        let new = self.rule.update(&weights, &gradient, &mut memory.slots, rate, memory.steps)?;
        progress.memories.insert(path.to_owned(), memory);
        Ok(new)
    }

    /// Moves a parameter's average towards its new weights.
    fn follow(&self, path: &str, weights: &Tensor, progress: &mut Progress) -> Result<()> {
        let share = match self.average {
            None => return Ok(()),
            Some(Average::Exponential(kept)) => 1.0 - kept,
            Some(Average::Uniform(skipped)) => {
                1.0 / progress.updates.saturating_sub(skipped).max(1) as f64
            }
        };
        let average = match progress.averages.get(path).filter(|_| share < 1.0) {
            Some(old) => beside(old, weights).and_then(|old| (weights - &old)? * share + old)?,
            None => weights.clone(),
        };
        progress.averages.insert(path.to_owned(), average);
        Ok(())
    }
}

impl Progress {
    fn add(&mut self, weights: &ByPath, gradients: &ByPath) -> Result<()> {
        for (path, weights) in weights {
            let sum = for_parameter(path, weights, || {
                let missing =
                    || Error::new(ErrorKind::Invalid, "the gradients lack this parameter");
                let gradient = gradients.get(path).ok_or_else(missing)?.promoted()?;
                let alike =
                    (gradient.dtype(), gradient.device()) == (weights.dtype(), weights.device());
                ensure!(alike, DType, "its gradient is {gradient:?}");
                self.sums
                    .get(path)
                    .into_iter()
                    .try_fold(beside(&gradient, weights)?, |new, sum| new + beside(sum, weights))
            })?;
            self.sums.insert(path.clone(), sum);
        }
        self.pending += 1;
        Ok(())
    }
}

/// The factor that brings the norm of all gradients together down to `max`, if there are any.
fn shrinking(gradients: &ByPath, max: f64) -> Result<Option<Tensor>> {
    let squares = gradients.values().map(|gradient| gradient.square()?.sum_all());
    let total =
        squares.reduce(|total, square| total.and_then(|total| &total + beside(&square?, &total)));
    total.map(|total| (max / (total?.sqrt()? + 1e-6)?)?.clamp(0.0, 1.0)).transpose()
}
