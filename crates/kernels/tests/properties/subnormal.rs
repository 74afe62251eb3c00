//! Subnormals never reach a multiply, and nothing else is lost with them.
//!
//! A subnormal times [`HUGE`] is an ordinary number, so a result of zero shows that it was flushed first.

use super::*;
use overdub_kernels::attention::{self, Heads, KeyHead, QueryHead, attend};
use overdub_kernels::conv::{self, Filter, Problem};
use overdub_kernels::gemm::{Matrix, matmul, matmul_packed, pack};
use overdub_kernels::softmax::softmax;
use overdub_kernels::{optim, recurrent};

const TINY: f32 = 1e-40;
const HUGE: f32 = 1e25;

#[track_caller]
fn assert_zeros(values: &[f32]) {
    let found = values.iter().find(|&&value| value != 0.0);
    assert_eq!(found, None, "on {:?}", Machine::simulated());
}

/// The product with the right operand packed as it goes, and then with it packed beforehand.
fn products(a: Matrix<'_, f32>, b: Matrix<'_, f32>, len: usize) -> [Vec<f32>; 2] {
    [
        written(len, |out| matmul(&[(a, b)], Precision::Full, Epilogue::default(), out)),
        written(len, |out| matmul_packed(a, &pack(b, Precision::Full)?, Epilogue::default(), out)),
    ]
}

/// Row-major, column-major and stepped views.
fn layouts(data: &[f32], size @ [rows, columns]: [usize; 2]) -> [Matrix<'_, f32>; 3] {
    [[columns, 1], [1, rows], [2, 2 * rows]]
        .map(|strides| Matrix::new(data, size, strides).unwrap())
}

#[test]
fn either_factor_of_a_product_is_flushed_in_any_layout() {
    let (tiny, huge) = (vec![TINY; 30_000], vec![HUGE; 30_000]);
    Machine::each(2, || {
        for [m, k, n] in [[1, 40, 64], [50, 33, 16], [60, 100, 150], [20, 20, 1]] {
            for (left, right) in [(&tiny, &huge), (&huge, &tiny)] {
                for a in layouts(left, [m, k]) {
                    for b in layouts(right, [k, n]) {
                        assert_zeros(&products(a, b, m * n).concat());
                    }
                }
            }
        }
    });
}

#[test]
fn flushing_keeps_nan_infinity_and_the_smallest_normal_numbers() {
    let kept = [f32::NAN, f32::INFINITY, -f32::INFINITY, f32::MIN_POSITIVE, -f32::MIN_POSITIVE];
    for value in kept {
        // Each row and each column of this 32×32 matrix has the value once, among subnormals.
        let diagonal = Vec::from_iter((0..32 * 32).map(|i| if i % 33 == 0 { value } else { TINY }));
        let ones = Matrix::row_major(&[1.0; 32 * 32], 32, 32).unwrap();
        let by_rows = Matrix::row_major(&diagonal, 32, 32).unwrap();
        Machine::each(2, || {
            for matrix in [by_rows, by_rows.transposed()] {
                let sums = [products(matrix, ones, 32 * 32), products(ones, matrix, 32 * 32)];
                for sum in sums.concat().concat() {
                    assert!(sum == value || (sum.is_nan() && value.is_nan()), "{sum} for {value}");
                }
            }
        });
    }
}

#[test]
fn either_operand_of_every_pass_of_convolution_is_flushed() {
    let cases = [([8, 8], 1, 3), ([20, 70], 1, 3), ([24, 24], 24, 3), ([32, 16], 1, 1)];
    for (channels, groups, size) in cases {
        let problem = Problem::new(2, channels, groups, &[Window::new(9, size); 2]).unwrap();
        let [x, w, y] = problem.shapes().map(|shape| shape.iter().product());
        for (algorithm, [a, b]) in problem
            .algorithms()
            .flat_map(|algorithm| [(algorithm, [TINY, HUGE]), (algorithm, [HUGE, TINY])])
        {
            let problem = &problem.clone().force(algorithm).unwrap();
            let (input, weights) = (vec![a; x], vec![b; w]);
            Machine::each(2, || {
                for filter in &[Filter::new(&weights), Filter::kept(&weights).unwrap()] {
                    assert_zeros(&written(y, |out| {
                        conv::forward(problem, &input, filter, Epilogue::default(), out).map(drop)
                    }));
                    assert_zeros(&written(x, |out| {
                        conv::input_gradient(problem, &vec![a; y], filter, out).map(drop)
                    }));
                }
                assert_zeros(&written(w, |out| {
                    conv::weight_gradient(problem, &input, &vec![b; y], out).map(drop)
                }));
            });
        }
    }
}

#[test]
fn the_sample_finds_one_subnormal_channel_or_image_among_many() {
    let (images, pixels, channels) = (16, 400, 64);
    let problem = Problem::new(images, [channels, 1], 1, &[Window::new(pixels, 1)]).unwrap();
    let weights = vec![HUGE; channels];
    let in_one_channel = (0..channels).step_by(7).map(|channel| (1, channels, channel));
    let in_one_image = (0..images).map(|image| (pixels * channels, images, image));
    for (step, count, chosen) in in_one_channel.chain(in_one_image) {
        let value = |i: usize| if i / step % count == chosen { TINY } else { 0.0 };
        let input = Vec::from_iter((0..images * pixels * channels).map(value));
        assert_zeros(&written(images * pixels, |out| {
            conv::forward(&problem, &input, &Filter::new(&weights), Epilogue::default(), out)
                .map(drop)
        }));
    }
}

#[test]
fn attention_flushes_its_queries_keys_and_values() {
    let attended = |[query, key, value]: [[f32; 2]; 3]| {
        let [query, key, value] =
            [&query, &key, &value].map(|x| Matrix::row_major(x, 2, 1).unwrap());
        let problem = attention::Problem {
            precision: Precision::Full,
            query_heads: &[QueryHead { query, mask: None }],
            key_heads: &[KeyHead { key, value, length: 2, first_sees: 2 }],
            scale: 1e15,
            zeroes_blind: false,
        };
        let sums = Heads { data: &mut [0.0; 2], side_by_side: 1 };
        written(2, |data| attend(problem, Heads { data, side_by_side: 1 }, sums))
    };
    Machine::each(1, || {
        // Scores of zero weigh both values alike.
        assert_eq!(attended([[TINY; 2], [HUGE, 0.0], [2.0, 4.0]]), [3.0; 2]);
        assert_eq!(attended([[HUGE; 2], [TINY, 0.0], [2.0, 4.0]]), [3.0; 2]);
        assert_zeros(&attended([[1.0; 2], [0.0; 2], [TINY; 2]]));
    });
}

#[test]
fn softmax_gives_zero_exactly_where_a_probability_would_be_subnormal() {
    fn check<T: Float>(smallest_normal: f64) {
        // Four logits of 0 make each probability a quarter of its exponential.
        let edge = (4.0 * smallest_normal).ln();
        let logits = [0.0, 0.0, 0.0, 0.0, edge + 0.01, edge - 0.01, edge - 5.0, f64::NEG_INFINITY];
        let ours = written(8, |out| softmax(&narrow::<T>(&logits), 8, false, out));
        assert!((ours[4].to_f64() / smallest_normal - 1.01).abs() < 1e-3);
        assert_eq!(ours[5..], narrow::<T>(&[0.0; 3]));
    }
    Machine::each(1, || {
        check::<f32>(f32::MIN_POSITIVE.into());
        check::<f64>(f64::MIN_POSITIVE);
    });
}

#[test]
fn moments_without_a_gradient_decay_to_zero_and_are_never_subnormal() {
    let (mut adam, mut sgd) = ([[1.0f32], [1e-3], [1e-6]], [[1.0f32], [1e-3]]);
    let coefficients = optim::Adam { betas: [0.9; 2], rate: 1e-3, epsilon: 1e-8, shrink: 1.0 };
    for _ in 0..1000 {
        optim::adam(coefficients, &[0.0], None, adam.each_mut().map(|array| &mut array[..]))
            .unwrap();
        let new = sgd.each_mut().map(|array| &mut array[..]);
        optim::sgd(0.9, false, 1e-3, &[0.0], None, new).unwrap();
        assert!(!adam.iter().chain(&sgd).any(|[value]| value.is_subnormal()));
    }
    assert_zeros(&[adam[1], adam[2], sgd[1]].concat());
}

#[test]
fn optimisers_keep_tiny_weights_and_pass_on_gradients_that_are_not_finite() {
    let (weights, zeros) = ([TINY, f32::MIN_POSITIVE, 1.0, 1.0], [0.0; 4]);
    let gradient = [0.0, 0.0, f32::INFINITY, f32::NAN];
    let coefficients = optim::Adam { betas: [0.9, 0.999], rate: 1e-3, epsilon: 1e-8, shrink: 1.0 };
    Machine::each(1, || {
        let (mut adam, mut sgd) = ([zeros; 3], [zeros; 2]);
        let new = adam.each_mut().map(|array| &mut array[..]);
        optim::adam(coefficients, &gradient, Some([&weights, &zeros, &zeros]), new).unwrap();
        let new = sgd.each_mut().map(|array| &mut array[..]);
        optim::sgd(0.9, false, 1e-3, &gradient, Some([&weights, &zeros]), new).unwrap();
        for weights in [adam[0], sgd[0]] {
            assert_eq!(weights[..2], [TINY, f32::MIN_POSITIVE]);
            assert!(!weights[2].is_finite() && weights[3].is_nan());
        }
        for moment in [adam[1], adam[2], sgd[1]] {
            assert!(moment[2] == f32::INFINITY && moment[3].is_nan());
        }
    });
}

#[test]
fn an_lstm_gradient_vanishes_to_zero_and_is_never_subnormal() {
    const STEPS: usize = 400;
    // With cells of zero, the forget gate alone scales the cell's gradient: by σ(ln 3) = 3/4 a step.
    let gates = [0.0, 3.0f32.ln(), 0.0, 0.0].repeat(STEPS);
    let weights =
        recurrent::pack(recurrent::Cell::Lstm, Matrix::row_major(&[0.0; 4], 4, 1).unwrap(), true)
            .unwrap();
    let (zeros, mut at_hidden, mut at_cell) = ([0.0; STEPS], [1.0], [1.0]);
    let at_gates = written(4 * STEPS, |at_gates| {
        let gradients = [at_gates, &mut at_hidden, &mut at_cell];
        recurrent::gradient(&weights, false, [&zeros, &gates], [&zeros, &[0.0], &[1.0]], gradients)
    });
    let at_new_gate = |steps_back: usize| f64::from(at_gates[4 * (STEPS - 1 - steps_back) + 2]);
    assert!((at_new_gate(240) / (0.5 * 0.75f64.powi(240)) - 1.0).abs() < 1e-3);
    assert!(!at_gates.iter().any(|gradient| gradient.is_subnormal()));
    assert_zeros(&at_cell);
}
