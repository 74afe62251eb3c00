//! Convolutions and transposed convolutions, in one to three dimensions.

use overdub_core::ops::{self, Conv, PerAxis};
use overdub_core::{Adapt, Result, Size, Tensor, ensure};

use super::{Weighted, building, check_weights};
use crate::layer::scoped;
use crate::{Layer, init};

/// Returns an initial weight of shape `[whole, grouped / groups, …]`, and a bias of `[outputs]`.
fn initial(
    [whole, grouped]: [usize; 2],
    outputs: usize,
    kernel: &[usize],
    options: &Conv,
) -> Result<(Tensor, Option<Tensor>)> {
    let groups = options.group_count();
    let divides = groups > 0 && whole.is_multiple_of(groups) && grouped.is_multiple_of(groups);
    ensure!(divides, Invalid, "{groups} groups don't divide {grouped} and {whole} channels");
    let shape = [&[whole, grouped / groups], kernel].concat();
    let [fan_in, _] = init::fans(&shape)?;
    Ok((init::default(&shape, fan_in)?, Some(init::default(&[outputs], fan_in)?)))
}

/// Returns `options` with the padding that makes a convolution with this weight keep its input's
/// size, apart from the stride. An odd amount has its extra unit at the end, as in PyTorch.
fn same_padding(options: &Conv, weight: &Tensor, is_transposed: bool) -> Result<Conv> {
    let kernel = weight.shape().get(2..).unwrap_or_default();
    let steps = options.steps(kernel.len())?;
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for (axis, size) in kernel.iter().enumerate() {
        let span = size.saturating_sub(1).saturating_mul(steps.dilation[axis]).saturating_add(1);
        let kept = if is_transposed { steps.stride[axis] } else { 1 };
        ensure!(span >= kept, Invalid, "a kernel that spans {span} can't fill a stride of {kept}");
        before.push((span - kept) / 2);
        after.push((span - kept).div_ceil(2));
    }
    Ok(options.clone().uneven_padding(&before[..], &after[..]))
}

macro_rules! layers {
    ($($plain:ident $transposed:ident $axes:literal $names:literal,)*) => {$(
        #[doc = concat!("A convolution of `[batch, channels, ", $names, "]`.")]
        #[derive(Clone, Debug, Adapt)]
        #[adapt(crate = "overdub_core")]
        #[non_exhaustive]
        pub struct $plain {
            #[doc = concat!("`[outputs, inputs / groups, ", $names, "]`.")]
            pub weight: Tensor,
            /// `[outputs]`.
            pub bias: Option<Tensor>,
            /// The stride, padding, dilation and groups.
            pub options: Conv,
        }

        impl $plain {
            /// A layer with these weights.
            #[track_caller]
            pub fn from_weights(weight: Tensor, bias: Option<Tensor>, options: Conv) -> Result<Self> {
                check_weights(stringify!($plain), &weight, 2 + $axes, bias.as_ref(), |shape| shape[0])?;
                Ok(Self { weight, bias, options })
            }

            /// A layer from `inputs` channels to `outputs`, with random weights and a bias.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, kernel: impl Into<PerAxis>, options: Conv) -> Result<Self> {
                building(stringify!($plain), || {
                    let kernel = kernel.into().for_axes($axes)?;
                    let (weight, bias) = initial([outputs, inputs], outputs, &kernel, &options)?;
                    Ok(Self { weight, bias, options })
                })
            }

            /// Drops the bias, which a following batch norm would cancel.
            #[must_use]
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }

            /// Replaces the padding with that which makes each size of the output the input's,
            /// divided by the stride and rounded up.
            #[track_caller]
            pub fn same_padding(self) -> Result<Self> {
                let options = building(stringify!($plain), || same_padding(&self.options, &self.weight, false))?;
                Ok(Self { options, ..self })
            }
        }

        impl Weighted for $plain {
            type Options = Conv;

            fn into_parts(self) -> Result<(Tensor, Option<Tensor>, Conv)> {
                Ok((self.weight, self.bias, self.options))
            }

            fn from_parts(weight: Tensor, bias: Option<Tensor>, options: Conv) -> Result<Self> {
                Self::from_weights(weight, bias, options)
            }
        }

        impl Layer for $plain {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                scoped(self, || ops::conv_with_bias(x, &self.weight, self.bias.as_ref(), &self.options))
            }
        }

        #[doc = concat!("[`ops::conv_transpose`] of `[batch, channels, ", $names, "]`.")]
        #[derive(Clone, Debug, Adapt)]
        #[adapt(crate = "overdub_core")]
        pub struct $transposed {
            #[doc = concat!("`[inputs, outputs / groups, ", $names, "]`.")]
            pub weight: Tensor,
            /// `[outputs]`.
            pub bias: Option<Tensor>,
            /// The stride, padding, dilation and groups.
            pub options: Conv,
            output_padding: PerAxis,
        }

        impl $transposed {
            /// A layer with these weights.
            #[track_caller]
            pub fn from_weights(weight: Tensor, bias: Option<Tensor>, options: Conv) -> Result<Self> {
                let outputs = |shape: &[Size]| shape[1] * options.group_count();
                check_weights(stringify!($transposed), &weight, 2 + $axes, bias.as_ref(), outputs)?;
                Ok(Self { weight, bias, options, output_padding: 0.into() })
            }

            /// A layer from `inputs` channels to `outputs`, with random weights and a bias.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, kernel: impl Into<PerAxis>, options: Conv) -> Result<Self> {
                building(stringify!($transposed), || {
                    let kernel = kernel.into().for_axes($axes)?;
                    let (weight, bias) = initial([inputs, outputs], outputs, &kernel, &options)?;
                    Ok(Self { weight, bias, options, output_padding: 0.into() })
                })
            }

            /// Sets the padding added to the output's size. It must be below the stride, and is 0
            /// by default.
            #[must_use]
            pub fn output_padding(self, padding: impl Into<PerAxis>) -> Self {
                Self { output_padding: padding.into(), ..self }
            }

            /// Drops the bias, which a following batch norm would cancel.
            #[must_use]
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }

            /// Replaces the padding with that which makes each size of the output the input's
            /// times the stride, plus any output padding.
            #[track_caller]
            pub fn same_padding(self) -> Result<Self> {
                let options = building(stringify!($transposed), || same_padding(&self.options, &self.weight, true))?;
                Ok(Self { options, ..self })
            }
        }

        impl Weighted for $transposed {
            type Options = (Conv, PerAxis);

            fn into_parts(self) -> Result<(Tensor, Option<Tensor>, Self::Options)> {
                Ok((self.weight, self.bias, (self.options, self.output_padding)))
            }

            fn from_parts(weight: Tensor, bias: Option<Tensor>, (options, padding): Self::Options) -> Result<Self> {
                Ok(Self::from_weights(weight, bias, options)?.output_padding(padding))
            }
        }

        impl Layer for $transposed {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                scoped(self, || {
                    let y = ops::conv_transpose(x, &self.weight, &self.options, self.output_padding.clone())?;
                    let shape = [&y.dims()[1..2], &[1.into(); $axes]].concat();
                    match &self.bias {
                        Some(bias) => y + bias.reshape(&shape),
                        None => Ok(y),
                    }
                })
            }
        }
    )*};
}

layers! {
    Conv1d ConvTranspose1d 1 "length",
    Conv2d ConvTranspose2d 2 "height, width",
    Conv3d ConvTranspose3d 3 "depth, height, width",
}
