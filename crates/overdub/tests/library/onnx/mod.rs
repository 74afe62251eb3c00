//! Importing and exporting ONNX. `tools/onnx_check.py` checks the operators against ONNX's own tests.

mod control;
mod files;
mod operators;
mod wire;

use std::path::Path;

use overdub::onnx::{Export, Model, Runner, Tensors};
use overdub::ops::{self, Conv};
use overdub::quantize::Calibration;
use overdub::random::{self, Generator};
use overdub::{nn, optim};

use super::*;

fn net() -> Result<nn::Sequential> {
    Generator::new(1).scope(|| {
        let conv = nn::Conv2d::new(2, 4, 3, Conv::new().stride(2))?;
        let features = nn::Sequential::new().then(conv).then(nn::BatchNorm::new(4)?.relu());
        let net = features.then(nn::Apply(|x| x.flatten(1))).then(nn::Linear::new(16, 3)?);
        training(|| net.forward(&images(4)?)).map(|_| net)
    })
}

fn images(batch: usize) -> Result<Tensor> {
    Generator::new(2).scope(|| random::normal([batch, 2, 5, 5], DType::F32))
}

fn round_trip(
    export: Export,
    example: &Tensor,
    function: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Model> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("m.onnx");
    export.save(&path, example, function).and_then(|()| Model::open(path))
}

/// Leaves a file with its inputs and its expected `output` in the folder that `OVERDUB_EXPORTS` names,
/// if there is one. `tools/onnx_check.py` gives those to ONNX Runtime.
pub(crate) fn keep(name: &str, file: &Path, inputs: &Tensors, expected: &Tensor) -> Result<()> {
    let Some(folder) = std::env::var_os("OVERDUB_EXPORTS") else { return Ok(()) };
    let (path, mut all) = (Path::new(&folder).join(format!("{name}.onnx")), inputs.clone());
    all.insert("output".into(), expected.clone());
    std::fs::copy(file, &path)?;
    overdub::checkpoint::save(path.with_extension("npz"), &all)
}

fn check_free_batch(name: &str, function: impl Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?.into_temp_path();
    Export::new().save(&file, &images(1)?, &function)?;
    let model = Model::open(&file)?;
    for batch in [1, 2, 7] {
        let (inputs, expected) =
            (Tensors::from([("input".into(), images(batch)?)]), function(&images(batch)?)?);
        let found = &Runner::new(&model).run(&inputs)?["output"];
        assert_eq!(found.shape(), expected.shape());
        assert_near(found, &values(&expected), 1e-4);
        keep(name, &file, &inputs, &expected)?;
    }
    Ok(())
}

#[test]
fn a_quantised_model_exports_its_levels() -> Result<()> {
    let small = crate::quantize::Residual::new(0)?.quantized(&images(7)?)?;
    check_free_batch("quantised", |x| small.forward(x))?;
    // Large inputs beside large weights would saturate ONNX Runtime's sums, if the weights were `i8`s.
    // The weights are seeded, since at a rare tie the two runtimes round to neighbouring levels.
    let layers = || Result::<_>::Ok((nn::Linear::new(50, 4)?, nn::Linear::new(4, 2)?));
    let (mut first, last) = Generator::new(0).scope(layers)?;
    first.weight = first.weight.full_like(1)?;
    let wide = nn::Sequential::new().then(first).then(nn::Relu).then(last);
    let (calibration, flat) = (Calibration::new(&wide)?, |x: &Tensor| x.reshape((x.dim(0)?, 50)));
    within(calibration.clone(), || wide.forward(&flat(&images(7)?)?))?;
    let wide = calibration.quantize(&wide)?;
    check_free_batch("quantised_wide", |x| wide.forward(&flat(x)?))?;
    let model = round_trip(Export::new().names_from(&small)?, &images(1)?, |x| small.forward(x))?;
    let plan = Runner::new(&model).plan(&Tensors::from([("input".into(), images(2)?)]))?;
    assert_eq!(plan.graph().to_string().matches("integer_").count(), 3);
    Ok(())
}

#[test]
fn an_export_takes_any_batch() -> Result<()> {
    let (net, block) = (net()?, nn::TransformerBlock::new(10, 2, 8)?.causal());
    let lstm = nn::Lstm::new(10, 3, nn::Recurrent::new().bidirectional())?;
    let tokens = |x: &Tensor| x.reshape((x.dim(0)?, 5, 10));
    check_free_batch("free_cnn", |x| net.forward(x))?;
    check_free_batch("free_transformer", |x| block.forward(&tokens(x)?))?;
    check_free_batch("free_lstm", |x| lstm.forward(&tokens(x)?))?;
    check_free_batch("free_gradient", |x| grad(x, |x| net.forward(x)?.square()?.mean(..)))?;
    check_free_batch("free_mean", |x| x - x.mean(0))?;
    check_free_batch("free_slice", |x| ops::concat([x, x], 0)?.slice(0, 1..))?;
    check_free_batch("free_range", |x| {
        x.flatten(1) + Tensor::arange(x.dim(0)?)?.cast(DType::F32)?.unsqueeze(1)?
    })
}

#[test]
fn an_export_keeps_a_length_free_and_recurrent_layers_whole() -> Result<()> {
    let options = nn::Recurrent::new().layers(2).bidirectional();
    let layers: [(&str, Box<dyn Layer>); 4] = Generator::new(3).scope(|| {
        Result::<_>::Ok([
            ("LSTM", Box::new(nn::Lstm::new(4, 3, options)?) as _),
            ("GRU", Box::new(nn::Gru::new(4, 3, options)?) as _),
            ("RNN", Box::new(nn::Rnn::new(4, 3, options)?.relu()) as _),
            ("Softmax", Box::new(nn::TransformerBlock::new(4, 2, 8)?.causal()) as _),
        ])
    })?;
    for (op_type, layer) in layers {
        let file = tempfile::NamedTempFile::new()?.into_temp_path();
        Export::new()
            .free_axis("input", 1, "length")
            .save(&file, &ones([2, 3, 4]), |x| layer.forward(x))?;
        assert!(
            std::fs::read(&file)?.windows(op_type.len()).any(|bytes| bytes == op_type.as_bytes())
        );
        let model = Model::open(&file)?;
        assert_eq!(model.inputs()[0].to_string(), "`input`, f32[batch, length, 4]");
        let runner = Runner::new(&model);
        for shape in [[3, 2, 4], [1, 1, 4], [2, 9, 4]] {
            let x = Generator::new(4).scope(|| random::normal(shape, DType::F32))?;
            let (expected, inputs) = (layer.forward(&x)?, Tensors::from([("input".into(), x)]));
            assert_near(&runner.run(&inputs)?["output"], &values(&expected), 1e-4);
            keep(&format!("length_{op_type}"), &file, &inputs, &expected)?;
        }
        assert_eq!(runner.compilations(), 1, "{op_type}");
    }
    let error =
        round_trip(Export::new().free_axis("tokens", 1, "length"), &ones([1, 2]), Tensor::exp);
    assert!(error.unwrap_err().to_string().contains("no input `tokens` has an axis 1"));
    Ok(())
}

#[cfg(feature = "vision")]
#[test]
fn a_resnet_exports() -> Result<()> {
    let net = Generator::new(0).scope(|| overdub::vision::networks::ResNet::resnet18(10))?;
    check_free_batch("free_resnet", |x| {
        net.forward(&ops::resize(&x.repeat(1, 2)?.slice(1, ..3)?, 64, ops::Resize::linear())?)
    })
}

#[test]
fn what_a_file_cannot_hold_is_refused() -> Result<()> {
    let refusal = |function: fn(&Tensor) -> Result<Tensor>| {
        round_trip(Export::new(), &ones([4]), function).unwrap_err().to_string()
    };
    assert!(refusal(|x| ops::stack(x.unstack(0)?, 0)).contains("`batch` can't be left free"));
    assert!(refusal(|x| x * (x.len() as f64).sqrt()).contains(&format!("at {}", file!())));
    assert!(refusal(|x| x + ones([4])).contains("as `fixed_batch` does"));
    let apart = refusal(|x| if x.dim(0)? == 1 { x.exp() } else { x.sin() });
    assert!(apart.contains("depend on a comparison of a free size"), "{apart}");
    assert!(refusal(|x| ops::dropout(x, 0.5)).contains("the effect next_key"));
    assert_eq!(
        values(
            &round_trip(Export::new().fixed_batch(), &ones([4]), |x| x + ones([4]))?
                .forward(&ones([4]))?
        ),
        [2.0; 4]
    );
    Ok(())
}

#[test]
fn an_imported_model_moves_casts_and_trains_as_the_original_does() -> Result<()> {
    let (mut net, x) = (net()?, images(3)?);
    let mut model = round_trip(Export::new().names_from(&net)?, &x, |x| net.forward(x))?;
    let names = ["0.bias", "0.weight", "1.bias", "1.weight", "3.bias", "3.weight"];
    assert!(model.tensors()?.keys().eq(names));

    let (moved, far) = (model.clone(), x.clone()).to(&toy_backend::device())?;
    assert_near(&moved.forward(&far)?, &values(&net.forward(&x)?), 1e-5);
    let wide = model.cast_floats(DType::F64)?.forward(&x.cast(DType::F64)?)?;
    assert_near(&wide.cast(DType::F32)?, &values(&net.forward(&x)?), 1e-5);

    fn fit<M: Layer + Adapt>(model: &mut M, x: &Tensor) -> Result<f32> {
        let (labels, mut sgd) = (Tensor::from_vec(vec![2i64, 0, 1], [3])?, optim::Sgd::new(0.1));
        let loss = |model: &M| ops::cross_entropy(&model.forward(x)?, &labels);
        for _ in 0..30 {
            let gradients = grad(model, loss)?;
            sgd.step(model, &gradients)?;
        }
        loss(model)?.item()
    }
    let (ours, theirs) = (fit(&mut model, &x)?, fit(&mut net, &x)?);
    assert!(ours < 0.1 && (ours - theirs).abs() < 1e-4, "{ours} and {theirs}");
    // Its settings stay readable even where its weights are a graph's inputs.
    let compiled = overdub::compile(|(model, x): &(Model, Tensor)| model.forward(x));
    assert_near(&compiled.call(&(model, x.clone()))?, &values(&net.forward(&x)?), 1e-3);
    Ok(())
}
