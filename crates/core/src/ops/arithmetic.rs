//! Element-wise functions that are a line or two of others.

use super::create::arange;
use crate::error::ensure;
use crate::op::function;
use crate::{DType, Result, Scalar, Tensor};

/// More element-wise functions.
impl Tensor {
    /// `x × x`.
    #[track_caller]
    pub fn square(&self) -> Result<Self> {
        self * self
    }

    /// Rounds up. Its gradient is 0.
    #[track_caller]
    pub fn ceil(&self) -> Result<Self> {
        self.formula("ceil", |x| (-x)?.floor().and_then(|below| -below))
    }

    /// The nearest value from `low` to `high`, which keeps NaN. Its gradient at a bound is 1.
    #[track_caller]
    pub fn clamp(&self, low: impl Into<Scalar>, high: impl Into<Scalar>) -> Result<Self> {
        let (low, high) = (low.into(), high.into());
        function("clamp", &[self], || {
            ensure!(
                low.to_f64() <= high.to_f64(),
                Invalid,
                "the bounds {low} and {high} aren't in order"
            );
            if self.is_unused_gradient() && (low.to_f64()..=high.to_f64()).contains(&0.0) {
                return Ok(self.clone());
            }
            let (low, high) = (self.scalar(low)?, self.scalar(high)?);
            self.lt(&low)?.select(&low, self.gt(&high)?.select(&high, self))
        })
    }

    /// Returns a mask that is true where an element is NaN.
    #[track_caller]
    pub fn is_nan(&self) -> Result<Self> {
        self.ne(self)
    }

    /// Returns a mask that is true where a float is neither infinite nor NaN.
    #[track_caller]
    pub fn is_finite(&self) -> Result<Self> {
        function("is_finite", &[self], || {
            self.expect_float().and_then(|()| self.abs()?.lt(f64::INFINITY))
        })
    }

    /// The opposite of each bool.
    #[track_caller]
    pub fn not(&self) -> Result<Self> {
        function("not", &[self], || self.expect_dtype(DType::Bool).and_then(|()| self.eq(false)))
    }

    /// Zeroes what lies above a diagonal of the last two axes. The main one is 0, and 1 is above it.
    #[track_caller]
    pub fn tril(&self, diagonal: i64) -> Result<Self> {
        function("tril", &[self], || self.diagonals()?.le(diagonal)?.select(self, 0))
    }

    /// Zeroes what lies below a diagonal, numbered as for [`tril`](Self::tril).
    #[track_caller]
    pub fn triu(&self, diagonal: i64) -> Result<Self> {
        function("triu", &[self], || self.diagonals()?.ge(diagonal)?.select(self, 0))
    }

    /// Returns a matrix, over the last two axes, of each column index minus each row index.
    pub(super) fn diagonals(&self) -> Result<Self> {
        let along = |axis: i32| arange(self.dim(axis)?, self.device());
        along(-1) - along(-2)?.unsqueeze(1)?
    }
}
