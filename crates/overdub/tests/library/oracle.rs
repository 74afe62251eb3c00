//! Every op against PyTorch's values, gradients and second derivatives, from `tools/oracle.py`.

use std::collections::{BTreeMap, BTreeSet};

use overdub::checkpoint::{self, Reader};
use overdub::ops::{self, Conv, Pool};
use overdub::optim::rules::Rule;
use overdub::optim::{Adam, OneCycle, Optimizer, Sgd};
use overdub::prelude::*;
use overdub::{State, nn};

type Function = fn(&[Tensor]) -> Result<Tensor>;

#[rustfmt::skip]
const CASES: &[(&str, Function)] = &[
    ("neg neg_i32", |x| -&x[0]),
    ("abs abs_i32", |x| x[0].abs()),
    ("sign sign_i32", |x| x[0].sign()),
    ("relu relu_i32", |x| x[0].relu()),
    ("exp", |x| x[0].exp()),
    ("sin", |x| x[0].sin()),
    ("cos", |x| x[0].cos()),
    ("tanh", |x| x[0].tanh()),
    ("erf", |x| x[0].erf()),
    ("floor", |x| x[0].floor()),
    ("log", |x| x[0].log()),
    ("sqrt", |x| x[0].sqrt()),
    ("add add_i64", |x| &x[0] + &x[1]),
    ("sub sub_i64", |x| &x[0] - &x[1]),
    ("mul mul_i64", |x| &x[0] * &x[1]),
    ("maximum maximum_i64", |x| x[0].maximum(&x[1])),
    ("minimum minimum_i64", |x| x[0].minimum(&x[1])),
    ("eq eq_i64", |x| x[0].eq(&x[1])),
    ("ne ne_i64", |x| x[0].ne(&x[1])),
    ("lt lt_i64", |x| x[0].lt(&x[1])),
    ("le le_i64", |x| x[0].le(&x[1])),
    ("gt gt_i64", |x| x[0].gt(&x[1])),
    ("ge ge_i64", |x| x[0].ge(&x[1])),
    ("div", |x| &x[0] / &x[1]),
    ("pow", |x| x[0].pow(&x[1])),
    ("pow_scalar", |x| x[0].pow(3)),
    ("scalars", |x| ((2.0 - &x[0])? * 3)? + 1.5 / &x[0]),
    ("select", |x| x[0].select(&x[1], &x[2])),
    ("cast_to_i32", |x| (&x[0] * 3)?.cast(DType::I32)),
    ("cast_to_bool", |x| x[0].cast(DType::Bool)),
    ("cast_from_u8", |x| x[0].cast(x[1].dtype())? * x[1].cast(DType::F64)?.cast(x[1].dtype())),
    ("reshape", |x| x[0].permute([2, 0, 1])?.reshape([6, 4])),
    ("flatten", |x| x[0].unsqueeze(-1)?.transpose(0, 2)?.flatten(1)),
    ("squeeze", |x| x[0].squeeze(1)),
    ("broadcast_to", |x| x[0].broadcast_to([2, 3, 4])),
    ("slice", |x| x[0].slice(0, 1..)?.slice_by(2, 1..6, 2)),
    ("flip", |x| x[0].flip([0, 2])),
    ("stop_gradient", |x| &x[0] * x[0].stop_gradient()),
    ("gather", |x| x[0].gather(1, &x[1])),
    ("index_select", |x| x[0].index_select(1, &x[1])),
    ("scatter", |x| x[0].scatter(1, &x[1], 4)),
    ("sum", |x| x[0].sum([0, 2])),
    ("sum_bool", |x| x[0].sum_all()),
    ("mean", |x| x[0].mean(Keep(-1))),
    ("prod", |x| x[0].prod(1)),
    ("max", |x| x[0].max([1, 2])),
    ("min", |x| x[0].min(0)),
    ("norm", |x| x[0].norm(1)),
    ("argmax", |x| x[0].argmax(1)),
    ("argmin", |x| x[0].argmin(-1)),
    ("softmax", |x| x[0].softmax(1)),
    ("log_softmax", |x| x[0].log_softmax(-1)),
    ("cross_entropy cross_entropy_pixels", |x| ops::cross_entropy(&x[0], &x[1])),
    ("matmul matmul_batched matmul_tall matmul_row matmul_column matmul_dot", |x| x[0].matmul(&x[1])),
    ("linear", |x| ops::linear(&x[0], &x[1], Some(&x[2]))),
    ("conv1d", |x| ops::conv(&x[0], &x[1], &Conv::new().stride(3).padding(2).dilation(2))),
    ("conv2d", |x| ops::conv_with_bias(&x[0], &x[1], Some(&x[2]), &Conv::new().padding(1))),
    ("conv2d_grouped", |x| ops::conv(&x[0], &x[1], &Conv::new().stride([2, 1]).padding([1, 2]).dilation([1, 2]).groups(2))),
    ("conv2d_depthwise", |x| ops::conv(&x[0], &x[1], &Conv::new().stride(2).padding(1).groups(3))),
    ("conv2d_uneven_flipped", |x| ops::conv(&x[0], &x[1], &Conv::new().uneven_padding([0, 2], [1, 0]).flip(true))),
    ("conv3d", |x| ops::conv(&x[0], &x[1], &Conv::new().stride(2).padding(1))),
    ("conv_transpose", |x| ops::conv_transpose(&x[0], &x[1], &Conv::new().stride([2, 3]).padding(1).groups(2).dilation(2), [1, 2])),
    ("max_pool1d", |x| ops::max_pool(&x[0], &Pool::new(3).stride(2).padding(1).dilation(2))),
    ("max_pool2d", |x| ops::max_pool(&x[0], &Pool::new(3).stride(2).padding(1).ceil_mode(true))),
    ("max_pool3d", |x| ops::max_pool(&x[0], &Pool::new([2, 1, 2]))),
    ("avg_pool1d", |x| ops::avg_pool(&x[0], &Pool::new(3))),
    ("avg_pool2d", |x| ops::avg_pool(&x[0], &Pool::new(3).stride(2).padding(1).ceil_mode(true))),
    ("avg_pool3d", |x| ops::avg_pool(&x[0], &Pool::new(3).stride(2).padding(1).ceil_mode(true).count_padding(false))),
    ("batch_norm batch_norm_features", |x| training(|| batch_norm(x)?.forward(&x[0]))),
    ("batch_norm_relu", |x| training(|| batch_norm(x)?.relu().forward(&x[0]))),
    ("batch_norm_running", |x| batch_norm(x).and_then(|norm| training(|| norm.forward(&x[0])).and(norm.forward(&x[0])))),
    ("sgd", |x| descend(Sgd::new(0.0), x)),
    ("sgd_momentum", |x| descend(Sgd::new(0.0).momentum(0.9), x)),
    ("adam", |x| descend(Adam::new(0.0), x)),
    ("adam_tuned", |x| descend(Adam::new(0.0).betas(0.5, 0.9).epsilon(0.1), x)),
    ("checkpoint", |x| pytorch_model()?.cast_floats(x[0].dtype())?.to(x[0].device())?.forward(&x[0])),
];

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}.safetensors", env!("CARGO_MANIFEST_DIR"))
}

fn batch_norm(x: &[Tensor]) -> Result<nn::BatchNorm> {
    let mut norm = nn::BatchNorm::new(3)?;
    (norm.weight, norm.bias) = (x[1].clone(), x[2].clone());
    (norm.running_mean, norm.running_var) =
        (State::new(x[1].full_like(0)?), State::new(x[1].full_like(1)?));
    Ok(norm)
}

fn descend(mut optimizer: Optimizer<impl Rule>, x: &[Tensor]) -> Result<Tensor> {
    let mut weights = x[0].clone();
    for step in 0..10 {
        let gradient = grad(&weights, |weights| (weights - &x[1])?.pow(4)?.sum_all())?;
        optimizer.set_rate(OneCycle::new(0.02, 10).rate(step));
        optimizer.step(&mut weights, &gradient)?;
    }
    Ok(weights)
}

fn pytorch_model() -> Result<nn::Sequential> {
    let features = nn::Sequential::new().then(nn::Conv2d::new(2, 4, 3, Conv::new())?);
    let features = features.then(nn::BatchNorm::new(4)?).then(nn::Relu);
    let pooled = features.then(nn::MaxPool(Pool::new(2))).then(nn::AvgPool(Pool::new(2)));
    let model = pooled.then(nn::Flatten).then(nn::Dropout(0.5)).then(nn::Linear::new(4, 3)?);
    checkpoint::load(fixture("pytorch_model"), &model)
}

/// The same values, with the axes stored in reverse order.
fn column_major(x: &Tensor) -> Result<Tensor> {
    let reversed: Vec<_> = (0..x.rank()).rev().collect();
    let flipped = x.permute(&reversed[..])?;
    Tensor::from_bytes(&flipped.to_bytes()?, x.dtype(), flipped.shape())?.permute(reversed)
}

/// Our results for one case, under the fixture's names.
fn compute(
    function: Function,
    given: &BTreeMap<String, Tensor>,
) -> Result<BTreeMap<String, Tensor>> {
    let inputs: Vec<_> = (0..).map_while(|i| given.get(&format!("input{i}")).cloned()).collect();
    let mut results = BTreeMap::from([("output".to_owned(), function(&inputs)?)]);
    let Some(weights) = given.get("weights") else { return Ok(results) };
    let first = |inputs: &Vec<Tensor>| {
        grad(inputs, |inputs| function(inputs).and_then(|y| ((&y * &y + &y) * weights)?.sum_all()))
    };
    let second = grad(&inputs, |inputs| {
        let floats = first(inputs)?.into_iter().filter(|gradient| gradient.dtype().is_float());
        floats.map(|g| (&g * &g)?.sum_all()).reduce(|a, b| a? + b).unwrap()
    })?;
    for (i, (first, second)) in first(&inputs)?.into_iter().zip(second).enumerate() {
        if first.dtype().is_float() {
            results.extend([(format!("first{i}"), first), (format!("second{i}"), second)]);
        }
    }
    Ok(results)
}

#[test]
fn every_op_matches_pytorch_on_every_device_precision_and_layout() -> Result<()> {
    let mut cases = BTreeMap::<String, BTreeMap<String, Tensor>>::new();
    for (key, tensor) in Reader::open(fixture("oracle"))?.tensors()? {
        let (case, name) = key.split_once('/').unwrap();
        cases.entry(case.to_owned()).or_default().insert(name.to_owned(), tensor);
    }
    let table = CASES
        .iter()
        .flat_map(|&(names, function)| names.split(' ').map(move |name| (name, function)));
    let names: BTreeSet<_> = table.clone().map(|(name, _)| name).collect();
    assert_eq!(names, cases.keys().map(String::as_str).collect());

    for (case, function) in table {
        let layouts = [cases[case].clone(), cases[case].adapt(|leaf| column_major(leaf.tensor()))?];
        for (device, given) in
            crate::devices().iter().flat_map(|device| layouts.iter().map(move |x| (device, x)))
        {
            for (dtype, tolerance) in [(DType::F64, 1e-11), (DType::F32, 2e-5)] {
                let given = given.cast_floats(dtype)?.to(device)?;
                let results = compute(function, &given)?;
                for name in
                    given.keys().filter(|name| !name.starts_with("input") && *name != "weights")
                {
                    let (ours, label) =
                        (&results[name], format!("{case}/{name} in {dtype} on {device}"));
                    assert_eq!(
                        (ours.shape(), ours.dtype()),
                        (given[name].shape(), given[name].dtype()),
                        "{label}"
                    );
                    let [ours, theirs] =
                        [ours, &cases[case][name]].map(|x| x.cast(DType::F64)?.to_vec::<f64>());
                    let (ours, theirs) = (ours?, theirs?);
                    let scale = theirs.iter().fold(1.0f64, |scale, value| scale.max(value.abs()));
                    let near =
                        ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= tolerance * scale);
                    assert!(near, "{label}:\n{ours:?}\n{theirs:?}");
                }
            }
        }
    }
    Ok(())
}
