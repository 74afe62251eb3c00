//! Timing the algorithms on this machine, and remembering the winners for later runs.

mod cpu;
mod winners;

use std::time::{Duration, Instant};

pub(super) use cpu::remembered;
pub use cpu::winners as cpu_winners;
pub use winners::{Timings, Winners};

use super::{Algorithm, Filter, Pass, Problem, forward, input_gradient, weight_gradient};
use crate::number::precompiled;
use crate::{Buffer, Epilogue, Float, Result, random};

/// Each candidate is timed for at least this many rounds, and the rounds take at least this long.
const ROUNDS: usize = 7;
const DURATION: Duration = Duration::from_millis(200);

precompiled!(
    /// Returns the median time of each algorithm that accepts `problem`, fastest first. One that is
    /// over three times slower than the best in the first round is left out, unless it is `Gemm`.
    ///
    /// The algorithms take turns, so that a busy spell of the machine slows all alike. With `kept`,
    /// the weights are a [`Filter::kept`], as in inference.
    pub fn measure<T: Float>(
        problem: &Problem,
        pass: Pass,
        kept: bool,
    ) -> Result<Vec<(Algorithm, Duration)>> {
        let [x, w, y] = problem.shapes().map(|shape| Buffer::<T>::new(shape.iter().product()));
        let (mut x, mut w, mut y) = (x?, w?, y?);
        for (stream, values) in (0..).zip([&mut x, &mut w, &mut y]) {
            random::uniform(0, stream, values);
        }
        let mut result = Buffer::new(match pass {
            Pass::Forward => y.len(),
            Pass::InputGradient => x.len(),
            Pass::WeightGradient => w.len(),
        })?;

        let mut candidates = Vec::new();
        for algorithm in problem.algorithms() {
            let filter = if kept { Filter::kept(&w)? } else { Filter::new(&w) };
            candidates.push((algorithm, problem.clone().force(algorithm)?, filter, Vec::new()));
        }
        let (mut round, mut start) = (0, Instant::now());
        while round < ROUNDS || start.elapsed() < DURATION {
            for (_, problem, filter, times) in &mut candidates {
                let mut run = || match pass {
                    Pass::Forward => forward(problem, &x, filter, Epilogue::default(), &mut result),
                    Pass::InputGradient => input_gradient(problem, &y, filter, &mut result),
                    Pass::WeightGradient => weight_gradient(problem, &x, &y, &mut result),
                };
                // An untimed run first brings this candidate's memory back into the caches.
                run()?;
                let before = Instant::now();
                run()?;
                times.push(before.elapsed());
            }
            if round == 0 {
                // Drop candidates over three times slower than the best, since noise can't explain
                // that gap.
                let best =
                    candidates.iter().map(|candidate| candidate.3[0]).min().unwrap_or_default();
                candidates.retain(|candidate| {
                    candidate.3[0] <= 3 * best || candidate.0 == Algorithm::Gemm
                });
                start = Instant::now();
            }
            round += 1;
        }
        let median = |(algorithm, _, _, mut times): (_, _, _, Vec<Duration>)| {
            times.sort();
            (algorithm, times[times.len() / 2])
        };
        let mut medians: Vec<_> = candidates.into_iter().map(median).collect();
        medians.sort_by_key(|&(_, time)| time);
        Ok(medians)
    }
);

/// Describes one pass of one convolution over elements of type `T`. Winners use this as their key.
pub fn describe<T: Float>(problem: &Problem, pass: Pass) -> String {
    format!("f{} {pass} of {problem}", 8 * size_of::<T>())
}
