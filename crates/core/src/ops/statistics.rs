//! Counting elements, reducing them by group, and putting them on a common scale.

use crate::error::ensure;
use crate::op::function;
use crate::{Axes, Axis, DType, Keep, Result, Size, Tensor};

/// Counting.
impl Tensor {
    /// Whether any element along the axes is true or isn't zero. Of no elements it is false.
    #[track_caller]
    pub fn any(&self, axes: impl Axes) -> Result<Self> {
        function("any", &[self], || self.cast(DType::Bool)?.sum(axes)?.ne(0))
    }

    /// Whether every element along the axes is true or isn't zero. Of no elements it is true.
    #[track_caller]
    pub fn all(&self, axes: impl Axes) -> Result<Self> {
        function("all", &[self], || self.eq(0)?.sum(axes)?.eq(0))
    }

    /// Counts how often each integer from 0 up to `bins` occurs. Any other integer is an error. To add
    /// up weights instead, use [`scatter`](Self::scatter).
    #[track_caller]
    pub fn bincount(&self, bins: impl Into<Size>) -> Result<Self> {
        function("bincount", &[self], || self.elements()?.tally(0, bins.into()))
    }

    /// Counts the floats in each of `bins` equal parts of the range from `low` to `high`, as `i64`s.
    /// The last part includes `high`. NaNs, and elements outside the range, aren't counted.
    #[track_caller]
    pub fn histogram(&self, bins: usize, low: f64, high: f64) -> Result<Self> {
        function("histogram", &[self], || {
            self.expect_float()?;
            let is_range = low < high && (high - low).is_finite();
            ensure!(is_range && bins > 0, Invalid, "{low} to {high} can't be cut into {bins} bins");
            let x = self.promoted()?.elements()?;
            let is_inside = (x.ge(low)? & x.le(high))?;
            let places = ((is_inside.select(&(x - low)?, 0)? * bins as f64)? / (high - low))?;
            let places = places.cast(DType::I64)?.minimum(Size::from(bins) - 1)?;
            is_inside.cast(DType::I64)?.scatter(0, &places, bins)
        })
    }
}

/// Reductions of the elements that share an index, like [`scatter`](Self::scatter). A position that no
/// index names gets 0.
impl Tensor {
    /// The mean of the floats that are sent to each of `size` positions along an axis.
    #[track_caller]
    pub fn scatter_mean(
        &self,
        axis: impl Axis,
        indices: &Self,
        size: impl Into<Size>,
    ) -> Result<Self> {
        let size = size.into();
        self.formula("scatter_mean", |x| {
            let counts = indices.tally(axis, size)?;
            x.scatter(axis, indices, size)? / counts.maximum(1)?.cast(x.dtype())
        })
    }

    /// The largest element that is sent to each of `size` positions along an axis, or NaN if there is
    /// one. Ties share the gradient equally.
    #[track_caller]
    pub fn scatter_max(
        &self,
        axis: impl Axis,
        indices: &Self,
        size: impl Into<Size>,
    ) -> Result<Self> {
        function("scatter_max", &[self, indices], || {
            let (axis, size) = (axis.resolve(self.rank())?, size.into());
            indices.expect("the indices", self.dims(), indices)?;
            let counts = indices.tally(axis, size)?;
            // Sorting by value, and then stably by index, puts each group's largest at its end. A
            // zero goes in front, for the empty groups.
            let constant = self.stop_gradient()?;
            let (sorted, order) = constant.sort(axis, false)?;
            let by_group = indices.gather(axis, &order)?.argsort(axis, false)?;
            let grouped = sorted.gather(axis, &by_group)?;
            let ends = counts.ne(0)?.select(&counts.cumsum(axis)?, 0)?;
            let largest =
                grouped.bordered(axis, [1.into(), 0.into()], 0.into())?.gather(axis, &ends)?;
            if !self.dtype().is_float() {
                return Ok(largest);
            }
            // This adds zeros, which carry the winners' derivatives.
            let wins = (constant.eq(largest.gather(axis, indices))? & constant.is_finite())?;
            let zeros = (wins.select(self, 0)? - wins.select(&constant, 0))?;
            let winners = wins.cast(DType::I64)?.scatter(axis, indices, size)?.maximum(1)?;
            largest + zeros.scatter(axis, indices, size)? / winners.cast(self.dtype())
        })
    }

    /// The smallest element that is sent to each position, with the rules of
    /// [`scatter_max`](Self::scatter_max).
    #[track_caller]
    pub fn scatter_min(
        &self,
        axis: impl Axis,
        indices: &Self,
        size: impl Into<Size>,
    ) -> Result<Self> {
        function("scatter_min", &[self, indices], || {
            let size = size.into();
            // Negating an integer can wrap, but inverting its bits always reverses the order.
            let reversed = |x: &Self| if x.dtype().is_float() { -x } else { !x };
            let smallest = reversed(&reversed(self)?.scatter_max(axis, indices, size)?)?;
            let counts = indices.tally(axis, size)?;
            counts.ne(0)?.select(&smallest, 0)
        })
    }
}

/// Putting floats on a common scale.
impl Tensor {
    /// Divides by the Euclidean norm along the axes, or by `epsilon` if that is larger.
    #[track_caller]
    pub fn normalize(&self, axes: impl Axes, epsilon: f64) -> Result<Self> {
        self.formula("normalize", |x| {
            check_epsilon(epsilon)?;
            x / x.norm(Keep(axes))?.maximum(epsilon)
        })
    }

    /// Subtracts the mean along the axes, and divides by `√(variance + epsilon)`. The variance has no
    /// correction.
    #[track_caller]
    pub fn standardize(&self, axes: impl Axes, epsilon: f64) -> Result<Self> {
        self.formula("standardize", |x| {
            check_epsilon(epsilon)?;
            let axes = axes.resolve_all(x.rank())?;
            let centred = (x - x.mean(Keep(&axes[..])))?;
            &centred / (centred.square()?.mean(Keep(&axes[..]))? + epsilon)?.sqrt()
        })
    }

    /// Subtracts the smallest element along the axes, and divides by the range plus `epsilon`, so the
    /// results lie from 0 to 1.
    #[track_caller]
    pub fn rescale(&self, axes: impl Axes, epsilon: f64) -> Result<Self> {
        self.formula("rescale", |x| {
            check_epsilon(epsilon)?;
            let axes = axes.resolve_all(x.rank())?;
            let raised = (x - x.min(Keep(&axes[..])))?;
            &raised / (raised.max(Keep(&axes[..]))? + epsilon)
        })
    }
}

fn check_epsilon(epsilon: f64) -> Result<()> {
    ensure!(epsilon >= 0.0 && epsilon.is_finite(), Invalid, "epsilon can't be {epsilon}");
    Ok(())
}
