//! Picking the elements where a mask holds. How many there are is only known once the op has run.

use crate::context::without_contexts;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Op, Outputs, Spec, exactly, function, run};
use crate::{Adapt, DType, Result, Size, Tensor, size};

/// The row-major positions at which one input of bools is true, as a vector of `i64`s. It runs on the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TruePositions;

impl Op for TruePositions {
    identified_by_value!();

    fn name(&self) -> &str {
        "true_positions"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [mask] = exactly(inputs)?;
        mask.expect_dtype(DType::Bool)?;
        Ok(Spec::with_dims(&[Size::UNKNOWN], DType::I64, mask.device()).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let flags = inputs[0].to_bytes()?.into_iter().zip(0i64..);
        let positions = Vec::from_iter(flags.filter(|&(flag, _)| flag != 0).map(|(_, at)| at));
        let count = positions.len();
        let placed =
            without_contexts(|| Tensor::from_vec(positions, [count])?.to(inputs[0].device()));
        Ok(Some(placed?.into()))
    }
}

/// Selection by a mask.
impl Tensor {
    /// The index of each element that isn't zero, as `i64`s of `[count, rank]`, in row-major order.
    #[track_caller]
    pub fn nonzero(&self) -> Result<Self> {
        function("nonzero", &[self], || {
            let mut positions = run(&TruePositions, &[&self.cast(DType::Bool)?])?.unsqueeze(1)?;
            let mut columns = vec![positions.slice(1, ..0)?; self.rank().max(1)];
            for (axis, &size) in self.dims().iter().enumerate().skip(1).rev() {
                // If an axis is empty there are no positions, so `max(1)` only avoids dividing by
                // 0.
                columns[axis] = positions.fmod(size.max(1))?;
                positions = positions.quotient(size.max(1))?;
            }
            if self.rank() > 0 {
                columns[0] = positions;
            }
            super::concat(columns, 1)
        })
    }

    /// Selects the elements where a mask of bools is true, like PyTorch's `x[mask]`. The mask has
    /// the shape of this tensor's first axes, which become one axis in the result.
    ///
    /// ```
    /// use overdub::prelude::*;
    ///
    /// let x = Tensor::from_vec(vec![3.0f32, -1.0, 4.0, -1.0], [2, 2])?;
    /// assert_eq!(x.masked(&x.gt(0)?)?.to_vec::<f32>()?, [3.0, 4.0]);
    /// # Ok::<(), overdub::Error>(())
    /// ```
    #[track_caller]
    pub fn masked(&self, mask: &Self) -> Result<Self> {
        function("masked", &[self, mask], || {
            let (covered, rest) = self.dims().split_at(mask.rank().min(self.rank()));
            let fits = size::must_match(covered, mask.dims());
            ensure!(fits, Invalid, "the mask must have the shape of the first axes");
            let rows = self.reshape([&[mask.count()], rest].concat())?;
            rows.index_select(0, &run(&TruePositions, &[mask])?)
        })
    }
}
