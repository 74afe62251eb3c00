//! The commands that install what is missing.

use std::fs;

/// Returns the command that installs the driver, on distributions that have a single one.
pub(super) fn for_driver() -> Option<String> {
    let release = fs::read_to_string("/etc/os-release").ok()?;
    let command = match release.lines().find_map(|line| line.strip_prefix("ID="))?.trim_matches('"')
    {
        "ubuntu" => "sudo ubuntu-drivers install",
        "debian" => "sudo apt install nvidia-driver libcuda1",
        "arch" => "sudo pacman -S nvidia-open",
        _ => return None,
    };
    Some(command.into())
}

/// The newest CUDA that a driver runs, and that still supports a GPU of this generation.
pub(super) fn newest_cuda(driver: u32, generation: u32) -> u32 {
    driver.min(match generation {
        75.. => 13,
        50.. => 12,
        35.. => 11,
        _ => 10,
    })
}

/// Returns the command that installs a library. `package` is its name among NVIDIA's wheels, which
/// exist from CUDA 11 on.
pub(super) fn for_library(package: &str, cuda: u32, driver_minor: u32) -> String {
    match (cuda, package) {
        (..11, "cudnn" | "nccl") => {
            format!("conda install -c conda-forge cudatoolkit={cuda}.{driver_minor} {package}")
        }
        (..11, _) => format!("conda install -c conda-forge cudatoolkit={cuda}.{driver_minor}"),
        (..13, _) | (_, "cudnn" | "nccl") => format!("pip install nvidia-{package}-cu{cuda}"),
        _ => format!("pip install \"nvidia-{package}=={cuda}.*\""),
    }
}
