//! The rules of ops that choose, move, or work on each element alone.

use std::f64::consts::{PI, TAU};

use overdub_core::op::*;
use overdub_core::{DType, Result, Tensor};

use super::Step;
use super::interval::{Interval, epsilon, size};
use crate::symbolic::{is_square, only_moves};

/// The margin for arithmetic, in epsilons: the operation rounds once, and widening rounds again.
const ARITHMETIC: f64 = 2.0;
/// The margin for functions, in epsilons. A kernel such as `exp` is a few units off at an
/// interval's ends, and as many at a point between them.
const FUNCTION: f64 = 16.0;

fn is_rising(activation: &Activation) -> bool {
    use Activation::*;
    match *activation {
        LeakyRelu { slope: factor, .. } | Elu { alpha: factor, .. } => factor >= 0.0,
        Sigmoid { .. }
        | LogSigmoid { .. }
        | Softplus { .. }
        | Softsign { .. }
        | Celu { .. }
        | Selu { .. } => true,
        HardTanh { .. } | Relu6 { .. } | HardSigmoid { .. } | SoftShrink { .. } => true,
        _ => false,
    }
}

fn compared(op: Compare, a: &Interval, b: &Interval) -> Result<Interval> {
    let equal = || -> Result<Interval> {
        let must = a.low.eq(&b.high)?.minimum(a.high.eq(&b.low)?)?;
        Ok(Interval { low: must, high: a.low.le(&b.high)?.minimum(b.low.le(&a.high)?)? })
    };
    Ok(match op {
        Compare::Lt => Interval { low: a.high.lt(&b.low)?, high: a.low.lt(&b.high)? },
        Compare::Le => Interval { low: a.high.le(&b.low)?, high: a.low.le(&b.high)? },
        Compare::Eq => equal()?,
        Compare::Ne => equal().and_then(|equality| {
            Ok(Interval { low: equality.high.not()?, high: equality.low.not()? })
        })?,
    })
}

fn selected(mask: &Interval, a: &Interval, b: &Interval) -> Result<Interval> {
    let pick = |a: &Tensor, b: &Tensor, either: Result<Tensor>| {
        mask.low.select(a, mask.high.select(&either?, b)?)
    };
    Ok(Interval {
        low: pick(&a.low, &b.low, a.low.minimum(&b.low))?,
        high: pick(&a.high, &b.high, a.high.maximum(&b.high))?,
    })
}

/// Bounds a cosine that is shifted right by `phase`, given its values at the ends of `x`.
fn wave(x: &Interval, ends: Interval, phase: f64) -> Result<Interval> {
    let reaches = |peak: f64| {
        let [low, high] = x.ends().map(|end| (end - peak)? / TAU);
        let turns = Interval { low: low?, high: high? }.widened(4.0, 1.0)?;
        turns.high.floor()?.lt(&turns.low)?.not()
    };
    let ends = Interval::hull([Ok(ends.low), Ok(ends.high)])?;
    let (low, high) = (
        reaches(phase + PI)?.not()?.select(&ends.low, -1)?,
        reaches(phase)?.not()?.select(&ends.high, 1)?,
    );
    Interval { low, high }.widened(FUNCTION, 1.0)
}

/// Bounds a power. It is monotonic in each input while the base keeps its sign, so the extremes are
/// at the ends or at a base of 0.
fn power(base: &Interval, exponent: &Interval) -> Result<Interval> {
    let is_fixed = exponent.low.eq(&exponent.high)?;
    let is_whole = is_fixed.minimum(exponent.low.floor()?.eq(&exponent.low)?)?;
    let [low, high] = base.ends().map(|end| is_whole.select(end, end.relu()?));
    let (low, high) = (low?, high?);
    let bases = [&low.relu()?.minimum(&high)?, &low, &high];
    let hull =
        Interval::hull(bases.iter().flat_map(|base| exponent.ends().map(|end| base.pow(end))))?;
    let has_pole = base.holds_zero()?.minimum(exponent.low.lt(0)?)?;
    hull.widened(FUNCTION, 0.0)?
        .unknown_where(&has_pole.maximum(base.low.lt(0)?.minimum(is_fixed.not()?)?)?)
}

impl Step<'_> {
    /// Returns the bounds of an op that never rounds, or `None` for any other op.
    pub(super) fn exact(&self) -> Result<Option<Vec<Interval>>> {
        let (op, x) = (self.call.op(), &self.inputs);
        let is_rising = match op.primitive() {
            Some(Primitive::Unary(op)) => matches!(op, Unary::Relu | Unary::Sign),
            Some(Primitive::Math(function)) => {
                let Properties { trend, accuracy, .. } = function.properties();
                accuracy == Accuracy::Exact && !matches!(trend, Trend::Wave(_))
            }
            Some(Primitive::Binary(op)) => matches!(op, Binary::Maximum | Binary::Minimum),
            Some(Primitive::Reduce(op)) => matches!(op.reduction, Reduction::Max | Reduction::Min),
            Some(Primitive::Gather(_)) => !self.is_bounded[1],
            Some(Primitive::Select(_)) => !self.is_bounded[0],
            Some(Primitive::Cast(&Cast { dtype: to, .. })) => {
                let from = x[0].low.dtype();
                // An integer wraps unless it gets wider, and a float rounds.
                from == DType::Bool
                    || !to.is_float() && (from.is_float() || from.size() < to.size())
            }
            _ => {
                only_moves(op)
                    || matches!(op.downcast_ref(), Some(Pooling { kind: PoolKind::Max, .. }))
            }
        };
        if is_rising {
            return self.at_ends().map(Some);
        }
        let is_float = x[0].low.dtype().is_float();
        let result = match op.primitive() {
            Some(Primitive::Compare(&op)) => compared(op, &x[0], &x[1])?,
            Some(Primitive::Select(_)) => selected(&x[0], &x[1], &x[2])?,
            Some(Primitive::Unary(Unary::Abs)) if is_float => x[0].abs()?,
            Some(Primitive::Unary(Unary::Neg)) if is_float => {
                Interval { low: (-&x[0].high)?, high: (-&x[0].low)? }
            }
            _ => return Ok(None),
        };
        Ok(Some(vec![result]))
    }

    fn function(&self, op: Math) -> Result<Interval> {
        let Properties { least_input, trend, sign, accuracy, .. } = op.properties();
        let mut x = self.inputs[0].clone();
        if least_input.is_finite() {
            x = x.clamped(least_input, f64::INFINITY)?;
        }
        let [low, high] = x.ends().map(|end| apply(&op, &[end])?.one());
        let ends = Interval { low: low?, high: high? };
        if let Trend::Wave(peak) = trend {
            return wave(&x, ends, peak);
        }
        let y = ends
            .widened(if accuracy == Accuracy::Approximate { FUNCTION } else { ARITHMETIC }, 0.0)?;
        if sign == Sign::NonNegative { y.clamped(0.0, f64::INFINITY) } else { Ok(y) }
    }

    fn binary(&self, op: Binary) -> Result<Option<Interval>> {
        let (a, b) = (&self.inputs[0], &self.inputs[1]);
        let corners = || {
            Interval::hull(
                a.ends().into_iter().flat_map(|a| b.ends().map(|b| apply(&op, &[a, b])?.one())),
            )
        };
        // A fused kernel may add in another order, so the margin is relative to the operands'
        // magnitudes.
        let of_sum = |low: Result<Tensor>,
                      high: Result<Tensor>,
                      [b_low, b_high]: [&Tensor; 2]|
         -> Result<Interval> {
            let margin = |a: &Tensor, b: &Tensor| (size(a) + size(b)?)? * (ARITHMETIC * epsilon(a));
            Ok(Interval {
                low: (low - margin(&a.low, b_low)?)?,
                high: (high + margin(&a.high, b_high)?)?,
            })
        };
        Ok(Some(match op {
            Binary::Add => of_sum(&a.low + &b.low, &a.high + &b.high, b.ends())?,
            Binary::Sub => of_sum(&a.low - &b.high, &a.high - &b.low, [&b.high, &b.low])?,
            Binary::Mul if is_square(self.call) => {
                let Interval { low, high } = a.abs()?;
                Interval { low: low.square()?, high: high.square()? }
                    .widened(ARITHMETIC, 0.0)?
                    .clamped(0.0, f64::INFINITY)?
            }
            Binary::Mul => corners()?.widened(ARITHMETIC, 0.0)?,
            Binary::Div => corners()?.widened(ARITHMETIC, 0.0)?.unknown_where(&b.holds_zero()?)?,
            Binary::Pow => power(a, b)?,
            _ => return Ok(None),
        }))
    }

    pub(super) fn arithmetic(&self) -> Result<Option<Interval>> {
        let op = self.call.op();
        let rising = |roundings, floor| self.at_ends()?[0].widened(roundings, floor).map(Some);
        match op.primitive() {
            Some(Primitive::Math(&function)) => self.function(function).map(Some),
            Some(Primitive::Binary(&binary)) => self.binary(binary),
            Some(Primitive::Cast(_)) => rising(ARITHMETIC, 0.0),
            _ if op.downcast_ref().is_some_and(is_rising) => rising(FUNCTION, 1.0),
            _ => Ok(None),
        }
    }
}
