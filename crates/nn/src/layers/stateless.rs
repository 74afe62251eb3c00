//! Layers without parameters, for use in a container.

use overdub_core::ops::{self, Pool};
use overdub_core::{Adapt, Result, Tensor, is_training};

use crate::Layer;
use crate::layer::scoped;

macro_rules! layers {
    ($($(#[$doc:meta])* $name:ident $(($setting:ty))?: |$layer:pat_param, $x:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Adapt)]
        #[adapt(crate = "overdub_core")]
        pub struct $name $((pub $setting))?;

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
    /// Applies [`ops::dropout`] with this probability in training, and is the identity otherwise.
    Dropout(f64): |&Dropout(chance), x| if is_training() && chance != 0.0 { ops::dropout(x, chance) } else { Ok(x.clone()) };
    /// [`Dropout`] of whole channels of `[batch, channels, …]`.
    ChannelDropout(f64): |&ChannelDropout(chance), x| {
        let shape = [&[x.dim(0)?, x.dim(1)?][..], &vec![1.into(); x.rank() - 2]].concat();
        let ones = Tensor::ones(shape, x.dtype())?.to(x.device())?;
        x * Dropout(chance).forward(&ones)
    };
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
