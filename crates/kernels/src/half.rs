//! Converting between `f32` and the two 16-bit formats, whose elements are passed as `u16` bits.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::Result;
use crate::error::check_len;
use crate::threads::{self, GRAIN};

/// A floating-point format of 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// IEEE 754's binary16, with 5 bits of exponent.
    F16,
    /// The upper half of an `f32`.
    BF16,
}

/// Converts to `f32`, exactly.
pub fn widen(format: Format, x: &[u16], out: &mut [f32]) -> Result<()> {
    check_len("the output", out.len(), &[x.len()])?;
    threads::for_each(x.chunks(GRAIN).zip(out.chunks_mut(GRAIN)), |(x, out)| match format {
        Format::F16 => x.reinterpret_cast::<f16>().convert_to_f32_slice(out),
        Format::BF16 => x.reinterpret_cast::<bf16>().convert_to_f32_slice(out),
    });
    Ok(())
}

/// Converts to a 16-bit format, rounding to nearest with ties to even. Overflow gives an infinity.
pub fn narrow(format: Format, x: &[f32], out: &mut [u16]) -> Result<()> {
    check_len("the output", out.len(), &[x.len()])?;
    threads::for_each(x.chunks(GRAIN).zip(out.chunks_mut(GRAIN)), |(x, out)| match format {
        Format::F16 => out.reinterpret_cast_mut::<f16>().convert_from_f32_slice(x),
        Format::BF16 => out.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(x),
    });
    Ok(())
}
