//! Ops whose every result depends on one position of the inputs.

use overdub_kernels::elementwise::chain::Input;
use overdub_kernels::reduce::has_nan;
use overdub_kernels::{Float, Number, Strided, elementwise as kernels, random};

use super::memory::{Unwritten, allocate, elements, read, row_major, storage, strided};
use super::typed;
use crate::backend::Task;
use crate::layout::{Dims, Layout, dims};
use crate::op::*;
use crate::{DType, Result, Scalar, Tensor};

/// The order to store an element-wise result in: that of the first input that isn't broadcast.
fn leading_order(task: &Task<'_>) -> Dims {
    let shape = task.specs()[0].shape();
    let mut layouts = task.inputs().iter().map(|x| x.layout());
    let lead = layouts.find(|layout| layout.shape[..] == *shape && !layout.repeats());
    lead.map_or_else(|| row_major(shape.len()), Layout::order)
}

/// Whether all inputs have the same shape, are row-major, and begin at the start of their storage.
/// They are then plain slices, and the result can share their layout.
#[inline(always)]
fn are_slices<const N: usize>(inputs: &[&Tensor; N]) -> bool {
    let is_alike = |x: &&Tensor| x.view.is_slice && x.has_shape(inputs[0].shape());
    inputs[0].view.is_slice && inputs[1..].iter().all(is_alike)
}

/// `map!(task, |a, b => out| kernel)` binds the inputs as views and `out` as the result's elements.
macro_rules! map {
    ($task:ident, |$($input:ident),* => $out:ident| $kernel:expr) => {{
        let inputs @ [$($input),*] = exactly($task.inputs())?;
        if are_slices(&inputs) {
            let (len, dtype) = (inputs[0].len(), $task.specs()[0].dtype());
            $(let $input = &Strided::from(&elements($input.storage())?[..len]);)*
            let mut bytes = allocate($task, 0, len)?;
            let $out = &mut bytemuck::cast_slice_mut(&mut bytes)[..len];
            $kernel?;
            Ok(inputs[0].with_storage(storage(dtype, bytes)).into())
        } else {
            let (shape, order) = ($task.specs()[0].shape(), leading_order($task));
            $(let $input = &strided($input, shape, &order)?;)*
            Unwritten::new($task, 0, &order)?.write(|$out| $kernel)
        }
    }};
}

pub(super) fn unary<T: Number>(op: &Unary, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |x => out| kernels::unary::<T>(op.kernel(), x, out))
}

pub(super) fn math<T: Float>(op: &Math, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |x => out| kernels::math::<T>(op.kernel(), x, out))
}

#[inline(always)]
pub(super) fn binary<T: Number>(op: &Binary, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |a, b => out| kernels::binary::<T>(op.kernel(), a, b, out))
}

pub(super) fn activation<T: Float>(op: &Activation, task: &mut Task<'_>) -> Result<Outputs> {
    let function = op.kernel().expect("the table asks for one");
    map!(task, |x => out| kernels::activation::activate::<T>(function, x, out))
}

pub(super) fn activation_grad<T: Float>(
    op: &ActivationGrad,
    task: &mut Task<'_>,
) -> Result<Outputs> {
    let function = op.activation.kernel().expect("only an activation with a kernel makes this op");
    map!(task, |x, dy => out| kernels::activation::gradient::<T>(function, x, dy, out))
}

pub(super) fn chain<T: Float>(op: &Chain, task: &mut Task<'_>) -> Result<Outputs> {
    let (shape, order) = (task.specs()[0].shape(), leading_order(task));
    let inputs = task.inputs().iter().map(|x| match x.dtype() {
        DType::Bool => strided(x, shape, &order).map(Input::Mask),
        _ => strided::<T>(x, shape, &order).map(Input::Numbers),
    });
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    Unwritten::new(task, 0, &order)?
        .write(|out| kernels::chain::evaluate(op.kernel(), &inputs, out))
}

pub(super) fn compare<T: Number>(op: &Compare, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |a, b => out| kernels::compare::<T>(op.kernel(), a, b, out))
}

pub(super) fn select<T: Number>(_: &Select, task: &mut Task<'_>) -> Result<Outputs> {
    map!(task, |mask, a, b => out| kernels::select::<T>(mask, a, b, out))
}

pub(super) fn cast<T: Number>(op: &Cast, task: &mut Task<'_>) -> Result<Outputs> {
    typed!(Number, op.dtype, U => map!(task, |x => out| kernels::convert::<T, U>(x, out)))
}

pub(super) fn contiguous<T: Number>(_: &Contiguous, task: &mut Task<'_>) -> Result<Outputs> {
    let x = task.inputs()[0];
    let order = row_major(x.rank());
    let x = strided::<T>(x, x.shape(), &order)?;
    Unwritten::new(task, 0, &order)?.write(|out| kernels::copy(&x, out))
}

pub(super) fn full<T: Number>(op: &Full, task: &mut Task<'_>) -> Result<Outputs> {
    let mut bytes = allocate(task, 0, 1)?;
    bytemuck::cast_slice_mut(&mut bytes)[0] = match op.value {
        Scalar::Float(value) => T::from_f64(value),
        Scalar::Int(value) => T::from_i64(value),
        Scalar::Complex(_) => unreachable!("validation lets no real type hold a complex number"),
    };
    let shape = op.spec.shape();
    let layout = Layout { shape: dims(shape), strides: Dims::from_elem(0, shape.len()), offset: 0 };
    Ok(Tensor::new(storage(op.spec.dtype(), bytes), layout).into())
}

pub(super) fn uniform<T: Float>(op: &Uniform, task: &mut Task<'_>) -> Result<Outputs> {
    let key = read::<i64>(task.inputs()[0])?;
    let mut out = Unwritten::new(task, 0, &row_major(op.shape.len()))?;
    random::uniform::<T>(key[0] as u64, key[1] as u64, out.elements());
    Ok(out.finish().into())
}

/// The fast path of [`MaskNan`]: returns the product unchanged if it has no NaN, which is nearly
/// always so. Otherwise it declines the op by returning `None`.
pub(super) fn without_nan(task: &Task<'_>) -> Option<Outputs> {
    let product = task.inputs()[0];
    let is_result = product.has_shape(task.specs()[0].shape()) && is_free_of_nan(product);
    is_result.then(|| product.bare().into())
}

/// Whether these floats are on the CPU, have been computed, and hold no NaN.
pub(crate) fn is_free_of_nan(x: &Tensor) -> bool {
    /// Scans every element, without stopping at the first NaN, so that the loop is vectorised.
    fn any<T: bytemuck::Pod>(bytes: &[u8], is_nan: impl Fn(T) -> bool) -> bool {
        bytemuck::cast_slice(bytes).iter().fold(false, |found, &x| found | is_nan(x))
    }

    if x.storage().is_narrow() {
        return false;
    }
    let Ok(bytes) = elements::<u8>(x.storage()) else { return false };
    let (span, size) = (x.layout().span(), x.dtype().size());
    let bytes = &bytes[span.start * size..span.end * size];
    // Without its sign, a NaN's bits are above those of infinity.
    let is_found = match x.dtype() {
        DType::F16 => any(bytes, |bits: u16| bits & 0x7FFF > 0x7C00),
        DType::BF16 => any(bytes, |bits: u16| bits & 0x7FFF > 0x7F80),
        DType::F32 => has_nan::<f32>(bytemuck::cast_slice(bytes)),
        _ => has_nan::<f64>(bytemuck::cast_slice(bytes)),
    };
    !is_found
}
