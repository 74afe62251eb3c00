//! How each optimiser updates one parameter. The formulas and defaults are PyTorch's.

use overdub_core::op::{self, AdamStep, Op, SgdStep};
use overdub_core::{Adapt, DType, Result, Tensor, ensure};

use super::{Optimizer, Schedule, check_setting, check_size};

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

    /// Whether weight decay shrinks the weights beforehand, instead of being added to the gradient.
    fn decouples_decay(&self) -> bool {
        false
    }
}

/// Each entry is a rule with its settings: their types, their defaults and what they mean.
macro_rules! rules {
    ($($rule:ident $(decaying $decay:literal)? { $(#[doc = $doc:literal] $setting:ident: $type:ty = $default:expr,)* })*) => {$(
        #[doc = concat!("The rule of [`", stringify!($rule), "`](super::", stringify!($rule), ").")]
        #[derive(Clone, Debug)]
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
        /// The shares of the gradient's running mean and running square that each step keeps.
        betas: [f64; 2] = [0.9, 0.999],
        /// What is added to the root of the running square.
        epsilon: f64 = 1e-8,
    }
    AdamW decaying 0.01 {
        /// As for Adam.
        betas: [f64; 2] = [0.9, 0.999],
        /// As for Adam.
        epsilon: f64 = 1e-8,
    }
    NAdam {
        /// As for Adam.
        betas: [f64; 2] = [0.9, 0.999],
        /// As for Adam.
        epsilon: f64 = 1e-8,
    }
    RAdam {
        /// As for Adam.
        betas: [f64; 2] = [0.9, 0.999],
        /// As for Adam.
        epsilon: f64 = 1e-8,
    }
    RmsProp {
        /// The share of the running square that each step keeps.
        alpha: f64 = 0.99,
        /// What is added to its root.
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
        /// What is added to them.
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

/// With the direction first, the weights come to be stored as the kernels made their gradient.
fn descend(weights: &Tensor, direction: Result<Tensor>, rate: f64) -> Result<Tensor> {
    (direction? * -rate) + weights
}

/// Applies an op whose results are the new weights and the new slots.
fn fused(
    op: &dyn Op,
    weights: &Tensor,
    gradient: &Tensor,
    slots: &mut [Tensor],
    rate: f64,
    step: Option<u64>,
) -> Result<Tensor> {
    let rate = Tensor::full([], rate, weights.dtype())?.to(weights.device())?;
    let step = step
        .map(|step| Tensor::full([], step as i32, DType::I32)?.to(weights.device()))
        .transpose()?;
    let inputs: Vec<_> =
        [weights].into_iter().chain(&*slots).chain([gradient, &rate]).chain(&step).collect();
    let results = op::apply(op, &inputs)?;
    slots.clone_from_slice(&results[1..]);
    Ok(results[0].clone())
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
        ensure!(!self.nesterov || self.momentum > 0.0, Invalid, "Nesterov's method needs momentum");
        match slots {
            [] => descend(weights, Ok(gradient.clone()), rate),
            [velocity] if self.nesterov => {
                *velocity = (gradient + &*velocity * self.momentum)?;
                descend(weights, gradient + &*velocity * self.momentum, rate)
            }
            _ => fused(&SgdStep::new(self.momentum, false), weights, gradient, slots, rate, None),
        }
    }
}

const MOMENTS: &[&str] = &["mean", "square"];

impl Rule for Adam {
    fn slots(&self) -> &[&str] {
        MOMENTS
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
        check_size("epsilon", self.epsilon)?;
        fused(
            &AdamStep::new(self.betas, self.epsilon, 0.0),
            weights,
            gradient,
            slots,
            rate,
            Some(step),
        )
    }
}

impl Rule for AdamW {
    fn slots(&self) -> &[&str] {
        MOMENTS
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        rate: f64,
        step: u64,
    ) -> Result<Tensor> {
        Adam { betas: self.betas, epsilon: self.epsilon }
            .update(weights, gradient, slots, rate, step)
    }

    fn decouples_decay(&self) -> bool {
        true
    }
}

impl Rule for NAdam {
    fn slots(&self) -> &[&str] {
        MOMENTS
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        rate: f64,
        step: u64,
    ) -> Result<Tensor> {
        let [first, second] = self.betas;
        let [mean, square] = moments(slots, gradient, self.betas)?;
        let momentum = |step: u64| first * (1.0 - 0.5 * 0.96f64.powf(0.004 * step as f64));
        // The first hundred factors are each near a half, so no later one changes `1 - product`.
        let product: f64 = (1..=step.min(100)).map(momentum).product();
        let (now, next) = (momentum(step), momentum(step + 1));
        let blend =
            (gradient * ((1.0 - now) / (1.0 - product)))? + mean * (next / (1.0 - product * next));
        descend(
            weights,
            blend? / root(&(square / (1.0 - second.powf(step as f64)))?, self.epsilon),
            rate,
        )
    }
}

impl Rule for RAdam {
    fn slots(&self) -> &[&str] {
        MOMENTS
    }

    fn update(
        &self,
        weights: &Tensor,
        gradient: &Tensor,
        slots: &mut [Tensor],
        rate: f64,
        step: u64,
    ) -> Result<Tensor> {
        let ([first, second], step) = (self.betas, step as f64);
        let [mean, square] = moments(slots, gradient, self.betas)?;
        let (rate, unseen) = (rate / (1.0 - first.powf(step)), second.powf(step));
        // The number of gradients that the running square amounts to, in the end and now.
        let limit = 2.0 / (1.0 - second) - 1.0;
        let length = limit - 2.0 * step * unseen / (1.0 - unseen);
        if length <= 5.0 {
            return descend(weights, Ok(mean), rate);
        }
        let trust = |length: f64| (length - 4.0) * (length - 2.0) / length;
        descend(
            weights,
            mean / root(&square, self.epsilon),
            rate * ((1.0 - unseen) * trust(length) / trust(limit)).sqrt(),
        )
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
        rate: f64,
        step: u64,
    ) -> Result<Tensor> {
        let scaled = (gradient
            / root(&follow(&mut slots[0], &gradient.square()?, self.alpha)?, self.epsilon))?;
        Sgd { momentum: self.momentum, nesterov: false }.update(
            weights,
            &scaled,
            &mut slots[1..],
            rate,
            step,
        )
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
        rate: f64,
        _: u64,
    ) -> Result<Tensor> {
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
        rate: f64,
        _: u64,
    ) -> Result<Tensor> {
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
        rate: f64,
        _: u64,
    ) -> Result<Tensor> {
        let blend = follow(&mut slots[0].clone(), gradient, self.betas[0])?;
        follow(&mut slots[0], gradient, self.betas[1])?;
        // A sign would turn NaN into 0, and hide that training has diverged.
        descend(weights, blend.is_nan()?.select(&blend, blend.sign()), rate)
    }

    fn decouples_decay(&self) -> bool {
        true
    }
}
