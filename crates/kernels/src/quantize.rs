//! Converting between `f32`s and 8-bit levels that share one scale.

use crate::Result;
use crate::error::{check_len, ensure};
use crate::simd::{Simd, Token, vectorized};
use crate::threads::{self, GRAIN};

/// The 256 values `(level - zero) × scale`, for levels from 0 to 255.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    /// The distance between neighbouring values.
    pub scale: f32,
    /// The level of zero.
    pub zero: u8,
    /// Whether a level is stored as the `i8` that is 128 below it.
    pub is_signed: bool,
}

/// Adding this leaves a small number's nearest integer in the low bits, with ties to even.
const ROUND: f32 = (3 << 22) as f32;

impl Grid {
    /// The bits in which a level differs from its stored byte.
    #[inline(always)]
    pub(crate) fn sign_bit(self) -> u8 {
        u8::from(self.is_signed) << 7
    }

    /// Returns `ROUND + level - zero` for the level that is nearest to a multiple of the scale. NaN
    /// gets the lowest level.
    #[inline(always)]
    fn nearest(self, steps: f32) -> f32 {
        let lowest = -f32::from(self.zero);
        let highest = lowest + 255.0;
        let raised = if steps > lowest { steps } else { lowest };
        ROUND + if raised < highest { raised } else { highest }
    }

    /// Returns `level - zero` for the nearest level.
    #[inline(always)]
    pub(crate) fn steps(self, value: f32) -> i16 {
        self.nearest(value / self.scale).to_bits() as i16
    }

    /// Writes the nearest levels, with their bits in `flip` inverted.
    #[inline(always)]
    pub(crate) fn quantize<S: Simd<f32>>(
        self,
        simd: S,
        values: &[f32],
        flip: u8,
        levels: &mut [u8],
    ) {
        self.write_levels(
            simd,
            values,
            flip,
            levels,
            #[inline(always)]
            |value| value / self.scale,
        );
    }

    /// Writes the stored bytes for a product's results. Those have been rounded already, so a
    /// multiply serves for the slower division, though it may settle a tie the other way.
    #[inline(always)]
    pub(crate) fn requantize<S: Simd<f32>>(self, simd: S, values: &[f32], bytes: &mut [u8]) {
        let inverse = self.scale.recip();
        self.write_levels(
            simd,
            values,
            self.sign_bit(),
            bytes,
            #[inline(always)]
            |value| value * inverse,
        );
    }

    #[inline(always)]
    fn write_levels<S: Simd<f32>>(
        self,
        simd: S,
        values: &[f32],
        flip: u8,
        levels: &mut [u8],
        in_steps: impl Fn(f32) -> f32,
    ) {
        let mut done = 0;
        for (values, levels) in values.as_chunks().0.iter().zip(levels.as_chunks_mut::<32>().0) {
            let mut steps = *values;
            steps.iter_mut().for_each(|value| *value = in_steps(*value));
            let Some(mut nearest) = simd.token().nearest_bytes(steps, self.zero) else { break };
            nearest.iter_mut().for_each(|level| *level ^= flip);
            (*levels, done) = (nearest, done + nearest.len());
        }
        for (level, &value) in levels[done..].iter_mut().zip(&values[done..]) {
            *level = (self.nearest(in_steps(value)).to_bits() as u8).wrapping_add(self.zero) ^ flip;
        }
    }

    /// Moves each of a product's results to the value that [`Self::requantize`] would pick.
    #[inline(always)]
    pub(crate) fn round(self, values: &mut [f32]) {
        let inverse = self.scale.recip();
        for value in values {
            *value = (self.nearest(*value * inverse) - ROUND) * self.scale;
        }
    }

    /// Adds the values of stored bytes to `sums`.
    #[inline(always)]
    pub(crate) fn add(self, bytes: &[u8], sums: &mut [f32]) {
        let [flip, zero] = [self.sign_bit(), self.zero].map(i32::from);
        for (sum, &byte) in sums.iter_mut().zip(bytes) {
            *sum += ((i32::from(byte) ^ flip) - zero) as f32 * self.scale;
        }
    }
}

/// Why a NaN is an error: it would become an ordinary number.
pub const NAN_REFUSAL: &str = "a NaN can't be quantised";

/// Checks values that are being quantised, while they are in the cache.
#[inline(always)]
pub(crate) fn refuse_nan(values: &[f32]) -> Result<()> {
    ensure!(!values.iter().fold(false, |found, value| found | value.is_nan()), "{NAN_REFUSAL}");
    Ok(())
}

/// Writes the stored byte of each value's nearest level. A NaN is an error.
pub fn quantize(grid: Grid, values: &[f32], bytes: &mut [u8]) -> Result<()> {
    check_len("the output", bytes.len(), &[values.len()])?;
    let chunks = values.chunks(GRAIN).zip(bytes.chunks_mut(GRAIN));
    threads::try_for_each(chunks, |(): &mut (), (values, bytes)| {
        vectorized!(simd => {
            grid.quantize(simd, values, grid.sign_bit(), bytes);
            refuse_nan(values)
        })
    })
}

/// Writes the value of each stored byte.
pub fn dequantize(grid: Grid, bytes: &[u8], values: &mut [f32]) -> Result<()> {
    check_len("the output", values.len(), &[bytes.len()])?;
    threads::for_each(bytes.chunks(GRAIN).zip(values.chunks_mut(GRAIN)), |(bytes, values)| {
        values.fill(0.0);
        vectorized!(grid.add(bytes, values));
    });
    Ok(())
}

/// Numbers that are stored as they are, or as levels.
#[derive(Clone, Copy, Debug)]
pub enum Values<'a> {
    /// Floats.
    Floats(&'a [f32]),
    /// Levels of a grid.
    Levels(&'a [u8], Grid),
}

impl Values<'_> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Floats(values) => values.len(),
            Self::Levels(levels, _) => levels.len(),
        }
    }
}
