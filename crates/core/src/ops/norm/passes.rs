//! Batch norm's passes over its input as separate ops, so that distributed ranks can add up their
//! sums between the passes.

use super::{Backward, BatchNormGrad, Normalize, as_more_channels, channels, moments};
use crate::identity::identified_by_value;
use crate::op::{Batch, Op, Outputs, Spec, exactly};
use crate::{Result, Tensor};

/// A composite op that computes the mean and the biased variance of each channel of its input. Both
/// are NaN for an empty batch.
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

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        as_more_channels(self, batch, &[0, 0])
    }
}

/// A composite op that computes only the weight and bias gradients of a [`BatchNormGrad`], from the
/// same inputs.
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

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        as_more_channels(self, batch, &[0, 0])
    }
}

/// A composite op that computes only the input gradient of a [`BatchNormGrad`], for a part of the
/// batch. It takes the same inputs, followed by the whole batch's gradients at the weight and the
/// bias, each divided by the number of values in a channel of the whole batch.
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

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        as_more_channels(self, batch, &[1])
    }
}
