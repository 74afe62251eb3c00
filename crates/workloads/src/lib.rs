//! Built-in work on made-up inputs, which `overdub bench` times and `overdub tune` tunes for. This
//! is no stable API.
#![forbid(unsafe_code)]

mod catalogue;
mod gpt2;
mod networks;
mod single_ops;
mod timing;

use std::fmt;
use std::time::Duration;

use catalogue::{CATALOGUE, Entry, Kind};
pub use gpt2::Gpt2;
use overdub_core::random::Generator;
use overdub_core::{DType, Device, Error, ErrorKind, Result, Tensor, ensure};
use overdub_networks::SmallCnn;

/// Queues a workload once, and returns its result without waiting for the device. For a training
/// step, that is the loss.
pub type Step = Box<dyn FnMut() -> Result<Tensor>>;

/// A network with random weights, or a single op. By default it runs forwards only, in `f32`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Workload {
    entry: &'static Entry,
    /// The value of each of the entry's sizes, in its order.
    sizes: Vec<usize>,
    dtype: DType,
    trains: bool,
}

impl Workload {
    /// Returns the workload with this name, such as `resnet50`, `gpt2` or `softmax`.
    pub fn new(name: &str) -> Result<Self> {
        let entry = CATALOGUE.iter().find(|entry| entry.name == name).ok_or_else(|| {
            let names = Vec::from_iter(CATALOGUE.iter().map(|entry| entry.name)).join(", ");
            let message = format!("`{name}` is no built-in workload; those are {names}");
            Error::new(ErrorKind::Invalid, message)
        })?;
        let sizes = entry.sizes.iter().map(|&(_, default)| default).collect();
        Ok(Self { entry, sizes, dtype: DType::F32, trains: false })
    }

    /// The workloads that `overdub tune` uses by default. They are the small CNN in training at
    /// both of its batch sizes, ResNet-18 in training at batch 16, and ResNet-18 in inference at
    /// batch 1.
    pub fn usual() -> Result<Vec<Self>> {
        let small = |batch| ("small-cnn", batch, true);
        let all = [
            small(SmallCnn::BATCH),
            small(SmallCnn::BATCH - 1),
            ("resnet18", 16, true),
            ("resnet18", 1, false),
        ];
        all.into_iter()
            .map(|(name, batch, trains)| {
                Ok(Self::new(name)?.size("batch", batch)?.training(trains))
            })
            .collect()
    }

    /// Sets one of its sizes, such as `batch`.
    pub fn size(mut self, name: &str, size: usize) -> Result<Self> {
        let names = Vec::from_iter(self.entry.sizes.iter().map(|&(name, _)| name));
        let position = names.iter().position(|&known| known == name).ok_or_else(|| {
            let message = format!("no size is named `{name}`; the named ones are {names:?}");
            Error::new(ErrorKind::Invalid, message)
        })?;
        ensure!(size > 0, Invalid, "`{name}` must be at least 1");
        self.sizes[position] = size;
        Ok(self)
    }

    /// Makes a network take a whole training step, and an op compute its gradient too.
    pub fn training(self, trains: bool) -> Self {
        Self { trains, ..self }
    }

    /// Sets the type that it computes in. A training step in 16 bits uses mixed precision.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Makes the weights and the inputs on `device`. They are the same on every device.
    pub fn on(&self, device: &Device) -> Result<Step> {
        let Entry { name, kind, build, .. } = self.entry;
        ensure!(
            !self.trains || *kind != Kind::WithoutGradient,
            Invalid,
            "`{name}` has no gradient to time"
        );
        Generator::new(0).scope(|| build(self, device))
    }

    /// Warms up, and then times at least three runs, or as many as fit in `duration`. A run queues
    /// several calls and waits for the last. Returns each run's time for one call, from the shortest.
    pub fn time(&self, device: &Device, duration: Duration) -> Result<Vec<Duration>> {
        timing::time(&mut self.on(device)?, duration)
    }

    /// Returns the sizes, in the order that the catalogue lists them.
    fn sizes<const N: usize>(&self) -> [usize; N] {
        self.sizes[..].try_into().expect("the catalogue lists as many sizes as the workload reads")
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Entry { name, kind, sizes, .. } = self.entry;
        let work = match (kind, self.trains) {
            (Kind::Network, true) => " training",
            (Kind::Network, false) => " inference",
            (_, true) => " and its gradient",
            (_, false) => "",
        };
        let sizes = sizes.iter().zip(&self.sizes).map(|((name, _), size)| format!("{name} {size}"));
        write!(f, "{name}{work} at {} in {}", Vec::from_iter(sizes).join(", "), self.dtype)
    }
}
