//! Kernels that choose among elements or boxes.

use overdub_kernels::filter::{nonzero, top_k};
use overdub_kernels::suppression::{Extent, suppress};

use super::*;

fn overlap(a: &Extent, b: &Extent) -> f32 {
    let area =
        |extent: Extent| extent.map(|[low, high]| (high - low).max(0.0)).iter().product::<f32>();
    let shared = area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    shared / (area(*a) + area(*b) - shared)
}

proptest! {
    #![proptest_config(config(30))]

    #[test]
    fn nonzero_finds_every_position_across_tasks(len in 0..100_000usize, threads in thread_counts()) {
        let mask = Vec::from_iter(noise(len, 1).into_iter().map(|value| u8::from(value > 0.5)));
        let expected = Vec::from_iter((0..len as i64).filter(|&at| mask[at as usize] != 0));
        Machine::each(threads, || assert_eq!(nonzero(&mask), expected));
    }

    #[test]
    fn top_k_is_the_start_of_a_stable_sort(len in 1..900usize, share in prop_oneof![0.0..0.05, 0.0..=1.0], descending: bool) {
        let ranks = [f32::NEG_INFINITY, -2.0, -0.0, 0.0, 0.5, f32::INFINITY, -f32::NAN];
        let chosen = Vec::from_iter(noise(len, 2).into_iter().map(|value| ((value + 1.0) * 3.5) as usize));
        let (x, k) = (Vec::from_iter(chosen.iter().map(|&rank| ranks[rank])), (len as f64 * share) as usize);
        let mut expected = Vec::from_iter(0..len as i64);
        expected.sort_by_key(|&at| {
            // The two zeros are equal.
            let rank = [0, 1, 2, 2, 3, 4, 5][chosen[at as usize]];
            if descending { -rank } else { rank }
        });
        assert_eq!(written(k, |out| top_k(&x, len, k, descending, out)), expected[..k]);
    }

    #[test]
    fn suppression_matches_a_naive_loop(count in 0..400usize, most in 0..400usize, max_overlap in 0.0..0.6f32) {
        let extent = |numbers: &[f32]| [0, 1].map(|axis| [numbers[axis], numbers[axis] + numbers[axis + 2].abs() / 3.0]);
        let boxes = Vec::from_iter(narrow(&noise(4 * count, 3)).chunks(4).map(extent));
        let (candidates, mut expected) = (Vec::from_iter((0..count).rev()), Vec::<usize>::new());
        for &next in &candidates {
            let is_hidden = expected.iter().any(|&kept| overlap(&boxes[kept], &boxes[next]) > max_overlap);
            if expected.len() < most && !is_hidden {
                expected.push(next);
            }
        }
        Machine::each(1, || assert_eq!(suppress(&boxes, &candidates, max_overlap, most).unwrap(), expected));
    }
}
