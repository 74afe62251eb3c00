//! A chain of layers.

use overdub_core::context::region;
use overdub_core::{Adapt, Result, Tensor};

use crate::Layer;
use crate::layer::container;

/// Layers applied one after another. Each one's position is its name in paths and errors.
///
/// ```
/// use overdub::nn::{Linear, Relu, Sequential};
/// use overdub::prelude::*;
///
/// let net = Sequential::new().then(Linear::new(8, 4)?).then(Relu).then(Linear::new(4, 2)?);
/// assert!(net.tensors()?.keys().eq(["0.bias", "0.weight", "2.bias", "2.weight"]));
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Default, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Sequential(Vec<Box<dyn Layer>>);

impl Sequential {
    /// An empty chain, which returns its input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer at the end.
    #[must_use]
    pub fn then(mut self, layer: impl Layer) -> Self {
        self.0.push(Box::new(layer));
        self
    }
}

impl<L: Layer> FromIterator<L> for Sequential {
    fn from_iter<I: IntoIterator<Item = L>>(layers: I) -> Self {
        layers.into_iter().fold(Self::new(), Self::then)
    }
}

impl Layer for Sequential {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let step =
            |x: Tensor, (index, layer): (usize, &dyn Layer)| region(index, || layer.forward(&x));
        container(self, || self.0.iter().map(Box::as_ref).enumerate().try_fold(x.clone(), step))
    }
}

impl std::fmt::Debug for Sequential {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Sequential({} layers)", self.0.len())
    }
}
