//! The list of workloads, with their names and their default sizes.

use overdub_core::{Device, Result};
use overdub_networks::{MobileNetV3, ResNet, SmallCnn};

use crate::networks::{self, FASHION_MNIST, IMAGENET};
use crate::{Step, Workload, single_ops};

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    /// The name and the default of each size.
    pub(crate) sizes: Sizes,
    pub(crate) build: Build,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Kind {
    Network,
    Op,
    WithoutGradient,
}

type Sizes = &'static [(&'static str, usize)];
type Build = fn(&Workload, &Device) -> Result<Step>;

const fn entry(name: &'static str, kind: Kind, sizes: Sizes, build: Build) -> Entry {
    Entry { name, kind, sizes, build }
}

const BATCH: Sizes = &[("batch", 1)];
/// GPT-2 124M. Its 50,257 tokens are padded to a multiple of 128, which suits tensor cores.
const GPT2: Sizes = &[("batch", 1), ("tokens", 1024), ("layers", 12), ("vocabulary", 50_304)];
const MATRIX: Sizes = &[("rows", 8192), ("columns", 1024)];
const IMAGES: Sizes = &[("batch", 16), ("channels", 256), ("side", 56)];
const HEADS: Sizes = &[("batch", 1), ("heads", 12), ("tokens", 1024), ("features", 64)];
const WEIGHTS: Sizes = &[("tensors", 64), ("elements", 1 << 18)];
const TINY: Sizes = &[("elements", 4)];

pub(crate) static CATALOGUE: &[Entry] = &[
    entry("small-cnn", Kind::Network, BATCH, |workload, device| {
        let network = SmallCnn::new(FASHION_MNIST.shape, FASHION_MNIST.classes)?;
        networks::classifier(workload, device, network, FASHION_MNIST)
    }),
    entry("resnet18", Kind::Network, BATCH, |workload, device| {
        networks::classifier(workload, device, ResNet::resnet18(IMAGENET.classes)?, IMAGENET)
    }),
    entry("resnet50", Kind::Network, BATCH, |workload, device| {
        networks::classifier(workload, device, ResNet::resnet50(IMAGENET.classes)?, IMAGENET)
    }),
    entry("mobilenetv3", Kind::Network, BATCH, |workload, device| {
        networks::classifier(workload, device, MobileNetV3::large(IMAGENET.classes)?, IMAGENET)
    }),
    entry("mobilenetv3-small", Kind::Network, BATCH, |workload, device| {
        networks::classifier(workload, device, MobileNetV3::small(IMAGENET.classes)?, IMAGENET)
    }),
    entry("gpt2", Kind::Network, GPT2, networks::gpt2),
    entry("add", Kind::Op, MATRIX, single_ops::add),
    entry("gelu", Kind::Op, MATRIX, single_ops::gelu),
    entry("layer-norm", Kind::Op, MATRIX, single_ops::layer_norm),
    entry("rms-norm", Kind::Op, MATRIX, single_ops::rms_norm),
    entry("batch-norm", Kind::Op, IMAGES, single_ops::batch_norm),
    entry("softmax", Kind::Op, MATRIX, single_ops::softmax),
    entry("cross-entropy", Kind::Op, MATRIX, single_ops::cross_entropy),
    entry("matmul", Kind::Op, &[("side", 1024)], single_ops::matmul),
    entry("attention", Kind::Op, HEADS, single_ops::attention),
    entry("adamw", Kind::WithoutGradient, WEIGHTS, single_ops::adamw),
    entry("launch", Kind::WithoutGradient, TINY, single_ops::launch),
    entry("compiled-launch", Kind::WithoutGradient, TINY, single_ops::compiled_launch),
];
