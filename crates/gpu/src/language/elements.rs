//! Converts between the values that a kernel computes with, and the bits of narrow elements.
//!
//! Where a device has no instructions for 16-bit floats, integer arithmetic rounds in the same way.

use overdub_core::DType;

use super::kind_of;
use super::operators::{bitcast, cast, select};
use super::threads::target;
use super::trace::define;
use super::value::{Value, constant};
use crate::ir::{Expression, Kind};
use crate::kernel;

const INFINITY: u32 = 0x7f80_0000;
/// The difference between the exponent biases of `f32` and `f16`, shifted to an `f32`'s exponent
/// field.
const REBIAS: u32 = (127 - 15) << 23;

/// Converts a loaded element to its value. `narrow` is its type, if it has under 32 bits.
pub(super) fn decode(bits: Value, narrow: Option<DType>) -> Value {
    match narrow {
        None => bits,
        Some(dtype) if dtype.is_half() => widen(bits, dtype),
        Some(dtype) => bits.cast(dtype),
    }
}

/// Converts a value to what is stored for it. `narrow` is as for [`decode`].
#[track_caller]
pub(super) fn encode(value: Value, narrow: Option<DType>) -> Value {
    let Some(dtype) = narrow else { return value };
    let value = value.typed(kind_of(dtype));
    match dtype {
        DType::F16 | DType::BF16 if converts(dtype) => pack(value, constant(0), dtype),
        DType::F16 | DType::BF16 => nearest(value, dtype),
        DType::Bool => cast(value, Kind::U32),
        _ => cast(value.cast(DType::U8), Kind::U32),
    }
}

/// Whether the device has instructions that convert this 16-bit type.
fn converts(dtype: DType) -> bool {
    target().has_half_conversions && target().knows_half(dtype)
}

/// Rounds two `f32`s to a 16-bit type, and returns them as the low and the high half of a word.
#[kernel(crate = "crate")]
pub(super) fn pack(low: Value, high: Value, dtype: DType) -> Value {
    let [low, high] = [low, high].map(|x| x.typed(Kind::F32));
    match converts(dtype) {
        true => define(Kind::U32, Expression::Pack(dtype, low.operand(), high.operand())),
        false => nearest(high, dtype) << 16 | nearest(low, dtype),
    }
}

/// Returns the two 16-bit floats of a word as `f32`s, the low one first.
#[kernel(crate = "crate")]
pub(super) fn unpack(word: Value, dtype: DType) -> [Value; 2] {
    match dtype {
        DType::BF16 => [word << 16, word & 0xffff_0000].map(|bits| bitcast(bits, Kind::F32)),
        _ => [word & 0xffff, word >> 16].map(|bits| widen(bits, dtype)),
    }
}

impl Value {
    /// Returns the value that a tensor of `dtype` would hold after this one was stored in it. Unlike
    /// [`cast`](Self::cast), it rounds to a 16-bit float's precision.
    #[track_caller]
    pub fn rounded(self, dtype: DType) -> Self {
        let (value, half) = (self.cast(dtype), dtype.is_half().then_some(dtype));
        decode(encode(value, half), half)
    }
}

/// Converts the bits of an `f16` or a `bf16` to an `f32`.
#[kernel(crate = "crate")]
fn widen(bits: Value, dtype: DType) -> Value {
    if matches!(dtype, DType::BF16) {
        return bitcast(bits << 16, Kind::F32);
    }
    if converts(dtype) {
        return define(Kind::F32, Expression::Widen(bits.operand()));
    }
    let size = bits & 0x7fff;
    let subnormal = bitcast(size as f32 * (1.0 / (1 << 24)), Kind::U32);
    let wide = select(size >= 0x7c00, size << 13 | INFINITY, (size << 13) + REBIAS);
    bitcast((bits & 0x8000) << 16 | select(size < 0x400, subnormal, wide), Kind::F32)
}

/// Returns the bits of the `f16` or `bf16` that is nearest to `x`.
#[kernel(crate = "crate")]
fn nearest(x: Value, dtype: DType) -> Value {
    let bits = bitcast(x, Kind::U32);
    let (sign, size) = (bits >> 16 & 0x8000, bits & 0x7fff_ffff);
    if matches!(dtype, DType::BF16) {
        return sign | select(size > INFINITY, constant(0x7fc0), shifted(size, size.like(16)));
    }
    let subnormal = shifted(size & 0x7f_ffff | 0x80_0000, (126 - (size >> 23)).min(constant(31)));
    let normal = shifted(size - REBIAS, size.like(13)).min(constant(0x7c00));
    let number = select(size < REBIAS + (1 << 23), subnormal, normal);
    sign | select(size > INFINITY, constant(0x7e00), number)
}

/// Returns `bits >> shift`, rounded to nearest with ties to even.
#[kernel(crate = "crate")]
fn shifted(bits: Value, shift: Value) -> Value {
    (bits + (1u32 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift
}
