//! Attention and its gradients, with every kind of mask.

use super::*;
use overdub_kernels::attention::{
    Gradients, Heads, KeyHead, Problem, QueryHead, attend, attend_backward,
};
use overdub_kernels::gemm::Matrix;

const SCALE: f64 = 0.3;
/// The inputs, by the place where each starts in the same numbers.
const QUERY: usize = 0;
const KEY: usize = 100;
const VALUE: usize = 200;
const AT_OUTPUT: usize = 300;

#[derive(Clone, Copy, Debug)]
struct Case {
    samples: usize,
    key_heads: usize,
    group: usize,
    are_side_by_side: bool,
    /// Queries, keys, features and outputs.
    sizes: [usize; 4],
    are_keys_by_rows: bool,
    mask_strides: Option<[usize; 2]>,
    first_sees: isize,
    /// How many more keys each key head lacks than the one before.
    shortfall: usize,
}

impl Case {
    fn length(self, key_head: usize) -> usize {
        self.sizes[1].saturating_sub(key_head * self.shortfall)
    }

    /// Where a head's matrix starts, its sizes and its strides.
    fn view(self, input: usize, head: usize) -> (usize, [usize; 2], [usize; 2]) {
        let [queries, keys, features, outputs] = self.sizes;
        let (sizes, strides) = match input {
            QUERY => ([queries, features], [features, 1]),
            KEY if self.are_keys_by_rows => ([keys, features], [features + 3, 1]),
            KEY => ([keys, features], [1, keys]),
            VALUE => ([keys, outputs], [outputs, 1]),
            _ => ([queries, outputs], [1, queries]),
        };
        (input + 7 * head, sizes, strides)
    }

    /// For the output, the log-sum-exp and the three gradients: the heads of a sample, the rows and the columns.
    fn results(self) -> [[usize; 3]; 5] {
        let ([queries, keys, features, outputs], heads) = (self.sizes, self.key_heads * self.group);
        [
            [heads, queries, outputs],
            [heads, queries, 1],
            [heads, queries, features],
            [self.key_heads, keys, features],
            [self.key_heads, keys, outputs],
        ]
    }

    fn side_by_side(self, result: usize) -> usize {
        if self.are_side_by_side { self.results()[result][0] } else { 1 }
    }

    fn naive(self, all: &[f64], mask: &[f64]) -> [Vec<f64>; 5] {
        let [queries, _, features, outputs] = self.sizes;
        let mut results =
            self.results().map(|sizes| vec![0.0; self.samples * sizes.iter().product::<usize>()]);
        let mut add = |result: usize, head: usize, row: usize, column: usize, term: f64| {
            let ([_, rows, columns], side) = (self.results()[result], self.side_by_side(result));
            results[result]
                [((head / side * rows + row) * side + head % side) * columns + column] += term;
        };
        let at = |input, head, row: usize, column: usize| {
            let (start, _, [down, along]) = self.view(input, head);
            all[start + row * down + column * along]
        };
        for head in 0..self.samples * self.key_heads * self.group {
            let shared = head / self.group;
            for i in 0..queries {
                let exponential = |j: usize| {
                    let terms =
                        (0..features).map(|f| at(QUERY, head, i, f) * at(KEY, shared, j, f));
                    let added = self
                        .mask_strides
                        .map_or(0.0, |[down, along]| mask[head + i * down + j * along]);
                    (SCALE * terms.sum::<f64>() + added).exp()
                };
                let seen = (0..self.length(shared))
                    .filter(|&j| (j as isize - i as isize) < self.first_sees);
                let exponentials = Vec::from_iter(seen.map(exponential));
                let total = exponentials.iter().sum::<f64>();
                if total == 0.0 {
                    continue;
                }
                add(1, head, i, 0, total.ln());
                let at_weight = |j| {
                    let terms =
                        (0..outputs).map(|k| at(AT_OUTPUT, head, i, k) * at(VALUE, shared, j, k));
                    terms.sum::<f64>()
                };
                let weights =
                    || exponentials.iter().map(|exponential| exponential / total).enumerate();
                let mean = weights().map(|(j, weight)| weight * at_weight(j)).sum::<f64>();
                for (j, weight) in weights() {
                    for k in 0..outputs {
                        add(0, head, i, k, weight * at(VALUE, shared, j, k));
                        add(4, shared, j, k, weight * at(AT_OUTPUT, head, i, k));
                    }
                    let at_product = SCALE * weight * (at_weight(j) - mean);
                    for f in 0..features {
                        add(2, head, i, f, at_product * at(KEY, shared, j, f));
                        add(3, shared, j, f, at_product * at(QUERY, head, i, f));
                    }
                }
            }
        }
        results
    }

    fn check<T: Float>(self, threads: usize, all: &[f64], mask: &[f64], expected: &[Vec<f64>; 5]) {
        let (all, mask) = (narrow::<T>(all), narrow::<T>(mask));
        let matrix = |input, head| {
            let (start, sizes, strides) = self.view(input, head);
            Matrix::new(&all[start..], sizes, strides).unwrap()
        };
        let groups = self.samples * self.key_heads;
        let query_heads = Vec::from_iter((0..groups * self.group).map(|head| {
            let sizes = [self.sizes[0], self.sizes[1]];
            let mask = self.mask_strides.map(|strides| Matrix::new(&mask[head..], sizes, strides));
            QueryHead { query: matrix(QUERY, head), mask: mask.map(Result::unwrap) }
        }));
        let key_heads = Vec::from_iter((0..groups).map(|head| KeyHead {
            key: matrix(KEY, head),
            value: matrix(VALUE, head),
            length: self.length(head),
            first_sees: self.first_sees,
        }));
        let at_outputs = Vec::from_iter((0..query_heads.len()).map(|head| matrix(AT_OUTPUT, head)));
        let (query_heads, key_heads) = (&query_heads[..], &key_heads[..]);
        Machine::each(threads, || {
            for precision in precisions() {
                let problem =
                    Problem { query_heads, key_heads, scale: SCALE, zeroes_blind: true, precision };
                let mut found =
                    expected.each_ref().map(|all| narrow::<T>(&vec![f64::NAN; all.len()]));
                let mut sides = (0..).map(|result| self.side_by_side(result));
                let [out, sums, query, key, value] = found
                    .each_mut()
                    .map(|data| Heads { data, side_by_side: sides.next().unwrap() });
                attend(problem, out, sums).unwrap();
                attend_backward(problem, &at_outputs, Gradients { query, key, value }).unwrap();
                for (found, expected) in found.iter().zip(expected) {
                    assert_close_at(precision, found, expected);
                }
            }
        });
    }
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn attention_and_its_gradients_match_a_naive_loop(
        (samples, key_heads, group) in (1..3usize, 1..3usize, prop_oneof![Just(1), 2..5usize]),
        (are_side_by_side, are_keys_by_rows) in any::<(bool, bool)>(),
        sizes in (
            prop_oneof![1..3usize, 1..130usize],
            prop_oneof![1..5usize, 5..150usize],
            1..70usize,
            prop_oneof![Just(32), 1..70usize],
        ),
        mask_strides in prop::option::of(prop::sample::select(&[[150, 1], [0, 1], [1, 0], [1, 130]][..])),
        first_sees in prop_oneof![-30..40isize, Just(isize::MAX)],
        shortfall in prop_oneof![Just(0), 1..40usize],
        threads in thread_counts(),
    ) {
        let sizes = sizes.into();
        let case = Case {
            samples, key_heads, group, are_side_by_side, sizes, are_keys_by_rows, mask_strides, first_sees, shortfall,
        };
        let all = noise(40_000, 1);
        let mask = Vec::from_iter(all.iter().map(|&x| if x < -0.4 { f64::NEG_INFINITY } else { x }));
        let expected = case.naive(&all, &mask);
        case.check::<f32>(threads, &all, &mask, &expected);
        case.check::<f64>(threads, &all, &mask, &expected);
    }
}
