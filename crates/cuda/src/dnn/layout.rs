//! The two dense layouts of images that cuDNN is given.

use overdub_core::{DType, Result, Tensor};
use overdub_gpu::driver::Offer;

use crate::driver::Cuda;

/// cuDNN's kernels read this many bytes at once.
pub(super) const ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Layout {
    RowMajor,
    ChannelsLast,
}

impl Layout {
    /// Returns the axes in memory order, from the outermost.
    pub(super) fn order(self, rank: usize) -> Vec<usize> {
        match self {
            Self::RowMajor => (0..rank).collect(),
            Self::ChannelsLast => [0].into_iter().chain(2..rank).chain([1]).collect(),
        }
    }

    pub(super) fn strides(self, shape: &[usize]) -> Vec<usize> {
        let (mut strides, mut len) = (vec![0; shape.len()], 1);
        for axis in self.order(shape.len()).into_iter().rev() {
            (strides[axis], len) = (len, len * shape[axis]);
        }
        strides
    }

    fn holds(self, x: &Tensor) -> bool {
        let mut axes = x.shape().iter().zip(x.strides()).zip(self.strides(x.shape()));
        axes.all(|((&size, &stride), wanted)| size == 1 || stride == wanted)
    }

    pub(super) fn blank(
        self,
        offer: &Offer<'_, Cuda>,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        offer.blank(shape, &self.order(shape.len()), dtype)
    }

    /// Returns `x` in this layout, and copies it only if necessary.
    pub(super) fn arrange(self, offer: &Offer<'_, Cuda>, x: &Tensor) -> Result<Tensor> {
        let is_aligned = (x.offset() * x.dtype().size()).is_multiple_of(ALIGNMENT);
        match is_aligned && self.holds(x) {
            true => Ok(x.clone()),
            false => offer.copy(x, &self.order(x.rank())),
        }
    }
}
