//! Converts between 16-bit floats and `f32` in integer arithmetic, so that every target rounds
//! alike.

use overdub_core::DType;

use super::operators::{bitcast, select};
use super::value::{Value, constant};
use crate::ir::Kind;
use crate::kernel;

const INFINITY: u32 = 0x7f80_0000;
/// The difference between the exponent biases of `f32` and `f16`, shifted to an `f32`'s exponent
/// field.
const REBIAS: u32 = (127 - 15) << 23;

/// Converts the bits of an `f16` or a `bf16` to an `f32`.
#[kernel(crate = "crate")]
pub(super) fn widen(bits: Value, dtype: DType) -> Value {
    if matches!(dtype, DType::BF16) {
        return bitcast(bits << 16, Kind::F32);
    }
    let size = bits & 0x7fff;
    let subnormal = bitcast(size as f32 * (1.0 / (1 << 24)), Kind::U32);
    let wide = select(size >= 0x7c00, size << 13 | INFINITY, (size << 13) + REBIAS);
    bitcast((bits & 0x8000) << 16 | select(size < 0x400, subnormal, wide), Kind::F32)
}

/// Returns the bits of the `f16` or `bf16` that is nearest to `x`.
#[kernel(crate = "crate")]
pub(super) fn narrow(x: Value, dtype: DType) -> Value {
    let bits = bitcast(x, Kind::U32);
    let (sign, size) = (bits >> 16 & 0x8000, bits & 0x7fff_ffff);
    if matches!(dtype, DType::BF16) {
        return sign | select(size > INFINITY, constant(0x7fc0), rounded(size, size.like(16)));
    }
    let subnormal = rounded(size & 0x7f_ffff | 0x80_0000, (126 - (size >> 23)).min(constant(31)));
    let normal = rounded(size - REBIAS, size.like(13)).min(constant(0x7c00));
    let number = select(size < REBIAS + (1 << 23), subnormal, normal);
    sign | select(size > INFINITY, constant(0x7e00), number)
}

/// Returns `bits >> shift`, rounded to nearest with ties to even.
#[kernel(crate = "crate")]
fn rounded(bits: Value, shift: Value) -> Value {
    (bits + (1u32 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift
}
