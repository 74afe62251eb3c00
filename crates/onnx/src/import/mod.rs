//! A model that was read from a file, as an ordinary layer.

mod external;
mod load;
mod port;
mod program;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use overdub_core::adapt::Walk;
use overdub_core::context::{attributed_to, caller};
use overdub_core::{Adapt, Result, Tensor, ensure};
use overdub_nn::Layer;
pub use port::Port;
use program::Program;

use crate::Tensors;

/// An ONNX model. It runs as ordinary ops, so it can be moved, cast, trained and put under any context,
/// which sees each node as a region. To run it many times, make a [`Runner`](crate::Runner).
///
/// Its parameters are the file's float initialisers, by their names, apart from scalars, batch norm's
/// statistics, and settings such as the scales of a resize.
#[derive(Clone)]
pub struct Model {
    program: Arc<Program>,
    /// In the order of the program's names for them.
    weights: Vec<Tensor>,
}

impl Model {
    /// Reads a file, and any external data in its folder. One that can't be run is refused, with every
    /// operator, attribute and type that stands in the way.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (program, weights) = load::load(path.as_ref()).map_err(|error| error.in_file(&path))?;
        Ok(Self { program: Arc::new(program), weights })
    }

    /// The files that it was read from.
    #[doc(hidden)]
    pub fn files(&self) -> &[PathBuf] {
        &self.program.files
    }

    /// What it takes.
    pub fn inputs(&self) -> &[Port] {
        &self.program.inputs
    }

    /// What it gives.
    pub fn outputs(&self) -> &[Port] {
        &self.program.outputs
    }

    /// The text that the file holds by name.
    pub fn notes(&self) -> &BTreeMap<String, String> {
        &self.program.notes
    }

    /// Every output. An input that is missing, unexpected or misshapen is refused by name.
    #[track_caller]
    pub fn run(&self, inputs: &Tensors) -> Result<Tensors> {
        attributed_to(caller(), || self.program.run(&self.weights, inputs))
    }
}

/// For a model of one input. The result is its first output.
impl Layer for Model {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let count = self.inputs().len();
        ensure!(count == 1, Invalid, "the model has {count} inputs; give them by name to `run`");
        let outputs =
            self.run(&Tensors::from([(self.inputs()[0].name().to_owned(), x.clone())]))?;
        Ok(outputs[self.outputs()[0].name()].clone())
    }
}

impl Adapt for Model {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Result<Self> {
        walk.named("Model");
        walk.setting(&self.program.serial);
        let weights =
            self.program.weights.iter().zip(&self.weights).map(|(own, x)| walk.field(&own.name, x));
        Ok(Self { program: Arc::clone(&self.program), weights: weights.collect::<Result<_>>()? })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut model = f.debug_struct("Model");
        model
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
