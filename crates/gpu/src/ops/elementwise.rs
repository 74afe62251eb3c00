//! The scalar function of each element-wise op.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2};
use std::rc::Rc;

use overdub_core::op::*;

use crate::language::nonzero;
use crate::{Value, constant, kernel, select};

/// `√(8 / π)` and the coefficient of the cubic term, in GELU's tanh approximation.
const GELU_SCALE: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBE: f64 = 0.044715;

/// The coefficients of `atan(x) / x` as a polynomial in `-x²`, from the highest.
const ATAN_SERIES: [f64; 12] = {
    let (mut terms, mut index) = ([0.0; 12], 0);
    while index < terms.len() {
        terms[index] = 1.0 / (23 - 2 * index) as f64;
        index += 1;
    }
    terms
};

/// A function of one element of each operand.
pub(super) type Function = Rc<dyn Fn(&[Value]) -> Value>;

fn one(function: impl Fn(Value) -> Value + 'static) -> Option<Function> {
    Some(Rc::new(move |x| function(x[0])))
}

/// Wraps a function of two values, which sees bools as 0 and 1.
fn two(function: impl Fn(Value, Value) -> Value + 'static) -> Option<Function> {
    Some(Rc::new(move |x| function(x[0].numeric(), x[1].numeric())))
}

/// Returns the scalar function of an op, if the op is element-wise and has a kernel.
pub(super) fn function(op: &dyn Op) -> Option<Function> {
    match op.primitive() {
        Some(Primitive::Unary(op)) => unary(op),
        Some(Primitive::Math(op)) => math(op),
        Some(Primitive::Binary(op)) => binary(op),
        Some(Primitive::Compare(op)) => compare(op),
        Some(Primitive::Select(_)) => Some(Rc::new(|x| select(x[0], x[1], x[2]))),
        Some(Primitive::Cast(_)) => one(|x| x),
        Some(_) => None,
        None => (op.downcast_ref().and_then(activation))
            .or_else(|| op.downcast_ref().and_then(activation_grad))
            .or_else(|| op.downcast_ref().and_then(mask_nan))
            .or_else(|| op.downcast_ref().and_then(chain)),
    }
}

#[kernel(crate = "crate")]
fn unary(op: &Unary) -> Option<Function> {
    match op {
        Unary::Neg => one(|x| -x),
        Unary::Abs => one(Value::abs),
        Unary::Sign => one(|x| select(x > 0, x.like(1), select(x < 0, x.like(-1), x.like(0)))),
        Unary::Relu => one(relu),
    }
}

fn math(op: &Math) -> Option<Function> {
    one(match op {
        Math::Exp => Value::exp,
        Math::Log => Value::ln,
        Math::Expm1 => Value::exp_m1,
        Math::Log1p => Value::ln_1p,
        Math::Sqrt => Value::sqrt,
        Math::Sin => Value::sin,
        Math::Cos => Value::cos,
        Math::Atan => atan,
        Math::Tanh => Value::tanh,
        Math::Erf => Value::erf,
        Math::Floor => Value::floor,
        Math::Round => round,
    })
}

#[kernel(crate = "crate")]
fn round(x: Value) -> Value {
    let below = x.floor();
    let is_odd = (below * 0.5).floor() * 2 != below;
    select((x - below > 0.5) | (is_odd & (x - below == 0.5)), below + 1, below)
}

/// Computes the arctangent by halving the angle twice, which brings its tangent below 0.2. There,
/// twelve terms of the series reach `f64` precision.
#[kernel(crate = "crate")]
fn atan(x: Value) -> Value {
    let halved = |tangent: Value| tangent / (1 + (1 + tangent * tangent).sqrt());
    let is_steep = x.abs() > 1;
    let small = halved(halved(select(is_steep, 1 / x, x)));
    let angle = 4
        * small
        * ATAN_SERIES.iter().fold(x.like(0), |sum, term| constant(term) - sum * small * small);
    select(is_steep, select(x < 0, x.like(-FRAC_PI_2), x.like(FRAC_PI_2)) - angle, angle)
}

#[kernel(crate = "crate")]
fn binary(op: &Binary) -> Option<Function> {
    match op {
        Binary::Add => two(|a, b| a + b),
        Binary::Sub => two(|a, b| a - b),
        Binary::Mul => two(|a, b| a * b),
        Binary::Div => two(|a, b| a / b),
        Binary::Pow => two(Value::powf),
        Binary::Quotient => two(quotient),
        Binary::Rem => two(|a, b| if a.is_float() { a % b } else { a - quotient(a, b) * b }),
        Binary::Maximum => two(maximum),
        Binary::Minimum => two(minimum),
        Binary::Gate => two(gate),
    }
}

fn mask_nan(_: &MaskNan) -> Option<Function> {
    two(without_nan)
}

/// Returns a product, or 0 if it is NaN and this factor of it is 0.
#[kernel(crate = "crate")]
pub(super) fn without_nan(product: Value, factor: Value) -> Value {
    select(product.is_no_number() & (factor == 0), product.like(0), product)
}

#[kernel(crate = "crate")]
fn compare(op: &Compare) -> Option<Function> {
    match op {
        Compare::Eq => two(|a, b| a == b),
        Compare::Ne => two(|a, b| a != b),
        Compare::Lt => two(|a, b| a < b),
        Compare::Le => two(|a, b| a <= b),
    }
}

#[kernel(crate = "crate")]
fn quotient(a: Value, b: Value) -> Value {
    if a.is_float() {
        let size = (a / b).abs().floor();
        return select(a / b < 0, -size, size);
    }
    // The minimum integer divided by -1 must wrap, but C leaves that division undefined.
    select(b == -1, -a, a / select(b == -1, b.like(1), nonzero(b)))
}

#[kernel(crate = "crate")]
pub(super) fn maximum(a: Value, b: Value) -> Value {
    select((b > a) | b.is_no_number(), b, a)
}

#[kernel(crate = "crate")]
pub(super) fn minimum(a: Value, b: Value) -> Value {
    select((b < a) | b.is_no_number(), b, a)
}

#[kernel(crate = "crate")]
pub(super) fn relu(x: Value) -> Value {
    select(x < 0, x.like(0), x)
}

#[kernel(crate = "crate")]
pub(super) fn gate(value: Value, by: Value) -> Value {
    select(by <= 0, value.like(0), value)
}

#[kernel(crate = "crate")]
fn clamp(x: Value, low: f64, high: f64) -> Value {
    select(x <= low, low, select(x >= high, high, x))
}

/// Returns `σ(x)` and its derivative, in forms that neither overflow nor lose small values.
#[kernel(crate = "crate")]
fn sigmoid(x: Value) -> (Value, Value) {
    let small = (-x.abs()).exp();
    let large = (1 + small).fast_recip();
    (select(x > 0, large, small * large), small * large * large)
}

#[kernel(crate = "crate")]
fn normal_share(x: Value) -> Value {
    0.5 * (1 + (x * FRAC_1_SQRT_2).erf())
}

#[kernel(crate = "crate")]
fn gelu_gate(x: Value) -> (Value, Value) {
    sigmoid(GELU_SCALE * (x + GELU_CUBE * x * x * x))
}

#[kernel(crate = "crate")]
fn activation(op: &Activation) -> Option<Function> {
    match *op {
        Activation::Sigmoid { .. } => one(|x| sigmoid(x).0),
        Activation::Silu { .. } => one(|x| x * sigmoid(x).0),
        Activation::Gelu { .. } => one(|x| x * normal_share(x)),
        Activation::GeluTanh { .. } => one(|x| x * gelu_gate(x).0),
        Activation::LeakyRelu { slope, .. } => one(move |x| select(x > 0, x, x * slope)),
        Activation::HardTanh { low, high, .. } => one(move |x| clamp(x, low, high)),
        Activation::Relu6 { .. } => one(|x| clamp(x, 0.0, 6.0)),
        Activation::HardSigmoid { .. } => one(|x| (clamp(x, -3.0, 3.0) + 3) / 6),
        Activation::HardSwish { .. } => one(|x| x * ((clamp(x, -3.0, 3.0) + 3) / 6)),
        _ => None,
    }
}

#[kernel(crate = "crate")]
fn within(x: Value, low: f64, high: f64, gradient: Value) -> Value {
    select((x <= low) | (x >= high), constant(0), gradient)
}

/// Returns an activation's backward function, which takes its input and its output's gradient.
#[kernel(crate = "crate")]
fn slope(op: &Activation) -> Option<Function> {
    match *op {
        Activation::Sigmoid { .. } => two(|x, dy| dy * sigmoid(x).1),
        Activation::Silu { .. } => two(|x, dy| dy * (sigmoid(x).0 + x * sigmoid(x).1)),
        Activation::Gelu { .. } => {
            two(|x, dy| dy * (normal_share(x) + x * (-0.5 * x * x).exp() * (GELU_SCALE / 4)))
        }
        Activation::GeluTanh { .. } => two(|x, dy| {
            let (gate, slope) = gelu_gate(x);
            dy * (gate + x * slope * GELU_SCALE * (1 + 3 * GELU_CUBE * x * x))
        }),
        Activation::LeakyRelu { slope, .. } => two(move |x, dy| select(x > 0, dy, dy * slope)),
        Activation::HardTanh { low, high, .. } => two(move |x, dy| within(x, low, high, dy)),
        Activation::Relu6 { .. } => two(|x, dy| within(x, 0.0, 6.0, dy)),
        Activation::HardSigmoid { .. } => two(|x, dy| within(x, -3.0, 3.0, dy / 6)),
        Activation::HardSwish { .. } => {
            two(|x, dy| select(x >= 3, dy, within(x, -3.0, 3.0, dy * (x / 3 + 0.5))))
        }
        _ => None,
    }
}

fn activation_grad(op: &ActivationGrad) -> Option<Function> {
    let slope = slope(&op.activation)?;
    Some(Rc::new(move |x| without_nan(slope(x), x[1])))
}

fn chain(op: &Chain) -> Option<Function> {
    let steps = op.steps().map(|(op, operands)| Some((function(op)?, operands.to_vec())));
    let steps = steps.collect::<Option<Vec<_>>>()?;
    Some(Rc::new(move |inputs| {
        let mut values = inputs.to_vec();
        for (function, operands) in &steps {
            values.push(function(&Vec::from_iter(operands.iter().map(|&operand| values[operand]))));
        }
        values[values.len() - 1]
    }))
}
