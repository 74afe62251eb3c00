//! Joining a launcher's job through MPI, and taking a fair share of the host's cores.

use std::time::Duration;
use std::{env, fs, thread};

use overdub_mpi::Mpi;
use overdub_nn::distributed::transport::{Gather, Route, Transport};

use super::{Launcher, World};
use crate::{Device, Error, ErrorKind, Result, ensure};

pub(super) fn run<R>(launcher: &Launcher, body: impl FnOnce(&World) -> Result<R>) -> Result<R> {
    let mpi = Mpi::join(patience()?)?;
    ensure!(
        mpi.size() == launcher.size,
        Invalid,
        "{launcher}, but MPI sees {}; use the launcher of the MPI that this was built with, \
         or `srun --mpi=pmix`",
        mpi.size()
    );
    World::run(Box::new(mpi), route, |world| {
        let (threads, before) = (fair_threads(world)?, crate::threads());
        if env::var_os("OVERDUB_THREADS").is_none_or(|count| count.is_empty()) {
            crate::set_threads(threads);
        }
        let outcome = body(world);
        crate::set_threads(before);
        outcome
    })
}

fn patience() -> Result<Duration> {
    let Some(text) = env::var_os("OVERDUB_MPI_TIMEOUT") else {
        return Ok(Duration::from_secs(600));
    };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok()).filter(|&s| s > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        let message = format!("OVERDUB_MPI_TIMEOUT is {text:?}, which isn't a number of seconds");
        Error::new(ErrorKind::Invalid, message)
    })
}

/// Returns this rank's thread count: the cores that it may run on, divided by the number of ranks
/// that may run on any of them. A launcher may have bound each rank to a core, to a socket or to
/// nothing.
fn fair_threads(world: &World) -> Result<usize> {
    let local_mask = affinity();
    let masks = world.gather(&local_mask)?;
    let overlaps = |other: &[u8]| {
        local_mask.is_empty() || local_mask.iter().zip(other).any(|(a, b)| a & b != 0)
    };
    let rivals = world.neighbors().iter().filter(|&&rank| overlaps(&masks[rank])).count();
    Ok((thread::available_parallelism().map_or(1, usize::from) / rivals.max(1)).max(1))
}

/// Returns the hexadecimal digits of this process's CPU affinity mask, or none where ranks can't be
/// bound.
fn affinity() -> Vec<u8> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed:"));
    mask.unwrap_or_default().chars().filter_map(|digit| Some(digit.to_digit(16)? as u8)).collect()
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn route(device: &Device, rank: usize, gather: Gather<'_>) -> Result<Route> {
    #[cfg(feature = "cuda")]
    if device.name().starts_with("cuda:") {
        return Ok(match overdub_cuda::Nccl::connect(device, rank, gather)? {
            Ok(nccl) => Route::Direct(nccl.to_string(), Box::new(move |flat| nccl.sum(flat))),
            Err(reason) => Route::Host(Some(reason)),
        });
    }
    Ok(Route::Host(None))
}
