//! Matrix products of any sizes and strides.

use super::*;
use overdub_kernels::gemm::{Matrix, matmul, matmul_packed, pack, shares_of_depth};

/// Row-major, column-major, padded, stepped and broadcast layouts.
fn strides(kind: usize, [rows, columns]: [usize; 2]) -> [usize; 2] {
    [[columns, 1], [1, rows], [columns + 3, 1], [2, 2 * rows + 1], [0, 1], [1, 0]][kind]
}

fn check<T: Float>(pairs: usize, [m, k, n]: [usize; 3], kinds: [usize; 2], threads: usize) {
    let (a_strides, b_strides) = (strides(kinds[0], [m, k]), strides(kinds[1], [k, n]));
    let (a, b) = (noise(2 * (m + 4) * (k + 4), 1), noise(2 * (k + 4) * (n + 4), 2));
    let element = |pair: usize, i: usize, j: usize| -> f64 {
        let a = |k: usize| a[pair + i * a_strides[0] + k * a_strides[1]];
        (0..k).map(|k| a(k) * b[pair + k * b_strides[0] + j * b_strides[1]]).sum()
    };
    let expected: Vec<_> =
        (0..pairs * m * n).map(|i| element(i / n / m, i / n % m, i % n)).collect();
    let (a, b) = (narrow::<T>(&a), narrow::<T>(&b));
    let pair = |i: usize| {
        let a = Matrix::new(&a[i..], [m, k], a_strides).unwrap();
        (a, Matrix::new(&b[i..], [k, n], b_strides).unwrap())
    };
    let pairs: Vec<_> = (0..pairs).map(pair).collect();
    Machine::each(threads, || {
        let plain = Epilogue::default();
        let products = written(expected.len(), |out| matmul(&pairs, Precision::Full, plain, out));
        assert_close(&products, &expected);
        let after_bias = AFTER_BIAS[(m + k + n) % 3];
        assert_epilogue(after_bias, &expected, n, |epilogue, out| {
            matmul(&pairs, Precision::Full, epilogue, out)
        });
        if let Ok(b) = pack(pairs[0].1, Precision::Full) {
            let packed = |epilogue: Epilogue<'_, T>, out: &mut [T]| {
                matmul_packed(pairs[0].0, &b, epilogue, out)
            };
            let is_same = written(m * n, |out| packed(plain, out)) == products[..m * n];
            assert!(is_same || shares_of_depth(pairs[0].0, n) > 1);
            assert_epilogue(after_bias, &expected[..m * n], n, packed);
        }
    });
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn products_match_a_naive_loop(
        pairs in 1..4usize,
        m in prop_oneof![0..8usize, 8..130usize],
        k in prop_oneof![0..20usize, 20..1200usize],
        n in prop_oneof![0..20usize, 20..300usize, Just(64), Just(128)],
        kinds in [0..6usize, 0..6],
        threads in thread_counts(),
    ) {
        check::<f32>(pairs, [m, k, n], kinds, threads);
        check::<f64>(pairs, [m, k, n], kinds, threads);
    }
}

#[test]
fn few_rows_times_weights_that_are_read_where_they_lie_have_the_bits_of_packed_ones() {
    for rows in [15, 32, 57, 64] {
        check::<f32>(1, [rows, 1101, 203], [0, 1], 3);
        check::<f64>(1, [rows, 101, 203], [1, 1], 1);
    }
}

#[test]
fn one_row_times_packed_weights_has_the_bits_of_any_other_product() {
    for (depth, width, threads) in [(1, 128, 1), (70, 129, 2), (2100, 203, 3), (600, 1000, 4)] {
        check::<f32>(1, [1, depth, width], [0, 1], threads);
        check::<f64>(1, [1, depth, width], [3, 0], threads);
    }
}

#[test]
fn seventy_thousand_tiny_products_are_right() {
    let values = narrow::<f32>(&noise(70_000, 3));
    let matrices = values.chunks(1).map(|value| Matrix::row_major(value, 1, 1).unwrap());
    let pairs: Vec<_> = matrices.map(|matrix| (matrix, matrix)).collect();
    let squares: Vec<_> = values.iter().map(|value| value * value).collect();
    assert_eq!(
        written(values.len(), |out| matmul(&pairs, Precision::Full, Epilogue::default(), out)),
        squares
    );
}

#[test]
fn wrong_sizes_are_refused() {
    let data = [0.0f32; 6];
    assert!(Matrix::new(&data, [2, 3], [4, 1]).is_err());
    assert!(Matrix::new(&data, [3, 3], [usize::MAX, usize::MAX]).is_err());
    let a = Matrix::row_major(&data, 2, 3).unwrap();
    let [bias, residual] = [Some(&data[..3]); 2];
    for epilogue in
        [Epilogue { bias, ..Epilogue::default() }, Epilogue { residual, ..Epilogue::default() }]
    {
        assert!(matmul(&[(a, a.transposed())], Precision::Full, epilogue, &mut [0.0; 4]).is_err());
    }
    assert!(matmul(&[(a, a)], Precision::Full, Epilogue::default(), &mut [0.0; 6]).is_err());
    assert!(
        matmul(&[(a, a.transposed())], Precision::Full, Epilogue::default(), &mut [0.0; 5])
            .is_err()
    );
}
