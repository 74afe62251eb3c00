//! Matrix products on NVIDIA's tensor cores, for a target that [has them](crate::Target::has_tensor_cores).
//!
//! A warp's threads hold a matrix between them, as *fragments*. In each 8×8 block, thread `i` has
//! row `i / 4`, and the two columns from `2 × (i % 4)`. Every thread of a warp must take part.

use overdub_core::DType;

use super::arrays::{Access, Array, Memory, Position};
use super::elements::pack;
use super::trace::define_several;
use super::value::Value;
use crate::ir::{Kind, Statement};

/// Loads four blocks from a shared array of 16-bit floats, and returns a word for each. Thread `i`
/// gives the position of row `i % 8` of block `i / 8`, counted in vectors of 8 elements.
pub(crate) fn load_blocks(array: Array, row: Value, is_transposed: bool) -> [Value; 4] {
    let spot = array.vector(&Position::from(row), 8, Access::Read).expect("it holds whole blocks");
    let (array, index) = (array.used(false, false), spot.index.operand());
    let load = |first| Statement::LoadMatrices { first, array, index, is_transposed };
    let words = define_several(Kind::U32, 4, load);
    std::array::from_fn(|block| words[block])
}

/// Rounds a thread's two values of a block to `dtype`, and returns their word.
pub(crate) fn packed_block([left, right]: [Value; 2], dtype: DType) -> Value {
    pack(left, right, dtype)
}

/// Returns `a × b + c`, which is 16×8. `a` is 16×16, with its blocks column by column. `b` is the
/// two blocks of its transpose, which is 8×16. `c` and the result are `f32`s, the upper block first.
pub(crate) fn multiply_add(
    dtype: DType,
    a: [Value; 4],
    b: [Value; 2],
    c: [Value; 4],
) -> [Value; 4] {
    let operands = [&a[..], &b, &c].concat().into_iter().map(Value::operand).collect();
    let sums =
        define_several(Kind::F32, 4, |first| Statement::MatrixProduct { first, dtype, operands });
    std::array::from_fn(|i| sums[i])
}
