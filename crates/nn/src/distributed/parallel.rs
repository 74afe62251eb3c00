//! An optimiser whose batches are spread across the ranks.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Instant;

use overdub_core::adapt::{self, Role};
use overdub_core::context::{TraceOrigin, marked};
use overdub_core::random::Generator;
use overdub_core::{Adapt, Result, Tensor, ensure, value_and_grad, vjp, within};

use super::collectives::listing;
use super::exchange::{Exchange, Terms, check_shares, parameters};
use super::overlap::{Outbox, Overlap, Taps};
use super::transport::Route;
use super::world::kind;
use super::{Shard, World};
use crate::optim::rules::Rule;
use crate::optim::{MixedPrecision, Optimizer};

/// Wraps an optimiser, so that each rank works on its part of a batch and all take the step that one
/// process would take for the whole of it.
///
/// It is [`Adapt`], so it can be part of a compiled step's state. Each rank compiles when it needs to.
#[derive(Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct DataParallel<R> {
    exchange: Exchange,
    optimizer: Optimizer<R>,
    precision: Option<MixedPrecision>,
    shares_batch_norm: bool,
}

impl<R: Rule + Debug> DataParallel<R> {
    /// Gives every rank the weights and the optimiser's state of rank 0. It is an error if the ranks'
    /// models or optimisers differ in anything else.
    pub fn new<M: Adapt>(
        world: &World,
        model: &mut M,
        mut optimizer: Optimizer<R>,
    ) -> Result<Self> {
        let mut overlap = Overlap::OnTrial(Vec::new());
        if world.size() > 1 {
            let tensors = model.tensors()?;
            let mut outline = adapt::Outline::text_of(model)?;
            let mut devices: Vec<_> = tensors.values().map(Tensor::device).collect();
            devices.dedup();
            for device in &devices {
                outline = outline.replace(device.name(), kind(device));
            }
            world
                .agree_on_lines("the model", &(listing(&tensors) + &without_addresses(&outline)))?;
            world.agree_on_lines("the optimiser", &without_addresses(&optimizer.settings()))?;
            *model = world.broadcast(model)?;
            optimizer.restore(&world.broadcast(&optimizer.state()?)?)?;
            for device in devices {
                let route = world.meet("the device", |connection| {
                    Ok(matches!(connection.route(device)?, Route::Direct(..)))
                });
                if route? {
                    overlap = Overlap::Barred;
                }
            }
        }
        let exchange = Exchange::new(world, overlap);
        Ok(Self { exchange, optimizer, precision: None, shares_batch_norm: true })
    }

    /// Takes each step as [`MixedPrecision::step`] does, starting from the loss scale of rank 0. An
    /// overflow on one rank skips the update on all. Every rank must call this.
    pub fn mixed_precision(self, precision: MixedPrecision) -> Result<Self> {
        let world = &self.exchange.world;
        world.agree("the precision", &precision.dtype())?;
        Ok(Self { precision: Some(world.broadcast(&precision)?), ..self })
    }

    /// Sets whether gradients are sent during the backward pass or after it. By default, the first
    /// ten steps try both and the faster is kept. The results are the same. With NCCL, and in a
    /// compiled step, gradients are always sent afterwards.
    #[must_use]
    pub fn overlap(self, is_on: bool) -> Self {
        let mut history = self.exchange.history();
        if !matches!(history.overlap, Overlap::Barred) {
            history.overlap = Overlap::Settled(is_on);
        }
        drop(history);
        self
    }

    /// Normalises each rank's examples by their own statistics, and only averages the running ones.
    /// That saves three exchanges for each batch norm, but the result depends on the number of ranks.
    #[must_use]
    pub fn local_batch_norm(self) -> Self {
        Self { shares_batch_norm: false, ..self }
    }

    /// Returns the optimiser, for example to save it. Its state is the same on every rank.
    pub fn optimizer(&self) -> &Optimizer<R> {
        &self.optimizer
    }

    /// Returns the optimiser mutably. Every rank must change it in the same way.
    pub fn optimizer_mut(&mut self) -> &mut Optimizer<R> {
        &mut self.optimizer
    }

    /// Returns the loss scale, for example to save it, if [mixed precision](Self::mixed_precision)
    /// is on.
    pub fn precision(&self) -> Option<&MixedPrecision> {
        self.precision.as_ref()
    }

    /// Takes a step, and returns the loss of the whole batch.
    ///
    /// `loss` is a mean over this rank's examples, and `share` is their part of the batch, as
    /// [`Loader::shard`](crate::data::Loader::shard) gives it. The shares must add up to 1. What `loss`
    /// draws at random differs between ranks. An error on one rank is an error on all, and is final.
    #[track_caller]
    pub fn step<M: Adapt>(
        &mut self,
        model: &mut M,
        share: f64,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let world = self.exchange.world.clone();
        if world.size() > 1 {
            return self.step_together(model, share, loss).inspect_err(|error| world.report(error));
        }
        check_shares(share)?;
        if let Some(precision) = &mut self.precision {
            return precision.step(&mut self.optimizer, model, loss);
        }
        let (value, gradients) = value_and_grad(model, loss)?;
        self.optimizer.step(model, &gradients).map(|()| value)
    }

    #[track_caller]
    fn step_together<M: Adapt>(
        &mut self,
        model: &mut M,
        share: f64,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<Tensor> {
        ensure!((0.0..=1.0).contains(&share), Invalid, "the share {share} isn't between 0 and 1");
        let (start, is_captured) = (Instant::now(), TraceOrigin::default().is_inside());
        let outbox =
            if is_captured { None } else { Some(self.exchange.outbox(parameters(model)?)) };
        let (value, gradients) = self.differentiate(model, share, outbox.as_ref(), loss)?;
        let mut running = BTreeMap::new();
        model.adapt(|leaf| {
            let is_running =
                leaf.role() == Role::State && leaf.tensor().dtype().is_differentiable();
            if is_running && !self.shares_batch_norm {
                running.insert(leaf.path().to_owned(), weighted(leaf.tensor(), share)?);
            }
            Ok(leaf.tensor().clone())
        })?;
        let terms =
            Terms { gradients: parameters(&gradients)?, loss: weighted(&value, share)?, running };
        let Terms { gradients: totals, loss, running } = match outbox {
            Some(outbox) => self.exchange.sum(&terms, share, outbox, start)?,
            None => self.exchange.sum_later(&terms, share)?,
        };
        model.adapt(|leaf| {
            if let (Some(state), Some(mean)) = (leaf.state(), running.get(leaf.path())) {
                state.set(mean)?;
            }
            Ok(leaf.tensor().clone())
        })?;
        let totals = BTreeMap::from_iter(totals);
        let totals =
            gradients.adapt(|leaf| Ok(totals.get(leaf.path()).unwrap_or(leaf.tensor()).clone()))?;
        match &mut self.precision {
            Some(precision) => precision.update(&mut self.optimizer, model, &totals)?,
            None => self.optimizer.step(model, &totals)?,
        }
        Ok(loss)
    }

    /// Returns this rank's loss, and its contribution to the whole batch's gradient.
    #[track_caller]
    fn differentiate<M: Adapt>(
        &self,
        model: &M,
        share: f64,
        outbox: Option<&Outbox>,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<(Tensor, M)> {
        let world = &self.exchange.world;
        let generator = Generator::fork(world.rank() as u64)?;
        let shard = Shard { world: world.clone(), share };
        let autocast = self.precision.as_ref().map(MixedPrecision::autocast).transpose()?;
        let loss = |model: &M| match autocast {
            Some(autocast) => within(autocast, || loss(model))?.promoted(),
            None => loss(model),
        };
        let loss = |model: &M| match self.shares_batch_norm {
            true => generator.scope(|| marked(shard, || loss(model))),
            false => generator.scope(|| loss(model)),
        };
        let (value, pullback) = if let Some(outbox) = outbox.filter(|_| self.exchange.overlaps()) {
            let (taps, model) = Taps::new(model, outbox)?;
            vjp(&model, |model| within(taps, || loss(model)))?
        } else {
            vjp(model, loss)?
        };
        ensure!(
            value.len() == 1 && value.dtype().is_float(),
            Invalid,
            "the loss must be one float, not {value:?}; average it over this rank's examples"
        );
        let mut seed = value.full_like(share)?;
        if let Some(precision) = &self.precision {
            seed = precision.scaled(&seed)?;
        }
        Ok((value, pullback.apply_once(&seed)?))
    }
}

/// Strips the digits of hexadecimal addresses. A function pointer prints as its address, which
/// differs between processes.
fn without_addresses(text: &str) -> String {
    let mut parts = text.split("0x");
    let first = parts.next().unwrap_or_default();
    let rest =
        parts.flat_map(|part| ["0x", part.trim_start_matches(|c: char| c.is_ascii_hexdigit())]);
    [first].into_iter().chain(rest).collect()
}

fn weighted(values: &Tensor, share: f64) -> Result<Tensor> {
    if share == 0.0 { values.full_like(0) } else { values * share }
}
