//! One step of an optimiser: checking its settings, accumulating and clipping, and then the update.

use overdub_core::adapt::Role;
use overdub_core::context::{attributed_to, caller, region};
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Device, Error, ErrorKind, Result, Tensor, ensure};

use super::clock::Tick;
use super::donation::Changes;
use super::gradients::{self, Check};
use super::progress::{ByPath, Progress};
use super::rules::Rule;
use super::update::Update;
use super::{Average, Optimizer, check_setting, check_size};

fn check_shape(x: &Tensor, weights: &Tensor) -> Result<()> {
    let found = x.shape();
    ensure!(found == weights.shape(), Invalid, "its gradient or its state has the shape {found:?}");
    Ok(())
}

/// Checks the shape of a state tensor, and converts it to the device and type of `weights`.
pub(super) fn beside(remembered: &Tensor, weights: &Tensor) -> Result<Tensor> {
    check_shape(remembered, weights)?;
    moved(remembered, weights.device())?.cast(weights.dtype())
}

/// Like [`Adapt::to`], but skips its two traversals if `x` is already on `device`, as nearly every
/// tensor in a step is.
pub(super) fn moved(x: &Tensor, device: &Device) -> Result<Tensor> {
    if x.device() == device { Ok(x.clone()) } else { x.to(device) }
}

/// Views a complex tensor as pairs of reals, which is how an optimiser treats it.
pub(super) fn as_reals(x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_complex() { x.view_as_real() } else { Ok(x.clone()) }
}

/// The inverse of [`as_reals`], for the new value of `old`.
pub(super) fn from_reals(new: Tensor, old: &Tensor) -> Result<Tensor> {
    if old.dtype().is_complex() { new.view_as_complex() } else { Ok(new) }
}

/// Runs `body` for one parameter, so that an error names it.
pub(super) fn for_parameter<T>(
    path: &str,
    weights: &Tensor,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    region(path, || function("step", &[weights], body))
}

/// What a step will do.
pub(super) enum Outcome {
    /// The step only accumulates its gradients.
    Accumulated(Progress),
    Updated(Changes),
}

impl<R: Rule> Optimizer<R> {
    /// Moves each parameter of `model` against its gradient. After an error, nothing has changed.
    ///
    /// SGD, Adam and AdamW update the weights and moments in place, if nothing else holds them. A
    /// gradient that isn't finite is an error. The step doesn't wait for a GPU to check that: the
    /// GPU skips the update, and the next read from it fails.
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
                let (weights, average) =
                    (as_reals(leaf.tensor())?, self.progress.averages.get(leaf.path()));
                from_reals(beside(average.unwrap_or(&weights), &weights)?, leaf.tensor())
            })
        })
    }

    #[track_caller]
    fn advance<M: Adapt>(&mut self, model: &mut M, gradients: Option<ByPath>) -> Result<()> {
        attributed_to(caller(), || {
            let (outcome, _) = self.prepare(model, gradients, None)?;
            self.commit(model, outcome)
        })
    }

    /// Computes a step without applying it. If `may_overflow` is true, gradients that aren't finite
    /// skip the update and are no error. It also returns the update's condition, if it has one.
    pub(super) fn prepare(
        &self,
        model: &impl Adapt,
        gradients: Option<ByPath>,
        may_overflow: Option<&Tensor>,
    ) -> Result<(Outcome, Option<Tensor>)> {
        let mut progress = self.progress.confirmed().into_owned();
        let (weights, tick) = function("step", &[], || {
            Ok((
                self.trained(model)?,
                Tick::after(&progress.updates, &self.schedule, self.average)?,
            ))
        })?;
        let is_due = gradients.is_none() || progress.pending + 1 >= self.batches;
        if let Some(gradients) = gradients {
            progress.add(&weights, &gradients)?;
        }
        progress.sums.retain(|path, _| weights.contains_key(path));
        let is_clipped = self.clipping_bounds().next().is_some();
        let check = function("step", &[], || {
            gradients::check_finite(&progress.sums, is_clipped, may_overflow)
        })?;
        if !is_due {
            // A graph would drop a check that nothing depends on.
            if let Some(has_passed) = check.has_passed.filter(|x| x.storage().is_placeholder()) {
                for sum in progress.sums.values_mut() {
                    *sum = has_passed.to(sum.device())?.select(sum, 0)?;
                }
            }
            return Ok((Outcome::Accumulated(progress), None));
        }
        let gradients = self.take_gradients(&mut progress, &check)?;
        let changes = Update::new(self, progress, tick, &check).of(weights, gradients)?;
        Ok((Outcome::Updated(changes), check.condition))
    }

    pub(super) fn commit<M: Adapt>(&mut self, model: &mut M, outcome: Outcome) -> Result<()> {
        match outcome {
            Outcome::Accumulated(progress) => self.progress = progress,
            Outcome::Updated(changes) => changes.commit(model, &mut self.progress)?,
        }
        Ok(())
    }

    fn clipping_bounds(&self) -> impl Iterator<Item = f64> {
        [self.max_value, self.max_each_norm, self.max_norm].into_iter().flatten()
    }

    /// Checks the settings, and returns the parameters that aren't frozen.
    fn trained(&self, model: &impl Adapt) -> Result<ByPath> {
        self.lineage.check("the optimiser", self.progress.updates.known().is_none())?;
        self.clipping_bounds().try_for_each(|max| check_size("clipping bound", max))?;
        ensure!(self.batches > 0, Invalid, "an update needs at least one batch");
        if let Some(Average::Exponential(kept)) = self.average {
            check_setting("average's share", kept, 0.0..1.0)?;
        }
        let mut weights = ByPath::new();
        model.adapt(|leaf| {
            if leaf.role() == Role::Parameter {
                weights.insert(leaf.path().to_owned(), as_reals(leaf.tensor())?);
            }
            Ok(leaf.tensor().clone())
        })?;
        self.groups.check(weights.keys())?;
        weights.retain(|path, _| self.groups.of(path).is_frozen != Some(true));
        Ok(weights)
    }

    /// Takes the accumulated gradients out of `progress`, and returns their clipped mean.
    fn take_gradients(&self, progress: &mut Progress, check: &Check) -> Result<ByPath> {
        let (mut gradients, pending) =
            (std::mem::take(&mut progress.sums), std::mem::take(&mut progress.pending));
        for gradient in gradients.values_mut() {
            if pending > 1 {
                *gradient = (&*gradient / pending as f64)?;
            }
            if let Some(max) = self.max_value {
                *gradient = gradient.clamp(-max, max)?;
            }
            if let Some(max) = self.max_each_norm {
                *gradient = gradients::with_norm_clipped(gradient, max)?;
            }
        }
        if let Some(max) = self.max_norm {
            let are_as_checked = pending <= 1 && self.clipping_bounds().count() == 1;
            gradients::clip_norm(
                &mut gradients,
                max,
                check.squares.as_ref().filter(|_| are_as_checked),
            )?;
        }
        Ok(gradients)
    }
}

impl Progress {
    fn add(&mut self, weights: &ByPath, gradients: &ByPath) -> Result<()> {
        for (path, weights) in weights {
            for_parameter(path, weights, || {
                let missing =
                    || Error::new(ErrorKind::Invalid, "the gradients lack this parameter");
                let gradient = as_reals(gradients.get(path).ok_or_else(missing)?)?.promoted()?;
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
}
