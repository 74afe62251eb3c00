//! Constant tensors.

use overdub_kernels::{Buffer, Number};

use crate::error::{InOp, ensure};
use crate::op::{Op, Outputs, Spec, exactly, run};
use crate::{DType, Device, Element, Result, Scalar, Tensor, layout};

/// The primitive that makes a tensor of one value. It has no input.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Full {
    /// The value.
    pub value: Scalar,
    /// The result.
    pub spec: Spec,
}

impl Full {
    /// From its parts.
    pub fn new(value: impl Into<Scalar>, spec: Spec) -> Self {
        Self { value: value.into(), spec }
    }
}

impl Op for Full {
    fn name(&self) -> &str {
        "full"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [] = exactly(inputs)?;
        let (value, dtype) = (self.value, self.spec.dtype());
        ensure!(value.fits(dtype), DType, "{dtype} can't hold {value}");
        Ok(self.spec.clone().into())
    }
}

impl Tensor {
    /// A tensor on the CPU with `value` everywhere. It takes the memory of one element.
    #[track_caller]
    pub fn full(
        shape: impl AsRef<[usize]>,
        value: impl Into<Scalar>,
        dtype: DType,
    ) -> Result<Self> {
        run(
            &Full { value: value.into(), spec: Spec::new(shape.as_ref(), dtype, &Device::cpu()) },
            &[],
        )
    }

    /// [`full`](Self::full) of 0.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Self> {
        Self::full(shape, 0, dtype)
    }

    /// [`full`](Self::full) of 1.
    #[track_caller]
    pub fn ones(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Self> {
        Self::full(shape, 1, dtype)
    }

    /// `value` everywhere, with this tensor's shape, element type and device.
    #[track_caller]
    pub fn full_like(&self, value: impl Into<Scalar>) -> Result<Self> {
        run(&Full { value: value.into(), spec: Spec::like(self) }, &[])
    }

    /// The `i64`s from 0 up to `len`, on the CPU.
    #[track_caller]
    pub fn arange(len: usize) -> Result<Self> {
        positions(len, |i| i, &Device::cpu())
    }

    /// The identity matrix, on the CPU.
    #[track_caller]
    pub fn eye(size: usize, dtype: DType) -> Result<Self> {
        Self::arange(size)?.one_hot(size, dtype)
    }

    /// `count` evenly spaced floats from `first` to `last`, on the CPU.
    #[track_caller]
    pub fn linspace(first: f64, last: f64, count: usize, dtype: DType) -> Result<Self> {
        let shares = (Self::arange(count)?.cast(DType::F64)? / (count.max(2) - 1) as f64)?;
        (((1.0 - &shares)? * first)? + shares * last)?.cast(dtype)
    }

    /// `value` with no axes, and this tensor's element type and device.
    #[track_caller]
    pub(crate) fn scalar(&self, value: impl Into<Scalar>) -> Result<Self> {
        run(&Full { value: value.into(), spec: Spec::shaped(&[], self) }, &[])
    }
}

/// `position(i)` for each `i` below `len`, as `i64`s.
#[track_caller]
pub(crate) fn positions(
    len: usize,
    position: impl Fn(usize) -> usize,
    device: &Device,
) -> Result<Tensor> {
    table(len, |i| position(i) as i64, device).in_op("arange", &[])
}

/// `entry(i)` for each `i` below `len`.
pub(crate) fn table<T: Element + Number>(
    len: usize,
    entry: impl Fn(usize) -> T,
    device: &Device,
) -> Result<Tensor> {
    let mut values = Buffer::<T>::new(layout::count(&[len])?)?;
    values.iter_mut().enumerate().for_each(|(i, value)| *value = entry(i));
    device.upload(T::DTYPE, bytemuck::cast_slice(&values))?.into_tensor(&[len])
}
