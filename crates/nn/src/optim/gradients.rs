//! What is done to all of a step's gradients together: checking that they are finite, and clipping them.

use overdub_core::op::{self, RequireFinite};
use overdub_core::{Adapt, DType, Result, Tensor, ops};

use super::progress::ByPath;

/// What PyTorch adds to the norm before it divides by that.
const NORM_EPSILON: f64 = 1e-6;

/// A check whose outcome only the device knows so far.
pub(super) struct PendingCheck {
    pub(super) check: RequireFinite,
    is_finite: Tensor,
}

/// `new`, unless the device finds that the gradients weren't finite. Then it is `old`.
pub(super) fn unless_skipped(
    check: &Option<PendingCheck>,
    new: &Tensor,
    old: &Tensor,
) -> Result<Tensor> {
    match check {
        Some(PendingCheck { is_finite, .. }) => is_finite.to(new.device())?.select(new, old),
        None => Ok(new.clone()),
    }
}

/// Fails if a gradient isn't finite, unless its device has yet to tell.
///
/// A sum shows a NaN or an infinity in one pass. It also overflows for finite gradients near the end of
/// their type's range, which only those that are to be clipped may reach.
pub(super) fn check_finite(gradients: &ByPath, are_clipped: bool) -> Result<Option<PendingCheck>> {
    let mut witnesses = Vec::new();
    for gradient in gradients.values() {
        let witness = if are_clipped { largest(gradient) } else { gradient.sum_all() }?;
        // Times zero, it is NaN or else 0, which fits in an `f32`.
        witnesses.push(match witness.dtype() {
            DType::F32 => witness,
            _ => (witness * 0)?.cast(DType::F32)?,
        });
    }
    let Some(device) = witnesses.first().map(|first| first.device().clone()) else {
        return Ok(None);
    };
    let check = RequireFinite::new(gradients.keys().cloned());
    let is_finite = op::apply(&check, &[&ops::stack(witnesses.to(&device)?, 0)?])?.one()?;
    Ok(check.has_passed().is_none().then_some(PendingCheck { check, is_finite }))
}

/// Scales the gradients down, if the norm of them all together is above `max`.
pub(super) fn clip_norm(gradients: &mut ByPath, max: f64) -> Result<()> {
    let Some(first) = gradients.values().next().cloned() else { return Ok(()) };
    let beside = |scalar: &Tensor, x: &Tensor| scalar.to(x.device())?.cast(x.dtype());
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

/// The largest magnitude, or NaN if there is one.
fn largest(gradient: &Tensor) -> Result<Tensor> {
    if gradient.is_empty() {
        gradient.sum_all()
    } else {
        gradient.max(..)?.maximum(-gradient.min(..)?)
    }
}
