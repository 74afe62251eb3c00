//! A few rows times narrow weights, which is most of a step of decoding.
//!
//! Each weight is used once, so reading memory dominates the time. Every result is a dot product
//! with weights that lie in order, and those are widened in registers.
#![expect(unsafe_code, reason = "bounds are checked once for each output, not for each block")]

use std::ops::Range;
use std::slice;

use super::decode::{Decode, with_decoder};
use super::{Levels, Narrow};
use crate::simd::{Simd, Vector, prefetch, vectorized};

/// The dot products that run side by side. They share each load of the row, and a core reads
/// fastest from several streams at a time.
const STREAMS: usize = 4;
/// How far ahead each stream is prefetched, in bytes. The processor's own prefetcher stops at the end of a page.
const LEAD: usize = 2 << 10;
/// The weights in the widest vector.
const UNIT: usize = 16;

/// Weights in which each output's terms are consecutive.
#[derive(Clone, Copy)]
pub(super) struct Outputs<'a> {
    weights: Narrow<'a>,
    /// Where the first output's weights start, and the distance to the next one's.
    start: usize,
    pitch: usize,
    /// The same, in blocks.
    first_block: usize,
    blocks_apart: usize,
}

impl<'a> Outputs<'a> {
    /// Returns `None` unless every output starts a block, and no vector straddles two.
    pub(super) fn new(
        weights: Narrow<'a>,
        start: usize,
        pitch: usize,
        depth: usize,
    ) -> Option<Self> {
        let block = weights.block;
        let fits = with_decoder!(weights, decoder => {
            let starts_block = |at: usize| decoder.is_aligned(at) && at.is_multiple_of(block);
            let is_one_block = weights.scales.len() == 1 && decoder.is_aligned(start | pitch);
            is_one_block || (starts_block(start) && starts_block(pitch) && (block >= depth || block.is_multiple_of(UNIT)))
        });
        let blocks = |len: usize| if weights.scales.len() == 1 { 0 } else { len / block };
        fits.then(|| Self {
            weights,
            start,
            pitch,
            first_block: blocks(start),
            blocks_apart: blocks(pitch),
        })
    }

    /// Writes the dot product of `row` with each of these outputs' weights.
    pub(super) fn multiply(&self, row: &[f32], outputs: Range<usize>, out: &mut [f32]) {
        // Each stream takes a run of the outputs, so that it reads one long stretch of memory.
        let run = outputs.len().div_ceil(STREAMS);
        with_decoder!(self.weights, decoder => vectorized!(simd => for index in 0..run {
            let mut chosen = [0; STREAMS];
            for (stream, output) in chosen.iter_mut().enumerate() {
                *output = (outputs.start + stream * run + index).min(outputs.end - 1);
            }
            for (output, sum) in chosen.into_iter().zip(self.sums(simd, decoder, row, chosen)) {
                out[output - outputs.start] = sum;
            }
        }));
    }

    #[inline(always)]
    fn sums<S: Simd<f32>, D: Decode>(
        &self,
        simd: S,
        decoder: D,
        row: &[f32],
        outputs: [usize; STREAMS],
    ) -> [f32; STREAMS] {
        let Self { weights, start, pitch, .. } = *self;
        let (vectors, singles) = row.split_at(row.len() - row.len() % S::LANES);
        let (mut streams, blocks) =
            ([weights.bytes.as_ptr(); STREAMS], vectors.len().div_ceil(weights.block));
        let mut grids: [[&[f32]; 2]; STREAMS] = [[&[]; 2]; STREAMS];
        for ((stream, grid), output) in streams.iter_mut().zip(&mut grids).zip(outputs) {
            *stream = decoder.bytes(weights.bytes, start + output * pitch, vectors.len()).as_ptr();
            let first = self.first_block + output * self.blocks_apart;
            *grid = [
                &weights.scales[first..][..blocks],
                weights.zeros.get(first..).unwrap_or_default(),
            ];
        }

        let (mut sums, mut at, step) = ([simd.zero(); STREAMS], 0, D::bytes_of(S::LANES));
        for (block, terms) in vectors.chunks(weights.block).enumerate() {
            let mut parts = [simd.zero(); STREAMS];
            macro_rules! add {
                (|$stream:ident, $levels:ident| $values:expr) => {
                    for terms in terms.chunks_exact(S::LANES) {
                        let terms = simd.load(terms);
                        for $stream in 0..STREAMS {
                            let start = streams[$stream].wrapping_add(at);
                            // SAFETY: each stream has a weight for every element of `vectors`.
                            let bytes = unsafe { slice::from_raw_parts(start, step) };
                            // Asking for a line again costs less than a branch would.
                            prefetch(start.addr() + LEAD);
                            let $levels = decoder.vector(simd, bytes);
                            parts[$stream] = $values.mul_add(terms, parts[$stream]);
                        }
                        at += step;
                    }
                };
            }
            if D::BITS == 4 || (D::IS_QUANTIZED && !weights.zeros.is_empty()) {
                let mut zeros = [simd.zero(); STREAMS];
                for (zero, [_, all]) in zeros.iter_mut().zip(grids) {
                    *zero = simd.splat(all.get(block).copied().unwrap_or(Levels::U4.middle()));
                }
                add!(|stream, levels| levels - zeros[stream]);
            } else {
                add!(|stream, levels| levels);
            }
            for stream in 0..STREAMS {
                sums[stream] = parts[stream].scale_add(grids[stream][0][block], sums[stream]);
            }
        }

        let mut totals = [0.0; STREAMS];
        for ((total, sum), output) in totals.iter_mut().zip(&sums).zip(outputs) {
            *total = sum.total();
            for (position, &term) in (start + output * pitch + vectors.len()..).zip(singles) {
                let [scale, zero] = weights.grid(position / weights.block);
                *total += (decoder.one(weights.bytes, position) - zero) * scale * term;
            }
        }
        totals
    }
}
