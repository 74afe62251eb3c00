//! A choice between two branches.

use std::sync::Arc;

use overdub_core::context::{Outputs, is_mapping};
use overdub_core::op::{Batch, Derivative, Forward, Op, Spec, apply, function};
use overdub_core::{Adapt, Result, Size, Tensor, ensure};

use super::body::{Body, Cells};
use super::subgraph::on_one_device;
use super::{
    Frame, Subgraph, check_predicate, divergent, has_placeholder, map_batched, or_else, pull_back,
    spread,
};
use crate::capture::Recorder;

/// Returns the result of `if_true` if `predicate`, a single bool, is true, and that of `if_false`
/// otherwise. Only the chosen branch runs.
///
/// This is `if` for a function that may be [compiled](crate::compile), where the bool can't be read. There,
/// both results must have the same structure, types and ranks.
///
/// Under [`vmap`](overdub_core::vmap), each sample gets the result of its own branch. If the samples
/// disagree, both branches run, and their results must have the same sizes too.
///
/// ```
/// use overdub::prelude::*;
///
/// let unit = overdub::compile(|x: &Tensor| {
///     let norm = x.norm(..)?;
///     overdub::cond(&norm.gt(1)?, || x / &norm, || Ok(x.clone()))
/// });
/// assert_eq!(unit.call(&Tensor::from_vec(vec![3.0, 4.0], [2])?)?.to_vec::<f64>()?, [0.6, 0.8]);
/// assert_eq!(unit.call(&Tensor::from_vec(vec![0.3, 0.4], [2])?)?.to_vec::<f64>()?, [0.3, 0.4]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn cond<U: Adapt>(
    predicate: &Tensor,
    if_true: impl Fn() -> Result<U>,
    if_false: impl Fn() -> Result<U>,
) -> Result<U> {
    function("cond", &[predicate], || check_predicate(predicate))?;
    match predicate.storage().is_sample() && is_mapping() {
        true => divergent::cond(predicate, &if_true, &if_false),
        false => branch(predicate, &if_true, &if_false),
    }
}

/// [`cond`], for a predicate that is the same for every sample.
#[track_caller]
pub(super) fn branch<U: Adapt>(
    predicate: &Tensor,
    if_true: &dyn Fn() -> Result<U>,
    if_false: &dyn Fn() -> Result<U>,
) -> Result<U> {
    let Some(outer) = Recorder::current().filter(|_| has_placeholder(&[predicate])) else {
        return if predicate.item()? { if_true() } else { if_false() };
    };
    let cells = Arc::<Cells>::default();
    let [first, second] = [(); 2].map(|()| Body::new(&outer, &cells));
    let (frame, first_results) = first.run(|| Frame::split(&if_true()?))?;
    let (other_frame, second_results) = second.run(|| Frame::split(&if_false()?))?;
    let results = function("cond", &[predicate], || {
        frame.check_stands_for(&other_frame, "the branches' results")?;
        let close = |body: &Body, results: Vec<Tensor>| {
            body.close(&[body.cell_values()?, results].concat(), &[])
        };
        let ((first, first_lifted), (second, second_lifted)) =
            (close(&first, first_results)?, close(&second, second_results)?);
        let before = cells.read()?;
        let inputs =
            [&[predicate.clone()][..], &before, &first_lifted, &before, &second_lifted].concat();
        let results =
            apply(&Cond { branches: [first, second] }, &Vec::from_iter(&on_one_device(inputs)?))?;
        cells.write(&results)?;
        Ok(results[before.len()..].to_vec())
    })?;
    frame.fill(&results)
}

/// The op behind [`cond`]. Its inputs are the predicate, the true branch's inputs, and then the
/// false branch's.
#[derive(Clone, Debug)]
pub struct Cond {
    branches: [Subgraph; 2],
}

impl Cond {
    /// Returns the true branch and the false branch, in that order.
    pub fn branches(&self) -> &[Subgraph; 2] {
        &self.branches
    }

    /// Runs one branch on its share of the op's inputs.
    fn run(&self, branch: usize, mut inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let for_false = inputs.split_off(1 + self.branches[0].input_count());
        self.branches[branch].run(if branch == 0 { inputs.split_off(1) } else { for_false })
    }

    pub(super) fn inlined(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let branch = |branch| self.run(branch, inputs.iter().copied().cloned().collect());
        cond(inputs[0], || branch(0), || branch(1))
    }
}

impl Op for Cond {
    fn name(&self) -> &str {
        "cond"
    }

    fn takes_complex(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let count = 1 + self.branches.iter().map(Subgraph::input_count).sum::<usize>();
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        check_predicate(inputs[0])?;
        let [first, second] = self.branches.each_ref().map(Subgraph::result_specs);
        let either = |(a, b): (&Spec, &Spec)| {
            let is_alike =
                (a.dtype(), a.device(), a.dims().len()) == (b.dtype(), b.device(), b.dims().len());
            ensure!(is_alike, Captured, "one branch gives {a:?}, where the other gives {b:?}");
            let mut others = b.dims().iter();
            Ok(a.map_sizes(|size| {
                let is_same = others.next().is_some_and(|&other| size.is(other));
                if is_same { size } else { Size::UNKNOWN }
            }))
        };
        first.iter().zip(&second).map(either).collect()
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        Some(Box::new(Self {
            branches: self.branches.each_ref().map(|branch| branch.map_sizes(replace)),
        }))
    }

    /// Runs the chosen branch. During capture, the op doesn't decompose and is recorded whole.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        (!has_placeholder(inputs)).then(|| self.inlined(inputs).map(Outputs::from_iter)).transpose()
    }

    /// The derivative is a `cond` on the same predicate, between the branches' backward passes.
    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let (op, inputs) = (self.clone(), forward.all_inputs());
        let wanted = Vec::from_iter((0..inputs.len()).map(|input| forward.wants(input)));
        let outputs = (0..self.branches[0].graph().outputs().len())
            .map(|index| forward.output(index)?.full_like(0));
        let zeros = outputs.collect::<Result<Vec<_>>>()?;
        Ok(Some(Derivative::joint(move |at_outputs| {
            let backward = |branch: usize| {
                let starts = inputs
                    .iter()
                    .zip(&wanted)
                    .map(|(x, wanted)| wanted.then(|| x.full_like(0)).transpose());
                // A result's size may be one that only this branch knows.
                let run = |inputs| {
                    let results = op.run(branch, inputs)?;
                    results.iter().zip(&zeros).map(|(y, zero)| reshaped_like(y, zero)).collect()
                };
                pull_back(&inputs, starts.collect::<Result<_>>()?, or_else(at_outputs, &zeros), run)
            };
            Ok(spread(cond(&inputs[0], || backward(0), || backward(1))?, &wanted))
        })))
    }

    /// The rule is a `cond` between the batched branches.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        if batch.is_batched(0) {
            return Ok(None);
        }
        let inputs = Vec::from_iter(batch.inputs().iter().copied().cloned());
        let is_batched = Vec::from_iter((0..inputs.len()).map(|index| batch.is_batched(index)));
        let run = |branch| {
            map_batched(&inputs, &is_batched, |_| false, |inputs| self.run(branch, inputs))
        };
        Ok(Some(cond(&inputs[0], || run(0), || run(1))?.into_iter().collect()))
    }
}

/// Gives `y` the symbolic sizes of `like`, which must equal those of `y` whenever this runs.
fn reshaped_like(y: &Tensor, like: &Tensor) -> Result<Tensor> {
    match overdub_core::size::are_same(y.dims(), like.dims()) {
        true => Ok(y.clone()),
        false => crate::renamed::renamed(y, like.dims()),
    }
}
