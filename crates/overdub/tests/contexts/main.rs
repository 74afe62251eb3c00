//! The ready-made contexts.

mod constraints;
mod convexity;
mod debug;
mod fuzz;
mod hooks;
mod imported;
mod intervals;
mod memoize;
mod probabilistic;
mod profile;
mod reproducible;
mod rounding;

use overdub::ops::Conv;
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::{ErrorKind, nn, onnx, ops};

fn vector(values: &[f32]) -> Tensor {
    Tensor::from_vec(values.to_vec(), [values.len()]).unwrap()
}

fn values(x: &Tensor) -> Vec<f64> {
    x.cast(DType::F64).and_then(|x| x.to_vec()).unwrap()
}

fn normal(seed: u64, shape: impl overdub::size::Shape) -> Tensor {
    Generator::new(seed).scope(|| random::normal(shape, DType::F32)).unwrap()
}

fn bytes(value: &impl Adapt) -> Vec<u8> {
    value.tensors().unwrap().values().flat_map(|x| x.to_bytes().unwrap()).collect()
}

/// From images of 2×8×8 to three classes.
fn small_network() -> Result<nn::Sequential> {
    Generator::new(1).scope(|| {
        let net = nn::Sequential::new().then(nn::Conv2d::new(2, 8, 3, Conv::new().padding(1))?);
        let net = net.then(nn::BatchNorm::new(8)?.relu()).then(nn::MaxPool(ops::Pool::new(2)));
        Ok(net.then(nn::Flatten).then(nn::Linear::new(128, 3)?))
    })
}

/// A function, after it has been written as an ONNX file and read again.
fn imported(x: &Tensor, function: impl Fn(&Tensor) -> Result<Tensor>) -> Result<onnx::Model> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.onnx");
    onnx::Export::new().save(&path, x, function)?;
    onnx::Model::open(path)
}

fn loss(net: &impl Layer, images: &Tensor) -> Result<Tensor> {
    let labels = Tensor::arange(images.shape()[0])?.fmod(3)?;
    ops::cross_entropy(&net.forward(images)?, &labels)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error = result.err().expect("it should be an error");
    assert!(
        error.kind() == kind && parts.iter().all(|part| error.to_string().contains(part)),
        "{error:?}"
    );
}
