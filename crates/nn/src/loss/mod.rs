//! Losses. Each returns [`Losses`], which you then average, sum or take one by one.
//!
//! A prediction and its target must have the same shape, so that `[n, 1]` against `[n]` is an error
//! and not a matrix. Losses of 16-bit floats are `f32`.
//!
//! ```
//! use overdub::loss;
//! use overdub::prelude::*;
//!
//! let guess = Tensor::from_vec(vec![1.0f32, 4.0], [2])?;
//! assert_eq!(loss::mse(&guess, &guess.full_like(2)?)?.mean()?.item::<f32>()?, 2.5);
//! # Ok::<(), overdub::Error>(())
//! ```

mod classes;
mod ctc;

pub use classes::{CrossEntropy, focal};
pub use ctc::ctc;
use overdub_core::op::function;
use overdub_core::{Result, Tensor, ensure};

/// The loss of each element or example.
#[derive(Clone, Debug)]
#[must_use]
pub struct Losses {
    each: Tensor,
    /// What each loss is divided by in the mean. With `None`, it is the number of losses.
    divisors: Option<Tensor>,
}

impl Losses {
    /// Returns the mean loss, as PyTorch's default reduction does.
    #[track_caller]
    pub fn mean(self) -> Result<Tensor> {
        match self.divisors {
            Some(divisors) => (self.each / divisors)?.sum_all(),
            None => self.each.mean(..),
        }
    }

    /// Returns the sum of the losses.
    #[track_caller]
    pub fn sum(self) -> Result<Tensor> {
        self.each.sum_all()
    }

    /// Returns the unreduced losses.
    pub fn each(self) -> Tensor {
        self.each
    }
}

/// Checks a prediction and its target, and applies a formula to them.
#[track_caller]
fn paired(
    name: &str,
    [x, target]: [&Tensor; 2],
    each: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Losses> {
    function(name, &[x, target], || {
        ensure!(
            x.dims() == target.dims(),
            Invalid,
            "the prediction and the target need the same shape"
        );
        ensure!(
            x.dtype().is_float() && target.dtype().is_float(),
            DType,
            "both must be floats; convert with `cast`"
        );
        Ok(Losses { each: each(&x.promoted()?, &target.promoted()?)?, divisors: None })
    })
}

fn check_not_negative(name: &str, value: f64) -> Result<()> {
    ensure!(value >= 0.0, Invalid, "{name} is {value}, but can't be negative");
    Ok(())
}

/// The squared error.
#[track_caller]
pub fn mse(x: &Tensor, target: &Tensor) -> Result<Losses> {
    paired("mse", [x, target], |x, target| (x - target)?.square())
}

/// The absolute error. Its gradient at 0 is 0.
#[track_caller]
pub fn mae(x: &Tensor, target: &Tensor) -> Result<Losses> {
    paired("mae", [x, target], |x, target| (x - target)?.abs())
}

/// The squared difference of `log(x + offset)` and `log(target + offset)`. Flux's offset is the
/// type's epsilon, and that of scikit-learn is 1.
#[track_caller]
pub fn msle(x: &Tensor, target: &Tensor, offset: f64) -> Result<Losses> {
    paired("msle", [x, target], |x, target| {
        check_not_negative("the offset", offset)?;
        ((x + offset)?.log()? - (target + offset)?.log())?.square()
    })
}

/// The Huber loss: half the squared error up to `delta`, and linear beyond it.
#[track_caller]
pub fn huber(x: &Tensor, target: &Tensor, delta: f64) -> Result<Losses> {
    paired("huber", [x, target], |x, target| {
        ensure!(delta > 0.0, Invalid, "delta is {delta}, but must be positive");
        let error = (x - target)?;
        let held = error.hard_tanh(-delta, delta)?;
        (error - &held * 0.5) * held
    })
}

/// The cross-entropy of targets from 0 to 1, under the sigmoid of `logits`.
#[track_caller]
pub fn binary_cross_entropy(logits: &Tensor, target: &Tensor) -> Result<Losses> {
    paired("binary_cross_entropy", [logits, target], surprise)
}

fn surprise(logits: &Tensor, target: &Tensor) -> Result<Tensor> {
    (logits.softplus()? * (1.0 - target))? - logits.log_sigmoid() * target
}

/// [`binary_cross_entropy`], times the chance of a wrong answer to the power `gamma` (Lin and others,
/// 2017). With `alpha`, positive targets weigh that much, and negative ones `1 - alpha`.
#[track_caller]
pub fn binary_focal(
    logits: &Tensor,
    target: &Tensor,
    gamma: f64,
    alpha: Option<f64>,
) -> Result<Losses> {
    paired("binary_focal", [logits, target], |logits, target| {
        ensure!(
            alpha.is_none_or(|alpha| (0.0..=1.0).contains(&alpha)),
            Invalid,
            "alpha must be between 0 and 1"
        );
        let miss = ((logits.sigmoid()? * (1.0 - target))? + (-logits)?.sigmoid() * target)?;
        let each = (surprise(logits, target)? * focus(&miss, gamma))?;
        alpha
            .iter()
            .try_fold(each, |each, &alpha| each * ((target * (2.0 * alpha - 1.0))? + (1.0 - alpha)))
    })
}

/// `miss` to the power `gamma`, with a finite slope at 0.
fn focus(miss: &Tensor, gamma: f64) -> Result<Tensor> {
    check_not_negative("gamma", gamma)?;
    let is_some = miss.ne(0)?;
    is_some.select(&is_some.select(miss, 1)?.pow(gamma)?, 0f64.powf(gamma))
}

/// The Kullback-Leibler divergence of log-probabilities from `target`'s probabilities, term by term.
/// Its mean is over the batch along axis 0, which is PyTorch's `batchmean`.
#[track_caller]
pub fn kl_divergence(log_probabilities: &Tensor, target: &Tensor) -> Result<Losses> {
    let Losses { each, .. } =
        paired("kl_divergence", [log_probabilities, target], |logs, target| {
            let counts = target.ne(0)?;
            target * counts.select(&(counts.select(target, 1)?.log() - logs)?, 0)
        })?;
    let batch = if each.rank() > 1 { each.dims()[0] } else { 1.into() };
    Ok(Losses { divisors: Some((each.full_like(0)? + batch)?), each })
}

/// The negative log-likelihood of counts under Poisson rates, less the term that has no gradient.
#[track_caller]
pub fn poisson(log_rates: &Tensor, counts: &Tensor) -> Result<Losses> {
    paired("poisson", [log_rates, counts], |logs, counts| logs.exp()? - counts * logs)
}

/// `max(0, 1 - score × sign)`, for signs of ±1. Its gradient on the margin is 0.
#[track_caller]
pub fn hinge(scores: &Tensor, signs: &Tensor) -> Result<Losses> {
    paired("hinge", [scores, signs], |scores, signs| (1.0 - (scores * signs)?)?.relu())
}

/// The square of [`hinge`].
#[track_caller]
pub fn squared_hinge(scores: &Tensor, signs: &Tensor) -> Result<Losses> {
    paired("squared_hinge", [scores, signs], |scores, signs| hinge(scores, signs)?.each.square())
}

/// The loss of a siamese network, from the distance within each pair (Hadsell and others, 2006). It
/// is `distance²` for a pair that is alike, whose target is 0, and `max(0, margin - distance)²` for
/// one that differs, whose target is 1.
#[track_caller]
pub fn contrastive(distances: &Tensor, differs: &Tensor, margin: f64) -> Result<Losses> {
    paired("contrastive", [distances, differs], |distances, differs| {
        check_not_negative("the margin", margin)?;
        let shortfall = (margin - distances)?.relu()?;
        (distances.square()? * (1.0 - differs))? + shortfall.square()? * differs
    })
}

/// `1 - (2 Σ p t + smoothing) / (Σ p + Σ t + smoothing)` for each example along axis 0, from
/// probabilities `p` and targets `t`.
#[track_caller]
pub fn dice(probabilities: &Tensor, target: &Tensor, smoothing: f64) -> Result<Losses> {
    paired("dice", [probabilities, target], |p, t| {
        check_not_negative("the smoothing", smoothing)?;
        let total = |x: Tensor| x.flatten(1)?.sum(1)? + smoothing;
        1.0 - (total(((p * t)? * 2)?)? / total((p + t)?))?
    })
}

/// `1 - (TP + smoothing) / (TP + alpha FP + beta FN + smoothing)` for each example along axis 0
/// (Salehi and others, 2017). The true positives, false positives and false negatives are sums over
/// the probabilities. A `beta` above `alpha` favours recall, and the paper has `[0.3, 0.7]`.
#[track_caller]
pub fn tversky(
    probabilities: &Tensor,
    target: &Tensor,
    [alpha, beta]: [f64; 2],
    smoothing: f64,
) -> Result<Losses> {
    paired("tversky", [probabilities, target], |p, t| {
        check_not_negative("alpha", alpha)?;
        check_not_negative("beta", beta)?;
        check_not_negative("the smoothing", smoothing)?;
        let total = |x: Result<Tensor>| x?.flatten(1)?.sum(1);
        let hits = (total(p * t)? + smoothing)?;
        let errors = ((total(p * (1.0 - t))? * alpha)? + total(t * (1.0 - p))? * beta)?;
        &errors / (hits + &errors)
    })
}
