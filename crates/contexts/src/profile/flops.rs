//! Counting an op's arithmetic, as it is defined and not as some fast algorithm does it.

use std::sync::{Arc, Mutex};

use overdub_core::backend::Storage;
use overdub_core::context::{Call, Context, Outputs, without_contexts};
use overdub_core::op::*;
use overdub_core::{Result, Tensor, within};

use crate::host::len;
use crate::lock;
use crate::symbolic::only_moves;

/// Returns an op's FLOP count, if it is known without decomposing the op. A multiply-add counts as
/// two, and any function of one element as one.
pub(super) fn direct(call: Call<'_>) -> Option<u64> {
    let (op, inputs, results) = (call.op(), call.inputs(), call.specs().first().map_or(0, len));
    let count = if only_moves(op)
        || op.is_effect()
        || op.is::<Full>()
        || op.is::<Cast>()
        || op.is::<Uniform>()
    {
        0
    } else if op.is::<MatMul>() {
        2 * results * inputs[0].shape()[inputs[0].rank() - 1]
    } else if let Some(Convolution { pass, weight, .. }) = op.downcast_ref() {
        let outputs = match pass {
            ConvPass::Forward => results,
            ConvPass::InputGrad => inputs[0].len(),
            ConvPass::WeightGrad => inputs[1].len(),
        };
        2 * outputs * weight[1..].iter().product::<usize>()
    } else if op.is::<IntegerProduct>() {
        let (weights, outputs) = (inputs[3].len(), inputs[4].len());
        2 * results * (weights / outputs.max(1))
    } else if let Some(Pooling { options, .. }) = op.downcast_ref() {
        results * options.size().for_axes(inputs[0].rank() - 2).ok()?.iter().product::<usize>()
    } else if op.is::<Reduce>() || op.is::<Locate>() || op.is::<Scatter>() || op.is::<PoolingGrad>()
    {
        inputs[0].len()
    } else if Chain::accepts(op) || op.is::<Activation>() || op.is::<ActivationGrad>() {
        results
    } else {
        return None;
    };
    Some(count as u64)
}

/// Adds up the counts of the ops that it sees, and runs none of them.
#[derive(Default)]
struct Tally(Mutex<u64>);

fn placeholders(specs: impl Iterator<Item = Spec>) -> Result<Outputs> {
    specs.map(|spec| Storage::placeholder(&spec, ())).collect()
}

impl Context for Tally {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let Some(count) = direct(call) else {
            return crate::symbolic::through_parts(call, "counting");
        };
        *lock(&self.0) += count;
        placeholders(call.specs().iter().cloned())
    }
}

/// Returns the FLOP count of an op's decomposition, or `None` if some part has no known count.
pub(super) fn of_parts(call: Call<'_>) -> Option<u64> {
    let inputs = placeholders(call.inputs().iter().map(|x| Spec::like(x))).ok()?;
    let tally = Arc::new(Tally::default());
    without_contexts(|| {
        within(Arc::clone(&tally), || apply(call.op(), &Vec::<&Tensor>::from_iter(inputs.iter())))
    })
    .ok()?;
    Some(*lock(&tally.0))
}
