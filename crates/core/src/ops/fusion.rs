//! Several ops as one, for a back end that generates kernels.

use crate::backend::Storage;
use crate::error::ensure;
use crate::op::{Op, Outputs, Signature, Spec, apply};
use crate::{Result, Tensor};

/// A composite op that runs several steps, so that a back end can keep the values between them out of
/// memory. Unlike a [`Chain`](crate::op::Chain), it may mix types, have several results, and hold
/// reductions and norms.
///
/// A value is named by its position among the inputs, followed by the results of each step.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Fusion {
    steps: Vec<(Box<dyn Op>, Vec<usize>)>,
    results: Vec<usize>,
    is_in_place: bool,
}

impl Fusion {
    /// A fusion with no steps yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a step that reads these values.
    pub fn then(mut self, op: &dyn Op, operands: &[usize]) -> Self {
        self.steps.push((op.to_owned(), operands.to_vec()));
        self
    }

    /// Makes these values the op's results.
    pub fn returning(self, results: &[usize]) -> Self {
        Self { results: results.to_vec(), ..self }
    }

    /// Lets each result overwrite the input at the same position, if that is [donated](Op::donated).
    pub fn in_place(self) -> Self {
        Self { is_in_place: true, ..self }
    }

    /// Each step's op and operands.
    pub fn steps(&self) -> impl Iterator<Item = (&dyn Op, &[usize])> {
        self.steps.iter().map(|(op, operands)| (&**op, &operands[..]))
    }

    /// The values that are its results.
    pub fn results(&self) -> &[usize] {
        &self.results
    }

    /// Returns the specs of each step's results, for these inputs.
    pub fn step_specs(&self, inputs: &[&Tensor]) -> Result<Vec<Outputs<Spec>>> {
        let mut all = Vec::new();
        self.run(inputs, |op, operands| {
            all.push(op.infer(operands)?);
            all[all.len() - 1].iter().map(|spec| Storage::placeholder(spec, ())).collect()
        })?;
        Ok(all)
    }

    /// Runs each step with `apply`, and returns the results.
    fn run(
        &self,
        inputs: &[&Tensor],
        mut apply: impl FnMut(&dyn Op, &[&Tensor]) -> Result<Outputs>,
    ) -> Result<Outputs> {
        fn picked<'a>(values: &'a [Tensor], positions: &[usize]) -> Result<Vec<&'a Tensor>> {
            let exist = positions.iter().all(|&position| position < values.len());
            ensure!(exist, Invalid, "it reads a value before that is made");
            Ok(positions.iter().map(|&position| &values[position]).collect())
        }
        let mut values = Vec::from_iter(inputs.iter().copied().cloned());
        for (op, operands) in self.steps() {
            ensure!(!op.is_effect(), Invalid, "{} is an effect, so it can't be fused", op.name());
            let results = apply(op, &picked(&values, operands)?)?;
            values.extend_from_slice(&results);
        }
        Ok(picked(&values, &self.results)?.into_iter().cloned().collect())
    }
}

impl Op for Fusion {
    fn name(&self) -> &str {
        "fusion"
    }

    fn signature(&self) -> Option<Signature> {
        let steps =
            self.steps.iter().map(|(op, operands)| Some((op.signature()?, operands.clone())));
        Some(Signature::of(&(
            steps.collect::<Option<Vec<_>>>()?,
            self.results.clone(),
            self.is_in_place,
        )))
    }

    fn donated(&self) -> usize {
        if self.is_in_place { self.results.len() } else { 0 }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        ensure!(
            !self.steps.is_empty() && !self.results.is_empty(),
            Invalid,
            "there is nothing to compute"
        );
        ensure!(inputs.len() >= self.donated(), Invalid, "a result has no input to overwrite");
        let placeholders = |op: &dyn Op, operands: &[&Tensor]| {
            op.infer(operands)?.iter().map(|spec| Storage::placeholder(spec, ())).collect()
        };
        Ok(self.run(inputs, placeholders)?.iter().map(Spec::like).collect())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        self.run(inputs, |op, operands| apply(op, operands)).map(Some)
    }
}
