//! The layouts in which cuDNN reads and writes `[batch, heads, positions, features]`.

use std::cmp::Reverse;

use overdub_core::{DType, Result, Tensor};
use overdub_gpu::driver::Offer;

use crate::dnn::graph::TensorSpec;
use crate::dnn::layout::ALIGNMENT;
use crate::driver::{Cuda, int};

/// A layout in which each row of features is contiguous and aligned. The other strides are free, so
/// the query, the key and the value may be views of one projection.
#[derive(Clone)]
pub(in crate::dnn) struct Heads {
    pub(super) shape: [usize; 4],
    pub(super) dtype: DType,
    strides: [usize; 4],
    /// The axes in memory order, from the outermost.
    order: [usize; 4],
    /// Whether this is the layout of a copy, because the tensor's own won't do.
    is_copy: bool,
}

impl Heads {
    /// Returns the layout of `x` if cuDNN can read that, and otherwise that of a dense copy. cuDNN
    /// doesn't check alignment itself, and gives wrong results without it.
    pub(in crate::dnn) fn of(x: &Tensor) -> Result<Self> {
        let (dtype, shape) = (x.dtype(), std::array::from_fn(|axis| x.shape()[axis]));
        // An axis of size 1 may have any stride, so it is given one that spans the others.
        let span = shape.iter().zip(x.strides()).filter(|&(&size, _)| size > 1);
        let span = span.map(|(size, stride)| size * stride).max().unwrap_or(1);
        let strides =
            std::array::from_fn(|axis| if shape[axis] > 1 { x.strides()[axis] } else { span });
        int(span.max(x.len()))?;
        let mut order = [0, 1, 2, 3];
        order[..3].sort_by_key(|&axis| Reverse(strides[axis]));

        let is_aligned = |elements: usize| (elements * dtype.size()).is_multiple_of(ALIGNMENT);
        let is_readable = strides[3] == 1
            && is_aligned(x.offset())
            && strides[..3].iter().all(|&stride| stride > 0 && is_aligned(stride));
        let own = Self { shape, dtype, strides, order, is_copy: false };
        Ok(if is_readable { own } else { Self { is_copy: true, ..own.dense_with(shape[3]) } })
    }

    /// Returns a dense layout in the same order, with this many features.
    pub(super) fn dense_with(&self, features: usize) -> Self {
        let [batch, heads, positions, _] = self.shape;
        let (shape, mut strides, mut len) = ([batch, heads, positions, features], [0; 4], 1);
        for axis in self.order.into_iter().rev() {
            (strides[axis], len) = (len, len * shape[axis]);
        }
        Self { shape, strides, is_copy: false, ..*self }
    }

    pub(super) fn spec(&self) -> TensorSpec {
        TensorSpec::new(&self.shape, &self.strides, self.dtype)
    }

    /// Allocates a tensor in this layout, which must be dense.
    pub(super) fn blank(&self, offer: &Offer<'_, Cuda>) -> Result<Tensor> {
        offer.blank(&self.shape, &self.order, self.dtype)
    }

    /// Returns the tensor that has this layout: `x` itself, or its copy.
    pub(super) fn arrange(&self, offer: &Offer<'_, Cuda>, x: &Tensor) -> Result<Tensor> {
        match self.is_copy {
            true => offer.copy(x, &self.order),
            false => Ok(x.clone()),
        }
    }
}
