//! Reading and writing a tensor's elements.

use overdub_core::{DType, ErrorKind, Tensor};
use smallvec::{SmallVec, smallvec};

use super::arrays::{Access, Array, Load, Memory, Position, Spot, Store};
use super::checks;
use super::operators::{binary, select};
use super::trace::{self, Buffer, fail};
use super::value::{Value, constant};
use super::vectors::VECTOR_BYTES;
use crate::grid::MAX_THREADS;
use crate::ir::{Binary, Kind, Space};

/// The real tensor behind a placeholder among a kernel's arguments.
pub(crate) struct Argument(pub(crate) Tensor);

/// Returns the kind that kernels compute elements of `dtype` in.
pub(crate) fn kind_of(dtype: DType) -> Kind {
    match dtype {
        DType::F64 => Kind::F64,
        DType::I64 => Kind::I64,
        DType::Bool => Kind::Bool,
        _ if dtype.is_float() => Kind::F32,
        _ => Kind::I32,
    }
}

/// The position along each axis of the element with this row-major index.
pub(crate) fn unravel<S: Into<Value> + Copy>(index: Value, sizes: &[S]) -> Vec<Value> {
    let is_long = |size: &S| (*size).into().integer() != Some(1);
    let (mut rest, mut places) = (index, vec![constant(0); sizes.len()]);
    let outermost = sizes.iter().position(is_long);
    for (axis, &size) in sizes.iter().enumerate().rev().filter(|(_, size)| is_long(size)) {
        if Some(axis) == outermost {
            places[axis] = rest;
        } else {
            // An empty tensor has no position that is in range, so any size will do.
            let size = size.into().max(constant(1));
            let above = binary(Binary::Div, rest, size);
            (places[axis], rest) =
                (binary(Binary::Sub, rest, binary(Binary::Mul, above, size)), above);
        }
    }
    places
}

fn is_row_major(x: &Tensor) -> bool {
    let axes = x.shape().iter().zip(x.strides()).rev().filter(|(size, _)| **size != 1);
    axes.into_iter()
        .try_fold(1, |step, (size, &stride)| (stride == step).then_some(step * size))
        .is_some()
}

/// Returns the tensor's position among the trace's buffers.
#[track_caller]
pub(super) fn buffer_of(x: &Tensor, access: Access) -> usize {
    let found = trace::with(|trace| {
        trace.buffers.iter().enumerate().find_map(|(number, buffer)| match buffer {
            Buffer::Tensor { storage, is_writable } if storage.is(x.storage()) => {
                Some((number, *is_writable))
            }
            _ => None,
        })
    });
    match found {
        None => fail(ErrorKind::Invalid, "it indexes a tensor that isn't among its arguments"),
        Some((_, false)) if access == Access::Write => {
            fail(ErrorKind::Invalid, "it writes to an input")
        }
        _ if x.len().max(x.storage().len()) > MAX_THREADS => {
            fail(
                ErrorKind::Unsupported,
                format_args!("a tensor on a GPU may have up to {MAX_THREADS} elements"),
            );
        }
        Some(_) => {}
    }
    found.map_or(0, |(number, _)| number)
}

/// Returns the tensor that `x` stands for, which is `x` itself in a built-in kernel.
fn actual(x: &Tensor) -> &Tensor {
    x.storage().data().map_or(x, |Argument(inner)| inner)
}

/// Returns the sizes and strides by which a position finds an element of `x`. A flat index into a
/// tensor that isn't row-major has none.
fn axes(x: &Tensor, indices: usize) -> Option<(SmallVec<[usize; 5]>, &[usize])> {
    match indices == x.rank() {
        true => Some((x.shape().into(), x.strides())),
        false => is_row_major(x).then(|| (smallvec![x.len()], &[1][..])),
    }
}

/// Locates the first element of a vector of `lanes`, which lie along the last index.
#[track_caller]
fn spot(x: &Tensor, Position(indices): &Position, lanes: usize, access: Access) -> Spot {
    let array = Array::of_dtype(Space::Buffer(1), x.dtype(), &[buffer_of(x, access)]);
    if indices.len() != 1 && indices.len() != x.rank() {
        fail(
            ErrorKind::Invalid,
            format_args!("{x:?} takes one index, or one for each axis, not {}", indices.len()),
        );
    }
    let (mut sizes, strides) = axes(x, indices.len())
        .map_or((smallvec![x.len()], None), |(sizes, strides)| (sizes, Some(strides)));
    sizes.last_mut().into_iter().for_each(|size| *size /= lanes);
    let (mut is_inside, mut places) = (constant(true), Vec::new());
    for (&index, size) in indices.iter().zip(sizes) {
        let (place, is_in_range) = checks::index(index, size.into());
        is_inside = binary(Binary::And, is_inside, is_in_range);
        places.push(place);
    }
    if let Some(last) = places.last_mut() {
        *last = binary(Binary::Mul, *last, constant(lanes));
    }
    if strides.is_none() {
        places = unravel(places.first().copied().unwrap_or(constant(0)), x.shape());
    }
    let index = offset_at(x.offset().into(), &places, strides.unwrap_or(x.strides()));
    Spot { array, index: select(is_inside, index, constant(0)), is_inside }
}

/// Returns `start` plus each place times its stride.
pub(crate) fn offset_at(start: Value, places: &[Value], strides: &[usize]) -> Value {
    places.iter().zip(strides).fold(start, |sum, (&place, &stride)| match stride {
        0 => sum,
        1 => binary(Binary::Add, sum, place),
        _ => binary(Binary::Add, sum, binary(Binary::Mul, place, stride)),
    })
}

/// Returns the number of elements whose multiples a vector of `lanes` must start at. No instruction
/// accesses more than [`VECTOR_BYTES`].
pub(crate) fn alignment(dtype: DType, lanes: usize) -> usize {
    lanes.min(VECTOR_BYTES / dtype.size())
}

impl Memory for Tensor {
    fn element(&self, position: &Position, access: Access) -> Spot {
        spot(actual(self), position, 1, access)
    }

    fn vector(&self, position: &Position, lanes: usize, access: Access) -> Option<Spot> {
        let x = actual(self);
        let (sizes, strides) = axes(x, position.0.len())?;
        let (&step, outer) = strides.split_last()?;
        let outer =
            outer.iter().zip(&sizes).filter(|(_, size)| **size > 1).map(|(&stride, _)| stride);
        let is_aligned = |start: usize| start.is_multiple_of(alignment(x.dtype(), lanes));
        let is_whole = step == 1 && sizes[sizes.len() - 1] >= lanes;
        if !is_whole || !outer.chain([x.offset()]).all(is_aligned) {
            return None;
        }
        Some(spot(x, position, lanes, access))
    }
}

impl Load for Tensor {
    type Item = Value;

    fn load_at(&self, position: &Position) -> Value {
        self.element(position, Access::Read).load()
    }
}

impl Store for Tensor {
    fn store_at(&mut self, position: &Position, value: impl Into<Value>) {
        self.element(position, Access::Write).store(value.into());
    }
}
