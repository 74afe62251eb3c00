//! Kernels that work row by row: layer norm, cross-entropy, sorting and concatenation.

use super::*;
use overdub_kernels::elementwise::concat;
use overdub_kernels::layer_norm::{Scaling, gradient, normalize};
use overdub_kernels::sort::order;
use overdub_kernels::{Strided, cross_entropy};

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

fn check_cross_entropy<T: Float>([rows, len]: [usize; 2], threads: usize) {
    let (logits, at_losses) =
        (Vec::from_iter(noise(rows * len, 1).iter().map(|x| 8.0 * x)), noise(rows, 2));
    let classes = Vec::from_iter((0..rows).map(|row| (row * 37 % len) as i64));
    let (mut losses, mut at_logits) = (Vec::new(), Vec::new());
    for ((logits, &class), at_loss) in logits.chunks(len).zip(&classes).zip(&at_losses) {
        let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
        losses.push(total.ln() - logits[class as usize]);
        at_logits.extend(
            (0..)
                .zip(logits)
                .map(|(i, logit)| (logit.exp() / total - f64::from(i == class)) * at_loss),
        );
    }
    let (logits, at_losses) = (narrow::<T>(&logits), narrow(&at_losses));
    Machine::each(threads, || {
        let (mut tops, mut log_totals) = (at_losses.clone(), at_losses.clone());
        assert_close(
            &written(rows, |out| {
                cross_entropy::losses(&logits, &classes, [out, &mut tops, &mut log_totals])
            }),
            &losses,
        );
        assert_close(
            &written(rows * len, |out| cross_entropy::gradient(&logits, &classes, &at_losses, out)),
            &at_logits,
        );
    });
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn cross_entropy_matches_a_naive_loop(
        shape in (1..60usize, prop_oneof![2..40usize, 40..2500usize]),
        threads in thread_counts(),
    ) {
        check_cross_entropy::<f32>(shape.into(), threads);
        check_cross_entropy::<f64>(shape.into(), threads);
    }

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
