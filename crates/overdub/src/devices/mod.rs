//! Finding the devices of this machine.

#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod ranks;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod trial;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::path::PathBuf;

use crate::{Device, Error, ErrorKind, Result};

/// A device that this build knows of, whether or not it can be used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name to pass to [`device`], such as `wgpu:0`.
    pub name: String,
    /// A line about the hardware and its driver.
    pub description: String,
    /// Whether the device is a software emulation of a GPU.
    pub is_software: bool,
    /// Why it can't be used, if it can't.
    pub reason: Option<String>,
    /// The vendor libraries that the device uses, or would use if they were available.
    pub libraries: Vec<LibraryInfo>,
    /// The folders that were searched for those libraries.
    pub searched: Vec<PathBuf>,
}

/// A library that is looked for at run time, such as cuDNN.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LibraryInfo {
    /// The library's display name.
    pub name: String,
    /// The file that was loaded.
    pub path: Option<PathBuf>,
    /// The loaded file's version. For NVIDIA's driver, this is the newest CUDA version that it
    /// supports.
    pub version: Option<String>,
    /// Why all or part of the library isn't used, including each file that was tried.
    pub problem: Option<String>,
    /// The command that installs it, if there is a problem and one command is known.
    pub install: Option<String>,
}

/// A device that hasn't been opened.
struct Candidate {
    info: DeviceInfo,
    open: Box<dyn Fn() -> Result<Device>>,
    /// Fills in the details that are slow to find out.
    complete: fn(&mut DeviceInfo),
}

impl Candidate {
    fn new(name: &str, description: String, open: impl Fn() -> Result<Device> + 'static) -> Self {
        let (name, libraries, searched) = (name.into(), Vec::new(), Vec::new());
        let info =
            DeviceInfo { name, description, is_software: false, reason: None, libraries, searched };
        Self { info, open: Box::new(open), complete: |_| () }
    }

    /// Creates an entry for the first device of an extension that has none. Opening it fails with
    /// `reason`.
    fn absent(extension: &str, reason: String) -> Self {
        let name = format!("{extension}:0");
        Self::new(&name, name.clone(), move || Err(Error::new(ErrorKind::Device, &reason)))
    }
}

/// The GPU extensions. Each name is also the Cargo feature that enables it.
const EXTENSIONS: [&str; 2] = ["cuda", "wgpu"];

/// Lists an extension's GPUs, which loads its drivers.
fn gpus(extension: &str) -> Vec<Candidate> {
    match extension {
        #[cfg(feature = "cuda")]
        "cuda" => cuda::gpus(),
        #[cfg(feature = "wgpu")]
        "wgpu" => wgpu::gpus(),
        _ => vec![Candidate::absent(
            extension,
            format!("this build lacks it; turn on the feature `{extension}`"),
        )],
    }
}

/// The CPU, and then the GPUs, each of which is opened to see whether it works.
pub fn devices() -> Vec<DeviceInfo> {
    let cpu = Candidate::new("cpu", Device::cpu().description(), || Ok(Device::cpu()));
    let tried = |Candidate { mut info, open, complete }| {
        info.reason = open().err().map(|error: Error| error.to_string());
        complete(&mut info);
        info
    };
    [cpu].into_iter().chain(EXTENSIONS.into_iter().flat_map(gpus)).map(tried).collect()
}

/// Returns the device with this name, such as `cpu`, `cuda:0` or `wgpu:0`. A name gives the same
/// device at every call. Only a GPU's name loads a driver.
pub fn device(name: &str) -> Result<Device> {
    let wanted = name.to_ascii_lowercase();
    if wanted == "cpu" {
        return Ok(Device::cpu());
    }
    let mut candidates =
        EXTENSIONS.into_iter().filter(|prefix| wanted.starts_with(prefix)).flat_map(gpus);
    if let Some(gpu) = candidates.find(|gpu| gpu.info.name == wanted) {
        return (gpu.open)().map_err(|error| error.in_part(wanted));
    }
    let usable = EXTENSIONS.into_iter().flat_map(gpus).filter(|gpu| (gpu.open)().is_ok());
    let others = String::from_iter(usable.map(|gpu| format!(", {}", gpu.info.name)));
    Err(Error::new(
        ErrorKind::Device,
        format!("there is no device `{name}`; use one of: cpu{others}"),
    ))
}

/// Returns the fastest device. A GPU must be real hardware, and pass a trial of a few seconds in
/// which it agrees with the CPU and beats it. The outcome is cached for that GPU, driver and
/// release, beside the [tuning](crate::tuning::tune).
pub fn best_device() -> Device {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    {
        let all = gpus("cuda").into_iter();
        #[cfg(feature = "wgpu")]
        let all =
            all.chain(overdub_wgpu::may_have_hardware().then(wgpu::gpus).into_iter().flatten());
        let folder = overdub_files::cache_folder();
        if let Some(gpu) = trial::winner(all.collect(), folder.as_deref(), trial::speedup) {
            return gpu;
        }
    }
    Device::cpu()
}
