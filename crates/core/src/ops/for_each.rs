//! One op applied to many sets of inputs, so that a back end can run them all in one launch.

use crate::error::ensure;
use crate::op::{Op, Outputs, Signature, Spec, apply};
use crate::{Result, Tensor};

/// A composite op that applies an op to several *members*, each of which is a list of inputs. Its
/// results are the first member's, then the second's, and so on.
///
/// Its inputs are the [donated](Op::donated) inputs of each member in turn, and then the other inputs
/// of each. [`arrange`](Self::arrange) puts them in that order.
#[derive(Clone, Debug)]
#[must_use]
pub struct ForEach {
    op: Box<dyn Op>,
    count: usize,
}

impl ForEach {
    /// Makes the op that applies `op` to `count` members.
    pub fn new(op: &dyn Op, count: usize) -> Self {
        Self { op: op.to_owned(), count }
    }

    /// The op that each member gets.
    pub fn op(&self) -> &dyn Op {
        &*self.op
    }

    /// Returns the members' inputs in the order that this op takes them.
    pub fn arrange<T: Clone>(&self, members: &[impl AsRef<[T]>]) -> Vec<T> {
        let parts = members
            .iter()
            .map(|member| member.as_ref().split_at(self.op.donated().min(member.as_ref().len())));
        let (donated, others): (Vec<_>, Vec<_>) = parts.unzip();
        [donated, others].concat().concat()
    }

    /// Undoes [`arrange`](Self::arrange).
    pub fn members<T: Clone>(&self, inputs: &[T]) -> Result<Vec<Vec<T>>> {
        let (count, donated, given) = (self.count, self.op.donated(), inputs.len());
        let fits = count > 0 && given.is_multiple_of(count) && given / count >= donated.max(1);
        ensure!(fits, Invalid, "{given} inputs can't be shared among {count} members");
        let ((firsts, rests), others) = (inputs.split_at(count * donated), given / count - donated);
        let member =
            |i| [&firsts[i * donated..][..donated], &rests[i * others..][..others]].concat();
        Ok((0..count).map(member).collect())
    }

    fn each<T: Clone>(
        &self,
        inputs: &[&Tensor],
        results: impl Fn(&[&Tensor]) -> Result<Outputs<T>>,
    ) -> Result<Outputs<T>> {
        let mut all = Vec::new();
        for member in self.members(inputs)? {
            all.extend_from_slice(&results(&member)?);
        }
        Ok(all.into_iter().collect())
    }
}

impl Op for ForEach {
    fn name(&self) -> &str {
        "for_each"
    }

    fn signature(&self) -> Option<Signature> {
        Some(Signature::of(&(self.op.signature()?, self.count)))
    }

    fn is_effect(&self) -> bool {
        self.op.is_effect()
    }

    fn donated(&self) -> usize {
        self.count.saturating_mul(self.op.donated())
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        self.each(inputs, |member| self.op.infer(member))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        self.each(inputs, |member| apply(&*self.op, member)).map(Some)
    }
}
