//! Training in several processes, started by `mpirun` or `srun`.
//!
//! The same program runs alone, or under a launcher if it was built with the feature `mpi`:
//!
//! ```
//! use overdub::data::Loader;
//! use overdub::distributed::{self, DataParallel};
//! use overdub::optim::Sgd;
//! use overdub::prelude::*;
//! use overdub::{loss, nn};
//!
//! distributed::run(|world| {
//!     let x = Tensor::from_vec((0..10).map(|x| x as f32 / 10.0).collect(), [10, 1])?;
//!     let loader = Loader::new((x.clone(), (x * 2.0)?), 4)?.shuffle(1).shard(world)?;
//!     let mut model = nn::Linear::new(1, 1)?;
//!     let mut optimizer = DataParallel::new(world, &mut model, Sgd::new(0.1))?;
//!     for part in loader.epoch(0) {
//!         let ((x, y), share) = part?;
//!         optimizer.step(&mut model, share, |model| loss::mse(&model.forward(&x)?, &y)?.mean())?;
//!     }
//!     Ok(())
//! })?;
//! # Ok::<(), overdub::Error>(())
//! ```

#[cfg(feature = "mpi")]
mod join;
mod launcher;

pub use overdub_nn::distributed::{DataParallel, World};

use crate::Result;
pub use crate::devices::ranks::{best_device_for as best_device, device_for as device};
use launcher::Launcher;

/// Runs `body` as one rank of the job that a launcher started, or alone if there is no launcher.
///
/// The ranks on a host divide its cores between them, unless `OVERDUB_THREADS` is set. If `body`
/// fails or panics on any rank, all get an error with that cause. Exit with a failure status then,
/// since MPI isn't shut down cleanly. Under a launcher, this can only be called once.
///
/// Without the feature `mpi`, a launcher with several ranks is an error: each would do all the work.
pub fn run<R>(body: impl FnOnce(&World) -> Result<R>) -> Result<R> {
    match Launcher::find() {
        None => body(&World::alone()),
        #[cfg(feature = "mpi")]
        Some(launcher) => join::run(&launcher, body),
        #[cfg(not(feature = "mpi"))]
        Some(launcher) => Err(crate::Error::new(
            crate::ErrorKind::Unsupported,
            format_args!(
                "{launcher}, but this build has no MPI, so each would do the whole job; install MPI \
                 and libclang (on Debian: libopenmpi-dev openmpi-bin libclang-dev), and build \
                 with `--features mpi`"
            ),
        )),
    }
}

/// Returns the rank that a launcher gave this process, or 0. Unlike [`World::rank`], it works
/// outside [`run`], for example to print an error only once.
pub fn rank() -> usize {
    Launcher::find().map_or(0, |launcher| launcher.rank)
}
