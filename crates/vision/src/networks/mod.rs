//! Networks for images.

mod classifier;
mod detector;

pub(crate) use classifier::Classifier;
pub(crate) use detector::{Anchor, Detector, HeadOutputs};
pub(crate) use overdub_networks::{Architecture, Backbone, Pretrained};
pub use overdub_networks::{MobileNetV3, ResNet, SmallCnn, standardize};
