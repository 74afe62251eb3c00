//! Running a model again with some of its choices kept, for the samplers that need no gradient.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::{Error, ErrorKind, Result, Tensor, ensure, within};

use super::distribution::Family;
use super::site::{Role, Site};
use crate::{host, lock};

#[derive(Clone)]
pub(super) struct Sample {
    pub(super) family: Family,
    pub(super) value: Tensor,
    pub(super) log_density: f64,
    /// Whether this run drew the value, instead of reusing an earlier one.
    pub(super) is_fresh: bool,
}

pub(super) type Samples = BTreeMap<String, Sample>;

#[derive(Default)]
pub(super) struct Run {
    pub(super) samples: Samples,
    /// The total log-likelihood of the observations that were scored.
    pub(super) log_likelihood: f64,
    observations: usize,
    is_stopped: bool,
}

struct Rerun {
    kept: Samples,
    /// The index of the only observation to score, if any. The run stops at that observation.
    only: Option<usize>,
    run: Mutex<Run>,
}

impl Context for Rerun {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let Some(site) = Site::of(call) else { return call.proceed() };
        let weigh = |value: &Tensor| {
            let all = host::values(&site.distribution(call).log_density(value)?)?;
            let sum = all.iter().sum::<f64>();
            ensure!(!sum.is_nan(), Invalid, "the density of `{}` is NaN", site.name);
            Ok(sum)
        };
        let mut run = lock(&self.run);
        let (outputs, is_over) = if site.role == Role::Drawn {
            let fits = |earlier: &&Sample| {
                earlier.family == site.family && earlier.value.shape() == call.specs()[0].shape()
            };
            let kept = self.kept.get(&site.name).filter(fits);
            let outputs = kept.map_or_else(
                || call.proceed(),
                |earlier| site.with_value(call, Role::Given, &earlier.value),
            )?;
            let log_density = if self.only.is_some() { 0.0 } else { weigh(&outputs[0])? };
            let sample = Sample {
                family: site.family,
                value: outputs[0].clone(),
                log_density,
                is_fresh: kept.is_none(),
            };
            ensure!(
                run.samples.insert(site.name.clone(), sample).is_none(),
                Context,
                "`{}` names two choices in one run",
                site.name
            );
            (outputs, log_density == f64::NEG_INFINITY)
        } else {
            let outputs = call.proceed()?;
            let is_weighed = self.only.is_none_or(|index| index == run.observations);
            run.log_likelihood += if is_weighed { weigh(&outputs[0])? } else { 0.0 };
            run.observations += 1;
            (outputs, is_weighed && self.only.is_some() || run.log_likelihood == f64::NEG_INFINITY)
        };
        run.is_stopped |= is_over;
        if is_over {
            Err(Error::new(ErrorKind::Interrupted, "the sampler has seen enough"))
        } else {
            Ok(outputs)
        }
    }
}

/// Runs `model` again, reusing the samples in `kept`. The result is `None` if the run was stopped:
/// either at the `only` observation to score, or at an impossible choice, before the model could
/// fail on it.
pub(super) fn rerun<R>(
    kept: Samples,
    only: Option<usize>,
    model: impl FnOnce() -> Result<R>,
) -> Result<(Option<R>, Run)> {
    let rerun = Arc::new(Rerun { kept, only, run: Mutex::default() });
    let outcome = within(Arc::clone(&rerun), model);
    let run = std::mem::take(&mut *lock(&rerun.run));
    Ok((if run.is_stopped { None } else { Some(outcome?) }, run))
}
