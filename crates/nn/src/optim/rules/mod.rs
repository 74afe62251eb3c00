//! How each optimiser updates one parameter. The formulas and defaults are PyTorch's, or else
//! those of the rule's paper.

mod adam;
mod adam_variants;
mod adaptive;
mod descent;
mod signs;

pub use adam::{Adam, AdamW, SparseAdam};
pub use adam_variants::{AdaBelief, AdaMax, AmsGrad, NAdam, OAdam, RAdam};
pub use adaptive::{AdaDelta, AdaGrad, RmsProp};
pub use descent::{Muon, Sgd};
use overdub_core::op::{self, Op};
use overdub_core::{Result, Tensor};
pub use signs::{Lion, Rprop};

use super::{check_setting, check_size};

/// How to update one parameter.
pub trait Rule {
    /// The names of the tensors that are kept for each parameter. They start as zeros of its shape.
    fn slots(&self) -> &[&str];

    /// The scalars that [`update`](Self::update) needs, which by default are only the learning rate.
    ///
    /// `step` is an `i32` that counts a parameter's updates from 1. Both arguments are scalar
    /// tensors, so that a compiled step can change them. This is called once for all parameters
    /// with the same rate and step, and floats among its results are cast to the weights' type.
    fn scalars(&self, rate: &Tensor, _step: &Tensor) -> Result<Vec<Tensor>> {
        Ok(vec![rate.clone()])
    }

    /// Returns the new weights, and updates `slots`.
    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor>;

    /// Returns a fused op, if the rule has one, that does all of [`update`](Self::update) and this
    /// much [decoupled](Self::decouples_decay) weight decay. The optimiser then uses that op, and
    /// [donates](op::apply_in_place) the weights and slots to it.
    ///
    /// Its inputs are the weights, the slots, the gradient, the scalars, and sometimes a `bool` that must
    /// hold for anything to change. Its results are the new weights and slots.
    fn fused(&self, _decay: f64) -> Result<Option<Box<dyn Op>>> {
        Ok(None)
    }

    /// Whether weight decay shrinks the weights beforehand, instead of being added to the gradient.
    fn decouples_decay(&self) -> bool {
        false
    }
}

/// Each entry is a rule with its settings: their types, their defaults and what they mean.
macro_rules! rules {
    ($($rule:ident $(decaying $decay:literal)? { $(#[doc = $doc:literal] $setting:ident: $type:ty = $default:expr,)* })*) => {$(
        #[doc = concat!("The rule of [`", stringify!($rule), "`](crate::optim::", stringify!($rule), ").")]
        #[derive(Clone, Debug, overdub_core::Adapt)]
        #[adapt(crate = "overdub_core")]
        pub struct $rule {
            $($setting: $type,)*
        }

        impl crate::optim::Optimizer<$rule> {
            /// The optimiser at this learning rate, or on this schedule.
            $(#[doc = concat!("Its weight decay is ", $decay, ".")])?
            pub fn new(rate: impl Into<crate::optim::Schedule>) -> Self {
                Self::with_rule($rule { $($setting: $default),* }, rate)$(.weight_decay($decay))?
            }

            $(
                #[doc = concat!($doc, " The default is `", stringify!($default), "`.")]
                pub fn $setting(mut self, $setting: $type) -> Self {
                    self.rule.$setting = $setting;
                    self
                }
            )*
        }
    )*};
}
use rules;

/// The slots of Adam.
const MOMENTS: &[&str] = &["mean", "square"];

/// Moves a running average towards `new`, and returns it.
fn follow(average: &mut Tensor, new: &Tensor, kept: f64) -> Result<Tensor> {
    check_setting("share that a step keeps", kept, 0.0..1.0)?;
    *average = ((new * (1.0 - kept))? + &*average * kept)?;
    Ok(average.clone())
}

fn root(square: &Tensor, epsilon: f64) -> Result<Tensor> {
    check_size("epsilon", epsilon)?;
    square.sqrt()? + epsilon
}

/// Returns `weights - rate × direction`. The direction is the first operand, so that the new
/// weights take the memory layout that the kernels gave their gradient.
fn descend(weights: &Tensor, direction: Result<Tensor>, rate: &Tensor) -> Result<Tensor> {
    (direction? * -rate) + weights
}

fn check_betas(betas: [f64; 2]) -> Result<()> {
    betas.iter().try_for_each(|&beta| check_setting("beta", beta, 0.0..1.0))
}

/// The scalars as an array, or an error if they aren't the `N` that the rule made.
fn unpack<const N: usize>(scalars: &[Tensor]) -> Result<[&Tensor; N]> {
    op::exactly(&Vec::from_iter(scalars))
}

/// Applies an op whose results are the new weights and the new slots.
fn apply_fused(
    op: &dyn Op,
    weights: &Tensor,
    gradient: &Tensor,
    slots: &mut [Tensor],
    scalars: &[Tensor],
) -> Result<Tensor> {
    let state = [weights].into_iter().chain(&*slots);
    let results = op::apply(op, &Vec::from_iter(state.chain([gradient]).chain(scalars)))?;
    slots.clone_from_slice(&results[1..]);
    Ok(results[0].clone())
}
