//! Listing the GPUs, and opening one.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fmt;
use std::sync::{Arc, LazyLock, OnceLock};

use overdub_core::{Adapt, Device, Error, ErrorKind, Result, Tensor, ensure};

use crate::bindings::cuda::*;
use crate::bindings::{call, output, text};
use crate::blas::Blas;
use crate::compiler::Compiler;
use crate::discovery::{self, Loaded, Report, expect_cudnn_supports};
use crate::dnn::Dnn;
use crate::driver::{Cuda, Stream};
use crate::{libraries, toolkit};

/// A GPU that the driver offers.
pub struct Gpu {
    name: String,
    pub(crate) driver: &'static Loaded<Functions>,
    handle: CUdevice,
    pub(crate) model: String,
    /// Its compute capability, such as 90.
    pub(crate) generation: u32,
    pub(crate) memory: usize,
    opened: OnceLock<Result<Opened, String>>,
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu")
            .field("name", &self.name)
            .field("model", &self.model)
            .finish_non_exhaustive()
    }
}

struct Opened {
    device: Device,
    stream: Arc<Stream>,
    dnn: Option<Arc<Dnn>>,
    /// The libraries that were found but don't work on this GPU, each with the reason.
    failures: Vec<(&'static str, String)>,
}

/// Returns this machine's GPUs, or an error that says why it has none. The first call loads the
/// driver.
pub fn gpus() -> Result<&'static [Gpu]> {
    fn list() -> Result<Vec<Gpu>> {
        ensure!(
            !cfg!(target_vendor = "apple"),
            Device,
            "there is no CUDA for macOS; use wgpu:0, which is Metal"
        );
        let driver = discovery::driver().needed()?;
        // SAFETY: The call writes one integer.
        let count = output(|count| unsafe { call!(driver, cuDeviceGetCount(count)) })?;
        ensure!(count > 0, Device, "NVIDIA's driver finds no GPU");
        (0..count).map(|ordinal| Gpu::new(driver, ordinal)).collect()
    }
    static ALL: LazyLock<Result<Vec<Gpu>, String>> = LazyLock::new(|| list().map_err(reason));
    ALL.as_deref().map_err(|reason| Error::new(ErrorKind::Device, reason))
}

fn reason(error: Error) -> String {
    error.without_location().to_string()
}

impl Gpu {
    fn new(driver: &'static Loaded<Functions>, ordinal: c_int) -> Result<Self> {
        let mut model = [0u8; 256];
        // SAFETY: Each call writes one value, or at most `model.len()` bytes of the name.
        let (handle, major, minor, memory) = unsafe {
            let handle = output(|out| call!(driver, cuDeviceGet(out, ordinal)))?;
            call!(
                driver,
                cuDeviceGetName(model.as_mut_ptr().cast(), model.len() as c_int, handle)
            )?;
            let attribute =
                |which| output(|out| call!(driver, cuDeviceGetAttribute(out, which, handle)));
            (
                handle,
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                output(|out| call!(driver, cuDeviceTotalMem_v2(out, handle)))?,
            )
        };
        let (name, generation) = (format!("cuda:{ordinal}"), (10 * major + minor).cast_unsigned());
        Ok(Self {
            name,
            driver,
            handle,
            model: text(&model),
            generation,
            memory,
            opened: OnceLock::new(),
        })
    }

    /// Its name as a device, such as `cuda:0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the GPU's model and memory, and the version of each library. The first call loads
    /// the libraries.
    pub fn description(&self) -> String {
        let versions = libraries()
            .into_iter()
            .filter_map(|library| Some(format!(", {} {}", library.name, library.found?.1)));
        let gibibytes = self.memory as f64 / f64::from(1 << 30);
        format!("{} ({}, {gibibytes:.0} GiB{})", self.name, self.model, String::from_iter(versions))
    }

    /// Returns the GPU's device, which is the same at every call. The first call runs a kernel to
    /// check that it works.
    pub fn open(&'static self) -> Result<Device> {
        self.opened().map(|opened| opened.device.clone())
    }

    /// Like [`libraries`], but also reports the libraries that failed when this GPU was opened.
    pub fn libraries(&'static self) -> Vec<Report> {
        let mut all = libraries();
        for (name, failure) in self.opened().iter().flat_map(|opened| &opened.failures) {
            let failed = all.iter_mut().filter(|library| library.name == *name);
            failed.for_each(|library| {
                library.problem = Some(format!("it doesn't work on this GPU: {failure}"))
            });
        }
        // A cuDNN that was chosen for a newer GPU may have dropped this one.
        let cudnn = &toolkit().cudnn;
        if cudnn
            .found()
            .is_some_and(|api| expect_cudnn_supports(api.version, self.generation).is_err())
        {
            let reports = all.iter_mut().filter(|library| library.name == "cuDNN");
            reports.for_each(|library| library.install.clone_from(&cudnn.install));
        }
        all
    }

    /// Returns `None` if `device` isn't this GPU, and otherwise the GPU's cuDNN, if it has one.
    pub(crate) fn dnn(&self, device: &Device) -> Option<Option<&Dnn>> {
        Some(self.opened_as(device)?.dnn.as_deref())
    }

    /// Returns the GPU's stream, if `device` is this GPU.
    pub(crate) fn stream(&self, device: &Device) -> Option<Arc<Stream>> {
        Some(Arc::clone(&self.opened_as(device)?.stream))
    }

    fn opened_as(&self, device: &Device) -> Option<&Opened> {
        self.opened.get()?.as_ref().ok().filter(|opened| opened.device == *device)
    }

    fn opened(&'static self) -> Result<&'static Opened> {
        let outcome = self.opened.get_or_init(|| self.start().map_err(reason));
        outcome.as_ref().map_err(|reason| Error::new(ErrorKind::Device, reason))
    }

    fn start(&'static self) -> Result<Opened> {
        let toolkit = toolkit();
        let compiler =
            Compiler::new(toolkit.nvrtc.needed()?, Some(self.driver.version), self.generation)?;
        let stream = Stream::new(self.driver, self.handle)?;
        let (mut cuda, mut failures) = (Cuda::new(self, &stream, compiler), Vec::new());
        let mut failed = |name, error| failures.push((name, reason(error)));
        let blas = toolkit.cublas.found().map(|api| Blas::new(api, &stream));
        cuda.blas = blas
            .and_then(|result| result.map_err(|error| failed("cuBLAS", error)).ok())
            .map(Arc::new);
        let dnn = toolkit.cudnn.found().map(|api| Dnn::new(api, self, &stream));
        cuda.dnn = dnn
            .and_then(|result| result.map_err(|error| failed("cuDNN", error)).ok())
            .map(Arc::new);
        let (dnn, device) = (cuda.dnn.clone(), overdub_gpu::driver::device(cuda));
        probe(&device).map_err(|error| {
            Error::new(
                ErrorKind::Device,
                format!("{}; update the driver, or use another NVRTC", reason(error)),
            )
        })?;
        Ok(Opened { device, stream, dnn, failures })
    }
}

/// Compiles, loads and runs one kernel.
fn probe(device: &Device) -> Result<()> {
    overdub_core::context::without_contexts(|| {
        let x = Tensor::from_vec(vec![2f32, -3.0], [2])?.to(device)?;
        ensure!((&x * &x)?.to_vec::<f32>()? == [4.0, 9.0], Device, "a kernel gave a wrong result");
        Ok(())
    })
}
