//! Optimisers, learning-rate schedules and mixed precision.
//!
//! Clipping, accumulation, averaging and groups are settings of [`Optimizer`], so they go with any rule.
//! [`Lbfgs`] stands apart, since it evaluates the loss itself.
//!
//! ```
//! use overdub::optim::{AdamW, Group, Schedule};
//! use overdub::prelude::*;
//!
//! let mut layer = overdub::nn::Linear::new(4, 1)?;
//! let mut optimizer = AdamW::new(Schedule::cosine(1e-3, 0.0, 1000).warmup(50))
//!     .group("*bias", Group::new().weight_decay(0.0))
//!     .clip_norm(1.0);
//! let gradients = grad(&layer, |layer| layer.forward(&Tensor::ones([4], DType::F32)?))?;
//! optimizer.step(&mut layer, &gradients)?;
//! # Ok::<(), overdub::Error>(())
//! ```

mod autocast;
mod clock;
mod donation;
mod gradients;
mod groups;
mod host;
mod lbfgs;
mod line_search;
mod mixed;
mod plateau;
mod progress;
pub mod rules;
mod schedule;
mod state;
mod step;
mod update;

pub use autocast::Autocast;
pub use groups::Group;
use groups::Groups;
use host::Lineage;
pub use lbfgs::Lbfgs;
pub use mixed::MixedPrecision;
use overdub_core::{Adapt, Result, ensure};
pub use plateau::Plateau;
use progress::Progress;
use rules::Rule;
pub use schedule::Schedule;

/// Stochastic gradient descent.
pub type Sgd = Optimizer<rules::Sgd>;
/// Adam (Kingma and Ba, 2015).
pub type Adam = Optimizer<rules::Adam>;
/// Adam, with weight decay that bypasses the moments (Loshchilov and Hutter, 2019).
pub type AdamW = Optimizer<rules::AdamW>;
/// Adam with Nesterov's momentum (Dozat, 2016).
pub type NAdam = Optimizer<rules::NAdam>;
/// Adam with rectified early steps (Liu and others, 2020).
pub type RAdam = Optimizer<rules::RAdam>;
/// Adam that divides by the largest running square so far (Reddi, Kale and Kumar, 2018). It is
/// PyTorch's `Adam(amsgrad=True)`.
pub type AmsGrad = Optimizer<rules::AmsGrad>;
/// Adam that divides by the largest recent gradient (Kingma and Ba, 2015).
pub type AdaMax = Optimizer<rules::AdaMax>;
/// Adam that divides by the gradient's running deviation from its mean (Zhuang and others, 2020).
pub type AdaBelief = Optimizer<rules::AdaBelief>;
/// Optimistic Adam, for adversarial training (Daskalakis and others, 2018). It takes twice Adam's
/// step, less the previous one.
pub type OAdam = Optimizer<rules::OAdam>;
/// Adam for embeddings. A row whose gradient is all zeros keeps its weights and its moments, so on the
/// CPU a step's time and memory follow the rows that were looked up, and not the table's size.
///
/// A row is a position along a parameter's first axis. Weight decay shrinks only the rows that change.
pub type SparseAdam = Optimizer<rules::SparseAdam>;
/// RMSProp (Tieleman and Hinton, 2012).
pub type RmsProp = Optimizer<rules::RmsProp>;
/// AdaGrad (Duchi, Hazan and Singer, 2011).
pub type AdaGrad = Optimizer<rules::AdaGrad>;
/// AdaDelta (Zeiler, 2012).
pub type AdaDelta = Optimizer<rules::AdaDelta>;
/// Lion (Chen and others, 2023).
pub type Lion = Optimizer<rules::Lion>;
/// Resilient backpropagation, for full batches (Riedmiller and Braun, 1993). Each element has a step
/// size of its own. That starts as the learning rate, which has no effect afterwards.
pub type Rprop = Optimizer<rules::Rprop>;
/// Momentum that is orthogonalised, for the matrices of hidden layers (Jordan and others, 2024).
///
/// A convolution's weight counts as a matrix with a row for each output channel. A parameter with fewer
/// than two axes is an error. The iterations run in the state's type, where PyTorch rounds to `bf16`.
pub type Muon = Optimizer<rules::Muon>;

/// Applies a [`Rule`] to every parameter of a model.
///
/// Its state is keyed by field path, so it follows a model to another device or process. For 16-bit
/// weights the state is `f32`, and includes a master copy of the weights, so that small updates add
/// up.
///
/// A parameter that [took no part](overdub_core::Tensor::is_unused_gradient) in the loss stays as it is.
///
/// It is [`Adapt`], and its moments, counts and learning rate are its tensors. So a whole step can be
/// compiled, with the model and the optimiser as the state that `compile_mut` is given.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
#[must_use]
pub struct Optimizer<R> {
    rule: R,
    schedule: Schedule,
    weight_decay: f64,
    sign_decay: f64,
    groups: Groups,
    max_value: Option<f64>,
    max_each_norm: Option<f64>,
    max_norm: Option<f64>,
    batches: u64,
    average: Option<Average>,
    progress: Progress,
    lineage: Lineage,
}

/// How [`Optimizer::averaged`] weighs the model's past.
#[derive(Clone, Copy, Debug, PartialEq, Adapt)]
#[adapt(crate = "overdub_core")]
#[non_exhaustive]
pub enum Average {
    /// Each update keeps this share of the average, such as 0.999.
    Exponential(f64),
    /// All updates have equal weight, except that this many at the start are left out.
    Uniform(u64),
}

impl<R: Rule> Optimizer<R> {
    /// An optimiser with a rule of your own.
    pub fn with_rule(rule: R, rate: impl Into<Schedule>) -> Self {
        Self {
            rule,
            schedule: rate.into(),
            weight_decay: 0.0,
            sign_decay: 0.0,
            groups: Groups::default(),
            max_value: None,
            max_each_norm: None,
            max_norm: None,
            batches: 1,
            average: None,
            progress: Progress::default(),
            lineage: Lineage::default(),
        }
    }

    /// Pulls the weights towards zero. [`AdamW`], [`SparseAdam`], [`Lion`] and [`Muon`] shrink them by
    /// `rate × decay` at each update, and the others add `decay × weights` to the gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Adds `decay × sign(weights)` to the gradient, which is that of an L1 penalty.
    pub fn sign_decay(self, sign_decay: f64) -> Self {
        Self { sign_decay, ..self }
    }

    /// Changes settings for the parameters at a path or inside it, such as `layer1` or `*.bias`. A `*`
    /// stands for any text. Later groups override earlier ones, and one that matches nothing is an error.
    pub fn group(mut self, pattern: &str, group: Group) -> Self {
        self.groups.0.push((pattern.to_owned(), group));
        self
    }

    /// Holds each element of the gradients within `±max`.
    pub fn clip_value(self, max: f64) -> Self {
        Self { max_value: Some(max), ..self }
    }

    /// Scales a parameter's gradient down whenever its own norm is above `max`, like Flux's `ClipNorm`.
    pub fn clip_each_norm(self, max: f64) -> Self {
        Self { max_each_norm: Some(max), ..self }
    }

    /// Scales the gradients down whenever the norm of them all together is above `max`.
    pub fn clip_norm(self, max: f64) -> Self {
        Self { max_norm: Some(max), ..self }
    }

    /// Accumulates gradients over `batches` steps, and then updates with their mean.
    pub fn accumulate(self, batches: u64) -> Self {
        Self { batches, ..self }
    }

    /// Keeps an average of the weights, for [`averaged`](Self::averaged).
    pub fn average(self, average: Average) -> Self {
        Self { average: Some(average), ..self }
    }

    /// Replaces the learning rate or its schedule. The count of updates goes on. A compiled step is only
    /// compiled again for another kind of schedule, another warm-up or another closure.
    pub fn set_rate(&mut self, rate: impl Into<Schedule>) {
        self.schedule = rate.into();
    }

    /// The learning rate of the next update. That is NaN inside a captured step, where it has no value yet.
    pub fn rate(&self) -> f64 {
        self.progress.updates_made().map_or(f64::NAN, |updates| self.schedule.rate(updates as u64))
    }
}

fn check_setting(name: &str, value: f64, range: std::ops::Range<f64>) -> Result<()> {
    ensure!(range.contains(&value), Invalid, "the {name} is {value}, but must be in {range:?}");
    Ok(())
}

/// Checks a setting that may be any size, but not negative.
fn check_size(name: &str, value: f64) -> Result<()> {
    check_setting(name, value, 0.0..f64::INFINITY)
}
