//! Losses over classes along axis 1.

use overdub_core::op::{self, Op, function};
use overdub_core::ops::IGNORED_CLASS;
use overdub_core::{DType, Result, Tensor, ensure};

use super::{Losses, focus};

/// Cross-entropy with options. Without any, its mean is [`ops::cross_entropy`](overdub_core::ops::cross_entropy).
///
/// ```
/// use overdub::loss::CrossEntropy;
/// use overdub::prelude::*;
///
/// let (logits, classes) = (Tensor::zeros([2, 3], DType::F32)?, Tensor::from_vec(vec![2, 0], [2])?);
/// let losses = CrossEntropy::new().smoothing(0.1).ignore(0).of(&logits, &classes)?;
/// assert!((losses.sum()?.item::<f32>()? - 3f32.ln()).abs() < 1e-6);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropy {
    weights: Option<Tensor>,
    smoothing: f64,
    ignored: i64,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self::new()
    }
}

impl CrossEntropy {
    /// Equal weights and no smoothing. It leaves out [`IGNORED_CLASS`].
    pub fn new() -> Self {
        Self { weights: None, smoothing: 0.0, ignored: IGNORED_CLASS }
    }

    /// How much each class counts. A mean over integer classes divides by the sum of their weights.
    pub fn weights(self, weights: &Tensor) -> Self {
        Self { weights: Some(weights.clone()), ..self }
    }

    /// Sets label smoothing: the fraction of each target that is spread evenly over all classes.
    pub fn smoothing(self, smoothing: f64) -> Self {
        Self { smoothing, ..self }
    }

    /// Sets the class whose examples are ignored. Any other class that is out of range is an error.
    pub fn ignore(self, ignored: i64) -> Self {
        Self { ignored, ..self }
    }

    /// Computes the losses for `logits` of `[batch, classes, …]`. The target is integer classes of
    /// `[batch, …]`, or probabilities of the logits' shape.
    #[track_caller]
    pub fn of(&self, logits: &Tensor, target: &Tensor) -> Result<Losses> {
        function("cross_entropy", &[logits, target], || {
            let (classes, smoothing) = (logits.size(1)?, self.smoothing);
            ensure!(
                (0.0..=1.0).contains(&smoothing),
                Invalid,
                "the smoothing {smoothing} isn't between 0 and 1"
            );
            if self.weights.is_none() && smoothing == 0.0 && !target.dtype().is_float() {
                let (counted, places) = places(logits, target, self.ignored)?;
                let results =
                    op::apply(&op::ClassLosses::default(), &[logits, &places.squeeze(1)?])?;
                let total = counted.cast(results[0].dtype())?.sum_all()?;
                return Ok(Losses { each: counted.select(&results[0], 0)?, divisors: Some(total) });
            }
            let logs = logits.promoted()?.log_softmax(1)?;
            let weights = match &self.weights {
                Some(weights) => {
                    ensure!(
                        weights.shape() == [classes],
                        Invalid,
                        "there must be one weight for each of {classes} classes"
                    );
                    weights
                        .promoted()?
                        .reshape([&[classes], &vec![1; logs.rank() - 2][..]].concat())?
                }
                None => logs.full_like(1)?,
            };
            let surprises = (-logs * &weights)?;
            let smoothed = |surprise: Tensor| match smoothing {
                0.0 => Ok(surprise),
                _ => (surprise * (1.0 - smoothing))? + surprises.mean(1)? * smoothing,
            };
            if target.dtype().is_float() {
                ensure!(
                    target.dims() == logits.dims(),
                    Invalid,
                    "probabilities need the shape of the logits"
                );
                let expected =
                    (target.ne(0)?.select(&surprises, 0)? * target.promoted())?.sum(1)?;
                return Ok(Losses { each: smoothed(expected)?, divisors: None });
            }
            let (counted, places) = places(logits, target, self.ignored)?;
            let at_label =
                |x: &Tensor| x.broadcast_to(logits.dims())?.gather(1, &places)?.squeeze(1);
            let total = counted.select(&at_label(&weights)?, 0)?.sum_all()?;
            Ok(Losses {
                each: counted.select(&smoothed(at_label(&surprises)?)?, 0)?,
                divisors: Some(total),
            })
        })
    }
}

/// Returns a mask of the examples that aren't ignored, and indices that gather each one's class.
fn places(logits: &Tensor, classes: &Tensor, ignored: i64) -> Result<(Tensor, Tensor)> {
    ensure!(classes.dtype() != DType::Bool, DType, "classes must be integers");
    let classes = classes.cast(DType::I64)?;
    op::CrossEntropy::default().infer(&[logits, &classes])?;
    let counted = classes.ne(ignored)?;
    let places = counted.select(&classes, 0)?.unsqueeze(1)?;
    Ok((counted, places))
}

/// Cross-entropy, times the chance of a wrong class to the power `gamma` (Lin and others, 2017).
#[track_caller]
pub fn focal(logits: &Tensor, classes: &Tensor, gamma: f64) -> Result<Losses> {
    function("focal", &[logits, classes], || {
        ensure!(!classes.dtype().is_float(), DType, "classes must be integers");
        let Losses { each, divisors } = CrossEntropy::new().of(logits, classes)?;
        let miss = ((-&each)?.expm1()? * -1)?;
        Ok(Losses { each: (each * focus(&miss, gamma))?, divisors })
    })
}
