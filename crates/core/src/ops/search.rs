//! What sorting makes quick: binary search, distinct elements and order statistics.

use super::create::arange;
use super::order::is_below;
use crate::error::ensure;
use crate::op::{Outputs, function};
use crate::{Axis, DType, Result, Size, Tensor, size};

/// Searching, and distinct elements.
impl Tensor {
    /// Returns where each of `values` would be inserted to keep this tensor in ascending order along
    /// its last axis: before any equal elements, or after them if `right` is set.
    ///
    /// A vector is searched for values of any shape. Otherwise each row is searched for one row of
    /// `values`. The rows must be in the order that [`sort`](Self::sort) gives, which isn't checked.
    ///
    /// ```
    /// use overdub::prelude::*;
    ///
    /// let edges = Tensor::from_vec(vec![1, 3, 5], [3])?;
    /// let values = Tensor::from_vec(vec![3, 6, 0], [3])?;
    /// assert_eq!(edges.search_sorted(&values, false)?.to_vec::<i64>()?, [1, 3, 0]);
    /// # Ok::<(), overdub::Error>(())
    /// ```
    #[track_caller]
    pub fn search_sorted(&self, values: &Self, right: bool) -> Result<Self> {
        function("search_sorted", &[self, values], || {
            let (len, last) = (self.size(-1)?, self.rank() - 1);
            values.expect_dtype(self.dtype())?;
            let rows = if last == 0 { values.elements()? } else { values.clone() };
            let fits = rows.rank() == self.rank()
                && size::must_match(&rows.dims()[..last], &self.dims()[..last]);
            ensure!(fits, Invalid, "the values may differ in shape only along the last axis");
            // This counts the elements that precede each value, one bit at a time from the highest.
            let mut counts = rows.scalar(0)?.cast(DType::I64)?.broadcast_to(rows.dims())?;
            for bit in (0..usize::BITS - len.leading_zeros()).rev() {
                let more = (&counts + (1i64 << bit))?;
                let probe = self.gather(last, &(more.minimum(len as i64)? - 1)?)?;
                let precedes =
                    if right { is_below(&rows, &probe)?.not() } else { is_below(&probe, &rows) };
                counts = (more.le(len as i64)? & precedes)?.select(&more, counts)?;
            }
            counts.reshape(values.dims())
        })
    }

    /// Returns a mask that is true where an element equals any of `set`, which may have any shape.
    #[track_caller]
    pub fn is_in(&self, set: &Self) -> Result<Self> {
        function("is_in", &[self, set], || {
            let (sorted, _) = set.elements()?.sort(0, false)?;
            let [start, end] = [false, true].map(|right| sorted.search_sorted(self, right));
            start?.lt(end)? & self.is_nan()?.not()
        })
    }

    /// Returns the distinct elements in ascending order, the index among them of each element of this
    /// tensor, and how often each occurs. Every NaN is distinct.
    ///
    /// ```
    /// use overdub::prelude::*;
    ///
    /// let (values, inverse, counts) = Tensor::from_vec(vec![7, 2, 7], [3])?.unique()?;
    /// assert_eq!(values.to_vec::<i32>()?, [2, 7]);
    /// assert_eq!(inverse.to_vec::<i64>()?, [1, 0, 1]);
    /// assert_eq!(counts.to_vec::<i64>()?, [1, 2]);
    /// # Ok::<(), overdub::Error>(())
    /// ```
    #[track_caller]
    pub fn unique(&self) -> Result<(Self, Self, Self)> {
        function("unique", &[self], || {
            let (sorted, order) = self.elements()?.sort(0, false)?;
            let (values, runs, counts) = sorted.unique_consecutive()?;
            Ok((values, runs.scatter(0, &order, self.count())?.reshape(self.dims())?, counts))
        })
    }

    /// Like [`unique`](Self::unique), but only merges equal elements that are neighbours in row-major
    /// order, and keeps that order. The gradient goes to the first of each run.
    #[track_caller]
    pub fn unique_consecutive(&self) -> Result<(Self, Self, Self)> {
        function("unique_consecutive", &[self], || {
            let (x, positions) = (self.elements()?, arange(self.count(), self.device())?);
            let previous = x.gather(0, &(&positions - 1)?.maximum(0)?)?;
            let starts_run = (x.ne(previous)? | positions.eq(0))?;
            let (values, runs) = (x.masked(&starts_run)?, (starts_run.cumsum(0)? - 1)?);
            let counts = runs.bincount(values.count())?;
            Ok((values, runs.reshape(self.dims())?, counts))
        })
    }

    /// Returns the middle element along an axis, and where it came from. Of two middle elements it
    /// takes the lower, and if there are NaNs it takes the first.
    #[track_caller]
    pub fn median(&self, axis: impl Axis) -> Result<(Self, Self)> {
        function("median", &[self], || {
            let [places] = self.places_of_ranks(axis, [(self.dim(axis)? - 1) / 2])?;
            Ok((self.gather(axis, &places)?.squeeze(axis)?, places.squeeze(axis)?))
        })
    }

    /// Returns the value that lies a `share` of the way through the sorted floats along an axis, or NaN
    /// if there is one. Between two elements it is interpolated linearly.
    #[track_caller]
    pub fn quantile(&self, axis: impl Axis, share: f64) -> Result<Self> {
        self.formula("quantile", |x| {
            ensure!((0.0..=1.0).contains(&share), Invalid, "{share} isn't between 0 and 1");
            let rank = share * x.size(axis)?.saturating_sub(1) as f64;
            let ranks = [rank.floor(), rank.ceil()].map(|rank| Size::from(rank as usize));
            let [low, high] =
                x.places_of_ranks(axis, ranks)?.map(|at| x.gather(axis, &at)?.squeeze(axis));
            if rank.fract() == 0.0 { low } else { low?.lerp(&high?, rank.fract()) }
        })
    }

    /// Finds the elements that would be at these ranks after sorting, or a NaN if the row has one. The
    /// axis is kept, with size 1.
    fn places_of_ranks<const N: usize>(
        &self,
        axis: impl Axis,
        ranks: [Size; N],
    ) -> Result<[Self; N]> {
        ensure!(self.dim(axis)?.hint() > 0, Invalid, "the axis is empty");
        let order = self.argsort(axis, false)?;
        let first_nan = self.argmax(axis)?.unsqueeze(axis.resolve(self.rank())?)?;
        let has_nan = self.gather(axis, &first_nan)?.is_nan()?;
        let place = |&rank: &Size| has_nan.select(&first_nan, order.slice(axis, rank..=rank));
        ranks.iter().map(place).collect::<Result<Outputs>>()?.array()
    }
}
