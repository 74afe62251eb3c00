//! Capturing and compiling: what is recorded, what is cached, and what is refused.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use overdub::context::{Call, Context, Outputs, region};
use overdub::graph::capture;
use overdub::ops::{self, Conv};
use overdub::random::{self, Generator};
use overdub::{ErrorKind, State, compile, nn, optim};

use super::*;

fn net() -> Result<nn::Sequential> {
    Generator::new(1).scope(|| {
        let conv = nn::Conv2d::new(2, 3, 3, Conv::new().padding(1))?;
        let features = nn::Sequential::new().then(conv).then(nn::BatchNorm::new(3)?).then(nn::Relu);
        Ok(features.then(nn::Apply(|x| x.flatten(1))).then(nn::Linear::new(48, 2)?))
    })
}

fn images(batch: usize) -> Result<Tensor> {
    Generator::new(2).scope(|| random::normal([batch, 2, 4, 4], DType::F32))
}

#[track_caller]
fn assert_alike<T: Adapt>(ours: &T, expected: &T) {
    let (ours, expected) = (ours.tensors().unwrap(), expected.tensors().unwrap());
    assert!(ours.keys().eq(expected.keys()));
    ours.values()
        .zip(expected.values())
        .for_each(|(ours, expected)| assert_near(ours, &values(expected), 1e-5));
}

#[derive(Default)]
struct Names(Mutex<Vec<String>>);

impl Context for Names {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        self.0.lock().unwrap().push(format!("{}:{}", call.path(), call.op().name()));
        call.proceed()
    }
}

#[test]
fn capturing_computes_nothing() -> Result<()> {
    // The product alone would take four terabytes.
    let graph = capture(&ones([1 << 20, 1 << 20]), |x| x.matmul(x)?.sum_all())?;
    assert_eq!(
        Vec::from_iter(graph.nodes().map(|node| node.op().name())),
        ["matmul", "sum", "reshape"]
    );
    Ok(())
}

#[test]
fn a_graph_prints_as_text_and_as_graphviz() -> Result<()> {
    let w = ones([3, 2]);
    let graph =
        capture(&(ones([1, 3]), scalar(1.0)), |(x, y)| region("a\"b", || x.matmul(&w))? * 2 + y)?
            .optimized()?;
    let text = "%0 = input 0: f32[1, 3]\n%1 = input 1: f32[]\n%3 = fused_matmul(%0, f32[3, 2]): f32[1, 2]  # a\"b\n\
                %5 = chain[mul, add](%3, 2.0, %1): f32[1, 2]\noutput = %5\n";
    assert_eq!(graph.to_string(), text);
    for line in [
        r#"n0 [label="fused_matmul\nf32[3, 2]\na\"b"];"#,
        r#"n0 -> n1 [label=" f32[1, 2]"];"#,
        "v1 -> n1",
        "n1 -> e0",
    ] {
        assert!(graph.to_graphviz().contains(line), "{}", graph.to_graphviz());
    }
    Ok(())
}

#[test]
fn reading_or_keeping_a_captured_tensor_is_an_error() -> Result<()> {
    let x = scalar(1.0);
    let error = capture(&x, |x| x.exp()?.item::<f32>()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Captured && error.to_string().contains("being captured"),
        "{error}"
    );
    assert_eq!(error.location().unwrap().file(), file!());
    let elsewhere =
        |x: &Tensor| std::thread::scope(|scope| scope.spawn(|| x.exp()).join().unwrap());
    assert_eq!(capture(&x, elsewhere).unwrap_err().kind(), ErrorKind::Captured);

    let mut kept = None;
    let error = capture(&x, |x| x.exp().inspect(|y| kept = Some(y.clone()))).unwrap_err();
    assert!(error.to_string().contains("kept a tensor"), "{error}");
    Ok(())
}

#[test]
fn a_whole_training_step_compiles_and_moves_the_running_state() -> Result<()> {
    let step = |(net, x, labels): &(nn::Sequential, Tensor, Tensor)| {
        let (loss, gradients) =
            training(|| value_and_grad(net, |net| ops::cross_entropy(&net.forward(x)?, labels)))?;
        let mut net = net.clone();
        optim::Sgd::new(0.1).step(&mut net, &gradients)?;
        Ok((loss, net))
    };
    let (compiled, labels) = (compile(step), Tensor::from_vec(vec![0i64, 1, 1], [3])?);
    let [mut ours, mut theirs] =
        [(); 2].map(|()| (net().unwrap(), images(3).unwrap(), labels.clone()));
    for _ in 0..4 {
        let (found, expected) = (compiled.call(&ours)?, step(&theirs)?);
        assert_alike(&(found.clone(), ours.0), &(expected.clone(), theirs.0));
        (ours.0, theirs.0) = (found.1, expected.1);
    }
    assert_eq!(compiled.plan(&ours)?.graph().updates().len(), 2);
    Ok(())
}

#[test]
fn it_is_captured_again_for_anything_that_could_change_the_graph() -> Result<()> {
    #[derive(Clone, Adapt)]
    enum Step {
        Times(f64),
        Plus(f64),
        Through(#[adapt(skip)] fn(&Tensor) -> Result<Tensor>),
    }
    let captures = AtomicUsize::new(0);
    let compiled = compile(|(x, step): &(Tensor, Step)| {
        captures.fetch_add(1, Ordering::Relaxed);
        match *step {
            _ if overdub::is_training() => -x,
            Step::Times(factor) => x * factor,
            Step::Plus(term) => x + term,
            Step::Through(function) => function(x),
        }
    });
    let run = |x: &[f32], step| {
        (values(&compiled.call(&(vector(x), step)).unwrap()), captures.load(Ordering::Relaxed))
    };
    assert_eq!(run(&[3.0], Step::Times(2.0)), (vec![6.0], 1));
    assert_eq!(run(&[4.0], Step::Times(2.0)), (vec![8.0], 1));
    assert_eq!(run(&[4.0, 1.0], Step::Times(2.0)), (vec![8.0, 2.0], 1));
    assert_eq!(run(&[4.0], Step::Times(3.0)), (vec![12.0], 2));
    assert_eq!(run(&[4.0], Step::Plus(3.0)), (vec![7.0], 3));
    assert_eq!(run(&[4.0], Step::Through(Tensor::sqrt)), (vec![2.0], 4));
    assert_eq!(run(&[4.0], Step::Through(Tensor::square)), (vec![16.0], 5));
    assert_eq!(training(|| run(&[4.0], Step::Times(2.0))), (vec![-4.0], 6));
    assert_eq!(run(&[5.0], Step::Times(2.0)), (vec![10.0], 6));
    Ok(())
}

#[test]
fn a_borrowed_model_follows_its_running_state() -> Result<()> {
    let (net, x) = (net()?, images(3)?);
    let (compiled, twin) = (compile(|x| net.forward(x)), net.clone());
    let stale = compiled.plan(&x)?;
    assert!(!stale.graph().to_string().contains("normalize"));
    for _ in 0..3 {
        assert_alike(&compiled.call(&x)?, &twin.forward(&x)?);
        assert_alike(&training(|| compiled.call(&x))?, &training(|| twin.forward(&x))?);
        assert_alike(&net, &twin);
    }
    assert!(stale.run(&x).unwrap_err().to_string().contains("running state has changed"));
    Ok(())
}

#[test]
fn state_and_generators_act_as_they_do_uncompiled() -> Result<()> {
    let (outer, count) = (Generator::new(3), State::new(scalar(0.0)));
    let function = |x: &Tensor| {
        let local = State::new(scalar(1.0));
        local.set(&(local.get()? + x)?)?;
        count.set(&(count.get()? + 1)?)?;
        let draw = || random::uniform([2], DType::F32);
        Ok([
            local.get()?,
            count.clone().get()?,
            draw()?,
            outer.scope(draw)?,
            Generator::new(4).scope(draw)?,
        ])
    };
    let compiled = compile(function);
    let thrice = |call: &dyn Fn() -> Result<[Tensor; 5]>| {
        Generator::new(5).scope(|| [call(), call(), call()].map(Result::unwrap))
    };
    let found = thrice(&|| compiled.call(&scalar(2.0)));
    let [ambient, explicit] = [5, 3].map(Generator::new);
    for (call, found) in (1u8..).zip(found) {
        let draw = |generator: &Generator| generator.scope(|| random::uniform([2], DType::F32));
        assert_alike(
            &found,
            &[
                scalar(3.0),
                scalar(call.into()),
                draw(&ambient)?,
                draw(&explicit)?,
                draw(&Generator::new(4))?,
            ],
        );
    }
    Ok(())
}

#[test]
fn it_works_under_derivatives_and_other_contexts() -> Result<()> {
    let (net, x) = (net()?, images(2)?);
    let (compiled, eager) = (compile(|x| net.forward(x)?.square()?.sum_all()), |x: &Tensor| {
        net.forward(x)?.square()?.sum_all()
    });
    let plan = compiled.plan(&x)?;
    assert_alike(&grad(&x, |x| compiled.call(x))?, &grad(&x, eager)?);
    assert_alike(&grad(&x, |x| Ok(plan.run(x)?.remove(0)))?, &grad(&x, eager)?);
    assert_alike(&jvp(&x, &x, |x| Ok(plan.run(x)?.remove(0)))?, &jvp(&x, &x, eager)?);
    assert_alike(&compile(|x| grad(x, |x| compiled.call(x))).call(&x)?, &grad(&x, eager)?);

    let [ours, theirs] = [(); 2].map(|()| Arc::new(Names::default()));
    within(ours.clone(), || compiled.call(&x))?;
    within(theirs.clone(), || eager(&x))?;
    assert_eq!(*ours.0.lock().unwrap(), *theirs.0.lock().unwrap());

    // A tensor that a derivative follows is no constant, even to a graph that closes over it.
    let slope = grad(&scalar(1.0), |w| {
        Ok(capture(&scalar(0.0), |x| (x * w)? * w.exp())?
            .optimized()?
            .plan()
            .run(&scalar(2.0))?
            .remove(0))
    })?;
    assert_near(&slope, &[4.0 * 1f32.exp()], 1e-5);
    Ok(())
}

#[test]
fn results_are_never_overwritten_and_threads_may_share_it() -> Result<()> {
    let compiled = compile(|x: &Tensor| x.matmul(x)?.matmul(x)?.transpose(0, 1));
    std::thread::scope(|scope| {
        for thread in 0..4u8 {
            let compiled = &compiled;
            scope.spawn(move || {
                let numbers = (0..20u8).map(|i| f32::from(i + thread));
                let results = Vec::from_iter(
                    numbers.clone().map(|x| compiled.call(&tensor(&[x; 16], [4, 4])).unwrap()),
                );
                numbers
                    .zip(results)
                    .for_each(|(x, y)| assert_eq!(values(&y), [16.0 * x * x * x; 16]));
            });
        }
    });
    Ok(())
}

#[test]
fn an_error_names_the_line_and_the_region_that_it_was_captured_at() -> Result<()> {
    let compiled = compile(|i: &Tensor| region("table", || vector(&[1.0]).index_select(0, i)));
    let line = line!() - 1;
    let error = compiled.call(&Tensor::from_vec(vec![5i64], [1])?).unwrap_err();
    assert!(
        error.to_string().contains("in table") && error.location().unwrap().line() == line,
        "{error}"
    );
    let plan = capture(&(ones([2]), ones([3])), |(a, _)| a.exp())?.plan();
    assert!(
        plan.run(&(ones([2]), ones([4]))).unwrap_err().to_string().contains("`1` must be f32[3]")
    );
    assert!(plan.run(&ones([2])).unwrap_err().to_string().contains("2 inputs, not 1"));
    Ok(())
}

#[test]
fn a_back_end_with_only_primitives_runs_what_was_fused() -> Result<()> {
    let (net, x) = (net()?, images(2)?);
    let moved = (net.clone(), x.clone()).to(&toy_backend::device())?;
    let compiled = compile(|x| (moved.0.forward(x)?.exp()? + 1)?.log());
    for _ in 0..2 {
        assert_alike(&compiled.call(&moved.1)?, &(net.forward(&x)?.exp()? + 1)?.log()?);
    }
    Ok(())
}

#[test]
fn a_model_that_is_replaced_behind_a_lock_gives_the_new_answer() -> Result<()> {
    let layer = |weight: f32| nn::Linear::from_weights(tensor(&[weight], [1, 1]), None);
    let (first, x) = (layer(2.0)?, tensor(&[3.0], [1, 1]));
    let shared = std::sync::RwLock::new(first.clone());
    let branching = |x: &Tensor| {
        overdub::cond(&x.gt(0)?, || shared.read().unwrap().forward(x), || Ok(x.clone()))
    };
    let both = [compile(|x| shared.read().unwrap().forward(x)), compile(branching)];
    let check = |expected: f32, compilations: usize| {
        for compiled in [&both[0], &both[1], &both[0], &both[1]] {
            assert_eq!(values(&compiled.call(&x).unwrap()), [expected]);
            assert_eq!(compiled.compilations(), compilations);
        }
    };
    check(6.0, 1);
    // Using it as it is changes nothing.
    grad(&first, |layer| layer.forward(&x)?.sum_all())?;
    check(6.0, 1);
    *shared.write().unwrap() = layer(5.0)?;
    check(15.0, 2);
    let mut model = shared.write().unwrap();
    let gradients = grad(&*model, |layer| layer.forward(&x)?.sum_all())?;
    overdub::optim::Sgd::new(1.0).step(&mut *model, &gradients)?;
    drop((model, gradients));
    check(6.0, 3);
    Ok(())
}

#[test]
fn a_skipped_field_that_changes_gives_the_new_answer() -> Result<()> {
    #[derive(Clone)]
    struct Opaque(f64);

    /// All of them print alike.
    #[derive(Clone, PartialEq)]
    struct Comparable(f64);

    impl std::fmt::Debug for Comparable {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("Comparable")
        }
    }

    #[derive(Clone, Adapt)]
    enum Factor {
        Opaque(#[adapt(skip)] Opaque),
        Comparable(#[adapt(skip)] Comparable),
    }

    let times = compile(|(x, factor): &(Tensor, Factor)| match factor {
        Factor::Opaque(Opaque(factor)) | Factor::Comparable(Comparable(factor)) => x * *factor,
    });
    for factor in [2.0, 3.0, 2.0] {
        for given in [Factor::Opaque(Opaque(factor)), Factor::Comparable(Comparable(factor))] {
            assert_eq!(values(&times.call(&(scalar(1.0), given))?), [factor as f32]);
        }
    }
    assert_eq!(times.compilations(), 2);
    let error = times.plan(&(scalar(1.0), Factor::Opaque(Opaque(1.0)))).unwrap_err();
    assert!(error.to_string().contains("`Factor::0` is skipped"), "{error}");
    Ok(())
}

#[test]
fn ops_that_differ_only_in_the_sign_of_a_zero_are_not_merged() -> Result<()> {
    let signs = compile(|x: &Tensor| Ok([(1.0 / x.full_like(0.0)?)?, (1.0 / x.full_like(-0.0)?)?]));
    assert_eq!(
        signs.call(&ones([1]))?.each_ref().map(values),
        [[f32::INFINITY], [f32::NEG_INFINITY]]
    );
    Ok(())
}
