//! Layers, losses, optimisers, data loading and checkpoints. Use them through the `overdub` crate.
#![forbid(unsafe_code)]

pub mod checkpoint;
pub mod data;
pub mod distributed;
#[cfg(feature = "hub")]
pub mod hub;
pub mod init;
mod layer;
pub mod layers;
pub mod lora;
pub mod loss;
pub mod optim;
pub mod quantize;

pub use layer::Layer;
