//! An LSTM's two passes, at sizes that are cut among threads.

use super::*;
use overdub_kernels::gemm::Matrix;
use overdub_kernels::lstm::{forward, gradient, pack};

/// Each step's hidden values, the last of those, and the last cell. `x` is the first state and the terms.
fn naive(
    [steps, batch, units]: [usize; 3],
    is_reversed: bool,
    weights: &[f64],
    x: &[Vec<f64>; 3],
) -> [Vec<f64>; 3] {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let (mut all, mut hidden, mut cell) =
        (vec![0.0; steps * batch * units], x[1].clone(), x[2].clone());
    for time in (0..steps).map(|done| if is_reversed { steps - 1 - done } else { done }) {
        let before = hidden.clone();
        for (at, (hidden, cell)) in hidden.iter_mut().zip(&mut cell).enumerate() {
            let (row, unit) = (at / units, at % units);
            let [input, forget, new, output] =
                [0, 1, 2, 3].map(|gate| gate * units + unit).map(|gate| {
                    let product =
                        (0..units).map(|k| before[row * units + k] * weights[gate * units + k]);
                    product.sum::<f64>() + x[0][(time * batch + row) * 4 * units + gate]
                });
            *cell = sigmoid(forget) * *cell + sigmoid(input) * new.tanh();
            *hidden = sigmoid(output) * cell.tanh();
            all[time * batch * units + at] = *hidden;
        }
    }
    [all, hidden, cell]
}

fn dot(a: &[Vec<f64>; 3], b: &[Vec<f64>; 3]) -> f64 {
    a.concat().iter().zip(b.concat()).map(|(a, b)| a * b).sum()
}

proptest! {
    #![proptest_config(config(20))]

    #[test]
    fn both_passes_match_a_naive_loop_and_its_slope(
        sizes in (1..4usize, 1..40usize, prop_oneof![1..20usize, 20..150usize]),
        is_reversed: bool,
        threads in thread_counts(),
    ) {
        let sizes @ [steps, batch, units] = sizes.into();
        let (state, weights) = (batch * units, Vec::from_iter(noise(4 * units * units, 1).iter().map(|w| w / 4.0)));
        let arrays = |first: usize, seed| [(first, seed), (state, seed + 1), (state, seed + 2)].map(|(len, seed)| noise(len, seed));
        let (x, direction, dy) = (arrays(4 * steps * state, 2), arrays(4 * steps * state, 5), arrays(steps * state, 8));
        let moved = |step: f64| {
            let at = [0, 1, 2].map(|i| x[i].iter().zip(&direction[i]).map(|(x, v)| x + step * v).collect());
            naive(sizes, is_reversed, &weights, &at)
        };
        let (expected, slope) = (moved(0.0), (dot(&moved(1e-6), &dy) - dot(&moved(-1e-6), &dy)) / 2e-6);

        let matrix = Matrix::row_major(&weights, 4 * units, units).unwrap();
        Machine::each(threads, || {
            let (mut y, mut dx) = ([steps, 1, steps, 4 * steps].map(|n| vec![f64::NAN; n * state]), x.clone());
            let out = y.each_mut().map(|y| &mut y[..]);
            forward(&pack(matrix, false).unwrap(), is_reversed, &x[0], [&x[1], &x[2]], out).unwrap();
            assert_close(&[&y[0][..], &y[1]].concat(), &[&expected[0][..], &expected[2]].concat());
            let (given, out) = (dy.each_ref().map(|dy| &dy[..]), dx.each_mut().map(|dx| &mut dx[..]));
            gradient(&pack(matrix, true).unwrap(), is_reversed, [&y[2], &y[3]], given, out).unwrap();
            assert!((dot(&dx, &direction) - slope).abs() < 1e-6 * (1.0 + slope.abs()));
        });
    }
}
