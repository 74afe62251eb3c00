//! Scaled dot-product attention. The scores of a few queries at a time are made, normalised and
//! used while they are in cache, and never reach memory.

use std::ops::Range;

use crate::error::{check_len, ensure};
use crate::gemm::{Ahead, Gathered, Matrix, Onto, Output, Panels, TILE_ROWS, multiples, multiply};
use crate::number::precompiled;
use crate::simd::{Simd, vectorized};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result, softmax};

/// The queries whose scores exist at once.
const BLOCK: usize = 4 * TILE_ROWS;
/// The fewest queries that repay packing the keys and the values for them.
const MIN_BAND: usize = 2 * BLOCK;

/// The matrices of one head, none of which may be empty.
#[derive(Clone, Copy, Debug)]
pub struct Head<'a, T> {
    /// `queries × features`.
    pub query: Matrix<'a, T>,
    /// `keys × features`.
    pub key: Matrix<'a, T>,
    /// `keys × outputs`.
    pub value: Matrix<'a, T>,
    /// `queries × keys`, which is added to the scaled scores.
    pub mask: Option<Matrix<'a, T>>,
}

/// How scores become weights.
#[derive(Clone, Copy, Debug)]
pub struct Weighing {
    /// What the scores are multiplied by.
    pub scale: f64,
    /// The last key that the first query sees. Each later query sees one more.
    pub last_seen: usize,
    /// Whether a query whose mask is all -∞ gets zeros. Otherwise it gets NaN.
    pub zeroes_blind: bool,
}

precompiled!(
    /// Writes `softmax(query × keyᵀ × scale + mask) × value` for each head, as
    /// `[heads / side_by_side][queries][side_by_side][outputs]`.
    pub fn attend<T: Float>(
        heads: &[Head<'_, T>],
        weighing: Weighing,
        side_by_side: usize,
        out: &mut [T],
    ) -> Result<()> {
        let Some(first) = heads.first() else { return check_len("the output", out.len(), &[0]) };
        let sizes @ [queries, keys, features, outputs] =
            [first.query.rows, first.key.rows, first.key.columns, first.value.columns];
        ensure!(!sizes.contains(&0), "attention can't have the sizes {sizes:?}");
        let expected = [[queries, features], [keys, features], [keys, outputs], [queries, keys]];
        for Head { query, key, value, mask } in heads {
            let found = [query, key, value].into_iter().chain(mask).map(|x| [x.rows, x.columns]);
            ensure!(
                found.zip(expected).all(|(a, b)| a == b),
                "each head needs the sizes {expected:?}"
            );
        }
        ensure!(
            heads.len().is_multiple_of(side_by_side),
            "{side_by_side} doesn't divide the heads"
        );
        check_len("the output", out.len(), &[heads.len(), queries, outputs])?;

        let multiplies = (heads.len() * queries).saturating_mul(keys * (features + outputs));
        let parts = threads::tasks_for(multiplies).div_ceil(heads.len()).min(queries / MIN_BAND);
        let bands = (0..heads.len() / side_by_side).flat_map(|set| {
            let first = set * queries;
            split(queries, TILE_ROWS, parts).map(move |own| first + own.start..first + own.end)
        });
        let columns = split(side_by_side * outputs, outputs, side_by_side);
        let mut pieces = Output::new(out, side_by_side * outputs).grid(bands, columns);
        let per_task = (pieces.len() / threads::tasks_for(multiplies)).max(1);
        threads::try_for_each(pieces.chunks_mut(per_task), |scratch: &mut Scratch<T>, pieces| {
            pieces.iter_mut().try_for_each(|piece| {
                let (set, first) = (piece.rows.start / queries, piece.rows.start % queries);
                let head = heads[set * side_by_side + piece.columns.start / outputs];
                scratch.band(head, weighing, first, &mut piece.output)
            })
        })
    }
);

#[derive(Default)]
struct Scratch<T> {
    queries: Buffer<T>,
    keys: Buffer<T>,
    values: Buffer<T>,
    scores: Buffer<T>,
    weights: Buffer<T>,
    mask: Buffer<T>,
    rows: Vec<usize>,
    terms: Vec<usize>,
}

impl<T: Float> Scratch<T> {
    /// Computes the queries from `first` on.
    fn band(
        &mut self,
        Head { query, key, value, mask }: Head<'_, T>,
        weighing: Weighing,
        first: usize,
        out: &mut Output<'_, T>,
    ) -> Result<()> {
        let seen = |query: usize| weighing.last_seen.saturating_add(query).min(key.rows - 1) + 1;
        let (all, features, outputs) =
            (0..seen(first + out.rows() - 1), 0..key.columns, 0..value.columns);
        let keys =
            Panels::pack(key.block(all.clone(), features.clone()).transposed(), &mut self.keys)?;
        let values = Panels::pack(value.block(all, outputs.clone()), &mut self.values)?;
        let mut product = |a: Matrix<'_, T>, b: Panels<'_, T>, c: Output<'_, T>| {
            let rows = multiples(&mut self.rows, a.rows, a.strides[0]);
            let columns = multiples(&mut self.terms, a.columns, a.strides[1]);
            multiply(
                Gathered { data: a.data, rows, columns },
                b,
                Onto::Zero,
                c,
                None,
                &mut Ahead::default(),
            );
        };

        for own in split(out.rows(), BLOCK, usize::MAX) {
            let queries: Range<usize> = first + own.start..first + own.end;
            let (width, len) = (seen(queries.end - 1), own.len() * seen(queries.end - 1));
            let (scores, weights) = (self.scores.resized(len)?, self.weights.resized(len)?);
            let visible = keys.part(features.clone(), 0..width);
            let query = query.block(queries.clone(), features.clone());
            product(
                query.without_subnormals(&mut self.queries)?,
                visible,
                Output::new(scores, width),
            );
            let mask = match mask.map(|mask| mask.block(queries.clone(), 0..width)) {
                Some(mask) if mask.strides[1] != 1 => {
                    mask.copy_to(self.mask.resized(len)?, width);
                    Some(Matrix::with_pitch(&self.mask, own.len(), width, width))
                }
                by_rows => by_rows,
            };
            let rows = scores.chunks_mut(width).zip(weights.chunks_mut(width)).enumerate();
            vectorized!(simd => for (row, (scores, weights)) in rows {
                let (weights, hidden) = weights.split_at_mut(seen(queries.start + row));
                let mask = mask.map(|mask| &mask.data[row * mask.strides[0]..][..weights.len()]);
                weighing.weigh(simd, &mut scores[..weights.len()], mask, weights);
                hidden.fill(T::ZERO);
            });
            let weights = Matrix::with_pitch(weights, own.len(), width, width);
            product(
                weights,
                values.part(0..width, outputs.clone()),
                out.part(own, outputs.clone()),
            );
        }
        Ok(())
    }
}

impl Weighing {
    #[inline(always)]
    fn weigh<T: Float, S: Simd<T>>(
        self,
        simd: S,
        scores: &mut [T],
        mask: Option<&[T]>,
        weights: &mut [T],
    ) {
        let scale = T::from_f64(self.scale);
        match mask {
            Some(mask) if self.zeroes_blind && mask.iter().all(|&term| term == T::LOWEST) => {
                return weights.fill(T::ZERO);
            }
            Some(mask) => {
                for (score, &term) in scores.iter_mut().zip(mask) {
                    *score = *score * scale + term;
                }
            }
            None => {
                for score in &mut *scores {
                    *score *= scale;
                }
            }
        }
        softmax::row(simd, scores, false, weights);
    }
}
