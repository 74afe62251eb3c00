//! Finding the devices of this machine.

#[cfg(feature = "wgpu")]
mod trial;

use crate::{Device, Error, ErrorKind, Result};

/// A device that this build knows of, whether or not it can be used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What [`device`] takes, such as `wgpu:0`.
    pub name: String,
    /// A line about the hardware and its driver.
    pub description: String,
    /// Whether it is only a program that imitates a GPU.
    pub is_software: bool,
    /// Why it can't be used, if it can't.
    pub reason: Option<String>,
}

/// A device that hasn't been opened.
struct Candidate {
    info: DeviceInfo,
    open: Box<dyn Fn() -> Result<Device>>,
}

impl Candidate {
    fn new(name: &str, description: String, open: impl Fn() -> Result<Device> + 'static) -> Self {
        let info = DeviceInfo { name: name.into(), description, is_software: false, reason: None };
        Self { info, open: Box::new(open) }
    }

    /// What stands for an extension's first device when it has none.
    fn absent(name: &str, reason: &'static str) -> Self {
        Self::new(name, name.into(), move || Err(Error::new(ErrorKind::Device, reason)))
    }
}

/// This loads the system's drivers.
#[cfg(feature = "wgpu")]
fn gpus() -> Vec<Candidate> {
    let candidate = |adapter: &'static overdub_wgpu::Adapter| {
        let mut own = Candidate::new(adapter.name(), adapter.description(), || adapter.open());
        own.info.is_software = adapter.is_software();
        own
    };
    let advice = "no Vulkan or Metal driver offers a GPU; install your GPU's, such as Debian's mesa-vulkan-drivers";
    match overdub_wgpu::adapters() {
        [] => vec![Candidate::absent("wgpu:0", advice)],
        adapters => adapters.iter().map(candidate).collect(),
    }
}

#[cfg(not(feature = "wgpu"))]
fn gpus() -> Vec<Candidate> {
    vec![Candidate::absent("wgpu:0", "this build lacks it; turn on the feature `wgpu`")]
}

/// The CPU, and then the GPUs, each of which is opened to see whether it works.
pub fn devices() -> Vec<DeviceInfo> {
    let cpu = Candidate::new("cpu", Device::cpu().description(), || Ok(Device::cpu()));
    let tried = |Candidate { info, open }| DeviceInfo {
        reason: open().err().map(|error: Error| error.to_string()),
        ..info
    };
    [cpu].into_iter().chain(gpus()).map(tried).collect()
}

/// The device of this name, such as `cpu` or `wgpu:0`, which is the same at every call. Only a GPU's name
/// loads a driver.
pub fn device(name: &str) -> Result<Device> {
    if name.eq_ignore_ascii_case("cpu") {
        return Ok(Device::cpu());
    }
    let gpus = gpus();
    if let Some(gpu) = gpus.iter().find(|gpu| gpu.info.name.eq_ignore_ascii_case(name)) {
        return (gpu.open)().map_err(|error| error.in_part(&gpu.info.name));
    }
    let others =
        gpus.iter().filter(|gpu| (gpu.open)().is_ok()).map(|gpu| format!(", {}", gpu.info.name));
    let message =
        format!("there is no device `{name}`; use one of: cpu{}", String::from_iter(others));
    Err(Error::new(ErrorKind::Device, message))
}

/// The fastest device. A GPU must be real hardware, and pass a trial of a few seconds in which it agrees with
/// the CPU and beats it. The outcome is remembered for that GPU, driver and release, beside the
/// [tuning](crate::tuning::tune).
pub fn best_device() -> Device {
    #[cfg(feature = "wgpu")]
    if overdub_wgpu::may_have_hardware()
        && let Some(gpu) =
            trial::winner(gpus(), overdub_kernels::cache_folder().as_deref(), trial::speedup)
    {
        return gpu;
    }
    Device::cpu()
}
