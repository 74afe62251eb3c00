//! Low-rank adaptation (Hu and others, 2021): fine-tuning a model by training a small product of two
//! matrices beside some of its [`Linear`] layers.
//!
//! An *adapter* makes its layer compute `x Wᵀ + bias + (alpha / rank) × dropout(x) Aᵀ Bᵀ`. The
//! defaults, the initial values and the names `lora_A.weight` and `lora_B.weight` are those of
//! Hugging Face's peft. The model keeps its type, and its own tensors keep their paths.
//!
//! ```
//! use overdub::lora::{self, Lora};
//! use overdub::nn::TransformerBlock;
//! use overdub::optim::AdamW;
//! use overdub::prelude::*;
//!
//! let (base, x) = (TransformerBlock::new(32, 4, 64)?, Tensor::ones([1, 5, 32], DType::F32)?);
//! let mut tuned = Lora::new().rank(2).add_to(&base, ["linear*"])?;
//! assert_eq!(tuned.summary()?.parameters(), 2 * 2 * (32 + 64));
//!
//! let gradients = grad(&tuned, |model| model.forward(&x)?.max(..))?;
//! AdamW::new(1e-3).step(&mut tuned, &gradients)?;
//! let merged: TransformerBlock = lora::merge(&tuned)?;
//! assert!((merged.forward(&x)? - tuned.forward(&x))?.norm(..)?.item::<f32>()? < 1e-4);
//! # Ok::<(), overdub::Error>(())
//! ```

use std::collections::BTreeMap;
use std::path::Path;

use overdub_core::adapt::{self, Walk, is_inside};
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Error, ErrorKind, Frozen, Result, Tensor, ensure, ops};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{self, Destination, Reader};
use crate::layers::{Dropout, Linear};
use crate::{Layer, init};

/// The patterns that name every adapter's two matrices.
const ADAPTERS: [&str; 2] = ["*lora_A.weight", "*lora_B.weight"];

/// The note in which a file keeps each adapter's options, as JSON, by the path of its layer.
const NOTE: &str = "lora";

/// The options of new adapters. By default the rank and alpha are both 8, and there is no dropout.
#[derive(Clone, Copy, Debug, PartialEq, Adapt)]
#[adapt(crate = "overdub_core")]
#[must_use]
pub struct Lora {
    rank: usize,
    alpha: f64,
    dropout: f64,
}

/// [`Lora`] as a file holds it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    rank: usize,
    alpha: f64,
    dropout: f64,
}

impl Default for Lora {
    fn default() -> Self {
        Self::new()
    }
}

impl Lora {
    /// The default options.
    pub fn new() -> Self {
        Self { rank: 8, alpha: 8.0, dropout: 0.0 }
    }

    /// Sets the rank of the change that an adapter makes to its layer's weight.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    /// Sets alpha. An adapter's result is multiplied by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Sets the probability that an input of an adapter is dropped in training.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Returns `model` with an adapter on each [`Linear`] at or inside these field paths, and with
    /// everything else frozen. A `*` in a path stands for any text, as in `"*.q_proj"`. A path that
    /// has no such layer is an error.
    ///
    /// New adapters change no result until they are trained. They act in the layer's `forward`, so
    /// code that reads its `weight` directly bypasses them.
    #[track_caller]
    pub fn add_to<M: Adapt>(
        &self,
        model: &M,
        paths: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Frozen<M>> {
        let patterns = Vec::from_iter(paths.into_iter().map(|path| path.as_ref().to_owned()));
        function("lora", &[], || {
            ensure!(!patterns.is_empty(), Invalid, "give the path of at least one linear layer");
            let mut unmatched = patterns.clone();
            let adapted = edit_linears(model, |path, layer| {
                if patterns.iter().any(|pattern| is_inside(path, pattern)) {
                    unmatched.retain(|pattern| !is_inside(path, pattern));
                    self.attach(path, layer, |shape| init::default(&shape, shape[1] as f64))?;
                }
                Ok(())
            })?;
            ensure!(
                unmatched.is_empty(),
                Invalid,
                "there is no linear layer at `{}`",
                unmatched[0]
            );
            freeze_the_rest(adapted, Vec::new())
        })
    }

    /// Gives `layer` an adapter whose `B` is zeros. `initial` makes its `A`, given the shape.
    fn attach(
        self,
        path: &str,
        layer: &mut Linear,
        initial: fn([usize; 2]) -> Result<Tensor>,
    ) -> Result<()> {
        let Self { rank, alpha, dropout } = self;
        ensure!(rank > 0, Invalid, "the rank must be at least 1");
        ensure!(alpha.is_finite(), Invalid, "alpha can't be {alpha}");
        ensure!((0.0..=1.0).contains(&dropout), Invalid, "the dropout can't be {dropout}");
        ensure!(
            layer.adapter.is_none(),
            Invalid,
            "`{path}` already has an adapter; merge that first"
        );

        let weight = &layer.weight;
        // As in peft, the adapters of 16-bit weights are `f32`.
        let dtype = if weight.dtype().is_half() { DType::F32 } else { weight.dtype() };
        let down = initial([rank, weight.size(1)?])?.cast(dtype)?.to(weight.device())?;
        let up = Tensor::zeros([weight.size(0)?, rank], dtype)?.to(weight.device())?;
        layer.adapter = Some(Box::new(Adapter { down, up, options: self }));
        Ok(())
    }

    fn scale(self) -> f64 {
        self.alpha / self.rank as f64
    }
}

/// The low-rank branch of a [`Linear`].
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// `A`, of `[rank, inputs]`.
    down: Tensor,
    /// `B`, of `[outputs, rank]`.
    up: Tensor,
    options: Lora,
}

impl Adapt for Adapter {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        Ok(Self {
            down: walk.field(&"lora_A.weight", &self.down)?,
            up: walk.field(&"lora_B.weight", &self.up)?,
            options: walk.inner(&self.options)?,
        })
    }
}

impl Adapter {
    /// Adds the adapter's result for `x` to the layer's own result, `y`.
    pub(crate) fn adjust(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        let kept = Dropout(self.options.dropout).forward(&x.cast(self.down.dtype())?)?;
        // Scaling the narrow intermediate result is cheaper than scaling the output.
        let narrow = (ops::linear(&kept, &self.down, None)? * self.options.scale())?;
        y + ops::linear(&narrow, &self.up, None)?.cast(y.dtype())
    }

    /// Returns the one weight that does the work of the layer's `weight` and of this adapter.
    pub(crate) fn merged_into(&self, weight: &Tensor) -> Result<Tensor> {
        let change = (self.up.promoted()?.matmul(&self.down.promoted()?)? * self.options.scale())?;
        (weight.promoted()? + change)?.cast(weight.dtype())
    }
}

/// Returns the model with each adapter added into its layer's weight, and unfrozen. It then runs as
/// fast as the model did before it had adapters.
#[track_caller]
pub fn merge<M: Adapt>(model: &Frozen<M>) -> Result<M> {
    function("lora::merge", &[], || {
        options_by_layer(model)?;
        Ok(edit_linears(model, |_, layer| layer.merge_adapter())?.into_inner())
    })
}

/// Writes a safetensors file with only what is trained: the adapters, their options, and any other
/// part that isn't frozen.
pub fn save(path: impl Destination, model: &impl Adapt) -> Result<()> {
    let options = serde_json::json!(options_by_layer(model)?).to_string();
    let notes = BTreeMap::from([(NOTE.to_owned(), options)]);
    checkpoint::save_with_notes(path, &model.parameters()?, &notes)
}

/// Returns `base` with the adapters of a file that [`save`] wrote, ready to run, to train further
/// or to [`merge`]. It is an error if the file names a layer that `base` lacks, or has other shapes.
pub fn load<M: Adapt>(path: impl AsRef<Path>, base: &M) -> Result<Frozen<M>> {
    let reader = Reader::open(&path)?;
    let blank = with_blank_adapters(&reader, base).map_err(|error| error.in_file(&path))?;
    reader.load_parameters(&blank)
}

/// Returns `base` with the adapters that a file describes, and with only that file's tensors unfrozen.
fn with_blank_adapters<M: Adapt>(reader: &Reader, base: &M) -> Result<Frozen<M>> {
    let malformed = |message: String| Error::new(ErrorKind::Format, message);
    let note = reader.notes().get(NOTE).ok_or_else(|| {
        malformed("it lacks its adapters' options; use `Lora::add_to` and `load_parameters`".into())
    })?;
    let mut remaining: BTreeMap<String, Stored> = serde_json::from_str(note)
        .map_err(|error| malformed(format!("its adapters' options are damaged: {error}")))?;
    let adapted = edit_linears(base, |path, layer| match remaining.remove(path) {
        // Zeros take no memory, so a false rank costs nothing before the shapes are checked.
        Some(Stored { rank, alpha, dropout }) => {
            Lora { rank, alpha, dropout }
                .attach(path, layer, |shape| Tensor::zeros(shape, DType::F32))
        }
        None => Ok(()),
    })?;
    if let Some(path) = remaining.keys().next() {
        return Err(malformed(format!("it adapts `{path}`, where the model has no linear layer")));
    }
    let also_trained = base.tensors()?.into_keys().filter(|path| reader.shape(path).is_some());
    freeze_the_rest(adapted, also_trained.collect())
}

/// Returns a copy of `model` after `edit` has seen each linear layer and its path.
fn edit_linears<M: Adapt>(
    model: &M,
    mut edit: impl FnMut(&str, &mut Linear) -> Result<()>,
) -> Result<M> {
    adapt::edit_parts(model, |path, part| {
        part.downcast_mut().map_or(Ok(()), |layer| edit(path, layer))
    })
}

/// Returns each adapter's options, by the path of its layer. It is an error if there are none.
fn options_by_layer(model: &impl Adapt) -> Result<BTreeMap<String, Stored>> {
    let mut found = BTreeMap::new();
    edit_linears(model, |path, layer| {
        if let Some(adapter) = &layer.adapter {
            let Lora { rank, alpha, dropout } = adapter.options;
            found.insert(path.to_owned(), Stored { rank, alpha, dropout });
        }
        Ok(())
    })?;
    ensure!(!found.is_empty(), Invalid, "the model has no adapters");
    Ok(found)
}

/// Freezes everything but the adapters and the tensors at the paths `also_trained`.
fn freeze_the_rest<M: Adapt>(model: M, mut also_trained: Vec<String>) -> Result<Frozen<M>> {
    also_trained.extend(ADAPTERS.map(String::from));
    let model = Frozen::except(model, also_trained)?;
    let trained = model.parameters()?;
    for path in model.tensors()?.keys() {
        ensure!(
            trained.contains_key(path) || !is_inside(path, ADAPTERS[0]),
            Invalid,
            "`{path}` would never be trained, as it is in a `Frozen`; unfreeze that with `into_inner`"
        );
    }
    Ok(model)
}
