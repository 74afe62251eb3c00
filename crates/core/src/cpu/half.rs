//! 16-bit floats, which the CPU stores as they are and computes with as `f32`.

use overdub_kernels::Buffer;
use overdub_kernels::half::{Format, narrow, widen};

use super::memory::{bytes_in_order, elements, storage};
use super::narrow::{is_read_as_stored, over_halves};
use crate::backend::Task;
use crate::layout::Layout;
use crate::op::{Cast, Full, Outputs, Precision, Spec, apply, with_precision};
use crate::{DType, Result, Tensor};

pub(crate) fn half_format(dtype: DType) -> Format {
    if dtype == DType::F16 { Format::F16 } else { Format::BF16 }
}

/// Runs an op on its inputs as `f32`, and rounds the results that should have 16 bits.
pub(super) fn run_widened(task: &Task<'_>) -> Result<Outputs> {
    let (op, given, spec) = (task.op(), task.inputs(), &task.specs()[0]);
    let input = |(index, x): (usize, &&Tensor)| match x.dtype().is_half()
        && is_read_as_stored(op, given, index)
    {
        true => over_halves(x),
        false => widened(x),
    };
    let inputs = given.iter().enumerate().map(input).collect::<Result<Vec<_>>>()?;
    let outputs = if let Some(&Full { value, .. }) = op.downcast_ref() {
        apply(&Full { value, spec: Spec::new(spec.shape(), DType::F32, spec.device()) }, &[])?
    } else if op.is::<Cast>() {
        inputs[0].cast(if spec.dtype().is_half() { DType::F32 } else { spec.dtype() })?.into()
    } else {
        // Rounding factors that came from `bf16` loses nothing.
        let rounding =
            with_precision(op, Precision::Bf16).filter(|_| given[0].dtype() == DType::BF16);
        apply(rounding.as_deref().unwrap_or(op), &Vec::from_iter(&inputs))?
    };
    let round = |(y, spec): (&Tensor, &Spec)| match spec.dtype() {
        dtype if dtype.is_half() => converted(y, dtype, |from, to| {
            narrow(half_format(dtype), bytemuck::cast_slice(from), bytemuck::cast_slice_mut(to))
        }),
        _ => Ok(y.clone()),
    };
    outputs.iter().zip(task.specs()).map(round).collect()
}

fn widened(x: &Tensor) -> Result<Tensor> {
    match x.dtype() {
        dtype if dtype.is_half() => converted(x, DType::F32, |from, to| {
            widen(half_format(dtype), bytemuck::cast_slice(from), bytemuck::cast_slice_mut(to))
        }),
        _ => Ok(x.clone()),
    }
}

/// Converts the elements of `x` into new storage. The result keeps the layout of `x`, except that
/// any gaps are removed.
fn converted(
    x: &Tensor,
    dtype: DType,
    convert: impl FnOnce(&[u8], &mut [u8]) -> overdub_kernels::Result<()>,
) -> Result<Tensor> {
    let (span, size, order) = (x.layout().span(), x.dtype().size(), x.layout().order());
    let mut bytes = Buffer::new(span.len().min(x.len()) * dtype.size())?;
    let layout = if span.len() <= x.len() {
        convert(&elements(x.storage())?[span.start * size..span.end * size], &mut bytes)?;
        Layout { offset: 0, ..x.layout().clone() }
    } else {
        convert(&bytes_in_order(x, &order)?, &mut bytes)?;
        Layout::dense(x.shape(), order.into_iter())
    };
    Ok(Tensor::new(storage(dtype, bytes), layout))
}
