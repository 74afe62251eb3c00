//! Training under [`Autocast`], with a loss scale that keeps small `f16` gradients from vanishing.

use overdub_core::adapt::Role;
use overdub_core::context::{attributed_to, caller};
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Result, Tensor, ensure, vjp, within};

use super::host::Lineage;
use super::rules::Rule;
use super::{Autocast, Optimizer};

/// The updates without an overflow after which the scale doubles.
const GROWTH_INTERVAL: i32 = 2000;
/// The initial, smallest and largest loss scales for `f16`, as exponents of 2.
const FIRST_EXPONENT: i32 = 15;
const LEAST_EXPONENT: i32 = -8;
const GREATEST_EXPONENT: i32 = 24;

/// Takes gradients under [`Autocast`], so that products run in 16 bits while the model and its inputs stay `f32`.
///
/// For `f16`, the loss is scaled up so that small gradients survive. When they overflow instead, that
/// update is skipped and the scale halves. It is an error if they overflow at the smallest scale, or in `bf16`,
/// which has no scale. On a CPU this gains no time.
///
/// It is [`Adapt`], so it can be part of a compiled step's state.
///
/// ```
/// use overdub::optim::{MixedPrecision, Sgd};
/// use overdub::prelude::*;
///
/// let (mut layer, mut sgd) = (overdub::nn::Linear::new(4, 2)?, Sgd::new(0.1));
/// let (mut mixed, x) = (MixedPrecision::new(DType::F16), Tensor::ones([8, 4], DType::F32)?);
/// let loss = mixed.step(&mut sgd, &mut layer, |layer| layer.forward(&x)?.square()?.mean(..))?;
/// assert_eq!([loss.dtype(), layer.weight.dtype()], [DType::F32; 2]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct MixedPrecision {
    dtype: DType,
    /// The loss scale: a power of 2, which moves to the loss's device.
    scale: Tensor,
    /// The updates since the scale last changed, as an `i32`.
    calm: Tensor,
    lineage: Lineage,
}

impl MixedPrecision {
    /// Creates the state for training in `DType::F16` or `DType::BF16`.
    pub fn new(dtype: DType) -> Self {
        Self::at(dtype, if dtype == DType::F16 { FIRST_EXPONENT } else { 0 }, 0)
    }

    fn at(dtype: DType, exponent: i32, calm: i32) -> Self {
        let tensors =
            (Tensor::from_vec(vec![2f32.powi(exponent)], []), Tensor::from_vec(vec![calm], []));
        let (Ok(scale), Ok(calm)) = tensors else { unreachable!("one element fits no axes") };
        Self { dtype, scale, calm, lineage: Lineage::default() }
    }

    /// Returns the current loss scale. This waits for the device.
    pub fn scale(&self) -> Result<f64> {
        Ok(self.scale.cast(DType::F32)?.item::<f32>()?.into())
    }

    /// Takes the gradient of `loss` and steps the optimiser, and returns the loss.
    ///
    /// The device decides whether to skip the update, so this never waits for a GPU, and can be compiled. A
    /// skipped update still moves the schedule on. After an error, nothing but running state has changed.
    #[track_caller]
    pub fn step<M: Adapt, R: Rule>(
        &mut self,
        optimizer: &mut Optimizer<R>,
        model: &mut M,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (value, gradients) = self.scaled_gradients(model, loss)?;
        self.update(optimizer, model, &gradients)?;
        Ok(value)
    }

    /// [`value_and_grad`](overdub_core::value_and_grad) in mixed precision, with `None` for gradients that
    /// overflowed. It waits for the device to tell, so it can't be compiled.
    #[track_caller]
    pub fn value_and_grad<M: Adapt>(
        &mut self,
        model: &M,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<(Tensor, Option<M>)> {
        let (value, gradients) = self.scaled_gradients(model, loss)?;
        function("value_and_grad", &[&value], || {
            let (gradients, mut is_finite) =
                (self.unscaled(&gradients)?, value.full_like(1)?.eq(1)?);
            for gradient in gradients.tensors()?.values().filter(|gradient| !gradient.is_empty()) {
                is_finite = is_finite.minimum(gradient.is_finite()?.min(..)?.to(value.device()))?;
            }
            let has_gradients = is_finite.item::<bool>()?;
            let can_go_on = has_gradients || self.can_shrink()?.item::<bool>()?;
            ensure!(can_go_on, Invalid, "the gradients aren't finite at any scale");
            *self = self.adjusted(&is_finite)?;
            Ok((value.clone(), has_gradients.then_some(gradients)))
        })
    }

    #[track_caller]
    fn scaled_gradients<M: Adapt>(
        &self,
        model: &M,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<(Tensor, M)> {
        let autocast = self.autocast()?;
        let (value, pullback) = vjp(model, |model| within(autocast, || loss(model))?.promoted())?;
        let seed = function("value_and_grad", &[&value], || {
            let is_number = value.len() == 1 && value.dtype().is_float();
            ensure!(is_number, Invalid, "the function must return one float");
            self.scaled(&value.full_like(1)?)
        })?;
        Ok((value, pullback.apply_once(&seed)?))
    }

    #[track_caller]
    pub(crate) fn autocast(&self) -> Result<Autocast> {
        Autocast::new(self.dtype)
    }

    fn has_scale(&self) -> bool {
        self.dtype == DType::F16
    }

    fn scale_beside(&self, x: &Tensor) -> Result<Tensor> {
        self.scale.to(x.device())?.cast(x.dtype())
    }

    /// Returns `seed`, the gradient that starts the backward pass, multiplied by any loss scale.
    pub(crate) fn scaled(&self, seed: &Tensor) -> Result<Tensor> {
        if self.has_scale() { seed * self.scale_beside(seed) } else { Ok(seed.clone()) }
    }

    fn unscaled<M: Adapt>(&self, gradients: &M) -> Result<M> {
        gradients.adapt(|leaf| {
            let gradient = leaf.tensor();
            let is_scaled = self.has_scale()
                && leaf.role() == Role::Parameter
                && !gradient.is_unused_gradient();
            if !is_scaled {
                return Ok(gradient.clone());
            }
            // The scale itself may be too large for 16 bits.
            let wide = gradient.promoted()?;
            (&wide / self.scale_beside(&wide))?.cast(gradient.dtype())
        })
    }

    fn can_shrink(&self) -> Result<Tensor> {
        self.scale.gt(if self.has_scale() { 2f64.powi(LEAST_EXPONENT) } else { 1.0 })
    }

    /// Steps the optimiser with gradients that came from a [`scaled`](Self::scaled) seed.
    #[track_caller]
    pub(crate) fn update<M: Adapt, R: Rule>(
        &mut self,
        optimizer: &mut Optimizer<R>,
        model: &mut M,
        gradients: &M,
    ) -> Result<()> {
        if !self.has_scale() {
            return optimizer.step(model, gradients);
        }
        attributed_to(caller(), || {
            let is_argument = self.scale.storage().is_placeholder();
            function("step", &[], || self.lineage.check("the loss scale", is_argument))?;
            let (gradients, can_shrink) =
                (self.unscaled(gradients)?.tensors()?, self.can_shrink()?);
            let (outcome, is_finite) =
                optimizer.prepare(model, Some(gradients), Some(&can_shrink))?;
            let adjusted = is_finite.map(|is_finite| self.adjusted(&is_finite)).transpose()?;
            optimizer.commit(model, outcome)?;
            if let Some(adjusted) = adjusted {
                *self = adjusted;
            }
            Ok(())
        })
    }

    /// Returns the state with the loss scale adjusted for whether an update's gradients were
    /// finite.
    fn adjusted(&self, is_finite: &Tensor) -> Result<Self> {
        if !self.has_scale() {
            return Ok(self.clone());
        }
        let device = is_finite.device();
        let (scale, calm) = (self.scale.to(device)?, (self.calm.to(device)? + 1)?);
        let is_due = calm.ge(GROWTH_INTERVAL)?;
        let grown = is_due.select(&(&scale * 2)?.minimum(2f64.powi(GREATEST_EXPONENT))?, &scale)?;
        let shrunk = (scale * 0.5)?.maximum(2f64.powi(LEAST_EXPONENT))?;
        Ok(Self {
            scale: is_finite.select(&grown, shrunk)?,
            calm: is_finite.select(&is_due.select(&calm.full_like(0)?, &calm)?, 0)?,
            ..self.clone()
        })
    }

    /// Returns what a checkpoint stores: the scale's base-2 exponent, and the number of updates
    /// since the scale changed.
    pub(crate) fn stored(&self) -> Result<(i32, u64)> {
        Ok((self.scale()?.log2().round() as i32, self.calm.item::<i32>()?.unsigned_abs().into()))
    }

    /// Restores the loss scale and its counter from what [`stored`](Self::stored) returned.
    pub(crate) fn restore(&mut self, (exponent, calm): (i32, u64)) {
        if self.has_scale() {
            let calm = calm.min(GROWTH_INTERVAL as u64) as i32;
            *self = Self::at(self.dtype, exponent.clamp(LEAST_EXPONENT, GREATEST_EXPONENT), calm);
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }
}
