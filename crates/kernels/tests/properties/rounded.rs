//! Products whose factors may be rounded to `bf16`.
//!
//! Without a CPU that multiplies those, the simulated machine with AVX-512's width runs a stand-in for
//! the instruction.

use super::conv::Case;
use super::*;
use half::bf16;
use overdub_kernels::conv::{self, Filter};
use overdub_kernels::gemm::{Matrix, matmul, matmul_packed, pack};

fn rounded(values: &[f64]) -> Vec<f64> {
    values.iter().map(|&value| bf16::from_f32(value as f32).to_f64()).collect()
}

fn product(a: &[f64], b: &[f64], [rows, depth, width]: [usize; 3]) -> Vec<f64> {
    let sum = |i: usize| {
        (0..depth).map(|term| a[i / width * depth + term] * b[term * width + i % width]).sum()
    };
    (0..rows * width).map(sum).collect()
}

/// Stores a matrix by rows, by columns, or with a gap between all neighbours. Returns its strides too.
fn stored(values: &[f64], [rows, columns]: [usize; 2], layout: usize) -> (Vec<f32>, [usize; 2]) {
    let strides = [[columns, 1], [1, rows], [2 * columns, 2]][layout];
    let mut elements = vec![f32::NAN; 2 * values.len()];
    for (i, &value) in values.iter().enumerate() {
        elements[i / columns * strides[0] + i % columns * strides[1]] = value as f32;
    }
    (elements, strides)
}

fn check(sizes @ [rows, depth, width]: [usize; 3], layouts: [usize; 2], threads: usize) {
    let (a, b) = (rounded(&noise(rows * depth, 1)), rounded(&noise(depth * width, 2)));
    let sums = product(&a, &b, sizes);
    let (a, b) = (stored(&a, [rows, depth], layouts[0]), stored(&b, [depth, width], layouts[1]));
    let a = Matrix::new(&a.0, [rows, depth], a.1).unwrap();
    let b = Matrix::new(&b.0, [depth, width], b.1).unwrap();
    Machine::each(threads, || {
        assert_epilogue(AFTER_BIAS[rows % 3], &sums, width, |epilogue, out| {
            matmul(&[(a, b)], Precision::Bf16, epilogue, out)
        });
        assert_close(
            &written(sums.len(), |out| {
                matmul_packed(a, &pack(b, Precision::Bf16)?, Epilogue::default(), out)
            }),
            &sums,
        );
    });
}

proptest! {
    #![proptest_config(config(25))]

    #[test]
    fn factors_that_bf16_holds_give_the_usual_products(
        sizes in (1..90usize, prop_oneof![10..70usize, 70..1100usize], 10..300usize),
        layouts in [0..3usize, 0..3],
        threads in thread_counts(),
    ) {
        check(sizes.into(), layouts, threads);
    }

    #[test]
    fn factors_that_bf16_holds_give_the_usual_convolutions(
        groups in 1..3usize,
        channels in [prop_oneof![2..6usize, 16..70usize].boxed(), (16..70usize).boxed()],
        axes in Slide::axes(150, 3),
        threads in thread_counts(),
    ) {
        let case = Case { batch: 2, groups, channels, axes };
        let arrays = case.noise().map(|array| rounded(&array));
        let expected = case.reference(&arrays);
        Machine::each(threads, || {
            if has_fast_bf16() {
                case.compare::<f32>(&arrays, &expected, Precision::Bf16);
            }
        });
    }
}

#[test]
fn factors_are_rounded_to_nearest_only_where_that_is_faster() {
    let (a, b) = (noise(48 * 65, 1), noise(65 * 64, 2));
    let expected =
        [product(&a, &b, [48, 65, 64]), product(&rounded(&a), &rounded(&b), [48, 65, 64])];
    let (a, b) = (narrow::<f32>(&a), narrow(&b));
    let pair = (Matrix::row_major(&a, 48, 65).unwrap(), Matrix::row_major(&b, 65, 64).unwrap());
    Machine::each(1, || {
        let ours =
            written(48 * 64, |out| matmul(&[pair], Precision::Bf16, Epilogue::default(), out));
        assert_close(&ours, &expected[usize::from(has_fast_bf16())]);
    });
}

#[test]
fn a_kept_filter_serves_each_precision_in_turn() {
    for size in [1, 2] {
        let case = Case::plain(1, [33, 40], &[Slide::new(9, size, size, 0); 2]);
        let arrays = case.noise();
        let expected =
            [case.reference(&arrays), case.reference(&arrays.each_ref().map(|x| rounded(x)))];
        let [x, w, _] = arrays.map(|array| narrow::<f32>(&array));
        Machine::each(2, || {
            let filter = Filter::kept(&w).unwrap();
            for precision in precisions().chain(precisions()) {
                let problem = case.problem().precision(precision);
                let y = &expected[usize::from(precision == Precision::Bf16)][2];
                let forward =
                    |y: &mut [f32]| conv::forward(&problem, &x, &filter, Epilogue::default(), y);
                assert_close(&written(y.len(), |y| forward(y).map(drop)), y);
            }
        });
    }
}

#[test]
fn infinities_and_nans_reach_only_their_own_results() {
    let (mut a, mut b) = (rounded(&noise(20 * 33, 1)), rounded(&noise(33 * 40, 2)));
    (a[33 + 7], a[5 * 33 + 32], b[32 * 40 + 3], b[40 + 9]) =
        (f64::INFINITY, f64::NAN, f64::INFINITY, f64::NAN);
    let expected = product(&a, &b, [20, 33, 40]);
    let (a, b) = (narrow::<f32>(&a), narrow(&b));
    let pair = (Matrix::row_major(&a, 20, 33).unwrap(), Matrix::row_major(&b, 33, 40).unwrap());
    Machine::each(1, || {
        let ours =
            written(20 * 40, |out| matmul(&[pair], Precision::Bf16, Epilogue::default(), out));
        assert_close(&ours, &expected);
    });
}
