//! An interval as a pair of tensors, and widening it to cover rounding errors.

use overdub_core::{DType, Result, Tensor};

#[derive(Clone)]
pub(super) struct Interval {
    pub(super) low: Tensor,
    pub(super) high: Tensor,
}

/// Returns the machine epsilon for `x`: twice the largest relative error of one rounding.
pub(super) fn epsilon(x: &Tensor) -> f64 {
    if x.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
}

/// Returns the smallest normal number for `x`, which bounds the error of an underflow.
pub(super) fn tiny(x: &Tensor) -> f64 {
    if x.dtype() == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() }
}

/// Returns the magnitude that an operand contributes to a rounding margin. An infinite operand, as
/// in a mask, contributes 0, because it makes the result exactly infinite.
pub(super) fn size(x: &Tensor) -> Result<Tensor> {
    let size = x.stop_gradient()?.abs()?;
    size.lt(f64::INFINITY)?.select(&size, 0)
}

impl Interval {
    /// Returns the element-wise minimum and maximum of some tensors. A NaN, as from `0 × ∞`, counts
    /// as 0.
    pub(super) fn hull(all: impl IntoIterator<Item = Result<Tensor>>) -> Result<Self> {
        let numbers = all
            .into_iter()
            .map(|x| x.and_then(|x| x.eq(&x)?.select(&x, 0)))
            .collect::<Result<Vec<_>>>()?;
        let first = Self { low: numbers[0].clone(), high: numbers[0].clone() };
        numbers[1..].iter().try_fold(first, |all, x| {
            Ok(Self { low: all.low.minimum(x)?, high: all.high.maximum(x)? })
        })
    }

    pub(super) fn ends(&self) -> [&Tensor; 2] {
        [&self.low, &self.high]
    }

    /// The largest absolute value.
    pub(super) fn magnitude(&self) -> Result<Tensor> {
        (-&self.low)?.maximum(&self.high)
    }

    pub(super) fn abs(&self) -> Result<Self> {
        Ok(Self { low: self.low.maximum(-&self.high)?.relu()?, high: self.magnitude()? })
    }

    pub(super) fn holds_zero(&self) -> Result<Tensor> {
        self.low.le(0)?.minimum(self.high.ge(0)?)
    }

    /// Moves each end outwards by `roundings` epsilons of the sum of its magnitude and `floor`.
    pub(super) fn widened(&self, roundings: f64, floor: f64) -> Result<Self> {
        let (share, tiny) = (roundings * epsilon(&self.low), tiny(&self.low));
        let margin = |end: &Tensor| (end.stop_gradient()?.abs()? * share)? + (floor * share + tiny);
        Ok(Self { low: (&self.low - margin(&self.low))?, high: (&self.high + margin(&self.high))? })
    }

    pub(super) fn padded(&self, margin: &Tensor) -> Result<Self> {
        Ok(Self { low: (&self.low - margin)?, high: (&self.high + margin)? })
    }

    pub(super) fn clamped(&self, low: f64, high: f64) -> Result<Self> {
        let [low, high] = self.ends().map(|end| end.maximum(low)?.minimum(high));
        Ok(Self { low: low?, high: high? })
    }

    /// Returns the interval, widened to `[-∞, ∞]` where `mask` is true.
    pub(super) fn unknown_where(&self, mask: &Tensor) -> Result<Self> {
        let known = mask.not()?;
        Ok(Self {
            low: known.select(&self.low, f64::NEG_INFINITY)?,
            high: known.select(&self.high, f64::INFINITY)?,
        })
    }

    /// Replaces each end that is NaN, as from `∞ - ∞`, by an infinite bound.
    pub(super) fn without_nans(self) -> Result<Self> {
        let Self { low, high } = self;
        Ok(Self {
            low: low.eq(&low)?.select(&low, f64::NEG_INFINITY)?,
            high: high.eq(&high)?.select(&high, f64::INFINITY)?,
        })
    }
}
