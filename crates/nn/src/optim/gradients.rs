//! What is done to all of a step's gradients together: checking that they are finite, and clipping them.

use overdub_core::context::is_intercepted;
use overdub_core::op::{self, Binary, ForEach, Outputs, RequireFinite, Summarize};
use overdub_core::{DType, Result, Tensor, ops};

use super::progress::ByPath;
use super::step::moved;

/// The constant that PyTorch adds to the gradient norm before dividing by it.
const NORM_EPSILON: f64 = 1e-6;

/// What is known of whether a step's gradients are finite. Its tensors are bools with no axes.
#[derive(Default)]
pub(super) struct Check {
    requirement: Option<RequireFinite>,
    /// Whether the check passed. This is only set while the host doesn't know the outcome.
    pub(super) has_passed: Option<Tensor>,
    /// Whether to apply the update. With `None`, it is always applied.
    pub(super) condition: Option<Tensor>,
    /// The gradients' [`Summarize::Squares`], if the check computed them.
    pub(super) squares: Option<Summaries>,
}

impl Check {
    /// Returns the op that would report the error, if its outcome on the device is still pending.
    pub(super) fn unconfirmed(&self) -> Option<&RequireFinite> {
        self.requirement.as_ref().filter(|_| self.has_passed.is_some())
    }
}

/// Returns `old` if `condition` is given and false, and `new` otherwise.
pub(super) fn unless_skipped(
    condition: Option<&Tensor>,
    new: &Tensor,
    old: &Tensor,
) -> Result<Tensor> {
    match condition {
        Some(condition) => condition.select(new, old),
        None => Ok(new.clone()),
    }
}

/// The results of a [`Summarize`], for each run of gradients that have one device and type.
type Summaries = Vec<Outputs>;

fn summaries(op: Summarize, gradients: &ByPath) -> Result<Summaries> {
    let gradients = Vec::from_iter(gradients.values());
    let runs = gradients.chunk_by(|a, b| (a.device(), a.dtype()) == (b.device(), b.dtype()));
    runs.map(|run| op::apply(&op, run)).collect()
}

/// Returns one of the results for all the gradients, after `convert`, on the first one's device.
fn joined(
    summaries: &Summaries,
    result: usize,
    convert: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let part = |run: &Outputs| moved(&convert(&run[result])?, summaries[0][0].device());
    let mut parts = summaries.iter().map(part).collect::<Result<Vec<_>>>()?;
    if parts.len() == 1 { Ok(parts.remove(0)) } else { ops::concat(parts, 0) }
}

/// Fails if a gradient isn't finite, unless the device's result is still pending. If `may_overflow`
/// is true, such a gradient is no error, and only skips the update.
///
/// A sum reveals a NaN or an infinity in one pass. But it also overflows for finite gradients near
/// the limit of their type. Only gradients that will be clipped may be that large, so those are
/// checked by their largest magnitude instead.
pub(super) fn check_finite(
    gradients: &ByPath,
    are_clipped: bool,
    may_overflow: Option<&Tensor>,
) -> Result<Check> {
    let Some(device) = gradients.values().next().map(|first| first.device().clone()) else {
        return Ok(Check::default());
    };
    let op = if are_clipped { Summarize::Squares } else { Summarize::Sums };
    let summaries = summaries(op, gradients)?;
    // Multiplying by zero gives NaN or 0, and either fits in an `f32`.
    let witnesses = joined(&summaries, 0, |witnesses| match witnesses.dtype() {
        DType::F32 => Ok(witnesses.clone()),
        _ => (witnesses * 0)?.cast(DType::F32),
    })?;
    let required = match may_overflow {
        Some(may_overflow) => {
            moved(may_overflow, &device)?.select(&witnesses.full_like(0)?, &witnesses)?
        }
        None => witnesses.clone(),
    };
    let requirement = RequireFinite::new(gradients.keys().cloned());
    let outcome = op::apply(&requirement, &[&required])?.one()?;
    let has_passed = requirement.has_passed().is_none().then(|| outcome.clone());
    let condition = match may_overflow {
        // In a graph, the update must come after the op that may fail.
        Some(_) => Some(RequireFinite::result(&witnesses)?.minimum(&outcome)?),
        None => has_passed.clone(),
    };
    let squares = are_clipped.then_some(summaries);
    Ok(Check { requirement: Some(requirement), has_passed, condition, squares })
}

/// Scales the gradients down, if the norm of them all together is above `max`. `squares` is their
/// [`Summarize::Squares`], if that is known.
pub(super) fn clip_norm(
    gradients: &mut ByPath,
    max: f64,
    squares: Option<&Summaries>,
) -> Result<()> {
    let Some(dtype) = gradients.values().next().map(Tensor::dtype) else { return Ok(()) };
    let squares = squares.cloned().map_or_else(|| summaries(Summarize::Squares, gradients), Ok)?;
    let [units, sums] = [0, 1].map(|result| joined(&squares, result, |part| part.cast(dtype)));
    // In units of the largest element, no square overflows.
    let units = units?;
    let unit = units.max(0)?;
    let norm_in_units = ((units / &unit)?.square()? * sums)?.sum(0)?.sqrt()?;
    let allowed_unit = (max / (norm_in_units + NORM_EPSILON / &unit)?)?;
    // The factor is `allowed_unit / unit`, which may itself be too small for the type.
    let is_over = allowed_unit.lt(&unit)?;
    let [divisor, factor] = [unit, allowed_unit].map(|scalar| is_over.select(&scalar, 1));
    combine_each(gradients, Binary::Div, &divisor?)?;
    combine_each(gradients, Binary::Mul, &factor?)
}

/// Returns one gradient, scaled down if its norm is above `max`.
pub(super) fn with_norm_clipped(gradient: &Tensor, max: f64) -> Result<Tensor> {
    let mut alone = ByPath::from([(String::new(), gradient.clone())]);
    clip_norm(&mut alone, max, None)?;
    Ok(alone[""].clone())
}

/// Replaces each gradient with `op` of it and a scalar. A GPU does many in one launch.
fn combine_each(gradients: &mut ByPath, op: Binary, scalar: &Tensor) -> Result<()> {
    let mut gradients = Vec::from_iter(gradients.values_mut());
    // A graph fuses these into each weight's update, which saves two passes over memory.
    let are_batched = |a: &&mut Tensor, b: &&mut Tensor| {
        let is_eager = a.device().generates_kernels() && !is_intercepted();
        is_eager && (a.device(), a.dtype()) == (b.device(), b.dtype())
    };
    for run in gradients.chunk_by_mut(are_batched) {
        let scalar = moved(scalar, run[0].device())?.cast(run[0].dtype())?;
        let inputs = Vec::from_iter(run.iter().flat_map(|gradient| [&**gradient, &scalar]));
        let results = match run.len() {
            1 => op::apply(&op, &inputs),
            count => op::apply(&ForEach::new(&op, count), &inputs),
        };
        run.iter_mut().zip(results?.iter()).for_each(|(gradient, new)| **gradient = new.clone());
    }
    Ok(())
}
