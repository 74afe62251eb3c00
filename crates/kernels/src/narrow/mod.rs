//! Weights that are stored in 16, 8 or 4 bits, and read as `f32`s.
//!
//! Products widen them in registers, or a block at a time in cache, so they take neither the memory
//! nor the bandwidth of `f32`s.

mod decode;
mod dot;
mod encode;
mod product;

pub use encode::quantize;
pub use product::{NarrowMatrix, matmul};

use crate::Result;
use crate::error::{check_len, ensure};
use crate::half::Format;
use crate::simd::{Simd, vectorized};
use crate::threads::{self, GRAIN};
use decode::{Decode, with_decoder};

/// The integers that quantised weights are stored as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// From -128 to 127.
    I8,
    /// From 0 to 15, two in a byte with the first in its low bits.
    U4,
}

impl Levels {
    /// The levels in a byte.
    pub fn per_byte(self) -> usize {
        if self == Self::U4 { 2 } else { 1 }
    }

    /// The level of zero in a block that doesn't name one.
    fn middle(self) -> f32 {
        if self == Self::U4 { 8.0 } else { 0.0 }
    }
}

/// A sequence of weights.
#[derive(Clone, Copy, Debug)]
pub struct Narrow<'a> {
    bytes: &'a [u8],
    len: usize,
    encoding: Encoding,
    /// The length of a block, each of which has a scale and may have a zero.
    block: usize,
    scales: &'a [f32],
    zeros: &'a [f32],
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Encoding {
    Half(Format),
    Quantized(Levels),
}

impl<'a> Narrow<'a> {
    /// Floats of 16 bits.
    pub fn half(format: Format, bits: &'a [u16]) -> Self {
        let (bytes, encoding) = (bytemuck::cast_slice(bits), Encoding::Half(format));
        Self { bytes, len: bits.len(), encoding, block: usize::MAX, scales: &[1.0], zeros: &[] }
    }

    /// Blocks of equal length, in which a weight is `(level - zero) × scale`. Without `zeros`, zero
    /// is the middle level: 0 for `I8`, and 8 for `U4`.
    pub fn quantized(
        levels: Levels,
        bytes: &'a [u8],
        scales: &'a [f32],
        zeros: Option<&'a [f32]>,
    ) -> Result<Self> {
        let (len, blocks) = (bytes.len() * levels.per_byte(), scales.len());
        ensure!(len > 0 && len.is_multiple_of(blocks), "{len} levels aren't {blocks} equal blocks");
        zeros.map_or(Ok(()), |zeros| check_len("the zeros", zeros.len(), &[blocks]))?;
        let (encoding, zeros) = (Encoding::Quantized(levels), zeros.unwrap_or_default());
        Ok(Self { bytes, len, encoding, block: len / blocks, scales, zeros })
    }

    /// Returns the scale and the zero of a block.
    #[inline(always)]
    fn grid(&self, block: usize) -> [f32; 2] {
        let middle =
            if let Encoding::Quantized(levels) = self.encoding { levels.middle() } else { 0.0 };
        [self.scales[block], self.zeros.get(block).copied().unwrap_or(middle)]
    }

    /// Returns the addresses of `len` weights from `start` on, for prefetching.
    fn stretch(&self, start: usize, len: usize) -> std::ops::Range<*const u8> {
        crate::gemm::stretch(self.bytes, self.bytes_of(start), self.bytes_of(len))
    }

    fn bytes_of(&self, weights: usize) -> usize {
        match self.encoding {
            Encoding::Half(_) => weights.saturating_mul(2),
            Encoding::Quantized(levels) => weights / levels.per_byte(),
        }
    }

    /// Fills `out` with the weights from `start` on.
    pub fn widen(&self, start: usize, out: &mut [f32]) -> Result<()> {
        ensure!(start.saturating_add(out.len()) <= self.len, "there are only {} weights", self.len);
        threads::for_each(out.chunks_mut(GRAIN).enumerate(), |(task, out)| {
            self.widen_runs(start + task * GRAIN, 0, out.len(), out);
        });
        Ok(())
    }

    /// Fills `out` with runs of `len` weights. The first starts at weight `start`, and each later
    /// one `step` weights further on.
    fn widen_runs(&self, start: usize, step: usize, len: usize, out: &mut [f32]) {
        with_decoder!(self, decoder => vectorized!(simd => {
            for (index, out) in out.chunks_mut(len).enumerate() {
                self.widen_run(simd, decoder, start + index * step, out);
            }
        }));
    }

    #[inline(always)]
    fn widen_run<S: Simd<f32>, D: Decode>(
        &self,
        simd: S,
        decoder: D,
        mut at: usize,
        mut out: &mut [f32],
    ) {
        let mut block = if D::IS_QUANTIZED { at / self.block } else { 0 };
        while !out.is_empty() {
            let [scale, zero] = self.grid(block);
            let (run, rest) = out.split_at_mut(out.len().min((block + 1) * self.block - at));
            let whole = if decoder.is_aligned(at) { run.len() - run.len() % S::LANES } else { 0 };
            let (vectors, singles) = run.split_at_mut(whole);
            let bytes = decoder.bytes(self.bytes, at, whole).chunks_exact(D::bytes_of(S::LANES));
            for (out, bytes) in vectors.chunks_exact_mut(S::LANES).zip(bytes) {
                let levels = decoder.vector(simd, bytes);
                simd.store(
                    if D::IS_QUANTIZED { (levels - simd.splat(zero)) * scale } else { levels },
                    out,
                );
            }
            for (out, position) in singles.iter_mut().zip(at + whole..) {
                *out = (decoder.one(self.bytes, position) - zero) * scale;
            }
            (at, block, out) = (at + whole + singles.len(), block + 1, rest);
        }
    }
}
