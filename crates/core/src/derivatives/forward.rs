//! Forward mode: a context that carries a tangent beside each tensor.

use std::sync::Arc;

use super::outside_use::call_with_lent;
use super::tape::transposed;
use super::{needs_rule, through_parts};
use crate::adapt::Leaf;
use crate::context::{Call, Context, Key, attributed_to, caller};
use crate::error::ensure;
use crate::op::derivative::{Changes, Forwards};
use crate::op::{Derivative, Forward, Op, Outputs, Spec, apply};
use crate::{Adapt, Result, Tensor, size, within};

/// The value of `function` at `at`, and how fast it changes as `at` moves along `direction`.
///
/// It takes one pass and keeps no activation, so it suits few inputs and many outputs. Both may be
/// any [`Adapt`] values, and only the parameters of `at` move.
///
/// ```
/// use overdub::prelude::*;
///
/// let x = Tensor::from_vec(vec![3.0f32], [])?;
/// let (square, slope) = jvp(&x, &x.full_like(1)?, |x| x * x)?;
/// assert_eq!((square.item::<f32>()?, slope.item::<f32>()?), (9.0, 6.0));
/// # Ok::<(), overdub::Error>(())
/// ```
#[track_caller]
pub fn jvp<T: Adapt, U: Adapt>(
    at: &T,
    direction: &T,
    body: impl FnOnce(&T) -> Result<U>,
) -> Result<(U, U)> {
    let (context, mut direction) = (Arc::new(Tangents(Key::new())), direction.tensors()?);
    let (key, carrier, line) = (&context.0, Arc::clone(&context), caller());
    let has_tangent = move |x: &Tensor| carrier.0.get(x).is_some();
    let attach = |leaf: Leaf<'_>| {
        let tangent =
            Spec::like(leaf.tensor()).matching(leaf.path(), direction.remove(leaf.path()));
        let change = tangent.map_err(|error| error.in_op_at("jvp", &[], line))?;
        Ok(key.attach(leaf.tensor(), Tangent { is_masked: !change.count().is(1), change }))
    };
    let run =
        || within(Arc::clone(&context), || call_with_lent(at, line, attach, has_tangent, body));
    let (output, _) = key.requiring(run)?;
    let tangent = |y: &Tensor| {
        key.get(y).map_or_else(|| y.full_like(0), |tangent| Ok(tangent.change.clone()))
    };
    let tangents = attributed_to(caller(), || output.adapt(|leaf| tangent(leaf.tensor())))?;
    Ok((output.adapt(|leaf| Ok(key.strip(leaf.tensor())))?, tangents))
}

struct Tangents(Key<Tangent>);

struct Tangent {
    change: Tensor,
    /// Whether the tangent's zeros may stand for elements that were masked out: see
    /// `Derivative::masking_nothing`.
    is_masked: bool,
}

impl Context for Tangents {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let carried = || call.inputs().iter().map(|x| self.0.get(x));
        let tangents: Changes = carried().map(|tangent| Some(tangent?.change.clone())).collect();
        let wanted: Vec<_> = tangents.iter().map(Option::is_some).collect();
        if !wanted.contains(&true) {
            return call.proceed();
        }
        let stripped = self.0.strip_all(call.inputs());
        let plain = Vec::from_iter(stripped.iter().map(|x| &**x));
        let mut forward = Forward::new(call.with_handles(&plain), &wanted, true);
        if !needs_rule(&call) {
            return forward.finish();
        }
        let Some(mut derivative) = call.op().derivative(&mut forward)? else {
            return through_parts(call);
        };
        let outputs = forward.finish()?;
        let are_inputs_masked = carried().flatten().any(|tangent| tangent.is_masked);
        let is_masked = are_inputs_masked || !derivative.masks_nothing;
        derivative.keep(&wanted);
        let (op, specs) = (call.op(), call.specs());
        let push = || push_forward(&derivative, op, &plain, specs, &tangents, are_inputs_masked);
        let mut results = attributed_to(call.location(), push)?.into_iter();
        let attach =
            |y: &Tensor| match results.next().flatten().filter(|_| y.dtype().is_differentiable()) {
                Some(tangent) => {
                    let (found, shape) = (tangent.dims(), y.dims());
                    ensure!(
                        size::must_match(found, shape),
                        Invalid,
                        "a rule gave a tangent of {found:?} for the shape {shape:?}"
                    );
                    Ok(self.0.attach(y, Tangent { change: tangent, is_masked }))
                }
                None => Ok(y.clone()),
            };
        outputs.iter().map(attach).collect()
    }
}

/// Returns the tangents at an op's results. `derivative` has backward rules only for the inputs
/// that have tangents.
pub(crate) fn push_forward(
    derivative: &Derivative,
    op: &dyn Op,
    inputs: &[&Tensor],
    specs: &[Spec],
    tangents: &[Option<Tensor>],
    is_masked: bool,
) -> Result<Changes> {
    let total = |terms: &mut dyn Iterator<Item = Result<Tensor>>| {
        let sum = terms.reduce(|sum, term| sum? + term);
        Ok(vec![sum.map(|sum| sum?.broadcast_to(specs[0].dims())).transpose()?])
    };
    match &derivative.forwards {
        Some(Forwards::Rule(rule)) => rule(tangents),
        Some(Forwards::Linear) => {
            let change = |(x, tangent): (&&Tensor, &Option<Tensor>)| match tangent {
                None if x.dtype().is_differentiable() => x.full_like(0),
                _ => Ok(tangent.as_ref().unwrap_or(x).clone()),
            };
            let changes = inputs.iter().zip(tangents).map(change).collect::<Result<Vec<_>>>()?;
            Ok(apply(op, &Vec::from_iter(&changes))?.iter().cloned().map(Some).collect())
        }
        Some(Forwards::Bilinear) => total(&mut (0..inputs.len()).filter_map(|index| {
            let mut changed = inputs.to_vec();
            changed[index] = tangents[index].as_ref()?;
            Some(apply(op, &changed).and_then(Outputs::one))
        })),
        None => {
            if let Some(slopes) = derivative.slopes().filter(|_| specs.len() == 1) {
                return total(&mut slopes.filter_map(|input| {
                    Some(input.apply(tangents.get(input.index)?.as_ref()?, is_masked))
                }));
            }
            if !derivative.has_backward_rule() {
                return Ok(Vec::new());
            }
            let shapes = Vec::from_iter(tangents.iter().map(|x| x.as_ref().map(Tensor::dims)));
            let pull_back =
                |at_outputs: &[Option<Tensor>]| derivative.gradients(at_outputs, false, &shapes);
            let floats =
                specs.iter().map(|spec| spec.dtype().is_differentiable().then(|| spec.clone()));
            transposed(&Vec::from_iter(floats), pull_back, tangents)
        }
    }
}
