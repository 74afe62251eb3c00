//! The kernels of pooling and of depthwise convolutions, on windows of every kind.

use overdub::gpu::driver::{self, Interpreter};
use overdub::ops::{self, Conv, Pool};
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::{gpu, vjp};

const ROUNDS: u64 = 60;

fn interpreter() -> Device {
    driver::device(Interpreter::default())
}

/// Returns a random number from `least` to `most` for each of some axes.
fn sizes(axes: usize, least: usize, most: usize) -> Result<Vec<usize>> {
    let fractions = random::uniform([axes], DType::F64)?.to_vec::<f64>()?;
    Ok(fractions.iter().map(|x| least + (x * (most + 1 - least) as f64) as usize).collect())
}

/// Returns small whole numbers, whose sums are exact in any order.
fn whole_numbers(shape: &[usize]) -> Result<Tensor> {
    (random::normal(shape, DType::F32)? * 2)?.round()
}

/// Returns such numbers with their channels as neighbours in memory.
fn channels_last(shape: &[usize]) -> Result<Tensor> {
    let last = shape.len() - 1;
    let x = whole_numbers(&[&shape[..1], &shape[2..], &shape[1..2]].concat())?;
    x.permute(Vec::from_iter([0, last].into_iter().chain(1..last)))
}

/// Returns images that hold at least one window. In most rounds they are channels-last.
fn images(round: u64, taps: &[usize], dilation: &[usize]) -> Result<Tensor> {
    let (channels, spare) = ([8, 12, 6, 3][round as usize % 4], sizes(taps.len(), 1, 9)?);
    let sides = (0..taps.len()).map(|axis| (taps[axis] - 1) * dilation[axis] + spare[axis]);
    // Most outputs then have the thousand elements from which kernels take vectors.
    let batch = [96, 24, 6][taps.len() - 1];
    let shape = Vec::from_iter([batch, channels].into_iter().chain(sides));
    if round.is_multiple_of(5) { whole_numbers(&shape) } else { channels_last(&shape) }
}

/// Compares the result and the gradients with the CPU's, with every index checked.
fn assert_matches_cpu(
    case: impl std::fmt::Debug,
    inputs: Vec<Tensor>,
    function: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let dy = channels_last(function(&inputs)?.shape())?;
    let on = |device: &Device| {
        let (y, pullback) = vjp(&inputs.to(device)?, |inputs| function(inputs))?;
        Result::<_>::Ok([vec![y], pullback.apply(&dy.to(device)?)?].concat())
    };
    let (found, expected) = (gpu::checked(|| on(&interpreter()))?, on(&Device::cpu())?);
    let outcome = driver::expect_agreement(&found, &expected, 1e-5);
    assert!(outcome.is_ok(), "{case:?} of {inputs:?}: {outcome:?}");
    Ok(())
}

#[test]
fn depthwise_convolutions_match_the_cpu() -> Result<()> {
    (0..ROUNDS).try_for_each(|round| {
        Generator::new(round).scope(|| {
            let axes = 1 + round as usize % 3;
            let (taps, dilation) = (sizes(axes, 1, [9, 5, 3][axes - 1])?, sizes(axes, 1, 2)?);
            let x = images(round, &taps, &dilation)?;
            let channels = x.shape()[1];
            let options = (Conv::new().groups(channels).stride(&sizes(axes, 1, 4)?[..]))
                .dilation(&dilation[..])
                .uneven_padding(&sizes(axes, 0, 3)?[..], &sizes(axes, 0, 3)?[..]);
            let weights = whole_numbers(&[&[channels, 1], &taps[..]].concat())?;
            assert_matches_cpu(&options, vec![x, weights, whole_numbers(&[channels])?], |x| {
                ops::conv_with_bias(&x[0], &x[1], Some(&x[2]), &options)
            })
        })
    })
}

#[test]
fn pooling_matches_the_cpu() -> Result<()> {
    (0..ROUNDS).try_for_each(|round| {
        Generator::new(round).scope(|| {
            let axes = 1 + round as usize % 3;
            let (taps, dilation) = (sizes(axes, 2, [11, 4, 3][axes - 1])?, sizes(axes, 1, 2)?);
            let x = images(round, &taps, &dilation)?;
            let options = (Pool::new(&taps[..]).stride(&sizes(axes, 1, 4)?[..]))
                .dilation(&dilation[..])
                .padding(&sizes(axes, 0, 1)?[..])
                .ceil_mode(round % 7 < 3)
                .count_padding(round % 11 < 5);
            assert_matches_cpu(&options, vec![x], |x| {
                ops::stack([ops::max_pool(&x[0], &options)?, ops::avg_pool(&x[0], &options)?], 0)
            })
        })
    })
}

#[test]
fn a_nan_reaches_only_the_gradients_of_the_taps_that_meet_it() -> Result<()> {
    // There are three windows, so the last element lies under only the last tap.
    let x = Tensor::from_vec([1.0, 2.0, 3.0, 4.0, f32::NAN].repeat(2), [1, 2, 5])?;
    let (x, weights) = (x, Tensor::ones([2, 1, 3], DType::F32)?).to(&interpreter())?;
    let gradient = grad(&weights, |w| ops::conv(&x, w, &Conv::new().groups(2))?.sum_all())?;
    let gradient = gradient.to_vec::<f32>()?;
    assert!(gradient[..2] == [6.0, 9.0] && gradient[2].is_nan(), "{gradient:?}");
    Ok(())
}

#[test]
fn steps_beyond_32_bits_are_harmless_where_no_window_takes_them() -> Result<()> {
    let (x, far) = (whole_numbers(&[1, 2, 3, 3])?, [1 << 31, 1]);
    for options in [Conv::new().stride(far), Conv::new().dilation(far)] {
        let inputs = vec![x.clone(), whole_numbers(&[2, 1, 1, 1])?];
        let options = options.groups(2);
        assert_matches_cpu(&options, inputs, |x| ops::conv(&x[0], &x[1], &options))?;
    }
    let options = Pool::new([1, 2]).dilation(far);
    assert_matches_cpu(&options, vec![x], |x| ops::max_pool(&x[0], &options))
}

#[test]
fn gradients_of_pooling_stay_channels_last() -> Result<()> {
    let (x, dy) =
        (channels_last(&[2, 4, 6, 6])?, channels_last(&[2, 4, 3, 3])?).to(&interpreter())?;
    for pool in [ops::max_pool, ops::avg_pool] {
        let (_, pullback) = vjp(&x, |x| pool(x, &Pool::new(2)))?;
        assert_eq!(pullback.apply(&dy)?.strides(), x.strides());
    }
    Ok(())
}
