//! Normalisation layers.

use overdub_core::context::marker;
use overdub_core::op::{self, Epilogue, Normalize};
use overdub_core::ops;
use overdub_core::{Adapt, DType, Error, ErrorKind, Result, State, Tensor, ensure, is_training};

use super::check_weights;
use crate::Layer;
use crate::distributed::Shard;
use crate::layer::scoped;

/// Normalises each channel of `[batch, channels, …]`, then scales and shifts it.
///
/// In training it uses the batch's statistics, and moves the running ones towards them. Otherwise,
/// and whenever it is frozen, it uses the running ones. Those may stay `f32` beside a 16-bit input.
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

    /// Sets the fraction of the running statistics that each batch replaces.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets the constant that is added to the variance.
    #[must_use]
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.normalize.epsilon = epsilon;
        self
    }

    /// Fuses a ReLU after the norm. The ReLU then takes no extra time or memory.
    #[must_use]
    pub fn relu(mut self) -> Self {
        self.normalize.epilogue = Epilogue::RELU;
        self
    }

    fn train(&self, [x, weight, bias]: [&Tensor; 3]) -> Result<Tensor> {
        if !(0.0..=1.0).contains(&self.momentum) {
            let message = format!("the momentum {} isn't between 0 and 1", self.momentum);
            return Err(Error::new(ErrorKind::Invalid, message).in_op("batch_norm", &[x]));
        }
        if let Some(shard) = marker::<Shard>() {
            let [y, mean, variance] =
                shard.batch_norm(self.normalize, [&x.promoted()?, weight, bias])?;
            self.follow(&self.running_mean, &mean.stop_gradient()?, 1.0)?;
            self.follow(&self.running_var, &variance.stop_gradient()?, 1.0)?;
            return y.cast(x.dtype());
        }
        let results = op::apply(&op::BatchNorm::new(self.normalize), &[x, weight, bias])?;
        let [y, mean, variance] = results.array()?;
        if !x.is_empty() {
            let (count, variance) = (x.count() / mean.count(), variance.stop_gradient()?);
            self.follow(&self.running_mean, &mean.stop_gradient()?, 1.0)?;
            match count.constant().map(|count| count as f64) {
                Some(count) => self.follow(&self.running_var, &variance, count / (count - 1.0))?,
                None => {
                    self.follow(&self.running_var, &((variance * count)? / (count - 1))?, 1.0)?
                }
            }
        }
        Ok(y)
    }

    fn follow(&self, running: &State, batch: &Tensor, correction: f64) -> Result<()> {
        let taken = batch * (self.momentum * correction);
        let old = running.get()?;
        let new = ((old.promoted()? * (1.0 - self.momentum))? + taken)?.cast(old.dtype())?;
        // The optimiser skips a batch that isn't finite. It must not spoil the statistics either.
        running.set(&new.is_finite()?.select(&new, old)?)
    }
}

impl Layer for BatchNorm {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scoped(self, || {
            let (weight, bias) = (self.weight.promoted()?, self.bias.promoted()?);
            if is_training() && !self.running_mean.is_frozen() {
                return self.train([x, &weight, &bias]);
            }
            let (mean, variance) =
                (self.running_mean.get()?.promoted()?, self.running_var.get()?.promoted()?);
            op::apply(&self.normalize, &[&x.promoted()?, &mean, &variance, &weight, &bias])?
                .one()?
                .cast(x.dtype())
        })
    }
}

/// Applies [`ops::layer_norm`] over the last axis, or over as many last axes as the weight has.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct LayerNorm {
    /// The scale of each feature.
    pub weight: Tensor,
    /// The shift of each feature.
    pub bias: Option<Tensor>,
    epsilon: f64,
}

impl LayerNorm {
    /// A norm with these weights.
    #[track_caller]
    pub fn from_weights(weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        check_weights("LayerNorm", &weight, weight.rank().max(1), None, |shape| shape[0])?;
        if let Some(bias) = &bias {
            let fits = bias.dims() == weight.dims() && bias.dtype() == weight.dtype();
            ensure!(fits, Invalid, "LayerNorm's bias is {bias:?}, but must be like {weight:?}");
        }
        Ok(Self { weight, bias, ..Self::new(1)? })
    }

    /// A layer with epsilon 10⁻⁵.
    #[track_caller]
    pub fn new(features: usize) -> Result<Self> {
        let weight = Tensor::ones([features], DType::F32)?;
        Ok(Self { bias: Some(weight.full_like(0)?), weight, epsilon: 1e-5 })
    }
}

/// Applies [`ops::rms_norm`] over the last axis, or over as many last axes as the weight has.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct RmsNorm {
    /// The scale of each feature.
    pub weight: Tensor,
    epsilon: f64,
}

impl RmsNorm {
    /// A norm with this weight.
    #[track_caller]
    pub fn from_weights(weight: Tensor) -> Result<Self> {
        check_weights("RmsNorm", &weight, weight.rank().max(1), None, |shape| shape[0])?;
        Ok(Self { weight, ..Self::new(1)? })
    }

    /// A layer whose epsilon is `f32::EPSILON`.
    #[track_caller]
    pub fn new(features: usize) -> Result<Self> {
        Ok(Self { weight: Tensor::ones([features], DType::F32)?, epsilon: f32::EPSILON.into() })
    }
}

/// [`ops::group_norm`] of `[batch, channels, …]`.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct GroupNorm {
    /// The scale of each channel.
    pub weight: Tensor,
    /// The shift of each channel.
    pub bias: Tensor,
    groups: usize,
    epsilon: f64,
}

impl GroupNorm {
    /// A layer with epsilon 10⁻⁵.
    #[track_caller]
    pub fn new(groups: usize, channels: usize) -> Result<Self> {
        let weight = Tensor::ones([channels], DType::F32)?;
        Ok(Self { bias: weight.full_like(0)?, weight, groups, epsilon: 1e-5 })
    }
}

/// Applies [`ops::instance_norm`], without parameters. For a learnt scale and shift, use a
/// [`GroupNorm`] with one channel per group.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct InstanceNorm {
    epsilon: f64,
}

impl InstanceNorm {
    /// A layer with epsilon 10⁻⁵.
    pub fn new() -> Self {
        Self { epsilon: 1e-5 }
    }
}

impl Default for InstanceNorm {
    fn default() -> Self {
        Self::new()
    }
}

macro_rules! norms {
    ($($name:ident: |$norm:ident, $x:ident| $body:expr;)*) => {$(
        impl $name {
            /// Sets the constant that is added to the variance, or for RMS norm to the mean square.
            #[must_use]
            pub fn epsilon(mut self, epsilon: f64) -> Self {
                self.epsilon = epsilon;
                self
            }
        }

        impl Layer for $name {
            #[track_caller]
            fn forward(&self, $x: &Tensor) -> Result<Tensor> {
                let $norm = self;
                scoped(self, || $body)
            }
        }
    )*};
}

norms! {
    LayerNorm: |norm, x| ops::layer_norm(x, &norm.weight, norm.bias.as_ref(), norm.epsilon);
    RmsNorm: |norm, x| ops::rms_norm(x, &norm.weight, norm.epsilon);
    GroupNorm: |norm, x| ops::group_norm(x, norm.groups, Some([&norm.weight, &norm.bias]), norm.epsilon);
    InstanceNorm: |norm, x| ops::instance_norm(x, None, norm.epsilon);
}
