//! The forms of Adam whose whole update is one op.

use std::convert::identity;

use overdub_core::op::{AdamStep, Op, SparseAdamStep};
use overdub_core::{Result, Tensor};

use super::{MOMENTS, Rule, apply_fused, check_betas, rules};
use crate::optim::check_size;

rules! {
    Adam {
        /// The decay rates of the gradient's running mean and running square.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
    }
    AdamW decaying 0.01 {
        /// The decay rates of the gradient's running mean and running square.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
    }
    SparseAdam {
        /// The decay rates of the gradient's running mean and running square.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
    }
}

fn adam_op(betas: [f64; 2], epsilon: f64, decay: f64) -> Result<AdamStep> {
    check_betas(betas)?;
    check_size("epsilon", epsilon)?;
    Ok(AdamStep::new(betas, epsilon, decay))
}

/// The rules differ only in where their weight decay goes, and in the op that takes their settings.
macro_rules! adams {
    ($($rule:ident decouples $decouples:literal, runs $op:expr;)*) => {$(
        impl Rule for $rule {
            fn slots(&self) -> &[&str] {
                MOMENTS
            }

            fn scalars(&self, rate: &Tensor, step: &Tensor) -> Result<Vec<Tensor>> {
                Ok(vec![rate.clone(), step.clone()])
            }

            fn update(
                &self,
                weights: &Tensor,
                gradient: &Tensor,
                slots: &mut [Tensor],
                scalars: &[Tensor],
            ) -> Result<Tensor> {
                let op = $op(adam_op(self.betas, self.epsilon, 0.0)?);
                apply_fused(&op, weights, gradient, slots, scalars)
            }

            fn fused(&self, decay: f64) -> Result<Option<Box<dyn Op>>> {
                Ok(Some(Box::new($op(adam_op(self.betas, self.epsilon, decay)?))))
            }

            fn decouples_decay(&self) -> bool {
                $decouples
            }
        }
    )*};
}

adams! {
    Adam decouples false, runs identity;
    AdamW decouples true, runs identity;
    SparseAdam decouples true, runs SparseAdamStep;
}
