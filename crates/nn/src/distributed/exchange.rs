//! The exchange between ranks in one training step: their gradients, losses and running statistics.
//!
//! A graph holds the whole exchange as one op, which does the same as an eager step. So capturing a
//! step sends nothing, and the ranks stay synchronised whichever of them compile, and whenever.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use overdub_core::adapt::{Role, Walk};
use overdub_core::op::{self, Op, Outputs, Spec};
use overdub_core::{Adapt, Result, Tensor, ensure};

use super::World;
use super::buckets::Buckets;
use super::collectives::check_unused_by_all;
use super::orders::Orders;
use super::overlap::{Outbox, Overlap};

/// One rank's side of the exchange. Clones share its history as well as its connection.
#[derive(Clone, Debug)]
pub(super) struct Exchange {
    pub(super) world: World,
    history: Arc<Mutex<History>>,
}

#[derive(Debug)]
pub(super) struct History {
    steps: u64,
    orders: Arc<Orders>,
    pub(super) overlap: Overlap,
}

/// The values that are summed across ranks. Each rank weights its own by its share of the batch.
pub(super) struct Terms {
    /// The parameters' gradients, by path and in the model's order.
    pub(super) gradients: Vec<(String, Tensor)>,
    pub(super) loss: Tensor,
    /// The running statistics that are to be averaged, by path.
    pub(super) running: BTreeMap<String, Tensor>,
}

/// A model's parameters, or their gradients, by path and in the model's order.
pub(super) fn parameters(model: &impl Adapt) -> Result<Vec<(String, Tensor)>> {
    let mut parameters = Vec::new();
    model.adapt(|leaf| {
        if leaf.role() == Role::Parameter {
            parameters.push((leaf.path().to_owned(), leaf.tensor().clone()));
        }
        Ok(leaf.tensor().clone())
    })?;
    Ok(parameters)
}

impl Exchange {
    pub(super) fn new(world: &World, overlap: Overlap) -> Self {
        let history = History { steps: 0, orders: Arc::default(), overlap };
        Self { world: world.clone(), history: Arc::new(Mutex::new(history)) }
    }

    pub(super) fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether to send this step's gradients during its backward pass. The first step never
    /// does, because it determines the axis order that they are sent in.
    pub(super) fn overlaps(&self) -> bool {
        let history = self.history();
        history.steps > 0 && history.overlap.is_on()
    }

    /// Empty buckets for the gradients of these parameters.
    pub(super) fn outbox(&self, parameters: Vec<(String, Tensor)>) -> Outbox {
        Outbox::new(Buckets::new(&self.world, parameters, Arc::clone(&self.history().orders)))
    }

    /// Sums `terms` over all ranks, for a step that began at `start`. `outbox` may have sent some
    /// gradients already.
    pub(super) fn sum(
        &self,
        terms: &Terms,
        share: f64,
        outbox: Outbox,
        start: Instant,
    ) -> Result<Terms> {
        let (mut history, mut buckets) = (self.history(), outbox.buckets());
        let gradients = BTreeMap::from_iter(terms.gradients.iter().cloned());
        if history.steps == 0 {
            history.orders = Arc::new(Orders::learn(&self.world, &gradients)?);
            buckets.orders = Arc::clone(&history.orders);
        }
        history.steps += 1;
        let mut purpose = format!("the gradients of step {}\n", history.steps);
        for (path, parameter) in buckets.parameters() {
            purpose += &format!("{path} {}{:?}\n", parameter.dtype(), parameter.shape());
        }
        let totals = buckets.finish(&purpose, &gradients)?;
        history.overlap.record(&self.world, start.elapsed())?;

        let uses = terms.gradients.iter().map(|(_, x)| f64::from(!x.is_unused_gradient()));
        let uses = Tensor::from_vec(uses.collect(), [terms.gradients.len()])?;
        let share = Tensor::from_vec(vec![share], [])?;
        let (shares, uses, loss, running) =
            self.world.sum(&(share, uses, terms.loss.clone(), terms.running.clone()))?;
        check_shares(shares.item()?)?;
        // If no rank used a parameter, its gradient stays marked as unused.
        let total = |((path, gradient), uses): (&(String, Tensor), f64)| {
            (path.clone(), if uses == 0.0 { gradient } else { &totals[path] }.clone())
        };
        let gradients = terms.gradients.iter().zip(uses.to_vec()?).map(total).collect();
        Ok(Terms { gradients, loss, running })
    }

    /// Records [`sum`](Self::sum) as an op, to be run when the graph runs.
    #[track_caller]
    pub(super) fn sum_later(&self, terms: &Terms, share: f64) -> Result<Terms> {
        let op = SumTerms {
            exchange: self.clone(),
            share,
            gradients: terms.gradients.iter().map(|(path, _)| path.clone()).collect(),
            running: terms.running.keys().cloned().collect(),
        };
        let mut totals = op.terms(op::apply(&op, &terms.flattened())?.iter());
        for (total, local) in totals.gradients.iter_mut().zip(&terms.gradients) {
            if local.1.is_unused_gradient() {
                total.clone_from(local);
            }
        }
        Ok(totals)
    }
}

impl Adapt for Exchange {
    /// An exchange is identified by its history's address, which can't be reused while a graph
    /// holds it.
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        walk.inner(&Arc::as_ptr(&self.history).addr())?;
        Ok(self.clone())
    }
}

impl Terms {
    /// The loss, the gradients and the running statistics.
    fn flattened(&self) -> Vec<&Tensor> {
        let gradients = self.gradients.iter().map(|(_, gradient)| gradient);
        [&self.loss].into_iter().chain(gradients).chain(self.running.values()).collect()
    }
}

/// The op that runs [`Exchange::sum`]. Its inputs and outputs are [flattened](Terms::flattened)
/// terms with these paths.
#[derive(Clone, Debug)]
struct SumTerms {
    exchange: Exchange,
    share: f64,
    gradients: Vec<String>,
    running: Vec<String>,
}

impl SumTerms {
    fn terms<'a>(&self, flattened: impl Iterator<Item = &'a Tensor>) -> Terms {
        let mut tensors = flattened.cloned();
        Terms {
            loss: tensors.next().expect("the op has been validated"),
            gradients: self.gradients.iter().cloned().zip(tensors.by_ref()).collect(),
            running: self.running.iter().cloned().zip(tensors).collect(),
        }
    }

    fn sum(&self, terms: &Terms) -> Result<Terms> {
        let outbox = self.exchange.outbox(terms.gradients.clone());
        let totals = self.exchange.sum(terms, self.share, outbox, Instant::now())?;
        for ((path, local), (_, total)) in terms.gradients.iter().zip(&totals.gradients) {
            check_unused_by_all(path, !local.is_unused_gradient() || total.is_unused_gradient())?;
        }
        Ok(totals)
    }
}

impl Op for SumTerms {
    fn name(&self) -> &str {
        "sum_gradients"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let (needed, given) = (1 + self.gradients.len() + self.running.len(), inputs.len());
        ensure!(given == needed, Invalid, "expected {needed} inputs, not {given}");
        Ok(inputs.iter().map(|x| Spec::like(x)).collect())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let totals = self.sum(&self.terms(inputs.iter().copied()));
        let totals = totals.inspect_err(|error| self.exchange.world.report(error))?;
        Ok(Some(totals.flattened().into_iter().cloned().collect()))
    }

    fn is_effect(&self) -> bool {
        true
    }
}

pub(super) fn check_shares(total: f64) -> Result<()> {
    ensure!(
        (total - 1.0).abs() < 1e-6,
        Invalid,
        "the ranks' shares of the batch add up to {total}, not 1"
    );
    Ok(())
}
