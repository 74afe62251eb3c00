//! Products whose factors may be rounded to `bf16`.
//!
//! Without a CPU that multiplies those, the simulated machine with AVX-512's width runs a stand-in for
//! the instruction.

use super::conv::Case;
use super::*;
use half::bf16;
use overdub_kernels::conv::{self, Algorithm, Filter};
use overdub_kernels::gemm::{Matrix, Precision, has_fast_bf16, matmul, matmul_packed, pack};

fn rounded(values: &[f64]) -> Vec<f64> {
    values.iter().map(|&value| bf16::from_f32(value as f32).to_f64()).collect()
}

fn product(a: &[f64], b: &[f64], [rows, depth, width]: [usize; 3]) -> Vec<f64> {
    let sum = |i: usize| {
        (0..depth).map(|term| a[i / width * depth + term] * b[term * width + i % width]).sum()
    };
    (0..rows * width).map(sum).collect()
}

fn check(sizes @ [rows, depth, width]: [usize; 3], is_by_columns: bool, threads: usize) {
    let (a, b) = (rounded(&noise(rows * depth, 1)), rounded(&noise(depth * width, 2)));
    let (sums, strides) =
        (product(&a, &b, sizes), if is_by_columns { [1, rows] } else { [depth, 1] });
    let (mut stored, b) = (narrow::<f32>(&a), narrow(&b));
    for (i, &value) in a.iter().enumerate() {
        stored[i / depth * strides[0] + i % depth * strides[1]] = value as f32;
    }
    let (a, b) = (
        Matrix::new(&stored, [rows, depth], strides).unwrap(),
        Matrix::row_major(&b, depth, width).unwrap(),
    );
    Machine::each(threads, || {
        assert_epilogue(AFTER_BIAS[rows % 3], &sums, width, |epilogue, out| {
            matmul(&[(a, b)], Precision::Bf16, epilogue, out)
        });
        assert_close(
            &written(sums.len(), |out| {
                matmul_packed(a, &pack(b)?, Precision::Bf16, Epilogue::default(), out)
            }),
            &sums,
        );
    });
}

proptest! {
    #![proptest_config(config(25))]

    #[test]
    fn factors_that_bf16_holds_give_the_usual_products(
        sizes in [20..90usize, 30..1100, 40..300],
        is_by_columns: bool,
        threads in thread_counts(),
    ) {
        check(sizes, is_by_columns, threads);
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
fn every_pass_of_a_convolution_takes_rounded_factors() {
    for case in [
        Case::plain(2, [49, 70], &[Slide::new(13, 3, 1, 1); 2]),
        Case::plain(2, [64, 50], &[Slide::new(21, 3, 2, 1); 2]),
    ] {
        let arrays = case.noise().map(|array| rounded(&array));
        let ([dx, dw, y], [x, w, dy]) =
            (case.reference(&arrays), arrays.map(|array| narrow::<f32>(&array)));
        let (problem, filter) = (
            &case.problem().precision(Precision::Bf16).force(Algorithm::Gemm).unwrap(),
            &Filter::new(&w),
        );
        Machine::each(2, || {
            assert_epilogue(AFTER_BIAS[2], &y, case.channels[1], |epilogue, y| {
                conv::forward(problem, &x, filter, epilogue, y).map(drop)
            });
            assert_close(
                &written(dx.len(), |dx| conv::input_gradient(problem, &dy, filter, dx).map(drop)),
                &dx,
            );
            assert_close(
                &written(dw.len(), |dw| conv::weight_gradient(problem, &x, &dy, dw).map(drop)),
                &dw,
            );
        });
    }
}
