//! Loops. One op serves [`scan`] and [`while_loop`]: it may step through sequences, and it may stop early.

use std::ops::Range;
use std::sync::Arc;

use overdub_core::context::{Outputs, is_mapping};
use overdub_core::op::{Batch, Derivative, Forward, Op, Spec, apply, function};
use overdub_core::{Adapt, Result, Size, Tensor, ensure, ops, size};

use super::body::{Body, Cells};
use super::subgraph::on_one_device;
use super::{
    Frame, Subgraph, check_predicate, divergent, has_placeholder, map_batched, or_else, pull_back,
    spread,
};
use crate::capture::{Example, Recorder};

/// Calls `step` with a *carry* and with each slice of `sequences` along their first axis. `step`
/// returns the next carry and a result. `scan` returns the last carry, and the results stacked
/// along a new first axis.
///
/// In a [compiled](crate::compile) function, `step` is captured once, however long the sequences are. The carry
/// must then keep its structure, types and sizes.
///
/// ```
/// use overdub::prelude::*;
///
/// let (start, xs) = (Tensor::zeros([], DType::F64)?, Tensor::from_vec(vec![1.0, 2.0, 3.0], [3])?);
/// let (total, before) = overdub::scan(&start, &xs, |sum, x| Ok(((sum + x)?, sum.clone())))?;
/// assert_eq!((total.item::<f64>()?, before.to_vec::<f64>()?), (6.0, vec![0.0, 1.0, 3.0]));
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn scan<C: Adapt, X: Adapt, Y: Adapt>(
    carry: &C,
    sequences: &X,
    step: impl Fn(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    looped(Kind::default(), carry, sequences, step)
}

/// Replaces a *carry* by `step(carry)` for as long as `goes_on(carry)` is true, and returns the
/// last carry.
///
/// In a [compiled](crate::compile) function, the carry must keep its structure, types and sizes. So it must
/// under [`vmap`](overdub_core::vmap), where each sample stops when its own condition fails.
///
/// ```
/// use overdub::prelude::*;
///
/// let halved = overdub::compile(|x: &Tensor| overdub::while_loop(x, |x| x.gt(1), |x| x / 2));
/// assert_eq!(halved.call(&Tensor::from_vec(vec![12.0], [])?)?.item::<f64>()?, 0.75);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn while_loop<C: Adapt>(
    carry: &C,
    goes_on: impl Fn(&C) -> Result<Tensor>,
    step: impl Fn(&C) -> Result<C>,
) -> Result<C> {
    let (flag, carry) = (goes_on(carry)?, carry.deep_clone()?);
    let step = |carry: &C| {
        let next = step(carry)?;
        Ok((goes_on(&next)?, next))
    };
    if is_mapping() {
        let first = divergent::progress(&flag, carry)?;
        return Ok(repeat(first, |before| divergent::advance(before, step))?.1);
    }
    repeat((flag, carry), |(_, carry)| step(carry))
}

/// Takes steps for as long as the bool beside the carry is true, and returns the last carry.
#[track_caller]
fn repeat<C: Adapt>(
    mut state: (Tensor, C),
    step: impl Fn(&(Tensor, C)) -> Result<(Tensor, C)>,
) -> Result<C> {
    if Recorder::current().is_some() {
        let ((_, last), ()) = scan_while(&state, |state| Ok((step(state)?, ())))?;
        return Ok(last);
    }
    while function("while_loop", &[&state.0], || {
        check_predicate(&state.0).and_then(|()| state.0.item())
    })? {
        state = step(&state)?;
    }
    Ok(state.1)
}

/// Like [`while_loop`], but stacks each step's result as [`scan`] does. The loop continues while
/// the bool in the carry is true.
#[track_caller]
pub fn scan_while<C: Adapt, Y: Adapt>(
    carry: &(Tensor, C),
    step: impl Fn(&(Tensor, C)) -> Result<((Tensor, C), Y)>,
) -> Result<((Tensor, C), Y)> {
    looped(Kind { has_condition: true, is_reversed: false }, carry, &(), |carry, ()| step(carry))
}

#[derive(Clone, Copy, Debug, Default)]
struct Kind {
    /// Whether the carry's first tensor is the loop's condition. Such a loop has no sequences.
    has_condition: bool,
    /// Whether the loop runs from the last slice to the first. Each result keeps its slice's
    /// position.
    is_reversed: bool,
}

impl Kind {
    fn name(self) -> &'static str {
        if self.has_condition { "while_loop" } else { "scan" }
    }

    /// The number of steps.
    fn length(self, carry: &[Tensor], sequences: &[Tensor]) -> Result<Size> {
        if self.has_condition {
            return check_predicate(&carry[0]).map(|()| Size::UNKNOWN);
        }
        ensure!(!sequences.is_empty(), Invalid, "there is no sequence to step through");
        let length = sequences[0].dim(0)?;
        for sequence in sequences {
            let found = sequence.dim(0)?;
            ensure!(
                found.must_equal(length),
                Invalid,
                "the sequences have both {length} and {found} steps"
            );
        }
        Ok(length)
    }
}

#[track_caller]
fn looped<C: Adapt, X: Adapt, Y: Adapt>(
    kind: Kind,
    carry: &C,
    sequences: &X,
    step: impl FnMut(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let ((_, first), (_, all)) = (Frame::split(carry)?, Frame::split(sequences)?);
    let length = function(kind.name(), &Vec::from_iter(&all), || kind.length(&first, &all))?;
    match Recorder::current() {
        Some(outer) => captured(&outer, kind, carry, sequences, step),
        None => eager(kind, length, carry, sequences, step),
    }
}

fn eager<C: Adapt, X: Adapt, Y: Adapt>(
    kind: Kind,
    length: Size,
    first: &C,
    sequences: &X,
    mut step: impl FnMut(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let (frame, sequences) = Frame::split(sequences)?;
    let slices = sequences.iter().map(|x| x.unstack(0)).collect::<Result<Vec<_>>>()?;
    let (mut carry, mut results) = (first.deep_clone()?, Vec::new());
    let steps = if kind.has_condition { usize::MAX } else { length.get()? };
    for done in 0..steps {
        if kind.has_condition && !goes_on(&carry)? {
            break;
        }
        let time = if kind.is_reversed { steps - 1 - done } else { done };
        let (next, result) = step(
            &carry,
            &frame.fill(&Vec::from_iter(slices.iter().map(|all| all[time].clone())))?,
        )?;
        carry = next;
        let (result_frame, tensors) = Frame::split(&result)?;
        // Results without tensors are only kept once, since they would just pile up.
        if results.is_empty() || !tensors.is_empty() {
            results.push((result_frame, tensors));
        }
    }
    if kind.is_reversed {
        results.reverse();
    }
    let Some((result_frame, tensors)) = results.first() else {
        return Ok((carry, no_results(first, &frame, &sequences, step)?));
    };
    let is_alike = results.iter().all(|(other, _)| other.is_like(result_frame));
    ensure!(
        is_alike,
        Invalid,
        "the results of a loop's steps differ in their structure or their plain data"
    );
    let stacked =
        (0..tensors.len()).map(|index| ops::stack(results.iter().map(|(_, all)| &all[index]), 0));
    Ok((carry, result_frame.fill(&stacked.collect::<Result<Vec<_>>>()?)?))
}

fn goes_on(carry: &impl Adapt) -> Result<bool> {
    let (flat, _) = crate::flat::Flat::split(carry)?;
    check_predicate(&flat.tensors[0])?;
    flat.tensors[0].item()
}

/// Returns the empty stacked results of a loop with no steps. Their sizes are found by capturing
/// one step, which runs nothing.
fn no_results<C: Adapt, X: Adapt, Y: Adapt>(
    carry: &C,
    frame: &Frame<X>,
    sequences: &[Tensor],
    mut step: impl FnMut(&C, &X) -> Result<(C, Y)>,
) -> Result<Y> {
    let slices = sequences.iter().map(|x| Tensor::zeros(&x.dims()[1..], x.dtype())?.to(x.device()));
    let example = (carry.deep_clone()?, frame.fill(&slices.collect::<Result<Vec<_>>>()?)?);
    let fixed =
        |_: &_, leaf: overdub_core::adapt::Leaf<'_>, _, axis: usize| leaf.tensor().dim(axis);
    let (graph, skeleton) =
        crate::capture::with_skeleton(&example, fixed, |(carry, slice)| Ok(step(carry, slice)?.1))?;
    let empty = graph.outputs().map(|(_, y)| empty_sequence(y.spec()));
    crate::flat::Flat::from(empty.collect::<Result<Vec<_>>>()?).fill(&skeleton)
}

fn empty_sequence(slice: &Spec) -> Result<Tensor> {
    let sizes =
        slice.dims().iter().map(|&size| if size.depends_on_values() { 0.into() } else { size });
    Tensor::zeros(Vec::from_iter([Size::from(0)].into_iter().chain(sizes)), slice.dtype())?
        .to(slice.device())
}

#[track_caller]
fn captured<C: Adapt, X: Adapt, Y: Adapt>(
    outer: &Recorder,
    kind: Kind,
    carry: &C,
    sequences: &X,
    mut step: impl FnMut(&C, &X) -> Result<(C, Y)>,
) -> Result<(C, Y)> {
    let ((carry_frame, first), (slice_frame, sequences)) =
        (Frame::split(carry)?, Frame::split(sequences)?);
    let cells = Arc::<Cells>::default();
    let body = Body::new(outer, &cells);
    let carried = first.iter().map(|x| body.parameter(Spec::like(x), Example::Like(x.clone())));
    let carried = carried.collect::<Result<Vec<_>>>()?;
    let slices = sequences
        .iter()
        .map(|x| body.parameter(Spec::sized(&x.dims()[1..], x), Example::FirstOf(x.clone())));
    let slices = slices.collect::<Result<Vec<_>>>()?;
    let ((next_frame, next), (result_frame, results)) = body.run(|| {
        let (next, result) = step(&carry_frame.fill(&carried)?, &slice_frame.fill(&slices)?)?;
        Ok::<_, overdub_core::Error>((Frame::split(&next)?, Frame::split(&result)?))
    })?;
    let (last, stacked) = function(kind.name(), &[], || {
        carry_frame.check_stands_for(&next_frame, "the carries before and after a step")?;
        for (old, new) in first.iter().zip(&next) {
            let is_kept = (old.dtype(), old.device()) == (new.dtype(), new.device())
                && size::must_match(old.dims(), new.dims());
            ensure!(
                is_kept,
                Captured,
                "a step turns {old:?} in the carry into {new:?}, which a graph can't"
            );
        }
        // The cells join the carry, so their inputs move in front of the slices.
        let (threaded, given) = (body.cell_values()?, first.len() + slices.len());
        let order = Vec::from_iter(
            (0..first.len()).chain(given..given + threaded.len()).chain(first.len()..given),
        );
        let (subgraph, lifted) = body.close(&[&next[..], &threaded, &results].concat(), &order)?;
        let op = Loop {
            body: subgraph,
            kind,
            carries: first.len() + threaded.len(),
            sequences: slices.len(),
        };
        let inputs = on_one_device([first.clone(), cells.read()?, sequences, lifted].concat())?;
        let outputs = apply(&op, &Vec::from_iter(&inputs))?;
        cells.write(&outputs[first.len()..])?;
        Ok((outputs[..first.len()].to_vec(), outputs[op.carries..].to_vec()))
    })?;
    Ok((carry_frame.fill(&last)?, result_frame.fill(&stacked)?))
}

/// The op behind [`scan`] and [`while_loop`]. Its inputs are the carry, the sequences, and the
/// tensors that every step reads. Its results are the last carry, and the steps' other results,
/// stacked. Its body has the same inputs and results for a single step.
#[derive(Clone, Debug)]
pub struct Loop {
    body: Subgraph,
    kind: Kind,
    carries: usize,
    sequences: usize,
}

impl Loop {
    /// Returns the graph of one step.
    pub fn body(&self) -> &Subgraph {
        &self.body
    }

    /// The number of tensors in the carry.
    pub fn carries(&self) -> usize {
        self.carries
    }

    /// Returns the number of sequences. With none, the loop runs while the carry's first tensor is
    /// true.
    pub fn sequences(&self) -> usize {
        self.sequences
    }

    /// Returns whether the loop runs from the last slice to the first. Each result keeps its
    /// slice's position.
    pub fn is_reversed(&self) -> bool {
        self.kind.is_reversed
    }

    /// The positions of the carry, of the sequences and of the other inputs.
    fn groups(&self) -> [Range<usize>; 3] {
        let shared = self.carries + self.sequences;
        [0..self.carries, self.carries..shared, shared..self.body.input_count()]
    }

    /// Runs the loop, and returns its results. If `keeps_carries`, the stacked carries from before
    /// each step follow them.
    fn run(&self, inputs: &[Tensor], keeps_carries: bool) -> Result<Vec<Tensor>> {
        let [carry, sequences, shared] = self.groups().map(|group| inputs[group].to_vec());
        let (carry, results) = looped(self.kind, &carry, &sequences, |carry, slices| {
            let mut next = self.body.run([&carry[..], slices, &shared].concat())?;
            let mut results = next.split_off(self.carries);
            results.extend(carry.iter().filter(|_| keeps_carries).cloned());
            Ok((next, results))
        })?;
        Ok([carry, results].concat())
    }

    pub(super) fn inlined(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.run(&self.placed(inputs.iter().copied())?, false)
    }

    /// Moves each input to the device on which the body expects it.
    fn placed<'a>(&self, inputs: impl Iterator<Item = &'a Tensor>) -> Result<Vec<Tensor>> {
        inputs
            .zip(self.body.graph().inputs())
            .map(|(x, (_, input))| x.to(input.spec().device()))
            .collect()
    }
}

impl Op for Loop {
    fn name(&self) -> &str {
        self.kind.name()
    }

    fn takes_complex(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let count = self.body.input_count();
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        let [carry, sequences, _] =
            self.groups().map(|group| Vec::from_iter(inputs[group].iter().copied().cloned()));
        let length = self.kind.length(&carry, &sequences)?;
        let result = |(index, spec): (usize, Spec)| {
            let dims = match carry.get(index) {
                Some(x) => x.dims().to_vec(),
                None => [&[length], spec.dims()].concat(),
            };
            Spec::with_dims(&dims, spec.dtype(), spec.device())
        };
        Ok(self.body.result_specs().into_iter().enumerate().map(result).collect())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        Some(Box::new(Self { body: self.body.map_sizes(replace), ..*self }))
    }

    /// Runs the loop eagerly. During capture, the op doesn't decompose and is recorded whole.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let is_captured = has_placeholder(inputs) || Recorder::current().is_some();
        (!is_captured).then(|| self.inlined(inputs).map(Outputs::from_iter)).transpose()
    }

    /// The forward loop keeps the carry before each step. A scan in the other direction then computes each
    /// step again, and takes its gradient.
    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let (op, inputs) = (self.clone(), self.placed(forward.all_inputs().iter())?);
        let mut outputs = self.run(&inputs, true)?;
        let history = outputs.split_off(outputs.len() - self.carries);
        let zeros = outputs.iter().map(|y| y.full_like(0)).collect::<Result<Vec<_>>>()?;
        forward.provide(outputs.into_iter().collect());
        // Any float in the carry may pass a gradient on to an earlier step.
        let is_wanted = |(index, x): (usize, &Tensor)| {
            if index < self.carries { x.dtype().is_differentiable() } else { forward.wants(index) }
        };
        let wanted = Vec::from_iter(inputs.iter().enumerate().map(is_wanted));
        Ok(Some(Derivative::joint(move |at_outputs| {
            op.backward(&inputs, &history, or_else(at_outputs, &zeros), &wanted)
        })))
    }

    /// The rule is a loop over the batched body, with the steps before the samples in each sequence.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let mut is_batched =
            Vec::from_iter((0..batch.inputs().len()).map(|index| batch.is_batched(index)));
        // What is batched after one step must be so from the start.
        loop {
            let after = divergent::batched_results(self.body.graph(), &is_batched);
            let Some(index) = (0..self.carries).find(|&index| after[index] && !is_batched[index])
            else {
                break;
            };
            is_batched[index] = true;
        }
        ensure!(
            !(self.kind.has_condition && is_batched[0]),
            Context,
            "the number of steps could differ between the samples of the `vmap`; use `while_loop`"
        );
        let [_, sequences, _] = self.groups();
        let input = |index: usize| match is_batched[index] {
            true if sequences.contains(&index) => batch.batched(index)?.transpose(0, 1),
            true => batch.batched(index),
            false => Ok(batch.inputs()[index].clone()),
        };
        let inputs =
            self.placed((0..is_batched.len()).map(input).collect::<Result<Vec<_>>>()?.iter())?;
        let [carry, sequences, shared] = self.groups().map(|group| inputs[group].to_vec());
        let is_shared = |result: usize| result < self.carries && !is_batched[result];
        let (carry, stacked) = looped(self.kind, &carry, &sequences, |carry, slices| {
            let inputs = [&carry[..], slices, &shared].concat();
            let mut next =
                map_batched(&inputs, &is_batched, is_shared, |inputs| self.body.run(inputs))?;
            let results = next.split_off(self.carries);
            Ok((next, results))
        })?;
        let stacked = stacked.iter().map(|y| y.transpose(0, 1));
        batch.sharing(carry.into_iter().map(Ok).chain(stacked).collect::<Result<_>>()?)
    }
}

impl Loop {
    fn backward(
        &self,
        inputs: &[Tensor],
        history: &[Tensor],
        mut at_carry: Vec<Tensor>,
        wanted: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        let [carries, sequences, shared] = self.groups();
        let zeros = |tensors: &[Tensor], wanted: &[bool]| -> Result<Vec<Option<Tensor>>> {
            tensors
                .iter()
                .zip(wanted)
                .map(|(x, wanted)| wanted.then(|| x.full_like(0)).transpose())
                .collect()
        };
        let mut stepped =
            [history, &inputs[sequences.clone()], &at_carry.split_off(self.carries)].concat();
        if self.kind.has_condition {
            // Each stacked tensor has its own symbol for the number of steps, so give them all the
            // same one.
            let steps = stepped[0].dim(0)?;
            for x in &mut stepped {
                *x = crate::renamed::renamed(x, &[&[steps], &x.dims()[1..]].concat())?;
            }
        }
        let first = (at_carry, zeros(&inputs[shared.clone()], &wanted[shared.clone()])?);
        let kind = Kind { has_condition: false, is_reversed: !self.kind.is_reversed };
        let ((at_carry, at_shared), at_sequences) =
            looped(kind, &first, &stepped, |(at_next, sums), slices| {
                let (given, at_results) = slices.split_at(sequences.end);
                let starts = [zeros(given, wanted)?, sums.clone()].concat();
                let all = [given, &inputs[shared.clone()]].concat();
                let gradients = pull_back(&all, starts, [at_next, at_results].concat(), |all| {
                    self.body.run(all)
                })?;
                let gradients = spread(gradients, wanted);
                let at_carry = or_else(&gradients[carries.clone()], at_next);
                Ok((
                    (at_carry, gradients[shared.clone()].to_vec()),
                    gradients[sequences.clone()].to_vec(),
                ))
            })?;
        let at_carry =
            at_carry.into_iter().zip(wanted).map(|(gradient, wanted)| wanted.then_some(gradient));
        Ok(at_carry.chain(at_sequences).chain(at_shared).collect())
    }
}
