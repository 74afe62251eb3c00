//! The products of attention, on tensor cores or in plain arithmetic.
//!
//! Both hold a matrix as tensor cores do. Each 32 threads have 16 rows, and four neighbours share
//! each row. A thread's *cells* are two neighbouring columns in every eight, in two rows that are
//! eight apart. They are numbered left to right, then down, and then by those blocks of eight.

use overdub_core::{DType, Tensor};

use super::tiling::{ROWS_PER_WARP, Tiling};
use crate::grid::WARP;
use crate::language::tensor_cores::{load_blocks, multiply_add, packed_block};
use crate::language::{Variable, lanewise, unfilled, unfilled_packed};
use crate::{
    Array, Value, Vector, barrier, constant, kernel, load_vector, reduce_across, select,
    store_vector, thread_in_group,
};

/// The threads that share a row.
pub(super) const QUAD: usize = 4;

impl Tiling {
    /// Declares a tile for `rows` rows of `x`.
    pub(super) fn tile(self, rows: usize, x: &Tensor) -> Tile<'_> {
        let features = x.shape()[x.rank() - 1];
        let (width, pitch) = (self.width(features), self.pitch(features));
        let declare = if self.on_tensor_cores { unfilled_packed } else { unfilled };
        let lanes = if features.is_multiple_of(self.lanes()) { self.lanes() } else { 1 };
        Tile {
            array: declare(rows * pitch, self.dtype),
            source: x,
            rows,
            features,
            width,
            pitch,
            lanes,
            threads: self.threads,
        }
    }

    /// Declares the sums for a result like `y`, which start at zero.
    pub(super) fn zeros(self, y: &Tensor) -> Vec<Variable> {
        let cells = self.width(y.shape()[y.rank() - 1]) / 2;
        (0..cells).map(|_| Variable::new(self.zero())).collect()
    }

    pub(super) fn zero(self) -> Value {
        constant(0).cast(self.dtype)
    }
}

/// Some rows of a tensor, in shared memory.
pub(super) struct Tile<'a> {
    array: Array,
    source: &'a Tensor,
    rows: usize,
    features: usize,
    width: usize,
    pitch: usize,
    /// The elements that a thread copies at once.
    lanes: usize,
    threads: usize,
}

/// Returns which of a thread's two rows a cell is in.
pub(super) fn half_of(cell: usize) -> usize {
    cell / 2 % 2
}

/// Returns the cells of one of a thread's two rows.
pub(super) fn row_of<T: Copy>(cells: &[T], half: usize) -> impl Iterator<Item = T> {
    cells.chunks(2).skip(half).step_by(2).flatten().copied()
}

/// Returns a cell's row among the group's own, and its column.
#[kernel(crate = "crate")]
fn position(cell: Value) -> [Value; 2] {
    let (warp, lane) = (thread_in_group() / WARP, thread_in_group() % WARP);
    let row = warp * ROWS_PER_WARP + lane / QUAD + cell / 2 % 2 * 8;
    [row, lane % QUAD * 2 + (cell / 4 * 8 + cell % 2)]
}

/// Returns a cell's row and column among all the scores, given those of its matrix's corner.
#[kernel(crate = "crate")]
pub(super) fn position_from([top, left]: [Value; 2], cell: Value) -> [Value; 2] {
    let [row, column] = position(cell);
    [top + row, left + column]
}

/// Adds up a value for each of a thread's two rows, over the threads that share those rows.
#[kernel(crate = "crate")]
pub(super) fn row_sums(parts: [Value; 2]) -> [Value; 2] {
    reduce_across(QUAD, parts, |a, b| [a[0] + b[0], a[1] + b[1]])
}

/// Returns the thread's two rows among the group's own.
pub(super) fn rows() -> [Value; 2] {
    [0, 2].map(|cell| position(constant(cell))[0])
}

#[kernel(crate = "crate")]
impl Tile<'_> {
    /// Copies in one head's rows from `first`. Those from `end` on become zeros, even if they hold NaNs.
    pub(super) fn fill(&self, head: &[Value], first: Value, end: Value) {
        let lanes = constant(self.lanes);
        let [across, real] = [self.width, self.features].map(|len| constant(len) / lanes);
        let (count, threads) = (constant(self.rows) * across, constant(self.threads));
        let load = |index: Value| {
            let (row, column) = (first + index / across, index % across);
            let is_real = (row < end) & (if real < across { column < real } else { true });
            let at = [row, column].map(|place| select(is_real, place, constant(0)));
            load_vector(self.source, &[head, &at].concat(), self.lanes).or_zeros(is_real)
        };
        let store = |index: Value, vector: &Vector| {
            let at = index / across * (constant(self.pitch) / lanes) + index % across;
            store_vector(&mut self.array.place(), at, vector);
        };
        if (lanes > 1) & (count % threads == 0) {
            // With all the loads first, they wait for memory together.
            let index = |turn: usize| thread_in_group() + constant(turn) * threads;
            let vectors =
                lanewise((count / threads).count("a tile's size"), |turn| load(index(turn)));
            vectors.iter().enumerate().for_each(|(turn, vector)| store(index(turn), vector));
        } else {
            for index in (thread_in_group()..count).step_by(threads) {
                store(index, &load(index));
            }
        }
    }

    /// Loads a 16×16 matrix for tensor cores, whose corner is at these multiples of 16. Its four
    /// blocks come down and then across if `is_down_first`, and otherwise across and then down.
    fn blocks(
        &self,
        [row, column]: [Value; 2],
        is_down_first: bool,
        is_transposed: bool,
    ) -> [Value; 4] {
        let lane = thread_in_group() % WARP;
        let (second, third) = (lane / 8 % 2, lane / 16);
        let (down, across) = if is_down_first { (second, third) } else { (third, second) };
        let vector =
            (row * 16 + down * 8 + lane % 8) * (constant(self.pitch) / 8) + column * 2 + across;
        load_blocks(self.array, vector, is_transposed)
    }

    fn vector(&self, row: Value, column: Value, lanes: usize) -> Vector {
        load_vector(&self.array, row * (constant(self.pitch) / constant(lanes)) + column, lanes)
    }
}

/// Moves the streamed tiles on to the rows from `first`, once every thread has finished with the last.
pub(super) fn refill(tiles: [&Tile<'_>; 2], head: &[Value], first: Value, end: Value) {
    barrier();
    tiles.iter().for_each(|tile| tile.fill(head, first, end));
    barrier();
}

/// Adds `a × b` to two neighbouring blocks of sums, which start at cell `8 × pair`.
fn add_blocks(sums: &[Variable], pair: Value, dtype: DType, a: [Value; 4], b: [Value; 4]) {
    let sums = &sums[8 * pair.count("a block's index")..][..8];
    for (sums, b) in sums.chunks(4).zip(b.chunks(2)) {
        let new =
            multiply_add(dtype, a, [b[0], b[1]], std::array::from_fn(|cell| sums[cell].get()));
        sums.iter().zip(new).for_each(|(sum, new)| sum.set(new));
    }
}

/// A kernel's means to multiply.
pub(super) struct Multiplier {
    tiling: Tiling,
    /// Without tensor cores, the threads that share a row exchange its weights here.
    weights: Option<Array>,
}

impl Multiplier {
    pub(super) fn new(tiling: Tiling) -> Self {
        let Tiling { dtype, on_tensor_cores, rows, columns, .. } = tiling;
        Self { tiling, weights: (!on_tensor_cores).then(|| unfilled(rows * (columns + 1), dtype)) }
    }
}

#[kernel(crate = "crate")]
impl Multiplier {
    /// Returns the cells of `own × streamedᵀ`.
    pub(super) fn products(&self, own: &Tile<'_>, streamed: &Tile<'_>) -> Vec<Value> {
        let Tiling { dtype, on_tensor_cores, columns, .. } = self.tiling;
        let sums =
            Vec::from_iter((0..self.tiling.cells()).map(|_| Variable::new(self.tiling.zero())));
        if on_tensor_cores {
            #[unroll]
            for depth in 0..own.width / 16 {
                let a = own.blocks([thread_in_group() / WARP, depth], true, false);
                #[unroll]
                for pair in 0..columns / 16 {
                    add_blocks(&sums, pair, dtype, a, streamed.blocks([pair, depth], false, false));
                }
            }
        } else {
            for depth in 0..constant(own.width) / 4 {
                let a = rows().map(|row| own.vector(row, depth, 4));
                for (block, sums) in sums.chunks(4).enumerate() {
                    let b = [0, 1].map(|side| {
                        streamed.vector(position(constant(4 * block + side))[1], depth, 4)
                    });
                    for (cell, sum) in sums.iter().enumerate() {
                        let (a, b) = (a[cell / 2], b[cell % 2]);
                        sum.set(
                            a.lanes()
                                .iter()
                                .zip(b.lanes())
                                .fold(sum.get(), |sum, (a, b)| sum + a * b),
                        );
                    }
                }
            }
        }
        sums.iter().map(Variable::get).collect()
    }

    /// Adds `weights × streamed` to the sums, given the cells of the weights.
    pub(super) fn accumulate(&self, sums: &[Variable], weights: &[Value], streamed: &Tile<'_>) {
        let Tiling { dtype, columns, .. } = self.tiling;
        match self.weights {
            None => {
                for (depth, cells) in weights.chunks(8).enumerate() {
                    let a = [0, 2, 4, 6]
                        .map(|cell| packed_block([cells[cell], cells[cell + 1]], dtype));
                    #[unroll]
                    for pair in 0..streamed.width / 16 {
                        add_blocks(
                            sums,
                            pair,
                            dtype,
                            a,
                            streamed.blocks([constant(depth), pair], true, true),
                        );
                    }
                }
            }
            Some(exchanged) => {
                let at = |[row, column]: [Value; 2]| row * (constant(columns) + 1) + column;
                for (cell, weight) in weights.iter().enumerate() {
                    exchanged.place()[at(position(constant(cell)))] = weight;
                }
                barrier();
                for depth in 0..constant(columns) {
                    let a = rows().map(|row| exchanged[at([row, depth])]);
                    for (block, sums) in sums.chunks(4).enumerate() {
                        let b = streamed.vector(
                            depth,
                            constant(block) * QUAD + thread_in_group() % QUAD,
                            2,
                        );
                        sums.iter()
                            .enumerate()
                            .for_each(|(cell, sum)| sum.set(sum.get() + a[cell / 2] * b[cell % 2]));
                    }
                }
                barrier();
            }
        }
    }
}

/// Calls `work` for the thread's cells of one row of `x` that exist, with each vector's first
/// cell in that row, its index and its lanes.
#[kernel(crate = "crate")]
pub(super) fn each_vector(x: &Tensor, work: &dyn Fn(usize, Value, usize)) {
    let features = x.shape()[x.rank() - 1];
    let lanes = match features.is_multiple_of(2) {
        true => 2,
        false => 1,
    };
    let cells = (0..features.div_ceil(8).saturating_mul(2)).step_by(lanes);
    for cell in cells {
        let column = constant(cell) / 2 * 8 + constant(cell) % 2 + thread_in_group() % QUAD * 2;
        if (constant(cell) / 2 * 8 + 8 <= features) || (column < constant(features)) {
            work(cell, column / constant(lanes), lanes);
        }
    }
}

/// Writes the thread's cells of one row of `y`, each multiplied by `factor`.
#[kernel(crate = "crate")]
pub(super) fn store_row(
    y: &Tensor,
    head: &[Value],
    row: Value,
    sums: &[Variable],
    half: usize,
    factor: Value,
) {
    let cells = Vec::from_iter(row_of(sums, half));
    each_vector(y, &|first, index, lanes| {
        let vector = cells[first..][..lanes].iter().map(|sum| sum.get() * factor).collect();
        store_vector(&mut y.clone(), &[head, &[row, index]].concat(), &vector);
    });
}
