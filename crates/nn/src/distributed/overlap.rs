//! Sending gradients while the backward pass still runs, and finding out whether that pays.

use std::collections::HashMap;
use std::fmt::{self, Debug};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use overdub_core::context::{Call, Context, Key};
use overdub_core::op::{self, Derivative, Forward, Op, Outputs, Spec};
use overdub_core::{Adapt, Result, Tensor, adapt};

use super::World;
use super::buckets::Buckets;

/// Buckets that the backward pass fills.
#[derive(Clone)]
pub(super) struct Outbox(Arc<Mutex<Buckets>>);

impl Outbox {
    pub(super) fn new(buckets: Buckets) -> Self {
        Self(Arc::new(Mutex::new(buckets)))
    }

    pub(super) fn buckets(&self) -> MutexGuard<'_, Buckets> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Outbox")
    }
}

/// The context that puts a [`Tap`] before each parameter's first use. The backward pass goes through
/// the ops from last to first, so it comes to the tap just as that gradient is complete.
pub(super) struct Taps {
    index: Key<usize>,
    tapped: Vec<OnceLock<Tensor>>,
    outbox: Outbox,
}

impl Taps {
    /// Returns the context, and a copy of `model` whose parameters are marked for it to recognise.
    pub(super) fn new<M: Adapt>(model: &M, outbox: &Outbox) -> Result<(Self, M)> {
        let (buckets, index) = (outbox.buckets(), Key::new());
        let paths = buckets.parameters().iter().map(|(path, _)| path.as_str());
        let places: HashMap<_, _> = paths.zip(0..).collect();
        let marked = adapt::lend(model, |leaf| {
            Ok(match places.get(leaf.path()) {
                Some(&place) => index.attach(leaf.tensor(), place),
                None => leaf.tensor().clone(),
            })
        })?;
        let tapped = vec![OnceLock::new(); places.len()];
        Ok((Self { index, tapped, outbox: outbox.clone() }, marked))
    }

    fn tapped(&self, input: &Tensor) -> Result<Tensor> {
        let Some(&index) = self.index.get(input) else { return Ok(input.clone()) };
        if let Some(tapped) = self.tapped[index].get() {
            return Ok(tapped.clone());
        }
        let tap = Tap { index, outbox: self.outbox.clone() };
        let tapped = op::apply(&tap, &[&self.index.strip(input)])?.one()?;
        Ok(self.tapped[index].get_or_init(|| tapped).clone())
    }
}

impl Context for Taps {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        if call.inputs().iter().all(|input| self.index.get(input).is_none()) {
            return call.proceed();
        }
        let inputs = call.inputs().iter().map(|input| self.tapped(input));
        call.proceed_with(&inputs.collect::<Result<Vec<_>>>()?.iter().collect::<Vec<_>>())
    }
}

/// An identity op whose derivative delivers the incoming gradient to the outbox.
#[derive(Clone, Debug)]
struct Tap {
    index: usize,
    outbox: Outbox,
}

impl Op for Tap {
    fn name(&self) -> &str {
        "send_gradient"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [parameter] = op::exactly(inputs)?;
        Ok(Spec::like(parameter).into())
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([parameter], tap) = (forward.inputs()?, self.clone());
        forward.provide(parameter.into());
        Ok(Some(Derivative::new().input(0, move |gradient| {
            tap.outbox.buckets().deliver(tap.index, gradient)?;
            Ok(gradient.clone())
        })))
    }

    fn is_effect(&self) -> bool {
        true
    }
}

/// Whether communication overlaps the backward pass. Overlapping helps if a network card does the
/// sending, but not if the same cores have to, so both modes are timed.
#[derive(Debug)]
pub(super) enum Overlap {
    /// The step times so far. The steps alternate between the two modes.
    OnTrial(Vec<f64>),
    Settled(bool),
    /// Overlap is off, because the device has its own link, which queues sums after the backward
    /// pass.
    Barred,
}

impl Overlap {
    /// The first steps fill caches and tune kernels, so they don't count.
    const WARM_UP: usize = 2;
    const TRIAL: usize = 8;

    pub(super) fn is_on(&self) -> bool {
        match self {
            Self::OnTrial(times) => times.len() % 2 == 1,
            Self::Settled(is_on) => *is_on,
            Self::Barred => false,
        }
    }

    /// Records a step's time. At the end of the trial, the ranks choose the faster mode together.
    pub(super) fn record(&mut self, world: &World, time: Duration) -> Result<()> {
        let Self::OnTrial(times) = self else { return Ok(()) };
        times.push(time.as_secs_f64());
        if times.len() == Self::WARM_UP + Self::TRIAL {
            let timed = Tensor::from_vec(times.split_off(Self::WARM_UP), [Self::TRIAL])?;
            let timed = world.sum_vector("the times of its steps", &timed)?.to_vec::<f64>()?;
            // Noise only ever adds time, so the least is the best guide.
            let least = |first| timed[first..].iter().step_by(2).copied().fold(f64::MAX, f64::min);
            *self = Self::Settled(least(1) < least(0));
        }
        Ok(())
    }
}
