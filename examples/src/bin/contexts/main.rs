//! One problem for each of the ready-made contexts.

mod arithmetic;
mod inference;
mod networks;
mod proofs;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use overdub::random::Generator;
use overdub_examples::exit;

/// Solves a problem with one of the ready-made contexts.
#[derive(Parser)]
enum Example {
    /// Show which part of a photo ResNet-18 names it by (Grad-CAM)
    Hooks { photo: PathBuf, out: PathBuf },
    /// Find where a training step of ResNet-18 spends its time
    Profile,
    /// Find out why a loss has become NaN
    Debug,
    /// Try several heads on a frozen backbone, which runs once
    Memoize,
    /// Break a contrastive loss before a long run does
    Fuzz,
    /// See whether a formula survives bf16
    Rounding,
    /// Get the same gradient from a batch in any order
    Reproducible,
    /// Prove that a controller stays within its limits despite noisy sensors
    Intervals,
    /// Find every pose in which a robot's arm reaches a point
    Constraints,
    /// Fit a line through data with outliers, and know that no better one exists
    Convexity,
    /// Estimate the effect of coaching at eight schools
    Probabilistic,
}

fn main() -> ExitCode {
    let outcome = Generator::new(0).scope(|| match Example::parse() {
        Example::Hooks { photo, out } => networks::grad_cam(&photo, &out),
        Example::Profile => networks::profile(),
        Example::Memoize => networks::memoize(),
        Example::Debug => arithmetic::debug(),
        Example::Fuzz => arithmetic::fuzz(),
        Example::Rounding => arithmetic::rounding(),
        Example::Reproducible => arithmetic::reproducible(),
        Example::Intervals => proofs::controller(),
        Example::Constraints => proofs::arm(),
        Example::Convexity => proofs::robust_line(),
        Example::Probabilistic => inference::eight_schools(),
    });
    exit(outcome.map_err(Into::into))
}
