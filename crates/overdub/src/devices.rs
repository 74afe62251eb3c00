//! Finding the devices of this machine.

use crate::{Device, Error, ErrorKind, Result};

/// Every usable device, best first.
fn usable() -> Vec<Device> {
    vec![Device::cpu()]
}

/// The fastest usable device. This build knows only the CPU.
pub fn best_device() -> Device {
    usable().into_iter().next().unwrap_or_default()
}

/// The device of this name, such as `cpu`. It is an error if there is none.
pub fn device(name: &str) -> Result<Device> {
    let devices = usable();
    devices.iter().find(|device| device.name().eq_ignore_ascii_case(name)).cloned().ok_or_else(
        || {
            let names: Vec<_> = devices.iter().map(Device::name).collect();
            let message = format!("there is no device `{name}`; use one of: {}", names.join(", "));
            Error::new(ErrorKind::Device, message)
        },
    )
}
