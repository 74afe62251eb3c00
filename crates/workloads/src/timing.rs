//! Timing a step on a device that may work in the background.

use std::time::{Duration, Instant};

use overdub_core::{DType, Result, ensure};

use crate::Step;

/// The first calls compile, choose algorithms and record, so they aren't timed. A training step
/// compiles twice, because its first update creates the optimiser's moments.
const WARM_UP_CALLS: usize = 5;
const MIN_RUNS: usize = 3;
/// A run is made long enough to take this fraction of the whole time, so that the wait at its end
/// hardly counts.
const RUN_FRACTION: f64 = 0.1;

/// See [`Workload::time`](crate::Workload::time).
pub(crate) fn time(step: &mut Step, duration: Duration) -> Result<Vec<Duration>> {
    for _ in 0..WARM_UP_CALLS {
        run(step, 1)?;
    }
    let mut calls = 1;
    while run(step, calls)? < duration.mul_f64(RUN_FRACTION) {
        calls *= 2;
    }
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < MIN_RUNS || start.elapsed() < duration {
        times.push(run(step, calls)?.div_f64(calls as f64));
    }
    times.sort();
    Ok(times)
}

/// Queues `calls` calls, and waits for them by reading one element of the last one's result.
fn run(step: &mut Step, calls: u64) -> Result<Duration> {
    let start = Instant::now();
    // Each result is dropped at once, because holding a weight would stop its update in place.
    for _ in 1..calls {
        step()?;
    }
    let mut element = step()?;
    while element.rank() > 0 {
        element = element.at(0, 0)?;
    }
    let value = element.cast(DType::F32)?.item::<f32>()?;
    ensure!(value.is_finite(), Invalid, "the workload gave {value}");
    Ok(start.elapsed())
}
