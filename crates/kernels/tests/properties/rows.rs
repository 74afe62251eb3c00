//! Kernels that work row by row: layer norm, sorting and concatenation.

use super::*;
use overdub_kernels::Strided;
use overdub_kernels::elementwise::concat;
use overdub_kernels::layer_norm::{Scaling, gradient, normalize};
use overdub_kernels::sort::order;

fn check_norm<T: Float>(scaling: Scaling, [rows, len]: [usize; 2], threads: usize) {
    let [x, dy] = [1, 2].map(|seed| noise(rows * len, seed));
    let [weight, bias] = [3, 4].map(|seed| noise(len, seed));
    let (mut y, mut dx, mut dw, mut db) = (Vec::new(), Vec::new(), vec![0.0; len], vec![0.0; len]);
    let mean = |term: &dyn Fn(usize) -> f64| (0..len).map(term).sum::<f64>() / len as f64;
    let centring = f64::from(u8::from(scaling.centered));
    for (x, dy) in x.chunks(len).zip(dy.chunks(len)) {
        let centre = centring * mean(&|i| x[i]);
        let deviation = (mean(&|i| (x[i] - centre).powi(2)) + scaling.epsilon).sqrt();
        let unit = |i: usize| (x[i] - centre) / deviation;
        let level = centring * mean(&|i| dy[i] * weight[i]);
        let slope = mean(&|i| dy[i] * weight[i] * unit(i));
        for i in 0..len {
            y.push(unit(i) * weight[i] + bias[i]);
            dx.push((dy[i] * weight[i] - level - unit(i) * slope) / deviation);
            (dw[i], db[i]) = (dw[i] + dy[i] * unit(i), db[i] + dy[i]);
        }
    }
    let [x, dy, weight, bias] = [x, dy, weight, bias].map(|values| narrow::<T>(&values));
    Machine::each(threads, || {
        assert_close(&written(y.len(), |y| normalize(scaling, &x, &weight, &bias, y)), &y);
        let (mut our_dw, mut our_db) = (weight.clone(), bias.clone());
        let run =
            |dx: &mut [T]| gradient(scaling, &x, &weight, &dy, [dx, &mut our_dw, &mut our_db]);
        assert_close(&written(dx.len(), run), &dx);
        assert_close(&our_dw, &dw);
        assert_close(&our_db, &db);
    });
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn layer_norm_matches_a_naive_loop(
        centered: bool,
        shape in (0..90usize, prop_oneof![1..40usize, 40..2500usize]),
        threads in thread_counts(),
    ) {
        check_norm::<f32>(Scaling { epsilon: 0.1, centered }, shape.into(), threads);
        check_norm::<f64>(Scaling { epsilon: 0.1, centered }, shape.into(), threads);
    }

    #[test]
    fn concatenated_rows_hold_each_part_in_turn(
        rows in 1..300usize,
        widths in prop::collection::vec(prop_oneof![0..3usize, 3..400usize], 1..6),
    ) {
        let data: Vec<i32> = (0..120_000).collect();
        // Every other part is stored by columns.
        let steps = |part: usize| if part.is_multiple_of(2) { [widths[part], 1] } else { [1, rows] };
        let view = |part: usize| Strided::new(&data, [rows, widths[part]].into_iter().zip(steps(part)));
        let parts: Vec<_> = (0..widths.len()).map(|part| view(part).unwrap()).collect();
        let mut expected = Vec::new();
        for row in 0..rows {
            for (part, &width) in widths.iter().enumerate() {
                expected.extend((0..width).map(|i| data[row * steps(part)[0] + i * steps(part)[1]]));
            }
        }
        let mut joined = vec![-1; expected.len()];
        concat(&parts, rows, &mut joined).unwrap();
        prop_assert_eq!(joined, expected);
    }
}

#[test]
fn sorting_keeps_equals_in_order_and_takes_nan_as_the_largest() {
    let (x, mut positions) = ([f32::NAN, 0.0, f32::INFINITY, -0.0, -1.0, f32::NAN], [0; 6]);
    order(&x, 6, false, &mut positions).unwrap();
    assert_eq!(positions, [4, 1, 3, 2, 0, 5]);
    order(&x, 6, true, &mut positions).unwrap();
    assert_eq!(positions, [0, 5, 2, 1, 3, 4]);
}
