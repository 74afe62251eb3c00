//! Reductions and indexing.

use super::*;
use overdub_kernels::Error;
use overdub_kernels::index::{gather, scatter};
use overdub_kernels::reduce::{Extreme, Reduction, locate, reduce};

fn shapes() -> impl Strategy<Value = [usize; 3]> {
    prop_oneof![
        [0..5usize, 1..300, 0..40],
        [1..3usize, 1..40_000, 1..3],
        [1..3usize, 1..200, 1000..2500],
        [1000..9000usize, 1..12, 1..3],
    ]
}

proptest! {
    #![proptest_config(config(80))]

    #[test]
    fn reductions_match_a_naive_loop(shape in shapes(), threads in thread_counts()) {
        let [outer, len, inner] = shape;
        let mut x: Vec<_> = noise(outer * len * inner, 1).iter().map(|x| (x * 50.0).floor() + 60.0).collect();
        x.iter_mut().step_by(30_011).skip(1).for_each(|x| *x = f64::NAN);
        let line = |at: usize| x[at / inner * len * inner + at % inner..].iter().step_by(inner).take(len).copied();
        let sums: Vec<f64> = (0..outer * inner).map(|at| line(at).sum()).collect();
        let maxima: Vec<_> = (0..outer * inner).map(|at| line(at).max_by(f64::total_cmp).unwrap()).collect();
        let first = |at| line(at).position(|x| x.total_cmp(&maxima[at]).is_eq()).unwrap() as i64;
        let positions: Vec<_> = (0..outer * inner).map(first).collect();
        let x = narrow::<f32>(&x);
        Machine::each(threads, || {
            assert_close(&written(sums.len(), |out| reduce(Reduction::Sum, &x, shape, out)), &sums);
            assert_close(&written(sums.len(), |out| reduce(Reduction::Max, &x, shape, out)), &maxima);
            assert_eq!(written(sums.len(), |out| locate(Extreme::Max, &x, shape, out)), positions);
        });
    }

    #[test]
    fn gather_and_scatter_match_a_naive_loop(shape in shapes(), count in 0..30usize, whole_rows: bool) {
        let [outer, len, inner] = shape;
        let run = if whole_rows { inner.max(1) } else { 1 };
        let (table, values) = (noise(outer * len * inner, 1), noise(outer * count * inner, 2));
        let index = |x: &f64| ((x + 1.0) / 2.0 * len as f64) as i64;
        let indices: Vec<_> = noise(values.len() / run, 3).iter().map(index).collect();
        let (mut picked, mut sums) = (Vec::new(), vec![0.0; table.len()]);
        for (at, value) in values.iter().enumerate() {
            let place = (at / inner / count * len + indices[at / run] as usize) * inner + at % inner;
            picked.push(table[place]);
            sums[place] += value;
        }
        assert_eq!(written(picked.len(), |out| gather(&table, shape, &indices, out)), picked);
        assert_eq!(written(sums.len(), |out| scatter(&values, &indices, shape, out)), sums);
    }
}

#[test]
fn an_index_out_of_range_is_refused() {
    for index in [-1, 3] {
        let result = gather(&[0u8; 3], [1, 3, 1], &[index], &mut [0]);
        assert!(matches!(result, Err(Error::Index { index: found, len: 3, .. }) if found == index));
    }
}
