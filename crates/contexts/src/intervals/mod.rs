//! Bounds on every output, from bounds on the inputs.
//!
//! The bounds are computed by ordinary ops, so they have gradients, and a network can be trained on
//! its own bounds.
//!
//! ```
//! use overdub::contexts::intervals::bounds;
//! use overdub::prelude::*;
//!
//! let (low, high) = (Tensor::full([], -1, DType::F32)?, Tensor::full([], 2, DType::F32)?);
//! let (low, high) = bounds(&low, &high, |x| x.square()? + 1)?;
//! let [low, high] = [low.item::<f32>()?, high.item()?];
//! assert!((0.9999..=1.0).contains(&low) && (5.0..5.0001).contains(&high));
//! # Ok::<(), overdub::Error>(())
//! ```

mod elementwise;
mod interval;
mod sums;

use interval::Interval;
use overdub_core::backend::Storage;
use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::{Precision, Spec, precision_of};
use overdub_core::{Adapt, Result, Tensor, ensure, within};

use crate::host::flattened;
use crate::symbolic::{expect_real, meaning, refusal, through_parts};

const WHAT: &str = "bounds";

/// Returns the float elements of two bounds, after checking that they match and that `low <= high`.
pub(crate) fn ends<T: Adapt>(low: &T, high: &T) -> Result<[Vec<f64>; 2]> {
    expect_real(low, WHAT)?;
    let mut highs = high.tensors()?;
    for (path, x) in low.tensors()? {
        Spec::like(&x).matching(&path, highs.remove(&path))?;
    }
    let (low, high) = (flattened(low)?, flattened(high)?);
    let is_ordered =
        low.len() == high.len() && low.iter().zip(&high).all(|(low, high)| low <= high);
    ensure!(is_ordered, Invalid, "each low bound must be at most its high one");
    Ok([low, high])
}

/// Returns lower and upper bounds on each element of `function`'s result, for any argument between
/// `low` and `high`. Tensors that aren't floats are taken from `low`. A bool's lower bound says
/// where it must be true, and its upper bound where it may be.
///
/// The bounds hold for the exact result and for the CPU's rounded one, wherever no op makes a NaN.
/// The function can't read a value that depends on its argument. An op that has neither a rule nor
/// a decomposition is an error, as are 16-bit floats.
pub fn bounds<T: Adapt, U: Adapt>(
    low: &T,
    high: &T,
    function: impl FnOnce(&T) -> Result<U>,
) -> Result<(U, U)> {
    ends(low, high)?;
    let (mut highs, owner) = (high.tensors()?, Bounding::default());
    let argument = low.adapt(|leaf| match (leaf.tensor(), highs.remove(leaf.path())) {
        (low, Some(high)) if low.dtype().is_float() => {
            owner.standing_for(&Spec::like(low), Interval { low: low.clone(), high })
        }
        (low, _) => Ok(low.clone()),
    })?;
    let result = within(owner.clone(), || function(&argument))?;
    let end =
        |pick: fn(Interval) -> Tensor| result.adapt(|leaf| Ok(pick(owner.interval(leaf.tensor()))));
    Ok((end(|interval| interval.low)?, end(|interval| interval.high)?))
}

/// [`bounds`] for an argument whose floats are each within `radius` of `centre`'s.
pub fn around<T: Adapt, U: Adapt>(
    centre: &T,
    radius: f64,
    function: impl FnOnce(&T) -> Result<U>,
) -> Result<(U, U)> {
    ensure!(radius >= 0.0, Invalid, "the radius can't be {radius}");
    let end = |side: f64| {
        centre.adapt(|leaf| match leaf.tensor() {
            // Adding the radius rounds, so a little more is added.
            x if x.dtype().is_float() && radius > 0.0 => {
                let slack = ((x.stop_gradient()?.abs()? + radius)? * (2.0 * interval::epsilon(x)))?;
                x + (slack + radius)? * side
            }
            x => Ok(x.clone()),
        })
    };
    bounds(&end(-1.0)?, &end(1.0)?, function)
}

/// The context that propagates bounds. The `Arc`'s address distinguishes its placeholders from
/// those of an enclosing call.
#[derive(Clone, Default)]
struct Bounding(std::sync::Arc<u8>);

struct Bounded(Bounding, Interval);

impl Bounding {
    fn standing_for(&self, spec: &Spec, interval: Interval) -> Result<Tensor> {
        Storage::placeholder(spec, Bounded(self.clone(), interval))
    }

    fn known<'a>(&self, x: &'a Tensor) -> Option<&'a Interval> {
        meaning(x)
            .filter(|Bounded(owner, _)| std::sync::Arc::ptr_eq(&owner.0, &self.0))
            .map(|entry| &entry.1)
    }

    fn interval(&self, x: &Tensor) -> Interval {
        self.known(x).cloned().unwrap_or_else(|| Interval { low: x.clone(), high: x.clone() })
    }
}

/// An op with a bounded input.
struct Step<'a> {
    call: Call<'a>,
    inputs: Vec<Interval>,
    /// For each input, whether it is an interval rather than a single value.
    is_bounded: Vec<bool>,
}

impl Context for Bounding {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let is_bounded = Vec::from_iter(call.inputs().iter().map(|x| self.known(x).is_some()));
        if !is_bounded.contains(&true) {
            return call.proceed();
        }
        let dtypes =
            call.inputs().iter().map(|x| x.dtype()).chain(call.specs().iter().map(Spec::dtype));
        let may_round = precision_of(call.op()) == Some(Precision::Bf16);
        if may_round || dtypes.into_iter().any(|dtype| dtype.is_half()) {
            return Err(refusal(call, "bounds in 16 bits; cast to f32"));
        }
        let step = Step {
            call,
            inputs: call.inputs().iter().map(|x| self.interval(x)).collect(),
            is_bounded,
        };
        let Some(results) =
            step.exact()?.map_or_else(|| step.rounded(), |rounded| Ok(Some(rounded)))?
        else {
            return through_parts(call, WHAT);
        };
        let stand_in = |(Interval { low, high }, spec): (Interval, &Spec)| {
            let [low, high] = [low, high].map(|bound| {
                if bound.shape() == spec.shape() {
                    Ok(bound)
                } else {
                    bound.broadcast_to(spec.shape())
                }
            });
            self.standing_for(spec, Interval { low: low?, high: high? })
        };
        results.into_iter().zip(call.specs()).map(stand_in).collect()
    }
}

impl Step<'_> {
    /// Applies the op to the lower ends and to the upper ends. That bounds an op that is
    /// nondecreasing in every input.
    fn at_ends(&self) -> Result<Vec<Interval>> {
        let run = |pick: fn(&Interval) -> &Tensor| {
            self.call.proceed_with(&Vec::from_iter(self.inputs.iter().map(pick)))
        };
        let (lows, highs) = (run(|interval| &interval.low)?, run(|interval| &interval.high)?);
        Ok(lows
            .iter()
            .zip(highs.iter())
            .map(|(low, high)| Interval { low: low.clone(), high: high.clone() })
            .collect())
    }

    /// Returns the bounds of an op that rounds. Arithmetic on integers wraps, so it has no rule.
    fn rounded(&self) -> Result<Option<Vec<Interval>>> {
        if !self.call.specs().iter().all(|spec| spec.dtype().is_float()) {
            return Ok(None);
        }
        let result =
            self.arithmetic()?.map_or_else(|| self.sum(), |interval| Ok(Some(interval)))?;
        result.map(|interval| Ok(vec![interval.without_nans()?])).transpose()
    }
}
