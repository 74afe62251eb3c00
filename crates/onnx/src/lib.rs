//! Running ONNX files, and writing them.
//!
//! ```
//! use overdub::prelude::*;
//! use overdub::{nn, onnx};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.onnx");
//! let net = nn::Linear::new(4, 2)?;
//! onnx::Export::new().save(&path, &Tensor::ones([1, 4], DType::F32)?, |x| net.forward(x))?;
//!
//! let model = onnx::Model::open(&path)?;
//! assert_eq!(model.inputs()[0].to_string(), "`input`, f32[batch, 4]");
//! assert_eq!(model.forward(&Tensor::ones([5, 4], DType::F32)?)?.shape(), [5, 2]);
//! # Ok::<(), overdub::Error>(())
//! ```
#![forbid(unsafe_code)]

mod checksum;
mod export;
mod import;
mod operators;
mod proto;
mod runner;
mod stream;
mod tensor;

pub use export::Export;
pub use import::{Model, Port};
use overdub_core::{Error, ErrorKind, Tensor};
pub use runner::Runner;

/// A model's inputs or outputs, by name.
pub type Tensors = std::collections::BTreeMap<String, Tensor>;

fn malformed(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Format, message)
}
