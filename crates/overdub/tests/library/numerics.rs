//! Inputs on which a naive formula loses its digits.

use overdub::random::{self, Generator};
use overdub::{ErrorKind, loss, nn, ops, optim};

use crate::*;

#[test]
fn batch_norm_survives_a_large_mean() -> Result<()> {
    for device in &devices() {
        let (norm, x) =
            (nn::BatchNorm::new(1)?, tensor(&[40000.0, 40001.0, 40002.0, 40003.0], [4, 1]))
                .to(device)?;
        assert_near(&training(|| norm.forward(&x))?, &[-1.3416, -0.4472, 0.4472, 1.3416], 1e-3);
    }
    Ok(())
}

#[test]
fn batch_norm_keeps_the_unbiased_variance_and_refuses_one_value() -> Result<()> {
    for device in &devices() {
        let (norm, x) = (nn::BatchNorm::new(1)?, tensor(&[1.0, 3.0], [2, 1])).to(device)?;
        training(|| norm.forward(&x))?;
        let error = training(|| norm.forward(&x.slice(0, ..1)?)).unwrap_err();
        assert!(error.to_string().contains("one value a channel"), "{error}");
        assert_near(&norm.running_mean.get()?, &[0.2], 1e-6);
        assert_near(&norm.running_var.get()?, &[1.1], 1e-6);
    }
    Ok(())
}

#[test]
fn cross_entropy_survives_huge_logits_and_refuses_a_class_out_of_range() -> Result<()> {
    for device in &devices() {
        let logits = tensor(&[-431.0, 279.0, 427.0], [1, 3]).to(device)?;
        let loss = |class: i64| {
            value_and_grad(&logits, |x| {
                ops::cross_entropy(x, &Tensor::from_vec(vec![class], [1])?.to(device)?)
            })
        };
        let (value, gradient) = loss(0)?;
        assert_eq!((values(&value), values(&gradient)), (vec![858.0], vec![-1.0, 0.0, 1.0]));
        for class in [3, -1] {
            // A GPU tells when the loss is read.
            let error = loss(class).and_then(|(loss, _)| loss.item::<f32>()).unwrap_err();
            let start = if *device == Device::cpu() { "cross_entropy" } else { "" };
            assert!(
                error.kind() == ErrorKind::Index && error.to_string().starts_with(start),
                "{error}"
            );
        }
    }
    Ok(())
}

#[test]
fn long_sums_are_exact_along_either_axis() -> Result<()> {
    assert_eq!(values(&ones([20_000_000]).sum_all()?), [2e7]);
    assert_eq!(values(&ones([20_000_000, 2]).sum(0)?), [2e7; 2]);
    assert_eq!(values(&ones([70_000]).mean(0)?), [1.0]);
    assert_eq!(Tensor::full([1000], 255, DType::U8)?.sum_all()?.item::<i64>()?, 255_000);
    Ok(())
}

#[test]
fn very_large_work_is_split_rightly() -> Result<()> {
    let ramp = Tensor::arange(34_000_000)?.cast(DType::F32)?;
    let doubled = values(&(&ramp + &ramp)?);
    assert!(doubled.iter().enumerate().all(|(i, &value)| value == 2.0 * i as f32));
    let tiny = ramp.slice(0, ..70_000)?.reshape([70_000, 1, 1])?;
    assert_eq!(values(&tiny.matmul(&(ones([70_000, 1, 1]) * 2)?)?), doubled[..70_000]);
    Ok(())
}

#[test]
fn extremes_keep_nan() -> Result<()> {
    let x = vector(&[1.0, f32::NAN, 3.0]);
    for result in
        [x.max(0), x.min(0), x.maximum(2)?.sum(0), ones([]).minimum(&x)?.sum(0), x.relu()?.sum(0)]
    {
        assert!(result?.item::<f32>()?.is_nan());
    }
    Ok(())
}

#[test]
fn forks_of_forks_repeat_neither_each_other_nor_their_root() -> Result<()> {
    fn draw(streams: &[u64]) -> Result<Vec<u8>> {
        match streams {
            [] => random::uniform([4], DType::F64)?.to_bytes(),
            [first, rest @ ..] => Generator::fork(*first)?.scope(|| draw(rest)),
        }
    }
    let paths: [&[u64]; 7] = [&[], &[0], &[1], &[0, 0], &[1, 1], &[0, 1], &[1, 0]];
    let draws = paths.iter().map(|path| Generator::new(7).scope(|| draw(path)));
    assert_eq!(draws.collect::<Result<std::collections::HashSet<_>>>()?.len(), paths.len());
    Ok(())
}

#[test]
fn random_numbers_have_their_distributions_and_follow_the_seed() -> Result<()> {
    let draw = |seed| Generator::new(seed).scope(|| random::normal([100_000], DType::F32));
    let x = draw(1)?;
    assert!(values(&x) == values(&draw(1)?) && values(&x) != values(&draw(2)?));
    for (power, moment, tolerance) in [(1, 0.0, 0.02), (2, 1.0, 0.03), (4, 3.0, 0.15)] {
        assert_near(&x.pow(power)?.mean(0)?, &[moment], tolerance);
    }
    let mut counts = std::collections::BTreeMap::new();
    Generator::new(1).scope(|| {
        (0..6000).try_for_each(|_| {
            random::permutation(3)?.to_vec::<i64>().map(|p| *counts.entry(p).or_insert(0) += 1)
        })
    })?;
    assert!(
        counts.len() == 6 && counts.values().all(|count| (880..1120).contains(count)),
        "{counts:?}"
    );
    Ok(())
}

#[test]
fn dropout_drops_only_in_training_and_alike_on_every_device() -> Result<()> {
    let (layer, x) = (nn::Dropout(0.75), ones([20_000]));
    assert_eq!(values(&layer.forward(&x)?), values(&x));
    let dropped =
        |device: &Device| Generator::new(5).scope(|| training(|| layer.forward(&x.to(device)?)));
    let cpu = dropped(&Device::cpu())?;
    assert!(values(&cpu).iter().all(|&y| y == 0.0 || y == 4.0));
    for device in &devices() {
        assert_eq!(values(&dropped(device)?), values(&cpu));
    }
    assert_near(&cpu.mean(0)?, &[1.0], 0.05);
    let slope =
        Generator::new(5).scope(|| training(|| grad(&x, |x| layer.forward(x)?.sum_all())))?;
    assert_eq!(values(&slope), values(&cpu));
    assert_eq!(values(&ops::dropout(&x, 1.0)?.max(0)?), [0.0]);
    Ok(())
}

#[test]
fn layer_norm_far_from_zero_and_losses_at_extreme_logits_stay_accurate() -> Result<()> {
    for device in &devices() {
        let x = tensor(&[40000.0, 40001.0, 40002.0, 40003.0], [1, 4]).to(device)?;
        assert_near(
            &nn::LayerNorm::new(4)?.to(device)?.forward(&x)?,
            &[-1.3416, -0.4472, 0.4472, 1.3416],
            1e-3,
        );

        let logits = vector(&[100.0, -100.0, 0.0]).to(device)?;
        let losses = |logits: &Tensor| loss::binary_cross_entropy(logits, &logits.full_like(0)?);
        assert_near(&losses(&logits)?.each(), &[100.0, 0.0, std::f32::consts::LN_2], 1e-5);
        assert_near(&grad(&logits, |logits| losses(logits)?.sum())?, &[1.0, 0.0, 0.5], 1e-6);

        let smooth = [
            Tensor::sigmoid,
            Tensor::log_sigmoid,
            Tensor::softplus,
            Tensor::silu,
            Tensor::mish,
            Tensor::gelu,
            Tensor::gelu_tanh,
            Tensor::selu,
        ];
        for activation in smooth {
            let x = vector(&[-1e4, -200.0, 200.0, 1e4]).to(device)?;
            let (y, slope) = value_and_grad(&x, |x| activation(x)?.sum_all())?;
            assert!(values(&y).iter().chain(&values(&slope)).all(|value| value.is_finite()));
            assert!(values(&activation(&scalar(f32::NAN).to(device)?)?)[0].is_nan());
        }

        let nothing = vector(&[f32::NEG_INFINITY; 2]).to(device)?;
        assert_eq!(values(&nothing.logsumexp(0)?), [f32::NEG_INFINITY]);
        let too_short = |logits: &Tensor| loss::ctc(logits, &[2], &[[1, 1]], 0)?.mean();
        let (loss, slope) = value_and_grad(&ones([1, 2, 2]).to(device)?, too_short)?;
        assert_eq!((values(&loss), values(&slope)), (vec![f32::INFINITY], vec![0.0; 4]));
    }
    Ok(())
}

#[test]
fn sixteen_bit_floats_round_to_even_and_accumulate_in_f32() -> Result<()> {
    let wide = |x: Result<Tensor>| x?.cast(DType::F32)?.to_vec::<f32>();
    for device in &devices() {
        let x = vector(&[2049.0, 2051.0, 65519.0, 65520.0, 257.0, 259.0]).to(device)?;
        assert_eq!(
            wide(x.cast(DType::F16))?,
            [2048.0, 2052.0, 65504.0, f32::INFINITY, 257.0, 259.0]
        );
        assert_eq!(wide(x.cast(DType::BF16)?.slice_by(0, .., 2))?, [2048.0, 65536.0, 256.0]);
        let many = Tensor::ones([70_000], DType::F16)?.to(device)?;
        assert_eq!(wide(many.mean(0))?, [1.0]);
        assert_eq!(wide(many.slice(0, ..4096)?.matmul(&many.slice(0, ..4096)?))?, [4096.0]);
        assert_eq!(wide(many.softmax(0)?.sum(0).and_then(|sum| (sum * 100)?.round()))?, [100.0]);

        let (mut weights, gradient) =
            (vector(&[1.0, 1.0]), vector(&[0.0, 1e-4])).cast_floats(DType::F16)?.to(device)?;
        optim::Adam::new(0.01).step(&mut weights, &gradient)?;
        assert_eq!(weights.dtype(), DType::F16);
        assert_near(&weights.cast(DType::F32)?, &[1.0, 0.99], 3e-4);
    }
    let indices = Tensor::from_vec(vec![2049i64, 16_777_217], [2])?;
    let (weights, indices, mask) =
        (ones([2]), indices.clone(), indices.gt(3000)?).cast_floats(DType::F16)?;
    assert_eq!(
        (weights.dtype(), indices.to_vec::<i64>()?, mask.to_vec()?),
        (DType::F16, vec![2049, 16_777_217], vec![false, true])
    );
    assert!(wide(random::uniform([50_000], DType::BF16)?.max(0))?[0] < 1.0);
    Ok(())
}

/// `-log(1 + 2 exp(-18))` is `-2 exp(-18)` to fifteen digits.
#[test]
fn the_log_of_a_near_certainty_keeps_its_digits() -> Result<()> {
    for device in devices() {
        let logs = vector(&[-18.0, 0.0, -18.0]).to(&device)?.log_softmax(0)?;
        assert_near(&logs.slice(0, 1..2)?, &[-2.0 * (-18f32).exp()], 1e-13);
    }
    Ok(())
}
