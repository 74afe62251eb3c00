//! Everything that a training run needs to go on, in one file.

use std::collections::BTreeMap;
use std::path::Path;

use overdub_core::random::Generator;
use overdub_core::{Adapt, Result};
use serde::{Deserialize, Serialize};

use super::entry::malformed;
use super::{Destination, Reader, save_with_notes};
use crate::optim::rules::Rule;
use crate::optim::{MixedPrecision, Optimizer};

/// What the names of the optimiser's tensors start with.
pub(super) const PREFIX: &str = "optimizer/";
const NOTE: &str = "run";

/// A model, its optimiser with the schedule, the position in the data, and the random numbers.
///
/// A run that is saved and resumed gives the same bits as one that never stopped. Its file also loads
/// as the model alone.
///
/// ```
/// use overdub::checkpoint::Run;
/// use overdub::data::Loader;
/// use overdub::prelude::*;
/// use overdub::{nn, optim};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.safetensors");
/// let loader = Loader::new(Tensor::ones([64, 4], DType::F32)?, 8)?.shuffle(1);
/// let mut run = Run::new(nn::Linear::new(4, 1)?, optim::Adam::new(0.01), 1);
/// if path.exists() {
///     run.resume(&path)?;
/// }
/// for batch in loader.batches(run.position..20) {
///     let loss = |model: &nn::Linear| model.forward(&batch?)?.square()?.mean(..);
///     let gradients = run.generator.scope(|| training(|| grad(&run.model, loss)))?;
///     run.optimizer.step(&mut run.model, &gradients)?;
///     run.position += 1;
///     run.save(&path)?;
/// }
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Run<M, R> {
    /// The model.
    pub model: M,
    /// The optimiser.
    pub optimizer: Optimizer<R>,
    /// The position of the next batch in a [`Loader`](crate::data::Loader).
    pub position: u64,
    /// The random generator for dropout to draw from.
    pub generator: Generator,
    /// The loss scale, if the run has one.
    pub precision: Option<MixedPrecision>,
    /// Your own text notes, by name. The name `run` is reserved.
    pub notes: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Counters {
    position: u64,
    seed: u64,
    drawn: u64,
    loss_scale: Option<(i32, u64)>,
}

impl<M: Adapt, R: Rule> Run<M, R> {
    /// A run at its start.
    pub fn new(model: M, optimizer: Optimizer<R>, seed: u64) -> Self {
        Self {
            model,
            optimizer,
            position: 0,
            generator: Generator::new(seed),
            precision: None,
            notes: BTreeMap::new(),
        }
    }

    /// Writes the run to one safetensors file. If the write fails or the process is killed, any
    /// existing file stays intact.
    pub fn save(&self, path: impl Destination) -> Result<()> {
        let (output, mut tensors) = (path.output()?, self.model.tensors()?);
        if self.notes.contains_key(NOTE) || tensors.keys().any(|name| name.starts_with(PREFIX)) {
            return Err(malformed(format!("the names `{NOTE}` and `{PREFIX}…` are the run's own"))
                .in_file(output.path()));
        }
        tensors.extend(
            self.optimizer.state()?.into_iter().map(|(name, x)| (format!("{PREFIX}{name}"), x)),
        );
        let counters = Counters {
            position: self.position,
            seed: self.generator.seed(),
            drawn: self.generator.position(),
            loss_scale: self.precision.as_ref().map(MixedPrecision::stored).transpose()?,
        };
        let mut notes = self.notes.clone();
        notes.insert(NOTE.to_owned(), serde_json::to_string(&counters).map_err(malformed)?);
        save_with_notes(&output, &tensors, &notes)
    }

    /// Restores the run from a file that [`save`](Self::save) wrote for the same kind of model and
    /// optimiser. After an error, nothing has changed.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let reader = Reader::open(&path)?;
        let mut notes = reader.notes().clone();
        let note = notes
            .remove(NOTE)
            .ok_or_else(|| malformed("it holds a model, but no run to resume").in_file(&path))?;
        let damaged = |error| {
            malformed(format!("its run is damaged or from a newer release ({error})"))
                .in_file(&path)
        };
        let Counters { position, seed, drawn, loss_scale } =
            serde_json::from_str(&note).map_err(damaged)?;
        let model = reader.load(&self.model)?;
        let state = Reader::open(&path)?
            .renamed(|name| name.strip_prefix(PREFIX).map(str::to_owned))?
            .tensors()?;
        self.optimizer.restore(&state).map_err(|error| error.in_file(&path))?;
        (self.model, self.position, self.generator, self.notes) =
            (model, position, Generator::resume(seed, drawn), notes);
        if let (Some(precision), Some(saved)) = (&mut self.precision, loss_scale) {
            precision.restore(saved);
        }
        Ok(())
    }
}
