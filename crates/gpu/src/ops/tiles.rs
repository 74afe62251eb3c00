//! A contraction in tiles. A group brings a strip of each factor into shared memory, and each of its
//! threads keeps a block of sums in registers, so that each element that it reads serves several.

use overdub_core::Tensor;

use super::contraction::{A, B, C, Contraction, EpilogueFn, Index, Slices};
use super::wide;
use crate::language::{unfilled, unravel};
use crate::{Array, Grid, Target, Value, barrier, constant, group, kernel, thread_in_group};

/// A group has `SIDE × SIDE` threads.
const SIDE: usize = 16;
/// The fewest rows and columns for tiling. A thinner product would leave most of a tile empty.
const MIN_SIDE: usize = 6;

/// The numbers of rows and columns in each thread's block of sums.
#[derive(Clone, Copy)]
pub(super) struct Tiling([usize; 2]);

impl Tiling {
    /// The depth of a strip.
    pub(super) const DEPTH: usize = SIDE;

    pub(super) fn new(product: &Contraction, target: Target) -> Option<Self> {
        let sides = [product.rows.len(), product.columns.len()];
        // 8×8 sums are as many as a thread's registers hold.
        let bytes = |block: usize| {
            2 * Self::DEPTH * (SIDE * block + 1) * wide(product.factors[A].dtype()).size()
        };
        let most = [8, 4, 2]
            .into_iter()
            .find(|&block| bytes(block) <= target.max_shared_bytes)
            .unwrap_or(1);
        let blocks = sides.map(|side| side.div_ceil(SIDE).next_power_of_two().min(most));
        (sides.iter().all(|&side| side >= MIN_SIDE) && product.depth.len() > 0)
            .then_some(Self(blocks))
    }

    /// Returns the numbers of tiles along the batch, the rows and the columns.
    fn counts(self, product: &Contraction) -> [usize; 3] {
        let Self([rows, columns]) = self;
        [
            product.batch.len(),
            product.rows.len().div_ceil(SIDE * rows),
            product.columns.len().div_ceil(SIDE * columns),
        ]
    }

    pub(super) fn threads(self, product: &Contraction) -> usize {
        self.counts(product).iter().product::<usize>() * SIDE * SIDE
    }

    pub(super) fn grid(self, product: &Contraction, slices: Slices) -> Grid {
        Grid::groups(self.counts(product).iter().product::<usize>() * slices.count, SIDE * SIDE)
    }

    /// Calls `value` with the offset of each of a thread's lines (rows or columns) of a factor. The
    /// lines are `SIDE` apart.
    fn each<T>(self, factor: usize, value: impl Fn(Value) -> T) -> Vec<T> {
        (0..self.0[factor]).map(|line| value(constant(line * SIDE))).collect()
    }
}

/// Returns a thread's two coordinates in its group. `is_first_fast` chooses which changes fastest,
/// so that neighbouring threads touch neighbouring memory.
#[kernel(crate = "crate")]
fn coordinates(is_first_fast: Value) -> (Value, Value) {
    let (fast, slow) = (thread_in_group() % SIDE, thread_in_group() / SIDE);
    if is_first_fast { (fast, slow) } else { (slow, fast) }
}

/// One factor's strip in shared memory, as `[depth, lines]`. Each row is padded by one element to
/// avoid bank conflicts.
struct Strip<'a> {
    array: Array,
    width: Value,
    /// Loads this thread's part of the strip, given the depth to start at and the end of the slice.
    fill: Box<dyn Fn(Value, Value) + 'a>,
}

#[kernel(crate = "crate")]
impl Tiling {
    fn strip<'a>(
        self,
        product: &'a Contraction,
        factor: usize,
        lines: &Index,
        [batch, first]: [Value; 2],
    ) -> Strip<'a> {
        let width = constant(self.0[factor]) * SIDE + 1;
        let array = unfilled(width * Self::DEPTH, product.factors[factor].dtype());
        let (line, k) = coordinates(lines.step(factor).lt(&product.depth.step(factor)).into());
        let start = product.moved(&product.origin(), &product.batch, batch, constant(true));
        let places = self.each(factor, |apart| {
            let position = first + line + apart;
            (apart, product.moved(&start, lines, position, position < lines.len()))
        });
        let fill = move |depth: Value, end: Value| {
            let step =
                product.moved(&product.nowhere(), &product.depth, depth + k, depth + k < end);
            for (apart, place) in &places {
                array.place()[k * width + line + apart] = product.load(factor, place, &step);
            }
        };
        Strip { array, width, fill: Box::new(fill) }
    }

    pub(super) fn multiply(
        self,
        product: &Contraction,
        c: &mut Tensor,
        slices: Slices,
        epilogue: EpilogueFn<'_>,
    ) {
        let ([batches, tall, wide], [height, width]) = (self.counts(product), self.0.map(constant));
        let at = unravel(group(), &[slices.count, batches, tall, wide]);
        let (top, left) = (at[2] * height * SIDE, at[3] * width * SIDE);
        let strips = [
            self.strip(product, A, &product.rows, [at[1], top]),
            self.strip(product, B, &product.columns, [at[1], left]),
        ];
        let (row, column) = coordinates(product.rows.step(C).lt(&product.columns.step(C)).into());

        let mut sums = [product.zero(); height * width];
        let first = at[0] * slices.depth;
        let end = (first + slices.depth).min(product.depth.len());
        for depth in (first..end).step_by(Self::DEPTH) {
            strips.iter().for_each(|strip| (strip.fill)(depth, end));
            barrier();
            for k in 0..Self::DEPTH {
                let read = |factor, strip: &Strip<'_>, line: Value| {
                    self.each(factor, |apart| strip.array[k * strip.width + line + apart])
                };
                let [a, b] = strips.each_ref();
                let (a, b) = (read(A, a, row), read(B, b, column));
                #[unroll]
                for i in 0..height * width {
                    sums[i] += a[i / width] * b[i % width];
                }
            }
            barrier();
        }

        let start = product.moved(&product.origin(), &product.batch, at[1], constant(true));
        let place = |from, index: &Index, position: Value| {
            product.moved(from, index, position, position < index.len())
        };
        let nowhere = product.nowhere();
        let rows = self.each(A, |apart| place(&start, &product.rows, top + row + apart));
        let columns =
            self.each(B, |apart| place(&nowhere, &product.columns, left + column + apart));
        #[unroll]
        for i in 0..height * width {
            let (row, column) = (rows[i / width], columns[i % width]);
            if row.is_real & column.is_real {
                let offset = row.offsets[C] + column.offsets[C];
                c[at[0] * (c.len() / slices.count) + offset] = epilogue(sums[i], offset);
            }
        }
    }
}
