//! Constant tensors.

use overdub_kernels::{Buffer, Number};

use crate::context::{attributed_to, caller, without_contexts};
use crate::error::{InOp, ensure};
use crate::identity::identified_by_value;
use crate::op::{Op, Outputs, Spec, exactly, run};
use crate::size::{self, Shape, Size};
use crate::{Adapt, DType, Device, Element, Result, Scalar, Tensor, layout};

/// The primitive that makes a tensor of one value. It has no input.
#[derive(Clone, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub struct Full {
    /// The value.
    pub value: Scalar,
    /// The result's shape, element type and device.
    pub spec: Spec,
}

impl Full {
    /// Makes the op that fills a tensor of `spec` with `value`.
    pub fn new(value: impl Into<Scalar>, spec: Spec) -> Self {
        Self { value: value.into(), spec }
    }
}

impl Op for Full {
    identified_by_value!();

    fn name(&self) -> &str {
        "full"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [] = exactly(inputs)?;
        let (value, dtype) = (self.value, self.spec.dtype());
        ensure!(value.fits(dtype), DType, "{dtype} can't hold {value}");
        Ok(self.spec.clone().into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        Some(Box::new(Self { value: self.value, spec: self.spec.map_sizes(replace) }))
    }
}

/// Makes a vector of evenly spaced `i64`s, whose ends vary from call to call. It has no input.
#[derive(Clone, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub struct Progression {
    /// The first element.
    pub start: Size,
    /// The difference between consecutive elements.
    pub step: Size,
    /// The number of elements.
    pub len: Size,
    /// The device of the result.
    pub device: Device,
}

impl Op for Progression {
    identified_by_value!();

    fn name(&self) -> &str {
        "arange"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [] = exactly(inputs)?;
        Ok(Spec::with_dims(&[self.len], DType::I64, &self.device).into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let [start, step, len] = [self.start, self.step, self.len].map(replace);
        Some(Box::new(Self { start, step, len, device: self.device.clone() }))
    }

    fn evaluate(&self, _: &[&Tensor]) -> Result<Option<Outputs>> {
        let [start, step] = [self.start, self.step].map(|size| size.pinned() as isize as i64);
        let entry = |i: usize| start.wrapping_add(step.wrapping_mul(i as i64));
        Ok(Some(table(self.len.pinned(), entry, &self.device)?.into()))
    }
}

/// Makes a tensor of `i64`s on the CPU from sizes that vary from call to call. It has no input.
#[derive(Clone, Debug, PartialEq, Hash)]
#[non_exhaustive]
pub struct FromSizes {
    /// The elements, in row-major order.
    pub sizes: Vec<Size>,
    /// The result's shape.
    pub shape: Vec<usize>,
}

impl Op for FromSizes {
    identified_by_value!();

    fn name(&self) -> &str {
        "from_sizes"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let ([], Self { sizes, shape }) = (exactly(inputs)?, self);
        let (needed, given) = (layout::count(shape)?, sizes.len());
        ensure!(needed == given, Invalid, "the shape {shape:?} needs {needed} sizes, not {given}");
        sizes.iter().try_for_each(|size| size.expect_defined())?;
        Ok(Spec::new(shape, DType::I64, &Device::cpu()).into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let mut op = self.clone();
        size::replace_all(&mut op.sizes, replace);
        Some(Box::new(op))
    }

    fn evaluate(&self, _: &[&Tensor]) -> Result<Option<Outputs>> {
        let values = self.sizes.iter().map(|size| size.pinned() as isize as i64).collect();
        Ok(Some(Tensor::from_vec::<i64>(values, &self.shape)?.into()))
    }
}

/// Applies an op that has no input. If all of `sizes` are constant, so is the result, and the op
/// bypasses all contexts.
#[track_caller]
fn constant(op: &dyn Op, sizes: &[Size]) -> Result<Tensor> {
    match sizes.iter().all(|size| size.constant().is_some()) {
        true => attributed_to(caller(), || without_contexts(|| run(op, &[]))),
        false => run(op, &[]),
    }
}

/// `len` positions from `start`, `step` apart.
#[track_caller]
pub(crate) fn progression(start: Size, step: Size, len: Size, device: &Device) -> Result<Tensor> {
    constant(&Progression { start, step, len, device: device.clone() }, &[start, step, len])
}

/// The positions from 0 up to `len`.
#[track_caller]
pub(crate) fn arange(len: Size, device: &Device) -> Result<Tensor> {
    progression(0.into(), 1.into(), len, device)
}

impl Tensor {
    /// A tensor on the CPU with `value` everywhere. It takes the memory of one element.
    #[track_caller]
    pub fn full(shape: impl Shape, value: impl Into<Scalar>, dtype: DType) -> Result<Self> {
        let spec = Spec::with_dims(&shape.sizes(), dtype, &Device::cpu());
        run(&Full { value: value.into(), spec }, &[])
    }

    /// Returns a [`full`](Self::full) tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: impl Shape, dtype: DType) -> Result<Self> {
        Self::full(shape, 0, dtype)
    }

    /// Returns a [`full`](Self::full) tensor of ones.
    #[track_caller]
    pub fn ones(shape: impl Shape, dtype: DType) -> Result<Self> {
        Self::full(shape, 1, dtype)
    }

    /// `value` everywhere, with this tensor's shape, element type and device.
    #[track_caller]
    pub fn full_like(&self, value: impl Into<Scalar>) -> Result<Self> {
        run(&Full { value: value.into(), spec: Spec::like(self) }, &[])
    }

    /// The `i64`s from 0 up to `len`, on the CPU.
    #[track_caller]
    pub fn arange(len: impl Into<Size>) -> Result<Self> {
        arange(len.into(), &Device::cpu())
    }

    /// `len` of the `i64`s from `start` on, `step` apart, on the CPU.
    #[track_caller]
    pub fn progression(
        start: impl Into<Size>,
        step: impl Into<Size>,
        len: impl Into<Size>,
    ) -> Result<Self> {
        progression(start.into(), step.into(), len.into(), &Device::cpu())
    }

    /// Sizes as `i64`s on the CPU, in row-major order.
    #[track_caller]
    pub fn from_sizes(sizes: &[Size], shape: impl AsRef<[usize]>) -> Result<Self> {
        constant(&FromSizes { sizes: sizes.to_vec(), shape: shape.as_ref().to_vec() }, sizes)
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

    /// Returns `value` as a tensor with no axes, and with this tensor's element type and device.
    #[track_caller]
    pub(crate) fn scalar(&self, value: impl Into<Scalar>) -> Result<Self> {
        run(&Full { value: value.into(), spec: Spec::shaped(&[], self) }, &[])
    }

    /// Like [`scalar`](Self::scalar), but the value is a `Size`, which may be symbolic.
    #[track_caller]
    pub(crate) fn scalar_from_size(&self, size: Size) -> Result<Self> {
        size.expect_defined().in_op("scalar", &[])?;
        match size.constant() {
            Some(number) => self.scalar(number),
            None => Self::from_sizes(&[size], [])?.cast(self.dtype())?.to(self.device()),
        }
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

/// A constant on the CPU, with `entry(i)` at each row-major position `i`, rounded to a float type.
pub(crate) fn float_table(
    shape: &[usize],
    entry: impl Fn(usize) -> f64,
    dtype: DType,
) -> Result<Tensor> {
    ensure!(dtype.is_float(), DType, "{dtype} isn't a floating-point type");
    let values = table(layout::count(shape)?, entry, &Device::cpu())?;
    without_contexts(|| values.reshape(shape)?.cast(dtype))
}
