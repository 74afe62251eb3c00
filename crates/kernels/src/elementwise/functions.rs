//! Elementary functions of an `f32`, without branches or tables, so that loops over them vectorise.
//!
//! They use only operations that round the same everywhere, so every instruction set gives the same
//! bits. The polynomials are minimax fits on the stated ranges.

#[inline(always)]
fn polynomial<const N: usize>(x: f32, lowest_first: [f32; N]) -> f32 {
    let mut sum = lowest_first[N - 1];
    for &coefficient in lowest_first[..N - 1].iter().rev() {
        sum = sum * x + coefficient;
    }
    sum
}

/// Splits `exp(x)` into a factor near 1 and an exponent `k`, such that `exp(x) = factor × 2ᵏ`.
#[inline(always)]
fn exp_parts(x: f32) -> (f32, i32) {
    /// Adding this leaves a small number's nearest integer in the low bits.
    const ROUND: f32 = (3 << 22) as f32;
    /// ln 2 as a sum of two parts. The first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    // With `x = k ln 2 + r`, `|r|` is at most 0.347.
    let rounded = x * std::f32::consts::LOG2_E + ROUND;
    let k = rounded - ROUND;
    let r = x - k * LN_2[0] - k * LN_2[1];
    let tail =
        polynomial(r, [0.499_999_94, 0.166_665_21, 0.041_668_38, 0.008_368_729, 0.001_381_526_2]);
    (1.0 + (r + r * r * tail), rounded.to_bits().wrapping_sub(ROUND.to_bits()) as i32)
}

#[inline(always)]
fn power_of_two(k: i32) -> f32 {
    f32::from_bits((k.wrapping_add(127) as u32) << 23)
}

/// Returns `eˣ`, within 1.5 units in the last place.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Beyond these bounds the result is 0 or ∞ anyway.
    let (factor, k) = exp_parts(x.clamp(-104.0, 89.0));
    // 2ᵏ is applied in two halves, since it may itself be too large or too small for an `f32`.
    factor * power_of_two(k >> 1) * power_of_two(k.wrapping_sub(k >> 1))
}

/// Returns the hyperbolic tangent, within 2 units in the last place.
#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let (a, square) = (x.abs(), x * x);
    let tail = polynomial(
        square,
        [-0.333_332_84, 0.133_314_91, -0.053_743_497, 0.020_650_579, -0.005_717_037],
    );
    let (near, far) = (a + a * square * tail, 1.0 - 2.0 / (exp(2.0 * a) + 1.0));
    if a < 0.625 { near } else { far }.copysign(x)
}

/// The largest magnitude that [`sin`] and [`cos`] take.
pub(crate) const MAX_ANGLE: f64 = 1e6;

/// `sin(x + quarters × π / 2)`, within 2 units in the last place.
#[inline(always)]
fn sine(x: f32, quarters: u32) -> f32 {
    /// Adding this leaves a small number's nearest integer in the low bits.
    const ROUND: f64 = (3u64 << 51) as f64;
    /// π / 2 as a sum of two parts. The first has 33 bits, so its multiples are exact up to a
    /// million.
    const HALF_PI: [f64; 2] = [1.570_796_326_734_125_6, 6.077_100_506_506_192e-11];

    // With `x = k π / 2 + r`, `|r|` is at most π / 4, where Taylor's series are short.
    let rounded = f64::from(x) * std::f64::consts::FRAC_2_PI + ROUND;
    let k = rounded - ROUND;
    let r = (f64::from(x) - k * HALF_PI[0] - k * HALF_PI[1]) as f32;
    let (quadrant, square) = ((rounded.to_bits() as u32).wrapping_add(quarters), r * r);
    let odd = polynomial(square, [-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0]);
    let even = polynomial(square, [1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0]);
    let (sin, cos) = ((r + r * square * odd).copysign(r), 1.0 + square * (square * even - 0.5));
    let magnitude = if quadrant & 1 == 0 { sin } else { cos };
    if quadrant & 2 == 0 { magnitude } else { -magnitude }
}

#[inline(always)]
pub(crate) fn sin(x: f32) -> f32 {
    sine(x, 0)
}

#[inline(always)]
pub(crate) fn cos(x: f32) -> f32 {
    sine(x, 1)
}

/// Returns the error function, within 2 units in the last place.
#[inline(always)]
pub(crate) fn erf(x: f32) -> f32 {
    const NEAR: [f32; 7] = [
        0.128_379_17,
        -0.376_126_26,
        0.112_836,
        -0.026_854_444,
        0.005_189_535,
        -8.020_841e-4,
        7.889_119e-5,
    ];
    /// A polynomial that approximates `ln(1 - erf(1 + t))`. From 4 on, `erf` rounds to 1.
    const FAR: [f32; 7] = [
        -1.849_605_6,
        -2.638_962_7,
        -0.843_167_1,
        -0.041_304_123,
        0.009_567_054,
        -0.001_602_846_3,
        1.331_621_3e-4,
    ];
    let a = x.abs().clamp(0.0, 4.0);
    let (near, far) = (a + a * polynomial(a * a, NEAR), 1.0 - exp(polynomial(a - 1.0, FAR)));
    if a < 1.0 { near } else { far }.copysign(x)
}
