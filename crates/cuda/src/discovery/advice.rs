//! Which versions support which GPUs, and the commands that install what is missing.

use std::fs;

use overdub_core::{Result, ensure};

use super::Version;

/// The compute capability of Turing, the oldest GPUs that NVIDIA's current libraries support.
const TURING: u32 = 75;
/// The first cuDNN that doesn't support the GPUs before Turing.
const CUDNN_FROM_TURING: Version = Version::new(9, 11, 0);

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
        TURING.. => 13,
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

/// Returns the command that installs a cuDNN for a GPU of this generation, and for newer ones.
pub(super) fn for_cudnn(cuda: u32, driver_minor: u32, generation: u32) -> String {
    let Version { major, minor, .. } = CUDNN_FROM_TURING;
    match cuda {
        11 | 12 if generation < TURING => {
            format!("pip install \"nvidia-cudnn-cu{cuda}<{major}.{minor}\"")
        }
        _ => for_library("cudnn", cuda, driver_minor),
    }
}

/// Fails if this version of cuDNN has dropped the GPUs of this generation.
pub(crate) fn expect_cudnn_supports(version: Version, generation: u32) -> Result<()> {
    ensure!(
        version < CUDNN_FROM_TURING || generation >= TURING,
        Device,
        "cuDNN {version} is too new for a GPU of generation {}.{}",
        generation / 10,
        generation % 10
    );
    Ok(())
}
