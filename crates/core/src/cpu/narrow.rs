//! Storage whose `f32` elements are held in fewer bits.
//!
//! Products and lookups read it as it is. Any other op gets a widened copy for as long as it runs.

use overdub_kernels::gemm::{Matrix, Precision};
use overdub_kernels::narrow::{self as kernels, Levels, Narrow, NarrowMatrix};
use overdub_kernels::{Buffer, Epilogue};

use super::half::half_format;
use super::memory::{self, Unwritten, data, elements, read};
use crate::backend::{Storage, Task};
use crate::layout::Layout;
use crate::op::*;
use crate::{DType, Result, Tensor};

/// What narrow storage holds.
pub(crate) enum Stored {
    /// Storage of 16-bit floats.
    Halves(Storage),
    /// Row-major levels, with their scales and any zeros.
    Quantized(Levels, Tensor, (Tensor, Option<Tensor>)),
}

impl Stored {
    fn weights(&self) -> Result<Narrow<'_>> {
        fn all<T: overdub_kernels::Number>(x: &Tensor) -> Result<&[T]> {
            Ok(&data(x)?[..x.len()])
        }
        match self {
            Self::Halves(storage) => Ok(Narrow::half(
                half_format(storage.dtype()),
                bytemuck::cast_slice(elements::<u8>(storage)?),
            )),
            Self::Quantized(levels, bytes, (scales, zeros)) => Ok(Narrow::quantized(
                *levels,
                all(bytes)?,
                all(scales)?,
                zeros.as_ref().map(all).transpose()?,
            )?),
        }
    }
}

pub(crate) fn storage(stored: Stored) -> Storage {
    let len = match &stored {
        Stored::Halves(storage) => storage.len(),
        Stored::Quantized(levels, bytes, _) => bytes.len() * levels.per_byte(),
    };
    memory::narrow(stored, len)
}

/// Views 16-bit floats as `f32`s, without copying them.
pub(crate) fn over_halves(x: &Tensor) -> Result<Tensor> {
    Ok(x.with_storage(storage(Stored::Halves(x.storage().clone()))))
}

/// Fills `out` with the elements of narrow storage from `start` on.
pub(super) fn widen(storage: &Storage, start: usize, out: &mut [f32]) -> Result<()> {
    Ok(memory::stored(storage)?.weights()?.widen(start, out)?)
}

/// Returns `x` with plain storage.
pub(super) fn widened(x: &Tensor) -> Result<Tensor> {
    if !x.storage().is_narrow() {
        return Ok(x.clone());
    }
    let span = x.layout().span();
    let mut bytes = Buffer::new(span.len() * size_of::<f32>())?;
    widen(x.storage(), span.start, bytemuck::cast_slice_mut(&mut bytes))?;
    Ok(Tensor::new(memory::storage(DType::F32, bytes), Layout { offset: 0, ..x.layout().clone() }))
}

/// Whether the op's kernel takes this input with narrow storage.
pub(super) fn is_read_as_stored(op: &dyn Op, inputs: &[&Tensor], index: usize) -> bool {
    let convolution = op.downcast_ref().or_else(|| op.downcast_ref::<Fused>()?.convolution());
    let (x, is_product) = (inputs[index], op.is::<MatMul>() || op.is::<Fused>());
    match (convolution, index) {
        _ if x.is_empty() => false,
        (Some(convolution), _) => index == 1 && convolution.pass != ConvPass::WeightGrad,
        (None, 1) if is_product => x.rank() == 2 && x.strides().contains(&1),
        (None, 0) if op.is::<RecurrentSteps>() || op.is::<RecurrentStepsGrad>() => true,
        (None, 0) => op.downcast_ref().is_some_and(|op| picks_rows(op, x, inputs[1])),
        _ => op.is::<Separable>(),
    }
}

fn picks_rows(op: &Gather, table: &Tensor, indices: &Tensor) -> bool {
    let picks_whole =
        |indices: &Tensor| indices.strides()[1] == 0 && indices.shape()[1] == table.shape()[1];
    op.axis == 0 && matches!(table.strides(), [_, 1]) && picks_whole(indices) && !indices.is_empty()
}

/// Runs an op that has a narrow input, or returns `None` if its usual kernel can take them all.
pub(super) fn run(task: &mut Task<'_>) -> Result<Option<Outputs>> {
    let (op, inputs) = (task.op(), task.inputs());
    let stays =
        |index: usize| !inputs[index].storage().is_narrow() || is_read_as_stored(op, inputs, index);
    if !(0..inputs.len()).all(stays) {
        let plain = |index: usize| {
            if stays(index) { Ok(inputs[index].clone()) } else { widened(inputs[index]) }
        };
        let inputs = (0..inputs.len()).map(plain).collect::<Result<Vec<_>>>()?;
        return apply(op, &Vec::from_iter(&inputs)).map(Some);
    }
    match (op.downcast_ref::<MatMul>(), op.downcast_ref::<Fused>()) {
        (Some(op), _) => multiply(op.precision, Epilogue::default(), task),
        (_, Some(op)) if op.convolution().is_none() => {
            super::products::with_terms(op, inputs, |epilogue| {
                multiply(op.precision(), epilogue, task)
            })
        }
        _ if op.is::<Gather>() => gather(task),
        _ => return Ok(None),
    }
    .map(Some)
}

fn multiply(
    precision: Precision,
    epilogue: Epilogue<'_, f32>,
    task: &mut Task<'_>,
) -> Result<Outputs> {
    let (a, b) = (task.inputs()[0], task.inputs()[1]);
    let pair = |values: &[usize]| [values[0], values[1]];
    let weights = memory::stored(b.storage())?.weights()?;
    let b = NarrowMatrix::new(weights, b.offset(), pair(b.shape()), pair(b.strides()))?;
    let a = Matrix::new(data(a)?, pair(a.shape()), pair(a.strides()))?;
    Unwritten::new(task, 0, &[0, 1])?.write(|out| kernels::matmul(a, b, precision, epilogue, out))
}

fn gather(task: &mut Task<'_>) -> Result<Outputs> {
    let [table, indices] = exactly(task.inputs())?;
    let (rows, pitch) = (read::<i64>(&indices.at(1, 0)?)?, table.strides()[0]);
    let weights = memory::stored(table.storage())?.weights()?;
    let table = NarrowMatrix::new(
        weights,
        table.offset(),
        [table.shape()[0], table.shape()[1]],
        [pitch, 1],
    )?;
    Unwritten::new(task, 0, &[0, 1])?.write(|out| table.gather(&rows, out))
}
