//! Handing tensors to code that works on slices, for the ops that no back end has a kernel for.
//!
//! Such an op has no derivative unless it says so, and differentiating through it is then an error.

use bytemuck::Pod;
use overdub_core::backend::HostBytes;
use overdub_core::{Adapt, DType, Device, Element, Result, Tensor, ensure};
use overdub_kernels::Buffer;

/// A tensor's elements in row-major order. They are only copied if they don't lie that way on the CPU.
pub(super) struct Elements {
    bytes: HostBytes,
}

impl Elements {
    /// Returns the elements of `x`, converted to `dtype`.
    pub(super) fn of(x: &Tensor, dtype: DType) -> Result<Self> {
        Ok(Self { bytes: HostBytes::of(&x.cast(dtype)?.reshape([x.len()])?)? })
    }

    pub(super) fn get<T: Pod>(&self) -> Result<&[T]> {
        Ok(bytemuck::cast_slice(self.bytes.get()?))
    }
}

/// Returns a new tensor on `device`. `kernel` must write all its elements, which it does on the
/// CPU.
pub(super) fn written<T: Element + Pod>(
    shape: &[usize],
    device: &Device,
    kernel: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<Tensor> {
    let bytes = shape.iter().fold(size_of::<T>(), |bytes, &size| bytes.saturating_mul(size));
    let mut buffer = Buffer::<u8>::new(bytes)?;
    kernel(bytemuck::cast_slice_mut(&mut buffer))?;
    HostBytes::vector(T::DTYPE, buffer)?.reshape(shape)?.to(device)
}

pub(super) fn expect_floats(x: &Tensor) -> Result<()> {
    ensure!(x.dtype().is_float(), DType, "it takes floats, not {}", x.dtype());
    Ok(())
}

/// Evaluates `$body` with `$T` as the float type that `$x` is computed in. The resulting tensor is
/// cast back to the type of `$x`, and wrapped as the result of an op's `evaluate`.
macro_rules! with_floats {
    ($x:expr, $T:ident => $body:expr) => {{
        let result = if $x.dtype() == overdub_core::DType::F64 {
            type $T = f64;
            $body
        } else {
            type $T = f32;
            $body
        };
        Ok(Some(result?.cast($x.dtype())?.into()))
    }};
}
pub(super) use with_floats;
