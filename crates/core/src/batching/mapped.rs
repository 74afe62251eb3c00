//! An op that has no batching rule, over a whole batch, as one op.

use super::{Level, Moment};
use crate::backend::Storage;
use crate::context::{Call, Context, without_contexts};
use crate::derivatives::{backward_rule, push_forward};
use crate::error::ensure;
use crate::op::derivative::Changes;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, apply};
use crate::{Error, ErrorKind, Result, Size, Tensor, within};

/// A composite op that applies another to each sample of a batch. It has that op's name and inputs.
///
/// [`vmap`](crate::vmap) makes it for an op whose [batching rule](Op::batch) is missing or has
/// declined. Staying whole, the op keeps its own derivative, and a graph needn't know the batch's
/// size until it runs.
#[derive(Clone, Debug)]
pub struct Mapped {
    op: Box<dyn Op>,
    is_batched: Vec<bool>,
}

impl Mapped {
    /// The op that is applied to each sample.
    pub fn op(&self) -> &dyn Op {
        &*self.op
    }

    pub(super) fn apply(op: &dyn Op, batch: &Batch<'_>) -> Result<Outputs> {
        let is_batched = (0..batch.inputs().len()).map(|index| batch.is_batched(index)).collect();
        apply(&Self { op: op.to_owned(), is_batched }, batch.inputs())
    }

    /// Whether decomposing the op would lose something: a derivative rule, which may differ on
    /// purpose from that of its parts, or the freedom of an inner batch's size.
    pub(super) fn must_stay_whole(call: Call<'_>) -> bool {
        /// Ends a rule at its first op, by which time the rule is known to exist.
        struct Stop;

        impl Context for Stop {
            fn intercept(&self, _: Call<'_>) -> Result<Outputs> {
                Err(Error::new(ErrorKind::Context, "the rule was only asked whether it exists"))
            }
        }

        let wanted = Vec::from_iter(call.inputs().iter().map(|x| x.dtype().is_differentiable()));
        let ask = |pushes_forward: bool| {
            let outputs = call.specs().iter().map(|spec| Storage::placeholder(spec, ()));
            let mut forward = Forward::new(call, &wanted, pushes_forward);
            forward.provide(outputs.collect::<Result<_>>()?);
            without_contexts(|| within(Stop, || call.op().derivative(&mut forward)))
        };
        let has_rule = |pushes_forward: bool| !matches!(ask(pushes_forward), Ok(None));
        call.op().is::<Self>() || (wanted.contains(&true) && (has_rule(false) || has_rule(true)))
    }

    /// Starts a `vmap` over this op's inputs, and returns it with the inner op's inputs.
    fn enter(&self, inputs: &[&Tensor]) -> Result<(Level, Vec<Tensor>)> {
        let count = self.is_batched.len();
        ensure!(inputs.len() == count, Invalid, "expected {count} inputs, not {}", inputs.len());
        let first = self.is_batched.iter().position(|&is_batched| is_batched).unwrap_or_default();
        let level = Level { start: Moment::advance(), size: inputs[first].dim(0)? };
        let sample = |(&x, &is_batched): (&&Tensor, &bool)| {
            if !is_batched {
                return Ok(x.clone());
            }
            ensure!(x.dim(0)?.must_equal(level.size), Invalid, "the batches differ in size");
            level.sample(x.clone())
        };
        Ok((level, inputs.iter().zip(&self.is_batched).map(sample).collect::<Result<_>>()?))
    }
}

impl Op for Mapped {
    fn name(&self) -> &str {
        self.op.name()
    }

    fn takes_complex(&self) -> bool {
        self.op.takes_complex()
    }

    fn encodes_reals(&self) -> bool {
        self.op.encodes_reals()
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let (level, samples) = self.enter(inputs)?;
        let specs = self.op.infer(&Vec::from_iter(&samples))?;
        Ok(specs.iter().map(|spec| level.batched_spec(spec)).collect())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let op = self.op.map_sizes(replace)?;
        Some(Box::new(Self { op, is_batched: self.is_batched.clone() }))
    }

    /// The op's rule is asked again, since it may have declined only because the batch's size varied.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (op, (level, samples)) = (self.op(), self.enter(inputs)?);
        let samples = Vec::from_iter(&samples);
        let specs = op.infer(&samples)?;
        let batch = Batch::new(level, &samples, &specs);
        let mut results = op.batch(&batch)?;
        if results.is_none() {
            results = batch.decomposed(op)?;
        }
        if results.is_none() {
            results = batch.looped(op)?;
        }
        let results = batch.samples_of(&results.unwrap_or_default())?;
        results.iter().map(|y| level.batched(y)).collect::<Result<_>>().map(Some)
    }

    /// The derivative is the inner op's, under `vmap`. Zeros that reach it are taken to be masks.
    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let (level, samples) = self.enter(forward.inputs)?;
        let (inputs, wanted, pushes_forward) =
            (&Vec::from_iter(&samples), forward.wanted, forward.pushes_forward);
        let mut inner =
            Forward { op: self.op(), inputs, call: None, wanted, pushes_forward, outputs: None };
        let rule = within(level, || match pushes_forward {
            true => self.op.derivative(&mut inner),
            false => backward_rule(&mut inner),
        });
        let Some(mut rule) = rule? else { return Ok(None) };
        rule.keep(wanted);
        if let Some(outputs) = inner.outputs {
            forward.provide(outputs.iter().map(|y| level.batched(y)).collect::<Result<_>>()?);
        }
        let (op, is_constant) = (self.clone(), !rule.has_backward_rule());
        Ok(Some(match pushes_forward {
            true => Derivative::new()
                .pushforward(move |tangents| op.tangents(level, &rule, &samples, tangents)),
            false if is_constant => Derivative::new(),
            false => {
                let specs =
                    samples.iter().zip(wanted).map(|(x, wanted)| wanted.then(|| Spec::like(x)));
                let specs = Vec::from_iter(specs);
                Derivative::joint(move |at_outputs| op.gradients(level, &rule, &specs, at_outputs))
            }
        }))
    }
}

impl Mapped {
    fn tangents(
        &self,
        level: Level,
        rule: &Derivative,
        samples: &[Tensor],
        at_inputs: &[Option<Tensor>],
    ) -> Result<Changes> {
        let at_samples = map_changes(at_inputs, |index, tangent| match self.is_batched[index] {
            true => level.sample(tangent.clone()),
            false => Ok(tangent.clone()),
        })?;
        let samples = Vec::from_iter(samples);
        let specs = self.op.infer(&samples)?;
        let push = || push_forward(rule, self.op(), &samples, &specs, &at_samples, true);
        map_changes(&within(level, push)?, |_, tangent| level.batched(tangent))
    }

    /// `wanted` has the spec of one sample of each input that needs a gradient.
    fn gradients(
        &self,
        level: Level,
        rule: &Derivative,
        wanted: &[Option<Spec>],
        at_outputs: &[Option<Tensor>],
    ) -> Result<Changes> {
        let at_samples = map_changes(at_outputs, |_, gradient| level.sample(gradient.clone()))?;
        let shapes = Vec::from_iter(wanted.iter().map(|spec| spec.as_ref().map(Spec::dims)));
        let gradients = within(level, || rule.gradients(&at_samples, true, &shapes))?;
        map_changes(&gradients, |index, gradient| match self.is_batched[index] {
            true => level.batched(gradient),
            false => level.batched(gradient)?.sum(0),
        })
    }
}

/// Applies `change` to each gradient or tangent that isn't zero, with its index.
fn map_changes(
    changes: &[Option<Tensor>],
    change: impl Fn(usize, &Tensor) -> Result<Tensor>,
) -> Result<Changes> {
    let changed = |(index, x): (usize, &Option<Tensor>)| x.as_ref().map(|x| change(index, x));
    changes.iter().enumerate().map(changed).map(Option::transpose).collect()
}
