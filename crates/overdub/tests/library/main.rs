//! The library as its users see it. One binary holds every test, so that it is linked once.
#![expect(clippy::disallowed_methods, reason = "the tests make their own files")]

mod adapt;
mod algorithms;
mod attention;
mod checkpoint;
mod compile;
mod compiled_step;
mod complex;
mod contexts;
mod control;
mod conveniences;
mod convolution;
mod data;
mod decoders;
mod derivatives;
mod donation;
mod errors;
mod everyday;
mod flux;
mod foreign;
mod formats;
mod lbfgs;
mod linalg;
mod lora;
mod mistakes;
mod mixed_precision;
mod models;
mod modes;
mod numerics;
#[cfg(feature = "onnx")]
mod onnx;
mod optimizers;
mod oracle;
mod passes;
mod plateau;
mod programs;
mod pytorch_files;
mod quantize;
mod ranks;
mod signals;
mod sizes;
mod sparse_steps;
mod subsets;
mod toy_backend;
mod training;
mod views;
mod vmap;
mod vmap_contexts;
mod vmap_control;

use overdub::prelude::*;

fn tensor(values: &[f32], shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::from_vec(values.to_vec(), shape).unwrap()
}

fn vector(values: &[f32]) -> Tensor {
    tensor(values, [values.len()])
}

fn scalar(value: f32) -> Tensor {
    tensor(&[value], [])
}

fn ones(shape: impl overdub::size::Shape) -> Tensor {
    Tensor::ones(shape, DType::F32).unwrap()
}

fn values(x: &Tensor) -> Vec<f32> {
    x.to_vec().unwrap()
}

/// What PyTorch's optimisers did over many steps, from `tools/oracle/optimizers.py`.
fn pytorch_trace(name: &str) -> Result<Tensor> {
    let path =
        format!("{}/tests/fixtures/optimizer_traces.safetensors", env!("CARGO_MANIFEST_DIR"));
    overdub::checkpoint::Reader::open(path)?.part(name)?.tensor()
}

/// The largest difference between two tensors' elements.
fn gap(a: &Tensor, b: &Tensor) -> Result<f64> {
    let [a, b] = [a, b].map(|x| x.to(&Device::cpu())?.cast(DType::F64));
    (a? - b)?.abs()?.max(..)?.item()
}

/// Where the storage of each float tensor of at least `len` elements lies, by path.
fn addresses(value: &impl Adapt, len: usize) -> Result<Vec<(String, usize)>> {
    let large =
        value.tensors()?.into_iter().filter(|(_, x)| x.dtype().is_float() && x.len() >= len);
    Ok(large.map(|(path, x)| (path, x.storage().address())).collect())
}

#[track_caller]
fn assert_near(x: &Tensor, expected: &[f32], tolerance: f32) {
    let found = values(x);
    let near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(near && found.len() == expected.len(), "{found:?} isn't {expected:?}");
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, part: &str) {
    let message = outcome.map_or_else(|error| error.to_string(), |_| "no error".to_owned());
    assert!(message.contains(part), "expected `{part}`, but got: {message}");
}

/// The CPU's kernels, a back end that has only the primitives, and the GPUs' kernels. Those run on the
/// interpreter, or on the device that `OVERDUB_TEST_DEVICE` names.
fn devices() -> Vec<Device> {
    let named =
        std::env::var("OVERDUB_TEST_DEVICE").ok().map(|name| overdub::device(&name).unwrap());
    #[cfg(feature = "gpu")]
    let named = named.or_else(|| {
        use overdub::gpu::driver;
        Some(driver::device(driver::Interpreter::default()))
    });
    [Device::cpu(), toy_backend::device()].into_iter().chain(named).collect()
}
