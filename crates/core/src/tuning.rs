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
use std::time::Duration;

pub use overdub_kernels::conv::Algorithm;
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

/// Runs `body` with `algorithm` for every convolution that it accepts, and for their gradients.
/// The others are chosen for as usual, which [`observe`] shows.
pub fn force<R>(algorithm: Algorithm, body: impl FnOnce() -> R) -> R {
    marked(Forced(algorithm), body)
}

/// Runs `body`, and lists the passes of convolution that the CPU ran for it.
pub fn observe<R>(body: impl FnOnce() -> Result<R>) -> Result<(R, Vec<Run>)> {
    let runs = Arc::default();
    let result = marked(Observer { runs: Arc::clone(&runs), outer: marker().map(Box::new) }, body)?;
    Ok((result, std::mem::take(&mut runs.lock().unwrap_or_else(PoisonError::into_inner))))
}

/// Runs one pass under the current [`force`] and [`observe`].
pub(crate) fn supervise(
    problem: Problem,
    pass: Pass,
    dtype: DType,
    kernel: impl FnOnce(&Problem) -> Result<Algorithm>,
) -> Result<()> {
    let can_be = |&Forced(forced): &Forced| problem.algorithms().any(|own| own == forced);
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
    /// The algorithm that gave its result.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    fn key(&self) -> tuning::Key {
        typed!(Float, self.dtype, T => tuning::Key::new::<T>(&self.problem, self.pass))
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key().fmt(f)
    }
}

/// How the algorithms did on one pass of one convolution.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timings {
    /// The pass.
    pub run: Run,
    /// The cost model's choice.
    pub default: Algorithm,
    /// Median times, fastest first. Those that were far behind are left out, except for `Gemm`.
    pub times: Vec<(Algorithm, Duration)>,
}

/// Runs `body` once, and times the algorithms on each different pass that it ran. `report` is
/// called as each is done. Weights count as changing if `body` takes any weight gradient.
pub fn measure<R>(
    body: impl FnOnce() -> Result<R>,
    mut report: impl FnMut(&Timings),
) -> Result<Vec<Timings>> {
    let (runs, mut all) = (observe(body)?.1, Vec::<Timings>::new());
    let kept = runs.iter().all(|run| run.pass != Pass::WeightGradient);
    for run in runs {
        if all.iter().all(|done| done.run.key() != run.key()) {
            let (default, times) = typed!(Float, run.dtype, T => {
                (run.problem.cheapest::<T>(run.pass), tuning::measure::<T>(&run.problem, run.pass, kept)?)
            });
            all.push(Timings { run, default, times });
            all.last().map(&mut report);
        }
    }
    Ok(all)
}

/// [`measure`]s `body`, and has this process and later ones use the winners. It returns their file.
///
/// That is in `OVERDUB_CACHE_DIR`, or else under `overdub` in the user's cache folder. It holds for
/// this release, CPU model and thread count, and is ignored if it is damaged.
pub fn tune<R>(body: impl FnOnce() -> Result<R>, report: impl FnMut(&Timings)) -> Result<PathBuf> {
    // Fails now, and not after the timing, if the file can't be written.
    tuning::remember([])?;
    let all = measure(body, report)?;
    Ok(tuning::remember(
        all.iter().filter_map(|timings| Some((timings.run.key(), timings.times.first()?.0))),
    )?)
}
