//! Reading and writing a tensor's elements.

use overdub_core::{DType, ErrorKind, Tensor};

use super::arrays::{Array, Load, Memory, Position, Spot, Store};
use super::operators::{binary, cast, select};
use super::trace::{self, Buffer, fail};
use super::value::{Value, constant};
use super::{checks, half};
use crate::grid::MAX_THREADS;
use crate::ir::{Binary, Element, Kind};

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
fn buffer_of(x: &Tensor, writes: bool) -> usize {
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
        Some((_, false)) if writes => fail(ErrorKind::Invalid, "it writes to an input"),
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

#[track_caller]
fn spot(x: &Tensor, Position(indices): &Position, writes: bool) -> Spot {
    let x = x.storage().data().map_or(x, |Argument(inner)| inner);
    let element = match x.dtype().size() {
        bytes @ ..4 => Element::Narrow(8 * bytes as u32),
        _ => Element::Whole(kind_of(x.dtype())),
    };
    let array = Array::buffer(buffer_of(x, writes), element);
    let is_flat = indices.len() == 1 && x.rank() != 1;
    if !is_flat && indices.len() != x.rank() {
        fail(
            ErrorKind::Invalid,
            format_args!("{x:?} takes one index, or one for each axis, not {}", indices.len()),
        );
    }
    let (len, mut is_inside, mut places) = ([x.len()], constant(true), Vec::new());
    for (&index, &size) in indices.iter().zip(if is_flat { &len } else { x.shape() }) {
        let (place, is_in_range) = checks::index(index, size.into());
        is_inside = binary(Binary::And, is_inside, is_in_range);
        places.push(place);
    }
    let strides = if is_flat && is_row_major(x) { &[1] } else { x.strides() };
    if is_flat && !is_row_major(x) {
        places = unravel(places[0], x.shape());
    }
    let steps = places.into_iter().zip(strides).filter(|(_, stride)| **stride != 0);
    let steps = steps.map(
        |(place, &stride)| if stride == 1 { place } else { binary(Binary::Mul, place, stride) },
    );
    let index =
        steps.fold(x.offset().into(), |index: Value, step| binary(Binary::Add, index, step));
    Spot { array, index: select(is_inside, index, constant(0)), is_inside }
}

impl Load for Tensor {
    type Item = Value;

    fn load_at(&self, position: &Position) -> Value {
        let Spot { array, index, .. } = spot(self, position, false);
        match (self.dtype(), array.load(index)) {
            (DType::U8, byte) => cast(byte, Kind::I32),
            (DType::I8, byte) => byte.cast(DType::I8),
            (DType::Bool, byte) => byte.cast(DType::Bool),
            (dtype, bits) if dtype.is_half() => half::widen(bits, dtype),
            (_, value) => value,
        }
    }
}

impl Store for Tensor {
    fn store_at(&mut self, position: &Position, value: impl Into<Value>) {
        let value = match (self.dtype(), value.into().typed(kind_of(self.dtype()))) {
            (DType::U8 | DType::Bool, value) => cast(value, Kind::U32),
            (DType::I8, value) => cast(value.cast(DType::U8), Kind::U32),
            (dtype, value) if dtype.is_half() => half::narrow(value, dtype),
            (_, value) => value,
        };
        self.writable(position).store(value);
    }
}

impl Memory for Tensor {
    fn writable(&self, position: &Position) -> Spot {
        spot(self, position, true)
    }
}
