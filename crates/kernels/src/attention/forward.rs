//! The forward pass of attention.

use std::ops::Range;

use super::{Heads, KeyHead, Multiplier, Problem, QueryHead, mask_rows};
use crate::gemm::{Matrix, Onto, Output, Panels, TILE_ROWS};
use crate::number::precompiled;
use crate::simd::{Simd, Vector, for_lanes, vectorized};
use crate::threads::{self, split};
use crate::{Buffer, Float, Result};

/// The number of rows of scores that are held at once.
const BLOCK: usize = 4 * TILE_ROWS;
/// The fewest rows that justify packing the keys and the values again for another thread.
const MIN_BAND: usize = 2 * BLOCK;
/// Up to this many rows, as when one token is decoded, packing would take longer than the products.
const FEW_ROWS: usize = TILE_ROWS;

precompiled!(
    /// Writes `softmax(query × keyᵀ × scale + mask) × value` for each query head, and the
    /// log-sum-exp of each row of scores as one column. The log-sum-exp is 0 for a fully masked
    /// query whose output is set to zeros.
    pub fn attend<T: Float>(
        problem: Problem<'_, T>,
        out: Heads<'_, T>,
        log_sum_exp: Heads<'_, T>,
    ) -> Result<()> {
        let (sizes, heads) = (problem.sizes()?, problem.query_heads.len());
        let (group, queries) = (sizes.group, sizes.queries);
        let per_query = sizes.keys * (sizes.features + sizes.outputs);
        // With fewer than eight rows, reading the keys and the values dominates the time.
        let rows = problem.key_heads.len() * (group * queries).max(8);
        let tasks = threads::tasks_for(rows.saturating_mul(per_query));
        let parts = tasks.div_ceil(problem.key_heads.len()).min(group * queries / MIN_BAND);
        let bands = Vec::from_iter(split(queries, TILE_ROWS, parts));

        let mut out = out.cut("the output", [heads, queries, sizes.outputs], &bands, group)?;
        let mut sums = log_sum_exp.cut("the log-sum-exp", [heads, queries, 1], &bands, group)?;
        let pieces = out.chunks_mut(group).zip(sums.chunks_mut(group)).enumerate();
        let mut pieces = Vec::from_iter(pieces.map(|(index, (out, log_sum_exp))| Band {
            query_heads: &problem.query_heads[index / bands.len() * group..][..group],
            key_head: problem.key_heads[index / bands.len()],
            queries: bands[index % bands.len()].clone(),
            out,
            log_sum_exp,
        }));
        let runs = threads::split_mut(&mut pieces, tasks);
        threads::try_for_each(runs, |scratch: &mut Scratch<T>, bands| {
            bands.iter_mut().try_for_each(|band| band.run(&problem, scratch))
        })
    }
);

/// One unit of work: a range of queries for each head in a group, and the results that it writes.
struct Band<'a, 'out, T> {
    query_heads: &'a [QueryHead<'a, T>],
    key_head: KeyHead<'a, T>,
    queries: Range<usize>,
    out: &'a mut [Output<'out, T>],
    log_sum_exp: &'a mut [Output<'out, T>],
}

/// One thread's working memory. A block's rows are in the order `[group][queries]`.
#[derive(Default)]
struct Scratch<T> {
    keys: Buffer<T>,
    values: Buffer<T>,
    queries: Buffer<T>,
    scores: Buffer<T>,
    mask: Buffer<T>,
    /// Each row's weighted sum of the values, and the factor that will normalise that sum.
    sums: Buffer<T>,
    factors: Buffer<T>,
    multiplier: Multiplier,
}

impl<T: Float> Band<'_, '_, T> {
    fn run(&mut self, problem: &Problem<'_, T>, scratch: &mut Scratch<T>) -> Result<()> {
        let (key_head, group) = (self.key_head, self.query_heads.len());
        let (features, outputs) = (key_head.key.columns, key_head.value.columns);
        let all_keys = 0..key_head.seen_by(self.queries.end - 1);
        if all_keys.is_empty() {
            let blind = vectorized!(simd => problem.exponentiate(simd, &mut [], None));
            for output in self.out.iter_mut().chain(&mut *self.log_sum_exp) {
                (0..output.rows()).for_each(|row| output.row(row).fill(blind.factor));
            }
            return Ok(());
        }
        let key = key_head.key.block(all_keys.clone(), 0..features);
        let value = key_head.value.block(all_keys, 0..outputs);
        let has_few_rows = group * self.queries.len() <= FEW_ROWS;
        let packed_keys = match has_few_rows && key.strides[1] == 1 && !key.sample_has_subnormal() {
            true => None,
            false => Some(problem.pack(key.transposed(), &mut scratch.keys)?),
        };
        let values = match has_few_rows.then(|| Panels::in_place(value)).flatten() {
            Some(in_place) => in_place,
            None => problem.pack(value, &mut scratch.values)?,
        };

        for block in split(self.queries.len(), (BLOCK / group).max(1), usize::MAX) {
            let queries = self.queries.start + block.start..self.queries.start + block.end;
            let (rows, width) = (group * block.len(), key_head.seen_by(queries.end - 1).max(1));
            let stacked = scratch.queries.resized(rows * features)?;
            for (head, to) in
                self.query_heads.iter().zip(stacked.chunks_mut(block.len() * features))
            {
                head.query.block(queries.clone(), 0..features).pack_to(to, features);
            }
            let scores = scratch.scores.resized(rows * width)?;
            match packed_keys {
                Some(keys) => scratch.multiplier.run(
                    Matrix::with_pitch(stacked, rows, features, features),
                    keys.part(0..features, 0..width),
                    Onto::Zero,
                    Output::new(scores, width),
                ),
                None => {
                    let key = key.block(0..width, 0..features);
                    vectorized!(simd => dot_products(simd, stacked, key, scores));
                }
            }

            let factors = scratch.factors.resized(rows)?;
            for (member, head) in self.query_heads.iter().enumerate() {
                let mask = mask_rows(head, queries.clone(), width, &mut scratch.mask)?;
                vectorized!(simd => for i in 0..block.len() {
                    let (row, seen) = (member * block.len() + i, key_head.seen_by(queries.start + i));
                    let (visible, hidden) = scores[row * width..][..width].split_at_mut(seen);
                    let mask = mask.map(|mask| &mask.row(i)[..seen]);
                    let summary = problem.exponentiate(simd, visible, mask);
                    hidden.fill(T::ZERO);
                    factors[row] = summary.factor;
                    self.log_sum_exp[member].row(block.start + i)[0] = summary.log_sum_exp();
                });
            }

            let sums = scratch.sums.resized(rows * outputs)?;
            scratch.multiplier.run(
                Matrix::with_pitch(scores, rows, width, width),
                values.part(0..width, 0..outputs),
                Onto::Zero,
                Output::new(sums, outputs),
            );
            let mut finished = sums.chunks(outputs).zip(&*factors);
            vectorized!(for out in &mut *self.out {
                for (i, (sums, &factor)) in block.clone().zip(&mut finished) {
                    for (out, &sum) in out.row(i).iter_mut().zip(sums) {
                        *out = sum * factor;
                    }
                }
            });
        }
        Ok(())
    }
}

/// Writes `queries × keyᵀ` in one pass over the keys, which are read in place without packing.
#[inline(always)]
fn dot_products<T: Float, S: Simd<T>>(
    simd: S,
    queries: &[T],
    key: Matrix<'_, T>,
    scores: &mut [T],
) {
    /// The number of keys whose dot products are accumulated together, to hide an addition's
    /// latency.
    const TOGETHER: usize = 4;
    for first in (0..key.rows).step_by(TOGETHER) {
        let keys: [_; TOGETHER] = std::array::from_fn(|j| key.row((first + j).min(key.rows - 1)));
        for (query, scores) in queries.chunks(key.columns).zip(scores.chunks_mut(key.rows)) {
            let mut sums = [simd.zero(); TOGETHER];
            for_lanes!(S, query.len(), |lanes| {
                let query = simd.load_some(&query[lanes()]);
                for (sum, key) in sums.iter_mut().zip(keys) {
                    *sum = simd.load_some(&key[lanes()]).mul_add(query, *sum);
                }
            });
            for (score, sum) in scores[first..].iter_mut().zip(sums) {
                *score = sum.total();
            }
        }
    }
}
