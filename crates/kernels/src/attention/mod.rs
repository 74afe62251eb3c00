//! Scaled dot-product attention. The scores of a few queries at a time are made, normalised and
//! used while they are in cache, and never reach memory.
//!
//! The query heads that share a key head are a *group*. They are computed together, so that the key
//! head's keys and values are read once for all of them.

mod backward;
mod forward;

use std::ops::Range;

pub use backward::{Gradients, attend_backward};
pub use forward::attend;

use crate::error::{check_len, ensure};
use crate::gemm::{Ahead, Gathered, Matrix, Onto, Output, Panels, Precision, multiples, multiply};
use crate::simd::Simd;
use crate::threads::split;
use crate::{Buffer, Float, Result, softmax};

/// The inputs that belong to one query head.
#[derive(Clone, Copy, Debug)]
pub struct QueryHead<'a, T> {
    /// `queries × features`.
    pub query: Matrix<'a, T>,
    /// `queries × keys`, which is added to the scaled scores.
    pub mask: Option<Matrix<'a, T>>,
}

/// The keys and values that a group of query heads shares.
#[derive(Clone, Copy, Debug)]
pub struct KeyHead<'a, T> {
    /// `keys × features`.
    pub key: Matrix<'a, T>,
    /// `keys × outputs`.
    pub value: Matrix<'a, T>,
    /// The number of leading keys that are valid. Later keys, and their values, are never read.
    pub length: usize,
    /// How many keys the first query sees, if that is positive. Each later query sees one more.
    pub first_sees: isize,
}

impl<T> KeyHead<'_, T> {
    /// Returns how many keys this query attends to.
    #[inline(always)]
    fn seen_by(&self, query: usize) -> usize {
        self.first_sees.saturating_add_unsigned(query).max(0).unsigned_abs().min(self.length)
    }
}

/// The inputs of attention. No matrix may be empty.
#[derive(Clone, Copy, Debug)]
pub struct Problem<'a, T> {
    /// The query heads of the first group, then those of the second group, and so on.
    pub query_heads: &'a [QueryHead<'a, T>],
    /// One key head for each group.
    pub key_heads: &'a [KeyHead<'a, T>],
    /// What the scores are multiplied by.
    pub scale: f64,
    /// Whether a query that sees no key, or whose mask is all -∞, gets zeros. Otherwise it gets NaN.
    pub zeroes_blind: bool,
    /// How exactly the factors of its products are taken.
    pub precision: Precision,
}

/// An output that holds one matrix for each head, laid out as
/// `[heads / side_by_side][rows][side_by_side][columns]`.
#[derive(Debug)]
pub struct Heads<'a, T> {
    /// The elements.
    pub data: &'a mut [T],
    /// The number of heads whose rows are joined end to end.
    pub side_by_side: usize,
}

impl<'a, T> Heads<'a, T> {
    /// Cuts each head's rows into `bands`. The parts are in the order `[groups][bands][group]`.
    fn cut(
        self,
        name: &str,
        [heads, rows, columns]: [usize; 3],
        bands: &[Range<usize>],
        group: usize,
    ) -> Result<Vec<Output<'a, T>>> {
        let Self { data, side_by_side } = self;
        ensure!(heads.is_multiple_of(side_by_side), "{side_by_side} doesn't divide the heads");
        check_len(name, data.len(), &[heads, rows, columns])?;
        let all_bands = (0..heads / side_by_side).flat_map(|set| {
            bands.iter().map(move |band| set * rows + band.start..set * rows + band.end)
        });
        let width = side_by_side * columns;
        let mut pieces =
            Output::new(data, width).grid(all_bands, split(width, columns, side_by_side));
        pieces.sort_by_key(|piece| {
            let head = piece.band / bands.len() * side_by_side + piece.columns.start / columns;
            (head / group, piece.band % bands.len(), head)
        });
        Ok(pieces.into_iter().map(|piece| piece.output).collect())
    }
}

/// The sizes that all heads have.
#[derive(Clone, Copy)]
struct Sizes {
    group: usize,
    queries: usize,
    keys: usize,
    features: usize,
    outputs: usize,
}

impl<T: Float> Problem<'_, T> {
    fn sizes(&self) -> Result<Sizes> {
        let counts @ [heads, groups] = [self.query_heads.len(), self.key_heads.len()];
        ensure!(heads > 0 && heads.is_multiple_of(groups), "{counts:?} heads make no equal groups");
        let (query, KeyHead { key, value, .. }) = (self.query_heads[0].query, self.key_heads[0]);
        let sizes @ [queries, keys, features, outputs] =
            [query.rows, key.rows, key.columns, value.columns];
        ensure!(!sizes.contains(&0), "attention can't have the sizes {sizes:?}");
        let is = |matrix: Matrix<'_, T>, sizes| [matrix.rows, matrix.columns] == sizes;
        let queries_fit = self.query_heads.iter().all(|head| {
            is(head.query, [queries, features])
                && head.mask.is_none_or(|mask| is(mask, [queries, keys]))
        });
        let keys_fit = self.key_heads.iter().all(|head| {
            is(head.key, [keys, features]) && is(head.value, [keys, outputs]) && head.length <= keys
        });
        ensure!(queries_fit && keys_fit, "each head needs the sizes {sizes:?}");
        Ok(Sizes { group: heads / groups, queries, keys, features, outputs })
    }

    /// Packs the right operand of one of the products.
    fn pack<'s>(&self, right: Matrix<'s, T>, scratch: &'s mut Buffer<T>) -> Result<Panels<'s, T>> {
        Panels::pack(right, self.precision.for_product::<T>(right.rows, right.columns), scratch)
    }

    /// Turns one query's dot products with its visible keys into unnormalised attention weights.
    /// The result holds the factor that normalises them.
    #[inline(always)]
    fn exponentiate<S: Simd<T>>(&self, simd: S, scores: &mut [T], mask: Option<&[T]>) -> Row<T> {
        let is_shut = |mask: &[T]| mask.iter().all(|&term| term == T::LOWEST);
        if scores.is_empty() || mask.is_some_and(is_shut) {
            let value = if self.zeroes_blind { T::ZERO } else { T::from_f64(f64::NAN) };
            scores.fill(T::ZERO);
            return Row { factor: value, largest: value, total: 1.0 };
        }
        let mut rate = T::from_f64(self.scale);
        // Without a mask, scaling can wait until the largest score has been subtracted.
        if let Some(mask) = mask {
            for (score, &term) in scores.iter_mut().zip(mask) {
                *score = *score * rate + term;
            }
            rate = T::ONE;
        } else if rate <= T::ZERO {
            scores.iter_mut().for_each(|score| *score *= rate);
            rate = T::ONE;
        }
        let largest = softmax::largest(simd, scores);
        let total = softmax::exponentiate(simd, None, [largest, rate], scores);
        Row { factor: T::from_f64(total.recip()), largest: largest * rate, total }
    }
}

/// What is known of one query's scores once they are exponentiated.
struct Row<T> {
    /// The factor that makes the exponentials sum to 1.
    factor: T,
    /// The score that was subtracted from all of them, and the sum of the exponentials.
    largest: T,
    total: f64,
}

impl<T: Float> Row<T> {
    #[inline(always)]
    fn log_sum_exp(&self) -> T {
        self.largest + T::from_f64(self.total.ln())
    }
}

/// Returns a block of the head's mask with contiguous rows, copying it to `scratch` if necessary.
fn mask_rows<'a, T: Float>(
    head: &QueryHead<'a, T>,
    queries: Range<usize>,
    keys: usize,
    scratch: &'a mut Buffer<T>,
) -> Result<Option<Matrix<'a, T>>> {
    match head.mask.map(|mask| mask.block(queries, 0..keys)) {
        Some(mask) if mask.strides[1] != 1 => {
            mask.copy_to(scratch.resized(mask.rows * keys)?, keys);
            Ok(Some(Matrix::with_pitch(scratch, mask.rows, keys, keys)))
        }
        by_rows => Ok(by_rows),
    }
}

/// Runs products on this thread, and keeps the tables of offsets that they need.
#[derive(Default)]
struct Multiplier {
    rows: Vec<usize>,
    terms: Vec<usize>,
}

impl Multiplier {
    /// Writes `onto + a × b` to `c`.
    fn run<T: Float>(&mut self, a: Matrix<'_, T>, b: Panels<'_, T>, onto: Onto, c: Output<'_, T>) {
        let rows = multiples(&mut self.rows, a.rows, a.strides[0]);
        let columns = multiples(&mut self.terms, a.columns, a.strides[1]);
        multiply(Gathered { data: a.data, rows, columns }, b, onto, c, None, &mut Ahead::default());
    }
}
