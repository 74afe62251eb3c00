//! Element-wise functions that are a line or two of others.

use std::f64::consts::{LN_2, LN_10};

use super::create::arange;
use crate::error::ensure;
use crate::op::function;
use crate::{DType, Operand, Result, Scalar, Tensor};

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

    /// Rounds towards zero. Its gradient is 0.
    #[track_caller]
    pub fn trunc(&self) -> Result<Self> {
        self.formula("trunc", |x| x.quotient(1))
    }

    /// `1 / x`.
    #[track_caller]
    pub fn recip(&self) -> Result<Self> {
        self.complex_formula("recip", |x| 1.0 / x)
    }

    /// `1 / √x`.
    #[track_caller]
    pub fn rsqrt(&self) -> Result<Self> {
        self.complex_formula("rsqrt", |x| 1.0 / x.sqrt()?)
    }

    /// The logarithm to base 2. On the CPU it is exact at powers of 2.
    #[track_caller]
    pub fn log2(&self) -> Result<Self> {
        self.formula("log2", |x| x.log_to_base(2.0, LN_2))
    }

    /// The logarithm to base 10. On the CPU it is exact at powers of 10.
    #[track_caller]
    pub fn log10(&self) -> Result<Self> {
        self.formula("log10", |x| x.log_to_base(10.0, LN_10))
    }

    /// Takes the nearest whole power of `base` out first, since a quotient of two rounded logarithms may
    /// fall just short of a whole number.
    fn log_to_base(&self, base: f64, log_of_base: f64) -> Result<Self> {
        let constant = self.stop_gradient()?;
        let whole = (constant.log()? / log_of_base)?.round()?;
        let power = self.scalar(base)?.pow(&whole)?;
        let is_usable = (power.is_finite()? & power.ne(0))?;
        let rest = (self / is_usable.select(&power, 1))?;
        (rest.log()? / log_of_base)? + is_usable.select(&whole, 0)
    }

    /// `log(x / (1 - x))`, the inverse of [`sigmoid`](Self::sigmoid).
    #[track_caller]
    pub fn logit(&self) -> Result<Self> {
        self.formula("logit", |x| (x / (1.0 - x))?.log())
    }

    /// `log(exp(self) + exp(other))`, which large values can't overflow.
    #[track_caller]
    pub fn logaddexp(&self, other: impl Operand) -> Result<Self> {
        self.binary_formula("logaddexp", other, |a, b| {
            let is_first = (a.gt(b)? | a.is_nan())?;
            let (high, low) = (is_first.select(a, b)?, is_first.select(b, a)?);
            // The difference of two equal infinities would be NaN.
            let is_finite = high.is_finite()?;
            let gap = (is_finite.select(&low, 0)? - is_finite.select(&high, 0))?;
            high + gap.exp()?.log1p()
        })
    }

    /// `self × log(y)`, but 0 where this is 0, unless `y` is NaN.
    #[track_caller]
    pub fn xlogy(&self, y: impl Operand) -> Result<Self> {
        self.binary_formula("xlogy", y, |x, y| {
            let is_undefined = (x.eq(0)? & (y.le(0)? | y.is_infinite()))?;
            x * is_undefined.select(&y.scalar(1)?, y)?.log()
        })
    }

    /// Moves a share `weight` of the way from this to `end`. It is exact at both ends.
    #[track_caller]
    pub fn lerp(&self, end: &Self, weight: impl Operand) -> Result<Self> {
        let weight = weight.beside(self)?;
        self.binary_formula("lerp", end, |start, end| {
            weight.expect_dtype(self.dtype())?;
            let (weight, span) = (weight.promoted()?, (end - start)?);
            let from_start = (start + &span * &weight)?;
            weight.lt(0.5)?.select(&from_start, end - span * (1.0 - &weight))
        })
    }

    /// Divides and rounds down, like Python's `//`. Its gradient is 0. An integer divisor of 0 is an
    /// error.
    #[track_caller]
    pub fn floor_divide(&self, other: impl Operand) -> Result<Self> {
        let other = other.beside(self)?;
        function("floor_divide", &[self, &other], || {
            let (x, divisor) = (self.stop_gradient()?, other.stop_gradient()?);
            let rest = x.fmod(&divisor)?;
            let towards_zero = match x.dtype().is_float() {
                // A quotient just below a whole number may round up to it, but this one is whole.
                true => {
                    let rest = divisor.ne(0)?.select(&rest, 0)?;
                    ((x.promoted()? - rest.promoted())? / divisor.promoted())?.round()?
                }
                false => x.quotient(&divisor)?,
            };
            let is_above = (rest.opposes(&divisor)? & divisor.ne(0))?;
            (&towards_zero - is_above.cast(towards_zero.dtype()))?.cast(x.dtype())
        })
    }

    /// The remainder of [`floor_divide`](Self::floor_divide), which has the divisor's sign, like
    /// Python's `%`.
    #[track_caller]
    pub fn remainder(&self, other: impl Operand) -> Result<Self> {
        let divisor = other.beside(self)?;
        function("remainder", &[self, &divisor], || {
            let rest = self.fmod(&*divisor)?;
            rest.opposes(&divisor)?.select(&(&rest + &*divisor)?, &rest)
        })
    }

    /// Returns where a remainder isn't zero, and its sign isn't the divisor's.
    fn opposes(&self, divisor: &Self) -> Result<Self> {
        self.ne(0)? & (self.lt(0)? ^ divisor.lt(0))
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
            if self.dtype().is_complex() {
                return self.view_as_real()?.is_finite()?.min(-1);
            }
            self.expect_float().and_then(|()| self.abs()?.lt(f64::INFINITY))
        })
    }

    /// Returns a mask that is true where a float is infinite.
    #[track_caller]
    pub fn is_infinite(&self) -> Result<Self> {
        function("is_infinite", &[self], || {
            if self.dtype().is_complex() {
                return self.view_as_real()?.is_infinite()?.max(-1);
            }
            self.expect_float().and_then(|()| self.abs()?.eq(f64::INFINITY))
        })
    }

    /// Returns a mask that is true where two floats are equal, or differ by at most
    /// `absolute + relative × |other|`. PyTorch's defaults are 1e-5 and 1e-8.
    #[track_caller]
    pub fn is_close(&self, other: impl Operand, relative: f64, absolute: f64) -> Result<Self> {
        let other = other.beside(self)?;
        function("is_close", &[self, &other], || {
            ensure!(relative >= 0.0 && absolute >= 0.0, Invalid, "a tolerance must be 0 or more");
            let is_equal = self.eq(&*other)?;
            let distance = (self.promoted()? - other.promoted())?.abs()?;
            let allowed = ((other.promoted()?.abs()? * relative)? + absolute)?;
            is_equal | (distance.is_finite()? & distance.le(allowed))
        })
    }

    /// Replaces each NaN with `nan`, and each infinity with the nearest finite float.
    #[track_caller]
    pub fn nan_to_num(&self, nan: f64) -> Result<Self> {
        function("nan_to_num", &[self], || {
            self.expect_float()?;
            let largest = match self.dtype() {
                DType::F16 => 65_504.0,
                DType::BF16 => f32::from_bits(0x7f7f_0000).into(),
                DType::F32 => f32::MAX.into(),
                _ => f64::MAX,
            };
            self.clamp(-largest, largest)?.masked_fill(&self.is_nan()?, nan)
        })
    }

    /// The opposite of each bool. The operator `!` also takes integers, and inverts their bits.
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
