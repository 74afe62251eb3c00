//! An optimiser whose batches are spread across the ranks.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Instant;

use overdub_core::adapt::{self, Role};
use overdub_core::context::marked;
use overdub_core::random::Generator;
use overdub_core::{Adapt, Result, Tensor, ensure, op, value_and_grad, vjp, within};

use super::buckets::Buckets;
use super::collectives::listing;
use super::orders::Orders;
use super::overlap::{Outbox, Overlap, Taps};
use super::transport::Route;
use super::world::kind;
use super::{Shard, World};
use crate::optim::Optimizer;
use crate::optim::rules::Rule;

/// Wraps an optimiser, so that each rank works on its part of a batch and all take the step that one
/// process would take for the whole of it.
#[derive(Debug)]
pub struct DataParallel<R> {
    world: World,
    optimizer: Optimizer<R>,
    orders: Arc<Orders>,
    overlap: Overlap,
    shares_batch_norm: bool,
    steps: u64,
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
            let mut outline = adapt::outline(model)?.replace(';', "\n");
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
        let (world, orders) = (world.clone(), Arc::default());
        Ok(Self { world, optimizer, orders, overlap, shares_batch_norm: true, steps: 0 })
    }

    /// Sends gradients during the backward pass, or after it. Without this, the first ten steps try
    /// both and the faster stays. The results are the same. NCCL's sums always come after.
    #[must_use]
    pub fn overlap(mut self, is_on: bool) -> Self {
        if !matches!(self.overlap, Overlap::Barred) {
            self.overlap = Overlap::Settled(is_on);
        }
        self
    }

    /// Normalises each rank's examples by their own statistics, and only averages the running ones.
    /// That saves three exchanges for each batch norm, but the result depends on the number of ranks.
    #[must_use]
    pub fn local_batch_norm(self) -> Self {
        Self { shares_batch_norm: false, ..self }
    }

    /// The optimiser, as for a checkpoint. Its state is the same on every rank.
    pub fn optimizer(&self) -> &Optimizer<R> {
        &self.optimizer
    }

    /// The optimiser, to change in the same way on every rank.
    pub fn optimizer_mut(&mut self) -> &mut Optimizer<R> {
        &mut self.optimizer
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
        if self.world.size() == 1 {
            check_shares(share)?;
            let (value, gradients) = value_and_grad(model, loss)?;
            return self.optimizer.step(model, &gradients).map(|()| value);
        }
        self.step_together(model, share, loss).inspect_err(|error| self.world.report(error))
    }

    #[track_caller]
    fn step_together<M: Adapt>(
        &mut self,
        model: &mut M,
        share: f64,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<Tensor> {
        ensure!((0.0..=1.0).contains(&share), Invalid, "the share {share} isn't between 0 and 1");
        let start = Instant::now();
        let outbox = Outbox::new(Buckets::new(&self.world, model, Arc::clone(&self.orders))?);
        let (own, gradients) = self.differentiate(model, share, &outbox, loss)?;
        if self.steps == 0 {
            self.orders = Arc::new(Orders::learn(&self.world, &gradients)?);
            outbox.buckets().orders = Arc::clone(&self.orders);
        }
        self.steps += 1;
        let mut purpose = format!("the gradients of step {}\n", self.steps);
        for (path, parameter) in outbox.buckets().parameters() {
            purpose += &format!("{path} {}{:?}\n", parameter.dtype(), parameter.shape());
        }
        let totals = outbox.buckets().finish(&purpose, &gradients)?;
        self.overlap.record(&self.world, start.elapsed())?;

        let mut running = BTreeMap::new();
        model.adapt(|leaf| {
            let is_running = leaf.role() == Role::State && leaf.tensor().dtype().is_float();
            if is_running && !self.shares_batch_norm {
                running.insert(leaf.path().to_owned(), weighted(leaf.tensor(), share)?);
            }
            Ok(leaf.tensor().clone())
        })?;
        let gradients = gradients.tensors()?;
        let uses = Vec::from_iter(gradients.values().map(|x| f64::from(!x.is_unused_gradient())));
        let uses = Tensor::from_vec(uses, [gradients.len()])?;
        let own = (Tensor::from_vec(vec![share], [])?, uses, weighted(&own, share)?, running);
        let (shares, uses, value, running) = self.world.sum(&own)?;
        check_shares(shares.item()?)?;
        model.adapt(|leaf| {
            if let (Some(state), Some(mean)) = (leaf.state(), running.get(leaf.path())) {
                state.set(mean)?;
            }
            Ok(leaf.tensor().clone())
        })?;
        // A parameter that no rank used keeps the gradient that says so.
        let counted = gradients.into_iter().zip(uses.to_vec::<f64>()?);
        let unused =
            BTreeMap::from_iter(counted.filter_map(|(entry, uses)| (uses == 0.0).then_some(entry)));
        let totals =
            totals.adapt(|leaf| Ok(unused.get(leaf.path()).unwrap_or(leaf.tensor()).clone()))?;
        self.optimizer.step(model, &totals).map(|()| value)
    }

    /// This rank's loss, and its part of the whole batch's gradient.
    #[track_caller]
    fn differentiate<M: Adapt>(
        &self,
        model: &M,
        share: f64,
        outbox: &Outbox,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<(Tensor, M)> {
        let key = op::apply(&op::NextKey::default(), &[])?.one()?.to_vec::<i64>()?;
        let stream = (self.world.rank() as u64 + 1).wrapping_mul(0xd1b5_4a32_d192_ed03);
        let generator = Generator::resume(key[0] as u64 ^ stream, (key[1] as u64) << 28);
        let shard = Shard { world: self.world.clone(), share };
        let loss = |model: &M| match self.shares_batch_norm {
            true => generator.scope(|| marked(shard, || loss(model))),
            false => generator.scope(|| loss(model)),
        };
        let (value, pullback) = if self.steps > 0 && self.overlap.is_on() {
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
        let gradients = pullback.apply_once(&value.full_like(share)?)?;
        Ok((value, gradients))
    }
}

/// A function prints as its address, which differs between processes.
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

fn check_shares(total: f64) -> Result<()> {
    ensure!(
        (total - 1.0).abs() < 1e-6,
        Invalid,
        "the ranks' shares of the batch add up to {total}, not 1"
    );
    Ok(())
}
