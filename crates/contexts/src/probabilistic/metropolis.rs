//! Single-site Metropolis-Hastings over a model's traces (Wingate, Stuhlmüller and Goodman, 2011).

use overdub_core::{Adapt, Error, ErrorKind, Result, Tensor};
use rand::{Rng, RngExt};
use rand_distr::StandardNormal;

use super::ATTEMPTS;
use super::distribution::Support;
use super::rerun::{Run, Samples, rerun};

/// A random walk's step is the value's magnitude times 10 to a random power in this range, so that
/// some steps have a suitable scale.
const STEP_POWERS: std::ops::Range<f64> = -2.5..0.5;

fn log_joint(run: &Run) -> f64 {
    run.log_likelihood + run.samples.values().map(|choice| choice.log_density).sum::<f64>()
}

/// Proposes a change to one random sample. Half of the time, one element of a continuous sample
/// takes a random-walk step. Otherwise the sample is removed, so that it is drawn afresh. Returns
/// the log ratio of the reverse step's probability to the forward step's.
fn propose(samples: &mut Samples, random: &mut impl Rng) -> Result<f64> {
    let name =
        samples.keys().nth(random.random_range(0..samples.len())).cloned().unwrap_or_default();
    let walks = random.random::<bool>();
    let sample = samples.get_mut(&name).filter(|choice| {
        walks && choice.family.support() != Support::Discrete && !choice.value.is_empty()
    });
    let Some(sample) = sample else {
        samples.remove(&name);
        return Ok(0.0);
    };
    let mut values = sample.value.to_vec::<f64>()?;
    let (at, share) =
        (random.random_range(0..values.len()), 10f64.powf(random.random_range(STEP_POWERS)));
    let scale = |x: f64| share * x.hypot(1.0);
    let (old, step) = (values[at], scale(values[at]) * random.sample::<f64, _>(StandardNormal));
    values[at] += step;
    let log_chance = |from: f64| -0.5 * (step / scale(from)).powi(2) - scale(from).ln();
    let ratio = log_chance(values[at]) - log_chance(old);
    sample.value = Tensor::from_vec(values, sample.value.shape())?;
    Ok(ratio)
}

pub(super) fn chain<R: Adapt + Clone>(
    model: &impl Fn() -> Result<R>,
    [warmup, draws]: [usize; 2],
    random: &mut impl Rng,
) -> Result<Vec<R>> {
    let starts = (0..ATTEMPTS)
        .map(|_| rerun(Samples::new(), None, model).map(|(result, run)| result.zip(Some(run))));
    let impossible = || {
        Err(Error::new(
            ErrorKind::Invalid,
            "no draw from the prior makes the observations possible",
        ))
    };
    let (mut result, mut run) =
        starts.filter_map(Result::transpose).next().unwrap_or_else(impossible)?;
    let mut all = Vec::new();
    for step in 0..warmup + draws {
        if !run.samples.is_empty() {
            let mut kept = run.samples.clone();
            let asymmetry = propose(&mut kept, random)?;
            if let (Some(next_result), next) = rerun(kept, None, model)? {
                let fresh = next
                    .samples
                    .values()
                    .filter(|choice| choice.is_fresh)
                    .map(|choice| choice.log_density);
                let stale = run.samples.iter().filter(|(name, _)| {
                    next.samples.get(*name).is_none_or(|choice| choice.is_fresh)
                });
                let proposal = stale.map(|(_, choice)| choice.log_density).sum::<f64>()
                    - fresh.sum::<f64>()
                    + asymmetry;
                let sites = (run.samples.len() as f64 / next.samples.len() as f64).ln();
                if random.random::<f64>().ln()
                    < log_joint(&next) - log_joint(&run) + proposal + sites
                {
                    (result, run) = (next_result, next);
                }
            }
        }
        all.extend((step >= warmup).then(|| result.clone()));
    }
    Ok(all)
}
