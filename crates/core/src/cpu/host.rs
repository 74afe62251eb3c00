//! Lending CPU memory to a library that reads and writes it in place, such as MPI.

use overdub_kernels::Buffer;

use super::memory::{bytes_in_order, elements, storage};
use crate::ops::transfer;
use crate::{DType, Device, Result, Tensor};

/// A tensor's bytes in row-major order, which neither move nor change while this lasts.
#[derive(Debug)]
#[doc(hidden)]
pub struct HostBytes(Tensor);

impl HostBytes {
    /// Gets the bytes of `x`. Nothing is copied if `x` is a contiguous vector on the CPU.
    pub fn of(x: &Tensor) -> Result<Self> {
        let x = &x.unpaired()?;
        if *x.device() != Device::cpu() {
            return Self::of(&transfer::copy(&[x], &Device::cpu())?.one()?);
        }
        if x.strides() == [1] && !x.storage().is_narrow() {
            return Ok(Self(x.clone()));
        }
        let bytes = bytes_in_order(x, &Vec::from_iter(0..x.rank()))?;
        Self::vector(x.dtype(), bytes).map(Self)
    }

    /// A vector on the CPU that takes over some memory.
    pub fn vector(dtype: DType, bytes: Buffer<u8>) -> Result<Tensor> {
        let len = bytes.len() / dtype.size();
        storage(dtype.real(), bytes).viewed_as(dtype).into_tensor(&[len])
    }

    /// Returns the tensor's bytes.
    pub fn get(&self) -> Result<&[u8]> {
        let size = self.0.dtype().size();
        Ok(&elements(self.0.storage())?[self.0.offset() * size..][..self.0.len() * size])
    }
}
