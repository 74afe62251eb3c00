//! What is done to all of a step's gradients together: checking that they are finite, and clipping them.

use overdub_core::op::{self, RequireFinite};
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
    let mut witnesses = Vec::new();
    for gradient in gradients.values() {
        let witness = if are_clipped { largest(gradient) } else { gradient.sum_all() }?;
        // Multiplying by zero gives NaN or 0, and either fits in an `f32`.
        witnesses.push(match witness.dtype() {
            DType::F32 => witness,
            _ => (witness * 0)?.cast(DType::F32)?,
        });
    }
    let Some(device) = witnesses.first().map(|first| first.device().clone()) else {
        return Ok(Check::default());
    };
    let witnesses = witnesses.iter().map(|witness| moved(witness, &device));
    let witnesses = ops::stack(witnesses.collect::<Result<Vec<_>>>()?, 0)?;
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
    Ok(Check { requirement: Some(requirement), has_passed, condition })
}

/// Scales the gradients down, if the norm of them all together is above `max`.
pub(super) fn clip_norm(gradients: &mut ByPath, max: f64) -> Result<()> {
    let Some(first) = gradients.values().next().cloned() else { return Ok(()) };
    let beside = |scalar: &Tensor, x: &Tensor| moved(scalar, x.device())?.cast(x.dtype());
    let gather = |each: &dyn Fn(&Tensor) -> Result<Tensor>, gradients: &ByPath| {
        let scalars = gradients.values().map(|gradient| beside(&each(gradient)?, &first));
        ops::stack(scalars.collect::<Result<Vec<_>>>()?, 0)
    };
    // In units of the largest element, no square overflows.
    let unit = gather(&largest, gradients)?.max(0)?.maximum(1)?;
    let squares = |gradient: &Tensor| (gradient / beside(&unit, gradient))?.square()?.sum_all();
    let norm_in_units = gather(&squares, gradients)?.sum(0)?.sqrt()?;
    let allowed_unit = (max / (norm_in_units + NORM_EPSILON / &unit)?)?;
    // The factor is `allowed_unit / unit`, which may itself be too small for the type.
    let is_over = allowed_unit.lt(&unit)?;
    let [divisor, factor] = [unit, allowed_unit].map(|scalar| is_over.select(&scalar, 1));
    let (divisor, factor) = (divisor?, factor?);
    for gradient in gradients.values_mut() {
        *gradient = (&*gradient / beside(&divisor, gradient) * beside(&factor, gradient)?)?;
    }
    Ok(())
}

/// Returns the largest absolute value in `gradient`, or NaN if it contains a NaN.
fn largest(gradient: &Tensor) -> Result<Tensor> {
    if gradient.is_empty() {
        gradient.sum_all()
    } else {
        gradient.max(..)?.maximum(-gradient.min(..)?)
    }
}
