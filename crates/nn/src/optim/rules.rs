//! How each optimiser updates one parameter. The formulas and defaults are PyTorch's.

use overdub_core::context::is_intercepted;
use overdub_core::op::{self, AdamStep, Op, SgdStep};
use overdub_core::{Adapt, Device, Result, Tensor, ensure};

use super::{Optimizer, Schedule, check_setting, check_size};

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
        #[doc = concat!("The rule of [`", stringify!($rule), "`](super::", stringify!($rule), ").")]
        #[derive(Clone, Debug, Adapt)]
        #[adapt(crate = "overdub_core")]
        pub struct $rule {
            $($setting: $type,)*
        }

        impl Optimizer<$rule> {
            /// The optimiser at this learning rate, or on this schedule.
            $(#[doc = concat!("Its weight decay is ", $decay, ".")])?
            pub fn new(rate: impl Into<Schedule>) -> Self {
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

rules! {
    Sgd {
        /// The share of the velocity that each step keeps.
        momentum: f64 = 0.0,
        /// Whether a step looks ahead along the velocity, which needs momentum.
        nesterov: bool = false,
    }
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
    NAdam {
        /// The decay rates of the gradient's running mean and running square.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
    }
    RAdam {
        /// The decay rates of the gradient's running mean and running square.
        betas: [f64; 2] = [0.9, 0.999],
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
    }
    RmsProp {
        /// The share of the running square that each step keeps.
        alpha: f64 = 0.99,
        /// The constant added to the square root of the running square.
        epsilon: f64 = 1e-8,
        /// The share of the velocity that each step keeps.
        momentum: f64 = 0.0,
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
    Lion {
        /// The shares of the running mean in a step's direction, and in the next running mean.
        betas: [f64; 2] = [0.9, 0.99],
    }
}

/// Moves a running average towards `new`, and returns it.
fn follow(average: &mut Tensor, new: &Tensor, kept: f64) -> Result<Tensor> {
    check_setting("share that a step keeps", kept, 0.0..1.0)?;
    *average = ((new * (1.0 - kept))? + &*average * kept)?;
    Ok(average.clone())
}

/// Moves the running mean and square towards a gradient's, and returns them.
fn moments(
    slots: &mut [Tensor],
    gradient: &Tensor,
    [first, second]: [f64; 2],
) -> Result<[Tensor; 2]> {
    Ok([
        follow(&mut slots[0], gradient, first)?,
        follow(&mut slots[1], &gradient.square()?, second)?,
    ])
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

/// `1 - βᵗ`, computed so that it loses no digits near `β = 1`.
fn bias_correction(beta: f64, step: &Tensor) -> Result<Tensor> {
    let exponent = (step * beta.max(f64::MIN_POSITIVE).ln())?;
    exponent.expm1()? * -1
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

impl Sgd {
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

const MOMENTS: &[&str] = &["mean", "square"];

fn adam_op(betas: [f64; 2], epsilon: f64, decay: f64) -> Result<AdamStep> {
    check_betas(betas)?;
    check_size("epsilon", epsilon)?;
    Ok(AdamStep::new(betas, epsilon, decay))
}

/// Adam and AdamW differ only in where their weight decay goes.
macro_rules! adams {
    ($($rule:ident decouples $decouples:literal,)*) => {$(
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
                let op = adam_op(self.betas, self.epsilon, 0.0)?;
                apply_fused(&op, weights, gradient, slots, scalars)
            }

            fn fused(&self, decay: f64) -> Result<Option<Box<dyn Op>>> {
                Ok(Some(Box::new(adam_op(self.betas, self.epsilon, decay)?)))
            }

            fn decouples_decay(&self) -> bool {
                $decouples
            }
        }
    )*};
}

adams! {
    Adam decouples false,
    AdamW decouples true,
}

impl Rule for NAdam {
    fn slots(&self) -> &[&str] {
        MOMENTS
    }

    fn scalars(&self, rate: &Tensor, step: &Tensor) -> Result<Vec<Tensor>> {
        check_betas(self.betas)?;
        let ([first, second], step) = (self.betas, step.cast(rate.dtype())?);
        let momentum =
            |step: &Tensor| (1.0 - ((step * (0.004 * 0.96f64.ln()))?.exp()? * 0.5)?)? * first;
        // The first hundred factors are each near a half, so no later one changes `1 - product`.
        let steps = Tensor::from_vec((1..=100i32).collect(), [100])?;
        let steps = steps.to(rate.device())?.cast(rate.dtype())?;
        let product = steps.le(&step)?.select(&momentum(&steps)?.log()?, 0)?.sum_all()?.exp()?;
        let (now, next) = (momentum(&step)?, momentum(&(&step + 1)?)?);
        let gradient_share = ((1.0 - now)? / (1.0 - &product))?;
        let mean_share = (&next / (1.0 - (product * &next)?))?;
        Ok(vec![rate.clone(), gradient_share, mean_share, bias_correction(second, &step)?])
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let [rate, gradient_share, mean_share, square_correction] = unpack(scalars)?;
        let [mean, square] = moments(slots, gradient, self.betas)?;
        let blend = ((gradient * gradient_share)? + mean * mean_share)?;
        descend(weights, blend / root(&(square / square_correction)?, self.epsilon), rate)
    }
}

impl Rule for RAdam {
    fn slots(&self) -> &[&str] {
        MOMENTS
    }

    fn scalars(&self, rate: &Tensor, step: &Tensor) -> Result<Vec<Tensor>> {
        check_betas(self.betas)?;
        let [first, second] = self.betas;
        // The effective number of gradients in the running square: in the limit, and at a given
        // step.
        let limit = 2.0 / (1.0 - second) - 1.0;
        let length_at = |step: i32| {
            limit - 2.0 * f64::from(step) * second.powi(step) / (1.0 - second.powi(step))
        };
        // The length exceeds 5 early or never. That step is found on the host, where the device's
        // rounding can't move it.
        let first_rectified = (1..1000).find(|&step| length_at(step) > 5.0).unwrap_or(i32::MAX);
        let is_rectified = step.ge(first_rectified)?;

        let step = step.cast(rate.dtype())?;
        let (rate, seen) =
            ((rate / bias_correction(first, &step))?, bias_correction(second, &step)?);
        let length = (limit - ((step * 2)? * (1.0 - &seen) / &seen)?)?;
        let trust = ((&length - 4)? * (&length - 2) / &length)?;
        let full_trust = (limit - 4.0) * (limit - 2.0) / limit;
        let rectified = (&rate * ((seen * trust)? / full_trust)?.sqrt())?;
        Ok(vec![is_rectified.select(&rectified, &rate)?, is_rectified])
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let [rate, is_rectified] = unpack(scalars)?;
        let [mean, square] = moments(slots, gradient, self.betas)?;
        let mut divisor = root(&square, self.epsilon)?;
        // Reading a CPU tensor doesn't block, and saves a pass once the early steps are over.
        let is_readable = *rate.device() == Device::cpu() && !is_intercepted();
        if !(is_readable && is_rectified.item::<bool>()?) {
            divisor = is_rectified.select(&divisor, 1)?;
        }
        descend(weights, mean / divisor, rate)
    }
}

impl Rule for RmsProp {
    fn slots(&self) -> &[&str] {
        if self.momentum == 0.0 { &["square"] } else { &["square", "velocity"] }
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        scalars: &[Tensor],
    ) -> Result<Tensor> {
        let scaled = (gradient
            / root(&follow(&mut slots[0], &gradient.square()?, self.alpha)?, self.epsilon))?;
        let descent = Sgd { momentum: self.momentum, nesterov: false };
        descent.update(weights, &scaled, &mut slots[1..], scalars)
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
        let [rate] = unpack(scalars)?;
        slots[0] = (gradient.square() + &slots[0])?;
        descend(weights, gradient / root(&slots[0], self.epsilon), rate)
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

impl Rule for Lion {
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
        let blend = follow(&mut slots[0].clone(), gradient, self.betas[0])?;
        follow(&mut slots[0], gradient, self.betas[1])?;
        // A sign would turn NaN into 0, and hide that training has diverged.
        descend(weights, blend.is_nan()?.select(&blend, blend.sign()), rate)
    }

    fn decouples_decay(&self) -> bool {
        true
    }
}
