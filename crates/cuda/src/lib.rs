//! The back end for NVIDIA's GPUs. Use it through the `overdub` crate, with its `cuda` feature.
//!
//! Nothing of CUDA is needed to build it. The driver and NVRTC are found when a GPU is asked for,
//! and are enough to run every op. cuBLAS and cuDNN are each optional, and make some ops faster.

mod bindings;
mod blas;
mod compiler;
mod discovery;
mod dnn;
mod driver;
mod gpu;
mod nccl;
mod trial;

use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use compiler::Compiler;
pub use discovery::Report;
use discovery::Toolkit;
pub use gpu::{Gpu, gpus};
pub use nccl::Nccl;
pub use overdub_core::tuning::Timings;
use overdub_core::{Device, Error, ErrorKind, Result};

/// What is reported of a cuDNN that has only the graph API.
const JIT_INSTALL: &str =
    "it is the JIT install, so it is used only for attention and for convolutions on tensor cores";

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn toolkit() -> &'static Toolkit {
    static FOUND: LazyLock<Toolkit> = LazyLock::new(|| {
        Toolkit::find(gpus().unwrap_or_default().iter().map(|gpu| gpu.generation).collect())
    });
    &FOUND
}

/// Returns a report on each of the driver, NVRTC, cuBLAS and cuDNN. The first call loads them, even
/// if there is no GPU.
pub fn libraries() -> Vec<Report> {
    let Toolkit { nvrtc, cublas, cudnn, .. } = toolkit();
    let partial = |lacking: Vec<&str>| {
        (!lacking.is_empty())
            .then(|| format!("it lacks {}, and the rest is used", lacking.join(", ")))
    };
    vec![
        discovery::driver().report(|_| None),
        nvrtc.report(|_| None),
        cublas.report(|library| partial(library.lacking())),
        cudnn.report(|library| match library.has_legacy_api() {
            true => partial(library.lacking()),
            false => Some(JIT_INSTALL.into()),
        }),
    ]
}

/// The folders that the [`libraries`] were looked for in.
pub fn folders() -> &'static [PathBuf] {
    &toolkit().folders
}

/// Compiles CUDA C to a cubin or PTX, for a compute capability such as 90. It needs only NVRTC.
pub fn compile(source: &str, generation: u32) -> Result<Vec<u8>> {
    Compiler::new(toolkit().nvrtc.needed()?, None, generation)?.compile(source)
}

/// Runs `body`, and has cuDNN time its algorithms on each distinct convolution that `body` runs on
/// `device`. This process and later ones then use the fastest. Returns the path of the file that
/// stores them.
///
/// The file is in `OVERDUB_CACHE_DIR`, or else under `overdub` in the user's cache folder. It
/// applies to this model of GPU and version of cuDNN, and is ignored if it is damaged.
///
/// ```no_run
/// use overdub::prelude::*;
///
/// let gpu = overdub::device("cuda:0")?;
/// let layer = overdub::nn::Conv2d::new(64, 64, 3, overdub::ops::Conv::new())?;
/// let (layer, x) = (layer, Tensor::ones([32, 64, 56, 56], DType::F32)?).to(&gpu)?;
/// overdub::cuda::tune(&gpu, || layer.forward(&x), |timings| println!("{timings:?}"))?;
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn tune<R>(
    device: &Device,
    body: impl FnOnce() -> Result<R>,
    report: impl FnMut(&Timings),
) -> Result<PathBuf> {
    let refusal = |cause| Error::new(ErrorKind::Device, format!("{device} {cause}"));
    let dnn = gpus().unwrap_or_default().iter().find_map(|gpu| gpu.dnn(device));
    let dnn = dnn.ok_or_else(|| refusal("isn't a CUDA device"))?;
    dnn.ok_or_else(|| refusal("has no cuDNN to tune; `overdub devices` tells why"))?
        .tune(body, report)
}
