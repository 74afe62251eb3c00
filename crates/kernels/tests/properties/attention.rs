//! Attention, with every kind of mask.

use super::*;
use overdub_kernels::attention::{Head, Weighing, attend};
use overdub_kernels::gemm::Matrix;

#[derive(Clone, Copy, Debug)]
struct Case {
    sets: usize,
    side_by_side: usize,
    /// Queries, keys, features and outputs.
    sizes: [usize; 4],
    mask_strides: Option<[usize; 2]>,
    last_seen: usize,
}

impl Case {
    fn check<T: Float>(self, threads: usize) {
        let Self { sets, side_by_side, sizes: [queries, keys, features, outputs], .. } = self;
        let all = noise(40_000, 1);
        let mask =
            Vec::from_iter(all.iter().map(|&x| if x < -0.4 { f64::NEG_INFINITY } else { x }));
        // Each matrix of each head starts somewhere else in the same numbers.
        let start = |head: usize, matrix: usize| 7 * head + 100 * matrix;
        let mut expected = Vec::new();
        for at in 0..sets * queries * side_by_side {
            let (head, i) = (
                at / side_by_side / queries * side_by_side + at % side_by_side,
                at / side_by_side % queries,
            );
            let weight = |j: usize| {
                let term =
                    |f| all[start(head, 0) + i * features + f] * all[start(head, 1) + j + f * keys];
                let added = self
                    .mask_strides
                    .map_or(0.0, |[down, along]| mask[head + i * down + j * along]);
                (0.3 * (0..features).map(term).sum::<f64>() + added).exp()
            };
            let weights = Vec::from_iter(
                (0..keys).filter(|&j| j <= self.last_seen.saturating_add(i)).map(weight),
            );
            let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
            expected.extend((0..outputs).map(|k| {
                let terms = weights
                    .iter()
                    .enumerate()
                    .map(|(j, w)| w * all[start(head, 2) + j * outputs + k]);
                terms.sum::<f64>() / total
            }));
        }

        let (all, mask) = (narrow::<T>(&all), narrow::<T>(&mask));
        let head = |head: usize| {
            let matrix = |which, sizes, strides| {
                Matrix::new(&all[start(head, which)..], sizes, strides).unwrap()
            };
            Head {
                query: matrix(0, [queries, features], [features, 1]),
                key: matrix(1, [keys, features], [1, keys]),
                value: matrix(2, [keys, outputs], [outputs, 1]),
                mask: self
                    .mask_strides
                    .map(|strides| Matrix::new(&mask[head..], [queries, keys], strides).unwrap()),
            }
        };
        let heads = Vec::from_iter((0..sets * side_by_side).map(head));
        let weighing = Weighing { scale: 0.3, last_seen: self.last_seen, zeroes_blind: true };
        Machine::each(threads, || {
            assert_close(
                &written(expected.len(), |out| attend(&heads, weighing, side_by_side, out)),
                &expected,
            );
        });
    }
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn attention_matches_a_naive_loop(
        (sets, side_by_side) in (1..3usize, 1..4usize),
        sizes in (1..130usize, prop_oneof![1..5usize, 5..150usize], 1..70usize, 1..70usize),
        mask_strides in prop::option::of(prop::sample::select(&[[150, 1], [0, 1], [1, 0], [1, 130]][..])),
        last_seen in prop_oneof![0..40usize, Just(usize::MAX)],
        threads in thread_counts(),
    ) {
        let case = Case { sets, side_by_side, sizes: sizes.into(), mask_strides, last_seen };
        case.check::<f32>(threads);
        case.check::<f64>(threads);
    }
}
