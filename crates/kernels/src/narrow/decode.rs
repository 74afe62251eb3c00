//! Reading each encoding's bytes as `f32`s, before any scale or zero.

use crate::simd::{Simd, Token, Vector};

pub(super) trait Decode: Copy {
    const BITS: usize;
    const IS_QUANTIZED: bool = Self::BITS < 16;

    /// Returns the weight at a position.
    fn one(self, bytes: &[u8], position: usize) -> f32;

    /// Returns the first weights of `bytes`, one for each lane.
    #[inline(always)]
    fn vector<S: Simd<f32>>(self, simd: S, bytes: &[u8]) -> S::Vector {
        let (bytes, mut vector) = (&bytes[..Self::bytes_of(S::LANES)], simd.zero());
        for (position, lane) in vector.lanes_mut().iter_mut().enumerate() {
            *lane = self.one(bytes, position);
        }
        vector
    }

    #[inline(always)]
    fn bytes_of(weights: usize) -> usize {
        if Self::BITS < 8 { weights / (8 / Self::BITS) } else { weights * (Self::BITS / 8) }
    }

    /// Whether the weight at this position starts a byte.
    #[inline(always)]
    fn is_aligned(self, position: usize) -> bool {
        Self::BITS >= 8 || position.is_multiple_of(2)
    }

    /// Returns the bytes of `len` weights from an aligned position on.
    #[inline(always)]
    fn bytes(self, all: &[u8], position: usize, len: usize) -> &[u8] {
        &all[Self::bytes_of(position)..][..Self::bytes_of(len)]
    }
}

#[inline(always)]
fn half_bits(bytes: &[u8], position: usize) -> u16 {
    u16::from_ne_bytes([bytes[2 * position], bytes[2 * position + 1]])
}

#[derive(Clone, Copy)]
pub(super) struct F16;

impl Decode for F16 {
    const BITS: usize = 16;

    #[inline(always)]
    fn one(self, bytes: &[u8], position: usize) -> f32 {
        half::f16::from_bits(half_bits(bytes, position)).to_f32()
    }

    #[inline(always)]
    fn vector<S: Simd<f32>>(self, simd: S, bytes: &[u8]) -> S::Vector {
        let mut vector = simd.zero();
        simd.token().widen_f16(&bytes[..2 * S::LANES], vector.lanes_mut());
        vector
    }
}

#[derive(Clone, Copy)]
pub(super) struct Bf16;

impl Decode for Bf16 {
    const BITS: usize = 16;

    #[inline(always)]
    fn one(self, bytes: &[u8], position: usize) -> f32 {
        f32::from_bits(u32::from(half_bits(bytes, position)) << 16)
    }
}

#[derive(Clone, Copy)]
pub(super) struct I8;

impl Decode for I8 {
    const BITS: usize = 8;

    #[inline(always)]
    fn one(self, bytes: &[u8], position: usize) -> f32 {
        bytes[position].cast_signed().into()
    }
}

#[derive(Clone, Copy)]
pub(super) struct U4;

impl Decode for U4 {
    const BITS: usize = 4;

    #[inline(always)]
    fn one(self, bytes: &[u8], position: usize) -> f32 {
        (bytes[position / 2] >> (position % 2 * 4) & 15).into()
    }

    #[inline(always)]
    fn vector<S: Simd<f32>>(self, simd: S, bytes: &[u8]) -> S::Vector {
        let mut vector = simd.zero();
        simd.token().widen_u4(&bytes[..S::LANES / 2], vector.lanes_mut());
        vector
    }
}

/// Evaluates `$body` with `$decoder` bound to the [`Decode`] of some weights.
macro_rules! with_decoder {
    ($weights:expr, $decoder:ident => $body:expr) => {{
        use $crate::half::Format;
        use $crate::narrow::{Encoding, Levels, decode};
        match $weights.encoding {
            Encoding::Half(Format::F16) => with_decoder!(@ $decoder = decode::F16, $body),
            Encoding::Half(Format::BF16) => with_decoder!(@ $decoder = decode::Bf16, $body),
            Encoding::Quantized(Levels::I8) => with_decoder!(@ $decoder = decode::I8, $body),
            Encoding::Quantized(Levels::U4) => with_decoder!(@ $decoder = decode::U4, $body),
        }
    }};
    (@ $name:ident = $decoder:expr, $body:expr) => {{
        let $name = $decoder;
        $body
    }};
}
pub(super) use with_decoder;
