//! Layers that are made of other layers.

use overdub_core::adapt::Walk;
use overdub_core::context::region;
use overdub_core::op::function;
use overdub_core::{Adapt, Result, Tensor, ensure, evaluating, ops};

use crate::Layer;
use crate::layer::{container, scoped};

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

    /// Replaces the layer at `index`, and returns the old one.
    pub fn replace(&mut self, index: usize, layer: impl Layer) -> Result<Box<dyn Layer>> {
        let count = self.0.len();
        ensure!(index < count, Index, "there is no layer {index} among {count}");
        Ok(std::mem::replace(&mut self.0[index], Box::new(layer)))
    }
}

/// The layers are a `Vec`, so they can be indexed, inserted, removed and cut off:
///
/// ```
/// use overdub::nn::{Linear, Relu, Sequential};
///
/// let mut net = Sequential::new().then(Linear::new(8, 4)?).then(Relu).then(Linear::new(4, 2)?);
/// assert_eq!(net[0].downcast_ref::<Linear>().unwrap().weight.shape(), [4, 8]);
/// net.replace(2, Linear::new(4, 10)?)?;
/// net.truncate(2);
/// # Ok::<(), overdub::Error>(())
/// ```
impl std::ops::Deref for Sequential {
    type Target = Vec<Box<dyn Layer>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl std::ops::DerefMut for Sequential {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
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

/// How the results of several branches become one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Merge {
    Sum,
    Max,
    Concat(isize),
}

impl Merge {
    fn apply(self, results: &[Tensor]) -> Result<Tensor> {
        let name = match self {
            Self::Sum => "sum",
            Self::Max => "max",
            Self::Concat(axis) => return ops::concat(results, axis),
        };
        function(name, &Vec::from_iter(results), || {
            let agree =
                !results.is_empty() && results.iter().all(|y| y.dims() == results[0].dims());
            ensure!(agree, Invalid, "there must be branches, with results of one shape");
            let combine = |a: Tensor, b| if self == Self::Max { a.maximum(b) } else { a + b };
            results[1..].iter().try_fold(results[0].clone(), combine)
        })
    }
}

/// Layers that all take the same input. Each one's position is its name in paths and errors.
#[derive(Clone, Debug)]
pub struct Parallel {
    branches: Sequential,
    merge: Merge,
}

impl Adapt for Parallel {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        walk.named("Parallel");
        walk.setting(&self.merge);
        Ok(Self { branches: walk.inner(&self.branches)?, ..*self })
    }
}

impl Parallel {
    /// Branches whose results are added up.
    pub fn sum() -> Self {
        Self { branches: Sequential::new(), merge: Merge::Sum }
    }

    /// Branches whose largest result is taken, element by element: a maxout layer (Goodfellow and
    /// others, 2013).
    pub fn max() -> Self {
        Self { branches: Sequential::new(), merge: Merge::Max }
    }

    /// Branches whose results are joined along an axis.
    pub fn concat(axis: isize) -> Self {
        Self { branches: Sequential::new(), merge: Merge::Concat(axis) }
    }

    /// Adds a branch.
    #[must_use]
    pub fn and(self, layer: impl Layer) -> Self {
        Self { branches: self.branches.then(layer), ..self }
    }
}

impl Layer for Parallel {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Self { branches: Sequential(layers), merge } = self;
        let branch = |(index, layer): (usize, &dyn Layer)| region(index, || layer.forward(x));
        let results: Result<Vec<_>> =
            container(self, || layers.iter().map(Box::as_ref).enumerate().map(branch).collect());
        scoped(self, || merge.apply(&results?))
    }
}

/// A chain of layers that takes one more input at each layer, as Flux's layer of this name does.
///
/// The first layer takes the first input. Each later one takes `connection(y, x)`, where `y` is the
/// result of the layer before it and `x` is its own input.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct PairwiseFusion {
    /// The layers.
    pub layers: Sequential,
    #[adapt(skip)]
    connection: fn(&Tensor, &Tensor) -> Result<Tensor>,
}

impl PairwiseFusion {
    /// A chain of these layers, with a connection such as `|y, x| y + x`.
    pub fn new(layers: Sequential, connection: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Self {
        Self { layers, connection }
    }

    /// Returns the result of every layer, given an input for each.
    #[track_caller]
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let count = self.layers.len();
        function("PairwiseFusion", &Vec::from_iter(inputs), || {
            ensure!(inputs.len() == count, Invalid, "each of its {count} layers needs one input");
            Ok(())
        })?;
        container(self, || {
            let mut results = Vec::new();
            for (index, (layer, x)) in self.layers.iter().zip(inputs).enumerate() {
                let fused = match results.last() {
                    Some(y) => (self.connection)(y, x)?,
                    None => x.clone(),
                };
                results.push(region(index, || layer.as_ref().forward(&fused))?);
            }
            Ok(results)
        })
    }
}

/// A layer with a skip connection from its input.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Skip<L> {
    /// The layer.
    pub layer: L,
    #[adapt(skip)]
    merge: Merge,
}

impl<L> Skip<L> {
    /// `x + layer(x)`.
    pub fn sum(layer: L) -> Self {
        Self { layer, merge: Merge::Sum }
    }

    /// `x` and then `layer(x)`, joined along an axis.
    pub fn concat(layer: L, axis: isize) -> Self {
        Self { layer, merge: Merge::Concat(axis) }
    }
}

impl<L: Layer + Adapt + Clone> Layer for Skip<L> {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = container(self, || self.layer.forward(x))?;
        scoped(self, || self.merge.apply(&[x.clone(), y]))
    }
}

/// A layer that [evaluates](evaluating) even inside `training`, such as a teacher or a perceptual loss.
///
/// Gradients pass through it, and its parameters are still trained unless it is [`Frozen`](overdub_core::Frozen) too.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Evaluating<L>(pub L);

impl<L: Layer + Adapt + Clone> Layer for Evaluating<L> {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        container(self, || evaluating(|| self.0.forward(x)))
    }
}
