//! Activation functions, in forms that neither overflow nor lose small values.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, PI};
use std::hash::{Hash, Hasher};

use overdub_kernels::elementwise::activation as kernels;

use crate::derivatives::pull_back;
use crate::error::ensure;
use crate::identity::{Floats, identified_by_value};
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly, function, run};
use crate::{Adapt, Axis, Result, Tensor, random};

/// Each entry gives a variant of the op, the method that applies it, and its decomposition.
macro_rules! activations {
    ($($(#[$doc:meta])* $variant:ident = $method:ident($($setting:ident),*), |$x:ident| $parts:expr;)*) => {
        /// A composite op that applies an activation function to one float input. ReLU is a
        /// [`Unary`](crate::op::Unary) instead.
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Activation {$(
            #[doc = concat!("[`Tensor::", stringify!($method), "`].")]
            #[non_exhaustive]
            $variant {$(
                /// The method's argument of this name.
                $setting: f64,
            )*},
        )*}

        impl Activation {
            fn label(self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => stringify!($method),)*
                }
            }

            fn parts(self, x: &Tensor) -> Result<Tensor> {
                match (self, x) {
                    $((Self::$variant { $($setting),* }, $x) => $parts,)*
                }
            }
        }

        impl Hash for Activation {
            fn hash<H: Hasher>(&self, state: &mut H) {
                std::mem::discriminant(self).hash(state);
                match *self {
                    $(Self::$variant { $($setting),* } => [$($setting),*].hash_bits(state),)*
                }
            }
        }

        /// Activation functions.
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $method(&self, $($setting: f64),*) -> Result<Self> {
                run(&Activation::$variant { $($setting),* }, &[self])
            }
        )*}
    };
}

activations! {
    /// `σ(x) = 1 / (1 + e⁻ˣ)`.
    Sigmoid = sigmoid(), |x| {
        let small = down(x)?.exp()?;
        x.gt(0)?.select(&x.scalar(1)?, &small)? / (&small + 1)
    };
    /// `log σ(x)`.
    LogSigmoid = log_sigmoid(), |x| (-x)?.softplus().and_then(|y| -y);
    /// `log(1 + eˣ)`.
    Softplus = softplus(), |x| x.relu()? + down(x)?.exp()?.log1p();
    /// `x / (1 + |x|)`.
    Softsign = softsign(), |x| x / (x.abs()? + 1);
    /// `x σ(x)`, which is also called swish.
    Silu = silu(), |x| x * x.sigmoid();
    /// `x tanh(softplus x)`.
    Mish = mish(), |x| x * x.softplus()?.tanh();
    /// `x tanh x`.
    Lisht = lisht(), |x| x * x.tanh();
    /// `x Φ(x)`, with the normal distribution function.
    Gelu = gelu(), |x| (x * 0.5)? * ((x * FRAC_1_SQRT_2)?.erf()? + 1);
    /// GELU's approximation by `tanh`, which GPT-2 uses.
    GeluTanh = gelu_tanh(), |x| x * ((x + (x * x * x)? * 0.044715)? * (8.0 / PI).sqrt())?.sigmoid();
    /// `x σ(1.702 x)`, GELU's approximation by a sigmoid, which CLIP uses.
    GeluSigmoid = gelu_sigmoid(), |x| x * (x * 1.702)?.sigmoid();
    /// `x` above 0, and `slope × x` elsewhere. Its gradient at 0 is `slope`.
    LeakyRelu = leaky_relu(slope), |x| x.gt(0)?.select(x, x * slope);
    /// `x` above 0, and `alpha × (eˣ - 1)` elsewhere. Its gradient at 0 is `alpha`.
    Elu = elu(alpha), |x| x.relu()? + down_to_zero(x)?.expm1()? * alpha;
    /// `x` above 0, and `alpha × (exp(x / alpha) - 1)` elsewhere.
    Celu = celu(alpha), |x| x.relu()? + (down_to_zero(x)? / alpha)?.expm1()? * alpha;
    /// The ELU that keeps a mean of 0 and a variance of 1. Its gradient at 0 is that from below.
    Selu = selu(), |x| x.elu(1.673_263_242_354_377_2)? * 1.050_700_987_355_480_5;
    /// `x` above `threshold`, and 0 elsewhere. Its gradient at the threshold is 0.
    ThresholdRelu = threshold_relu(threshold), |x| x.le(threshold)?.select(&x.scalar(0)?, x);
    /// `x`, held between `low` and `high`. Its gradient at a bound is 0.
    HardTanh = hard_tanh(low, high), |x| x.le(low)?.select(&x.scalar(low)?, x.ge(high)?.select(&x.scalar(high)?, x));
    /// `x`, held between 0 and 6. Its gradient at a bound is 0.
    Relu6 = relu6(), |x| x.hard_tanh(0.0, 6.0);
    /// `x / 6 + 1/2`, held between 0 and 1. Its gradient at ±3 is 0.
    HardSigmoid = hard_sigmoid(), |x| (x.hard_tanh(-3.0, 3.0)? + 3)? / 6;
    /// `x × hard_sigmoid(x)`. Its gradient is 0 at -3, and 1 at 3.
    HardSwish = hard_swish(), |x| x * x.hard_sigmoid();
    /// 0 within `±bound`, and `x` outside. Its gradient at a bound is 0.
    HardShrink = hard_shrink(bound), |x| x.abs()?.le(bound)?.select(&x.scalar(0)?, x);
    /// `x`, moved towards 0 by up to `bound`. Its gradient at a bound is 0.
    SoftShrink = soft_shrink(bound), |x| x - x.clamp(-bound, bound);
    /// `log cosh x`.
    LogCosh = log_cosh(), |x| {
        let is_near = x.abs()?.lt(1)?;
        let near = ((is_near.select(x, 0)? / 2)?.sinh()?.square()? * 2)?.log1p()?;
        is_near.select(&near, (x.abs()? - LN_2)? + (x.abs()? * -2)?.exp()?.log1p())
    };
    /// `x - tanh x`.
    TanhShrink = tanh_shrink(), |x| x - x.tanh();
}

/// Returns `-|x|`. Its derivatives at 0 are the left-hand ones, like those of `relu`.
fn down(x: &Tensor) -> Result<Tensor> {
    x.gt(0)?.select(&(-x)?, x)
}

fn down_to_zero(x: &Tensor) -> Result<Tensor> {
    x.gt(0)?.select(&x.scalar(0)?, x)
}

impl Activation {
    pub(crate) fn has_kernel(&self) -> bool {
        self.kernel().is_some()
    }

    pub(crate) fn kernel(self) -> Option<kernels::Activation> {
        Some(match self {
            Self::Sigmoid {} => kernels::Activation::Sigmoid,
            Self::Silu {} => kernels::Activation::Silu,
            Self::Gelu {} => kernels::Activation::Gelu,
            Self::GeluTanh {} => kernels::Activation::GeluTanh,
            Self::LeakyRelu { slope } => kernels::Activation::LeakyRelu(slope),
            Self::HardTanh { low, high } => kernels::Activation::Clamp([low, high]),
            Self::Relu6 {} => kernels::Activation::Clamp([0.0, 6.0]),
            Self::HardSigmoid {} => kernels::Activation::HardSigmoid,
            Self::HardSwish {} => kernels::Activation::HardSwish,
            _ => return None,
        })
    }
}

impl Op for Activation {
    identified_by_value!();

    fn name(&self) -> &str {
        self.label()
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        x.expect_float()?;
        let is_valid = match *self {
            Self::LeakyRelu { slope: factor } | Self::Elu { alpha: factor } => factor.is_finite(),
            Self::Celu { alpha } => alpha.is_finite() && alpha != 0.0,
            Self::ThresholdRelu { threshold } => !threshold.is_nan(),
            Self::HardTanh { low, high } => low <= high,
            Self::HardShrink { bound } | Self::SoftShrink { bound } => bound >= 0.0,
            _ => true,
        };
        ensure!(is_valid, Invalid, "the settings of {self:?} are out of range");
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(self.parts(inputs[0])?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([x], op) = (forward.inputs()?, ActivationGrad { activation: *self });
        Ok(self.has_kernel().then(|| Derivative::new().routing(0, move |dy| run(&op, &[&x, dy]))))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}

/// A composite op that computes the gradient at an activation's input. It takes that input and the
/// gradient at the output. Where that is zero so is the result, even if the slope isn't finite.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub struct ActivationGrad {
    /// The forward op.
    pub activation: Activation,
}

impl Op for ActivationGrad {
    identified_by_value!();

    fn name(&self) -> &str {
        "activation_grad"
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, dy] = exactly(inputs)?;
        dy.expect("the output's gradient", x.dims(), x)?;
        self.activation.infer(&[x])
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [x, dy] = exactly(inputs)?;
        Ok(Some(pull_back(x, dy, |x| self.activation.parts(x))?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(self, ..)
    }
}

/// Activation functions that take a second input, or that are random.
impl Tensor {
    /// The gated linear unit: the first half along `axis`, times the sigmoid of the second half.
    #[track_caller]
    pub fn glu(&self, axis: impl Axis) -> Result<Self> {
        function("glu", &[self], || {
            let [values, gates] = self.chunk(axis)?;
            values * gates.sigmoid()
        })
    }

    /// [`leaky_relu`](Self::leaky_relu) with one slope for each channel along axis 1, or one for all.
    #[track_caller]
    pub fn prelu(&self, slopes: &Self) -> Result<Self> {
        function("prelu", &[self, slopes], || {
            let slopes = match slopes.len() {
                1 => slopes.reshape([])?,
                _ => slopes
                    .expect("the slopes", [self.dim(1)?], self)
                    .and_then(|()| slopes.per_channel(self.rank()))?,
            };
            self.gt(0)?.select(self, self * slopes)
        })
    }

    /// Applies [`leaky_relu`](Self::leaky_relu) with each slope drawn uniformly between `low` and
    /// `high`, whether or not training mode is on.
    #[track_caller]
    pub fn rrelu(&self, low: f64, high: f64) -> Result<Self> {
        self.formula("rrelu", |x| {
            ensure!(low <= high, Invalid, "the bounds {low} and {high} aren't in order");
            let draws = random::uniform(x.dims(), x.dtype())?.to(x.device())?;
            x.gt(0)?.select(x, x * ((draws * (high - low))? + low))
        })
    }
}
