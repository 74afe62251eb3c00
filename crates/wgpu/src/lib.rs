//! The back end for Metal and Vulkan, and so for Apple's, AMD's and Intel's GPUs. Use it through the
//! `overdub` crate, with its `wgpu` feature.
#![forbid(unsafe_code)]

mod driver;
mod probe;
mod queue;

use std::path::Path;
use std::sync::{LazyLock, OnceLock};

use overdub_core::{Device, Error, ErrorKind, Result};
use wgpu::{Backends, DeviceType, InstanceDescriptor, InstanceFlags};

/// A GPU that a driver offers.
#[derive(Debug)]
pub struct Adapter {
    name: String,
    adapter: wgpu::Adapter,
    device: OnceLock<Result<Device, String>>,
}

/// This machine's adapters, with the likely fastest first. The first call loads the system's drivers.
pub fn adapters() -> &'static [Adapter] {
    static ALL: LazyLock<Vec<Adapter>> = LazyLock::new(|| {
        let backends = Backends::VULKAN | Backends::METAL;
        let flags = InstanceFlags::empty().with_env();
        let settings = InstanceDescriptor {
            backends,
            flags,
            ..InstanceDescriptor::new_without_display_handle()
        };
        let mut all =
            pollster::block_on(wgpu::Instance::new(settings).enumerate_adapters(backends));
        let order = [
            DeviceType::DiscreteGpu,
            DeviceType::IntegratedGpu,
            DeviceType::VirtualGpu,
            DeviceType::Other,
        ];
        all.sort_by_key(|adapter| {
            order
                .iter()
                .position(|&kind| kind == adapter.get_info().device_type)
                .unwrap_or(order.len())
        });
        let named = |(number, adapter)| Adapter {
            name: format!("wgpu:{number}"),
            adapter,
            device: OnceLock::new(),
        };
        all.into_iter().enumerate().map(named).collect()
    });
    &ALL
}

/// Whether the machine may have a real GPU, judged without loading a driver. On Linux this looks
/// for a GPU's device file, and elsewhere it is always true.
pub fn may_have_hardware() -> bool {
    const FILES: [&str; 6] = ["dri", "nvidiactl", "dxg", "mali0", "kgsl-3d0", "galcore"];
    !cfg!(target_os = "linux") || FILES.iter().any(|name| Path::new("/dev").join(name).exists())
}

impl Adapter {
    /// Its name as a device, such as `wgpu:0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its model, and its driver with the version.
    pub fn description(&self) -> String {
        let wgpu::AdapterInfo { name, backend, driver, driver_info, .. } = self.adapter.get_info();
        let parts =
            [name, format!("{backend:?}"), format!("{driver} {driver_info}").trim().to_owned()];
        format!(
            "{} ({})",
            self.name,
            Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(", ")
        )
    }

    /// Whether the adapter is a software implementation that runs on the CPU.
    pub fn is_software(&self) -> bool {
        self.adapter.get_info().device_type == DeviceType::Cpu
    }

    /// Returns the adapter's device, which is the same at every call. The first call runs a kernel
    /// to check that it works.
    pub fn open(&self) -> Result<Device> {
        let outcome = self.device.get_or_init(|| self.tried(driver::Wgpu::open(self)));
        outcome.clone().map_err(|reason| Error::new(ErrorKind::Device, reason))
    }

    fn tried(&self, driver: Result<driver::Wgpu>) -> Result<Device, String> {
        driver.and_then(probe::examined).map(overdub_gpu::driver::device).map_err(|error| {
            let (description, version) = (self.description(), env!("CARGO_PKG_VERSION"));
            let cause = error.without_location();
            format!("{description} doesn't work with Overdub {version}: {cause}; update its driver")
        })
    }
}
