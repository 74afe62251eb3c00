//! Rounding the factors of a product to `bf16`, on a CPU that multiplies those faster.
//!
//! The right operand is rounded as it is packed, and the left a block at a time just before it is
//! multiplied. Both become [words](crate::simd::bf16), which go through the usual tiles and epilogue.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::matrix::transposed;
use super::{Gathered, Matrix, multiples};
use crate::Float;
use crate::simd::bf16::{Words, has_fast_bf16, with_words};
use crate::simd::{LINE, Vector, vectorized};

/// The fewest rows, terms and columns for which a product saves more than rounding its operands costs.
const LEAST: usize = 16;
/// The same for the multiplies that are done with each run of neighbours in the left operand, since
/// rounding a run has a fixed cost.
const LEAST_FOR_RUN: usize = 1280;

/// How exactly the factors of a product are taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// As they are.
    #[default]
    Full,
    /// Factors in `f32` may be rounded to `bf16`, wherever that is faster. The sums stay `f32`.
    Bf16,
}

impl Precision {
    /// The precision to ask of [`pack`](super::pack), so that a product with this many rows gives what
    /// [`matmul`](super::matmul) does.
    pub fn for_rows(self, rows: usize) -> Self {
        if rows >= LEAST { self } else { Self::Full }
    }

    /// The precision at which a product with a right operand of this size really runs. Panels are only
    /// ever packed at one that this has returned.
    pub(crate) fn for_product<T: Float>(self, depth: usize, width: usize) -> Self {
        let suits = self == Self::Bf16 && size_of::<T>() == 4 && depth.min(width) >= LEAST;
        if suits && has_fast_bf16() { self.for_runs(depth, width) } else { Self::Full }
    }

    /// Gives up rounding if the left operand lies in runs of too few neighbours.
    pub(crate) fn for_runs(self, run: usize, width: usize) -> Self {
        if run.saturating_mul(width) >= LEAST_FOR_RUN { self } else { Self::Full }
    }

    /// The terms of a sum that one element of a packed operand holds.
    #[inline(always)]
    pub(crate) fn terms(self) -> usize {
        if self == Self::Full { 1 } else { 2 }
    }

    /// The elements that hold this many terms.
    #[inline(always)]
    pub(crate) fn elements(self, terms: usize) -> usize {
        if self == Self::Full { terms } else { terms.div_ceil(2) }
    }
}

impl<T: Float> Matrix<'_, T> {
    /// Writes the words of rows `2 * i` and `2 * i + 1` at `to[i * pitch..]`, padded with zeros to the
    /// pitch, which is whole vectors.
    pub(super) fn round_to(self, to: &mut [T], pitch: usize) {
        let to = &mut to[..self.rows.div_ceil(2) * pitch];
        if self.columns < pitch {
            to.fill(T::ZERO);
        }
        with_words!(T, simd => self.round(simd, to, pitch));
    }

    fn round<S: Words<T>>(self, simd: S, to: &mut [T], pitch: usize) {
        simd.enter(
            #[inline(always)]
            || match self.strides {
                [_, 1] => {
                    for (row, to) in (0..self.rows).step_by(2).zip(to.chunks_exact_mut(pitch)) {
                        let high = if row + 1 < self.rows { self.row(row + 1) } else { &[] };
                        join(simd, self.row(row), high, to);
                    }
                }
                [1, _] => self.transposed().round_columns(simd, to, pitch),
                [row, column] => {
                    for (first, to) in (0..self.rows).step_by(2).zip(to.chunks_exact_mut(pitch)) {
                        for (j, word) in to[..self.columns].iter_mut().enumerate() {
                            let mut pair = simd.zero();
                            for (lane, i) in pair.lanes_mut()[..2].iter_mut().zip(first..self.rows)
                            {
                                *lane = self.data[i * row + j * column];
                            }
                            *word = simd.round(pair, pair).lanes()[0];
                        }
                    }
                }
            },
        );
    }

    /// Rounds along the contiguous rows of `self`, and writes each as a column of words.
    #[inline(always)]
    fn round_columns<S: Words<T>>(self, simd: S, to: &mut [T], pitch: usize) {
        for first in (0..self.rows).step_by(S::LANES) {
            for (index, to) in to.chunks_mut(S::LANES * pitch).enumerate() {
                let start = 2 * S::LANES * index;
                let square = transposed(
                    simd,
                    #[inline(always)]
                    |row| match first + row < self.rows {
                        true => round_some(simd, &self.row(first + row)[start..]),
                        false => simd.zero(),
                    },
                );
                for (words, to) in square.into_iter().zip(to.chunks_exact_mut(pitch)) {
                    simd.store(words, &mut to[first..]);
                }
            }
        }
    }
}

/// Rounds up to two vectors of consecutive terms. Any others are zeros.
#[inline(always)]
fn round_some<T: Float, S: Words<T>>(simd: S, terms: &[T]) -> S::Vector {
    match terms.split_at_checked(S::LANES) {
        Some((first, second)) => simd.round(simd.load(first), simd.load_some(second)),
        None => simd.round(simd.load_some(terms), simd.zero()),
    }
}

/// Writes a word for each of `lows`, in whole vectors. `highs` is as long, or else empty for zeros.
#[inline(always)]
fn join<T: Float, S: Words<T>>(simd: S, lows: &[T], highs: &[T], words: &mut [T]) {
    let [whole_lows, whole_highs] = [lows, highs].map(|terms| terms.chunks_exact(S::LANES));
    let done = whole_highs.len() * S::LANES;
    for ((low, high), to) in whole_lows.zip(whole_highs).zip(words.chunks_exact_mut(S::LANES)) {
        let (first, second) = simd.load(low).interleave(simd.load(high));
        simd.store(simd.round(first, second), to);
    }
    for start in (done..lows.len()).step_by(S::LANES) {
        let high = simd.load_some(highs.get(start..).unwrap_or_default());
        let (first, second) = simd.load_some(&lows[start..]).interleave(high);
        simd.store(simd.round(first, second), &mut words[start..]);
    }
}

/// One thread's rounded block of a left operand, and its tables of offsets.
#[derive(Default)]
pub(super) struct Left {
    words: Vec<f32>,
    rows: Vec<usize>,
    columns: Vec<usize>,
    runs: [Vec<Range<usize>>; 2],
}

impl Left {
    /// Returns `a` as words. They run along whichever axis its elements are more often neighbours.
    pub(super) fn round<T: Float>(&mut self, a: Gathered<'_, T>) -> Gathered<'_, T> {
        const LINE_WORDS: usize = LINE / 4;
        let (rows, words) = (a.rows.len(), a.columns.len().div_ceil(2));
        let [along_rows, along_terms] = &mut self.runs;
        find_runs(a.rows, along_rows);
        find_runs(a.columns, along_terms);
        let is_by_rows = along_terms.len() * rows <= along_rows.len() * 2 * words;
        let (lines, len) = if is_by_rows { (rows, words) } else { (words, rows) };
        // A line has room for a whole vector at the end of its last run. An odd number of cache lines
        // spreads the lines over the cache's sets.
        let pitch = ((len.div_ceil(LINE_WORDS) + 1) | 1) * LINE_WORDS;

        self.words.resize(self.words.len().max(lines * pitch + LINE_WORDS), 0.0);
        let start = (self.words.as_ptr().addr() / 4).wrapping_neg() % LINE_WORDS;
        let to = cast_slice_mut(&mut self.words[start..][..lines * pitch]);
        with_words!(T, simd => match is_by_rows {
            true => round_rows(simd, a, along_terms, to, pitch),
            false => round_across_rows(simd, a, along_rows, to, pitch),
        });
        let [row_step, word_step] = if is_by_rows { [pitch, 1] } else { [1, pitch] };
        Gathered {
            data: to,
            rows: multiples(&mut self.rows, rows, row_step),
            columns: multiples(&mut self.columns, words, word_step),
        }
    }
}

/// Cuts the positions of `offsets` into the longest runs along which each offset follows the one before.
fn find_runs(offsets: &[usize], runs: &mut Vec<Range<usize>>) {
    runs.clear();
    // One run is the usual case, and this finds it a vector at a time.
    let gaps = |gaps: usize, (&before, &after): (&usize, &usize)| gaps | after ^ (before + 1);
    if offsets.len() > 1 && vectorized!(offsets.iter().zip(&offsets[1..]).fold(0, gaps)) == 0 {
        return runs.push(0..offsets.len());
    }
    let mut end = 0;
    runs.extend(offsets.chunk_by(|&before, &after| after == before + 1).map(|run| {
        end += run.len();
        end - run.len()..end
    }));
}

/// Writes `[row][word]`. Whole vectors are written, and each run overwrites the zeros that the one before
/// left past its end.
fn round_rows<T: Float, S: Words<T>>(
    simd: S,
    a: Gathered<'_, T>,
    runs: &[Range<usize>],
    words: &mut [T],
    pitch: usize,
) {
    simd.enter(
        #[inline(always)]
        || {
            let (halves, step): (&mut [u16], _) = (cast_slice_mut(words), 2 * S::LANES);
            for run in runs {
                let (first, whole) = (a.columns[run.start], run.len() - run.len() % step);
                // After an odd number of terms, the last vector also clears the rest of the last word.
                let has_last = whole < run.len() || run.end % 2 == 1;
                for (&row, to) in a.rows.iter().zip(halves.chunks_exact_mut(2 * pitch)) {
                    let (terms, rest) = a.data[row + first..][..run.len()].split_at(whole);
                    let (to, last) = to[run.start..][..whole + step].split_at_mut(whole);
                    for (terms, to) in terms.chunks_exact(step).zip(to.chunks_exact_mut(step)) {
                        to.copy_from_slice(cast_slice(round_some(simd, terms).lanes()));
                    }
                    if has_last {
                        last.copy_from_slice(cast_slice(round_some(simd, rest).lanes()));
                    }
                }
            }
        },
    );
}

/// Writes `[word][row]`, in whole vectors as [`round_rows`] does.
fn round_across_rows<T: Float, S: Words<T>>(
    simd: S,
    a: Gathered<'_, T>,
    runs: &[Range<usize>],
    words: &mut [T],
    pitch: usize,
) {
    simd.enter(
        #[inline(always)]
        || {
            for (index, pair) in a.columns.chunks(2).enumerate() {
                for run in runs {
                    let line = |&term: &usize| &a.data[a.rows[run.start] + term..][..run.len()];
                    let (lows, highs) = (line(&pair[0]), pair.get(1).map_or(&[][..], line));
                    join(simd, lows, highs, &mut words[index * pitch + run.start..]);
                }
            }
        },
    );
}
