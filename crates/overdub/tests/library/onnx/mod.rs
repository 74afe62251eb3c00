//! Importing and exporting ONNX. `tools/onnx_check.py` checks the operators against ONNX's own tests.

mod files;
mod wire;

use overdub::onnx::{Export, Model, Runner, Tensors};
use overdub::ops::{self, Conv};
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

#[test]
fn an_export_takes_any_batch() -> Result<()> {
    let (net, block) = (net()?, nn::TransformerBlock::new(10, 2, 8)?.causal());
    let functions: [&dyn Fn(&Tensor) -> Result<Tensor>; 5] = [
        &|x| net.forward(x),
        &|x| block.forward(&x.reshape([x.size(0)?, 5, 10])?),
        &|x| x - x.mean(0),
        &|x| ops::concat([x, x], 0)?.slice(0, 1..),
        &|x| x.flatten(1) + Tensor::arange(x.size(0)?)?.cast(DType::F32)?.unsqueeze(1)?,
    ];
    for function in functions {
        let model = round_trip(Export::new(), &images(1)?, function)?;
        for batch in [1, 2, 7] {
            let expected = function(&images(batch)?)?;
            let found =
                Runner::new(&model).run(&Tensors::from([("input".into(), images(batch)?)]))?;
            assert_eq!(found["output"].shape(), expected.shape());
            assert_near(&found["output"], &values(&expected), 1e-5);
        }
    }
    Ok(())
}

#[test]
fn what_a_file_cannot_hold_is_refused() -> Result<()> {
    let refusal = |function: fn(&Tensor) -> Result<Tensor>| {
        round_trip(Export::new(), &ones([4]), function).unwrap_err().to_string()
    };
    assert!(refusal(|x| ops::stack(x.unstack(0)?, 0)).contains("other sizes run other ops"));
    assert!(refusal(|x| x * (x.len() as f64).sqrt()).contains("doesn't grow in step"));
    assert!(refusal(|x| x + ones([4])).contains("use `fixed_batch`"));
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
