//! Picking or replacing the elements where a mask holds. How many there are is only known once the op has run.

use super::create::arange;
use crate::context::without_contexts;
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Op, Outputs, Spec, exactly, function, run};
use crate::{Adapt, DType, Operand, Result, Size, Tensor, size};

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
            self.rows_of(mask)?.index_select(0, &run(&TruePositions, &[mask])?)
        })
    }

    /// Returns a copy in which `values` replace what [`masked`](Self::masked) would select, like
    /// PyTorch's `x[mask] = values`. The values broadcast to the shape of that selection.
    ///
    /// ```
    /// use overdub::prelude::*;
    ///
    /// let (x, new) = (Tensor::from_vec(vec![3, -1, 4, -1], [4])?, Tensor::from_vec(vec![7, 8], [2])?);
    /// assert_eq!(x.with_masked(&x.lt(0)?, &new)?.to_vec::<i32>()?, [3, 7, 4, 8]);
    /// # Ok::<(), overdub::Error>(())
    /// ```
    #[track_caller]
    pub fn with_masked(&self, mask: &Self, values: impl Operand) -> Result<Self> {
        let values = values.beside(self)?;
        function("with_masked", &[self, mask, &values], || {
            let rows = self.rows_of(mask)?;
            let (flags, len) = (mask.elements()?, mask.count());
            if values.rank() < rows.rank() {
                // Every selected row gets the same values, so their number isn't needed.
                let filled = rows.masked_fill(&flags.along(0, rows.dims())?, &*values)?;
                return filled.reshape(self.dims());
            }
            let selected = run(&TruePositions, &[mask])?.count();
            let new = values.broadcast_to(size::resized(rows.dims(), 0, selected))?;
            let sources =
                flags.select(&(flags.cumsum(0)? + (len - 1))?, arange(len, self.device()))?;
            super::concat([rows, new], 0)?.index_select(0, &sources)?.reshape(self.dims())
        })
    }

    /// Returns a copy with `value` wherever a mask of bools is true. Both broadcast to this tensor's
    /// shape, so the mask lines up with its last axes.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Self, value: impl Operand) -> Result<Self> {
        let value = value.beside(self)?;
        function("masked_fill", &[self, mask, &value], || {
            let filled = mask.select(&value, self)?;
            filled.expect("the mask and the value, broadcast together,", self.dims(), self)?;
            Ok(filled)
        })
    }

    /// Merges the first axes, which must have the shape of `mask`, into one.
    fn rows_of(&self, mask: &Self) -> Result<Self> {
        let (covered, rest) = self.dims().split_at(mask.rank().min(self.rank()));
        let fits = size::must_match(covered, mask.dims());
        ensure!(fits, Invalid, "the mask must have the shape of the first axes");
        self.reshape([&[mask.count()], rest].concat())
    }
}
