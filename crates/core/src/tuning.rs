//! Which algorithm the CPU uses for each convolution: asking, forcing, and measuring.
//!
//! By default a cost model chooses from the sizes, so every run does the same.
//!
//! ```
//! use overdub::ops::{self, Conv};
//! use overdub::prelude::*;
//! use overdub::tuning::{self, Algorithm};
//!
//! let (x, w) = (Tensor::ones([1, 8, 12, 12], DType::F32)?, Tensor::ones([8, 8, 3, 3], DType::F32)?);
//! let convolve = || ops::conv(&x, &w, &Conv::new());
//! let (_, runs) = tuning::observe(|| tuning::force(Algorithm::Fft16, convolve))?;
//! assert_eq!(runs[0].algorithm(), Algorithm::Fft16);
//! assert_eq!(runs[0].to_string(), "f32 forward pass of 1×12×12, 8→8, kernel 3×3");
//! # Ok::<(), overdub::Error>(())
//! ```

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

pub use overdub_kernels::conv::Algorithm;
pub use overdub_kernels::conv::tuning::{Timings, Winners};
use overdub_kernels::conv::{Pass, Problem, tuning};

use crate::context::{marked, marker};
use crate::cpu::typed;
use crate::{DType, Result};

#[derive(Clone, Copy)]
struct Forced(Algorithm);

#[derive(Clone)]
struct Observer {
    runs: Arc<Mutex<Vec<Run>>>,
    outer: Option<Box<Observer>>,
}

/// Runs `body`, using `algorithm` for every convolution that the algorithm supports, and for their
/// gradients. Other convolutions get the usual choice, which [`observe`] shows.
pub fn force<R>(algorithm: Algorithm, body: impl FnOnce() -> R) -> R {
    marked(Forced(algorithm), body)
}

/// Runs `body`, and lists the passes of convolution that the CPU ran for it.
pub fn observe<R>(body: impl FnOnce() -> Result<R>) -> Result<(R, Vec<Run>)> {
    let runs = Arc::default();
    let result = marked(Observer { runs: Arc::clone(&runs), outer: marker().map(Box::new) }, body)?;
    Ok((result, std::mem::take(&mut runs.lock().unwrap_or_else(PoisonError::into_inner))))
}

/// Whether each convolution must run by itself, through [`supervise`].
pub(crate) fn is_supervised() -> bool {
    marker::<Forced>().is_some() || marker::<Observer>().is_some()
}

/// Runs one pass under the current [`force`] and [`observe`].
pub(crate) fn supervise(
    problem: Problem,
    pass: Pass,
    dtype: DType,
    kernel: impl FnOnce(&Problem) -> Result<Algorithm>,
) -> Result<()> {
    let can_be =
        |&Forced(forced): &Forced| problem.algorithms().any(|algorithm| algorithm == forced);
    let algorithm = match marker().filter(can_be) {
        Some(Forced(algorithm)) => kernel(&problem.clone().force(algorithm)?),
        None => kernel(&problem),
    }?;
    for observer in
        std::iter::successors(marker::<Observer>().as_ref(), |inner| inner.outer.as_deref())
    {
        let run = Run { problem: problem.clone(), pass, dtype, algorithm };
        observer.runs.lock().unwrap_or_else(PoisonError::into_inner).push(run);
    }
    Ok(())
}

/// One pass of one convolution. It prints as its sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    problem: Problem,
    pass: Pass,
    dtype: DType,
    algorithm: Algorithm,
}

impl Run {
    /// Returns the algorithm that computed this pass.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&typed!(Float, self.dtype, T => tuning::describe::<T>(&self.problem, self.pass)))
    }
}

/// Runs `body` once, and times the algorithms on each distinct convolution pass that it ran.
/// `report` is called as each pass has been timed. The weights are treated as changing from call to
/// call if `body` computes any weight gradient.
pub fn measure<R>(
    body: impl FnOnce() -> Result<R>,
    mut report: impl FnMut(&Timings),
) -> Result<Vec<Timings>> {
    let (_, runs) = observe(body)?;
    let weights_are_fixed = runs.iter().all(|run| run.pass != Pass::WeightGradient);
    let mut measured = Vec::<Timings>::new();
    for run in runs {
        let convolution = run.to_string();
        if measured.iter().any(|timings| timings.convolution == convolution) {
            continue;
        }
        let Run { problem, pass, dtype, .. } = run;
        let timings = typed!(Float, dtype, T => {
            let times = tuning::measure::<T>(&problem, pass, weights_are_fixed)?;
            Timings::new(convolution, problem.cheapest::<T>(pass), times)
        });
        report(&timings);
        measured.push(timings);
    }
    Ok(measured)
}

/// [`measure`]s `body`, and makes this process and later ones use the fastest algorithms. Returns
/// the path of the file that records them.
///
/// The file is in `OVERDUB_CACHE_DIR`, or else under `overdub` in the user's cache folder. It is
/// valid for this release, CPU model and thread count, and is ignored if it is damaged.
pub fn tune<R>(body: impl FnOnce() -> Result<R>, report: impl FnMut(&Timings)) -> Result<PathBuf> {
    tuning::cpu_winners().tune(|| measure(body, report))
}
