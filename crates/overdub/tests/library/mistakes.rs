//! Programs that look right and would train the wrong thing. Each gives the right result or an error.

use std::sync::{Arc, Mutex};

use overdub::context::{Call, Context, Outputs};
use overdub::contexts::hooks::Hooks;
use overdub::op::{MatMul, Op, Unary};
use overdub::ops::{self, Attend, Conv, Pool, Resize};
use overdub::random::{self, Generator};
use overdub::{ErrorKind, evaluating, hessian, jacobian, nn, optim};

use crate::*;

#[derive(Clone, Adapt)]
struct Pair {
    first: nn::Linear,
    second: nn::Linear,
}

impl Layer for Pair {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.second.forward(&self.first.forward(x)?)
    }
}

/// `y = 3 × (2x + 1) + 1`.
fn pair() -> Pair {
    let linear = |weight| {
        let mut layer = nn::Linear::new(1, 1).unwrap();
        (layer.weight, layer.bias) = (tensor(&[weight], [1, 1]), Some(ones([1])));
        layer
    };
    Pair { first: linear(2.0), second: linear(3.0) }
}

#[track_caller]
fn message<T>(outcome: Result<T>) -> String {
    outcome.err().expect("it should be refused").to_string()
}

#[test]
fn a_derivative_refuses_the_model_from_outside_and_names_the_parameter_and_the_line() {
    let (net, x) = (pair(), ones([1, 1]));
    let error = grad(&net, |_| net.forward(&x)?.sum_all()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Context);
    assert!(
        error.to_string().contains("`first.weight`") && error.to_string().contains("mistakes.rs")
    );
    let (outcome, line) =
        (grad(&net, |lent| net.second.forward(&lent.first.forward(&x)?)), line!());
    let error = outcome.err().unwrap();
    assert!(
        error.to_string().contains("`second.weight`") && error.location().unwrap().line() == line
    );

    let mut mixed = optim::MixedPrecision::new(DType::BF16);
    let tied = (Tied::new(x.clone()), x.clone());
    for refusal in [
        message(grad(&net, |lent| lent.forward(&x)? + net.forward(&x))),
        message(grad(&net.clone(), |_| net.forward(&x))),
        message(grad(&x, |_| x.exp())),
        message(grad(&x, |_| Ok(x.clone()))),
        message(grad(&tied, |_| tied.0.exp())),
        message(grad(&net, |_| grad(&x, |x| net.forward(x)?.square()))),
        message(grad(&net, |lent| lent.forward(&x)? + net.tensors()?["first.weight"].square())),
        message(grad(&net, |lent| lent.forward(&x)? * net.first.weight.cast(DType::F32))),
        message(grad(&net, |lent| lent.forward(&x)? * net.first.weight.reshape([1, 1]))),
        message(grad(&net, |lent| lent.forward(&x)? * net.to(&Device::cpu())?.forward(&x))),
        message(overdub::compile(|at| grad(at, |_: &Pair| net.forward(&x))).call(&net)),
        message(jvp(&net, &net, |_| net.forward(&x))),
        message(jacobian(&net, |_| net.forward(&x))),
        message(mixed.value_and_grad(&net, |_| net.forward(&x))),
    ] {
        assert!(refusal.contains("from outside"), "{refusal}");
    }
}

#[test]
fn a_clone_a_stopped_gradient_and_what_has_no_gradient_stay_constants() -> Result<()> {
    let (net, x) = (pair(), ones([1, 1]));
    let (target, mut logged) = (net.clone(), 0.0);
    // The output is 10, and its slope in the last weight is 3.
    let slope = |gradient: Pair| values(&gradient.second.weight);
    assert_eq!(slope(grad(&net, |lent| target.forward(&x)? * lent.forward(&x))?), [30.0]);
    assert_eq!(
        slope(grad(&net, |lent| net.forward(&x)?.stop_gradient()? * lent.forward(&x))?),
        [30.0]
    );
    assert_eq!(
        slope(grad(&net, |lent| net.forward(&x)?.gt(0)?.select(&lent.forward(&x)?, 0))?),
        [3.0]
    );
    assert_eq!(slope(grad(&net, |_| net.forward(&x)?.stop_gradient())?), [0.0]);
    let beside = grad(&net, |lent| {
        logged = net.forward(&x)?.item::<f32>()?;
        lent.forward(&x)
    })?;
    assert_eq!((slope(beside), logged), (vec![3.0], 10.0));
    assert_eq!(slope(grad(&net, |lent| net.clone().forward(&x)? * lent.forward(&x))?), [30.0]);
    // The clone uses a layer that the lent model doesn't.
    assert_eq!(slope(grad(&net, |lent| target.forward(&x)? * lent.first.forward(&x))?), [0.0]);
    assert_eq!(values(&hessian(&x, |y| (&x * y)?.sum_all())?), [0.0]);
    Ok(())
}

#[test]
fn a_teacher_evaluates_inside_training_and_gradients_pass_through_it() -> Result<()> {
    let teacher = nn::Sequential::new().then(nn::BatchNorm::new(1)?).then(nn::Dropout(0.5));
    let (wrapped, x) = (nn::Evaluating(teacher.clone()), tensor(&[1.0, 3.0], [2, 1]));
    let by_scope = |x: &Tensor| evaluating(|| teacher.forward(x))?.square()?.sum_all();
    let by_wrapper = |x: &Tensor| wrapped.forward(x)?.square()?.sum_all();
    for gradient in [training(|| grad(&x, by_scope))?, training(|| grad(&x, by_wrapper))?] {
        assert_near(&gradient, &[2.0, 6.0], 1e-3);
    }
    for tensors in [teacher.tensors()?, wrapped.tensors()?] {
        assert_eq!(values(&tensors["0.running_mean"]), [0.0]);
    }
    let modes = || [overdub::is_training(), training(overdub::is_training)];
    assert_eq!(training(|| evaluating(modes)), [false, true]);

    let compiled = overdub::compile(|x| nn::Dropout(1.0).forward(x));
    assert_eq!(values(&training(|| compiled.call(&x))?), [0.0, 0.0]);
    assert_eq!(values(&training(|| evaluating(|| compiled.call(&x)))?), [1.0, 3.0]);
    Ok(())
}

#[test]
fn a_mask_that_could_be_for_the_batch_or_for_the_queries_must_say_which() -> Result<()> {
    let (same, mask) = (ones([2, 1, 2, 4]), tensor(&[1.0, 0.0, 1.0, 1.0], [2, 2]).gt(0)?);
    let numbers = tensor(&[2.0, 4.0, 20.0, 40.0], [2, 1, 2, 1]);
    let attend = |mask: &Tensor| ops::attention(&same, &same, &numbers, Some(mask), &Attend::new());
    assert_near(&attend(&ops::key_mask(&mask)?)?, &[2.0, 2.0, 30.0, 30.0], 1e-5);
    assert_near(&attend(&ops::pair_mask(&mask)?)?, &[2.0, 3.0, 20.0, 30.0], 1e-5);

    let (block, x) = (nn::TransformerBlock::new(4, 2, 8)?, ones([2, 2, 4]));
    for refusal in [
        message(attend(&mask)),
        message(block.self_attn.attend(&x, &x, &x, Some(&mask))),
        message(block.masked(&x, Some(&mask))),
    ] {
        assert!(refusal.contains("key_mask") && refusal.contains("pair_mask"), "{refusal}");
    }
    assert!(message(attend(&mask.unsqueeze(1)?)).contains("unsqueeze"));
    for dtype in [DType::F32, DType::I64] {
        assert!(message(ops::key_mask(&mask.cast(dtype)?)).contains("`ne(0)`"));
    }
    block.masked(&x, Some(&ops::key_mask(&mask)?))?;
    block.masked(&ones([3, 2, 4]), Some(&mask)).map(drop)
}

#[derive(Clone, Adapt)]
struct LanguageModel {
    embedding: Tied,
    head: Tied,
}

#[derive(Clone, Adapt)]
struct Twins {
    a: LanguageModel,
    b: LanguageModel,
}

#[test]
fn two_clones_of_a_model_with_ties_are_never_tied_in_silence() -> Result<()> {
    let weight = Tied::new(scalar(1.0));
    let built = LanguageModel { embedding: weight.clone(), head: weight };
    for model in [built.deep_clone()?, built.clone(), built] {
        let refusal = message(Twins { a: model.clone(), b: model.clone() }.tensors());
        assert!(refusal.contains("`a` and `b`") && refusal.contains("deep_clone"), "{refusal}");
        assert!(vec![model.clone(); 3].tensors().is_err());

        let mut twins = Twins { a: model.deep_clone()?, b: model.clone() };
        let gradients = grad(&twins, |twins| &*twins.a.embedding + &*twins.a.head)?;
        optim::Sgd::new(0.25).step(&mut twins, &gradients)?;
        let saved =
            Vec::from_iter(twins.tensors()?.into_iter().map(|(path, x)| (path, values(&x))));
        assert_eq!(saved, [("a.embedding".into(), vec![0.5]), ("b.embedding".into(), vec![1.0])]);
        assert!(Twins { a: model.clone(), b: model }.tensors().is_err());
    }
    Ok(())
}

#[test]
fn ties_that_are_made_on_purpose_stay_in_a_model_and_in_its_clones() -> Result<()> {
    let weight = Tied::new(scalar(1.0));
    let part = || LanguageModel { embedding: weight.clone(), head: weight.clone() };
    let (twins, whole) = (Twins { a: part(), b: part() }, Tied::new(part()));
    for count in [
        twins.tensors()?.len(),
        twins.clone().deep_clone()?.clone().tensors()?.len(),
        vec![(weight.clone(), 1u8); 3].tensors()?.len(),
        [whole.clone(), whole].tensors()?.len(),
    ] {
        assert_eq!(count, 1);
    }
    Ok(())
}

#[test]
fn what_contributes_nothing_contributes_no_nan() -> Result<()> {
    type Function = fn(&Tensor) -> Result<Tensor>;
    let cases: [(Function, [f32; 3]); 9] = [
        (|x| x.gt(2)?.select(&(x.log()? / 2f64.ln())?, x * 2), [2.0, 2.0, 0.4809]),
        (|x| x.gt(0)?.select(&(x * x.log())?, 0), [0.0, 1.6931, 2.0986]),
        (|x| x.gt(0)?.select(&(x.sin()? / x)?, 1), [0.0, -0.4354, -0.3457]),
        (|x| x.gt(2)?.select(&(x - 2)?.sqrt()?.sigmoid()?, x), [1.0, 1.0, 0.0983]),
        (|x| x.lt(1)?.select(&(x * 100)?.exp()?, x), [100.0, 1.0, 1.0]),
        (|x| x.gt(0)?.cast(DType::F32)? * x.sqrt(), [0.0, 0.3536, 0.2887]),
        (|x| x.pow(0.5)?.maximum(1), [0.0, 0.3536, 0.2887]),
        (|x| x.log()?.slice(0, 1..), [0.0, 0.5, 0.3333]),
        (|x| (x - 1)?.log()?.unsqueeze(1)?.max(1)?.slice(0, 1..), [0.0, 1.0, 0.5]),
    ];
    for device in devices() {
        let x = vector(&[0.0, 2.0, 3.0]).to(&device)?;
        for (function, expected) in cases {
            let gradient = |x: &Tensor| grad(x, |x| function(x)?.sum_all());
            assert_near(&gradient(&x)?, &expected, 1e-3);
            assert_near(&overdub::compile(gradient).call(&x)?, &expected, 1e-3);
        }
        let curvature = hessian(&x, |x| x.gt(2)?.select(&x.log()?, x * x)?.sum_all())?;
        assert_near(&curvature.sum(0)?, &[2.0, 2.0, -1.0 / 9.0], 1e-5);
        let (_, along) = jvp(&x, &vector(&[0.0, 0.0, 3.0]).to(&device)?, Tensor::log)?;
        assert_near(&along, &[0.0, 0.0, 1.0], 1e-6);

        // The second row may look nowhere, and the loss leaves it out.
        let mask = tensor(&[0.0, 0.0, f32::NEG_INFINITY, f32::NEG_INFINITY], [2, 2]).to(&device)?;
        let first = |x: &Tensor| (x + &mask)?.softmax(1)?.at(0, 0)?.at(0, 0);
        assert_near(&grad(&mask.full_like(0)?, first)?, &[0.25, -0.25, 0.0, 0.0], 1e-6);
        // A NaN that does contribute still shows, even behind a gradient that happens to be zero.
        assert!(values(&grad(&x, |x| x.sqrt()?.square()?.sum_all())?)[0].is_nan());
        assert!(values(&grad(&x, |x| (x - 1)?.sqrt()?.sum_all())?)[0].is_nan());
    }
    Ok(())
}

#[test]
fn three_axes_are_never_taken_for_signals_in_silence() -> Result<()> {
    let x = ones([4, 8, 8]);
    for refusal in [
        message(ops::max_pool(&x, &Pool::new(2))),
        message(ops::avg_pool(&x, &Pool::new(2))),
        message(ops::lp_pool(&x, 2.0, &Pool::new(2))),
        message(ops::adaptive_avg_pool(&x, 2)),
        message(ops::adaptive_max_pool(&x, 2)),
        message(ops::global_avg_pool(&x)),
        message(ops::global_max_pool(&x)),
        message(ops::resize(&x, 16, Resize::nearest())),
        message(ops::unfold(&x, 2, &Conv::new())),
        message(ops::pixel_shuffle(&x, 2)),
        message(ops::pixel_unshuffle(&x, 2)),
    ] {
        assert!(refusal.contains("unsqueeze(0)"), "{refusal}");
    }
    assert_eq!(ops::max_pool(&x, &Pool::new([2]))?.shape(), [4, 8, 4]);
    assert_eq!(ops::pixel_shuffle(&x, [2])?.shape(), [4, 4, 16]);
    assert_eq!(ops::max_pool(&x.unsqueeze(0)?, &Pool::new(2))?.shape(), [1, 4, 4, 4]);
    assert!(ops::max_pool(&x.unsqueeze(0)?, &Pool::new([2])).is_err());
    Ok(())
}

/// It replaces each product with zeros, and notes its shape.
#[derive(Default)]
struct ZeroProducts(Mutex<Vec<Vec<usize>>>);

impl Context for ZeroProducts {
    fn wants(&self, op: &dyn Op) -> bool {
        op.is::<MatMul>()
    }

    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        self.0.lock().unwrap().push(call.specs()[0].shape().to_vec());
        Ok(call.proceed()?.one()?.full_like(0)?.into())
    }
}

/// It notes the names of the ops that pass.
#[derive(Default)]
struct Names(Mutex<Vec<String>>);

impl Context for Names {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        self.0.lock().unwrap().push(call.op().name().to_owned());
        call.proceed()
    }
}

#[test]
fn a_context_meets_every_op_that_it_wants_and_other_composites_stay_whole() -> Result<()> {
    let (block, x) = Generator::new(0).scope(|| {
        Result::<_>::Ok((
            nn::TransformerBlock::new(6, 2, 7)?.norm_first(),
            random::normal([1, 5, 6], DType::F32)?,
        ))
    })?;
    let (products, names) = (Arc::new(ZeroProducts::default()), Arc::new(Names::default()));
    let y = within(names.clone(), || within(products.clone(), || block.forward(&x)))?;
    // Three projections, the scores, their use, the joined heads' projection, and two linear layers.
    let widths =
        Vec::from_iter(products.0.lock().unwrap().iter().map(|shape| shape[shape.len() - 1]));
    assert_eq!(widths, [6, 6, 6, 5, 3, 6, 7, 6]);
    // With no products, only the shortcuts and the last bias are left.
    let expected = values(&(&x + block.linear2.bias.as_ref().unwrap())?);
    assert_near(&y, &expected, 1e-6);
    assert_eq!(names.0.lock().unwrap().iter().filter(|name| *name == "layer_norm").count(), 2);

    let hooks = Hooks::new().replace(MatMul::default(), |x| x[0].matmul(x[1])?.full_like(0));
    assert_near(&hooks.run(|| block.forward(&x))?, &expected, 1e-6);
    let hooks = Hooks::new().replace(Unary::Relu, |x| x[0].full_like(9));
    assert_near(&hooks.run(|| scalar(0.0).softplus())?, &[2f32.ln()], 1e-6);
    Ok(())
}

#[test]
fn a_batch_with_a_nan_leaves_the_running_statistics_usable() -> Result<()> {
    let norm = nn::BatchNorm::new(2)?;
    let x = Tensor::from_vec(vec![f32::NAN, 1.0, 0.0, 3.0], [2, 2])?;
    training(|| norm.forward(&x))?;
    assert_near(&norm.running_mean.get()?, &[0.0, 0.2], 1e-6);
    assert_near(&norm.running_var.get()?, &[1.0, 1.1], 1e-6);
    Ok(())
}
