//! Rules that divide each element's gradient by the size of its past ones.

use overdub_core::op::{AdaGradStep, Op};
use overdub_core::{Result, Tensor};

use super::{Rule, Sgd, apply_fused, descend, follow, root, rules, unpack};
use crate::optim::check_size;

rules! {
    RmsProp {
        /// The share of the running square that each step keeps.
        alpha: f64 = 0.99,
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
        /// The share of the velocity that each step keeps.
        momentum: f64 = 0.0,
        /// Whether to divide by the gradient's running variance, and not by its running square.
        centered: bool = false,
    }
    AdaGrad {
        /// What is added to the root of the summed squares.
        epsilon: f64 = 1e-10,
    }
    AdaDelta {
        /// The share of the running squares that each step keeps.
        rho: f64 = 0.9,
        /// The constant added to the running squares.
        epsilon: f64 = 1e-6,
    }
}

impl Rule for RmsProp {
    fn slots(&self) -> &[&str] {
        match (self.centered, self.momentum == 0.0) {
            (false, true) => &["square"],
            (false, false) => &["square", "velocity"],
            (true, true) => &["square", "mean"],
            (true, false) => &["square", "mean", "velocity"],
        }
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let (moments, velocity) = slots.split_at_mut(1 + usize::from(self.centered));
        let mut spread = follow(&mut moments[0], &gradient.square()?, self.alpha)?;
        if let Some(mean) = moments.get_mut(1) {
            // Rounding may take a variance of nearly 0 below that.
            spread = (spread - follow(mean, gradient, self.alpha)?.square())?.maximum(0)?;
        }
        let scaled = (gradient / root(&spread, self.epsilon))?;
        Sgd::with_momentum(self.momentum).update(weights, &scaled, velocity, scalars)
    }
}

impl AdaGrad {
    fn op(&self) -> Result<AdaGradStep> {
        check_size("epsilon", self.epsilon)?;
        Ok(AdaGradStep::new(self.epsilon))
    }
}

impl Rule for AdaGrad {
    fn slots(&self) -> &[&str] {
        &["squares"]
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        apply_fused(&self.op()?, weights, gradient, slots, scalars)
    }

    fn fused(&self, _: f64) -> Result<Option<Box<dyn Op>>> {
        Ok(Some(Box::new(self.op()?)))
    }
}

impl Rule for AdaDelta {
    fn slots(&self) -> &[&str] {
        &["square", "step_square"]
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let [rate] = unpack(scalars)?;
        check_size("epsilon", self.epsilon)?;
        let square = follow(&mut slots[0], &gradient.square()?, self.rho)?;
        let change = (gradient * ((&slots[1] + self.epsilon)? / (square + self.epsilon))?.sqrt())?;
        follow(&mut slots[1], &change.square()?, self.rho)?;
        descend(weights, Ok(change), rate)
    }
}
