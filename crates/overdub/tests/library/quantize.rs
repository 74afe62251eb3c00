//! Narrow weights, and models whose products run in integers.

use overdub::ops::{self, Conv};
use overdub::quantize::{self, Calibration, Quantized};
use overdub::random::{self, Generator};
use overdub::{ErrorKind, Narrow, checkpoint, nn, op};

use super::*;

fn noise(seed: u64, shape: &[usize]) -> Tensor {
    Generator::new(seed).scope(|| random::normal(shape, DType::F32)).unwrap()
}

/// ‖x − reference‖ / ‖reference‖.
fn error(x: &Tensor, reference: &Tensor) -> f32 {
    let (x, reference) = (values(x), values(reference));
    let squares: f32 = x.iter().zip(&reference).map(|(x, y)| (x - y).powi(2)).sum();
    (squares / reference.iter().map(|y| y * y).sum::<f32>()).sqrt()
}

#[test]
fn a_narrow_tensor_acts_as_the_values_that_it_was_rounded_to() -> Result<()> {
    let formats =
        [(Narrow::F16, 3e-4), (Narrow::BF16, 2.5e-3), (Narrow::Int8, 8e-3), (Narrow::Int4, 0.11)];
    for ((format, allowed), width) in
        formats.into_iter().flat_map(|format| [(format, 128), (format, 75)])
    {
        let original = noise(0, &[36, width]);
        let narrow = original.narrowed(format)?;
        let plain = tensor(&values(&narrow), [36, width]);
        assert!((allowed / 10.0..allowed).contains(&error(&plain, &original)), "{format:?}");

        let rows = Tensor::from_vec(vec![35i64, 0, 7, 7], [2, 2])?;
        type Use<'a> = &'a (dyn Fn(&Tensor) -> Result<Tensor> + Sync);
        let uses: [Use<'_>; _] = [
            &|w| ops::linear(&noise(1, &[1, width]), w, None),
            &|w| ops::linear(&noise(1, &[2, 9, width]), w, Some(&noise(2, &[36])))?.gelu(),
            &|w| noise(1, &[3, 36]).matmul(w),
            &|w| w.matmul(&noise(1, &[width, 2])),
            &|w| w.index_select(0, &rows),
            &|w| ops::linear(&noise(1, &[2, 50]), &w.slice(0, 3..20)?.slice(1, 11..61)?, None),
            &|w| ops::conv(&noise(1, &[1, width, 5]), &w.unsqueeze(2)?, &Conv::new()),
            &|w| (w * 2)?.transpose(0, 1)?.softmax(1),
            &|w| grad(&noise(1, &[4, width]), |x| ops::linear(x, w, None)?.square()?.sum_all()),
            &|w| grad(w, |w| w.square()?.sum_all()),
        ];
        for (index, function) in uses.into_iter().enumerate() {
            assert!(
                error(&function(&narrow)?, &function(&plain)?) < 1e-5,
                "{format:?} in use {index}"
            );
        }
        for device in devices() {
            assert_eq!(values(&narrow.to(&device)?), values(&plain));
        }
    }
    Ok(())
}

#[test]
fn narrowing_refuses_what_it_would_spoil() {
    let kind = |x: Tensor, format| x.narrowed(format).unwrap_err().kind();
    assert_eq!(kind(vector(&[1e5]), Narrow::F16), ErrorKind::Invalid);
    assert_eq!(kind(vector(&[f32::NAN, 1.0]), Narrow::Int8), ErrorKind::Invalid);
    assert_eq!(kind(Tensor::arange(4).unwrap(), Narrow::Int4), ErrorKind::DType);
    assert!(grad(&ones([2, 2]), |w| w.narrowed(Narrow::F16)?.sum_all()).is_err());
}

#[test]
fn a_model_with_narrow_weights_runs_compiles_saves_and_trains() -> Result<()> {
    let net = Generator::new(1).scope(|| -> Result<_> {
        Ok(nn::Sequential::new()
            .then(nn::Embedding::new(50, 64)?)
            .then(nn::TransformerBlock::new(64, 2, 128)?))
    })?;
    let (tokens, mut small) =
        (Tensor::from_vec(vec![3i64, 49, 0], [1, 3])?, quantize::weights(&net, Narrow::Int8)?);
    let y = small.forward(&tokens)?;
    assert!((1e-4..2e-2).contains(&error(&y, &net.forward(&tokens)?)));
    assert!(error(&overdub::compile(|x| small.forward(x)).call(&tokens)?, &y) < 1e-5);

    let file = tempfile::tempdir()?;
    checkpoint::save(file.path().join("m.safetensors"), &small)?;
    let loaded = checkpoint::load(file.path().join("m.safetensors"), &net)?;
    assert!(error(&loaded.forward(&tokens)?, &y) < 1e-5);

    let gradients = grad(&small, |net| net.forward(&tokens)?.sin()?.sum_all())?;
    let (mut plain, sgd) = (loaded, || overdub::optim::Sgd::new(0.01));
    sgd().step(&mut small, &gradients)?;
    sgd().step(&mut plain, &gradients)?;
    assert!(error(&small.forward(&tokens)?, &plain.forward(&tokens)?) < 1e-5);
    Ok(())
}

#[derive(Clone, Adapt)]
pub(crate) struct Residual {
    stem: nn::Conv2d,
    inner: nn::Conv2d,
    norm: nn::BatchNorm,
    head: nn::Linear,
}

impl Residual {
    pub(crate) fn new(seed: u64) -> Result<Self> {
        let conv = |inputs| nn::Conv2d::new(inputs, 16, 3, Conv::new().padding(1));
        let net = Generator::new(seed).scope(|| -> Result<_> {
            let norm = nn::BatchNorm::new(16)?;
            Ok(Self { stem: conv(2)?, inner: conv(16)?, norm, head: nn::Linear::new(16, 20)? })
        })?;
        training(|| net.forward(&noise(seed, &[4, 2, 5, 5]))).map(|_| net)
    }

    pub(crate) fn quantized(&self, images: &Tensor) -> Result<Quantized<Self>> {
        let calibration = Calibration::new(self)?;
        within(calibration.clone(), || self.forward(images))?;
        calibration.quantize(self)
    }
}

impl Layer for Residual {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.stem.forward(x)?.relu()?;
        let x = (self.norm.forward(&self.inner.forward(&x)?) + x)?.relu()?;
        self.head.forward(&x.mean([2, 3])?)
    }
}

#[test]
fn a_calibrated_model_stays_near_its_floats_and_compiles_to_integer_products() -> Result<()> {
    let (net, images) = (Residual::new(0)?, noise(5, &[30, 2, 5, 5]));
    let small = net.quantized(&images)?;
    assert_eq!(Vec::from_iter(small.layers()), ["head.weight", "inner.weight", "stem.weight"]);
    let y = small.forward(&images)?;
    assert!((1e-4..1e-2).contains(&error(&y, &net.forward(&images)?)));

    let compiled = overdub::compile(|x| small.forward(x));
    for batch in [30, 1] {
        assert!(error(&compiled.call(&images.slice(0, ..batch)?)?, &y.slice(0, ..batch)?) < 1e-3);
    }
    let plan = compiled.plan(&images)?;
    let names = plan.graph().nodes().map(|node| node.op().name().to_owned());
    let products =
        Vec::from_iter(names.filter(|name| name.contains("conv") || name.contains("matmul")));
    assert_eq!(products, ["integer_conv", "integer_conv", "integer_matmul"]);
    for device in devices() {
        let (small, images) = (small.clone(), images.clone()).to(&device)?;
        assert!(error(&overdub::compile(|x| small.forward(x)).call(&images)?, &y) < 1e-3);
    }

    let file = tempfile::tempdir()?;
    checkpoint::save(file.path().join("m.safetensors"), &small)?;
    let blank = Residual::new(1)?.quantized(&ones([1, 2, 5, 5]))?;
    assert_eq!(
        values(&checkpoint::load(file.path().join("m.safetensors"), &blank)?.forward(&images)?),
        values(&y)
    );
    Ok(())
}

#[test]
fn a_quantised_layer_computes_what_its_levels_say() -> Result<()> {
    let mut layer = nn::Linear::new(2, 1)?;
    (layer.weight, layer.bias) = (tensor(&[1.27, -0.504], [1, 2]), Some(vector(&[0.5])));
    let calibration = Calibration::new(&layer)?;
    within(calibration.clone(), || layer.forward(&tensor(&[-5.5, 20.0], [1, 2])))?;
    // The weights go in steps of 0.01, and the inputs in steps of 0.1, up to 20.
    let (small, x) = (calibration.quantize(&layer)?, tensor(&[0.26, 99.0], [1, 2]));
    for y in [small.forward(&x)?, overdub::compile(|x| small.forward(x)).call(&x)?] {
        assert_near(&y, &[0.3 * 1.27 - 20.0 * 0.5 + 0.5], 1e-5);
    }
    Ok(())
}

#[test]
fn a_nan_is_refused_with_one_scale_or_with_many() {
    let (x, zero) = (vector(&[1.0, f32::NAN]), Tensor::from_vec(vec![0u8], []).unwrap());
    for scale in [vector(&[0.5]), vector(&[0.5, 0.25])] {
        let refusal = op::apply(&op::Quantize, &[&x, &scale, &zero]).map(drop).unwrap_err();
        assert!(refusal.to_string().contains("a NaN can't be quantised"), "{refusal}");
    }
}

#[test]
fn a_quantised_model_hides_no_nan_and_gives_no_false_gradient() -> Result<()> {
    let images = noise(5, &[3, 2, 5, 5]);
    let small = Residual::new(0)?.quantized(&images)?;
    let mut spoilt = values(&images);
    spoilt[77] = f32::NAN;
    let spoilt = Tensor::from_vec(spoilt, images.shape())?;
    for y in [small.forward(&spoilt), overdub::compile(|x| small.forward(x)).call(&spoilt)] {
        assert!(y.unwrap_err().to_string().contains("a NaN can't be quantised"));
    }
    for device in devices().into_iter().filter(|device| *device != Device::cpu()) {
        let (small, spoilt) = (small.clone(), spoilt.clone()).to(&device)?;
        let y = small.forward(&spoilt)?.sum(1)?;
        assert_eq!(Vec::from_iter(values(&y).iter().map(|y| y.is_nan())), [false, true, false]);
    }
    let refusals = [
        grad(&images, |x| small.forward(x)?.sum_all()).map(drop),
        grad(&small, |small| small.forward(&images)?.sum_all()).map(drop),
        overdub::jvp(&images, &images, |x| small.forward(x)).map(drop),
    ];
    for refusal in refusals {
        assert!(refusal.unwrap_err().to_string().contains("no gradient passes"));
    }
    Ok(())
}

#[test]
fn quantising_divides_by_the_scale() -> Result<()> {
    // -2.5 / scale is just above -127.5, but -2.5 times the scale's reciprocal is that tie.
    let (x, scale) = (vector(&[-2.5; 37]), tensor(&[5.0 / 255.0], []));
    let zero = Tensor::full([], 153, DType::U8)?;
    let levels = overdub::op::apply(&overdub::op::Quantize, &[&x, &scale, &zero])?.one()?;
    assert_eq!(levels.to_vec::<u8>()?, [26; 37]);
    Ok(())
}

#[test]
fn a_calibration_that_cannot_be_right_is_refused() -> Result<()> {
    let (net, images) = (Residual::new(0)?, ones([1, 2, 5, 5]));
    let calibration = Calibration::new(&net)?;
    let message = |result: Result<Quantized<Residual>>| result.map(drop).unwrap_err().to_string();
    assert!(message(calibration.quantize(&net)).contains("has been calibrated"));
    within(calibration.clone(), || net.forward(&images))?;
    assert!(message(calibration.quantize(&Residual::new(1)?)).contains("has changed"));
    assert!(message(net.quantized(&(images / 0)?)).contains("isn't finite"));
    assert_eq!(
        Calibration::new(&net.cast_floats(DType::F16)?).unwrap_err().kind(),
        ErrorKind::DType
    );
    Ok(())
}
