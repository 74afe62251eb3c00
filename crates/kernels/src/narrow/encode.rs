//! Rounding `f32` weights to levels, with a scale for each block.

use super::Levels;
use crate::Result;
use crate::error::{check_len, ensure};
use crate::simd::vectorized;
use crate::threads::{self, GRAIN};

/// Writes the levels and the scales of finite weights, in blocks of an even length. Zero is the
/// middle level.
///
/// Each block's largest magnitude goes to the lowest level, which is the furthest from the middle, so
/// a scale may be negative. It is a power of two times that weight, so the weight stays exact, and
/// quantising the result again changes nothing.
pub fn quantize(
    levels: Levels,
    weights: &[f32],
    bytes: &mut [u8],
    scales: &mut [f32],
) -> Result<()> {
    let block = weights.len() / scales.len().max(1);
    ensure!(block > 0 && block.is_multiple_of(2), "a block must have an even length, not {block}");
    check_len("the weights", weights.len(), &[scales.len(), block])?;
    check_len("the levels", bytes.len(), &[weights.len() / levels.per_byte()])?;
    ensure!(
        weights.iter().all(|weight| weight.is_finite()),
        "only finite weights can be quantised"
    );

    let (blocks, block_bytes) = (GRAIN.div_ceil(block), block / levels.per_byte());
    let tasks = weights.chunks(blocks * block).zip(bytes.chunks_mut(blocks * block_bytes));
    threads::for_each(tasks.zip(scales.chunks_mut(blocks)), |((weights, bytes), scales)| {
        let blocks = weights.chunks(block).zip(bytes.chunks_mut(block_bytes));
        vectorized!(for ((weights, bytes), scale) in blocks.zip(scales) {
            *scale = quantize_block(levels, weights, bytes);
        });
    });
    Ok(())
}

/// Writes one block's levels, and returns its scale.
#[inline(always)]
fn quantize_block(levels: Levels, weights: &[f32], bytes: &mut [u8]) -> f32 {
    let reach: f32 = if levels == Levels::U4 { 8.0 } else { 128.0 };
    let larger =
        |largest: f32, &weight: &f32| if weight.abs() > largest.abs() { weight } else { largest };
    let scale = crate::subnormal::flush(weights.iter().fold(0.0, larger) / -reach);
    let divisor = if scale == 0.0 { 1.0 } else { scale };
    let steps = |weight: f32| (weight / divisor).round_ties_even().min(reach - 1.0) as i8;
    match levels {
        Levels::I8 => {
            bytes.iter_mut().zip(weights).for_each(|(byte, &weight)| *byte = steps(weight) as u8)
        }
        Levels::U4 => {
            for (byte, &[low, high]) in bytes.iter_mut().zip(weights.as_chunks().0) {
                *byte = (steps(low) + 8) as u8 | ((steps(high) + 8) as u8) << 4;
            }
        }
    }
    scale
}
