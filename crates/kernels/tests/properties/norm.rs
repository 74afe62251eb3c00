//! Batch normalisation, and Adam's step.

use super::*;
use overdub_kernels::norm::{self, Norm};
use overdub_kernels::optim::{Adam, adam};

fn check<T: Float>(pixels: usize, channels: usize, relu: bool, threads: usize) {
    let (x, dy) = (noise(pixels * channels, 1), noise(pixels * channels, 2));
    let (weight, bias, epsilon) = (noise(channels, 3), noise(channels, 4), 0.01);
    let per_channel = |term: &dyn Fn(usize) -> f64, over: f64| -> Vec<f64> {
        let sum = |c| (0..pixels).map(|pixel| term(pixel * channels + c)).sum::<f64>();
        (0..channels).map(|c| sum(c) / over).collect()
    };
    let n = pixels as f64;
    let mean = per_channel(&|i| x[i], n);
    let variance = per_channel(&|i| (x[i] - mean[i % channels]).powi(2), n);
    let deviation = |i: usize| (variance[i % channels] + epsilon).sqrt();
    let unit = |i: usize| (x[i] - mean[i % channels]) / deviation(i);
    let affine = |i: usize| unit(i) * weight[i % channels] + bias[i % channels];
    // Rounding may put a value next to the kink on either side, so those pass no gradient.
    let dy: Vec<_> =
        (0..x.len()).map(|i| if affine(i).abs() < 1e-4 { 0.0 } else { dy[i] }).collect();
    let gate = |i: usize, value: f64| if relu && affine(i) <= 0.0 { 0.0 } else { value };
    let y: Vec<_> = (0..x.len()).map(|i| gate(i, affine(i))).collect();
    let bias_grad = per_channel(&|i| gate(i, dy[i]), 1.0);
    let weight_grad = per_channel(&|i| gate(i, dy[i]) * unit(i), 1.0);
    let x_grad = (0..x.len()).map(|i| {
        let c = i % channels;
        (gate(i, dy[i]) - (bias_grad[c] + unit(i) * weight_grad[c]) / n) * weight[c] / deviation(i)
    });
    let x_grad: Vec<_> = x_grad.collect();

    let [x, dy, weight, bias] = [&x, &dy, &weight, &bias].map(|values| narrow::<T>(values));
    Machine::each(threads, || {
        let [mut m, mut v, mut dw, mut db] = [0; 4].map(|_| vec![T::ONE; channels]);
        norm::statistics(&x, &mut m, &mut v).unwrap();
        assert_close(&m, &mean);
        assert_close(&v, &variance);
        let norm = Norm::new([&m, &v, &weight, &bias], epsilon).unwrap().relu(relu);
        assert_close(&written(x.len(), |y| norm::normalize(&norm, &x, y)), &y);
        let dx = written(x.len(), |dx| norm::gradient(&norm, &x, &dy, [dx, &mut dw, &mut db]));
        assert_close(&dx, &x_grad);
        assert_close(&dw, &weight_grad);
        assert_close(&db, &bias_grad);

        let [mut dw, mut db] = [0; 2].map(|_| vec![T::ONE; channels]);
        norm::parameter_gradients(&norm, &x, &dy, [&mut dw, &mut db]).unwrap();
        assert_close(&dw, &weight_grad);
        assert_close(&db, &bias_grad);
        let [a, b] = [&weight_grad, &bias_grad]
            .map(|sums| Vec::from_iter(sums.iter().map(|sum| T::from_f64(sum / n))));
        let part = pixels / 2 * channels;
        let dx =
            written(part, |dx| norm::input_gradient(&norm, &x[..part], &dy[..part], [&a, &b], dx));
        assert_close(&dx, &x_grad[..part]);
    });
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn batch_norm_matches_its_formula(
        pixels in prop_oneof![3..20usize, 20..3000usize],
        channels in prop_oneof![2..20usize, 20..200usize],
        relu: bool,
        threads in thread_counts(),
    ) {
        check::<f32>(pixels, channels, relu, threads);
        check::<f64>(pixels, channels, relu, threads);
    }
}

#[test]
fn the_variance_survives_a_large_mean() {
    let x: Vec<f32> = (0..400_012).map(|i| (40_000 + i % 4) as f32).collect();
    Machine::each(2, || {
        let (mut mean, mut variance) = ([0.0], [0.0]);
        norm::statistics(&x, &mut mean, &mut variance).unwrap();
        assert_eq!((mean, variance), ([40_001.5], [1.25]));
    });
}

#[test]
fn adam_matches_its_formula() {
    let len = 20_011;
    let [g, w, m, s] = [1, 2, 3, 4].map(|seed| noise(len, seed));
    let s: Vec<_> = s.iter().map(|s| s.abs()).collect();
    let mean: Vec<_> = (0..len).map(|i| 0.9 * m[i] + 0.1 * g[i]).collect();
    let square: Vec<_> = (0..len).map(|i| 0.99 * s[i] + 0.01 * g[i] * g[i]).collect();
    let weights: Vec<_> =
        (0..len).map(|i| 0.75 * w[i] - 0.5 * mean[i] / (square[i].sqrt() + 0.25)).collect();
    let [g, w, m, s] = [g, w, m, s].map(|values| narrow::<f32>(&values));
    Machine::each(2, || {
        let [mut a, mut b, mut c] = [0; 3].map(|_| vec![f32::NAN; len]);
        let coefficients = Adam { betas: [0.9, 0.99], rate: 0.5, epsilon: 0.25, shrink: 0.75 };
        adam(coefficients, &g, Some([&w, &m, &s]), [&mut a, &mut b, &mut c]).unwrap();
        let mut in_place = [w.clone(), m.clone(), s.clone()];
        adam(coefficients, &g, None, in_place.each_mut().map(|array| &mut array[..])).unwrap();
        assert_eq!(in_place.each_ref(), [&a, &b, &c]);
        for (ours, expected) in [(a, &weights), (b, &mean), (c, &square)] {
            assert_close(&ours, expected);
        }
    });
}
