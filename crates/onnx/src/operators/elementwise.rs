//! Arithmetic, logic, activations and conversions.

use overdub_core::{DType, Result, Tensor, ensure};

use super::call::as_floats;
use super::{Call, Kernel, MANY, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("Abs", 6, 1..=1, |_| one(|x| x[0].abs())),
    op("Ceil", 6, 1..=1, |_| one(|x| x[0].ceil())),
    op("Cos", 7, 1..=1, |_| one(|x| x[0].cos())),
    op("Erf", 9, 1..=1, |_| one(|x| as_floats(&x[0], Tensor::erf))),
    op("Exp", 6, 1..=1, |_| one(|x| x[0].exp())),
    op("Floor", 6, 1..=1, |_| one(|x| x[0].floor())),
    op("Log", 6, 1..=1, |_| one(|x| x[0].log())),
    op("Neg", 6, 1..=1, |_| one(|x| -&x[0])),
    op("Reciprocal", 6, 1..=1, |_| one(|x| 1.0 / &x[0])),
    op("Round", 11, 1..=1, |_| one(|x| x[0].round())),
    op("Sign", 9, 1..=1, |_| one(|x| x[0].is_nan()?.select(&x[0], x[0].sign()))),
    op("Sin", 7, 1..=1, |_| one(|x| x[0].sin())),
    op("Sqrt", 6, 1..=1, |_| one(|x| x[0].sqrt())),
    op("Add", 7, 2..=2, |_| one(|x| &x[0] + &x[1])),
    op("Sub", 7, 2..=2, |_| one(|x| &x[0] - &x[1])),
    op("Mul", 7, 2..=2, |_| one(|x| &x[0] * &x[1])),
    op("Div", 7, 2..=2, |_| one(|x| divide(&x[0], &x[1]))),
    op("Pow", 7, 2..=2, |_| one(|x| power(&x[0], &x[1]))),
    op("Mod", 10, 2..=2, |node| match node.flag("fmod", false) {
        true => one(|x| x[0].fmod(&x[1])),
        false => one(|x| modulo(&x[0], &x[1])),
    }),
    op("Max", 6, 1..=MANY, |_| one(|x| fold(x, |a, b| a.maximum(b)))),
    op("Min", 6, 1..=MANY, |_| one(|x| fold(x, |a, b| a.minimum(b)))),
    op("Sum", 6, 1..=MANY, |_| one(|x| fold(x, |a, b| a + b))),
    op("Mean", 6, 1..=MANY, |_| one(|x| fold(x, |a, b| a + b)? / x.all().count() as f64)),
    op("Equal", 7, 2..=2, |_| one(|x| x[0].eq(&x[1]))),
    op("Greater", 7, 2..=2, |_| one(|x| x[0].gt(&x[1]))),
    op("GreaterOrEqual", 12, 2..=2, |_| one(|x| x[0].ge(&x[1]))),
    op("Less", 7, 2..=2, |_| one(|x| x[0].lt(&x[1]))),
    op("LessOrEqual", 12, 2..=2, |_| one(|x| x[0].le(&x[1]))),
    op("IsNaN", 9, 1..=1, |_| one(|x| x[0].is_nan())),
    op("IsInf", 10, 1..=1, is_inf),
    op("Not", 1, 1..=1, |_| one(|x| x[0].not())),
    op("And", 7, 2..=2, |_| one(|x| mask(&x[0])?.minimum(&x[1]))),
    op("Or", 7, 2..=2, |_| one(|x| mask(&x[0])?.maximum(&x[1]))),
    op("Xor", 7, 2..=2, |_| one(|x| mask(&x[0])?.ne(&x[1]))),
    op("Where", 9, 3..=3, |_| one(|x| x[0].select(&x[1], &x[2]))),
    op("Relu", 6, 1..=1, |_| one(|x| x[0].relu())),
    op("Sigmoid", 6, 1..=1, |_| one(|x| x[0].sigmoid())),
    op("Tanh", 6, 1..=1, |_| one(|x| x[0].tanh())),
    op("Softplus", 1, 1..=1, |_| one(|x| x[0].softplus())),
    op("Softsign", 1, 1..=1, |_| one(|x| x[0].softsign())),
    op("Mish", 18, 1..=1, |_| one(|x| x[0].mish())),
    op("HardSwish", 14, 1..=1, |_| one(|x| x[0].hard_swish())),
    op("LeakyRelu", 6, 1..=1, |node| with_alpha(node, 0.01, Tensor::leaky_relu)),
    op("Elu", 6, 1..=1, |node| with_alpha(node, 1.0, Tensor::elu)),
    op("Celu", 12, 1..=1, |node| with_alpha(node, 1.0, Tensor::celu)),
    op("Selu", 6, 1..=1, |node| {
        let (alpha, gamma) =
            (node.float_or("alpha", 1.673_263_2), node.float_or("gamma", 1.050_701));
        one(move |x| x[0].elu(alpha)? * gamma)
    }),
    op("HardSigmoid", 6, 1..=1, |node| {
        let (alpha, beta) = (node.float_or("alpha", 0.2), node.float_or("beta", 0.5));
        one(move |x| hard_sigmoid(&x[0], alpha, beta))
    }),
    op("Gelu", 20, 1..=1, |node| {
        match node.choice("approximate", &[("none", false), ("tanh", true)]) {
            true => one(|x| x[0].gelu_tanh()),
            false => one(|x| x[0].gelu()),
        }
    }),
    op("PRelu", 7, 2..=2, |_| one(|x| x[0].lt(0)?.select(&(&x[0] * &x[1])?, &x[0]))),
    op("Clip", 6, 1..=3, clip).settings_from(1),
    // An optional value is a tensor, or an input that is left out.
    op("Optional", 15, 1..=1, |_| one(|x| Ok(x[0].clone()))),
    op("OptionalGetElement", 15, 1..=1, |_| one(|x| Ok(x[0].clone()))),
    op("OptionalHasElement", 15, 0..=1, |_| {
        one(|x| x.place(&Tensor::full([], x.get(0).is_some(), DType::Bool)?))
    }),
    op("Identity", 1, 1..=1, |_| one(|x| Ok(x[0].clone()))),
    op("Cast", 6, 1..=1, |node| {
        let code = node.required("to", Setup::int);
        let dtype = float8_settings(node).dtype(code);
        one(move |x| x[0].cast(x.floats.filter(|_| dtype.is_float()).unwrap_or(dtype)))
    }),
    op("CastLike", 15, 2..=2, |node| {
        float8_settings(node);
        one(|x| x[0].cast(x[1].dtype()))
    }),
];

fn fold(x: &Call<'_>, combine: impl Fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    x.all().skip(1).try_fold(x[0].clone(), |all, next| combine(&all, next))
}

fn mask(x: &Tensor) -> Result<&Tensor> {
    ensure!(x.dtype() == DType::Bool, DType, "it takes bools, not {}", x.dtype());
    Ok(x)
}

/// Divides, rounding towards zero for integers.
fn divide(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.dtype().is_float() { a / b } else { a.quotient(b) }
}

/// The remainder that has the sign of `b`, even if it is zero.
fn modulo(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let rest = a.remainder(b)?;
    rest.masked_fill(&rest.eq(0)?, b.sign()? * 0)
}

/// Raises `base` to `exponent`. The result has the base's type.
fn power(base: &Tensor, exponent: &Tensor) -> Result<Tensor> {
    if base.dtype().is_float() && base.dtype() == exponent.dtype() {
        return base.pow(exponent);
    }
    let rounded = base.cast(DType::F64)?.pow(exponent.cast(DType::F64))?;
    if base.dtype() != DType::I64 || exponent.dtype().is_float() {
        return rounded.cast(base.dtype());
    }
    // Beyond 2⁵³ the float result is inexact, so use repeated squaring. Any such power that fits an
    // `i64` has an exponent of at most six bits.
    let (mut exact, mut square) = (base.full_like(1)?, base.clone());
    for bit in 0..6 {
        let is_set = exponent.quotient(1 << bit)?.fmod(2)?.ne(0)?;
        (exact, square) = (is_set.select(&(&exact * &square)?, exact)?, square.square()?);
    }
    rounded.abs()?.lt(2f64.powi(53))?.select(&rounded.cast(DType::I64)?, exact)
}

fn is_inf(node: &mut Setup<'_>) -> Kernel {
    let sides = [("detect_negative", f64::NEG_INFINITY), ("detect_positive", f64::INFINITY)];
    // A side that isn't detected is compared with NaN, which nothing equals.
    let [low, high] =
        sides.map(|(name, value)| if node.flag(name, true) { value } else { f64::NAN });
    one(move |x| x[0].eq(low)?.maximum(x[0].eq(high)))
}

fn with_alpha(
    node: &mut Setup<'_>,
    default: f32,
    function: fn(&Tensor, f64) -> Result<Tensor>,
) -> Kernel {
    let alpha = node.float_or("alpha", default);
    one(move |x| function(&x[0], alpha))
}

pub(super) fn hard_sigmoid(x: &Tensor, alpha: f64, beta: f64) -> Result<Tensor> {
    if (alpha as f32, beta) == (1.0 / 6.0, 0.5) {
        return x.hard_sigmoid();
    }
    ((x * alpha)? + beta)?.hard_tanh(0.0, 1.0)
}

fn clip(node: &mut Setup<'_>) -> Kernel {
    let [low, high] =
        ["min", "max"].map(|name| if node.opset < 11 { node.float(name) } else { None });
    one(move |x| {
        if x[0].dtype().is_float() && x.is_known(1) && x.is_known(2) {
            let high = x.scalar(2)?.or(high).unwrap_or(f64::INFINITY);
            return x[0]
                .hard_tanh(x.scalar(1)?.or(low).unwrap_or(f64::NEG_INFINITY).min(high), high);
        }
        let raised =
            x.get(1).map_or_else(|| Ok(x[0].clone()), |low| x[0].maximum(low.reshape([])))?;
        match x.get(2) {
            Some(high) => raised.minimum(high.reshape([])),
            None => Ok(raised),
        }
    })
}

/// Checks the attributes that only bear on 8-bit floats, which are refused as types.
fn float8_settings<'a, 'b>(node: &'a mut Setup<'b>) -> &'a mut Setup<'b> {
    node.flag("saturate", true);
    node.choice("round_mode", &[("up", ()), ("down", ()), ("nearest", ())]);
    node
}
