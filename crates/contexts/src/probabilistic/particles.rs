//! Sequential Monte Carlo: a bootstrap filter that weighs its particles at each observation.

use overdub_core::{Result, ensure};
use rand::{Rng, RngExt};

use super::rerun::{Samples, rerun};

/// Equally weighted particles, by systematic resampling. The weights sum to 1.
fn resampled<T: Clone>(particles: &[T], weights: &[f64], random: &mut impl Rng) -> Vec<T> {
    let (count, start) = (particles.len() as f64, random.random::<f64>());
    let last = weights.iter().rposition(|&weight| weight > 0.0).unwrap_or_default();
    let (mut at, mut reach) = (0, weights[0]);
    let pick = |number: usize| {
        while reach <= (number as f64 + start) / count && at < last {
            at += 1;
            reach += weights[at];
        }
        particles[at].clone()
    };
    (0..particles.len()).map(pick).collect()
}

/// The particles' results, and the log of the evidence. A function can't be copied in the middle of its run, so
/// each particle runs again from its start for each observation.
pub(super) fn filter<R: Clone>(
    model: &impl Fn() -> Result<R>,
    count: usize,
    random: &mut impl Rng,
) -> Result<(Vec<R>, f64)> {
    let mut particles = vec![(None::<R>, Samples::new()); count];
    let (mut weights, mut log_evidence) = (vec![1.0 / count as f64; count], 0.0);
    for observation in 0.. {
        let mut logs = Vec::from_iter(weights.iter().map(|weight| weight.ln()));
        for ((result, samples), log) in particles.iter_mut().zip(&mut logs) {
            if result.is_none() && *log > f64::NEG_INFINITY {
                let (returned, run) = rerun(std::mem::take(samples), Some(observation), model)?;
                (*result, *samples, *log) = (returned, run.samples, *log + run.log_likelihood);
            }
        }
        let top = logs.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        ensure!(
            top.is_finite(),
            Invalid,
            "no particle makes observation {} possible",
            observation + 1
        );
        let total = logs.iter().map(|log_weight| (log_weight - top).exp()).sum::<f64>();
        (weights, log_evidence) = (
            logs.iter().map(|log_weight| (log_weight - top).exp() / total).collect(),
            log_evidence + top + total.ln(),
        );
        if particles
            .iter()
            .zip(&weights)
            .all(|((result, _), &weight)| result.is_some() || weight == 0.0)
        {
            break;
        }
        // Resample once the effective sample size is below half the number of particles.
        if weights.iter().map(|weight| weight * weight).sum::<f64>() * count as f64 > 2.0 {
            (particles, weights) =
                (resampled(&particles, &weights, random), vec![1.0 / count as f64; count]);
        }
    }
    Ok((
        resampled(&particles, &weights, random)
            .into_iter()
            .filter_map(|(result, _)| result)
            .collect(),
        log_evidence,
    ))
}
