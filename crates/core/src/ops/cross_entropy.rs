//! Cross-entropy against integer classes, whose gradient takes one pass over the logits.

use super::mask_nan;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, apply, exactly, function, run};
use crate::{DType, Keep, Result, Tensor, size};

/// The class that [`cross_entropy`] leaves out, which is PyTorch's default too.
pub const IGNORED_CLASS: i64 = -100;

/// A composite op for each example's negative log-likelihood. It takes logits of `[batch, classes, …]`,
/// and `i64` classes of `[batch, …]` that are all in range.
///
/// Its results have the classes' shape, and are `f32` for 16-bit logits. They are the losses, the
/// largest logits, and the logarithm of `Σ exp(logit - largest)`. The last two are kept for
/// [`ClassLossesGrad`], and are apart because their sum would round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ClassLosses;

impl Op for ClassLosses {
    identified_by_value!();

    fn name(&self) -> &str {
        "class_losses"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [logits, classes] = exactly(inputs)?;
        logits.expect_float()?;
        classes.expect_dtype(DType::I64)?;
        let fits = matches!(logits.dims(), [batch, _, rest @ ..] if size::must_match(&[&[*batch], rest].concat(), classes.dims()));
        ensure!(fits, Invalid, "logits of [batch, classes, …] need classes of [batch, …]");
        let each = Spec::with_dims(classes.dims(), logits.dtype().promoted(), logits.device());
        Ok([each.clone(), each.clone(), each].into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (logits, classes) = (inputs[0].promoted()?, inputs[1].unsqueeze(1)?);
        let likelihoods = logits.log_softmax(1)?;
        let losses = (-likelihoods.gather(1, &classes)?.squeeze(1)?)?;
        // With no classes there is no largest, and no example that the gather accepts.
        if logits.dim(1)?.hint() == 0 {
            return Ok(Some([losses.clone(), losses.clone(), losses].into()));
        }
        Ok(Some([losses, logits.max(1)?, (-likelihoods.max(1)?)?].into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        if forward.pushes_forward() {
            return Ok(None);
        }
        let [logits, classes] = forward.inputs()?;
        let [largest, log_total] = [forward.output(1)?, forward.output(2)?];
        Ok(Some(Derivative::joint(move |at_results| {
            // Each result's gradient at the logits is the softmax, some one-hot rows, or their difference.
            let at_top = || {
                let is_top = logits.promoted()?.eq(largest.unsqueeze(1)?)?.cast(largest.dtype())?;
                &is_top / is_top.sum(Keep(1))
            };
            let term = |(result, gradient): (usize, &Option<Tensor>)| {
                let gradient = gradient.as_ref()?;
                let scaled = |slopes: Result<Tensor>| {
                    (slopes? * gradient.unsqueeze(1))?.cast(logits.dtype())
                };
                Some(match result {
                    0 => {
                        run(&ClassLossesGrad, &[&logits, &classes, &largest, &log_total, gradient])
                    }
                    1 => scaled(at_top()),
                    _ => scaled(at_top().and_then(|top| logits.promoted()?.softmax(1) - &top)),
                })
            };
            let terms = at_results.iter().enumerate().filter_map(term);
            Ok(vec![terms.reduce(|sum, term| sum? + term).transpose()?, None])
        })))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.merged(self, ..)
    }
}

/// A composite op for the gradient at the logits of [`ClassLosses`]. It takes that op's inputs, its
/// last two results, and the gradient at the losses. The decomposition computes the softmax afresh,
/// so that higher derivatives pass through the logits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ClassLossesGrad;

impl Op for ClassLossesGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        "class_losses_grad"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [logits, classes, rest @ ..] = exactly::<5>(inputs)?;
        for (given, spec) in rest.iter().zip(ClassLosses.infer(&[logits, classes])?.iter()) {
            ensure!(Spec::like(given) == *spec, Invalid, "expected {spec:?} but found {given:?}");
        }
        Ok(Spec::like(logits).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [logits, classes, _, _, at_losses] = exactly(inputs)?;
        let at_losses = at_losses.unsqueeze(1)?;
        let at_class = at_losses.scatter(1, &classes.unsqueeze(1)?, logits.dim(1)?)?;
        let at_logits = (logits.promoted()?.softmax(1)? * &at_losses - at_class)?;
        // An example's logits may be NaN, but its gradient must be zero if nothing depends on it.
        Ok(Some(mask_nan(&at_logits, &at_losses)?.cast(logits.dtype())?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.merged(self, ..)
    }
}

/// The composite behind [`cross_entropy`], of logits and `i64` classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct CrossEntropy;

impl Op for CrossEntropy {
    identified_by_value!();

    fn name(&self) -> &str {
        "cross_entropy"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        ClassLosses.infer(inputs)?;
        Ok(Spec::shaped(&[], inputs[0]).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [logits, classes] = exactly(inputs)?;
        let counted = classes.ne(IGNORED_CLASS)?;
        let [losses, _, _] =
            apply(&ClassLosses, &[logits, &counted.select(classes, 0)?])?.array()?;
        let mean = counted.select(&losses, 0)?.sum(..)? / counted.sum(..)?.cast(losses.dtype());
        Ok(Some(mean?.cast(logits.dtype())?.into()))
    }
}

/// The mean negative log-likelihood of integer `classes` of `[batch, …]`, under `logits` of
/// `[batch, classes, …]`. A class out of range is an error, unless it is [`IGNORED_CLASS`].
#[track_caller]
pub fn cross_entropy(logits: &Tensor, classes: &Tensor) -> Result<Tensor> {
    function("cross_entropy", &[logits, classes], || {
        run(&CrossEntropy, &[logits, &classes.as_indices("cross_entropy")?])
    })
}
