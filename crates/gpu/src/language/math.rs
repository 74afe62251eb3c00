//! The maths functions that WGSL lacks, or computes inaccurately. For `f64`, WGSL has only the
//! square root.

use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use super::operators::{binary, bitcast, convert, is_wgsl, select};
use super::trace::define;
use super::value::{Value, constant};
use crate::ir::{Binary, Expression, Kind, Unary};
use crate::kernel;

/// `ln 2` and `π / 2` as sums of parts, of which all but the last have 33 bits or fewer. Their products
/// with an integer below a million are exact (Cody and Waite, 1980).
const LN_2_PARTS: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];
const HALF_PI_PARTS: [f64; 3] =
    [1.570_796_326_734_125_6, 6.077_100_506_303_966e-11, 2.022_266_248_795_950_6e-21];

pub(super) fn substitute(op: Unary, x: Value) -> Option<Value> {
    let function: fn(Value) -> Value = match (op, x.kind()) {
        (Unary::Expm1, _) => exp_m1,
        (Unary::Log1p, _) => ln_1p,
        (Unary::Tanh, _) => tanh,
        (Unary::Erf, Kind::F32) => erf_f32,
        (Unary::Erf, _) => erf_f64,
        (Unary::Exp, Kind::F64) => exp,
        (Unary::Exp2, Kind::F64) => |x| exp(binary(Binary::Mul, x, constant(LN_2))),
        (Unary::Log, Kind::F64) => ln,
        (Unary::Sin, Kind::F64) => |x| sine(x, 0),
        (Unary::Cos, Kind::F64) => |x| sine(x, 1),
        _ => return None,
    };
    is_wgsl().then(|| function(x))
}

pub(super) fn substitute_binary(op: Binary, a: Value, b: Value) -> Option<Value> {
    match op {
        Binary::Pow if is_wgsl() => Some(power(a, b)),
        Binary::Rem if a.is_float() && is_wgsl() => Some(remainder(a, b)),
        _ => None,
    }
}

/// Returns `Σ coefficient(n) xⁿ`. `terms` has the number of terms for `f32` and for `f64`.
fn series(x: Value, terms: [i32; 2], coefficient: impl Fn(i32) -> f64) -> Value {
    polynomial(x, &Vec::from_iter((0..terms[usize::from(x.kind() == Kind::F64)]).map(coefficient)))
}

#[kernel(crate = "crate")]
fn polynomial(x: Value, coefficients: &[f64]) -> Value {
    coefficients
        .iter()
        .rev()
        .map(|coefficient| x.like(coefficient))
        .reduce(|sum, coefficient| sum * x + coefficient)
        .unwrap_or(x)
}

/// Returns the function from `term` to `1 / n!`, where `n = first + step × term`.
fn over_factorial(first: i32, step: i32) -> impl Fn(i32) -> f64 {
    move |term| (1..=first + step * term).map(f64::from).product::<f64>().recip()
}

fn over_odd(term: i32) -> f64 {
    f64::from(2 * term + 1).recip()
}

fn of_erf(term: i32) -> f64 {
    FRAC_2_SQRT_PI * over_odd(term) * over_factorial(0, 1)(term)
}

#[kernel(crate = "crate")]
fn less_multiple(x: Value, times: Value, parts: &[f64]) -> Value {
    parts.iter().fold(x, |rest, part| rest - times * constant(part))
}

#[kernel(crate = "crate")]
fn two_to_the(power: Value) -> Value {
    bitcast((power + 1023) << 52, Kind::F64)
}

#[kernel(crate = "crate")]
fn exp(x: Value) -> Value {
    let held = x.max(constant(-750)).min(constant(710));
    let twos = (held * LOG2_E + 0.5).floor();
    let rest = series(less_multiple(held, twos, &LN_2_PARTS), [0, 14], over_factorial(0, 1));
    // The power of two is applied in two halves, since it may be out of range where the result
    // isn't.
    let whole = convert(twos, Kind::I64);
    select(x.is_nan(), x, rest * two_to_the(whole >> 1) * two_to_the(whole - (whole >> 1)))
}

/// `ln(1 + x)` as `2 atanh(x / (2 + x))`, for `x` from -0.4 to 0.5.
#[kernel(crate = "crate")]
fn ln_near_1(x: Value) -> Value {
    let ratio = x / (2 + x);
    2 * ratio * series(ratio * ratio, [6, 14], over_odd)
}

#[kernel(crate = "crate")]
fn ln(x: Value) -> Value {
    let is_tiny = x < f64::MIN_POSITIVE;
    let bits = bitcast(select(is_tiny, x * (1 << 54), x), Kind::I64);
    let fraction = bitcast(bits & ((1 << 52) - 1) | 1023 << 52, Kind::F64);
    let is_high = fraction > SQRT_2;
    let twos = ((bits >> 52) - 1023 + is_high as i64 - 54 * is_tiny as i64) as f64;
    let finite = twos * LN_2 + ln_near_1(select(is_high, fraction * 0.5, fraction) - 1);
    let special = select(x == 0, x.like(f64::NEG_INFINITY), select(x < 0, f64::NAN, x));
    select((x > 0) & (x <= f64::MAX), finite, special)
}

#[kernel(crate = "crate")]
fn exp_m1(x: Value) -> Value {
    select(x.abs() < 0.5, x * series(x, [8, 15], over_factorial(1, 1)), x.exp() - 1)
}

#[kernel(crate = "crate")]
fn ln_1p(x: Value) -> Value {
    select(x.abs() < 0.4, ln_near_1(x), (1 + x).ln())
}

#[kernel(crate = "crate")]
fn tanh(x: Value) -> Value {
    let less = exp_m1(-2 * x.abs());
    select(x < 0, less, -less) / (less + 2)
}

/// `sin(x + quarters × π / 2)`.
#[kernel(crate = "crate")]
fn sine(x: Value, quarters: i32) -> Value {
    let turns = (x * FRAC_2_PI + 0.5).floor();
    let rest = less_multiple(x, turns, &HALF_PI_PARTS);
    let (quadrant, square) = (turns as i64 + constant(quarters), -rest * rest);
    let odd = rest * series(square, [0, 9], over_factorial(1, 2));
    let size = select(quadrant & 1 == 0, odd, series(square, [0, 10], over_factorial(0, 2)));
    select(quadrant & 2 == 0, size, -size)
}

/// Computes erf by its Maclaurin series near 0, and elsewhere by formula 7.1.26 of Abramowitz and
/// Stegun.
#[kernel(crate = "crate")]
fn erf_f32(x: Value) -> Value {
    const FIT: [f64; 6] = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429];
    let far = 1 - polynomial(1 / (1 + 0.3275911 * x.abs()), &FIT) * (-x * x).exp();
    select(x.abs() < 1, x * series(-x * x, [10, 0], of_erf), select(x < 0, -far, far))
}

/// Computes erf by formula 7.1.6 of Abramowitz and Stegun, whose terms all have the same sign.
/// Beyond ±6, the result is ±1.
#[kernel(crate = "crate")]
fn erf_f64(x: Value) -> Value {
    let held = x.max(constant(-6)).min(constant(6));
    let (mut term, mut sum) = (held, held);
    for odd in (3..240).step_by(2) {
        term *= 2 * held * held / odd as f64;
        sum += term;
    }
    let near = FRAC_2_SQRT_PI * sum * (-held * held).exp();
    select(x.is_nan(), x, select(x.abs() < 6, near, held / 6))
}

/// Computes a power with the special cases of C's `pow`. WGSL's `pow` is only for positive bases.
#[kernel(crate = "crate")]
fn power(base: Value, exponent: Value) -> Value {
    let size = base.abs();
    let magnitude = match base.kind() {
        Kind::F32 => {
            define(Kind::F32, Expression::Binary(Binary::Pow, size.operand(), exponent.operand()))
        }
        _ => (exponent * size.ln()).exp(),
    };
    let limit = select((size > 1) == (exponent > 0), base.like(f64::INFINITY), constant(0));
    let is_limit = (size == 0) | (size == f64::INFINITY) | (exponent.abs() == f64::INFINITY);
    let magnitude = select(size == 1, size, select(is_limit, limit, magnitude));
    let is_whole = exponent.floor() == exponent;
    let is_odd = is_whole & ((exponent * 0.5).floor() != exponent * 0.5);
    let is_undefined =
        base.is_nan() | exponent.is_nan() | (base < 0) & !is_whole & (size != f64::INFINITY);
    // The reciprocal shows the sign of a zero.
    let is_negative = (base < 0) | (base.like(1.0) / base < 0);
    let result =
        select(is_undefined, f64::NAN, select(is_negative & is_odd, -magnitude, magnitude));
    select((exponent == 0) | (base == 1), constant(1), result)
}

/// Computes `a % b` by long division, in which every step is exact. WGSL's `%` rounds the quotient.
#[kernel(crate = "crate")]
fn remainder(a: Value, b: Value) -> Value {
    if !((a.abs() < f64::INFINITY) & (b.abs() > 0)) {
        return a.like(f64::NAN);
    }
    let (mut rest, mut step) = (a.abs(), b.abs());
    while step * 2 <= rest {
        step *= 2;
    }
    while rest >= b.abs() {
        rest -= select(rest >= step, step, constant(0));
        step *= 0.5;
    }
    select(a == 0, a, select(a < 0, -rest, rest))
}
