//! The gradients, which compute each weight again from the log-sum-exp.
//!
//! With `p` a weight and `dp` the gradient at it, the gradient at its score is `p × (dp - shift)`. A
//! query's `shift` is its output times the gradient at that, less the gradient at its log-sum-exp.

use overdub_core::Tensor;

use super::scores::{Scores, weight};
use super::tiles::{
    self, Multiplier, QUAD, each_vector, half_of, position_from, row_of, store_row,
};
use super::tiling::Tiling;
use crate::language::{Variable, lanewise};
use crate::{Value, constant, group, kernel, load_vector, select, store_vector, thread_in_group};

/// The values that the first kernel leaves for the second, for each query: its log-sum-exp, its shift,
/// its correction, and a fourth that makes them one vector.
///
/// The correction is 1 over the sum of the weights as they are computed again. That sum is far from 1
/// if the log-sum-exp was too large to hold its last digits, as it is under a mask of -10⁹ everywhere.
pub(super) const ROW_VALUES: usize = 4;

pub(super) struct Backward<'a> {
    pub(super) scores: &'a Scores,
    pub(super) at_output: &'a Tensor,
    /// `[heads, queries, ROW_VALUES]`.
    pub(super) rows: &'a Tensor,
}

#[kernel(crate = "crate")]
impl Backward<'_> {
    /// Returns this thread's part of a query's output times the gradient at that.
    fn overlap(&self, output: &Tensor, query: &[Value], zero: Value) -> Value {
        let mut sum = zero;
        each_vector(output, &|_, index, lanes| {
            let [y, dy] = [output, self.at_output]
                .map(|x| load_vector(x, &[query, &[index]].concat(), lanes));
            sum += y.zip_with(&dy, |y, dy| y * dy).sum();
        });
        sum
    }

    pub(super) fn at_queries(
        &self,
        at_query: &Tensor,
        [output, log_sum_exp]: [&Tensor; 2],
        at_log_sum_exp: Option<&Tensor>,
        tiling: Tiling,
    ) {
        let (scores, zero) = (self.scores, tiling.zero());
        let (head, first) = scores.own_queries(tiling);
        let [queries, at_outputs] =
            [&scores.query, self.at_output].map(|x| tiling.tile(tiling.rows, x));
        let [keys, values] = [&scores.key, &scores.value].map(|x| tiling.tile(tiling.columns, x));
        queries.fill(&head.of_queries, first, scores.queries.into());
        at_outputs.fill(&head.of_queries, first, scores.queries.into());

        let own = tiles::rows()
            .map(|row| [&head.of_queries[..], &[(first + row).min(scores.queries - 1)]].concat());
        let logs = own.each_ref().map(|query| log_sum_exp[query]);
        let overlaps =
            tiles::row_sums(own.each_ref().map(|query| self.overlap(output, query, zero)));
        let shifts = [0, 1].map(|half| {
            at_log_sum_exp.map_or(overlaps[half], |at_log| overlaps[half] - at_log[&own[half]])
        });

        let (multiplier, sums) = (Multiplier::new(tiling), tiling.zeros(at_query));
        let totals = [(); 2].map(|()| Variable::new(zero));
        let end = scores.seen_by_group(&head, first, tiling);
        for start in (0..end).step_by(constant(tiling.columns)) {
            tiles::refill([&keys, &values], &head.of_keys, start, head.length);
            let place = |cell| position_from([first, start], cell);
            let products = multiplier.products(&queries, &keys);
            let weights = lanewise(products.len(), |cell| {
                weight(
                    scores.score(&head, products[cell], place(constant(cell)))
                        - logs[half_of(cell)],
                )
            });
            for (half, total) in totals.iter().enumerate() {
                total.set(row_of(&weights, half).fold(total.get(), |total, weight| total + weight));
            }
            let (at_weights, dropout) = (
                multiplier.products(&at_outputs, &values),
                scores.dropout(&head, weights.len(), &place),
            );
            let at_scores = lanewise(weights.len(), |cell| {
                weights[cell] * (dropout(cell, at_weights[cell]) - shifts[half_of(cell)])
            });
            multiplier.accumulate(&sums, &at_scores, &keys);
        }

        let totals = tiles::row_sums(totals.map(|total| total.get()));
        for (half, row) in tiles::rows().into_iter().enumerate() {
            let (query, correction) =
                (first + row, select(totals[half] == 0, zero, 1 / totals[half]));
            if query < scores.queries {
                store_row(
                    at_query,
                    &head.of_queries,
                    query,
                    &sums,
                    half,
                    correction * scores.scale(),
                );
                if thread_in_group() % QUAD == 0 {
                    let values = [logs[half], shifts[half], correction, zero].into_iter().collect();
                    store_vector(
                        &mut self.rows.clone(),
                        [head.number, query, constant(0)],
                        &values,
                    );
                }
            }
        }
    }

    pub(super) fn at_keys(&self, at_key: &Tensor, at_value: &Tensor, tiling: Tiling) {
        let (scores, count) = (self.scores, tiling.count(self.scores.keys));
        let (first_head, first) =
            (group() / count * scores.group, group() % count * constant(tiling.rows));
        let [keys, values] = [&scores.key, &scores.value].map(|x| tiling.tile(tiling.rows, x));
        let [queries, at_outputs] =
            [&scores.query, self.at_output].map(|x| tiling.tile(tiling.columns, x));
        let shared = scores.head(first_head);
        keys.fill(&shared.of_keys, first, shared.length);
        values.fill(&shared.of_keys, first, shared.length);

        let (multiplier, key_sums, value_sums) =
            (Multiplier::new(tiling), tiling.zeros(at_key), tiling.zeros(at_value));
        let earliest = shared.lead.map_or(constant(0), |lead| (first - lead).max(constant(0)));
        let end = select(first < shared.length, scores.queries, constant(0));
        for number in first_head..first_head + scores.group {
            let head = scores.head(number);
            for start in (earliest..end).step_by(constant(tiling.columns)) {
                tiles::refill(
                    [&queries, &at_outputs],
                    &head.of_queries,
                    start,
                    scores.queries.into(),
                );
                let place = |cell| {
                    let [key, query] = position_from([first, start], cell);
                    [query, key]
                };
                let (products, at_weights) = (
                    multiplier.products(&keys, &queries),
                    multiplier.products(&values, &at_outputs),
                );
                let dropout = scores.dropout(&head, products.len(), &place);
                let both = lanewise(products.len(), |cell| {
                    let at @ [query, _] = place(constant(cell));
                    let row = load_vector(
                        self.rows,
                        [head.number, query.min(scores.queries - 1), constant(0)],
                        ROW_VALUES,
                    );
                    let weight = weight(scores.score(&head, products[cell], at) - row[0]) * row[2];
                    let weight = select(query < scores.queries, weight, constant(0));
                    (dropout(cell, weight), weight * (dropout(cell, at_weights[cell]) - row[1]))
                });
                let (weights, at_scores): (Vec<_>, Vec<_>) = both.into_iter().unzip();
                multiplier.accumulate(&value_sums, &weights, &at_outputs);
                multiplier.accumulate(&key_sums, &at_scores, &queries);
            }
        }

        for (half, row) in tiles::rows().into_iter().enumerate() {
            if first + row < scores.keys {
                store_row(
                    at_key,
                    &shared.of_keys,
                    first + row,
                    &key_sums,
                    half,
                    scores.scale().into(),
                );
                store_row(at_value, &shared.of_keys, first + row, &value_sums, half, constant(1));
            }
        }
    }
}
