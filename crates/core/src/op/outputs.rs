//! An op's results, and their description before they exist.

use std::ops::Deref;

use smallvec::SmallVec;

use crate::layout::Dims;
use crate::{DType, Device, Error, ErrorKind, Result, Tensor};

/// One item for each of an op's results. Make it with `into` or `collect`, and read it as a slice.
#[derive(Clone, Debug)]
pub struct Outputs<T = Tensor>(SmallVec<[T; 1]>);

impl<T> Outputs<T> {
    /// The only result. It is an error if there are more, or none.
    #[inline]
    pub fn one(self) -> Result<T> {
        self.0.into_inner().map(|[only]| only).or_else(|many| Self(many).array().map(|[only]| only))
    }

    /// The results as an array. It is an error if there aren't `N`.
    pub fn array<const N: usize>(self) -> Result<[T; N]> {
        self.0.into_vec().try_into().map_err(|all: Vec<T>| {
            Error::new(ErrorKind::Invalid, format!("expected {N} results, not {}", all.len()))
        })
    }
}

impl<T> Default for Outputs<T> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<T> Deref for Outputs<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> From<T> for Outputs<T> {
    #[inline]
    fn from(only: T) -> Self {
        Self(SmallVec::from_buf([only]))
    }
}

impl<T, const N: usize> From<[T; N]> for Outputs<T> {
    fn from(all: [T; N]) -> Self {
        all.into_iter().collect()
    }
}

impl<T> FromIterator<T> for Outputs<T> {
    fn from_iter<I: IntoIterator<Item = T>>(all: I) -> Self {
        Self(all.into_iter().collect())
    }
}

/// The shape, element type and device of a result.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Spec {
    shape: Dims,
    dtype: DType,
    device: Device,
}

impl Spec {
    /// From its parts.
    #[inline]
    pub fn new(shape: &[usize], dtype: DType, device: &Device) -> Self {
        Self { shape: Dims::from_slice(shape), dtype, device: device.clone() }
    }

    /// That of an existing tensor.
    #[inline]
    pub fn like(tensor: &Tensor) -> Self {
        Self::shaped(tensor.shape(), tensor)
    }

    /// A shape, with the element type and device of an existing tensor.
    #[inline]
    pub fn shaped(shape: &[usize], like: &Tensor) -> Self {
        Self::new(shape, like.dtype(), like.device())
    }

    /// The size along each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements will be.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }
}
