//! Tables, with which each group of one launch works on a different tensor.

use overdub_core::Tensor;

use super::arrays::{Access, Array, Memory, Position, Spot};
use super::checks;
use super::operators::{binary, select};
use super::tensors::{alignment, buffer_of};
use super::trace::{self, define, emit};
use super::value::{Value, constant};
use crate::ir::{Binary, Expression, Kind, Space, Statement};

/// Numbers from the host, among which a thread picks one.
#[derive(Clone, Copy)]
pub(crate) struct Numbers(u32);

impl Numbers {
    pub(crate) fn new(numbers: impl IntoIterator<Item = usize>) -> Self {
        let words = Vec::from_iter(numbers.into_iter().map(|number| number as u32));
        Self(trace::with(|trace| trace.frame().parameters(&words)))
    }

    /// Returns the number at `index`, which must be in range.
    pub(crate) fn get(self, index: Value) -> Value {
        let position = binary(Binary::Add, index, constant(self.0));
        define(Kind::I32, Expression::Parameter(position.operand()))
    }
}

/// One of several dense tensors of one type. It takes one index, which counts elements in their
/// order in memory.
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    table: &'a [&'a Tensor],
    array: Array,
    offset: Value,
    len: Value,
}

impl<'a> Member<'a> {
    /// Chooses `table[index]`, which has `len` elements. All of a group's threads must choose the
    /// same, and each tensor must fit one binding.
    pub(crate) fn choose(
        table: &'a [&'a Tensor],
        index: Value,
        len: Value,
        access: Access,
    ) -> Self {
        let buffers = Vec::from_iter(table.iter().map(|x| buffer_of(x, access)));
        let dtype = table[0].dtype();
        let array = if buffers.iter().all(|&buffer| buffer == buffers[0]) {
            Array::of_dtype(Space::Buffer(1), dtype, &buffers[..1])
        } else {
            let array = Array::of_dtype(Space::Table(table.len() as u32), dtype, &buffers);
            emit(Statement::Choose { array: array.used(false, false), member: index.operand() });
            array
        };
        let offset = match table.iter().all(|x| x.offset() == table[0].offset()) {
            true => table[0].offset().into(),
            false => Numbers::new(table.iter().map(|x| x.offset())).get(index),
        };
        Self { table, array, offset, len }
    }

    fn spot(&self, position: &Position, lanes: usize) -> Spot {
        let lanes = constant(lanes);
        let (index, is_inside) =
            checks::index(position.single(), binary(Binary::Div, self.len, lanes));
        let index = binary(Binary::Add, self.offset, binary(Binary::Mul, index, lanes));
        Spot { array: self.array, index: select(is_inside, index, constant(0)), is_inside }
    }
}

impl Memory for Member<'_> {
    fn element(&self, position: &Position, _: Access) -> Spot {
        self.spot(position, 1)
    }

    fn vector(&self, position: &Position, lanes: usize, _: Access) -> Option<Spot> {
        let is_aligned = |x: &&Tensor| x.offset().is_multiple_of(alignment(x.dtype(), lanes));
        self.table.iter().all(is_aligned).then(|| self.spot(position, lanes))
    }
}
