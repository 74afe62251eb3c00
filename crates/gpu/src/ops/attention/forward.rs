//! The forward pass, with a softmax that is brought up to date at each tile of keys.

use overdub_core::Tensor;

use super::scores::{Scores, weight};
use super::tiles::{self, Multiplier, QUAD, half_of, position_from, row_of, store_row};
use super::tiling::Tiling;
use crate::language::{Variable, lanewise};
use crate::{constant, kernel, reduce_across, select, thread_in_group};

#[kernel(crate = "crate")]
pub(super) fn attend(output: &Tensor, log_sum_exp: &Tensor, scores: &Scores, tiling: Tiling) {
    let (head, first) = scores.own_queries(tiling);
    let (queries, multiplier) = (tiling.tile(tiling.rows, &scores.query), Multiplier::new(tiling));
    let [keys, values] = [&scores.key, &scores.value].map(|x| tiling.tile(tiling.columns, x));
    queries.fill(&head.of_queries, first, scores.queries.into());

    let (zero, sums) = (tiling.zero(), tiling.zeros(output));
    let largest = [(); 2].map(|()| Variable::new(zero.like(f64::NEG_INFINITY)));
    let totals = [(); 2].map(|()| Variable::new(zero));
    let end = scores.seen_by_group(&head, first, tiling);
    for start in (0..end).step_by(constant(tiling.columns)) {
        tiles::refill([&keys, &values], &head.of_keys, start, head.length);
        let place = |cell| position_from([first, start], cell);
        let products = multiplier.products(&queries, &keys);
        let cells = lanewise(products.len(), |cell| {
            scores.score(&head, products[cell], place(constant(cell)))
        });

        let tops = [0, 1].map(|half| {
            row_of(&cells, half).fold(largest[half].get(), |top, score| top.max(score))
        });
        let tops = reduce_across(QUAD, tops, |a, b| [a[0].max(b[0]), a[1].max(b[1])]);
        // Until a query has seen a key, its weights must come out as zeros, and not as NaNs.
        let origins = tops.map(|top| select(top == f64::NEG_INFINITY, zero, top));
        let weights = lanewise(cells.len(), |cell| weight(cells[cell] - origins[half_of(cell)]));
        for half in [0, 1] {
            let decay = weight(largest[half].get() - origins[half]);
            largest[half].set(tops[half]);
            totals[half].set(
                row_of(&weights, half)
                    .fold(totals[half].get() * decay, |total, weight| total + weight),
            );
            row_of(&sums, half).for_each(|sum| sum.set(sum.get() * decay));
        }
        let dropout = scores.dropout(&head, weights.len(), &place);
        multiplier.accumulate(
            &sums,
            &lanewise(weights.len(), |cell| dropout(cell, weights[cell])),
            &values,
        );
    }

    let totals = tiles::row_sums(totals.map(|total| total.get()));
    let (blind_factor, blind_log) =
        if scores.options.is_plain_softmax() { (f64::NAN, f64::NEG_INFINITY) } else { (0.0, 0.0) };
    for (half, row) in tiles::rows().into_iter().enumerate() {
        let (query, total) = (first + row, totals[half]);
        if query < scores.queries {
            store_row(
                output,
                &head.of_queries,
                query,
                &sums,
                half,
                select(total == 0, blind_factor, 1 / total),
            );
            if thread_in_group() % QUAD == 0 {
                let log = select(total == 0, blind_log, largest[half].get() + total.ln());
                log_sum_exp.clone()[head.number * scores.queries + query] = log;
            }
        }
    }
}
