//! Layers without parameters, for use in a container.

use overdub_core::op::function;
use overdub_core::ops::{self, PerAxis, Pool, Resize};
use overdub_core::{Adapt, Result, Tensor, ensure, is_training};

use crate::Layer;
use crate::layer::scoped;

macro_rules! layers {
    ($($(#[$doc:meta])* $name:ident $(($($setting:ty),+))?: |$layer:pat_param, $x:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Adapt)]
        #[adapt(crate = "overdub_core")]
        pub struct $name $(($(pub $setting),+))?;

        impl Layer for $name {
            #[track_caller]
            fn forward(&self, $x: &Tensor) -> Result<Tensor> {
                let $layer = self;
                scoped(self, || $body)
            }
        }
    )*};
}

layers! {
    /// [`Tensor::relu`].
    Relu: |_, x| x.relu();
    /// Merges every axis after the batch into one.
    Flatten: |_, x| x.flatten(1);
    /// [`ops::max_pool`].
    MaxPool(Pool): |MaxPool(options), x| ops::max_pool(x, options);
    /// [`ops::avg_pool`].
    AvgPool(Pool): |AvgPool(options), x| ops::avg_pool(x, options);
    /// [`ops::adaptive_max_pool`] to this size.
    AdaptiveMaxPool(PerAxis): |AdaptiveMaxPool(size), x| ops::adaptive_max_pool(x, size.clone());
    /// [`ops::adaptive_avg_pool`] to this size.
    AdaptiveAvgPool(PerAxis): |AdaptiveAvgPool(size), x| ops::adaptive_avg_pool(x, size.clone());
    /// [`ops::pixel_shuffle`] by this factor.
    PixelShuffle(PerAxis): |PixelShuffle(factor), x| ops::pixel_shuffle(x, factor.clone());
    /// [`ops::resize`] by this whole factor, as in `Upsample(2.into(), Resize::nearest())`.
    Upsample(PerAxis, Resize): |Upsample(factor, method), x| function("upsample", &[x], || upsample(x, factor, *method));
    /// Applies [`ops::dropout`] with this probability in training, and is the identity otherwise.
    Dropout(f64): |&Dropout(chance), x| if is_training() && chance != 0.0 { ops::dropout(x, chance) } else { Ok(x.clone()) };
    /// [`Dropout`] of whole channels of `[batch, channels, …]`.
    ChannelDropout(f64): |&ChannelDropout(chance), x| {
        let shape = [&[x.dim(0)?, x.dim(1)?][..], &vec![1.into(); x.rank() - 2]].concat();
        let ones = Tensor::ones(shape, x.dtype())?.to(x.device())?;
        x * Dropout(chance).forward(&ones)
    };
    /// The dropout for networks of SELUs, which keeps a mean of 0 and a variance of 1 (Klambauer and others, 2017).
    AlphaDropout(f64): |&AlphaDropout(chance), x| if is_training() && chance != 0.0 { alpha_dropout(x, chance) } else { Ok(x.clone()) };
}

fn upsample(x: &Tensor, factor: &PerAxis, method: Resize) -> Result<Tensor> {
    let is_for_signals = factor.for_axes(2).is_err();
    ensure!(
        x.rank() > 3 || is_for_signals,
        Invalid,
        "a picture needs a batch axis, and signals take the factor as an array"
    );
    let factors = factor.for_axes(x.rank().saturating_sub(2))?;
    let sizes = (2..x.rank()).zip(factors).map(|(axis, by)| Ok(x.size(axis)?.saturating_mul(by)));
    ops::resize(x, &sizes.collect::<Result<Vec<_>>>()?[..], method)
}

fn alpha_dropout(x: &Tensor, chance: f64) -> Result<Tensor> {
    /// The limit of SELU at -∞, which a dropped element is set to.
    const SATURATED: f64 = -1.758_099_340_847_376_6;
    let is_kept = ops::dropout(&x.full_like(1)?, chance)?.ne(0)?;
    // The moments after dropping, if they were 0 and 1 before.
    let mean = chance * SATURATED;
    let variance = (1.0 - chance) * (1.0 + chance * SATURATED * SATURATED);
    let scale = if chance < 1.0 { variance.sqrt().recip() } else { 0.0 };
    (is_kept.select(x, SATURATED)? - mean)? * scale
}

/// Any function without parameters, such as `Apply(Tensor::gelu)` or `Apply(|x| x.leaky_relu(0.2))`.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Apply(#[adapt(skip)] pub fn(&Tensor) -> Result<Tensor>);

impl Layer for Apply {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scoped(self, || self.0(x))
    }
}
