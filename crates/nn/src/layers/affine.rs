//! Layers that apply a weight and add a bias.

use overdub_core::ops::{self, Conv, PerAxis};
use overdub_core::{Adapt, DType, Error, ErrorKind, Result, Tensor, random};

use crate::Layer;
use crate::layer::scoped;

/// A weight of this shape and its bias, uniform within `±1 / √fan_in`.
#[track_caller]
fn initial(shape: &[usize]) -> Result<(Tensor, Option<Tensor>)> {
    let (weight, bias) =
        (random::uniform(shape, DType::F32)?, random::uniform(&shape[..1], DType::F32)?);
    let bound = (shape[1..].iter().product::<usize>().max(1) as f64).sqrt().recip();
    let centre = |unit: Tensor| (unit * (2.0 * bound))? - bound;
    Ok((centre(weight)?, Some(centre(bias)?)))
}

/// `x × weightᵀ + bias`, over the last axis.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
}

impl Linear {
    /// A layer with random weights and a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Result<Self> {
        let (weight, bias) = initial(&[outputs, inputs])?;
        Ok(Self { weight, bias })
    }

    /// Drops the bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

impl Layer for Linear {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scoped(self, || ops::linear(x, &self.weight, self.bias.as_ref()))
    }
}

/// A convolution of `[batch, channels, height, width]`.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
#[non_exhaustive]
pub struct Conv2d {
    /// `[outputs, inputs / groups, height, width]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
    /// The stride, padding, dilation and groups.
    pub options: Conv,
}

impl Conv2d {
    /// A layer from `inputs` channels to `outputs`, with random weights and a bias.
    #[track_caller]
    pub fn new(
        inputs: usize,
        outputs: usize,
        kernel: impl Into<PerAxis>,
        options: Conv,
    ) -> Result<Self> {
        let groups = options.group_count();
        let shape = kernel.into().for_axes(2).and_then(|kernel| {
            if groups == 0 || !inputs.is_multiple_of(groups) || !outputs.is_multiple_of(groups) {
                let message =
                    format!("{groups} groups don't divide {inputs} and {outputs} channels");
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            Ok([outputs, inputs / groups, kernel[0], kernel[1]])
        });
        let (weight, bias) = match shape {
            Ok(shape) => initial(&shape)?,
            Err(error) => return Err(error.in_op("Conv2d", &[])),
        };
        Ok(Self { weight, bias, options })
    }

    /// Drops the bias, which a following batch norm would cancel.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

impl Layer for Conv2d {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scoped(self, || ops::conv_with_bias(x, &self.weight, self.bias.as_ref(), &self.options))
    }
}
