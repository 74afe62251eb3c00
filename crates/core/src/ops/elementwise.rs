//! Element-wise ops, with their broadcasting and their derivatives.

use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{
    Batch, Binary, Compare, Derivative, Forward, Op, Outputs, Spec, Unary, exactly, run,
};
use crate::{DType, Operand, Result, Tensor, size};

fn expect_numbers(x: &Tensor) -> Result<()> {
    ensure!(x.dtype() != DType::Bool, DType, "bools have no arithmetic; convert with `cast`");
    Ok(())
}

impl Op for Unary {
    identified_by_value!();

    fn name(&self) -> &str {
        self.label()
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        expect_numbers(x)?;
        if *self == Self::Abs && x.dtype().is_complex() {
            return Ok(Spec::with_dims(x.dims(), x.dtype().real(), x.device()).into());
        }
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x] = exactly(inputs)?;
        Ok(if *self == Self::Relu { Some(gate(x, x)?.into()) } else { None })
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([x], y, rule) = (forward.inputs()?, forward.output(0)?, Derivative::new());
        Ok(Some(match self {
            Self::Neg => rule.routing(0, |dy| -dy).masking_nothing(),
            Self::Abs => rule.elementwise(0, move |dy| dy * x.sign()),
            Self::Sign => rule,
            Self::Relu => rule.routing(0, move |dy| run(&Binary::Gate, &[dy, &y])),
        }))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

impl Op for Binary {
    identified_by_value!();

    fn name(&self) -> &str {
        self.label()
    }

    #[inline]
    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a, b] = exactly(inputs)?;
        b.expect_dtype(a.dtype())?;
        match self {
            Self::Div | Self::Pow => a.expect_float_or_complex()?,
            Self::Maximum | Self::Minimum => {}
            _ => expect_numbers(a)?,
        }
        if size::are_same(a.dims(), b.dims()) {
            return Ok(Spec::like(a).into());
        }
        Ok(Spec::sized(&size::broadcast(a.dims(), b.dims())?, a).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [a, b] = exactly(inputs)?;
        Ok(if *self == Self::Gate { Some(gate(a, b)?.into()) } else { None })
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([a, b], y) = (forward.inputs()?, forward.output(0)?);
        let (a2, b2) = (a.clone(), b.clone());
        let rule = match self {
            Self::Add | Self::Sub | Self::Pow => Derivative::new().masking_nothing(),
            // A constant factor may be a mask, so only two differentiated operands mask nothing.
            Self::Mul | Self::Div if forward.wants(0) && forward.wants(1) => {
                Derivative::new().masking_nothing()
            }
            _ => Derivative::new(),
        };
        let rule = match self {
            Self::Add => rule.routing(0, |dy| Ok(dy.clone())).routing(1, |dy| Ok(dy.clone())),
            Self::Sub => rule.routing(0, |dy| Ok(dy.clone())).routing(1, |dy| -dy),
            Self::Mul => rule.elementwise(0, move |dy| dy * &b).elementwise(1, move |dy| dy * &a),
            Self::Div => {
                rule.elementwise(0, move |dy| dy / &b).elementwise(1, move |dy| -dy * (&y / &b2)?)
            }
            Self::Pow => rule
                .elementwise(0, move |dy| dy * power_slope(&a, &b))
                .elementwise(1, move |dy| (dy * &y)? * flat_base(&a2, b2.ge(0)?)?.log()),
            Self::Quotient => rule,
            Self::Rem => rule
                .routing(0, |dy| Ok(dy.clone()))
                .elementwise(1, move |dy| -dy * a.quotient(&b)?),
            Self::Maximum => rule
                .routing(0, move |dy| winner_share(dy, &a, &b))
                .routing(1, move |dy| winner_share(dy, &b2, &a2)),
            Self::Minimum => rule
                .routing(0, move |dy| winner_share(dy, &b, &a))
                .routing(1, move |dy| winner_share(dy, &a2, &b2)),
            Self::Gate => rule.routing(0, move |dy| run(&Self::Gate, &[dy, &b])),
        };
        Ok(Some(rule))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

fn gate(value: &Tensor, by: &Tensor) -> Result<Tensor> {
    by.le(0)?.select(&value.scalar(0)?, value)
}

/// Returns `base` with its zeros replaced by 1 where `flat` is true. The power is constant there,
/// and the general formula for its slope would multiply zero by infinity.
fn flat_base(base: &Tensor, flat: Tensor) -> Result<Tensor> {
    base.eq(0)?.minimum(flat)?.select(&base.scalar(1)?, base)
}

fn power_slope(base: &Tensor, exponent: &Tensor) -> Result<Tensor> {
    exponent * flat_base(base, exponent.eq(0)?)?.pow(exponent - 1)
}

/// Returns all of `dy` where `high` is above `low`, half where they tie, and 0 where it is below.
fn winner_share(dy: &Tensor, high: &Tensor, low: &Tensor) -> Result<Tensor> {
    high.lt(low)?.select(&dy.scalar(0)?, high.eq(low)?.select(&(dy * 0.5)?, dy))
}

impl Op for Compare {
    identified_by_value!();

    fn name(&self) -> &str {
        self.label()
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a, b] = exactly(inputs)?;
        b.expect_dtype(a.dtype())?;
        Ok(Spec::with_dims(&size::broadcast(a.dims(), b.dims())?, DType::Bool, a.device()).into())
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

/// The primitive behind [`Tensor::select`], of a mask and two values, which all broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Select;

impl Op for Select {
    identified_by_value!();

    fn name(&self) -> &str {
        "select"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [mask, a, b] = exactly(inputs)?;
        mask.expect_dtype(DType::Bool)?;
        b.expect_dtype(a.dtype())?;
        let shape = size::broadcast(mask.dims(), &size::broadcast(a.dims(), b.dims())?)?;
        Ok(Spec::sized(&shape, a).into())
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [mask, ..] = forward.inputs::<3>()?;
        let (rule, same_mask) = (Derivative::new(), mask.clone());
        let rule = rule.routing(1, move |dy| mask.select(dy, 0));
        Ok(Some(rule.routing(2, move |dy| same_mask.select(&dy.scalar(0)?, dy))))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

/// The primitive that converts to another type of number, as Rust's `as` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Cast {
    /// The result's type, which is never `bool`.
    pub dtype: DType,
}

impl Cast {
    /// Makes the op that converts to `dtype`.
    pub fn new(dtype: DType) -> Self {
        Self { dtype }
    }
}

impl Op for Cast {
    identified_by_value!();

    fn name(&self) -> &str {
        "cast"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        ensure!(self.dtype != DType::Bool, DType, "bools come from comparisons");
        if x.dtype().is_complex() && !self.dtype.is_complex() {
            return Err(super::complex::refusal());
        }
        Ok(Spec::with_dims(x.dims(), self.dtype, x.device()).into())
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [dtype] = forward.inputs()?.map(|x| x.dtype());
        Ok(Some(Derivative::new().input(0, move |dy| dy.cast(dtype)).linear().masking_nothing()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

macro_rules! methods {
    (unary: $($(#[$doc:meta])* $name:ident = $op:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Result<Self> {
            run(&$op, &[self])
        }
    )*};
    (binary: $($(#[$doc:meta])* $name:ident = $op:expr, $order:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Result<Self> {
            let other = other.beside(self)?;
            run(&$op, &$order.map(|index: usize| [self, &*other][index]))
        }
    )*};
}

/// Element-wise functions. Two operands broadcast against each other, and must have the same type.
impl Tensor {
    methods! { unary:
        /// `|x|`. Its gradient at 0 is 0.
        abs = Unary::Abs;
        /// -1, 0 or 1, and 0 for NaN. Its gradient is 0. For a complex number it is `z / |z|`.
        sign = Unary::Sign;
        /// `max(x, 0)`, which keeps NaN. Its gradient at 0 is 0.
        relu = Unary::Relu;
    }

    methods! { binary:
        /// Raises floats to a power. The gradient of `x⁰` at 0 is 0.
        pow = Binary::Pow, [0, 1];
        /// Divides, and rounds towards zero. Its gradient is 0. An integer divisor of 0 is an error.
        quotient = Binary::Quotient, [0, 1];
        /// Returns the remainder of [`quotient`](Self::quotient), which has this tensor's sign,
        /// like Rust's `%` and PyTorch's `fmod`.
        fmod = Binary::Rem, [0, 1];
        /// The larger, or NaN if either is. For bools this is *or*. A tie gives each half the gradient.
        maximum = Binary::Maximum, [0, 1];
        /// The smaller, or NaN if either is. For bools this is *and*. A tie gives each half the gradient.
        minimum = Binary::Minimum, [0, 1];
        /// Returns a mask that is true where the two are equal.
        eq = Compare::Eq, [0, 1];
        /// Returns a mask that is true where the two differ. NaN differs from everything.
        ne = Compare::Ne, [0, 1];
        /// Returns a mask that is true where this is less than `other`.
        lt = Compare::Lt, [0, 1];
        /// Returns a mask that is true where this is at most `other`.
        le = Compare::Le, [0, 1];
        /// Returns a mask that is true where this is greater than `other`.
        gt = Compare::Lt, [1, 0];
        /// Returns a mask that is true where this is at least `other`.
        ge = Compare::Le, [1, 0];
    }

    /// `if_true` where this mask of bools holds, and `if_false` elsewhere: PyTorch's `where`.
    #[track_caller]
    pub fn select(&self, if_true: &Self, if_false: impl Operand) -> Result<Self> {
        run(&Select, &[self, if_true, &*if_false.beside(if_true)?])
    }

    /// Casts 16-bit floats to `f32`, and leaves other types as they are. Use it in a formula that
    /// should round only once.
    #[track_caller]
    pub fn promoted(&self) -> Result<Self> {
        self.cast(self.dtype().promoted())
    }

    /// Converts the elements as Rust's `as` does, so a float that becomes an integer is truncated
    /// and saturates. A bool is 0 or 1, and whatever isn't 0 becomes `true`. A complex number
    /// becomes no other real type: take its [`real`](Self::real) or its [`abs`](Self::abs).
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        match dtype {
            _ if dtype == self.dtype() => Ok(self.passed_through()),
            DType::Bool => self.ne(0),
            _ => run(&Cast { dtype }, &[self]),
        }
    }
}
