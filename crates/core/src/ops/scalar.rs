//! The table of functions of one float. Derivatives, analyses and exports all read it.
//!
//! To add a function, add a row here, a row in the kernels' table, and its formula for GPUs. Once
//! the row is here, the other two are compile errors until they are added.

use std::f64::consts::{FRAC_2_SQRT_PI, FRAC_PI_2};
use std::ops::Neg;

use overdub_kernels::elementwise as kernels;

use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly, run};
use crate::{Result, Tensor};

/// What analyses and exports need to know of a [`Math`] function.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// The least input for which it is defined.
    pub least_input: f64,
    /// How it moves as its input rises.
    pub trend: Trend,
    /// What is known of its sign.
    pub sign: Sign,
    /// How near a kernel comes to the true value.
    pub accuracy: Accuracy,
    /// How ONNX writes it.
    pub onnx: InOnnx,
}

/// How a function moves as its input rises.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trend {
    /// It rises, and is convex.
    Convex,
    /// It rises, and is concave.
    Concave,
    /// It never falls.
    Rising,
    /// It is a cosine that has a peak at this input.
    Wave(f64),
}

/// What is known of the sign of a function's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// Nothing is known of the sign.
    Unknown,
    /// It is never negative.
    NonNegative,
    /// It is never the opposite of the input's.
    OfInput,
}

/// How near a kernel comes to a function's true value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accuracy {
    /// It is that value.
    Exact,
    /// It is the nearest float, and so the same everywhere.
    CorrectlyRounded,
    /// It is within a few units in the last place.
    Approximate,
}

/// How ONNX writes a function.
#[derive(Clone, Copy, Debug)]
pub enum InOnnx {
    /// As the operator of this name.
    Operator(&'static str),
    /// As a formula of other ops.
    Formula(fn(&Tensor) -> Result<Tensor>),
}

/// Each row gives a variant, its method, and its [`Properties`]. After `=>` comes the input's
/// gradient, in terms of the result's gradient `dy`, the input `x` and the result `y`. A row
/// without `=>` has a gradient of zero.
macro_rules! functions {
    (|$x:ident, $y:ident, $dy:ident| $(
        $(#[$doc:meta])*
        $variant:ident = $method:ident: $least:expr, $trend:expr, $sign:ident, $accuracy:ident, $onnx:expr $(=> $gradient:expr)?;
    )*) => {
        /// The primitive that is an element-wise function of one input of floats.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Math {
            $($(#[$doc])* $variant,)*
        }

        impl Math {
            /// Every function.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Returns what analyses and exports need to know about the function.
            pub fn properties(self) -> Properties {
                use InOnnx::*;
                use Trend::*;
                match self {$(
                    Self::$variant => Properties {
                        least_input: $least,
                        trend: $trend,
                        sign: Sign::$sign,
                        accuracy: Accuracy::$accuracy,
                        onnx: $onnx,
                    },
                )*}
            }

            #[inline]
            pub(crate) fn kernel(self) -> kernels::Math {
                match self {
                    $(Self::$variant => kernels::Math::$variant,)*
                }
            }

            fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($method),)*
                }
            }

            fn rule(self, $x: Tensor, $y: Tensor) -> Derivative {
                let rule = Derivative::new().masking_nothing();
                match self {
                    $(Self::$variant => rule $(.elementwise(0, move |$dy| $gradient))?,)*
                }
            }
        }

        /// Element-wise functions of floats.
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $method(&self) -> Result<Self> {
                run(&Math::$variant, &[self])
            }
        )*}
    };
}

const ANY: f64 = f64::NEG_INFINITY;

functions! { |x, y, dy|
    /// `eˣ`.
    Exp = exp: ANY, Convex, NonNegative, Approximate, Operator("Exp") => dy * &y;
    /// The natural logarithm.
    Log = log: 0.0, Concave, Unknown, Approximate, Operator("Log") => dy / &x;
    /// `eˣ - 1`, which is accurate near 0.
    Expm1 = expm1: ANY, Convex, OfInput, Approximate, Formula(expm1) => dy * x.exp();
    /// `log(1 + x)`, which is accurate near 0.
    Log1p = log1p: -1.0, Concave, OfInput, Approximate, Formula(log1p) => dy / (&x + 1);
    /// The square root.
    Sqrt = sqrt: 0.0, Concave, NonNegative, CorrectlyRounded, Operator("Sqrt") => dy / (&y * 2);
    /// The sine.
    Sin = sin: ANY, Wave(FRAC_PI_2), Unknown, Approximate, Operator("Sin") => dy * x.cos();
    /// The cosine.
    Cos = cos: ANY, Wave(0.0), Unknown, Approximate, Operator("Cos") => dy * x.sin()?.neg();
    /// The arctangent.
    Atan = atan: ANY, Rising, OfInput, Approximate, Operator("Atan") => dy / (x.square()? + 1);
    /// The hyperbolic tangent.
    Tanh = tanh: ANY, Rising, OfInput, Approximate, Operator("Tanh") => dy * (1.0 - (&y * &y)?);
    /// The error function.
    Erf = erf: ANY, Rising, OfInput, Approximate, Operator("Erf")
        => dy * ((&x * &x)?.neg()?.exp()? * FRAC_2_SQRT_PI);
    /// Rounds down. Its gradient is 0.
    Floor = floor: ANY, Rising, OfInput, Exact, Operator("Floor");
    /// Rounds to the nearest whole number, and a half to the even one. Its gradient is 0.
    Round = round: ANY, Rising, OfInput, Exact, Operator("Round");
}

/// Computes `eˣ - 1` for ONNX as `tanh(x / 2) × (eˣ + 1)`, in which no digits cancel.
fn expm1(x: &Tensor) -> Result<Tensor> {
    (x * 0.5)?.tanh() * (x.exp()? + 1)?
}

/// Computes `log(1 + x)` for ONNX. The last factor makes up for the rounding of `1 + x`.
fn log1p(x: &Tensor) -> Result<Tensor> {
    let sum = (x + 1)?;
    let is_plain = sum.eq(1)?.maximum(sum.eq(f64::INFINITY))?;
    is_plain.select(x, sum.log() * (x / (&sum - 1))?)
}

impl Math {
    /// Its value at one number, with the same bits on every platform.
    pub fn portable(self, x: f64) -> f64 {
        self.kernel().portable(x)
    }
}

impl Op for Math {
    identified_by_value!();

    fn name(&self) -> &str {
        self.label()
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        x.expect_float_or_complex()?;
        Ok(Spec::like(x).into())
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [x] = forward.inputs()?;
        Ok(Some(self.rule(x, forward.output(0)?)))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}
