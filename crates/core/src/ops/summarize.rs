//! A statistic of each of many tensors, as an optimiser takes of its gradients.

use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Op, Outputs, Spec};
use crate::ops::stack;
use crate::{Result, Tensor};

/// A composite op that reduces each of its inputs to one element of a vector. The inputs are floats
/// of any shapes. They are all `f64`, or else any mix of the narrower types, for which the results
/// are `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Summarize {
    /// The result is each input's sum.
    Sums,
    /// The first result is each input's *unit*, which is its largest magnitude or 1 if that is more.
    /// The second is the sum of its squares in that unit, which can't overflow.
    Squares,
}

impl Op for Summarize {
    identified_by_value!();

    fn name(&self) -> &str {
        match self {
            Self::Sums => "sums",
            Self::Squares => "sums_of_squares",
        }
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        ensure!(!inputs.is_empty(), Invalid, "it needs at least one input");
        let dtype = inputs[0].dtype().promoted();
        for x in inputs {
            x.expect_float()?;
            ensure!(
                x.dtype().promoted() == dtype,
                DType,
                "{} can't be summed beside {dtype}",
                x.dtype()
            );
        }
        let vector = Spec::new(&[inputs.len()], dtype, inputs[0].device());
        Ok(std::iter::repeat_n(vector, 1 + usize::from(*self == Self::Squares)).collect())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (mut units, mut sums) = (Vec::new(), Vec::new());
        for x in inputs {
            let mut terms = x.promoted()?;
            if *self == Self::Squares {
                let largest = match terms.is_empty() {
                    true => terms.sum_all(),
                    false => terms.max(..)?.maximum(-terms.min(..)?),
                };
                let unit = largest?.maximum(1)?;
                terms = (terms / &unit)?.square()?;
                units.push(unit);
            }
            sums.push(terms.sum_all()?);
        }
        let vectors = [units, sums].into_iter().filter(|scalars| !scalars.is_empty());
        vectors.map(|scalars| stack(scalars, 0)).collect::<Result<_>>().map(Some)
    }
}
