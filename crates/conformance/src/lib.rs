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

use overdub_core::{Adapt, DType, Device, ErrorKind, Result, Tensor};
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
    let cases = cases::all().flat_map(move |case| {
        case.dtypes.iter().map(move |&dtype| {
            judge(device, case.name, dtype, || compare::case(case, dtype, device))
        })
    });
    cases.chain(
        traps::ALL
            .iter()
            .map(move |&(name, trap)| judge(device, name, DType::F32, || trap(device))),
    )
}

fn judge(
    device: &Device,
    name: &'static str,
    dtype: DType,
    check: impl FnOnce() -> Result<()>,
) -> Outcome {
    let refusal = Tensor::zeros([], dtype).and_then(|x| x.to(device)).err();
    let is_lacking = refusal.is_some_and(|error| {
        dtype != DType::F32
            && error.kind() == ErrorKind::Unsupported
            && error.to_string().contains(&format!("no {dtype}"))
    });
    let verdict = match is_lacking {
        true => Verdict::Lacking,
        false => check().map_or_else(
            |error| Verdict::Failed(error.without_location().to_string()),
            |()| Verdict::Passed,
        ),
    };
    Outcome { name, dtype, verdict }
}
