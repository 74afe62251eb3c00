//! Checking a back end against the CPU. Use it through the `overdub` crate, with its `conformance` feature.
//!
//! ```no_run
//! use overdub::conformance::{self, Verdict};
//!
//! for outcome in conformance::run(&overdub::device("wgpu:0")?) {
//!     assert!(!matches!(outcome.verdict, Verdict::Failed(_)), "{outcome}");
//! }
//! # Ok::<(), overdub::Error>(())
//! ```
#![forbid(unsafe_code)]

mod cases;
mod compare;
mod inputs;
mod timing;
mod traps;

use std::fmt;

use cases::Case;
use overdub_core::context::Handle;
use overdub_core::{Adapt, DType, Device, ErrorKind, Result, Tensor};
use overdub_kernels::threads;
pub use timing::{Timing, timings};

/// How a device did on one case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The name of the case.
    pub name: &'static str,
    /// The element type that the case ran with.
    pub dtype: DType,
    /// Whether the case passed, and why not if it didn't.
    pub verdict: Verdict,
}

/// The result of running a case.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The case's results and gradients match the CPU's.
    Passed,
    /// The device refuses the element type with an error that names it. That is allowed for any
    /// type but `f32`.
    Lacking,
    /// The case failed, for this reason.
    Failed(String),
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}: ", self.name, self.dtype)?;
        match &self.verdict {
            Verdict::Passed => f.write_str("passed"),
            Verdict::Lacking => f.write_str("the device lacks the type"),
            Verdict::Failed(reason) => f.write_str(reason),
        }
    }
}

/// Runs every op and its gradient in each type, on plain and on strided inputs, and then some cases
/// that GPUs are known to get wrong. The iterator is lazy: each case runs when its outcome is asked
/// for.
pub fn run(device: &Device) -> impl Iterator<Item = Outcome> {
    cases_by_type().map(|case| run_case(device, case)).chain(run_traps(device))
}

/// Like [`run`], but shares the cases among the CPU's threads. That is faster on a GPU, since most of
/// the time goes on compiling kernels.
pub fn run_in_parallel(device: &Device) -> Vec<Outcome> {
    let (cases, contexts) = (Vec::from_iter(cases_by_type()), Handle::current());
    let mut outcomes = threads::map(&cases, |&case| contexts.enter(|| run_case(device, case)));
    // These take much memory, and one needs the device's recorder to itself.
    outcomes.extend(run_traps(device));
    outcomes
}

fn cases_by_type() -> impl Iterator<Item = (&'static Case, DType)> {
    cases::all().flat_map(|case| case.dtypes.iter().map(move |&dtype| (case, dtype)))
}

fn run_case(device: &Device, (case, dtype): (&Case, DType)) -> Outcome {
    judge(device, case.name, dtype, || compare::case(case, dtype, device))
}

fn run_traps(device: &Device) -> impl Iterator<Item = Outcome> {
    traps::ALL.iter().map(|&(name, trap)| judge(device, name, DType::F32, || trap(device)))
}

/// Whether the device refuses a type that it may do without, with an error that names it.
fn lacks(device: &Device, dtype: DType) -> bool {
    Tensor::zeros([], dtype).and_then(|x| x.to(device)).is_err_and(|error| {
        dtype != DType::F32
            && error.kind() == ErrorKind::Unsupported
            && error.to_string().contains(&format!("no {dtype}"))
    })
}

fn judge(
    device: &Device,
    name: &'static str,
    dtype: DType,
    check: impl FnOnce() -> Result<()>,
) -> Outcome {
    let verdict = match lacks(device, dtype) {
        true => Verdict::Lacking,
        false => check().map_or_else(
            |error| Verdict::Failed(error.without_location().to_string()),
            |()| Verdict::Passed,
        ),
    };
    Outcome { name, dtype, verdict }
}
