//! Batch normalisation.

use overdub_core::op::{self, Normalize};
use overdub_core::{Adapt, DType, Error, ErrorKind, Result, State, Tensor, is_training};

use crate::Layer;
use crate::layer::scoped;

/// Normalises each channel of `[batch, channels, …]`, then scales and shifts it.
///
/// In training it uses the batch's statistics, and moves the running ones towards them. Otherwise,
/// and whenever it is frozen, it uses the running ones.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct BatchNorm {
    /// The scale of each channel.
    pub weight: Tensor,
    /// The shift of each channel.
    pub bias: Tensor,
    /// The moving average of each channel's mean.
    pub running_mean: State,
    /// The moving average of each channel's unbiased variance.
    pub running_var: State,
    momentum: f64,
    #[adapt(skip)]
    normalize: Normalize,
}

impl BatchNorm {
    /// A layer with momentum 0.1 and epsilon 10⁻⁵.
    #[track_caller]
    pub fn new(channels: usize) -> Result<Self> {
        let (zeros, ones) =
            (Tensor::zeros([channels], DType::F32)?, Tensor::ones([channels], DType::F32)?);
        Ok(Self {
            running_mean: State::new(zeros.clone()),
            running_var: State::new(ones.clone()),
            weight: ones,
            bias: zeros,
            momentum: 0.1,
            normalize: Normalize::new(1e-5),
        })
    }

    /// The share of the running statistics that each batch replaces.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// What is added to the variance.
    #[must_use]
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.normalize.epsilon = epsilon;
        self
    }

    /// Follows it with a ReLU, which then takes no time and no memory of its own.
    #[must_use]
    pub fn relu(mut self) -> Self {
        self.normalize.relu = true;
        self
    }

    fn train(&self, x: &Tensor) -> Result<Tensor> {
        if !(0.0..=1.0).contains(&self.momentum) {
            let message = format!("the momentum {} isn't between 0 and 1", self.momentum);
            return Err(Error::new(ErrorKind::Invalid, message).in_op("batch_norm", &[x]));
        }
        let results =
            op::apply(&op::BatchNorm::new(self.normalize), &[x, &self.weight, &self.bias])?;
        let [y, mean, variance] = results.array()?;
        if !x.is_empty() {
            let count = (x.len() / mean.len()) as f64;
            self.follow(&self.running_mean, &mean, 1.0)?;
            self.follow(&self.running_var, &variance, count / (count - 1.0))?;
        }
        Ok(y)
    }

    fn follow(&self, running: &State, batch: &Tensor, correction: f64) -> Result<()> {
        let taken = batch.stop_gradient()? * (self.momentum * correction);
        running.set(&((running.get()? * (1.0 - self.momentum))? + taken)?)
    }
}

impl Layer for BatchNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scoped(self, || {
            if is_training() && !self.running_mean.is_frozen() {
                return self.train(x);
            }
            let (mean, variance) = (self.running_mean.get()?, self.running_var.get()?);
            op::apply(&self.normalize, &[x, &mean, &variance, &self.weight, &self.bias])?.one()
        })
    }
}
