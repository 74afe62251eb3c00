//! Reading and accumulating at indices.

use super::create::progression;
use crate::error::{InOp, ensure};
use crate::identity::identified_by_value;
use crate::op::{Batch, Derivative, Forward, Op, Outputs, Spec, exactly, function, run};
use crate::size::{self, Size};
use crate::{Axes, Axis, DType, Result, Tensor};

/// The primitive behind [`Tensor::gather`], of a table and `i64` indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Gather {
    /// The axis that is indexed.
    pub axis: usize,
}

impl Op for Gather {
    identified_by_value!();

    fn name(&self) -> &str {
        "gather"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [table, indices] = exactly(inputs)?;
        indices.expect_dtype(DType::I64)?;
        let (axis, size) = (self.axis, table.dim(self.axis)?);
        ensure!(
            indices.rank() == table.rank()
                && size::must_match(&size::resized(indices.dims(), axis, size), table.dims()),
            Invalid,
            "the indices must have the table's shape, except along axis {axis}"
        );
        Ok(Spec::sized(indices.dims(), table).into())
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [table, indices] = forward.inputs()?;
        let (axis, size) = (self.axis, table.dims()[self.axis]);
        Ok(Some(Derivative::new().input(0, move |dy| dy.scatter(axis, &indices, size)).linear()))
    }

    /// A shared table isn't repeated, so that its gradient is one table and not one for each sample.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        if batch.is_batched(0) {
            return batch.leading(&Self { axis: self.axis + 1 }, ..);
        }
        batch.merged_along(self, &[None, Some(self.axis)], &[self.axis])
    }
}

/// The primitive behind [`Tensor::scatter`], of values and `i64` indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Scatter {
    /// The axis that is indexed.
    pub axis: usize,
    /// The result's size along it.
    pub size: Size,
}

impl Op for Scatter {
    identified_by_value!();

    fn name(&self) -> &str {
        "scatter"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [values, indices] = exactly(inputs)?;
        indices.expect_dtype(DType::I64)?;
        values.dim(self.axis)?;
        ensure!(values.dtype() != DType::Bool, DType, "bools can't be summed; convert with `cast`");
        ensure!(
            size::must_match(indices.dims(), values.dims()),
            Invalid,
            "each value needs one index"
        );
        Ok(Spec::sized(&size::resized(values.dims(), self.axis, self.size), values).into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        Some(Box::new(Self { size: replace(self.size), ..*self }))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let ([_, indices], axis) = (forward.inputs()?, self.axis);
        Ok(Some(Derivative::new().input(0, move |dy| dy.gather(axis, &indices)).linear()))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        batch.leading(&Self { axis: self.axis + 1, ..*self }, ..)
    }
}

/// Indexing. Indices may be of any integer type, and one that is negative or too large is an error.
impl Tensor {
    /// Picks one element along `axis` for each index. Along axis 1 of a matrix,
    /// `result[i][j] = self[i][indices[i][j]]`.
    #[track_caller]
    pub fn gather(&self, axis: impl Axis, indices: &Self) -> Result<Self> {
        run(&Gather { axis: self.axis("gather", axis)? }, &[self, &indices.as_indices("gather")?])
    }

    /// The transpose of [`gather`](Self::gather): adds each element at its index, into zeros that
    /// have `size` positions along `axis`.
    #[track_caller]
    pub fn scatter(&self, axis: impl Axis, indices: &Self, size: impl Into<Size>) -> Result<Self> {
        let op = Scatter { axis: self.axis("scatter", axis)?, size: size.into() };
        run(&op, &[self, &indices.as_indices("scatter")?])
    }

    /// A copy with each of `values` added at its index along `axis`.
    #[track_caller]
    pub fn scatter_add(&self, axis: impl Axis, indices: &Self, values: &Self) -> Result<Self> {
        function("scatter_add", &[self, indices, values], || {
            let sums = values.scatter(axis, indices, self.dim(axis)?)?;
            sums.expect("the scattered values", self.dims(), self)?;
            self + sums
        })
    }

    /// A copy with each of `values` put at its index along `axis`: PyTorch's `scatter`. Values whose
    /// index repeats are summed, so that the result never depends on an order.
    #[track_caller]
    pub fn scatter_set(&self, axis: impl Axis, indices: &Self, values: &Self) -> Result<Self> {
        function("scatter_set", &[self, indices, values], || {
            let size = self.dim(axis)?;
            let sums = values.scatter(axis, indices, size)?;
            sums.expect("the scattered values", self.dims(), self)?;
            indices.tally(axis, size)?.ne(0)?.select(&sums, self)
        })
    }

    /// One-hot encodes integer classes: adds a last axis with 1 at each class's index and 0
    /// elsewhere.
    #[track_caller]
    pub fn one_hot(&self, classes: impl Into<Size>, dtype: DType) -> Result<Self> {
        function("one_hot", &[self], || {
            let indices = self.as_indices("one_hot")?.unsqueeze(-1)?;
            let ones = indices.full_like(1)?.cast(DType::U8)?;
            ones.scatter(-1, &indices, classes)?.cast(dtype)
        })
    }

    /// Picks whole slices along `axis`. The axes of `indices` take that axis's place.
    #[track_caller]
    pub fn index_select(&self, axis: impl Axis, indices: &Self) -> Result<Self> {
        let axis = self.axis("index_select", axis)?;
        let picked =
            self.gather(axis, &indices.as_indices("index_select")?.along(axis, self.dims())?)?;
        picked.reshape([&self.dims()[..axis], indices.dims(), &self.dims()[axis + 1..]].concat())
    }

    /// A copy with the order along some axes reversed.
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Result<Self> {
        let mut flipped = self.clone();
        for axis in axes.resolve_all(self.rank()).in_op("flip", &[self])? {
            let size = self.dims()[axis];
            flipped = flipped
                .index_select(axis, &progression(size - 1, (-1).into(), size, self.device())?)?;
        }
        Ok(flipped)
    }

    /// Counts how often these indices name each of `size` positions along an axis.
    pub(super) fn tally(&self, axis: impl Axis, size: Size) -> Result<Self> {
        self.cast(DType::I64)?.full_like(1)?.scatter(axis, self, size)
    }

    #[track_caller]
    pub(crate) fn as_indices(&self, name: &str) -> Result<Self> {
        let check = || {
            let dtype = self.dtype();
            ensure!(dtype.is_integer(), DType, "indices and classes must be integers, not {dtype}");
            Ok(())
        };
        check().in_op(name, &[self])?;
        self.cast(DType::I64)
    }
}
