//! Layers, optimisers and checkpoints. Use them through the `overdub` crate.
#![forbid(unsafe_code)]

pub mod checkpoint;
mod layer;
pub mod layers;
pub mod optim;

pub use layer::Layer;
