//! Rules that follow the gradient or its running mean, with one rate for every element.

use overdub_core::op::{Op, SgdStep};
use overdub_core::{Result, Tensor, ensure};

use super::{Rule, apply_fused, descend, follow, rules, unpack};
use crate::optim::{check_setting, check_size};

rules! {
    Sgd {
        /// The share of the velocity that each step keeps.
        momentum: f64 = 0.0,
        /// Whether a step looks ahead along the velocity, which needs momentum.
        nesterov: bool = false,
    }
    Muon decaying 0.1 {
        /// The share of the running mean that each step keeps.
        momentum: f64 = 0.95,
        /// Whether a step looks ahead along the running mean.
        nesterov: bool = true,
        /// The number of Newton-Schulz iterations, from 1 to 99.
        iterations: usize = 5,
        /// The least norm that a direction is divided by.
        epsilon: f64 = 1e-7,
        /// Whether to scale the steps to the size of AdamW's, so that its rate and decay carry over.
        matches_adam: bool = false,
    }
}

impl Sgd {
    pub(super) fn with_momentum(momentum: f64) -> Self {
        Self { momentum, nesterov: false }
    }

    fn op(&self) -> Result<SgdStep> {
        check_setting("momentum", self.momentum, 0.0..1.0)?;
        ensure!(!self.nesterov || self.momentum > 0.0, Invalid, "Nesterov's method needs momentum");
        Ok(SgdStep::new(self.momentum, self.nesterov))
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
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        apply_fused(&self.op()?, weights, gradient, slots, scalars)
    }

    fn fused(&self, _: f64) -> Result<Option<Box<dyn Op>>> {
        Ok(Some(Box::new(self.op()?)))
    }
}

impl Muon {
    /// Moves all of a matrix's singular values near to 1, and keeps its singular vectors.
    fn orthogonalized(&self, matrix: &Tensor) -> Result<Tensor> {
        /// Each iteration maps a singular value `s` to `a s + b s³ + c s⁵`.
        const QUINTIC: [f64; 3] = [3.4445, -4.7750, 2.0315];
        // The Gram matrix is that of the shorter side.
        if matrix.size(0)? > matrix.size(1)? {
            return self.orthogonalized(&matrix.transpose(0, 1)?)?.transpose(0, 1);
        }
        let [a, b, c] = QUINTIC;
        let mut x = (matrix / matrix.norm(..)?.maximum(self.epsilon))?;
        for _ in 0..self.iterations {
            let gram = x.matmul(&x.transpose(0, 1)?)?;
            let higher_terms = ((gram.matmul(&gram)? * c)? + gram * b)?;
            x = (higher_terms.matmul(&x)? + x * a)?;
        }
        Ok(x)
    }
}

impl Rule for Muon {
    fn slots(&self) -> &[&str] {
        &["mean"]
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let [rate] = unpack(scalars)?;
        check_setting("number of iterations", self.iterations as f64, 1.0..100.0)?;
        check_size("epsilon", self.epsilon)?;
        ensure!(
            weights.rank() >= 2,
            Invalid,
            "Muon only updates matrices; freeze this parameter with `group`, and give it to a second optimiser"
        );
        let mut direction = follow(&mut slots[0], gradient, self.momentum)?;
        if self.nesterov {
            follow(&mut direction, gradient, self.momentum)?;
        }
        let matrix = direction.flatten(1)?;
        let [rows, columns] = [matrix.size(0)? as f64, matrix.size(1)?.max(1) as f64];
        let scale = match self.matches_adam {
            true => 0.2 * rows.max(columns).sqrt(),
            false => (rows / columns).max(1.0).sqrt(),
        };
        descend(weights, self.orthogonalized(&matrix)?.reshape(weights.dims()), &(rate * scale)?)
    }

    fn decouples_decay(&self) -> bool {
        true
    }
}
