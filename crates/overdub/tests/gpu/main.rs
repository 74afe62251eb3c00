//! The kernel language, the GPU kernels and the GPU back ends.
#![expect(clippy::disallowed_methods, reason = "the tests make their own files")]

/// Runs each function with the CPU, and with a GPU if ignored tests are asked for.
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn cpu() -> overdub::Result<()> {
                super::$test(&overdub::Device::cpu())
            }

            #[test]
            #[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
            fn wgpu() -> overdub::Result<()> {
                super::$test(&crate::gpu())
            }
        }
    )*};
}

mod conformance;
#[cfg(target_os = "linux")]
mod cuda;
mod faults;
mod fusion;
mod language;
mod runtime;
mod spy;
mod training;
mod trials;
mod windows;

use overdub::prelude::*;
use overdub::{Element, ErrorKind};

fn gpu() -> Device {
    overdub::device("wgpu:0").unwrap()
}

fn vector<T: Element>(values: impl IntoIterator<Item = T>, device: &Device) -> Tensor {
    let values = Vec::from_iter(values);
    let len = values.len();
    Tensor::from_vec(values, [len]).unwrap().to(device).unwrap()
}

fn zeros(len: usize, dtype: DType, device: &Device) -> Tensor {
    Tensor::zeros([len], dtype).unwrap().to(device).unwrap()
}

/// The error may come from the launch, or from reading its result.
#[track_caller]
fn assert_refused(result: Result<Tensor>, kind: ErrorKind, cause: &str) {
    let error = result.and_then(|y| y.to_bytes()).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}
