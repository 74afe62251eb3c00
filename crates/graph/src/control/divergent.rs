//! Control flow under `vmap`, where a condition may hold for some samples and not for others.
//!
//! A closure then runs on the whole batch, and `select` keeps its results for the *active* samples,
//! those that it was meant for. Meanwhile each of the others takes the values of an active one. So it
//! can't index out of range, make a NaN or loop for ever, unless an active sample does too.

use std::collections::HashSet;
use std::sync::Arc;

use overdub_core::adapt::lend;
use overdub_core::context::{Call, Context, Key, Outputs, is_mapping};
use overdub_core::op::{
    Batch, Derivative, Forward, NextKey, Op, SetNextKey, Spec, apply, exactly, function,
};
use overdub_core::ops::{self, Padding};
use overdub_core::{Adapt, DType, Result, State, Tensor, ensure, size, within};

use super::cond::branch;
use super::{Frame, check_predicate};
use crate::Graph;
use crate::capture::Recorder;

type Branch<'a, U> = &'a dyn Fn() -> Result<U>;

/// [`cond`](super::cond), for a predicate that differs between samples. A branch that no sample
/// takes doesn't run.
#[track_caller]
pub(super) fn cond<U: Adapt>(
    predicate: &Tensor,
    if_true: Branch<'_, U>,
    if_false: Branch<'_, U>,
) -> Result<U> {
    let holds = predicate.reshape([0; 0])?;
    let fails = holds.not()?;
    let (if_true, if_false) = (|| only(&holds, if_true), || only(&fails, if_false));
    let both = || {
        let (first, second) = (if_true()?, if_false()?);
        function("cond", &[predicate], || {
            selected(&holds, &first, &second, "the branches' results")
        })
    };
    branch(&any_sample(&holds)?, &|| branch(&any_sample(&fails)?, &both, &if_true), &if_false)
}

/// The state of a `while_loop` under `vmap`: whether any sample goes on, whether this one does, and
/// its carry.
pub(super) type Progress<C> = (Tensor, (Tensor, C));

#[track_caller]
pub(super) fn progress<C>(goes_on: &Tensor, carry: C) -> Result<Progress<C>> {
    function("while_loop", &[goes_on], || {
        check_predicate(goes_on)?;
        let goes_on = goes_on.reshape([0; 0])?;
        Ok((any_sample(&goes_on)?, (goes_on, carry)))
    })
}

/// Takes one step of a `while_loop` for the samples that go on, and leaves the others as they are.
/// `step` returns whether to go on after it, and the next carry.
#[track_caller]
pub(super) fn advance<C: Adapt>(
    (_, before): &Progress<C>,
    step: impl Fn(&C) -> Result<(Tensor, C)>,
) -> Result<Progress<C>> {
    let (is_active, carry) = before;
    let step = || {
        let (goes_on, next) = step(carry)?;
        function("while_loop", &[&goes_on], || check_predicate(&goes_on))?;
        Ok((goes_on.reshape([0; 0])?, next))
    };
    let (goes_on, next) = if is_active.storage().is_placeholder() {
        let (after, what) = (only(is_active, step)?, "the carries before and after a step");
        function("while_loop", &[], || selected(is_active, &after, before, what))?
    } else {
        step()?
    };
    progress(&goes_on, next)
}

/// Returns `first` for the samples where `mask` holds, and `second` for the rest. `what` names the
/// two in an error.
fn selected<T: Adapt>(mask: &Tensor, first: &T, second: &T, what: &str) -> Result<T> {
    let ((frame, first), (other_frame, second)) = (Frame::split(first)?, Frame::split(second)?);
    frame.check_stands_for(&other_frame, what)?;
    let select = |(a, b): (&Tensor, &Tensor)| {
        let is_alike = a.dtype() == b.dtype() && size::must_match(a.dims(), b.dims());
        ensure!(is_alike, Context, "{what} have both {a:?} and {b:?}, which `vmap` can't stack");
        mask.to(a.device())?.select(a, b)
    };
    frame.fill(&first.iter().zip(&second).map(select).collect::<Result<Vec<_>>>()?)
}

/// Runs `closure` on behalf of the samples where `is_active` holds.
fn only<U: Adapt>(is_active: &Tensor, closure: impl FnOnce() -> Result<U>) -> Result<U> {
    let (is_active, recorder) = (is_active.clone(), Recorder::current());
    let context = Arc::new(Only { is_active, recorder, made_here: Key::new() });
    let result = within(Arc::clone(&context), closure)?;
    lend(&result, |leaf| Ok(context.made_here.strip(leaf.tensor())))
}

/// The context of a closure that only some samples are active in.
struct Only {
    is_active: Tensor,
    recorder: Option<Arc<Recorder>>,
    /// Marks the closure's own results, in which the inactive samples have their stand-ins already.
    made_here: Key<()>,
}

impl Context for Only {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        // The ops of a nested body come by later, as one op.
        if Recorder::current().as_ref().map(Arc::as_ptr) != self.recorder.as_ref().map(Arc::as_ptr)
        {
            return call.proceed();
        }
        if call.op().is_effect() {
            return self.effect(call);
        }
        // Capture may run a loop on an example for which no sample is active, to count its steps.
        if call.op().is::<AnySample>() {
            let flag = call.inputs()[0];
            return call.proceed_with(&[&flag.minimum(self.is_active.to(flag.device())?)?]);
        }
        let replace = |x: &&Tensor| {
            let is_from_outside = x.storage().is_placeholder() && self.made_here.get(x).is_none();
            is_from_outside.then(|| stand_in(x, &self.is_active)).transpose()
        };
        let replaced = call.inputs().iter().map(replace).collect::<Result<Vec<_>>>()?;
        let inputs =
            replaced.iter().zip(call.inputs()).map(|(new, old)| new.as_ref().unwrap_or(old));
        let mark = |y: &Tensor| match y.storage().is_placeholder() {
            true => self.made_here.attach(y, ()),
            false => y.clone(),
        };
        Ok(call.proceed_with(&Vec::from_iter(inputs))?.iter().map(mark).collect())
    }
}

impl Only {
    fn effect(&self, call: Call<'_>) -> Result<Outputs> {
        let op = call.op();
        match (State::used_by(op), call.inputs()) {
            (Some(state), &[new]) => {
                call.proceed_with(&[&self.is_active.to(new.device())?.select(new, state.get()?)?])
            }
            (state, _) => {
                ensure!(
                    state.is_some() || op.is::<NextKey>() || op.is::<SetNextKey>(),
                    Context,
                    "`vmap` can't run the effect `{}` for only some samples",
                    op.name()
                );
                call.proceed()
            }
        }
    }
}

/// Returns which results of `graph` may differ between samples, given which of its inputs do.
pub(super) fn batched_results(graph: &Graph, is_batched: &[bool]) -> Vec<bool> {
    let inputs = graph.inputs().zip(is_batched).filter(|(_, is_batched)| **is_batched);
    let mut batched = HashSet::<_>::from_iter(inputs.map(|((_, x), _)| x.index()));
    for node in graph.nodes().filter(|node| !node.op().is::<AnySample>()) {
        if node.inputs().any(|x| batched.contains(&x.index())) {
            batched.extend(node.outputs().map(|y| y.index()));
        }
    }
    graph.outputs().map(|(_, y)| batched.contains(&y.index())).collect()
}

/// The decomposition of an op that only means something to a `vmap`: `x` itself, once no `vmap` is
/// left to see the op. A body that is captured under one meets it when the whole body is batched.
fn outside_vmap(x: &Tensor) -> Option<Outputs> {
    let is_awaited = is_mapping() || Recorder::current().is_some_and(|body| body.is_mapped());
    (!is_awaited).then(|| x.clone().into())
}

/// Returns whether a bool holds for any sample of any `vmap` around this call.
fn any_sample(flag: &Tensor) -> Result<Tensor> {
    if is_mapping() { apply(&AnySample, &[flag])?.one() } else { Ok(flag.clone()) }
}

/// The op behind [`any_sample`]. Outside every `vmap` it returns its input.
#[derive(Clone, Copy, Debug)]
struct AnySample;

impl Op for AnySample {
    fn name(&self) -> &str {
        "any_sample"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [flag] = exactly(inputs)?;
        Ok(Spec::like(flag).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(outside_vmap(inputs[0]))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.sharing(any_sample(&batch.inputs()[0].sum(0)?.gt(0)?)?.into())
    }
}

/// Returns `x`, with the value of the first active sample in place of each inactive one's.
fn stand_in(x: &Tensor, is_active: &Tensor) -> Result<Tensor> {
    if is_mapping() {
        apply(&StandIn, &[x, &is_active.to(x.device())?])?.one()
    } else {
        Ok(x.clone())
    }
}

/// The op behind [`stand_in`]. Outside every `vmap` it returns its first input.
#[derive(Clone, Copy, Debug)]
struct StandIn;

impl Op for StandIn {
    fn name(&self) -> &str {
        "stand_in"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x, _] = exactly(inputs)?;
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(outside_vmap(inputs[0]))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [_, is_active] = forward.inputs()?;
        Ok(Some(Derivative::new().elementwise(0, move |change| is_active.select(change, 0))))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let [mut x, mut is_active] = exactly(batch.inputs())?.map(Tensor::clone);
        if batch.is_batched(0) && batch.is_batched(1) {
            // A last flag is added so that an empty batch has a largest one too.
            let flags = ops::pad(&is_active.cast(DType::U8)?, [[0, 1]], Padding::Constant(0.0))?;
            let own = Tensor::arange(batch.size())?.to(x.device())?;
            x = x.index_select(0, &is_active.select(&own, flags.argmax(0)?)?)?;
        }
        if batch.is_batched(1) {
            // If no sample of this batch is active, an outer `vmap` stands in for all of it.
            is_active = is_active.sum(0)?.gt(0)?;
        }
        batch.sharing(stand_in(&x, &is_active)?.into())
    }
}
