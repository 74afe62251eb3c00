//! Batch norm's passes over its input as ops of their own, so that ranks can add up their sums in between.

use super::{Backward, BatchNormGrad, Normalize, channels, moments};
use crate::identity::identified_by_value;
use crate::op::{Op, Outputs, Spec, exactly};
use crate::{Result, Tensor};

/// The mean and the biased variance of each channel: a composite of `x`. Those of an empty batch are NaN.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[doc(hidden)]
pub struct BatchMoments;

impl Op for BatchMoments {
    identified_by_value!();

    fn name(&self) -> &str {
        "batch_moments"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        let vector = Spec::with_dims(&[channels(x)?], x.dtype(), x.device());
        Ok([vector.clone(), vector].into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x] = exactly(inputs)?;
        Ok(Some(moments(x)?.into()))
    }
}

/// The last two results of a [`BatchNormGrad`]: a composite of the same inputs.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[doc(hidden)]
pub struct BatchNormParameterGrad(pub Normalize);

impl Op for BatchNormParameterGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        "batch_norm_parameter_grad"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [_, weight, bias] = BatchNormGrad::new(self.0).infer(inputs)?.array()?;
        Ok([weight, bias].into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(Backward::new(self.0, exactly(inputs)?)?.at_parameters()?.into()))
    }
}

/// The first result of a [`BatchNormGrad`], for a part of the batch: a composite of the same inputs, and
/// of the whole batch's gradients at the weight and the bias, divided by its pixels.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[doc(hidden)]
pub struct BatchNormInputGrad(pub Normalize);

impl Op for BatchNormInputGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        "batch_norm_input_grad"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [shared @ .., slope, level] = exactly::<8>(inputs)?;
        self.0.check(shared[0], &[slope, level])?;
        let [x, ..] = BatchNormGrad::new(self.0).infer(&shared)?.array::<3>()?;
        Ok(x.into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [shared @ .., slope, level] = exactly::<8>(inputs)?;
        Ok(Some(Backward::new(self.0, shared)?.at_input([slope, level])?.into()))
    }
}
