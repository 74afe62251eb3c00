//! Any `Adapt` value as lists of tensors and sizes, and back.

use overdub_core::adapt::with_sizes;
use overdub_core::{Adapt, DType, Result, Size, Tensor};

/// The tensors and the sizes of a value, each in the order that `Adapt` visits them.
#[derive(Clone, Default)]
pub(crate) struct Flat {
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) sizes: Vec<Size>,
}

impl Flat {
    /// Returns the tensors and sizes of `value`, and its skeleton: a copy with empty tensors, which
    /// keeps no memory alive.
    pub(crate) fn split<T: Adapt>(value: &T) -> Result<(Self, T)> {
        let (Self { mut tensors, mut sizes }, empty) = (Self::default(), empty()?);
        let skeleton = with_sizes(
            value,
            |leaf| {
                tensors.push(leaf.tensor().clone());
                Ok(empty.clone())
            },
            |size| {
                sizes.push(size);
                size
            },
        )?;
        Ok((Self { tensors, sizes }, skeleton))
    }

    /// Rebuilds `skeleton` with the first of these tensors and sizes, and leaves the rest.
    pub(crate) fn fill<T: Adapt>(&mut self, skeleton: &T) -> Result<T> {
        let mut tensors = std::mem::take(&mut self.tensors).into_iter();
        let mut sizes = std::mem::take(&mut self.sizes).into_iter();
        let value = with_sizes(
            skeleton,
            |leaf| Ok(tensors.next().unwrap_or_else(|| leaf.tensor().clone())),
            |size| sizes.next().unwrap_or(size),
        );
        *self = Self { tensors: tensors.collect(), sizes: sizes.collect() };
        value
    }
}

impl From<Vec<Tensor>> for Flat {
    fn from(tensors: Vec<Tensor>) -> Self {
        Self { tensors, sizes: Vec::new() }
    }
}

pub(crate) fn empty() -> Result<Tensor> {
    Tensor::from_bytes(&[], DType::U8, [0])
}
