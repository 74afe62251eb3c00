//! Cross-entropy against integer classes. Each direction reads the logits once.

use overdub_core::op::{ClassLosses, ClassLossesGrad, Spec};
use overdub_core::{DType, Result};

use super::builder::Builder;
use super::circuit::Wire;
use super::fold::{Fold, add_exponentials};
use super::reduce::excess;
use crate::language::checked_index;
use crate::{Value, constant, kernel, select};

/// Adds a bool that tells whether a logit is that of its example's class.
fn is_class(builder: &mut Builder<'_>, classes: Wire) -> Result<Wire> {
    let (classes, count) = (builder.tensor(classes).unsqueeze(1)?, builder.shape[1]);
    let checked = builder
        .job
        .map((classes.shape(), DType::I32), &[&classes], move |x| checked_index(x[0], count))?;
    let operands = [builder.circuit.stored(&checked), builder.position(1)?];
    Ok(builder.circuit.computed(DType::Bool, &operands, are_equal))
}

#[kernel(crate = "crate")]
fn are_equal(x: &[Value]) -> Value {
    x[0] == x[1]
}

/// Returns [`Fold::exponentials`] with a third value, the class's logit.
#[kernel(crate = "crate")]
fn likelihood(dtype: DType, start: [(DType, f64); 3]) -> Fold {
    let fold = Fold::new(start, |[a, a_rest, a_logit], [b, b_rest, b_logit]| {
        let [largest, rest] = add_exponentials([a, a_rest], [b, b_rest]);
        [largest, rest, a_logit + b_logit]
    });
    fold.of(|x| [x[0], constant(0), select(x[1], x[0], constant(0))]).giving([dtype; 3], |state| {
        let (largest, log_total) = (state[0], excess(state).ln_1p());
        [log_total - (state[2] - largest), largest, log_total]
    })
}

pub(super) fn losses(
    _: &ClassLosses,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let (dtype, operands) = (specs[0].dtype(), [x[0], is_class(builder, x[1])?]);
    let fold = likelihood(dtype, [(dtype, f64::NEG_INFINITY), (dtype, -1.0), (dtype, 0.0)]);
    let results = builder.fold(&operands, &[1], &fold)?;
    results.into_iter().zip(specs).map(|(result, spec)| builder.result(result, spec)).collect()
}

#[kernel(crate = "crate")]
fn at_logit(x: &[Value]) -> Value {
    let [logit, is_class, largest, log_total, at_loss] = [x[0], x[1], x[2], x[3], x[4]];
    let slope =
        (logit - largest - log_total).exp() - select(is_class, logit.like(1), logit.like(0));
    select(at_loss == 0, at_loss, slope * at_loss)
}

pub(super) fn gradient(
    _: &ClassLossesGrad,
    builder: &mut Builder<'_>,
    x: &[Wire],
    specs: &[Spec],
) -> Result<Vec<Wire>> {
    let mut operands = vec![x[0], is_class(builder, x[1])?];
    for &by_example in &x[2..] {
        let beside_logits = builder.tensor(by_example).unsqueeze(1)?;
        operands.push(builder.circuit.stored(&beside_logits));
    }
    Ok(vec![builder.circuit.computed(specs[0].dtype(), &operands, at_logit)])
}
