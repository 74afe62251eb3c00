//! Products with weights of 16, 8 and 4 bits.

use super::*;
use half::{bf16, f16};
use overdub_kernels::gemm::Matrix;
use overdub_kernels::half::Format;
use overdub_kernels::narrow::{Levels, Narrow, NarrowMatrix, matmul, quantize};

fn check(
    weights: Narrow<'_>,
    values: &[f64],
    [rows, depth, width]: [usize; 3],
    is_by_columns: bool,
    threads: usize,
) {
    let (a, strides) =
        (noise(rows * depth, 1), if is_by_columns { [1, depth] } else { [width, 1] });
    let weight = |term: usize, column: usize| values[term * strides[0] + column * strides[1]];
    let sum = |i: usize| {
        (0..depth).map(|term| a[i / width * depth + term] * weight(term, i % width)).sum()
    };
    let (sums, a) = (Vec::from_iter((0..rows * width).map(sum)), narrow(&a));
    let (a, b) = (
        Matrix::row_major(&a, rows, depth).unwrap(),
        NarrowMatrix::new(weights, 0, [depth, width], strides).unwrap(),
    );
    Machine::each(threads, || {
        assert_epilogue(AFTER_BIAS[depth % 3], &sums, width, |epilogue, out| {
            matmul(a, b, Precision::Full, epilogue, out)
        });
        let rounded =
            written(sums.len(), |out| matmul(a, b, Precision::Bf16, Epilogue::default(), out));
        assert_close_at(Precision::Bf16, &rounded, &sums);
        assert!(
            written(values.len() - 1, |out| weights.widen(1, out)) == narrow::<f32>(&values[1..])
        );
        if !is_by_columns {
            let expected = [&values[(depth - 1) * width..][..width], &values[..width]].concat();
            assert!(
                written(2 * width, |out| b.gather(&[depth as i64 - 1, 0], out))
                    == narrow::<f32>(&expected)
            );
            assert!(b.gather(&[depth as i64], &mut vec![0.0; width]).is_err());
        }
    });
}

fn sizes() -> impl Strategy<Value = [usize; 3]> {
    let side = || prop_oneof![1..40usize, 40..600usize, Just(64), Just(192)].boxed();
    [prop_oneof![1..6usize, 6..40usize].boxed(), side(), side()]
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn products_with_halves_match_a_naive_loop(
        sizes in sizes(),
        is_f16: bool,
        is_by_columns: bool,
        threads in thread_counts(),
    ) {
        let rounded = |value: f64| match is_f16 {
            true => (f16::from_f64(value).to_bits(), f16::from_f64(value).to_f64()),
            false => (bf16::from_f64(value).to_bits(), bf16::from_f64(value).to_f64()),
        };
        let (bits, values): (Vec<_>, Vec<_>) =
            noise(sizes[1] * sizes[2], 2).into_iter().map(rounded).unzip();
        let weights = Narrow::half(if is_f16 { Format::F16 } else { Format::BF16 }, &bits);
        check(weights, &values, sizes, is_by_columns, threads);
    }

    #[test]
    fn products_with_levels_match_a_naive_loop(
        sizes in sizes(),
        block in prop::sample::select(&[2usize, 6, 16, 32, 64][..]),
        has_nibbles: bool,
        has_zeros: bool,
        is_by_columns: bool,
        threads in thread_counts(),
    ) {
        let levels = if has_nibbles { Levels::U4 } else { Levels::I8 };
        let blocks = (sizes[1] * sizes[2]).div_ceil(block);
        let bytes = noise(blocks * block / levels.per_byte(), 2);
        let bytes = Vec::from_iter(bytes.into_iter().map(|x| ((x + 1.0) * 128.0) as u8));
        let scales = Vec::from_iter((0..blocks).map(|block| ((block % 7) as f32 - 2.0) / 256.0));
        let zeros = Vec::from_iter((0..blocks).map(|block| (block % 5) as f32));
        let value = |i: usize| {
            let (level, middle) = match has_nibbles {
                true => (f32::from([bytes[i / 2] % 16, bytes[i / 2] / 16][i % 2]), 8.0),
                false => (f32::from(bytes[i].cast_signed()), 0.0),
            };
            let zero = if has_zeros { zeros[i / block] } else { middle };
            f64::from((level - zero) * scales[i / block])
        };
        let weights = Narrow::quantized(levels, &bytes, &scales, has_zeros.then_some(&zeros));
        let values = Vec::from_iter((0..blocks * block).map(value));
        check(weights.unwrap(), &values, sizes, is_by_columns, threads);
    }
}

#[test]
fn quantising_moves_no_weight_by_more_than_a_step() {
    let mut weights = narrow::<f32>(&noise(32 * 3000, 1));
    weights[..32].fill(0.0);
    for (levels, steps) in [(Levels::I8, 128.0), (Levels::U4, 8.0)] {
        let (mut bytes, mut scales) = (vec![0; weights.len() / levels.per_byte()], vec![0.0; 3000]);
        quantize(levels, &weights, &mut bytes, &mut scales).unwrap();
        let rounded = written(weights.len(), |out| {
            Narrow::quantized(levels, &bytes, &scales, None)?.widen(0, out)
        });
        for (block, rounded) in weights.chunks(32).zip(rounded.chunks(32)) {
            let step = block.iter().fold(0.0, |largest, weight| weight.abs().max(largest)) / steps;
            for (weight, rounded) in block.iter().zip(rounded) {
                // The highest level is a step nearer to zero than the lowest.
                let allowed = if weight.abs() > (steps - 1.0) * step { step } else { step / 2.0 };
                assert!((weight - rounded).abs() <= allowed * 1.001, "{weight} became {rounded}");
            }
        }
    }
    assert!(quantize(Levels::I8, &[f32::NAN, 0.0], &mut [0; 2], &mut [0.0]).is_err());
}
