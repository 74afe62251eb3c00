//! Running products, extremes and log-sum-exps along an axis, and the differences of neighbours.

use super::concat;
use super::create::arange;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Op, Outputs, Spec, exactly, function, run};
use crate::{Axis, DType, Result, Tensor};

/// How a [`Cumulative`] op combines two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Accumulation {
    /// Their product.
    Product,
    /// The larger, or NaN if either is.
    Maximum,
    /// The smaller, or NaN if either is.
    Minimum,
    /// [`Tensor::logaddexp`].
    LogSumExp,
}

/// A composite op that combines each element of one input with all before it along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Cumulative {
    /// How elements are combined.
    pub accumulation: Accumulation,
    /// The axis.
    pub axis: usize,
}

impl Cumulative {
    /// Each round doubles the number of elements that a result covers. A product is then only
    /// multiplications, whose derivatives are exact at zeros, to any order.
    fn scan(self, x: &Tensor) -> Result<Tensor> {
        let (axis, len, mut x) = (self.axis, x.size(self.axis)?, x.clone());
        for shift in (0..len.next_power_of_two().ilog2()).map(|round| 1usize << round) {
            let (earlier, later) = (x.slice(axis, ..len - shift)?, x.slice(axis, shift..)?);
            let combined = match self.accumulation {
                Accumulation::Product => earlier * later,
                Accumulation::Maximum => earlier.maximum(later),
                Accumulation::Minimum => earlier.minimum(later),
                Accumulation::LogSumExp => earlier.logaddexp(later),
            };
            x = concat([x.slice(axis, ..shift)?, combined?], axis)?;
        }
        Ok(x)
    }
}

/// Returns `x × 2^exponents`, for even exponents. It multiplies twice by a finite root of that power, so
/// a zero stays zero.
fn times_power_of_two(x: &Tensor, exponents: &Tensor) -> Result<Tensor> {
    let most = if x.dtype() == DType::F64 { -f64::MIN_EXP } else { -f32::MIN_EXP };
    let root = x.full_like(2)?.pow((exponents / 2)?.clamp(-most, most)?)?;
    x * &root * &root
}

/// Returns, for each element, the product of all the others along an axis. It never divides, so it is
/// right at zeros.
pub(super) fn product_of_others(x: &Tensor, axis: usize) -> Result<Tensor> {
    if x.is_empty() {
        return Ok(x.clone());
    }
    let of_earlier = |x: &Tensor| {
        concat([x.slice(axis, ..1)?.full_like(1)?, x.slice(axis, ..-1)?.cumprod(axis)?], axis)
    };
    of_earlier(x)? * of_earlier(&x.flip(axis)?)?.flip(axis)
}

impl Op for Cumulative {
    identified_by_value!();

    fn name(&self) -> &str {
        match self.accumulation {
            Accumulation::Product => "cumprod",
            Accumulation::Maximum => "cummax",
            Accumulation::Minimum => "cummin",
            Accumulation::LogSumExp => "logcumsumexp",
        }
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        x.dim(self.axis)?;
        if self.accumulation == Accumulation::LogSumExp {
            x.expect_float()?;
        }
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let x = inputs[0];
        if self.accumulation != Accumulation::Product || !x.dtype().is_float() || x.is_empty() {
            return Ok(Some(self.scan(x)?.into()));
        }
        // The scan multiplies runs from the middle of the axis, which may overflow where no result
        // does. So powers of two are taken out of the factors, to keep every running product within
        // 2^±32, and are put back at the end.
        let logs = x.stop_gradient()?.abs()?.log2()?;
        let sizes = logs.is_finite()?.select(&logs, 0)?.cumsum(self.axis)?;
        let exponents = ((sizes / 64)?.round()? * 64)?;
        let steps =
            concat([exponents.slice(self.axis, ..1)?, exponents.diff(self.axis)?], self.axis)?;
        let products = self.scan(&times_power_of_two(x, &(-steps)?)?)?;
        Ok(Some(times_power_of_two(&products, &exponents)?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axis: self.axis + 1, ..*self }, ..)
    }
}

/// Running results along an axis, like [`cumsum`](Self::cumsum).
impl Tensor {
    /// The product of each element and all before it. Integers and bools are multiplied as `i64`.
    #[track_caller]
    pub fn cumprod(&self, axis: impl Axis) -> Result<Self> {
        function("cumprod", &[self], || self.widened()?.accumulate(Accumulation::Product, axis))
    }

    /// The [`logsumexp`](Self::logsumexp) of each element and all before it.
    #[track_caller]
    pub fn logcumsumexp(&self, axis: impl Axis) -> Result<Self> {
        function("logcumsumexp", &[self], || self.accumulate(Accumulation::LogSumExp, axis))
    }

    /// The largest element so far, and where it came from. Of equal elements the latest is taken,
    /// and a NaN beats any number.
    #[track_caller]
    pub fn cummax(&self, axis: impl Axis) -> Result<(Self, Self)> {
        function("cummax", &[self], || self.records(Accumulation::Maximum, axis))
    }

    /// The smallest element so far, and where it came from, with the rules of [`cummax`](Self::cummax).
    #[track_caller]
    pub fn cummin(&self, axis: impl Axis) -> Result<(Self, Self)> {
        function("cummin", &[self], || self.records(Accumulation::Minimum, axis))
    }

    /// Each element minus the one before it, so the axis is one shorter.
    #[track_caller]
    pub fn diff(&self, axis: impl Axis) -> Result<Self> {
        function("diff", &[self], || {
            ensure!(self.dim(axis)?.hint() > 0, Invalid, "the axis is empty");
            self.slice(axis, 1..)? - self.slice(axis, ..-1)
        })
    }

    fn accumulate(&self, accumulation: Accumulation, axis: impl Axis) -> Result<Self> {
        run(&Cumulative { accumulation, axis: axis.resolve(self.rank())? }, &[self])
    }

    fn records(&self, extreme: Accumulation, axis: impl Axis) -> Result<(Self, Self)> {
        let (axis, constant) = (axis.resolve(self.rank())?, self.stop_gradient()?);
        let is_record = (constant.eq(constant.accumulate(extreme, axis))? | constant.is_nan())?;
        let positions = arange(self.dims()[axis], self.device())?.along(axis, self.dims())?;
        let latest = is_record.select(&positions, 0)?.accumulate(Accumulation::Maximum, axis)?;
        Ok((self.gather(axis, &latest)?, latest))
    }
}
