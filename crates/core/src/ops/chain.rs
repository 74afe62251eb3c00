//! Several element-wise ops as one, so that a back end can make one pass over memory.

use overdub_kernels::elementwise::chain::Step;

use crate::error::ensure;
use crate::op::{Activation, Batch, Op, Outputs, Primitive, Signature, Spec, run};
use crate::size::{self, Sizes};
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// A composite op that runs several element-wise steps, and returns the last step's result. Its
/// inputs are floats of one type and masks, which all broadcast together.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Chain {
    steps: Vec<(Box<dyn Op>, Vec<usize>)>,
    kernel: Vec<Step>,
    /// The fewest inputs allowed. With fewer, some step would read its own result or a later one.
    least_inputs: usize,
}

impl Chain {
    /// A chain with no steps yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether `op` can be a step, assuming that its inputs are floats, except for a `Select`'s
    /// mask.
    pub fn accepts(op: &dyn Op) -> bool {
        (1..=3).any(|count| step(op, &[0; 3][..count]).is_some())
    }

    /// Adds a step. Its `operands` are positions among the inputs followed by the earlier steps.
    pub fn then(mut self, op: &dyn Op, operands: &[usize]) -> Result<Self> {
        let refusal =
            || Error::new(ErrorKind::Unsupported, format!("{} can't be chained", op.name()));
        self.kernel.push(step(op, operands).ok_or_else(refusal)?);
        let reach = operands.iter().max().map_or(0, |last| last.saturating_add(1));
        self.least_inputs = self.least_inputs.max(reach.saturating_sub(self.steps.len()));
        self.steps.push((op.to_owned(), operands.to_vec()));
        Ok(self)
    }

    /// Each step's op and operands.
    pub fn steps(&self) -> impl Iterator<Item = (&dyn Op, &[usize])> {
        self.steps.iter().map(|(op, operands)| (&**op, &operands[..]))
    }

    pub(crate) fn kernel(&self) -> &[Step] {
        &self.kernel
    }
}

fn step(op: &dyn Op, operands: &[usize]) -> Option<Step> {
    Some(match (op.primitive(), operands) {
        (Some(Primitive::Unary(op)), &[x]) => Step::Unary(op.kernel(), [x]),
        (Some(Primitive::Math(op)), &[x]) => Step::Math(op.kernel(), [x]),
        (Some(Primitive::Binary(op)), &[a, b]) => Step::Binary(op.kernel(), [a, b]),
        (Some(Primitive::Compare(op)), &[a, b]) => Step::Compare(op.kernel(), [a, b]),
        (Some(Primitive::Select(_)), &[mask, a, b]) => Step::Select([mask, a, b]),
        (None, &[x]) => Step::Activation(op.downcast_ref::<Activation>()?.kernel()?, [x]),
        _ => return None,
    })
}

impl Op for Chain {
    fn name(&self) -> &str {
        "chain"
    }

    fn signature(&self) -> Option<Signature> {
        let steps =
            self.steps.iter().map(|(op, operands)| Some((op.signature()?, operands.clone())));
        Some(Signature::of(&steps.collect::<Option<Vec<_>>>()?))
    }

    fn accumulates(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let mut numbers = inputs.iter().filter(|x| x.dtype() != DType::Bool);
        let Some(first) = numbers.next().filter(|_| !self.steps.is_empty()) else {
            return Err(Error::new(ErrorKind::Invalid, "there is nothing to compute"));
        };
        first.expect_float()?;
        numbers.try_for_each(|x| x.expect_dtype(first.dtype()))?;
        ensure!(inputs.len() >= self.least_inputs, Invalid, "a step reads a later one");
        let shape =
            inputs.iter().try_fold(Sizes::new(), |all, x| size::broadcast(&all, x.dims()))?;
        Ok(Spec::sized(&shape, first).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let mut values = Vec::from_iter(inputs.iter().copied().cloned());
        for (op, operands) in self.steps() {
            values.push(run(op, &Vec::from_iter(operands.iter().map(|&x| &values[x])))?);
        }
        Ok(Some(values[values.len() - 1].broadcast_to(self.infer(inputs)?[0].dims())?.into()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.elementwise(self)
    }
}
