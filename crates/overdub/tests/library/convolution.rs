//! Edge cases of convolution and pooling that other libraries have got wrong.

use overdub::ops::{self, Conv, Pool};
use overdub::tuning::{self, Algorithm};
use overdub::{ErrorKind, compile, nn, random};

use crate::*;

/// The output, and the gradients of its sum, after checking that forcing each algorithm gives the
/// same within rounding, and NaN in the same places.
fn passes(x: &Tensor, w: &Tensor, conv: &Conv, device: &Device) -> Result<[Tensor; 3]> {
    let at = (x.clone(), w.clone()).to(device)?;
    let run = || -> Result<[Tensor; 3]> {
        let (dx, dw) = grad(&at, |(x, w)| ops::conv(x, w, conv)?.sum_all())?;
        Ok([ops::conv(&at.0, &at.1, conv)?, dx, dw])
    };
    let direct = tuning::force(Algorithm::Gemm, run)?;
    for &algorithm in Algorithm::ALL.iter().filter(|_| *device == Device::cpu()) {
        for (ours, direct) in
            tuning::force(algorithm, run)?.iter().map(values).zip(direct.iter().map(values))
        {
            let tolerance =
                1e-4 * direct.iter().fold(1.0f32, |scale, value| scale.max(value.abs()));
            let agree =
                |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance || (a.is_nan() && b.is_nan());
            assert!(ours.iter().zip(&direct).all(agree), "{algorithm}");
        }
    }
    Ok(direct)
}

/// A signal's max pooling, and the gradient of its sum.
fn max_pool(signal: &[f32], pool: &Pool, device: &Device) -> Result<[Vec<f32>; 2]> {
    let x = tensor(signal, [1, 1, signal.len()]).to(device)?;
    let dx = grad(&x, |x| ops::max_pool(x, pool)?.sum_all())?;
    Ok([values(&ops::max_pool(&x, pool)?), values(&dx)])
}

#[test]
fn a_stride_with_a_remainder_leaves_the_last_row_without_gradient() -> Result<()> {
    let outer = [1.0, 1.0, 2.0, 1.0, 1.0, 0.0]
        .map(|row| [1.0, 1.0, 2.0, 1.0, 1.0].map(|column| row * column));
    for device in &devices() {
        let [_, dx, dw] =
            passes(&ones([1, 1, 6, 5]), &ones([1, 1, 3, 3]), &Conv::new().stride(2), device)?;
        assert_eq!((values(&dx), values(&dw)), (outer.concat(), vec![4.0; 9]));
    }
    Ok(())
}

#[test]
fn a_kernel_of_ones_spreads_one_pixel_of_a_mask_over_exactly_its_window() -> Result<()> {
    const SIDE: usize = 32;
    let centre = SIDE / 2 * (SIDE + 1);
    for (channels, size) in [(64, 3), (16, 13)] {
        let (image, shape) = (SIDE * SIDE, [1, channels, SIDE, SIDE]);
        let mask = Vec::from_iter((0..channels * image).map(|at| f32::from(at == centre)));
        let is_near = |position: usize| position.abs_diff(SIDE / 2) <= size / 2;
        let window = (0..image).map(|at| f32::from(is_near(at / SIDE) && is_near(at % SIDE)));
        let expected = Vec::from_iter(window).repeat(channels);

        for dtype in [DType::F32, DType::F64, DType::F16] {
            let x = tensor(&mask, shape).cast(dtype)?;
            let w = Tensor::ones([channels, channels, size, size], dtype)?;
            let conv = Conv::new().padding(size / 2);
            let compiled = compile(|x: &Tensor| ops::conv(x, &w, &conv)?.relu());
            let results = [
                ops::conv(&x, &w, &conv)?,
                ops::conv_transpose(&x, &w, &conv, 0)?,
                grad(&x, |input| (ops::conv(input, &w, &conv)? * &x)?.sum_all())?,
                compiled.call(&x)?,
                ops::conv(&x, &(&w / 9)?, &conv)?.gt(0)?,
            ];
            for (index, y) in results.iter().enumerate() {
                assert!(values(&y.cast(DType::F32)?) == expected, "{index}: {size} in {dtype}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_strided_depthwise_gradient_is_right_for_every_channel_count() -> Result<()> {
    for device in &devices() {
        for channels in 1..=33 {
            let conv = Conv::new().stride(2).padding(1).groups(channels);
            let [.., dw] =
                passes(&ones([1, channels, 6, 6]), &ones([channels, 1, 3, 3]), &conv, device)?;
            assert_eq!(values(&dw), [4.0, 6.0, 6.0, 6.0, 9.0, 9.0, 6.0, 9.0, 9.0].repeat(channels));
        }
    }
    Ok(())
}

#[test]
fn views_convolve_and_pool_as_their_copies_do() -> Result<()> {
    let whole = |shape: [usize; 4]| (random::uniform(shape, DType::F32)? * 9)?.floor();
    let views = |[a, b, c, d]: [usize; 4]| -> Result<[Tensor; 3]> {
        let slice = whole([a + 1, b, c, 2 * d])?.slice(0, 1..)?.slice_by(3, 1.., 2)?;
        Ok([
            slice,
            whole([a, b, d, c])?.transpose(2, 3)?,
            whole([a, 1, c, 1])?.broadcast_to([a, b, c, d])?,
        ])
    };
    let (inputs, kernels) =
        random::Generator::new(1).scope(|| (views([2, 5, 6, 7]), views([4, 5, 3, 2])));
    let (copy, conv) = (|x: &Tensor| tensor(&values(x), x.shape()), Conv::new().padding(1));
    for (x, w) in inputs?.iter().zip(&kernels?) {
        for device in &devices() {
            let expected = passes(&copy(x), &copy(w), &conv, device)?;
            for (ours, expected) in passes(x, w, &conv, device)?.iter().zip(&expected) {
                assert_eq!(values(ours), values(expected));
            }
            let [view, dense] =
                [x.clone(), copy(x)].map(|x| ops::max_pool(&x.to(device)?, &Pool::new(2)));
            assert_eq!(values(&view?), values(&dense?));
        }
    }
    Ok(())
}

#[test]
fn padding_may_be_as_wide_as_the_kernel() -> Result<()> {
    for device in &devices() {
        let (x, w, bias) =
            (ones([16, 1, 1]), tensor(&[2.0], [1, 1, 1]), vector(&[0.5])).to(device)?;
        let y = ops::conv_with_bias(&x, &w, Some(&bias), &Conv::new().padding(1))?;
        assert_eq!(values(&y), [0.5, 2.5, 0.5].repeat(16));
    }
    Ok(())
}

#[test]
fn impossible_windows_are_errors_with_the_sizes() {
    let (x, w) = (ones([1, 1, 3, 3]), ones([1, 1, 3, 3]));
    let failures = [
        (ops::conv(&x, &ones([1, 1, 4, 4]), &Conv::new()), "spans 4 doesn't fit an axis of 3"),
        (ops::max_pool(&x, &Pool::new(4)), "spans 4 doesn't fit an axis of 3"),
        (ops::avg_pool(&x, &Pool::new(5).stride(3)), "spans 5 doesn't fit an axis of 3"),
        (ops::conv(&x, &w, &Conv::new().stride(0)), "stride 0"),
        (ops::max_pool(&x, &Pool::new(2).stride(0)), "stride 0"),
        (ops::max_pool(&x, &Pool::new(2).padding(2)), "nothing but padding"),
        (ops::conv(&x, &w, &Conv::new().padding(usize::MAX)), "overflow"),
        (ops::conv(&x, &w, &Conv::new().padding(1 << 40)), "overflow"),
        (ops::conv(&x, &w, &Conv::new().dilation(usize::MAX)), "overflow"),
        (ops::conv(&x, &w, &Conv::new().stride([1, 1, 1])), "doesn't fit 2 spatial axes"),
        (ops::conv(&x, &w, &Conv::new().groups(2)), "1 in each of 2 groups"),
    ];
    for (result, reason) in failures {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(
            error.to_string().contains(reason) && error.to_string().contains("[1, 1, 3, 3]"),
            "{error}"
        );
    }
}

#[test]
fn an_empty_batch_changes_nothing() -> Result<()> {
    for device in &devices() {
        let net = nn::Sequential::new()
            .then(nn::Conv2d::new(2, 3, 3, Conv::new())?)
            .then(nn::BatchNorm::new(3)?);
        let (net, x) = (net.then(nn::MaxPool(Pool::new(2))), ones([0, 2, 6, 6])).to(device)?;
        assert_eq!(training(|| net.forward(&x))?.shape(), [0, 3, 2, 2]);
        let gradients = training(|| grad(&net, |net| net.forward(&x)?.sum_all()))?.tensors()?;
        assert!(gradients.values().flat_map(values).all(|value| value == 0.0));
        let state = net.tensors()?;
        assert_eq!(
            [&state["1.running_mean"], &state["1.running_var"]].map(values),
            [[0.0; 3], [1.0; 3]]
        );
        assert_eq!(values(&passes(&x, &ones([3, 2, 3, 3]), &Conv::new(), device)?[2]), [0.0; 54]);
    }
    Ok(())
}

#[test]
fn a_nan_spreads_only_under_the_kernel_and_not_into_later_calls() -> Result<()> {
    let mut image = [0.0; 64];
    image[3 * 8 + 3] = f32::NAN;
    for device in &devices() {
        let conv = Conv::new().padding(1);
        let [y, ..] = passes(&tensor(&image, [1, 1, 8, 8]), &ones([1, 1, 3, 3]), &conv, device)?;
        assert_eq!(values(&y).iter().filter(|y| y.is_nan()).count(), 9);

        let (x, w) = (ones([2, 20, 24, 24]), ones([20, 20, 3, 3]));
        passes(&(&x * f32::NAN)?, &(&w * f32::NAN)?, &conv, device)?;
        assert!(passes(&x, &w, &conv, device)?.iter().flat_map(values).all(f32::is_finite));
    }
    Ok(())
}

#[test]
fn a_pointwise_identity_keeps_every_bit_of_f32() -> Result<()> {
    let identity = Tensor::arange(64)?.unsqueeze(1)?.eq(Tensor::arange(64))?.cast(DType::F32)?;
    let value = 1.0 + 2f32.powi(-12);
    let y = ops::conv(
        &(ones([1, 64, 4, 4]) * value)?,
        &identity.reshape([64, 64, 1, 1])?,
        &Conv::new(),
    )?;
    assert_eq!(values(&y), [value; 1024]);
    Ok(())
}

#[test]
fn ceil_mode_keeps_a_partial_window_but_not_one_of_padding() -> Result<()> {
    let (signal, pool) = ([1.0, 2.0, 3.0, 4.0, 5.0], Pool::new(2).stride(2).ceil_mode(true));
    for device in &devices() {
        assert_eq!(
            values(&ops::avg_pool(&tensor(&signal, [1, 1, 5]).to(device)?, &pool)?),
            [1.5, 3.5, 5.0]
        );
        assert_eq!(max_pool(&signal, &pool.clone().padding(1), device)?[0], [1.0, 3.0, 5.0]);
    }
    Ok(())
}

#[test]
fn padding_never_wins_a_max_pool() -> Result<()> {
    for device in &devices() {
        assert_eq!(max_pool(&[-1.0; 4], &Pool::new(3).stride(1).padding(1), device)?[0], [-1.0; 4]);
        let [y, dx] = max_pool(&[f32::NEG_INFINITY; 4], &Pool::new(2).padding(1), device)?;
        assert_eq!((y, dx), (vec![f32::NEG_INFINITY; 3], vec![1.0, 1.0, 0.0, 1.0]));
    }
    Ok(())
}

#[test]
fn max_pool_gradients_add_up_and_ties_go_to_the_first() -> Result<()> {
    for device in &devices() {
        assert_eq!(
            max_pool(&[1.0, 3.0, 2.0], &Pool::new(2).stride(1), device)?[1],
            [0.0, 2.0, 0.0]
        );
        assert_eq!(max_pool(&[1.0; 3], &Pool::new(3), device)?[1], [1.0, 0.0, 0.0]);
    }
    Ok(())
}

#[test]
fn max_pool_keeps_a_nan_from_any_place_in_the_window() -> Result<()> {
    for (device, place) in
        devices().iter().flat_map(|device| (0..4).map(move |place| (device, place)))
    {
        let mut window = [1.0, 4.0, 2.0, 3.0];
        window[place] = f32::NAN;
        let planar = tensor(&window.repeat(5), [1, 5, 2, 2]);
        let channels_last =
            tensor(&window.map(|value| [value; 5]).concat(), [1, 2, 2, 5]).permute([0, 3, 1, 2])?;
        for x in [planar, channels_last] {
            assert!(
                values(&ops::max_pool(&x.to(device)?, &Pool::new(2))?).iter().all(|y| y.is_nan())
            );
        }
    }
    Ok(())
}

#[test]
fn convolutions_inside_a_parallel_loop_give_the_same_bits() -> Result<()> {
    let (x, w) =
        (random::normal([4, 16, 30, 30], DType::F32)?, random::normal([24, 16, 3, 3], DType::F32)?);
    let at = (x, w);
    let gradients = || grad(&at, |(x, w)| ops::conv(x, w, &Conv::new())?.pow(2)?.sum_all());
    let run = || <[Tensor; 2]>::from(gradients().unwrap()).each_ref().map(values);
    let alone = run();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..10).for_each(|_| assert!(run() == alone)));
        }
    });
    Ok(())
}
