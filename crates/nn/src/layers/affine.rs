//! Layers that apply a weight to features.

use overdub_core::adapt::Walk;
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Result, Tensor, ensure, ops};

use super::check_weights;
use crate::layer::scoped;
use crate::lora::Adapter;
use crate::{Layer, init};

/// `x × weightᵀ + bias`, over the last axis. [`lora`](crate::lora) can give it a low-rank adapter.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
    pub(crate) adapter: Option<Box<Adapter>>,
}

impl Adapt for Linear {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        walk.named("Linear");
        let rebuilt = Self {
            weight: walk.field(&"weight", &self.weight)?,
            bias: walk.field(&"bias", &self.bias)?,
            adapter: self.adapter.rebuild(walk)?,
        };
        walk.editable(rebuilt)
    }
}

impl Linear {
    /// A layer with these weights.
    #[track_caller]
    pub fn from_weights(weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        check_weights("Linear", &weight, 2, bias.as_ref(), |shape| shape[0])?;
        Ok(Self { weight, bias, adapter: None })
    }

    /// A layer with random weights and a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Result<Self> {
        let weight = init::default(&[outputs, inputs], inputs as f64)?;
        Ok(Self { weight, bias: Some(init::default(&[outputs], inputs as f64)?), adapter: None })
    }

    /// Drops the bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Adds any adapter into the weight, and removes it.
    pub(crate) fn merge_adapter(&mut self) -> Result<()> {
        if let Some(adapter) = self.adapter.take() {
            self.weight = adapter.merged_into(&self.weight)?;
        }
        Ok(())
    }
}

impl Layer for Linear {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scoped(self, || {
            let y = ops::linear(x, &self.weight, self.bias.as_ref())?;
            match &self.adapter {
                Some(adapter) => adapter.adjust(x, &y),
                None => Ok(y),
            }
        })
    }
}

/// `x × weight + bias`, element by element over as many last axes as the weight has.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
#[non_exhaustive]
pub struct Scale {
    /// The factor of each feature.
    pub weight: Tensor,
    /// The shift of each feature.
    pub bias: Option<Tensor>,
}

impl Scale {
    /// A layer that starts as the identity. A size of 1 shares one factor along that axis, so
    /// `[channels, 1, 1]` scales the channels of images.
    #[track_caller]
    pub fn new(shape: impl AsRef<[usize]>) -> Result<Self> {
        let weight = Tensor::ones(shape.as_ref(), DType::F32)?;
        Ok(Self { bias: Some(weight.full_like(0)?), weight })
    }

    /// Drops the bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

impl Layer for Scale {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let body = || {
            let scaled = (x * self.weight.broadcast_to(x.dims()))?;
            match &self.bias {
                Some(bias) => scaled + bias.broadcast_to(x.dims()),
                None => Ok(scaled),
            }
        };
        scoped(self, || function("scale", &[x, &self.weight], body))
    }
}

/// Computes `aᵀ × weight[k] × b + bias[k]` for each output `k`, over the last axes. As a [`Layer`],
/// it uses its one input as both `a` and `b`.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
#[non_exhaustive]
pub struct Bilinear {
    /// `[outputs, first inputs, second inputs]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
}

impl Bilinear {
    /// A layer with these weights.
    #[track_caller]
    pub fn from_weights(weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        check_weights("Bilinear", &weight, 3, bias.as_ref(), |shape| shape[0])?;
        Ok(Self { weight, bias })
    }

    /// A layer with random weights and a bias.
    #[track_caller]
    pub fn new([first, second]: [usize; 2], outputs: usize) -> Result<Self> {
        let weight = init::default(&[outputs, first, second], first as f64)?;
        Ok(Self { weight, bias: Some(init::default(&[outputs], first as f64)?) })
    }

    /// Applies the layer to two inputs whose leading axes are the same.
    #[track_caller]
    pub fn combine(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let body = || {
            let leading = &a.dims()[..a.rank().saturating_sub(1)];
            let fits =
                |x: &Tensor, axis| Ok(x.dims() == [leading, &[self.weight.dim(axis)?]].concat());
            let both: Result<bool> = fits(a, 1).and_then(|first| Ok(first && fits(b, 2)?));
            ensure!(
                both?,
                Invalid,
                "the inputs need the same leading axes, and then the weight's last two"
            );
            let product = ops::einsum("...i,oij,...j->...o", [a, &self.weight, b])?;
            match &self.bias {
                Some(bias) => product + bias,
                None => Ok(product),
            }
        };
        scoped(self, || function("bilinear", &[a, b, &self.weight], body))
    }
}

impl Layer for Bilinear {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.combine(x, x)
    }
}

/// A table of vectors. It takes integers of any shape, and adds an axis of features.
///
/// To train a large one in time that follows the rows used, see [`SparseAdam`](crate::optim::SparseAdam).
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
pub struct Embedding {
    /// `[entries, features]`.
    pub weight: Tensor,
    padding: Option<i64>,
}

impl Embedding {
    /// A layer with this table.
    #[track_caller]
    pub fn from_weights(weight: Tensor) -> Result<Self> {
        check_weights("Embedding", &weight, 2, None, |shape| shape[0])?;
        Ok(Self { weight, padding: None })
    }

    /// Creates a table of values drawn from the standard normal distribution.
    #[track_caller]
    pub fn new(entries: usize, features: usize) -> Result<Self> {
        Ok(Self { weight: init::normal([entries, features], 1.0)?, padding: None })
    }

    /// Zeroes one entry, and gives it no gradient.
    #[track_caller]
    pub fn padding(self, entry: usize) -> Result<Self> {
        Ok(Self {
            weight: self.weight.with_slice(0, entry..=entry, 0)?,
            padding: Some(entry as i64),
        })
    }
}

impl Layer for Embedding {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let body = || {
            let rows = self.weight.index_select(0, x)?;
            let Some(padding) = self.padding else { return Ok(rows) };
            x.cast(DType::I64)?.ne(padding)?.unsqueeze(-1)?.select(&rows, rows.stop_gradient())
        };
        scoped(self, || function("embedding", &[x, &self.weight], body))
    }
}

/// [`Tensor::prelu`], with slopes that are learnt.
#[derive(Clone, Debug, Adapt)]
#[adapt(crate = "overdub_core")]
#[non_exhaustive]
pub struct Prelu {
    /// One slope for each channel, or one for all.
    pub weight: Tensor,
}

impl Prelu {
    /// A layer with these slopes.
    #[track_caller]
    pub fn from_weights(weight: Tensor) -> Result<Self> {
        check_weights("Prelu", &weight, 1, None, |shape| shape[0])?;
        Ok(Self { weight })
    }

    /// A layer whose slopes start at 0.25.
    #[track_caller]
    pub fn new(slopes: usize) -> Result<Self> {
        Ok(Self { weight: Tensor::full([slopes], 0.25, DType::F32)? })
    }
}

impl Layer for Prelu {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scoped(self, || x.prelu(&self.weight))
    }
}
