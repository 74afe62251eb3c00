//! A built-in network's work on made-up images, to time or to tune for.

use std::fmt;
use std::time::{Duration, Instant};

use overdub_core::adapt::{Role, lend};
use overdub_core::{
    Adapt, DType, Device, Error, ErrorKind, Result, Tensor, ensure, ops, random, training,
    value_and_grad,
};
use overdub_graph::compile;
use overdub_nn::Layer;
use overdub_nn::layers::Sequential;
use overdub_nn::optim::Sgd;

use super::{MobileNetV3, ResNet, SmallCnn};

/// The first steps compile, choose algorithms and record, so they aren't timed.
const WARM_UP: usize = 3;

#[derive(Clone, Copy, Debug)]
struct Network {
    name: &'static str,
    image: [usize; 3],
    classes: usize,
    new: fn(usize) -> Result<Sequential>,
}

macro_rules! networks {
    ($($name:literal: $image:expr, $classes:literal, $new:expr;)*) => {
        &[$(Network {
            name: $name, image: $image, classes: $classes, new: |classes| Ok(Sequential::new().then($new(classes)?)),
        }),*]
    };
}

const NETWORKS: &[Network] = networks! {
    "small-cnn": [1, 28, 28], 10, |classes| SmallCnn::new([1, 28, 28], classes);
    "resnet18": [3, 224, 224], 1000, ResNet::resnet18;
    "resnet50": [3, 224, 224], 1000, ResNet::resnet50;
    "mobilenetv3": [3, 224, 224], 1000, MobileNetV3::large;
    "mobilenetv3-small": [3, 224, 224], 1000, MobileNetV3::small;
};

/// One batch through a compiled network with random weights. By default that is inference in `f32`.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(hidden)]
pub struct Workload {
    network: Network,
    batch: usize,
    dtype: DType,
    trains: bool,
}

impl Workload {
    /// Takes one of `small-cnn`, `resnet18`, `resnet50`, `mobilenetv3` and `mobilenetv3-small`.
    pub fn new(name: &str, batch: usize) -> Result<Self> {
        ensure!(batch > 0, Invalid, "a batch needs at least one image");
        let network = *NETWORKS.iter().find(|network| network.name == name).ok_or_else(|| {
            let names = Vec::from_iter(NETWORKS.iter().map(|network| network.name)).join(", ");
            Error::new(
                ErrorKind::Invalid,
                format!("`{name}` is no built-in network; those are {names}"),
            )
        })?;
        Ok(Self { network, batch, dtype: DType::F32, trains: false })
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
            .map(|(name, batch, trains)| Ok(Self::new(name, batch)?.training(trains)))
            .collect()
    }

    /// Makes it a training step, with SGD and momentum, in place of inference.
    pub fn training(self, trains: bool) -> Self {
        Self { trains, ..self }
    }

    /// The type that it computes in. Training keeps its weights in `f32`, and doesn't scale its loss.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Returns a function that runs the workload once, and waits for the loss or the mean of the
    /// scores.
    pub fn on(self, device: &Device) -> Result<impl FnMut() -> Result<f32> + use<>> {
        let Self {
            network: Network { image: [channels, height, width], classes, new, .. },
            batch,
            dtype,
            trains,
        } = self;
        let images = random::normal([batch, channels, height, width], DType::F32)?.cast(dtype)?;
        let labels = (random::uniform([batch], DType::F64)? * classes as f64)?.cast(DType::I64)?;
        let mut all = (new(classes)?, images, labels).to(device)?;
        let narrowed = move |network: &Sequential| {
            lend(network, |leaf| match leaf.role() {
                Role::Parameter => leaf.tensor().cast(dtype),
                _ => Ok(leaf.tensor().clone()),
            })
        };
        let fixed = narrowed(&all.0)?;
        let scores = compile(move |images| fixed.forward(images)?.cast(DType::F32)?.mean(..));
        let gradients = compile(move |(network, images, labels): &(Sequential, Tensor, Tensor)| {
            value_and_grad(network, |network| {
                ops::cross_entropy(&narrowed(network)?.forward(images)?.cast(DType::F32)?, labels)
            })
        });
        let mut descent = Sgd::new(1e-3).momentum(0.9);
        Ok(move || {
            if trains {
                let (loss, gradients) = training(|| gradients.call(&all))?;
                descent.step(&mut all.0, &gradients)?;
                loss.item()
            } else {
                scores.call(&all.1)?.item()
            }
        })
    }

    /// The sorted times of at least three runs, and of as many more as fit in `duration`.
    pub fn time(self, device: &Device, duration: Duration) -> Result<Vec<Duration>> {
        let mut run = self.on(device)?;
        let mut timed = || {
            let (start, value) = (Instant::now(), run()?);
            ensure!(value.is_finite(), Invalid, "{self} gave {value}");
            Ok(start.elapsed())
        };
        let mut times =
            (0..WARM_UP + 3).map(|_| timed()).collect::<Result<Vec<_>>>()?.split_off(WARM_UP);
        while times.iter().sum::<Duration>() < duration {
            times.push(timed()?);
        }
        times.sort();
        Ok(times)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, work) = (self.network.name, if self.trains { "training" } else { "inference" });
        write!(f, "{name} {work} at batch {} in {}", self.batch, self.dtype)
    }
}
