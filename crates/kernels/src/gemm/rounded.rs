//! Products of `f32`s that may be rounded to `bf16`, on a CPU that multiplies those faster.
//!
//! Both operands are rounded a block at a time, while they are in cache, and the sums are `f32`s. A
//! word pairs each term in the first half of a block with one in the second, so that making words
//! needs no shuffle.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{cast, cast_slice};

use super::{Ahead, DotKernel, Gathered, Onto, Output, Panels, TILE_ROWS};
use super::{multiples, multiply, panel_width};
use crate::Float;
use crate::simd::vectorized;
use crate::threads::split;

/// The terms and the columns of a block, whose words take the room of a block of `f32`s.
const BLOCK_DEPTH: usize = 512;
const BLOCK_WIDTH: usize = 256;
/// The rows that are rounded at a time. Their words stay in the first-level cache.
const BLOCK_ROWS: usize = 4 * TILE_ROWS;
/// The fewest rows, terms and columns for which the product saves more than the rounding costs.
const LEAST: [usize; 3] = [24, 32, 48];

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

/// Whether this CPU multiplies `bf16`s faster than `f32`s.
pub fn has_fast_bf16() -> bool {
    DotKernel::for_bf16().is_some()
}

impl Precision {
    /// [`multiply`], at this precision.
    pub(crate) fn multiply<T: Float>(
        self,
        a: Gathered<'_, T>,
        b: Panels<'_, T>,
        onto: Onto,
        c: Output<'_, T>,
        places: Option<&[usize]>,
        ahead: &mut Ahead,
    ) {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        let pays = a.rows.len() >= LEAST[0] && b.depth >= LEAST[1] && b.width >= LEAST[2];
        match (self == Self::Bf16 && size_of::<T>() == 4 && pays)
            .then(DotKernel::for_bf16)
            .flatten()
        {
            Some(kernel) if const { size_of::<T>() == 4 } => {
                let product = Product { kernel, a, b, onto, places };
                SCRATCH.with_borrow_mut(|scratch| product.run(c, ahead, scratch));
            }
            _ => multiply(a, b, onto, c, places, ahead),
        }
    }
}

#[derive(Default)]
struct Scratch {
    left: Vec<i32>,
    right: Vec<i32>,
    sums: Vec<i32>,
    rows: Vec<usize>,
    words: Vec<usize>,
}

/// Returns `len` words that start a cache line.
fn aligned(words: &mut Vec<i32>, len: usize) -> &mut [i32] {
    const LINE_WORDS: usize = crate::simd::LINE / 4;
    words.resize(words.len().max(len + LINE_WORDS), 0);
    let start = (words.as_ptr().addr() / 4).wrapping_neg() % LINE_WORDS;
    &mut words[start..start + len]
}

/// Rounds two numbers to `bf16`, to nearest with ties to even, and joins them.
#[inline(always)]
fn word(low: f32, high: f32) -> i32 {
    let rounded = |value: f32| match value.to_bits() {
        _ if value.is_nan() => 0x7FC0_0000,
        bits => bits + 0x7FFF + (bits >> 16 & 1),
    };
    cast(rounded(low) >> 16 | rounded(high) & 0xFFFF_0000)
}

/// Writes a word for each of `lows`. If `highs` is shorter, the rest are zeros.
#[inline(always)]
fn join(lows: &[f32], highs: &[f32], words: &mut [i32]) {
    let (paired, single) = words[..lows.len()].split_at_mut(highs.len());
    for ((to, &low), &high) in paired.iter_mut().zip(lows).zip(highs) {
        *to = word(low, high);
    }
    for (to, &low) in single.iter_mut().zip(&lows[highs.len()..]) {
        *to = word(low, 0.0);
    }
}

/// Cuts `0..len` into the longest runs along which `follows` holds for each position but the first.
fn runs(len: usize, follows: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    let starts = Vec::from_iter((0..=len).filter(|&at| at == 0 || at == len || !follows(at)));
    starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

struct Product<'a, T> {
    kernel: DotKernel,
    a: Gathered<'a, T>,
    b: Panels<'a, T>,
    onto: Onto,
    places: Option<&'a [usize]>,
}

impl<T: Float> Product<'_, T> {
    fn run(&self, mut c: Output<'_, T>, ahead: &mut Ahead, scratch: &mut Scratch) {
        let Self { kernel, a, b, .. } = *self;
        assert_eq!(
            (a.columns.len(), b.width, kernel.width),
            (b.depth, c.columns(), panel_width::<T>())
        );
        let depths = split(b.depth, 2, b.depth.div_ceil(BLOCK_DEPTH));
        let widths = split(b.width, kernel.width, b.width.div_ceil(BLOCK_WIDTH));
        let bands = split(a.rows.len(), TILE_ROWS, a.rows.len().div_ceil(BLOCK_ROWS));
        ahead.spread_over(depths.len() * widths.len() * bands.len());
        for depth in depths {
            let (words, terms) = (depth.len().div_ceil(2), &a.columns[depth.clone()]);
            let (lows, highs) = terms.split_at(words);
            let follows = |half: &[usize], at: usize| {
                half.get(at).is_none_or(|&term| term == half[at - 1] + 1)
            };
            let along_terms = runs(words, |at| follows(lows, at) && follows(highs, at));
            for columns in widths.clone() {
                let pitch = columns.len().next_multiple_of(kernel.width);
                let right = aligned(&mut scratch.right, words * pitch);
                round_right(b.part(depth.clone(), columns.clone()), kernel.width, right);
                for rows in bands.clone() {
                    let (left, sums) = (
                        aligned(&mut scratch.left, rows.len() * words),
                        aligned(&mut scratch.sums, rows.len() * pitch),
                    );
                    let block = Gathered {
                        data: cast_slice(a.data),
                        rows: &a.rows[rows.clone()],
                        columns: terms,
                    };
                    let [row_step, word_step] = round_left(block, &along_terms, left);
                    let left = Gathered {
                        data: left,
                        rows: multiples(&mut scratch.rows, rows.len(), row_step),
                        columns: multiples(&mut scratch.words, words, word_step),
                    };
                    kernel.multiply(left, cast_slice(right), sums, ahead);
                    let to =
                        c.part(0..c.rows(), columns.clone()).with_epilogue_if(depth.end == b.depth);
                    self.store(cast_slice(sums), rows, self.onto.part(&depth), to);
                }
            }
        }
    }

    fn store(&self, sums: &[T], rows: Range<usize>, onto: Onto, mut c: Output<'_, T>) {
        for (row, sums) in rows.clone().zip(sums.chunks(sums.len() / rows.len())) {
            let place = self.places.map_or(row, |places| places[row]);
            let to = c.row(place);
            match onto {
                Onto::Zero => to.copy_from_slice(&sums[..to.len()]),
                Onto::Output => {
                    vectorized!(to.iter_mut().zip(sums).for_each(|(to, &sum)| *to += sum))
                }
            }
            c.part(place..place + 1, 0..c.columns()).apply_epilogue();
        }
    }
}

/// Writes `[panel][word][column]`.
fn round_right<T: Float>(b: Panels<'_, T>, width: usize, right: &mut [i32]) {
    let (data, words): (&[f32], _) = (cast_slice(b.data), b.depth.div_ceil(2));
    vectorized!(for (index, panel) in right.chunks_mut(words * width).enumerate() {
        let len = width.min(b.width - index * width);
        let row = |term: usize| &data[index * b.panel_step + term * b.pitch..][..len];
        for (term, to) in panel.chunks_mut(width).enumerate() {
            join(row(term), if term + words < b.depth { row(term + words) } else { &[] }, to);
            to[len..].fill(0);
        }
    });
}

/// Writes the words along whichever axis the elements are more often neighbours, and returns the
/// distances between rows and between words.
fn round_left(a: Gathered<'_, f32>, along_terms: &[Range<usize>], left: &mut [i32]) -> [usize; 2] {
    let (rows, words) = (a.rows.len(), a.columns.len().div_ceil(2));
    let (lows, highs) = a.columns.split_at(words);
    let along_rows = runs(rows, |at| a.rows[at] == a.rows[at - 1] + 1);
    if along_terms.len() * rows <= along_rows.len() * words {
        vectorized!(for (&row, to) in a.rows.iter().zip(left.chunks_mut(words)) {
            for run in along_terms {
                let paired = run.end.min(highs.len()).saturating_sub(run.start);
                let high =
                    highs.get(run.start).map_or(&[][..], |&at| &a.data[row + at..][..paired]);
                join(&a.data[row + lows[run.start]..][..run.len()], high, &mut to[run.start..]);
            }
        });
        return [words, 1];
    }
    vectorized!(for (index, to) in left.chunks_mut(rows).enumerate() {
        for run in &along_rows {
            let line = |term: usize| &a.data[a.rows[run.start] + term..][..run.len()];
            join(
                line(lows[index]),
                highs.get(index).map_or(&[], |&term| line(term)),
                &mut to[run.start..],
            );
        }
    });
    [1, rows]
}
