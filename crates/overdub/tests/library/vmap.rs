//! What `vmap` does besides batching single ops, which `oracle/batching.rs` checks.

use std::sync::{Arc, Mutex};

use overdub::context::Handle;
use overdub::op::{self, Batch, Derivative, Forward, Op, Outputs, Spec};
use overdub::ops::{self, Conv};
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::{ErrorKind, State, compile, hessian, jacobian, nn, optim, recompute, vmap};

use crate::{assert_near, ones, scalar, tensor, values, vector};

pub(crate) fn normal(seed: u64, shape: impl overdub::size::Shape) -> Tensor {
    Generator::new(seed).scope(|| random::normal(shape, DType::F32)).unwrap()
}

/// What `vmap` should give.
pub(crate) fn looped(xs: &Tensor, function: impl Fn(&Tensor) -> Result<Tensor>) -> Vec<f32> {
    xs.unstack(0).unwrap().iter().flat_map(|x| values(&function(x).unwrap())).collect()
}

#[track_caller]
pub(crate) fn assert_refused<T>(result: Result<T>, kind: ErrorKind, part: &str) {
    let error = result.err().expect("it should be an error");
    assert!(error.kind() == kind && error.to_string().contains(part), "{error:?}");
}

fn small_network() -> Result<nn::Sequential> {
    Generator::new(1).scope(|| {
        let net = nn::Sequential::new().then(nn::Conv2d::new(2, 4, 3, Conv::new().padding(1))?);
        let net = net.then(nn::BatchNorm::new(4)?.relu()).then(nn::MaxPool(ops::Pool::new(2)));
        Ok(net.then(nn::Flatten).then(nn::Linear::new(16, 3)?))
    })
}

#[test]
fn any_value_is_mapped_and_what_is_the_same_for_all_is_repeated() -> Result<()> {
    let (xs, scales, offset) =
        (tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]), vector(&[10.0, 100.0]), scalar(0.5));
    let (sums, [constant], label) = vmap(&(xs, Some(scales)), |(x, scale)| {
        assert_eq!(x.shape(), [2]);
        Ok(((x.sum_all()? * scale.as_ref().unwrap() + &offset)?, [offset.clone()], 7))
    })?;
    assert_eq!((values(&sums), values(&constant), label), (vec![30.5, 700.5], vec![0.5; 2], 7));

    let (a, b) = (vector(&[1.0, 2.0]), vector(&[3.0, 4.0, 5.0]));
    let table = vmap(&a, |a| vmap(&b, |b| a * b))?;
    assert_eq!((table.shape(), values(&table)), (&[2, 3][..], vec![3.0, 4.0, 5.0, 6.0, 8.0, 10.0]));
    assert_eq!(values(&vmap(&a, |a| vmap(&b, |_| Ok(a.clone())))?), [1.0, 1.0, 1.0, 2.0, 2.0, 2.0]);
    Ok(())
}

#[test]
fn an_argument_without_one_batch_is_refused() {
    assert_refused(vmap(&scalar(1.0), Tensor::exp), ErrorKind::Invalid, "no axis to map");
    assert_refused(
        vmap(&(ones([2]), ones([3])), |(a, b)| a + b),
        ErrorKind::Invalid,
        "`1` has 3 samples",
    );
    assert_refused(vmap(&3, |_| Ok(())), ErrorKind::Invalid, "no tensor to map");
}

#[test]
fn no_sample_is_taken_for_all() -> Result<()> {
    let xs = tensor(&[1.0, -2.0, 3.0, 4.0], [2, 2]);
    let refused = |result: Result<Tensor>, part| assert_refused(result, ErrorKind::Context, part);
    refused(vmap(&xs, |x| x * x.sum_all()?.item::<f32>()?), "vmap");
    refused(vmap(&xs, |x| Tensor::from_vec(x.to_vec::<f32>()?, [2])), "vmap");
    refused(vmap(&xs, |x| x.masked(&x.gt(0)?)), "depends on values");
    // A mask that is shared gives every sample one size.
    assert_eq!(values(&vmap(&xs, |x| x.masked(&vector(&[0.0, 1.0]).gt(0)?))?), [-2.0, 4.0]);

    let mut escaped = scalar(0.0);
    vmap(&xs, |x| x.exp().map(|y| escaped = y))?;
    refused(escaped.exp(), "outside that call");
    refused(vmap(&xs, |x| x + &escaped), "outside that call");

    let elsewhere = |handle: Handle, x: &Tensor| {
        std::thread::scope(|scope| scope.spawn(|| handle.enter(|| x * 2)).join().unwrap())
    };
    refused(vmap(&xs, |x| elsewhere(Handle::default(), x)), "on a thread without");
    assert_eq!(values(&vmap(&xs, |x| elsewhere(Handle::current(), x))?), [2.0, -4.0, 6.0, 8.0]);
    Ok(())
}

#[test]
fn per_sample_gradients_of_a_network_are_those_of_each_sample_alone() -> Result<()> {
    let (net, images) = (small_network()?, normal(2, [5, 1, 2, 4, 4]));
    let labels = Tensor::from_vec(vec![0i64, 2, 1, 1, 0], [5, 1])?;
    let gradient = |(x, label): &(Tensor, Tensor)| {
        grad(&net.clone(), |net| ops::cross_entropy(&recompute(|| net.forward(x))?, label))?
            .parameters()
    };
    let compiled = compile(|batch| vmap(batch, gradient));
    let check = |count: usize| -> Result<()> {
        let batch = (images.slice(0, ..count)?, labels.slice(0, ..count)?);
        for all in [vmap(&batch, gradient)?, compiled.call(&batch)?] {
            for sample in 0..count {
                for (path, alone) in gradient(&(images.at(0, sample)?, labels.at(0, sample)?))? {
                    assert_near(&all[&path].at(0, sample)?, &values(&alone), 1e-4);
                }
            }
        }
        Ok(())
    };
    [5, 3, 1].into_iter().try_for_each(check)?;
    assert_eq!(compiled.compilations(), 1);
    training(|| check(4))?;
    let none = vmap(&(images.slice(0, ..0)?, labels.slice(0, ..0)?), gradient)?;
    assert_eq!(none["0.weight"].shape(), [0, 4, 2, 3, 3]);
    Ok(())
}

#[test]
fn derivatives_and_compiled_functions_work_on_either_side() -> Result<()> {
    let (xs, weight) = (vector(&[0.0, 1.0, 2.0]), scalar(3.0));
    let cube = compile(|x: &Tensor| x * x * x);
    assert_eq!(
        values(&vmap(&xs, |x| Ok(jvp(x, &scalar(1.0), |x| cube.call(x))?.1))?),
        [0.0, 3.0, 12.0]
    );
    assert_eq!(values(&vmap(&xs, |x| grad(x, |x| grad(x, |x| cube.call(x))))?), [0.0, 6.0, 12.0]);
    assert_eq!(values(&vmap(&xs, |x| grad(x, |_| Ok(weight.clone())))?), [0.0; 3]);
    let total = |weight: &Tensor| {
        recompute(|| vmap(&xs, |x| recompute(|| (weight * x)?.square())))?.sum_all()
    };
    assert_eq!(values(&grad(&weight, total)?), [30.0]);

    let net = nn::Linear::new(1, 1)?;
    let outside = grad(&net, |_| vmap(&ones([2, 1]), |x| net.forward(x))?.sum_all());
    assert_refused(outside, ErrorKind::Context, "from outside");
    Ok(())
}

#[test]
fn running_state_is_each_samples_own_or_is_not_written() -> Result<()> {
    let (norm, xs) =
        (nn::BatchNorm::new(1)?.momentum(1.0), tensor(&[1.0, 3.0, 10.0, 30.0], [2, 2, 1]));
    let shared = |norm: &nn::BatchNorm, xs: &Tensor| training(|| vmap(xs, |x| norm.forward(x)));
    assert_refused(shared(&norm, &xs), ErrorKind::Context, "running state");
    let compiled = compile(|(norm, xs): &(nn::BatchNorm, Tensor)| shared(norm, xs));
    assert_refused(compiled.call((&norm, &xs)), ErrorKind::Context, "running state");
    let counter = State::new(scalar(0.0));
    assert_refused(
        vmap(&xs, |_| counter.set(&(counter.get()? + 1)?)),
        ErrorKind::Context,
        "running state",
    );
    assert_eq!(
        (values(&norm.running_mean.get()?), values(&counter.get()?)),
        (vec![0.0], vec![0.0])
    );

    let own = |both: &(nn::BatchNorm, Tensor)| training(|| vmap(both, |(norm, x)| norm.forward(x)));
    for is_compiled in [false, true] {
        let both = (norm.adapt(|leaf| ops::stack([leaf.tensor(); 2], 0))?, xs.clone());
        let y = if is_compiled { compile(own).call(&both)? } else { own(&both)? };
        assert_near(&y, &[-1.0, 1.0, -1.0, 1.0], 1e-4);
        assert_eq!(values(&both.0.running_mean.get()?), [2.0, 20.0]);
    }
    Ok(())
}

#[test]
fn an_optimiser_steps_each_sample_on_its_own() -> Result<()> {
    let (net, xs) = (nn::Linear::new(2, 1)?, normal(3, [3, 1, 2]));
    let adapted = |x: &Tensor| {
        let (mut net, mut adam) = (net.clone(), optim::Adam::new(0.1).clip_norm(0.5));
        for _ in 0..2 {
            let gradients = grad(&net, |net| net.forward(x)?.square()?.sum_all())?;
            adam.step(&mut net, &gradients)?;
        }
        Ok(net.weight)
    };
    assert_near(&vmap(&xs, adapted)?, &looped(&xs, adapted), 1e-5);
    assert_refused(vmap(&xs.log()?, adapted), ErrorKind::Invalid, "isn't finite");
    Ok(())
}

#[test]
fn each_sample_draws_its_own_numbers() -> Result<()> {
    let draw = || random::uniform([2], DType::F32);
    let noise = |xs: &Tensor| vmap(xs, |x| vmap(x, |_| ops::concat([draw()?, draw()?], 0)));
    let seeded = |function: &dyn Fn() -> Result<Tensor>| {
        Generator::new(5).scope(function).map(|x| values(&x))
    };
    let all = seeded(&|| noise(&ones([4, 4])))?;
    assert_eq!(std::collections::BTreeSet::from_iter(all.iter().map(|x| x.to_bits())).len(), 64);

    // A sample's numbers depend on its position, and not on the batch's size or on compiling.
    let compiled = compile(noise);
    assert_eq!(seeded(&|| compiled.call(&ones([4, 4])))?, all);
    assert_eq!(seeded(&|| compiled.call(&ones([3, 4])))?, all[..48]);
    assert_eq!(compiled.compilations(), 1);
    let with_its_own = compile(|xs: &Tensor| Generator::new(5).scope(|| noise(xs)));
    assert_eq!(values(&with_its_own.call(&ones([4, 4]))?), all);

    let alike = |_: &Tensor| Generator::new(5).scope(draw);
    assert_eq!(values(&vmap(&ones([3]), alike)?), looped(&ones([3]), alike));
    assert_refused(
        vmap(&ones([3]), |_| Generator::fork(0).map(drop)),
        ErrorKind::Context,
        "`reseed`",
    );
    Ok(())
}

#[test]
fn a_gradient_sees_the_dropout_mask_of_its_forward_pass() -> Result<()> {
    let slopes = |x: &Tensor| {
        let (y, pullback) = overdub::vjp(x, |x| recompute(|| ops::dropout(x, 0.5)))?;
        Ok((pullback.apply(x)?, y))
    };
    let (slopes, ys) = Generator::new(1).scope(|| vmap(&ones([2, 64]), slopes))?;
    assert_eq!(values(&slopes), values(&ys));
    assert_ne!(values(&ys.at(0, 0)?), values(&ys.at(0, 1)?));

    // The result is linear in the values, so every row of its Jacobian must have the same mask.
    let (x, options) = (normal(4, [1, 4, 2]), ops::Attend::new().dropout(0.5));
    let attend =
        |value: &Tensor| Generator::new(1).scope(|| ops::attention(&x, &x, value, None, &options));
    let product = jacobian(&x, attend)?.reshape([8, 8])?.matmul(&x.flatten(0)?)?;
    assert_near(&product, &values(&attend(&x)?), 1e-5);
    Ok(())
}

#[cfg(feature = "gpu")]
#[test]
fn a_kernel_and_its_gradient_run_once_for_each_sample() -> Result<()> {
    use overdub::gpu::{Grid, Kernel, kernel, thread};

    /// Multiplies each element of the first input by the second's first.
    #[kernel]
    fn scale(y: &mut Tensor, (x, by): &(Tensor, Tensor)) {
        y[thread()] = x[thread()] * by[0];
    }

    let scaled = |x: &Tensor| {
        let grid = Grid::threads(x.len());
        let kernel = Kernel::new(scale).derivative(move |(_, by), _, dy| {
            Ok((Kernel::new(scale).launch(grid, dy, &(dy.clone(), by.clone()))?, by.full_like(0)?))
        });
        kernel.launch(grid, &x.full_like(0)?, &(x.clone(), x.stop_gradient()?))
    };
    for device in [Device::cpu(), crate::devices().pop().unwrap()] {
        let xs = tensor(&[2.0, 3.0, 4.0, 5.0], [2, 2]).to(&device)?;
        assert_eq!(values(&vmap(&xs, scaled)?), [4.0, 6.0, 16.0, 20.0]);
        assert_eq!(values(&grad(&xs, |xs| vmap(xs, scaled)?.sum_all())?), [2.0, 2.0, 4.0, 4.0]);
    }
    Ok(())
}

/// Rounds down, with a slope of its second input. Without parts, it takes only one number.
#[derive(Clone, Debug)]
struct Floor {
    has_parts: bool,
}

impl Op for Floor {
    fn name(&self) -> &str {
        "straight_through"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, _scale] = op::exactly(inputs)?;
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        self.has_parts.then(|| Ok(inputs[0].floor()?.into())).transpose()
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(scalar(inputs[0].item::<f32>()?.floor()).into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [x, scale] = forward.inputs()?;
        Ok(Some(Derivative::new().input(0, move |dy| dy * &scale).input(1, move |dy| dy * &x)))
    }
}

#[test]
fn an_op_without_a_rule_keeps_its_own_derivative() -> Result<()> {
    for has_parts in [false, true] {
        let floors = |(xs, scale): &(Tensor, Tensor)| {
            vmap(xs, |x| op::apply(&Floor { has_parts }, &[x, scale])?.one())
        };
        let at = (vector(&[0.5, 2.5]), scalar(3.0));
        let (floored, slopes) = jvp(&at, &(ones([2]), scalar(2.0)), floors)?;
        assert_eq!((values(&floored), values(&slopes)), (vec![0.0, 2.0], vec![4.0, 8.0]));
        let compiled = compile(|at| value_and_grad(at, |at| floors(at)?.sum_all()));
        for (xs, total, at_scale) in
            [(at.0.clone(), 2.0, 3.0), (vector(&[1.5; 3]), 3.0, 4.5), (ones([0]), 0.0, 0.0)]
        {
            let (sum, gradients) = compiled.call((&xs, &at.1))?;
            assert_eq!((values(&sum), values(&gradients.1)), (vec![total], vec![at_scale]));
            assert_eq!(values(&gradients.0), vec![3.0; xs.len()]);
        }
        assert_eq!(compiled.compilations(), 1);
    }
    Ok(())
}

/// The identity, whose rules misbehave: one forgets the batch, and one reads its gradient.
#[derive(Clone, Debug, Default)]
struct Nosy(Arc<Mutex<Vec<Vec<f32>>>>);

impl Op for Nosy {
    fn name(&self) -> &str {
        "nosy"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        Ok(Spec::like(inputs[0]).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(inputs[0].clone().into()))
    }

    fn derivative(&self, _: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let seen = Arc::clone(&self.0);
        Ok(Some(Derivative::new().input(0, move |dy| {
            seen.lock().unwrap().push(dy.to_vec()?);
            Ok(dy.clone())
        })))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        Ok(Some(batch.inputs()[0].at(0, 0)?.into()))
    }
}

#[test]
fn a_rule_that_loses_the_batch_is_an_error() {
    let result = vmap(&ones([2, 2]), |x| op::apply(&Nosy::default(), &[x])?.one());
    assert_refused(result, ErrorKind::Context, "nosy of f32[2]: its batching rule gave");
}

#[test]
fn jacobians_take_few_passes_of_bounded_size() -> Result<()> {
    use overdub::context::{Backward, Call, Context};

    /// Notes the elements in the result of each product of a backward pass.
    #[derive(Default)]
    struct Products(Mutex<Vec<usize>>);

    impl Context for Products {
        fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
            if call.op().name() == "mul" && call.marker::<Backward>().is_some() {
                self.0.lock().unwrap().push(call.specs()[0].shape().iter().product());
            }
            call.proceed()
        }
    }

    /// Returns its first input. Its second is on the tape, but costs no time.
    #[derive(Clone, Debug)]
    struct First;

    impl Op for First {
        fn name(&self) -> &str {
            "first"
        }

        fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
            Ok(Spec::like(inputs[0]).into())
        }

        fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
            Ok(Some(inputs[0].clone().into()))
        }

        fn derivative(&self, _: &mut Forward<'_>) -> Result<Option<Derivative>> {
            Ok(Some(Derivative::new().input(0, |dy| Ok(dy.clone()))))
        }
    }

    for (width, passes) in [(1, vec![25]), (1 << 21, vec![15, 10])] {
        let (products, x) = (Arc::new(Products::default()), vector(&[1.0, 2.0, 3.0, 4.0, 5.0]));
        let function =
            |x: &Tensor| op::apply(&First, &[x, &x.broadcast_to([width, 5])?])?.one()? * 2;
        let matrix = within(products.clone(), || jacobian(&x, function))?;
        assert_eq!(values(&matrix), values(&(Tensor::eye(5, DType::F32)? * 2)?));
        assert_eq!(*products.0.lock().unwrap(), passes);
    }
    Ok(())
}

#[test]
fn jacobians_nest_in_vmap_and_take_a_rule_that_reads_its_gradient() -> Result<()> {
    let xs = tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]);
    let hessians = vmap(&xs, |x| hessian(x, |x| x.at(0, 0)?.square()? * x.at(0, 1)))?;
    assert_eq!(values(&hessians), [4.0, 2.0, 2.0, 0.0, 8.0, 6.0, 6.0, 0.0]);

    let nosy = Nosy::default();
    let matrix = jacobian(&vector(&[1.0, 2.0]), |x| op::apply(&nosy, &[x])?.one()? * 3)?;
    assert_eq!(values(&matrix), [3.0, 0.0, 0.0, 3.0]);
    assert_eq!(*nosy.0.lock().unwrap(), [[3.0, 0.0], [0.0, 3.0]]);
    Ok(())
}
