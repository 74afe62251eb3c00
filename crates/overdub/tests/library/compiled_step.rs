//! A whole training step as one graph, against the same step run op by op.

use std::fmt::Debug;

use overdub::backend::HostBytes;
use overdub::distributed::{DataParallel, World};
use overdub::nn::{BatchNorm, Dropout, Linear};
use overdub::optim::rules::Rule;
use overdub::optim::{self, Adam, AdamW, Average, Group, MixedPrecision, Optimizer, Schedule, Sgd};
use overdub::random::{self, Generator};
use overdub::{ErrorKind, compile_mut, ops};

use crate::ranks::on_two;
use crate::*;

/// It has running state, dropout, and a layer that is never used.
#[derive(Clone, Adapt)]
struct Net {
    first: Linear,
    norm: BatchNorm,
    head: Linear,
    unused: Linear,
}

type Batch = (Tensor, Tensor);

impl Net {
    fn new() -> Result<Self> {
        Generator::new(1).scope(|| {
            let (mut first, head) = (Linear::new(6, 16)?, Linear::new(16, 3)?);
            // Before a batch norm, a bias has only rounding for a gradient, which Adam would amplify.
            first.bias = None;
            Ok(Self { first, norm: BatchNorm::new(16)?, head, unused: Linear::new(2, 2)? })
        })
    }

    fn loss(&self, (x, labels): &Batch) -> Result<Tensor> {
        training(|| {
            let hidden = self.norm.forward(&self.first.forward(x)?)?.tanh()?;
            ops::cross_entropy(&self.head.forward(&Dropout(0.1).forward(&hidden)?)?, labels)
        })
    }
}

/// Each example's class is the place of the largest of its first three features.
fn batch(seed: u64, len: usize) -> Result<Batch> {
    let x = Generator::new(seed).scope(|| random::normal([len, 6], DType::F32))?;
    let labels = x.slice(1, ..3)?.argmax(1)?;
    Ok((x, labels))
}

fn adam() -> AdamW {
    AdamW::new(Schedule::cosine(0.02, 0.001, 90).warmup(10))
        .group("*bias", Group::new().weight_decay(0.0).rate_factor(2.0))
        .clip_norm(0.5)
}

fn plain_step<R: Rule>(
    (net, optimizer): &mut (Net, Optimizer<R>),
    batch: &Batch,
) -> Result<Tensor> {
    let (loss, gradients) = value_and_grad(net, |net| net.loss(batch))?;
    optimizer.step(net, &gradients)?;
    Ok(loss)
}

/// The losses of some steps, each with its own batch and all with the same random numbers.
fn train(steps: u64, mut step: impl FnMut(u64) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    Generator::new(2).scope(|| (0..steps).map(&mut step).collect())
}

#[track_caller]
fn assert_alike<T: Adapt>(found: &T, expected: &T, tolerance: f32) -> Result<()> {
    let (found, expected) = (found.tensors()?, expected.tensors()?);
    assert!(found.keys().eq(expected.keys()));
    for (found, expected) in found.values().zip(expected.values()) {
        assert_near(&found.cast(DType::F32)?, &values(&expected.cast(DType::F32)?), tolerance);
    }
    Ok(())
}

fn has_learnt(losses: &[Tensor]) -> Result<bool> {
    let mean = |losses: &[Tensor]| ops::stack(losses.to_vec(), 0)?.mean(0)?.item::<f32>();
    Ok(mean(&losses[losses.len() - 10..])? < 0.6 * mean(&losses[..10])?)
}

/// Runs the step compiled and as it is. Returns the compiled one's state and losses, and how often it was captured.
fn compare<S: Adapt>(
    start: &S,
    step: impl Fn(&mut S, &Batch) -> Result<Tensor> + Send + Sync + Copy,
    (steps, device, tolerance): (u64, &Device, f32),
) -> Result<(S, Vec<Tensor>, usize)> {
    let (mut eager, mut state, compiled) =
        (start.to(device)?, start.to(device)?, compile_mut(step));
    let expected = train(steps, |seed| step(&mut eager, &batch(seed, 16)?.to(device)?))?;
    let losses = train(steps, |seed| compiled.call(&mut state, &batch(seed, 16)?.to(device)?))?;
    assert_alike(&losses, &expected, tolerance)?;
    assert_alike(&state, &eager, tolerance)?;
    Ok((state, losses, compiled.compilations()))
}

#[test]
fn a_step_with_adam_clipping_and_a_schedule_matches_the_eager_one() -> Result<()> {
    let start = (Net::new()?, adam());
    for device in &devices() {
        let steps = if *device == Device::cpu() { 100 } else { 12 };
        let ((net, adam), losses, compilations) =
            compare(&start, plain_step, (steps, device, 1e-4))?;
        assert!(steps < 100 || has_learnt(&losses)?);
        // The first step makes the moments.
        assert_eq!(compilations, 2);
        assert_eq!(values(&net.unused.weight), values(&start.0.unused.weight));
        assert_eq!(adam.state()?["updates"].item::<i64>()?, steps as i64);
    }
    Ok(())
}

/// Where the elements of each weight and each moment lie.
fn addresses<R: Rule>(net: &Net, optimizer: &Optimizer<R>) -> Result<Vec<usize>> {
    let moments = optimizer.state()?.into_iter().filter(|(name, _)| name.starts_with("slot/"));
    let address = |(_, x): (String, Tensor)| {
        Ok(HostBytes::of(&x.storage().clone().into_tensor(&[1])?)?.get()?.as_ptr().addr())
    };
    net.parameters()?.into_iter().chain(moments).map(address).collect()
}

/// Checks that a step after the first leaves every weight and moment in the memory that it had.
fn assert_in_place(step: u64, now: Vec<usize>, before: &mut Vec<usize>) {
    assert!(step == 0 || now == *before, "step {step} moved a weight or a moment");
    *before = now;
}

#[test]
fn a_compiled_step_copies_no_weight_alone_or_on_two_ranks() -> Result<()> {
    let (mut state, step, mut before) = ((Net::new()?, adam()), compile_mut(plain_step), vec![]);
    for count in 0..100 {
        step.call(&mut state, &batch(count, 16)?)?;
        assert_in_place(count, addresses(&state.0, &state.1)?, &mut before);
    }
    let outcomes = on_two(|world| {
        let mut net = Net::new()?;
        let parallel = DataParallel::new(world, &mut net, adam())?;
        let step = compile_mut(|(net, parallel): &mut (Net, DataParallel<_>), batch: &Batch| {
            parallel.step(net, 0.5, |net| net.loss(batch))
        });
        let (mut state, mut before) = ((net, parallel), vec![]);
        for count in 0..100 {
            step.call(&mut state, &batch(2 * count + world.rank() as u64, 8)?)?;
            assert_in_place(count, addresses(&state.0, state.1.optimizer())?, &mut before);
        }
        Ok(())
    });
    outcomes.into_iter().collect()
}

#[test]
fn every_rule_and_setting_can_be_compiled() -> Result<()> {
    fn check<R: Rule + Adapt>(optimizer: Optimizer<R>) -> Result<usize> {
        Ok(compare(&(Net::new()?, optimizer), plain_step, (12, &Device::cpu(), 1e-4))?.2)
    }
    let rate = || Schedule::linear(0.01, 0.001, 8);
    let compilations = [
        check(Sgd::new(rate()))?,
        check(Sgd::new(rate()).momentum(0.9).nesterov(true).weight_decay(0.1))?,
        check(Adam::new(Schedule::from_fn(|step| 0.01 / (1 + step) as f64)).clip_value(0.1))?,
        check(optim::NAdam::new(rate()).average(Average::Uniform(3)))?,
        check(optim::RAdam::new(rate()).average(Average::Exponential(0.5)))?,
        check(optim::RmsProp::new(rate()).momentum(0.5))?,
        check(optim::AdaGrad::new(rate()).group("head", Group::new().frozen(true)))?,
        check(optim::AdaDelta::new(rate()))?,
        check(optim::Lion::new(rate()).weight_decay(0.1))?,
    ];
    assert_eq!(compilations, [2; 9]);
    // Each place among the accumulated batches has a plan, before and after the moments exist.
    assert_eq!(check(Adam::new(rate()).accumulate(3))?, 6);
    Ok(())
}

fn descend((weight, sgd): &mut (Tensor, Sgd), gradient: &Tensor) -> Result<()> {
    sgd.step(weight, gradient)
}

#[test]
fn a_new_rate_takes_effect_and_only_a_new_closure_compiles_again() -> Result<()> {
    let (step, mut state) = (compile_mut(descend), (scalar(0.0), Sgd::new(1.0)));
    let mut moved = |schedule: Schedule| {
        let before = state.0.item::<f32>()?;
        state.1.set_rate(schedule);
        step.call(&mut state, &scalar(-1.0))?;
        Ok::<_, overdub::Error>((state.0.item::<f32>()? - before, step.compilations()))
    };
    assert_eq!([moved(1.0.into())?, moved(2.0.into())?], [(1.0, 1), (2.0, 2)]);
    assert_eq!(moved(Schedule::steps(1.0, 0.5, 1))?, (0.25, 2));
    let times = |factor: f64| Schedule::from_fn(move |step| factor * step as f64);
    assert_eq!([moved(times(1.0))?, moved(times(2.0))?], [(3.0, 3), (8.0, 4)]);
    assert!(moved((-1.0).into()).unwrap_err().to_string().contains("the learning rate is -1"));
    Ok(())
}

#[test]
fn a_step_leaves_an_earlier_clone_of_its_state_alone() -> Result<()> {
    let (step, mut state) = (compile_mut(descend), (scalar(0.0), Sgd::new(1.0).momentum(0.5)));
    (0..2).try_for_each(|_| step.call(&mut state, &scalar(1.0)))?;
    let mut earlier = state.clone();
    (0..2).try_for_each(|_| step.call(&mut state, &scalar(1.0)))?;
    step.call(&mut earlier, &scalar(1.0))?;
    assert_eq!([&earlier.0, &state.0].map(values), [[-4.25], [-6.125]]);
    Ok(())
}

#[test]
fn an_unused_gradient_stays_so_when_a_compiled_step_scales_it() -> Result<()> {
    let step = compile_mut(|(heads, sgd): &mut ([Tensor; 2], Sgd), factor: &Tensor| {
        let gradients = grad(heads, |heads| heads[0].square())?;
        sgd.step(heads, &gradients.adapt(|leaf| leaf.tensor() * factor)?)
    });
    let mut state = ([scalar(1.0), scalar(1.0)], Sgd::new(0.25).weight_decay(1.0));
    step.call(&mut state, &scalar(0.5))?;
    assert_eq!(state.0.each_ref().map(values), [[0.5], [1.0]]);
    Ok(())
}

#[test]
fn a_gradient_that_is_not_finite_fails_a_compiled_step_and_changes_nothing() -> Result<()> {
    for batches in [1, 2] {
        let sgd = Sgd::new(1.0).momentum(0.5).accumulate(batches);
        let (step, mut state) = (compile_mut(descend), (scalar(0.0), sgd));
        for _ in 0..2 * batches {
            let error = step.call(&mut state, &scalar(f32::NAN)).unwrap_err();
            assert!(error.to_string().contains("the gradient isn't finite"), "{error}");
            step.call(&mut state, &scalar(1.0))?;
        }
        assert_eq!(values(&state.0), [-2.5]);
    }
    Ok(())
}

#[test]
fn an_optimiser_from_outside_the_function_is_refused_and_so_is_its_clone() {
    let (mut sgd, mixed) = (Sgd::new(0.25), MixedPrecision::new(DType::F16));
    let refusal = |step: &mut dyn FnMut(&mut Tensor) -> Result<()>| {
        overdub::graph::capture(&scalar(1.0), |x| step(&mut x.clone())).unwrap_err()
    };
    for error in [
        refusal(&mut |x| sgd.step(x, &scalar(1.0))),
        refusal(&mut |x| sgd.clone().step(x, &scalar(1.0))),
        refusal(&mut |x| sgd.deep_clone()?.step(x, &scalar(1.0))),
        refusal(&mut |x| mixed.clone().step(&mut Sgd::new(0.25), x, Tensor::square).map(drop)),
    ] {
        assert!(error.to_string().contains("each call would repeat the same step"), "{error}");
    }
}

#[test]
fn a_step_in_mixed_precision_matches_the_eager_one_and_skips_the_same_updates() -> Result<()> {
    // So large a loss overflows `f16` at the first scales.
    let step = |(net, adam, mixed): &mut (Net, AdamW, MixedPrecision), batch: &Batch| {
        mixed.step(adam, net, |net| net.loss(batch)? * 256)? / 256
    };
    for dtype in [DType::BF16, DType::F16] {
        let start = (Net::new()?, adam(), MixedPrecision::new(dtype));
        let ((_, adam, mixed), losses, compilations) =
            compare(&start, step, (100, &Device::cpu(), 1e-2))?;
        assert!(has_learnt(&losses)? && compilations == 2);
        let skipped = 100 - adam.state()?["steps/head.weight"].item::<i64>()?;
        assert_eq!(skipped > 0, dtype == DType::F16);
        assert_eq!(mixed.scale()? * 2f64.powi(skipped as i32), start.2.scale()?);
    }
    Ok(())
}

/// A rank's weights, optimiser's state and losses after 100 steps. Only rank 1 ever has another size of
/// batch, and only it loses its plans half way.
fn train_rank(
    world: &World,
    dtype: Option<DType>,
    is_compiled: bool,
) -> Result<impl Adapt + use<>> {
    let mut net = Net::new()?;
    let mut parallel = DataParallel::new(world, &mut net, adam())?;
    if let Some(dtype) = dtype {
        parallel = parallel.mixed_precision(MixedPrecision::new(dtype))?;
    }
    let step = |(net, parallel): &mut (Net, DataParallel<_>), batch: &Batch| {
        parallel.step(net, 0.5, |net| net.loss(batch)? * 256)? / 256
    };
    let (mut state, mut compiled) = ((net, parallel), compile_mut(step));
    let losses = train(100, |count| {
        if world.rank() == 1 && count == 50 {
            compiled = compile_mut(step);
        }
        let len = if world.rank() == 1 && count % 7 == 3 { 5 } else { 8 };
        let batch = batch(2 * count + world.rank() as u64, len)?;
        if is_compiled { compiled.call(&mut state, &batch) } else { step(&mut state, &batch) }
    })?;
    assert!(has_learnt(&losses)?);
    assert_eq!(values(&state.0.unused.weight), values(&Net::new()?.unused.weight));
    Ok((state.0, state.1.optimizer().state()?, losses))
}

#[test]
fn two_ranks_match_their_eager_steps_whichever_is_compiled_and_whenever() -> Result<()> {
    for (dtype, tolerance) in [(None, 1e-4), (Some(DType::F16), 1e-2)] {
        let [expected, _] = on_two(|world| train_rank(world, dtype, false));
        let expected = expected?;
        for are_compiled in [[true, true], [false, true]] {
            let [first, second] =
                on_two(|world| train_rank(world, dtype, are_compiled[world.rank()]));
            let first = first?;
            assert_alike(&first, &expected, tolerance)?;
            assert_alike(&second?, &first, if are_compiled[0] { 0.0 } else { tolerance })?;
        }
    }
    Ok(())
}

fn assert_refused_on_both<R: Debug>(outcomes: [Result<R>; 2]) {
    let errors = outcomes.map(Result::unwrap_err);
    assert!(errors.iter().any(|error| error.kind() == ErrorKind::Captured));
    for error in errors {
        assert!(error.to_string().contains("all ranks must use the same parameters"), "{error}");
    }
}

#[test]
fn compiled_ranks_that_use_different_parameters_are_refused() {
    assert_refused_on_both(on_two(|world| {
        let mut weights = [scalar(1.0), scalar(1.0)];
        let parallel = DataParallel::new(world, &mut weights, Sgd::new(0.5))?;
        let step =
            compile_mut(|(weights, parallel): &mut ([Tensor; 2], DataParallel<_>), (): &()| {
                parallel.step(weights, 0.5, |weights| weights[world.rank()].square())
            });
        step.call(&mut (weights, parallel), &())
    }));
    assert_refused_on_both(on_two(|world| {
        let total = overdub::compile(|weights: &[Tensor; 2]| {
            world.sum(&grad(weights, |weights| weights[world.rank()].square())?)
        });
        total.call(&[scalar(1.0), scalar(1.0)])
    }));
}
