//! Running a model many times, and timing that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use overdub_core::random::{self, Generator};
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure, within};
use overdub_graph::{Compiled, Plan, compile};
use overdub_nn::optim::Autocast;

use crate::{Model, Tensors};

/// A [`Model`] that is [compiled](overdub_graph::compile), for inputs of any size.
#[derive(Debug)]
pub struct Runner<'a>(Compiled<'a, Tensors, Tensors>);

impl<'a> Runner<'a> {
    /// Creates a runner. Nothing is compiled until the first run.
    pub fn new(model: &'a Model) -> Self {
        Self(compile(|inputs| model.run(inputs)))
    }

    /// Creates a runner whose products are in `dtype`, as under [`Autocast`]. Its inputs and outputs
    /// keep their types.
    pub fn with_products(model: &'a Model, dtype: DType) -> Result<Self> {
        if dtype == DType::F32 {
            return Ok(Self::new(model));
        }
        let autocast = Autocast::new(dtype)?;
        Ok(Self(compile(move |inputs| within(autocast, || model.run(inputs)))))
    }

    /// Runs the compiled model, with the same inputs and outputs as [`Model::run`].
    pub fn run(&self, inputs: &Tensors) -> Result<Tensors> {
        self.0.call(inputs)
    }

    /// The plan that [`run`](Self::run) would use.
    pub fn plan(&self, inputs: &Tensors) -> Result<Arc<Plan>> {
        self.0.plan(inputs)
    }

    /// Returns how many times the model has been compiled. That is once, unless its nodes branch on
    /// the sizes of the inputs.
    pub fn compilations(&self) -> usize {
        self.0.compilations()
    }

    /// Warms up, and then runs at least three times and for about `duration`. Returns the time of
    /// each run, from the shortest.
    #[doc(hidden)]
    pub fn time(&self, inputs: &Tensors, duration: Duration) -> Result<Vec<Duration>> {
        let timed = |duration: Duration| {
            let (start, mut times) = (Instant::now(), Vec::new());
            while times.len() < 3 || start.elapsed() < duration {
                let start = Instant::now();
                // Fetching the outputs waits for a device that works in the background.
                self.run(inputs)?.to(&Device::cpu())?;
                times.push(start.elapsed());
            }
            times.sort();
            Ok(times)
        };
        timed(duration / 4).and_then(|_| timed(duration))
    }
}

impl Model {
    /// Returns CPU inputs for timing the model: random floats from 0 to 1, and ones for any other
    /// type. A free axis has the size that `sizes` gives for its name, or else 1 if it is the first
    /// axis and 128 if not.
    pub fn sample_inputs(&self, sizes: &BTreeMap<String, usize>) -> Result<Tensors> {
        let (mut chosen, mut inputs) = (BTreeMap::new(), Tensors::new());
        for port in self.inputs() {
            let shape = port.shape(|axis, name| {
                let usual = if axis == 0 { 1 } else { 128 };
                let size = |name| {
                    *chosen.entry(String::from(name)).or_insert(*sizes.get(name).unwrap_or(&usual))
                };
                name.map_or(usual, size)
            });
            ensure!(shape.is_some(), Invalid, "the input {port} has no shape; give the inputs");
            let (shape, dtype) = (shape.unwrap_or_default(), port.dtype());
            let sample = match dtype.is_float() {
                true => Generator::new(0).scope(|| random::uniform(shape, dtype)),
                false => Tensor::ones(shape, dtype),
            };
            inputs.insert(port.name().to_owned(), sample?);
        }
        let free = Vec::from_iter(chosen.keys());
        for name in sizes.keys() {
            ensure!(
                free.contains(&name),
                Invalid,
                "no axis is named `{name}`; the named ones are {free:?}"
            );
        }
        Ok(inputs)
    }
}
