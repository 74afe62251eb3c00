//! Joining new positions to the end of a tensor that keeps growing, such as a cache of keys.

use crate::identity::identified_by_value;
use crate::op::{Concat, Op, Outputs, Spec, apply, apply_in_place, exactly};
use crate::{Axis, Result, Tensor};

/// The composite behind [`Tensor::append`]: a [`Concat`] of two inputs, of which the first may be donated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Append {
    /// The axis that grows.
    pub axis: usize,
}

impl Op for Append {
    identified_by_value!();

    fn name(&self) -> &str {
        "append"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        Concat { axis: self.axis }.infer(&exactly::<2>(inputs)?)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        apply(&Concat { axis: self.axis }, inputs).map(Some)
    }

    fn donated(&self) -> usize {
        1
    }
}

impl Tensor {
    /// Joins `new` to this tensor's end along an axis, as `Vec::extend` does.
    ///
    /// On the CPU the result has spare room along that axis. If nothing else holds the tensor, the next call writes
    /// there, and copies none of what is there already.
    #[track_caller]
    pub fn append(&mut self, axis: impl Axis, new: &Self) -> Result<()> {
        let op = Append { axis: self.axis("append", axis)? };
        apply_in_place(&op, std::slice::from_mut(self), &[new])
    }
}
