//! Branches and loops that depend on tensors.
//!
//! On concrete tensors, they run as ordinary Rust control flow. During capture, each closure is
//! captured once, and becomes a graph that an op owns.

mod body;
mod cond;
mod divergent;
mod looping;
mod subgraph;

pub use cond::{Cond, cond};
pub use looping::{Loop, scan, scan_while, while_loop};
use overdub_core::adapt::Outline;
use overdub_core::context::Outputs;
use overdub_core::op::Op;
use overdub_core::{Adapt, DType, Result, Size, Tensor, ensure, size};
pub use subgraph::Subgraph;

use crate::flat::Flat;

/// Runs a control-flow op with its graphs' ops sent through the current contexts. Returns `None`
/// for any other op.
pub(crate) fn inlined(op: &dyn Op, inputs: &[&Tensor]) -> Option<Result<Outputs>> {
    let results = match (op.downcast_ref::<Cond>(), op.downcast_ref::<Loop>()) {
        (Some(op), _) => op.inlined(inputs),
        (_, Some(op)) => op.inlined(inputs),
        _ => return None,
    };
    Some(results.map(Outputs::from_iter))
}

/// The graphs that an op owns.
pub(crate) fn subgraphs(op: &dyn Op) -> &[Subgraph] {
    match (op.downcast_ref::<Cond>(), op.downcast_ref::<Loop>()) {
        (Some(op), _) => op.branches(),
        (_, Some(op)) => std::slice::from_ref(op.body()),
        _ => &[],
    }
}

fn check_predicate(predicate: &Tensor) -> Result<()> {
    ensure!(
        predicate.dtype() == DType::Bool,
        DType,
        "the condition must be a bool, not {}",
        predicate.dtype()
    );
    let dims = predicate.dims();
    ensure!(
        predicate.count().must_equal(1),
        Invalid,
        "the condition must be one bool, not {dims:?}"
    );
    Ok(())
}

fn has_placeholder(tensors: &[&Tensor]) -> bool {
    tensors.iter().any(|x| x.storage().is_placeholder())
}

/// The parts of a value other than its tensors. A graph can't select or change these parts.
struct Frame<T> {
    skeleton: T,
    outline: Outline,
    sizes: Vec<Size>,
}

impl<T: Adapt> Frame<T> {
    fn split(value: &T) -> Result<(Self, Vec<Tensor>)> {
        let (Flat { tensors, sizes }, skeleton) = Flat::split(value)?;
        Ok((Self { outline: Outline::of(&skeleton)?, skeleton, sizes }, tensors))
    }

    fn is_like(&self, other: &Self) -> bool {
        self.outline == other.outline && size::are_same(&self.sizes, &other.sizes)
    }

    /// Checks that a graph may use this frame in place of `other`. `what` names the two in the
    /// error.
    fn check_stands_for(&self, other: &Self, what: &str) -> Result<()> {
        ensure!(
            self.is_like(other),
            Captured,
            "{what} differ in their structure or their plain data"
        );
        let opaque = self.outline.opaque_field();
        ensure!(
            opaque.is_none(),
            Captured,
            "{what} {}",
            crate::compile::cannot_compare(opaque.unwrap_or_default())
        );
        Ok(())
    }

    fn fill(&self, tensors: &[Tensor]) -> Result<T> {
        Flat::from(tensors.to_vec()).fill(&self.skeleton)
    }
}

/// Backpropagates `at_outputs` through `function`. For each input that has an entry in `starts`, it
/// returns that entry plus the input's gradient.
fn pull_back(
    inputs: &[Tensor],
    starts: Vec<Option<Tensor>>,
    at_outputs: Vec<Tensor>,
    function: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let wanted = inputs.iter().zip(&starts).map(|(x, start)| start.as_ref().map(|_| x.clone()));
    // The inputs are also returned as results, so that `starts` is added to their gradients and
    // none counts as unused.
    let (_, pullback) = overdub_core::vjp(&Vec::from_iter(wanted), |lent| {
        Ok((function(or_else(lent, inputs))?, lent.clone()))
    })?;
    Ok(pullback.apply_once(&(at_outputs, starts))?.into_iter().flatten().collect())
}

/// Runs `function` under `vmap`, over those of its inputs that are batched. Its results are batched
/// too, but for those that `is_shared` knows by their index to depend on no batched input.
fn map_batched(
    inputs: &[Tensor],
    is_batched: &[bool],
    is_shared: impl Fn(usize) -> bool,
    function: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let batch = inputs.iter().zip(is_batched).map(|(x, is_batched)| is_batched.then(|| x.clone()));
    let mut results = Vec::new();
    let batched = overdub_core::vmap(&Vec::from_iter(batch), |samples| {
        results = function(or_else(samples, inputs))?;
        let mapped =
            results.iter().enumerate().map(|(index, y)| (!is_shared(index)).then(|| y.clone()));
        Ok(Vec::from_iter(mapped))
    })?;
    Ok(or_else(&batched, &results))
}

/// Returns each of `tensors`, with the default at the same index in place of a missing one.
fn or_else(tensors: &[Option<Tensor>], defaults: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().zip(defaults).map(|(x, default)| x.as_ref().unwrap_or(default).clone()).collect()
}

/// Returns an entry per input: the next of `gradients` if the input is wanted, and `None` if not.
fn spread(gradients: Vec<Tensor>, wanted: &[bool]) -> Vec<Option<Tensor>> {
    let mut gradients = gradients.into_iter();
    wanted.iter().map(|&is_wanted| is_wanted.then(|| gradients.next()).flatten()).collect()
}
