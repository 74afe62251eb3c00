//! The stated errors of the elementary functions, GELU and softmax.

use super::*;
use overdub_kernels::elementwise::activation::{Activation, activate};
use overdub_kernels::elementwise::{Math, math};
use overdub_kernels::softmax::softmax;

#[test]
fn the_elementary_functions_are_within_their_stated_errors_over_all_of_f32() {
    let special =
        [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, 88.72, 88.73, -103.9, 0.625, 1.0, 4.0];
    let x: Vec<_> = (0..=u32::MAX).step_by(1021).map(f32::from_bits).chain(special).collect();
    let cases = [
        (Math::Exp, f64::exp as fn(f64) -> f64, 1.5),
        (Math::Sin, f64::sin, 2.0),
        (Math::Cos, f64::cos, 2.0),
        (Math::Tanh, f64::tanh, 2.0),
        (Math::Erf, libm::erf, 2.0),
    ];
    for (function, exact, bound) in cases {
        let exact: Vec<_> = x.iter().map(|&x| exact(x.into())).collect();
        Machine::each(2, || {
            for ((ours, &exact), x) in written(x.len(), |y| math(function, &x[..].into(), y))
                .into_iter()
                .zip(&exact)
                .zip(&x)
            {
                let nearest = exact as f32;
                let unit = f64::from(nearest.abs().next_up() - nearest.abs());
                let near = (f64::from(ours) - exact).abs() <= bound * unit && nearest != 0.0;
                let same = ours.to_bits() == nearest.to_bits() || (ours.is_nan() && exact.is_nan());
                assert!(
                    near || same
                        || (x.abs() > 100.0 && ours < 2e-45 && exact < 2e-45 && ours >= 0.0),
                    "{function:?}({x:e}) is {ours:e}, not {exact:e}"
                );
            }
        });
    }
}

#[test]
fn gelu_is_within_its_stated_error_even_far_below_zero() {
    let x: Vec<_> =
        (-12_000..12_000).map(|step| step as f32 / 1000.0).filter(|&x| x != 0.0).collect();
    Machine::each(2, || {
        for (ours, &x) in
            written(x.len(), |y| activate(Activation::Gelu, &x[..].into(), y)).into_iter().zip(&x)
        {
            let x = f64::from(x);
            let exact = x * libm::erfc(-x / 2f64.sqrt()) / 2.0;
            assert!(
                (f64::from(ours) / exact - 1.0).abs() < (8.0 + x * x) * f64::from(f32::EPSILON),
                "at {x}"
            );
        }
    });
}

#[test]
fn softmax_of_a_row_with_a_nan_anywhere_is_all_nan() {
    for place in 0..40 {
        let x: Vec<_> = (0..40).map(|i| if i == place { f32::NAN } else { i as f32 }).collect();
        Machine::each(1, || {
            let mut y = [0.0; 40];
            softmax(&x, 40, place % 2 == 0, &mut y).unwrap();
            assert!(y.iter().all(|y| y.is_nan()));
        });
    }
}

#[test]
fn softmax_is_within_its_stated_error() {
    for (len, spread) in [(1, 1.0), (10, 40.0), (63, 1.0), (1000, 8.0), (50_000, 16.0)] {
        let x = narrow::<f32>(
            &noise(3 * len, 1).iter().map(|x| x * spread + 500.0).collect::<Vec<_>>(),
        );
        let row = |row: &[f32]| {
            let largest = f64::from(row.iter().copied().fold(f32::MIN, f32::max));
            let below: Vec<_> = row.iter().map(|&x| largest - f64::from(x)).collect();
            let total: f64 = below.iter().map(|below| (-below).exp()).sum();
            below.into_iter().map(move |below| (below, -below - total.ln()))
        };
        let (below, logs): (Vec<_>, Vec<_>) = x.chunks(len).flat_map(row).unzip();
        Machine::each(2, || {
            assert_close(&written(x.len(), |y| softmax(&x, len, true, y)), &logs);
            for ((ours, log), below) in
                written(x.len(), |y| softmax(&x, len, false, y)).iter().zip(&logs).zip(&below)
            {
                assert!(
                    (f64::from(*ours) / log.exp() - 1.0).abs()
                        < (8.0 + below) * f64::from(f32::EPSILON)
                );
            }
        });
    }
}
