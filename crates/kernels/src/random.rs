//! Counter-based random numbers: Philox 4×32-10 (Salmon, Moraes, Dror and Shaw, 2011).
//!
//! An element depends only on the seed, the stream and its position, so any device and any number
//! of threads give the same values.

use crate::Float;
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::threads::{self, GRAIN};

/// The blocks that are computed side by side, for the compiler to vectorise.
const BATCH: usize = 16;

precompiled!(
    /// Fills `out` with uniform numbers in `[0, 1)`.
    ///
    /// Block `i` has the key `seed` and the counter `(i, stream)`, low words first. An `f32` is the
    /// top 24 bits of one word, and an `f64` the top 53 bits of two, the first being the low one.
    pub fn uniform<T: Float>(seed: u64, stream: u64, out: &mut [T]) -> () {
        let per_block = 16 / size_of::<T>();
        threads::for_each(out.chunks_mut(GRAIN).enumerate(), |(task, out)| {
            let blocks = (task * GRAIN / per_block..).step_by(BATCH);
            for (first, out) in blocks.zip(out.chunks_mut(BATCH * per_block)) {
                vectorized!({
                    let words = philox(seed, stream, first as u64);
                    for (i, out) in out.iter_mut().enumerate() {
                        let word = |index: usize| u64::from(words[index % 4][index / 4]);
                        *out = T::from_f64(match per_block {
                            4 => (word(i) >> 8) as f64 / (1u64 << 24) as f64,
                            _ => {
                                ((word(2 * i + 1) << 32 | word(2 * i)) >> 11) as f64
                                    / (1u64 << 53) as f64
                            }
                        });
                    }
                });
            }
        });
    }
);

/// Returns the four words of each of `BATCH` consecutive blocks, indexed as `[word][block]`.
#[inline(always)]
fn philox(seed: u64, stream: u64, first: u64) -> [[u32; BATCH]; 4] {
    const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
    const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
    let halves = |value: u64| [value as u32, (value >> 32) as u32];
    let mut words = [[0; BATCH]; 4];
    for lane in 0..BATCH {
        let ([mut a, mut b], [mut c, mut d]) =
            (halves(first.wrapping_add(lane as u64)), halves(stream));
        let mut key = halves(seed);
        for _ in 0..10 {
            let [low_a, high_a] = halves(u64::from(a) * MULTIPLIERS[0]);
            let [low_c, high_c] = halves(u64::from(c) * MULTIPLIERS[1]);
            [a, b, c, d] = [high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a];
            key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
        }
        for (words, word) in words.iter_mut().zip([a, b, c, d]) {
            words[lane] = word;
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The known answers that Philox's authors publish with Random123.
    #[test]
    fn philox_gives_the_published_blocks() {
        let block = |seed, stream, first| philox(seed, stream, first).map(|words| words[0]);
        assert_eq!(block(0, 0, 0), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(block(!0, !0, !0), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
        assert_eq!(
            block(0x299f_31d0_a409_3822, 0x0370_7344_1319_8a2e, 0x85a3_08d3_243f_6a88),
            [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]
        );
    }

    #[test]
    fn floats_are_the_top_bits_of_the_words_and_no_block_repeats() {
        let (mut singles, mut doubles) = ([0.0f32; 2], vec![0.0f64; 3 * GRAIN]);
        uniform(0, 0, &mut singles);
        uniform(0, 0, &mut doubles);
        assert_eq!(singles, [0x66_27e8, 0xe1_69c5].map(|bits| bits as f32 / 2f32.powi(24)));
        assert_eq!(doubles[0], (0xe169_c58d_6627_e8d5_u64 >> 11) as f64 / 2f64.powi(53));
        doubles.sort_by(f64::total_cmp);
        assert!(doubles.windows(2).all(|pair| pair[0] < pair[1]));
    }
}
