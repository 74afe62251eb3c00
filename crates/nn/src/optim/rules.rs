//! How each optimiser updates one parameter. The formulas and defaults are PyTorch's.

use overdub_core::op::{self, AdamStep, Op, SgdStep};
use overdub_core::{Result, Tensor};

use super::{Optimizer, check_setting};

/// How to update one parameter.
pub trait Rule {
    /// The names of the tensors that are kept for each parameter. They start as zeros of its shape.
    fn slots(&self) -> &[&str];

    /// The new weights. `step` counts this parameter's updates from 1.
    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        rate: f64,
        step: u64,
    ) -> Result<Tensor>;
}

/// The rule of [`Sgd`](super::Sgd).
#[derive(Clone, Debug)]
pub struct Sgd {
    momentum: f64,
}

impl Optimizer<Sgd> {
    /// Plain descent at this learning rate.
    pub fn new(rate: f64) -> Self {
        Self::with_rule(Sgd { momentum: 0.0 }, rate)
    }

    /// The share of the last step's velocity that is kept. Setting it starts afresh.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self::with_rule(Sgd { momentum }, self.rate)
    }
}

impl Rule for Sgd {
    fn slots(&self) -> &[&str] {
        if self.momentum == 0.0 { &[] } else { &["velocity"] }
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        rate: f64,
        _: u64,
    ) -> Result<Tensor> {
        check_setting("momentum", self.momentum, 0.0..1.0)?;
        if !slots.is_empty() {
            return fused(&SgdStep::new(rate, self.momentum), weights, gradient, slots);
        }
        // With the gradient first, the weights come to be stored as the kernels made it.
        (gradient * -rate) + weights
    }
}

/// The rule of [`Adam`](super::Adam).
#[derive(Clone, Debug)]
pub struct Adam {
    betas: [f64; 2],
    epsilon: f64,
}

impl Optimizer<Adam> {
    /// Adam at this learning rate, with betas 0.9 and 0.999 and epsilon 10⁻⁸.
    pub fn new(rate: f64) -> Self {
        Self::with_rule(Adam { betas: [0.9, 0.999], epsilon: 1e-8 }, rate)
    }

    /// The shares of the gradient's running mean and running square that each step keeps.
    #[must_use]
    pub fn betas(mut self, mean: f64, square: f64) -> Self {
        self.rule.betas = [mean, square];
        self
    }

    /// What is added to the root of the running square.
    #[must_use]
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.rule.epsilon = epsilon;
        self
    }
}

impl Rule for Adam {
    fn slots(&self) -> &[&str] {
        &["mean", "square"]
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        rate: f64,
        step: u64,
    ) -> Result<Tensor> {
        self.betas.iter().try_for_each(|&beta| check_setting("beta", beta, 0.0..1.0))?;
        check_setting("epsilon", self.epsilon, 0.0..f64::INFINITY)?;
        fused(&AdamStep::new(step, rate, self.betas, self.epsilon), weights, gradient, slots)
    }
}

/// Applies an op whose results are the new weights and the new slots.
fn fused(op: &dyn Op, weights: &Tensor, gradient: &Tensor, slots: &mut [Tensor]) -> Result<Tensor> {
    let inputs: Vec<_> = [gradient, weights].into_iter().chain(&*slots).collect();
    let results = op::apply(op, &inputs)?;
    slots.clone_from_slice(&results[1..]);
    Ok(results[0].clone())
}
