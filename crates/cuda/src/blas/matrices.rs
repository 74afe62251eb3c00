//! Describes our matrices to cuBLAS, which is column-major and so sees their transposes.

use std::ffi::c_int;

use overdub_core::{Result, Tensor};
use overdub_gpu::driver::Offer;

use crate::bindings::cublas::{CUBLAS_OP_N, CUBLAS_OP_T, cublasOperation_t};
use crate::driver::{Cuda, int};

/// The layout in which cuBLAS reads a batch of matrices.
#[derive(Clone, Copy)]
pub(super) struct Matrices {
    pub(super) operation: cublasOperation_t,
    /// The leading dimension, which is the stride from one of cuBLAS's columns to the next.
    pub(super) lead: c_int,
    /// The stride from one matrix of the batch to the next.
    pub(super) step: usize,
    /// Whether this is the layout of a row-major copy, because the tensor's own won't do.
    pub(super) is_copy: bool,
}

impl Matrices {
    /// Returns the layout of a factor, which may be row-major or column-major.
    pub(super) fn of(x: &Tensor) -> Result<Self> {
        Self::in_place(x).map_or_else(|| Self::of_copy(x), Ok)
    }

    /// Returns the layout of a term that is added to the result, and so must be row-major.
    pub(super) fn row_major(x: &Tensor) -> Result<Self> {
        let in_place = Self::in_place(x).filter(|matrices| matrices.operation == CUBLAS_OP_N);
        in_place.map_or_else(|| Self::of_copy(x), Ok)
    }

    fn in_place(x: &Tensor) -> Option<Self> {
        let axes = Vec::from_iter(x.shape().iter().copied().zip(x.strides().iter().copied()));
        let (batch, &[rows, columns]) = axes.split_last_chunk()?;
        let mut batch = batch.iter().filter(|(size, _)| *size > 1).rev().peekable();
        let step = batch.peek().map_or(0, |(_, stride)| *stride);
        batch.try_fold(step, |next, &(size, stride)| (stride == next).then_some(next * size))?;
        let along = |operation, (lines, lead): (usize, usize), (len, stride): (usize, usize)| {
            let lead = if lines == 1 { len } else { lead };
            let lead = int(lead).ok().filter(|_| (len == 1 || stride == 1) && lead >= len)?;
            Some(Self { operation, lead, step, is_copy: false })
        };
        along(CUBLAS_OP_N, rows, columns).or_else(|| along(CUBLAS_OP_T, columns, rows))
    }

    fn of_copy(x: &Tensor) -> Result<Self> {
        let (rows, columns) = (x.size(-2)?, x.size(-1)?);
        Ok(Self {
            operation: CUBLAS_OP_N,
            lead: int(columns)?,
            step: rows * columns,
            is_copy: true,
        })
    }

    /// Returns the tensor that has this layout: `x` itself, or its copy.
    pub(super) fn arrange(self, offer: &Offer<'_, Cuda>, x: &Tensor) -> Result<Tensor> {
        if self.is_copy { row_major_copy(offer, x) } else { Ok(x.clone()) }
    }
}

pub(super) fn row_major_copy(offer: &Offer<'_, Cuda>, x: &Tensor) -> Result<Tensor> {
    offer.copy(x, &Vec::from_iter(0..x.rank()))
}
