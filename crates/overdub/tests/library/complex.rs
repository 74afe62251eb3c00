//! Complex tensors as values, as parameters and in files. Their maths is in `oracle/signals.rs`.

use std::f32::consts::{FRAC_PI_2, PI};

use overdub::contexts::{convexity, debug, intervals, rounding};
use overdub::op::{self, Op, Outputs, Spec};
use overdub::random::{self, Generator};
use overdub::{Complex, ErrorKind, State, checkpoint, ops, optim};

use super::*;

fn complex(pairs: &[[f32; 2]]) -> Tensor {
    let numbers = Vec::from_iter(pairs.iter().map(|&[re, im]| Complex::new(re, im)));
    Tensor::from_vec(numbers, [pairs.len()]).unwrap()
}

fn pairs(z: &Tensor) -> Vec<[f32; 2]> {
    z.to_vec::<Complex<f32>>().unwrap().iter().map(|z| [z.re, z.im]).collect()
}

#[test]
fn elements_go_in_and_come_out_on_every_device() -> Result<()> {
    // The long one keeps its vector's memory.
    for len in [6, 6000] {
        let numbers = Vec::from_iter((0..len).map(|i| Complex::new(i as f64, -0.5 * i as f64)));
        for device in devices() {
            let z = Tensor::from_vec(numbers.clone(), [2, len / 2])?.to(&device)?;
            assert_eq!(z.to_vec::<Complex<f64>>()?, numbers);
            let column = z.transpose(0, 1)?.at(0, 1)?;
            assert_eq!(column.to_vec::<Complex<f64>>()?, [numbers[1], numbers[len / 2 + 1]]);
            let copy = Tensor::from_bytes(&column.to_bytes()?, DType::C128, [2])?;
            assert_eq!(pairs(&copy.cast(DType::C64)?)[0], [1.0, -0.5]);
        }
    }
    let z = complex(&[[1.0, -2.0], [0.5, 10.0]]);
    assert_eq!(format!("{z:.1}"), "[ 1.0-2.0i, 0.5+10.0i] c64[2]");
    assert!(z.to_vec::<f32>().is_err());
    Ok(())
}

#[test]
fn the_two_views_copy_only_pairs_that_are_apart_or_misaligned() -> Result<()> {
    let x = vector(&[0.0, 1.0, 2.0, 3.0, 4.0]);
    let aligned = x.slice(0, ..4)?.reshape([2, 2])?;
    assert!(aligned.view_as_complex()?.view_as_real()?.storage().is(x.storage()));
    assert_eq!(pairs(&aligned.transpose(0, 1)?.view_as_complex()?), [[0.0, 2.0], [1.0, 3.0]]);
    let shifted = x.slice(0, 1..)?.reshape([2, 2])?;
    assert_eq!(pairs(&shifted.view_as_complex()?), [[1.0, 2.0], [3.0, 4.0]]);
    assert!(pairs(&ones([0, 2]).view_as_complex()?.exp()?).is_empty());
    Ok(())
}

#[test]
fn what_has_no_meaning_is_refused_by_name() {
    #[derive(Clone, Debug)]
    struct Stranger;

    impl Op for Stranger {
        fn name(&self) -> &str {
            "stranger"
        }

        fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
            Ok(Spec::like(inputs[0]).into())
        }

        fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
            Ok(Some(inputs[0].square()?.into()))
        }
    }

    let z = complex(&[[1.0, 2.0], [3.0, 4.0]]);
    let image = z.reshape([1, 1, 1, 2]).unwrap();
    let refused = [
        ("lt", z.lt(&z)),
        ("maximum", z.maximum(0)),
        ("max", z.max(0)),
        ("argmax", z.argmax(0)),
        ("argsort", z.argsort(0, false)),
        ("clamp", z.clamp(0, 1)),
        ("relu", z.relu()),
        ("floor", z.floor()),
        ("erf", z.erf()),
        ("rem", z.fmod(2)),
        ("softmax", z.softmax(0)),
        ("cast", z.cast(DType::F32)),
        ("conv", ops::conv(&image, &image, &ops::Conv::new())),
        ("rfft", overdub::fft::rfft(&z, 0)),
        ("grad", grad(&z, |z| z.sum_all())),
        ("jacobian", overdub::jacobian(&z, |z| z.square())),
        ("stranger", op::apply(&Stranger, &[&z]).and_then(Outputs::one)),
        ("mul", &z * ones([2])),
        ("full", ones([2]) * Complex::new(0.0, 1.0)),
    ];
    for (name, outcome) in refused {
        let error = outcome.expect_err(name);
        assert!(error.kind() == ErrorKind::DType && error.to_string().starts_with(name), "{error}");
    }
}

#[test]
fn extreme_magnitudes_and_branch_cuts_follow_c() -> Result<()> {
    let z = complex(&[[3e30, 4e30], [3e-30, -4e-30]]);
    assert_near(&(z.abs()? / vector(&[1e30, 1e-30]))?, &[5.0, 5.0], 1e-5);
    assert_near(&(&z / z.conj())?.view_as_real()?, &[-0.28, 0.96, -0.28, -0.96], 1e-6);
    assert_near(&complex(&[[200.0, 1.0]]).tanh()?.view_as_real()?, &[1.0, 0.0], 1e-6);
    let tiny = complex(&[[1e-10, 2e-10]]);
    for y in [tiny.log1p()?, tiny.expm1()?] {
        assert_near(&(y.view_as_real()? * 1e10)?, &[1.0, 2.0], 1e-5);
    }
    let cut = complex(&[[-4.0, 0.0], [-4.0, -0.0], [0.0, 0.0], [0.0, 1.0]]);
    assert_eq!(pairs(&cut.sqrt()?)[..3], [[0.0, 2.0], [0.0, -2.0], [0.0, 0.0]]);
    assert_near(&cut.angle()?, &[PI, -PI, 0.0, FRAC_PI_2], 1e-6);
    let zero = complex(&[[0.0, 0.0]]);
    assert_eq!(pairs(&zero.pow(0)?), [[1.0, 0.0]]);
    assert_eq!(pairs(&grad(&zero, |z| (z.abs()? + z.angle())?.sum_all())?), [[0.0, 0.0]]);
    Ok(())
}

#[test]
fn a_gradient_is_the_direction_of_steepest_ascent() -> Result<()> {
    let z = complex(&[[3.0, 4.0]]);
    // The real part of z² is a² - b².
    assert_eq!(pairs(&grad(&z, |z| z.square()?.real()?.sum_all())?), [[6.0, -8.0]]);
    let (_, tangent) = jvp(&z, &complex(&[[0.0, 1.0]]), |z| z.square())?;
    assert_eq!(pairs(&tangent), [[-8.0, 6.0]]);
    Ok(())
}

#[test]
fn random_normals_have_a_variance_of_one_in_all() -> Result<()> {
    let z = Generator::new(3).scope(|| random::normal([20_000], DType::C64))?;
    assert_near(&z.view_as_real()?.var(0, 1)?, &[0.5, 0.5], 0.02);
    assert_near(&z.square()?.mean(0)?.abs()?, &[0.0], 0.03);
    Ok(())
}

/// The second parameter is unused, so not even weight decay may move it.
#[test]
fn an_optimiser_treats_a_parameter_as_pairs_of_reals() -> Result<()> {
    let loss = |z: &Tensor| (z.square()? - Complex::new(1.0, 2.0))?.abs()?.sum_all();
    let adam = || optim::AdamW::new(0.1).weight_decay(0.1).clip_norm(1.0);
    let start = complex(&[[1.0, -2.0], [0.5, 0.25]]);
    let (mut reals, mut optimizer) = (start.view_as_real()?, adam());
    for _ in 0..3 {
        let gradient = grad(&reals, |x| loss(&x.view_as_complex()?))?;
        optimizer.step(&mut reals, &gradient)?;
    }
    let step = |(model, optimizer): &mut ((Tensor, Tensor), optim::AdamW), (): &()| {
        let gradients = grad(model, |model| loss(&model.0))?;
        optimizer.step(model, &gradients)
    };
    for device in devices() {
        let fresh = || ((start.clone(), start.clone()), adam()).to(&device);
        let (mut eager, mut compiled) = (fresh()?, fresh()?);
        let compiled_step = overdub::compile_mut(step);
        for _ in 0..3 {
            step(&mut eager, &())?;
            compiled_step.call(&mut compiled, &())?;
        }
        for ((used, unused), _) in [eager, compiled] {
            assert_near(&used.view_as_real()?, &values(&reals), 1e-5);
            assert_eq!(pairs(&unused), pairs(&start));
        }
    }
    Ok(())
}

#[test]
fn lbfgs_finds_a_complex_root() -> Result<()> {
    let mut z = complex(&[[1.0, 1.0]]);
    optim::Lbfgs::new()
        .step(&mut z, |z| (z.square()? - Complex::new(3.0, 4.0))?.abs()?.square()?.sum_all())?;
    assert_near(&z.view_as_real()?, &[2.0, 1.0], 1e-3);
    Ok(())
}

#[test]
fn compiled_loops_and_running_state_hold_complex_tensors() -> Result<()> {
    let total = State::new(complex(&[[0.0, 0.0]]));
    let product = |z: &Tensor| {
        let multiply = |product: &Tensor, z: &Tensor| Ok(((product * z)?, ()));
        Ok(overdub::scan(&z.at(0, 0)?.full_like(1)?, z, multiply)?.0)
    };
    let compiled = overdub::compile(|z: &Tensor| {
        total.set(&(total.get()? + product(z))?)?;
        grad(z, |z| product(z)?.real())
    });
    // The gradient is the conjugate of the other factors' product.
    assert_eq!(
        pairs(&compiled.call(&complex(&[[1.0, 2.0], [3.0, 4.0]]))?),
        [[3.0, -4.0], [1.0, -2.0]]
    );
    compiled.call(&complex(&[[0.0, 1.0]; 3]))?;
    assert_eq!(pairs(&total.get()?), [[-5.0, 9.0]]);
    Ok(())
}

#[test]
fn files_keep_complex_tensors() -> Result<()> {
    let (folder, z) = (tempfile::tempdir()?, complex(&[[1.0, -2.0], [0.5, 0.25]]));
    let wide = z.cast_floats(DType::F64)?;
    for (name, saved) in [("z.safetensors", &z), ("z.npy", &z), ("z.npz", &wide)] {
        let path = folder.path().join(name);
        checkpoint::save(&path, saved)?;
        assert_eq!(checkpoint::load(&path, &wide.full_like(0)?)?.to_bytes()?, wide.to_bytes()?);
        assert!(checkpoint::load(&path, &ones([2]).cast(DType::F64)?).is_err());
    }
    let error = checkpoint::save(folder.path().join("wide.safetensors"), &wide).unwrap_err();
    assert!(error.to_string().contains("safetensors has no c128"), "{error}");

    // PyTorch stores a view of the numbers, and a flag that says that they are conjugated.
    let written = checkpoint::Reader::open(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/conjugate.pt"
    ))?;
    assert_eq!(pairs(&written.tensors()?["z"]), pairs(&z.conj()?));

    let header = "{'descr': '>c8', 'fortran_order': False, 'shape': (1,), }\n";
    let parts = [1.5f32, -2.0].map(f32::to_be_bytes).concat();
    let bytes = [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), &parts];
    let path = folder.path().join("big_endian.npy");
    std::fs::write(&path, bytes.concat())?;
    assert_eq!(pairs(&checkpoint::load(&path, &z.slice(0, ..1)?)?), [[1.5, -2.0]]);
    Ok(())
}

#[cfg(feature = "onnx")]
#[test]
fn an_export_has_complex_inputs_and_results_as_pairs() -> Result<()> {
    use overdub::onnx::{Export, Model, Tensors};

    let (file, weight) = (tempfile::NamedTempFile::new()?.into_temp_path(), complex(&[[0.0, 2.0]]));
    Export::new().save(&file, &complex(&[[1.0, 1.0]; 2]), |z| z * &weight)?;
    let given = Tensors::from([("input".to_owned(), tensor(&[3.0, 4.0], [1, 2]))]);
    assert_eq!(values(&Model::open(&file)?.run(&given)?["output"]), [-8.0, 6.0]);
    Ok(())
}

#[test]
fn contexts_see_through_complex_arithmetic_or_refuse_it() -> Result<()> {
    let (z, x) = (complex(&[[3.0, 4.0]]), tensor(&[3.0, 4.0], [1, 2]));
    let function = |z: &Tensor| (z.square()? + z)?.view_as_real();
    assert_eq!(values(&within(debug::CheckFinite::new(), || function(&z))?), [-4.0, 28.0]);
    let error = within(debug::CheckFinite::new(), || (&z * 1e38)?.abs()).unwrap_err();
    assert!(error.to_string().contains("infinit"), "{error}");
    within(debug::CrossCheck::with_dtype(DType::F64), || function(&z))?;
    assert_near(&within(rounding::Rounding::new(12), || function(&z))?, &[-4.0, 28.0], 0.1);
    let digits = rounding::Rounding::new(12).digits(4, || (&z * 0.3)?.square())?;
    assert!(pairs(&digits)[0].iter().all(|digits| (1.0..6.0).contains(digits)), "{digits}");

    let (low, high) = intervals::around(&x, 0.01, |x| function(&x.view_as_complex()?))?;
    assert_near(&low, &[-4.15, 27.85], 0.01);
    assert_near(&high, &[-3.85, 28.15], 0.01);
    let refused = [
        intervals::around(&z, 0.01, function).unwrap_err(),
        convexity::analyze(&z, convexity::Sign::Unknown, function).unwrap_err(),
    ];
    assert!(refused.iter().all(|error| error.to_string().contains("can't be complex")));
    let error = intervals::around(&x, 0.01, |x| overdub::fft::rfft(x, -1)?.real()).unwrap_err();
    assert!(error.to_string().contains("`rfft` of these inputs has no rule"), "{error}");
    Ok(())
}
