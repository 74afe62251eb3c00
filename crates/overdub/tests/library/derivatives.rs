//! Gradients at kinks, nested, across threads, and along very long chains.

use std::sync::Arc;

use overdub::backend::Storage;
use overdub::context::Handle;
use overdub::op::{self, Op, Outputs, Spec};
use overdub::ops::Conv;
use overdub::random::{self, Generator};
use overdub::{ErrorKind, nn};

use crate::*;

#[test]
fn gradients_at_kinks_and_zeros_are_pytorchs() -> Result<()> {
    type Case = (&'static [f32], fn(&Tensor) -> Result<Tensor>, &'static [f32]);
    let cases: [Case; 10] = [
        (&[0.0, 0.0], |x| x.softmax(0)?.slice(0, ..1), &[0.25, -0.25]),
        (&[2.0, 2.0], |x| x.max(0), &[0.5, 0.5]),
        (&[3.0], |x| x.maximum(x), &[1.0]),
        (&[3.0], |x| x.minimum(x), &[1.0]),
        (&[2.0, 0.0, 3.0], |x| x.prod(0), &[0.0, 6.0, 0.0]),
        (&[0.0], |x| x.pow(0), &[0.0]),
        (&[0.0, 2.0], |x| x.full_like(0)?.pow(x), &[0.0, 0.0]),
        (&[0.0, 0.0], |x| x.norm(0), &[0.0, 0.0]),
        (&[0.0], |x| x.relu()? + x.abs(), &[0.0]),
        (
            &[5.0, 7.0],
            |x| x.gather(0, &Tensor::from_vec(vec![0, 0, 1], [3])?.to(x.device())?),
            &[2.0, 1.0],
        ),
    ];
    for device in &devices() {
        for (x, function, expected) in cases {
            assert_eq!(
                values(&grad(&vector(x).to(device)?, |x| function(x)?.sum_all())?),
                expected,
                "at {x:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn every_parameter_of_a_fused_model_gets_the_unfused_gradient() -> Result<()> {
    let gradients = |fused: bool| {
        Generator::new(3).scope(|| {
            let net =
                nn::Sequential::new().then(nn::Conv2d::new(2, 3, 3, Conv::new())?.without_bias());
            let norm = nn::BatchNorm::new(3)?;
            let net = if fused { net.then(norm.relu()) } else { net.then(norm).then(nn::Relu) };
            let x = random::normal([2, 2, 5, 5], DType::F32)?;
            training(|| grad(&net, |net| net.forward(&x)?.pow(2)?.mean(..)))?.tensors()
        })
    };
    let (fused, unfused) = (gradients(true)?, gradients(false)?);
    for name in ["0.weight", "1.weight", "1.bias"] {
        assert!(values(&fused[name]).iter().all(|&value| value != 0.0));
        assert_near(&fused[name], &values(&unfused[name]), 1e-6);
    }
    Ok(())
}

#[test]
fn nested_gradients_never_confuse_their_variables() -> Result<()> {
    let one = scalar(1.0);
    assert_eq!(values(&grad(&one, |x| x * grad(&one, |y| x + y))?), [1.0]);
    assert_eq!(values(&grad(&one, |x| x * grad(x, |y| x + y))?), [1.0]);
    assert_eq!(values(&grad(&scalar(3.0), |x| grad(x, |x| x.pow(3)))?), [18.0]);
    assert_eq!(values(&grad(&scalar(3.0), |x| grad(x, |x| grad(x, |x| x * x * x * x)))?), [72.0]);
    Ok(())
}

#[test]
fn results_are_constants_to_a_later_gradient() -> Result<()> {
    let mut escaped = None;
    let (value, slope) = value_and_grad(&scalar(3.0), |x| Ok(escaped.insert((x * x)?).clone()))?;
    assert_eq!(values(&grad(&scalar(2.0), |x| x * (&value + &slope + escaped.unwrap()))?), [24.0]);
    Ok(())
}

#[test]
fn a_gradient_flows_back_across_devices() -> Result<()> {
    let toy = toy_backend::device();
    let slope = grad(&vector(&[1.0, 2.0]), |x| x.to(&toy)?.pow(2)?.sum_all())?;
    assert_eq!((slope.device(), values(&slope)), (&Device::cpu(), vec![2.0, 4.0]));
    Ok(())
}

#[test]
fn a_million_steps_need_no_stack_and_are_freed() {
    let chain = |backward: bool| {
        // Only the chain's first node holds this storage, which shows when the chain is gone.
        let mut witness: Storage = ones([]).to(&toy_backend::device())?.storage().clone();
        let slope = grad(&scalar(0.0), |x| {
            let held = witness.clone().into_tensor(&[])?;
            let first = (x.to(held.device())? * held)?.to(x.device())?;
            let last = (0..1_000_000).try_fold(first, |y, _| y + 1)?;
            assert_eq!(values(&last), [1e6]);
            Ok(if backward { last } else { x.clone() })
        })?;
        assert_eq!(values(&slope), [1.0]);
        assert!(witness.data_mut::<Vec<u8>>().is_some());
        Result::<()>::Ok(())
    };
    let thread = std::thread::Builder::new()
        .stack_size(2 << 20)
        .spawn(move || chain(true).and(chain(false)));
    thread.unwrap().join().unwrap().unwrap();
}

#[test]
fn a_thread_without_the_context_is_an_error_and_one_with_it_is_right() -> Result<()> {
    let square = |carry: bool| {
        grad(&scalar(3.0), |x| {
            let handle = Handle::current();
            let work = || if carry { handle.enter(|| x * x) } else { x * x };
            std::thread::scope(|scope| scope.spawn(work).join().unwrap())
        })
    };
    assert_eq!(square(false).unwrap_err().kind(), ErrorKind::Context);
    assert_eq!(values(&square(true)?), [6.0]);
    Ok(())
}

/// Plain Rust over the elements, with no rule.
#[derive(Clone, Debug)]
struct Opaque;

impl Op for Opaque {
    fn name(&self) -> &str {
        "opaque"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        Ok(Spec::like(op::exactly::<1>(inputs)?[0]).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(scalar(inputs[0].item::<f32>()?.cbrt()).into()))
    }
}

#[test]
fn an_op_with_neither_rule_nor_parts_is_an_error_rather_than_zero() -> Result<()> {
    let root = |x: &Tensor| op::apply(&Opaque, &[x])?.one();
    assert_eq!(values(&root(&scalar(8.0))?), [2.0]);
    let error = grad(&scalar(8.0), root).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().starts_with("opaque"),
        "{error}"
    );
    Ok(())
}

#[test]
fn the_backward_pass_frees_each_activation_once_it_has_used_it() -> Result<()> {
    use overdub::context::{Backward, Call, Context};

    /// Notes, at each backward op, whether a storage is still shared.
    struct Watch(std::sync::Mutex<(Storage, Vec<bool>)>);

    impl Context for Watch {
        fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
            if call.marker::<Backward>().is_some() && call.op().name() == "mul" {
                let (storage, shared) = &mut *self.0.lock().unwrap();
                shared.push(storage.data_mut::<Vec<u8>>().is_none());
            }
            call.proceed()
        }
    }

    let toy = toy_backend::device();
    let (x, factor) = (scalar(1.0), scalar(5.0)).to(&toy)?;
    let watch = Arc::new(Watch((factor.storage().clone(), Vec::new()).into()));
    let slope = within(watch.clone(), || grad(&x, move |x| (x * 2)? * factor))?;
    assert_eq!((values(&slope), &watch.0.lock().unwrap().1), (vec![10.0], &vec![true, false]));
    Ok(())
}
