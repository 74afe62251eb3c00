//! Weight normalisation, which trains a weight's length and its direction separately.

use overdub_core::op::function;
use overdub_core::{Adapt, Keep, Result, Tensor, ensure};

use super::{Linear, building};
use crate::Layer;
use crate::layer::scoped;

/// A layer that is a weight, a bias and some options. [`Linear`] and the convolutions are.
pub trait Weighted: Layer + Sized {
    /// Everything but the weight and the bias.
    type Options: Adapt + Clone + std::fmt::Debug + Send + Sync;

    /// Returns the weight, the bias and the options.
    fn into_parts(self) -> Result<(Tensor, Option<Tensor>, Self::Options)>;

    /// Makes a layer from what [`into_parts`](Self::into_parts) returns.
    fn from_parts(weight: Tensor, bias: Option<Tensor>, options: Self::Options) -> Result<Self>;
}

impl Weighted for Linear {
    type Options = ();

    fn into_parts(mut self) -> Result<(Tensor, Option<Tensor>, ())> {
        self.merge_adapter()?;
        Ok((self.weight, self.bias, ()))
    }

    fn from_parts(weight: Tensor, bias: Option<Tensor>, (): ()) -> Result<Self> {
        Self::from_weights(weight, bias)
    }
}

/// A layer whose weight is `g × v / ‖v‖` (Salimans and Kingma, 2016), with the names that PyTorch's
/// `nn.utils.weight_norm` gives.
///
/// ```
/// use overdub::nn::{Linear, WeightNorm};
/// use overdub::prelude::*;
///
/// let layer = WeightNorm::new(Linear::new(4, 3)?, 0)?;
/// assert_eq!(layer.weight_g.shape(), [3, 1]);
/// assert_eq!(layer.forward(&Tensor::ones([2, 4], DType::F32)?)?.shape(), [2, 3]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct WeightNorm<L: Weighted> {
    /// The length of each slice along the chosen axis. Its other axes have a size of 1.
    pub weight_g: Tensor,
    /// The direction, which has the shape of the layer's weight.
    pub weight_v: Tensor,
    /// The layer's bias.
    pub bias: Option<Tensor>,
    axis: usize,
    options: L::Options,
}

impl<L: Weighted> WeightNorm<L> {
    /// Gives each slice of the weight along `axis` a length of its own. PyTorch's default axis is 0.
    /// The result starts as the same function as `layer`.
    #[track_caller]
    pub fn new(layer: L, axis: usize) -> Result<Self> {
        building("WeightNorm", || {
            let (weight_v, bias, options) = layer.into_parts()?;
            Ok(Self { weight_g: lengths(&weight_v, axis)?, weight_v, bias, axis, options })
        })
    }

    /// Returns the plain layer with the current weight, which is quicker for inference.
    #[track_caller]
    pub fn plain(&self) -> Result<L> {
        function("weight_norm", &[&self.weight_v, &self.weight_g], || {
            let direction = self.weight_v.promoted()?;
            let factors = (self.weight_g.promoted()? / lengths(&direction, self.axis))?;
            let weight = (direction * factors)?.cast(self.weight_v.dtype())?;
            L::from_parts(weight, self.bias.clone(), self.options.clone())
        })
    }
}

fn lengths(weight: &Tensor, axis: usize) -> Result<Tensor> {
    ensure!(axis < weight.rank(), Index, "a weight of {:?} has no axis {axis}", weight.dims());
    weight.norm(Keep(Vec::from_iter((0..weight.rank()).filter(|&other| other != axis))))
}

impl<L: Weighted + Clone> Layer for WeightNorm<L> {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scoped(self, || self.plain()?.forward(x))
    }
}
