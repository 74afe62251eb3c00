//! Autocast, and the loss scale that goes with `f16`.

use std::sync::{Arc, Mutex};

use overdub::context::{Call, Context, Outputs};
use overdub::op::{Convolution, Fused, MatMul, Precision};
use overdub::ops::{self, Attend, Conv};
use overdub::optim::{Adam, Autocast, MixedPrecision};
use overdub::{ErrorKind, nn};

use crate::*;

/// The name and the first input's type of each op.
#[derive(Default)]
struct Types(Mutex<Vec<(String, DType)>>);

impl Context for Types {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let entry = call.inputs().first().map(|x| (call.op().name().to_owned(), x.dtype()));
        self.0.lock().unwrap().extend(entry);
        call.proceed()
    }
}

#[test]
fn autocast_narrows_products_in_both_passes_and_nothing_else() -> Result<()> {
    let model =
        (nn::Conv2d::new(1, 2, 1, Conv::new())?, nn::Linear::new(4, 4)?, nn::LayerNorm::new(4)?);
    let (types, autocast) = (Arc::new(Types::default()), Autocast::new(DType::F16)?);
    let gradients = within(Arc::clone(&types), || {
        grad(&model, |(conv, linear, norm)| {
            within(autocast, || {
                let x = conv.forward(&ones([1, 1, 3, 4]))?;
                let x = norm.forward(&(linear.forward(&x) + &x)?)?;
                ops::attention(&x, &x, &x, None, &Attend::new())?.exp()?.sum_all()
            })
        })
    })?;
    assert!(gradients.tensors()?.values().all(|gradient| gradient.dtype() == DType::F32));
    let types = types.0.lock().unwrap();
    let first = |name: &str| types.iter().find(|(op, _)| op == name).unwrap().1;
    assert_eq!(["conv", "affine", "attention"].map(first), [DType::F16; 3]);
    assert_eq!(["layer_norm", "exp", "sum"].map(first), [DType::F32; 3]);
    let last_product = types.iter().rfind(|(op, _)| op == "matmul").unwrap();
    assert_eq!(last_product.1, DType::F16);
    Ok(())
}

#[test]
fn autocast_leaves_f64_and_disabled_regions_alone() -> Result<()> {
    // `f16` has 11 bits, so it rounds 2049 to 2048.
    let x = tensor(&[2049.0 / 1024.0], [1, 1]);
    let wide = x.cast(DType::F64)?;
    let squares = within(Autocast::new(DType::F16)?, || {
        [x.matmul(&x), Autocast::disabled(|| x.matmul(&x)), wide.matmul(&wide)?.cast(DType::F32)]
            .into_iter()
            .map(|square| square?.item::<f32>())
            .collect::<Result<Vec<_>>>()
    })?;
    let exact = 2049.0 * 2049.0 / 1024.0 / 1024.0;
    assert_eq!(squares, [4.0, exact, exact]);
    assert_eq!(Autocast::new(DType::F32).unwrap_err().kind(), ErrorKind::DType);
    Ok(())
}

#[test]
fn on_a_cpu_bf16_lets_the_products_of_both_passes_round_and_stores_nothing_narrow() -> Result<()> {
    #[derive(Default)]
    struct Products(Mutex<Vec<(Precision, DType)>>);

    impl Context for Products {
        fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
            let op = call.op().downcast_ref().map_or(call.op(), Fused::product);
            let precision = (op.downcast_ref().map(|op: &MatMul| op.precision))
                .or(op.downcast_ref().map(|op: &Convolution| op.precision));
            self.0
                .lock()
                .unwrap()
                .extend(precision.map(|precision| (precision, call.inputs()[0].dtype())));
            call.proceed()
        }
    }

    let model = (nn::Conv2d::new(1, 2, 1, Conv::new())?, nn::Linear::new(4, 4)?);
    let (products, autocast) = (Arc::new(Products::default()), Autocast::new(DType::BF16)?);
    within(Arc::clone(&products), || {
        grad(&model, |(conv, linear)| {
            within(autocast, || linear.forward(&conv.forward(&ones([1, 1, 3, 4]))?)?.sum_all())
        })
    })?;
    // Each layer's result and its weight's gradient, and the gradient between them.
    assert_eq!(*products.0.lock().unwrap(), [(Precision::Bf16, DType::F32); 5]);
    Ok(())
}

/// `slope × weight`, through a product.
fn line(slope: f64) -> impl Fn(&Tensor) -> Result<Tensor> + Copy {
    move |weight| weight.matmul(&weight.full_like(1)?)? * slope
}

#[test]
fn the_scale_keeps_small_gradients_and_a_batch_that_overflows_has_none() -> Result<()> {
    let (mut mixed, weight) = (MixedPrecision::new(DType::F16), tensor(&[1.0], [1, 1]));
    // 2⁻³⁰ is below every `f16`.
    let tiny = line(2f64.powi(-30));
    assert_eq!(values(&mixed.value_and_grad(&weight, tiny)?.1.unwrap()), [2f32.powi(-30)]);
    assert!(mixed.value_and_grad(&weight, line(3.0))?.1.is_none() && mixed.scale()? == 16384.0);
    assert_eq!(values(&mixed.value_and_grad(&weight, line(3.0))?.1.unwrap()), [3.0]);
    assert!((0..30).any(|_| mixed.value_and_grad(&weight, |weight| weight / 0).is_err()));

    let (norm, x) = (nn::BatchNorm::new(1)?, tensor(&[1.0, 3.0], [2, 1]));
    let mut mixed = MixedPrecision::new(DType::BF16);
    training(|| mixed.value_and_grad(&norm, |norm| norm.forward(&x)?.sum_all()))?;
    assert_near(&norm.running_mean.get()?, &[0.2], 1e-7);
    Ok(())
}

#[test]
fn a_step_that_overflows_leaves_the_weights_and_the_bias_corrections_alone() -> Result<()> {
    for device in &devices() {
        let (mut mixed, mut adam) = (MixedPrecision::new(DType::F16), Adam::new(0.25));
        let mut weight = tensor(&[1.0], [1, 1]).to(device)?;
        // 7 × 2¹⁵ and 7 × 2¹⁴ are above every `f16`. Then Adam moves the weight by the rate.
        for expected in [1.0, 1.0, 0.75, 0.5] {
            mixed.step(&mut adam, &mut weight, line(7.0))?;
            assert_near(&weight, &[expected], 1e-5);
        }
        assert_eq!((mixed.scale()?, adam.state()?["steps/"].item::<i64>()?), (8192.0, 2));

        let mut hopeless = || {
            mixed.step(&mut adam, &mut weight, line(f64::NAN))?;
            mixed.scale()
        };
        let error = (0..30).find_map(|_| hopeless().err()).unwrap();
        assert!(error.to_string().contains("isn't finite"), "{error}");
        assert_near(&weight, &[0.5], 1e-5);
        assert_eq!(mixed.scale()?, 2f64.powi(-8));
    }
    Ok(())
}

#[test]
fn the_scale_doubles_after_2000_updates_without_an_overflow() -> Result<()> {
    let (mut mixed, mut adam) = (MixedPrecision::new(DType::F16), Adam::new(0.0));
    let mut weight = tensor(&[1.0], [1, 1]);
    for update in 1..=2000 {
        mixed.step(&mut adam, &mut weight, line(0.5))?;
        assert_eq!(mixed.scale()?, if update < 2000 { 32768.0 } else { 65536.0 });
    }
    Ok(())
}
