//! Contexts written outside the library.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use overdub::context::{self, Backward, Call, Context, Handle, Key, Outputs};
use overdub::op::{self, Binary, Unary};
use overdub::ops::{self, Conv};
use overdub::{ErrorKind, nn};

use crate::*;

/// A context from a closure.
struct Hook<F>(F);

impl<F: Fn(Call<'_>) -> Result<Outputs> + Send + Sync + 'static> Context for Hook<F> {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        self.0(call)
    }
}

/// What `note` makes of each op in `body`, which then goes on as `next` says.
fn log<T: Send + 'static, R>(
    note: fn(&Call<'_>) -> Option<T>,
    next: fn(&Call<'_>) -> Result<Outputs>,
    body: impl FnOnce() -> Result<R>,
) -> Result<Vec<T>> {
    let notes = Arc::new(Mutex::new(Vec::new()));
    let sink = notes.clone();
    let hook = Hook(move |call: Call<'_>| {
        sink.lock().unwrap().extend(note(&call));
        next(&call)
    });
    within(hook, body)?;
    Ok(std::mem::take(&mut notes.lock().unwrap()))
}

fn names<R>(body: impl FnOnce() -> Result<R>) -> Result<Vec<String>> {
    log(|call| Some(call.op().name().to_owned()), |call| call.proceed(), body)
}

/// Replaces ReLU with the absolute value.
fn relu_as_abs() -> impl Context {
    Hook(|call: Call<'_>| match call.op().downcast_ref() {
        Some(Unary::Relu) => Ok(call.inputs()[0].abs()?.into()),
        _ => call.proceed(),
    })
}

#[test]
fn the_innermost_context_is_first_and_its_own_ops_go_outwards() -> Result<()> {
    let x = scalar(-2.0);
    assert_eq!(names(|| within(relu_as_abs(), || x.relu()))?, ["abs"]);
    assert_eq!(within(relu_as_abs(), || names(|| x.relu()))?, ["relu"]);
    Ok(())
}

#[test]
fn recurse_shows_a_composites_parts_at_the_callers_line() -> Result<()> {
    let x = vector(&[1.0, 2.0]);
    assert_eq!(names(|| x.softmax(0))?, ["softmax"]);
    let note = |call: &Call<'_>| Some((call.op().name().to_owned(), call.location().line()));
    let (parts, line) = (log(note, |call| call.recurse(), || x.softmax(0))?, line!());
    assert!(
        parts.iter().any(|(name, _)| name == "exp") && parts.iter().all(|part| part.1 == line),
        "{parts:?}"
    );
    Ok(())
}

#[test]
fn a_replacement_changes_the_rule_inside_grad_and_only_the_value_outside() -> Result<()> {
    let x = scalar(-2.0);
    let (value, slope) = value_and_grad(&x, |x| within(relu_as_abs(), || x.relu()))?;
    assert_eq!((values(&value), values(&slope)), (vec![2.0], vec![-1.0]));
    let (value, slope) = within(relu_as_abs(), || value_and_grad(&x, Tensor::relu))?;
    assert_eq!((values(&value), values(&slope)), (vec![2.0], vec![1.0]));
    Ok(())
}

#[test]
fn backward_ops_have_the_forward_line_and_region() -> Result<()> {
    let note =
        |call: &Call<'_>| call.marker::<Backward>().map(|_| (call.path(), call.location().line()));
    let (wave, line) = (|x: &Tensor| context::region("wave", || x.sin()), line!());
    let notes = log(note, |call| call.proceed(), || grad(&scalar(1.0), wave))?;
    assert_eq!(notes, [("wave".to_owned(), line), ("wave".to_owned(), line)]);
    Ok(())
}

#[derive(Clone, Adapt)]
struct Block {
    conv1: nn::Conv2d,
    conv2: Frozen<nn::Conv2d>,
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.conv2.forward(&self.conv1.forward(x)?)
    }
}

#[derive(Clone, Adapt)]
struct Stages {
    layer3: nn::Sequential,
}

#[test]
fn layers_mark_their_field_paths() -> Result<()> {
    let conv = || nn::Conv2d::new(1, 1, 1, Conv::new());
    let block = Block { conv1: conv()?, conv2: Frozen::new(conv()?) };
    let (net, x) =
        (Stages { layer3: nn::Sequential::new().then(conv()?).then(block) }, ones([1, 1, 2, 2]));
    let paths = |body: &dyn Fn() -> Result<()>| {
        log(|call| (call.op().name() == "conv").then(|| call.path()), |call| call.proceed(), body)
    };
    let named = ["layer3.0", "layer3.1.conv1", "layer3.1.conv2"];
    assert_eq!(paths(&|| context::with_paths(&net, || net.layer3.forward(&x)).map(drop))?, named);
    assert_eq!(paths(&|| grad(&net, |net| net.layer3.forward(&x)?.sum_all()).map(drop))?, named);
    assert_eq!(paths(&|| net.layer3.forward(&x).map(drop))?, ["0", "1", "1"]);
    Ok(())
}

#[test]
fn a_context_reads_the_innermost_marker_of_a_type() -> Result<()> {
    let x = scalar(1.0);
    let body = || {
        context::marked(1u8, || {
            context::marked("other", || x.exp()).and(context::marked(2u8, || x.exp()))
        })
    };
    let marks =
        log(|call| Some(call.marker::<u8>()), |call| call.proceed(), || body().and(x.exp()))?;
    assert_eq!(marks, [Some(1), Some(2), None]);
    Ok(())
}

#[test]
fn a_handle_carries_contexts_to_workers_and_to_nobody_else() -> Result<()> {
    let x = scalar(1.0);
    let seen = names(|| {
        let handle = training(Handle::current);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    assert!(handle.enter(|| (&x + &x).is_ok() && overdub::is_training()))
                });
            }
            scope.spawn(|| assert!((&x + &x).is_ok() && !overdub::is_training()));
        });
        Ok(())
    })?;
    assert_eq!(seen, ["add"; 4]);
    Ok(())
}

#[test]
fn contexts_and_modes_unwind_with_a_panic() -> Result<()> {
    let panicking =
        || training(|| within(relu_as_abs(), || std::panic::resume_unwind(Box::new(()))));
    assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
    assert_eq!((values(&scalar(-2.0).relu()?), overdub::is_training()), (vec![0.0], false));
    Ok(())
}

/// Forward-mode differentiation of sums and products.
#[derive(Default)]
struct Tangents(Key<Tensor>);

impl Context for Tangents {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (Some(&op), &[a, b]) = (call.op().downcast_ref::<Binary>(), call.inputs()) else {
            return call.recurse();
        };
        let [da, db] = [a, b].map(|x| self.0.get(x).cloned().map_or_else(|| x.full_like(0), Ok));
        let (a, b) = (self.0.strip(a), self.0.strip(b));
        let tangent = match op {
            Binary::Add => da? + db,
            Binary::Mul => (da * &b)? + db * &a,
            _ => panic!("these tests use no {op:?}"),
        };
        Ok(self.0.attach(&call.proceed_with(&[&a, &b])?.one()?, tangent?).into())
    }
}

fn slope(at: &Tensor, function: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let tangents = Arc::new(Tangents::default());
    let x = tangents.0.attach(at, scalar(1.0));
    let y = within(tangents.clone(), || function(&x))?;
    Ok(tangents.0.get(&y).unwrap().clone())
}

#[test]
fn attached_data_of_nested_contexts_never_mixes() -> Result<()> {
    let one = scalar(1.0);
    assert_eq!(values(&slope(&one, |x| x * slope(&one, |y| x + y))?), [1.0]);
    assert_eq!(values(&slope(&one, |x| x * grad(&one, |y| x + y))?), [1.0]);
    assert_eq!(values(&grad(&one, |x| x * slope(&one, |y| x + y))?), [1.0]);
    assert_eq!(values(&slope(&scalar(3.0), |x| grad(x, |x| x * x * x))?), [18.0]);
    Ok(())
}

#[test]
fn a_long_chain_of_attached_data_is_dropped_without_recursion() {
    let (key, witness, x) = (Key::new(), Arc::new(()), scalar(1.0));
    let chain = (0..300_000).fold(x.clone(), |link, _| key.attach(&x, (link, witness.clone())));
    assert_eq!(Arc::strong_count(&witness), 300_001);
    drop(chain);
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn state_and_random_keys_are_effects_and_state_stores_no_attached_data() -> Result<()> {
    let (key, state) = (Key::new(), overdub::State::new(scalar(0.0)));
    let effects = log(
        |call| call.op().is_effect().then(|| call.op().name().to_owned()),
        |call| call.proceed(),
        || state.set(&key.attach(&ops::dropout(&state.get()?, 0.5)?, ())),
    )?;
    assert_eq!(effects, ["read_state", "next_key", "write_state"]);
    assert_eq!(key.get(&state.get()?), None);
    Ok(())
}

#[test]
fn a_context_that_returns_the_wrong_results_is_an_error() {
    let x = vector(&[1.0, 2.0]);
    let none = within(Hook(|_: Call<'_>| Ok(Outputs::default())), || x.exp());
    let misshapen = within(Hook(|_: Call<'_>| Ok(scalar(1.0).into())), || x.exp());
    assert_eq!([none, misshapen].map(|result| result.unwrap_err().kind()), [ErrorKind::Context; 2]);
}

#[test]
fn a_back_end_overwrites_an_offered_buffer_only_if_nothing_shares_it() -> Result<()> {
    let (x, kept) = (vector(&[1.0, 2.0]), vector(&[7.0, 8.0, 9.0]));
    let negate = |buffer| op::apply_into(&Unary::Neg, &[&x], &mut [Some(buffer)])?.one();
    let beside = negate(kept.storage().clone())?;
    assert_eq!((values(&beside), beside.storage().len()), (vec![-1.0, -2.0], 2));
    assert_eq!(values(&kept), [7.0, 8.0, 9.0]);
    let spare = kept.storage().clone();
    drop(kept);
    let inside = negate(spare)?;
    assert_eq!((values(&inside), inside.storage().len()), (vec![-1.0, -2.0], 3));
    Ok(())
}
