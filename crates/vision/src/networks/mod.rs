//! Networks for images.

mod classifier;
mod detector;
mod workload;

pub(crate) use classifier::Classifier;
pub(crate) use detector::{Anchor, Detector, Raw};
pub(crate) use overdub_networks::{Architecture, Backbone, Source};
pub use overdub_networks::{MobileNetV3, ResNet, SmallCnn, standardize};
pub use workload::Workload;
