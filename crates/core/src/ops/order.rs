//! Sorting and running sums along an axis.

use super::create::{positions, table};
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly, function, run};
use crate::size::resized;
use crate::{Axis, DType, Result, Size, Tensor};

/// Returns where `a` is below `b`, with NaN as the largest number.
pub(super) fn is_below(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.lt(b)?.maximum(a.is_nan()?.lt(b.is_nan()))
}

/// The composite behind [`Tensor::argsort`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ArgSort {
    /// The axis to sort along.
    pub axis: usize,
    /// Whether the largest comes first.
    pub descending: bool,
}

impl ArgSort {
    /// Runs one compare-and-swap stage: each position is ordered with the one at its index XOR
    /// `mask`.
    fn exchange(self, [values, places]: [Tensor; 2], mask: usize) -> Result<[Tensor; 2]> {
        let (axis, len, device) = (self.axis, values.size(self.axis)?, values.device());
        let partner = |i: usize| if i ^ mask < len { i ^ mask } else { i };
        let partners = positions(len, partner, device)?;
        let (other, other_places) =
            (values.index_select(axis, &partners)?, places.index_select(axis, &partners)?);
        let (low, high) = if self.descending { (&other, &values) } else { (&values, &other) };
        let is_tie_won = is_below(high, low)?.not()?.minimum(places.lt(&other_places))?;
        let comes_first = is_below(low, high)?.maximum(is_tie_won)?;
        let stands_first = table(len, |i| u8::from(i < partner(i)), device)?.ne(0)?;
        let stays = comes_first.eq(stands_first.along(axis, values.dims()))?;
        Ok([stays.select(&values, other)?, stays.select(&places, other_places)?])
    }
}

impl Op for ArgSort {
    identified_by_value!();

    fn name(&self) -> &str {
        "argsort"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        x.dim(self.axis)?;
        Ok(Spec::with_dims(x.dims(), DType::I64, x.device()).into())
    }

    /// A bitonic network whose exchanges all point one way, so that it serves any length.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (x, len) = (inputs[0], inputs[0].size(self.axis)?);
        let mut sorted =
            [x.clone(), positions(len, |i| i, x.device())?.along(self.axis, x.dims())?];
        for level in 0..len.next_power_of_two().ilog2() {
            sorted = self.exchange(sorted, (2 << level) - 1)?;
            sorted = (0..level).try_rfold(sorted, |sorted, bit| self.exchange(sorted, 1 << bit))?;
        }
        let [_, places] = sorted;
        Ok(Some(places.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axis: self.axis + 1, ..*self }, ..)
    }
}

/// The composite behind [`Tensor::top_k`] and [`Tensor::bottom_k`]: the first `k` results of an
/// [`ArgSort`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TopK {
    /// The axis to choose along.
    pub axis: usize,
    /// How many elements are chosen.
    pub k: Size,
    /// Whether they are the largest, and not the smallest.
    pub descending: bool,
}

impl Op for TopK {
    identified_by_value!();

    fn name(&self) -> &str {
        if self.descending { "top_k" } else { "bottom_k" }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        let (len, k) = (x.dim(self.axis)?, self.k);
        // Each call of a compiled function checks this again, so it needs no guard.
        let fits = (0..=len.hint()).contains(&k.hint());
        ensure!(fits, Invalid, "there are only {len} elements to take {k} from");
        Ok(Spec::with_dims(&resized(x.dims(), self.axis, k), DType::I64, x.device()).into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        Some(Box::new(Self { k: replace(self.k), ..*self }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(inputs[0].argsort(self.axis, self.descending)?.slice(self.axis, ..self.k)?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axis: self.axis + 1, ..*self }, ..)
    }
}

/// Order along an axis. Equal elements keep their order, and NaN counts as the largest.
impl Tensor {
    /// Returns the indices that sort the elements along an axis, in ascending or descending order.
    #[track_caller]
    pub fn argsort(&self, axis: impl Axis, descending: bool) -> Result<Self> {
        run(&ArgSort { axis: self.axis("argsort", axis)?, descending }, &[self])
    }

    /// The elements in order, and where each came from. Gradients go back to those positions.
    #[track_caller]
    pub fn sort(&self, axis: impl Axis, descending: bool) -> Result<(Self, Self)> {
        let places = self.argsort(axis, descending)?;
        Ok((self.gather(axis, &places)?, places))
    }

    /// The `k` largest elements, from the largest, and where each came from. On the CPU, the other
    /// elements aren't sorted.
    #[track_caller]
    pub fn top_k(&self, axis: impl Axis, k: impl Into<Size>) -> Result<(Self, Self)> {
        self.chosen(TopK { axis: self.axis("top_k", axis)?, k: k.into(), descending: true })
    }

    /// The `k` smallest elements, from the smallest, and where each came from.
    #[track_caller]
    pub fn bottom_k(&self, axis: impl Axis, k: impl Into<Size>) -> Result<(Self, Self)> {
        self.chosen(TopK { axis: self.axis("bottom_k", axis)?, k: k.into(), descending: false })
    }

    #[track_caller]
    fn chosen(&self, op: TopK) -> Result<(Self, Self)> {
        let places = run(&op, &[self])?;
        Ok((self.gather(op.axis, &places)?, places))
    }

    /// The sum of each element and all before it. Integers and bools are summed as `i64`.
    #[track_caller]
    pub fn cumsum(&self, axis: impl Axis) -> Result<Self> {
        function("cumsum", &[self], || {
            run(&CumSum { axis: axis.resolve(self.rank())? }, &[&self.widened()?])
        })
    }
}

/// The composite behind [`Tensor::cumsum`], of one input of numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct CumSum {
    /// The axis to sum along.
    pub axis: usize,
}

impl Op for CumSum {
    identified_by_value!();

    fn name(&self) -> &str {
        "cumsum"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        x.dim(self.axis)?;
        ensure!(x.dtype() != DType::Bool, DType, "bools have no arithmetic");
        Ok(Spec::like(x).into())
    }

    /// Each round doubles the number of elements that a sum covers, so the rounding error grows
    /// with the logarithm of the length.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (axis, len, mut sums) = (self.axis, inputs[0].size(self.axis)?, inputs[0].clone());
        for shift in (0..len.next_power_of_two().ilog2()).map(|round| 1usize << round) {
            sums = (&sums + sums.slice(axis, ..len - shift)?.spread(axis, shift, 1, len))?;
        }
        Ok(Some(sums.into()))
    }

    fn derivative(&self, _: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let op = *self;
        let from_the_end = move |dy: &Tensor| run(&op, &[&dy.flip(op.axis)?])?.flip(op.axis);
        Ok(Some(Derivative::new().input(0, from_the_end).linear()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axis: self.axis + 1 }, ..)
    }
}
