//! The gradients of attention.
//!
//! A block holds whole rows of scores, so their softmax is recomputed. Reusing the forward pass's
//! log-sum-exp would save little, and its rounding loses the weights where a mask is a huge finite
//! number.

use std::ops::Range;

use super::{Heads, KeyHead, Multiplier, Problem, QueryHead, mask_rows};
use crate::error::{ensure, volume};
use crate::gemm::{Matrix, Onto, Output, Panels, TILE_ROWS};
use crate::number::precompiled;
use crate::reduce::sum_of_products;
use crate::simd::{Simd, staggered, vectorized};
use crate::subnormal::{flush, flush_below};
use crate::threads::{self, GRAIN, split};
use crate::{Buffer, Float, Result};

/// The number of queries whose scores are held at once. The products that give the gradients of the
/// keys and the values sum over these queries.
const BLOCK: usize = 8 * TILE_ROWS;
/// With fewer groups than this, each group's queries are cut into bands, and each band keeps its
/// own partial gradients for the keys and the values. The split doesn't depend on the thread count,
/// so neither does any bit of the results.
const MIN_PIECES: usize = 16;
/// The fewest rows that justify a band's cost: packing its operands and adding up its gradients.
const MIN_BAND: usize = 4 * BLOCK;

/// Where [`attend_backward`] writes.
#[derive(Debug)]
pub struct Gradients<'a, T> {
    /// `queries × features`, for each query head.
    pub query: Heads<'a, T>,
    /// `keys × features`, for each key head.
    pub key: Heads<'a, T>,
    /// `keys × outputs`, for each key head.
    pub value: Heads<'a, T>,
}

precompiled!(
    /// Writes the gradients at the inputs of [`attend`](super::attend), given the gradient at each
    /// query head's output.
    pub fn attend_backward<T: Float>(
        problem: Problem<'_, T>,
        at_outputs: &[Matrix<'_, T>],
        gradients: Gradients<'_, T>,
    ) -> Result<()> {
        let (sizes, heads) = (problem.sizes()?, problem.query_heads.len());
        let super::Sizes { group, queries, keys, features, outputs } = sizes;
        let fits = |dy: &Matrix<'_, T>| [dy.rows, dy.columns] == [queries, outputs];
        ensure!(
            at_outputs.len() == heads && at_outputs.iter().all(fits),
            "each head needs a gradient of {queries}×{outputs}"
        );
        let groups = problem.key_heads.len();
        let parts = MIN_PIECES.div_ceil(groups).min(group * queries / MIN_BAND);
        let bands = Vec::from_iter(split(queries, TILE_ROWS, parts));

        let Gradients { query, key, value } = gradients;
        let mut at_queries =
            query.cut("the queries' gradient", [heads, queries, features], &bands, group)?;
        let mut at_keys = Sums::new(key, bands.len())?;
        let mut at_values = Sums::new(value, bands.len())?;
        let shared = at_keys.cut([groups, keys, features])?.into_iter();
        let shared = shared.zip(at_values.cut([groups, keys, outputs])?);
        let pieces = at_queries.chunks_mut(group).zip(shared).enumerate();
        let mut pieces = Vec::from_iter(pieces.map(|(index, (at_queries, (at_key, at_value)))| {
            let first_head = index / bands.len() * group;
            Band {
                query_heads: &problem.query_heads[first_head..][..group],
                key_head: problem.key_heads[index / bands.len()],
                queries: bands[index % bands.len()].clone(),
                at_outputs: &at_outputs[first_head..][..group],
                at_queries,
                at_key,
                at_value,
            }
        }));
        let multiplies = (heads * queries).saturating_mul(keys * (3 * features + 2 * outputs));
        let runs = threads::split_mut(&mut pieces, threads::tasks_for(multiplies));
        threads::try_for_each(runs, |scratch: &mut Scratch<T>, bands| {
            bands.iter_mut().try_for_each(|band| band.run(&problem, scratch))
        })?;
        at_keys.add_up();
        at_values.add_up();
        Ok(())
    }
);

/// A gradient that every band adds to. The first band writes to `total`, and each other band writes
/// to its own part of `others`.
struct Sums<'a, T> {
    total: Heads<'a, T>,
    others: Buffer<T>,
}

impl<'a, T: Float> Sums<'a, T> {
    fn new(total: Heads<'a, T>, bands: usize) -> Result<Self> {
        Ok(Self { others: Buffer::new(volume(&[bands - 1, total.data.len()])?)?, total })
    }

    /// Returns each band's output matrix for each key head, in the order `[groups][bands]`.
    fn cut(&mut self, sizes @ [_, rows, _]: [usize; 3]) -> Result<Vec<Output<'_, T>>> {
        let (len, side_by_side) = (self.total.data.len().max(1), self.total.side_by_side);
        let (mut pieces, whole) = (Vec::new(), Vec::from_iter(split(rows, 1, 1)));
        for data in [&mut *self.total.data].into_iter().chain(self.others.chunks_mut(len)) {
            let heads = Heads { data, side_by_side }.cut("a gradient", sizes, &whole, 1)?;
            pieces.extend(heads.into_iter().enumerate());
        }
        pieces.sort_by_key(|&(head, _)| head);
        Ok(pieces.into_iter().map(|(_, output)| output).collect())
    }

    fn add_up(self) {
        if self.others.is_empty() {
            return;
        }
        let len = self.total.data.len();
        threads::for_each(self.total.data.chunks_mut(GRAIN).enumerate(), |(task, totals)| {
            for other in self.others.chunks(len) {
                vectorized!(for (total, &term) in totals.iter_mut().zip(&other[task * GRAIN..]) {
                    *total += term;
                });
            }
        });
    }
}

/// One unit of work: a range of queries for each head in a group, and the gradients that it writes.
struct Band<'a, 'out, T> {
    query_heads: &'a [QueryHead<'a, T>],
    key_head: KeyHead<'a, T>,
    queries: Range<usize>,
    at_outputs: &'a [Matrix<'a, T>],
    at_queries: &'a mut [Output<'out, T>],
    at_key: Output<'a, T>,
    at_value: Output<'a, T>,
}

#[derive(Default)]
struct Scratch<T> {
    /// The keys, their transpose and the values' transpose, each packed once for the whole band.
    keys: [Buffer<T>; 3],
    /// A block's queries and its output gradient, first as flushed left operands and then as packed
    /// right operands.
    rows: [Buffer<T>; 4],
    weights: Buffer<T>,
    at_scores: Buffer<T>,
    mask: Buffer<T>,
    multiplier: Multiplier,
}

impl<T: Float> Band<'_, '_, T> {
    fn run(&mut self, problem: &Problem<'_, T>, scratch: &mut Scratch<T>) -> Result<()> {
        let key_head = self.key_head;
        let (features, outputs) = (0..key_head.key.columns, 0..key_head.value.columns);
        let clear = |sums: &mut Output<'_, T>| {
            (0..sums.rows()).for_each(|row| sums.row(row).fill(T::ZERO));
        };
        clear(&mut self.at_key);
        clear(&mut self.at_value);
        let all_keys = 0..key_head.seen_by(self.queries.end - 1);
        if all_keys.is_empty() {
            self.at_queries.iter_mut().for_each(clear);
            return Ok(());
        }
        let key = key_head.key.block(all_keys.clone(), features.clone());
        let value = key_head.value.block(all_keys, outputs.clone());
        let [keys, keys_across, values_across] = &mut scratch.keys;
        let keys = problem.pack(key, keys)?;
        let keys_across = problem.pack(key.transposed(), keys_across)?;
        let values_across = problem.pack(value.transposed(), values_across)?;
        let mut product = |a: Matrix<'_, T>, b: Panels<'_, T>, onto, c: Output<'_, T>| {
            scratch.multiplier.run(a, b, onto, c);
        };

        for (member, head) in self.query_heads.iter().enumerate() {
            for block in split(self.queries.len(), TILE_ROWS, self.queries.len().div_ceil(BLOCK)) {
                let queries = self.queries.start + block.start..self.queries.start + block.end;
                let (rows, width) = (block.len(), key_head.seen_by(queries.end - 1).max(1));
                let pitch = staggered::<T>(width);
                let weights = scratch.weights.resized(rows * pitch)?;
                let at_scores = scratch.at_scores.resized(rows * pitch)?;
                let [flushed_query, flushed_dy, packed_query, packed_dy] = &mut scratch.rows;
                let query = head.query.block(queries.clone(), features.clone());
                let dy = self.at_outputs[member].block(queries.clone(), outputs.clone());

                for (left, flushed, right, to) in [
                    (query, flushed_query, keys_across, &mut *weights),
                    (dy, flushed_dy, values_across, &mut *at_scores),
                ] {
                    let right = right.part(0..left.columns, 0..width);
                    let to = Output::new(to, pitch).into_part(0..rows, 0..width);
                    product(left.flushed_copy(flushed)?, right, Onto::Zero, to);
                }
                let mask = mask_rows(head, queries.clone(), width, &mut scratch.mask)?;
                vectorized!(simd => for i in 0..rows {
                    let seen = key_head.seen_by(queries.start + i);
                    let (weights, hidden_weights) = weights[i * pitch..][..width].split_at_mut(seen);
                    let (at_scores, hidden) = at_scores[i * pitch..][..width].split_at_mut(seen);
                    let mask = mask.map(|mask| &mask.row(i)[..seen]);
                    through_softmax(simd, problem, weights, mask, at_scores);
                    hidden_weights.fill(T::ZERO);
                    hidden.fill(T::ZERO);
                });

                let weights = Matrix::with_pitch(weights, rows, width, pitch);
                let at_scores = Matrix::with_pitch(at_scores, rows, width, pitch);
                let at_query = self.at_queries[member].part(block, features.clone());
                product(at_scores, keys.part(0..width, features.clone()), Onto::Zero, at_query);
                let at_key = self.at_key.part(0..width, features.clone());
                product(
                    at_scores.transposed(),
                    problem.pack(query, packed_query)?,
                    Onto::Output,
                    at_key,
                );
                let at_value = self.at_value.part(0..width, outputs.clone());
                product(weights.transposed(), problem.pack(dy, packed_dy)?, Onto::Output, at_value);
            }
        }
        Ok(())
    }
}

/// Turns one query's dot products with the keys into its attention weights, in `scores`. Then turns
/// `gradients` from the gradient at those weights into the gradient at the dot products.
#[inline(always)]
fn through_softmax<T: Float, S: Simd<T>>(
    simd: S,
    problem: &Problem<'_, T>,
    scores: &mut [T],
    mask: Option<&[T]>,
    gradients: &mut [T],
) {
    let factor = problem.exponentiate(simd, scores, mask).factor;
    // Flushing comes before the multiply, which would otherwise underflow.
    let floor = T::SMALLEST_NORMAL.quotient(factor);
    for score in &mut *scores {
        *score = flush_below(*score, floor) * factor;
    }
    let mean = T::from_f64(sum_of_products(simd, scores, Some(gradients)));
    let scale = T::from_f64(problem.scale);
    // If the weights are NaN but the incoming gradient is all zeros, pass back zeros, as softmax's
    // own gradient rule does.
    if mean.is_unordered() && gradients.iter().all(|&gradient| gradient == T::ZERO) {
        return;
    }
    for (gradient, &weight) in gradients.iter_mut().zip(&*scores) {
        *gradient = flush((*gradient - mean) * scale * weight);
    }
}
