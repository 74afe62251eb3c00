//! Trigonometric, hyperbolic and special functions, as formulas that neither overflow nor lose
//! small values.

use std::f64::consts::{FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, PI};

use super::special;
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly, run};
use crate::{DType, Device, Operand, Result, Tensor, size};

/// Each row gives a variant, its method, and its decomposition. After `=>` comes its slope, in terms
/// of the input `x` and the result `y`. A row without `=>` is differentiated through its parts.
macro_rules! functions {
    (|$x:ident, $y:ident| $($(#[$doc:meta])* $variant:ident = $method:ident: $parts:expr $(=> $slope:expr)?;)*) => {
        /// What an [`Elementary`] op computes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementaryFunction {$(
            #[doc = concat!("[`Tensor::", stringify!($method), "`].")]
            $variant,
        )*}

        impl ElementaryFunction {
            fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($method),)*
                }
            }

            fn parts(self, $x: &Tensor) -> Result<Tensor> {
                match self {
                    $(Self::$variant => $parts,)*
                }
            }

            fn rule(self, $x: Tensor, $y: Tensor) -> Derivative {
                let rule = Derivative::new().masking_nothing();
                match self {
                    $(Self::$variant => rule $(.elementwise(0, move |dy| dy * $slope))?,)*
                }
            }
        }

        /// Trigonometric, hyperbolic and special functions of floats. Outside its domain, each is NaN.
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $method(&self) -> Result<Self> {
                run(&Elementary { function: ElementaryFunction::$variant }, &[self])
            }
        )*}
    };
}

functions! { |x, y|
    /// The tangent.
    Tan = tan: x.sin()? / x.cos() => y.square()? + 1;
    /// The arcsine.
    Asin = asin: (x / one_minus_square(x)?.sqrt())?.atan() => 1.0 / one_minus_square(&x)?.sqrt()?;
    /// The arccosine.
    Acos = acos: ((1.0 - x)? / (x + 1))?.sqrt()?.atan()? * 2 => -1.0 / one_minus_square(&x)?.sqrt()?;
    /// The hyperbolic sine.
    Sinh = sinh: x.tanh()? * cosh(x) => x.cosh();
    /// The hyperbolic cosine.
    Cosh = cosh: cosh(x) => x.sinh();
    /// The inverse of [`sinh`](Self::sinh).
    Asinh = asinh: asinh(x) => 1.0 / x.hypot(1)?;
    /// The inverse of [`cosh`](Self::cosh), which is never negative.
    Acosh = acosh: asinh(&((x - 1)? / 2)?.sqrt()?)? * 2 => 1.0 / ((&x - 1)?.sqrt()? * (&x + 1)?.sqrt())?;
    /// The inverse of [`tanh`](Self::tanh).
    Atanh = atanh: (x.log1p()? - (-x)?.log1p())? / 2 => 1.0 / one_minus_square(&x)?;
    /// `1 - erf(x)`, which is accurate far into the tail.
    Erfc = erfc: special::erfc(x) => (-x.square()?)?.exp()? * -FRAC_2_SQRT_PI;
    /// The inverse of [`erf`](Self::erf).
    Erfinv = erfinv: special::erfinv(x) => y.square()?.exp()? / FRAC_2_SQRT_PI;
    /// The logarithm of the gamma function's magnitude.
    Lgamma = lgamma: special::lgamma(x) => x.digamma();
    /// The derivative of [`lgamma`](Self::lgamma).
    Digamma = digamma: special::digamma(x);
}

/// Returns `1 - x²`, in a form that is accurate near ±1.
fn one_minus_square(x: &Tensor) -> Result<Tensor> {
    (1.0 - x)? * (x + 1)
}

fn cosh(x: &Tensor) -> Result<Tensor> {
    // `eˣ` overflows a little before its half does, so the half is built from its square root.
    let half_exp = |x: &Tensor| {
        let root = (x / 2)?.exp()?;
        (&root / 2)? * root
    };
    half_exp(x)? + half_exp(&(-x)?)
}

fn asinh(x: &Tensor) -> Result<Tensor> {
    /// Above this, `√(x² + 1)` rounds to `x` even in `f64`.
    const LARGE: f64 = (1 << 28) as f64;
    special::odd(x, |x| {
        let square = x.square()?;
        let near = (x + &square / ((&square + 1)?.sqrt()? + 1))?.log1p()?;
        x.gt(LARGE)?.select(&(x.log()? + LN_2)?, near)
    })
}

/// A composite op that applies a trigonometric, hyperbolic or special function to one input of floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Elementary {
    /// The function.
    pub function: ElementaryFunction,
}

impl Op for Elementary {
    identified_by_value!();

    fn name(&self) -> &str {
        self.function.label()
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        x.expect_float_or_complex().map(|()| Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(self.function.parts(inputs[0])?.into()))
    }

    /// The formulas of the special functions lose a digit or two, so the CPU runs them in `f64`.
    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        use ElementaryFunction::{Digamma, Erfc, Erfinv, Lgamma};
        let [x] = exactly(inputs)?;
        let is_special = matches!(self.function, Erfc | Erfinv | Lgamma | Digamma);
        if !is_special || *x.device() != Device::cpu() {
            return Ok(None);
        }
        Ok(Some(self.function.parts(&x.cast(DType::F64)?)?.cast(x.dtype())?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        if self.function == ElementaryFunction::Digamma {
            return Ok(None);
        }
        let [x] = forward.inputs()?;
        Ok(Some(self.function.rule(x, forward.output(0)?)))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

/// The composite behind [`Tensor::atan2`], of `y` and `x`, which broadcast.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Atan2;

impl Op for Atan2 {
    identified_by_value!();

    fn name(&self) -> &str {
        "atan2"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [y, x] = exactly(inputs)?;
        y.expect_float()?;
        x.expect_dtype(y.dtype())?;
        Ok(Spec::sized(&size::broadcast(y.dims(), x.dims())?, y).into())
    }

    /// Takes the arctangent of the shorter side over the longer, and moves it to the right octant.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [y, x] = exactly(inputs)?;
        // Only its reciprocal tells -0 from 0.
        let has_minus = |x: &Tensor| x.lt(0)? | (1.0 / x.stop_gradient()?)?.lt(0);
        let is_steep = y.abs()?.gt(x.abs())?;
        let (short, long) = (is_steep.select(x, y)?, is_steep.select(y, x)?);
        let ratio = (&short / long.ne(0)?.select(&long, 1))?;
        let are_infinite = (short.is_infinite()? & long.is_infinite())?;
        let angle = are_infinite.select(&(short.sign()? * long.sign())?, ratio)?.atan()?;
        let quarter_turn = has_minus(y)?.select(&y.scalar(-FRAC_PI_2)?, FRAC_PI_2)?;
        let flat = has_minus(x)?.select(&(&angle + &quarter_turn * 2)?, &angle)?;
        Ok(Some(is_steep.select(&(quarter_turn - angle)?, flat)?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [y, x] = forward.inputs()?;
        // The slope is one side over the square of the radius. Dividing twice can't overflow.
        let slope = |side: &Tensor, other: &Tensor| {
            let radius = side.hypot(other)?;
            let radius = radius.ne(0)?.select(&radius, 1)?;
            (side / &radius)? / radius
        };
        let (same_y, same_x) = (y.clone(), x.clone());
        let rule = Derivative::new().elementwise(0, move |dy| dy * slope(&x, &y));
        Ok(Some(rule.elementwise(1, move |dy| -dy * slope(&same_y, &same_x)?)))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

/// More trigonometry.
impl Tensor {
    /// The angle of the point `(x, self)`, from -π to π. Its gradient at the origin is 0.
    #[track_caller]
    pub fn atan2(&self, x: impl Operand) -> Result<Self> {
        run(&Atan2, &[self, &*x.beside(self)?])
    }

    /// `√(self² + other²)`, even where the squares would overflow or underflow. Its gradient at the
    /// origin is 0.
    #[track_caller]
    pub fn hypot(&self, other: impl Operand) -> Result<Self> {
        self.binary_formula("hypot", other, |a, b| {
            // The result is the same for any scale, so derivatives may take it as a constant.
            let longer = a.stop_gradient()?.abs()?.maximum(b.stop_gradient()?.abs())?;
            let scale = (longer.is_finite()? & longer.ne(0))?.select(&longer, 1)?;
            let length = (((a / &scale)?.square()? + (b / &scale)?.square())?.root(2.0)? * scale)?;
            (a.is_infinite()? | b.is_infinite())?.select(&a.scalar(f64::INFINITY)?, length)
        })
    }

    /// `sin(πx) / (πx)`, which is 1 at 0.
    #[track_caller]
    pub fn sinc(&self) -> Result<Self> {
        self.formula("sinc", |x| {
            // Near 0 the quotient's derivatives cancel, so its Taylor series takes over there.
            const SERIES: [f64; 5] = [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
            let angle = (x * PI)?;
            let is_near = angle.abs()?.lt(0.125)?;
            let near = special::polynomial(&SERIES, &is_near.select(&angle, 0)?.square()?)?;
            let far = angle.masked_fill(&is_near, 1)?;
            is_near.select(&near, far.sin()? / far)
        })
    }
}
