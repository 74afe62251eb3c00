//! The micro-kernel, and the single-threaded loops around it that keep its operands in cache.
//!
//! The left operand is *gathered*: element `(i, k)` is `data[rows[i] + columns[k]]`. A strided
//! matrix has that form, and so has the matrix of an image's patches, so one kernel serves matrix
//! products and every pass of a convolution, and neither needs its left operand rearranged.
#![expect(unsafe_code, reason = "bounds are checked once for each product, not for each multiply")]

use std::ops::Range;

use super::ahead::ROUND;
use super::{Ahead, Output, Panels};
use crate::epilogue::clamp;
use crate::simd::{LINE, Native, Simd, Token, Vector, prefetch, with_simd};
use crate::{Epilogue, Float, threads};

/// The rows of a tile. With 4 vectors a row and 32 registers, or 2 and 16, the sums fill three
/// quarters of the registers, and the rest hold a row of the panel and one broadcast.
pub(crate) const TILE_ROWS: usize = 6;

/// The bytes of panels that every tile of rows revisits: half of a small second-level cache.
const BLOCK_BYTES: usize = 256 << 10;

/// The vectors in a row of a tile, with 32 registers.
pub(super) const MAX_TILE_VECTORS: usize = 4;

pub(super) const fn tile_vectors<T: Float, S: Simd<T>>() -> usize {
    S::REGISTERS / 8
}

/// The columns of a tile.
#[inline]
pub(crate) fn panel_width<T: Float>() -> usize {
    fn of<T: Float, S: Simd<T>>(_: S) -> usize {
        tile_vectors::<T, S>() * S::LANES
    }
    with_simd!(simd => of::<T, _>(simd))
}

/// The most terms summed before a tile is stored. Six rows of them stay in a 32 KiB first-level
/// cache while panels stream past, and a narrow tile needs more terms to amortise its set-up.
pub(crate) fn block_depth<T: Float>() -> usize {
    if panel_width::<T>() * size_of::<T>() <= LINE { 1024 } else { 512 }
}

/// Returns how many columns of a right operand with `depth` rows fit the second-level cache.
pub(crate) fn block_width<T: Float>(depth: usize) -> usize {
    let panel = panel_width::<T>();
    (BLOCK_BYTES / (depth.max(1) * panel * size_of::<T>())).max(1) * panel
}

/// A matrix whose element `(i, k)` is `data[rows[i] + columns[k]]`.
#[derive(Clone, Copy)]
pub(crate) struct Gathered<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) rows: &'a [usize],
    pub(crate) columns: &'a [usize],
}

impl<T> Gathered<'_, T> {
    /// Checks that `run` elements can be read at every offset.
    #[inline(always)]
    pub(super) fn assert_inside(&self, run: usize) {
        let largest =
            |offsets: &[usize]| offsets.iter().fold(0, |largest, &offset| offset.max(largest));
        let end = largest(self.rows).saturating_add(largest(self.columns)).saturating_add(run);
        assert!(self.rows.is_empty() || self.columns.is_empty() || end <= self.data.len());
    }
}

/// What a product is added to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Onto {
    Zero,
    /// The values that the output already holds.
    Output,
}

impl Onto {
    /// Returns what this range of terms is added to. All but the first range accumulate onto the
    /// output.
    #[inline(always)]
    pub(super) fn part(self, terms: &Range<usize>) -> Self {
        if terms.start > 0 { Self::Output } else { self }
    }
}

/// Writes `onto + a × b` and applies `c`'s epilogue. Row `i` goes to row `places[i]` of `c`, or to
/// row `i` without `places`.
///
/// It issues the prefetches in `ahead` as it goes.
pub(crate) fn multiply<T: Float>(
    a: Gathered<'_, T>,
    b: Panels<'_, T>,
    onto: Onto,
    mut c: Output<'_, T>,
    places: Option<&[usize]>,
    ahead: &mut Ahead,
) {
    assert_eq!((a.columns.len(), b.width), (b.depth, c.columns()));
    assert_eq!(a.rows.len(), places.map_or(c.rows(), <[usize]>::len));
    with_simd!(simd => blocks(simd, a, b, onto, &mut c, places, ahead));
}

fn blocks<T: Float, S: Simd<T>>(
    simd: S,
    a: Gathered<'_, T>,
    b: Panels<'_, T>,
    onto: Onto,
    c: &mut Output<'_, T>,
    places: Option<&[usize]>,
    ahead: &mut Ahead,
) {
    let panel = tile_vectors::<T, S>() * S::LANES;
    simd.enter(
        #[inline(always)]
        || a.assert_inside(1),
    );
    let tiles = a.rows.len().div_ceil(TILE_ROWS);
    // Tiles get nearly equal heights, because a tile of one or two rows would be limited by its
    // loads.
    let (low, taller) = (a.rows.len() / tiles.max(1), a.rows.len() % tiles.max(1));
    let heights = [(0..taller * (low + 1), low + 1), (taller * (low + 1)..a.rows.len(), low)];
    ahead.start(tiles * b.width.div_ceil(panel) * (b.depth / ROUND), tile_vectors::<T, S>());
    let depths = threads::split(b.depth.max(1), 1, b.depth.div_ceil(block_depth::<T>()));
    for depth in depths.map(|depth| depth.start..depth.end.min(b.depth)) {
        let block = block_width::<T>(depth.len());
        for first_column in (0..b.width).step_by(block) {
            let end = b.width.min(first_column + block);
            let next = match end < b.width {
                true => b.runs(depth.clone(), end..end + block),
                false => b.runs(depth.end..depth.end + depth.len(), 0..block),
            };
            ahead.put_first(
                next,
                tiles * (end - first_column).div_ceil(panel) * (depth.len() / ROUND),
            );
            // Whole panels go in one call, and a narrower last one in another.
            let whole = end - end % panel;
            for columns in
                [first_column..whole, whole..end].into_iter().filter(|run| !run.is_empty())
            {
                let data = &b.data[columns.start / panel * b.panel_step + depth.start * b.pitch..];
                let mut tiles = Tiles {
                    a: Gathered { columns: &a.columns[depth.clone()], ..a },
                    b: Panels { data, ..b },
                    onto: onto.part(&depth),
                    c: c.part(0..c.rows(), columns).with_epilogue_if(depth.end == b.depth),
                    places,
                    ahead,
                };
                for (rows, height) in
                    heights.clone().into_iter().filter(|(rows, _)| !rows.is_empty())
                {
                    // SAFETY: the largest offsets of `a` were checked above.
                    unsafe { tiles.run(simd, rows, height) };
                }
            }
        }
    }
}

/// A product across whole panels, or across one narrower panel.
struct Tiles<'a, T> {
    a: Gathered<'a, T>,
    b: Panels<'a, T>,
    onto: Onto,
    c: Output<'a, T>,
    places: Option<&'a [usize]>,
    ahead: &'a mut Ahead,
}

impl<T: Float> Tiles<'_, T> {
    /// Computes some rows, with the kernel that is unrolled for tiles of this height.
    ///
    /// # Safety
    ///
    /// Every element of `self.a` must lie inside its data.
    #[inline(always)]
    unsafe fn run<S: Simd<T>>(&mut self, simd: S, rows: Range<usize>, height: usize) {
        // Some CPUs work on half a vector twice as fast as on a whole one.
        type Half<T, S> = Native<<<S as Simd<T>>::Token as Token>::Half>;
        let is_narrow = self.c.columns() <= <Half<T, S> as Simd<T>>::LANES;
        macro_rules! sized {
            ($($rows:literal)*) => {
                match (height, self.c.columns().div_ceil(S::LANES).min(tile_vectors::<T, S>())) {
                    $(
                        ($rows, 1) if const { <Half<T, S> as Simd<T>>::LANES < S::LANES } && is_narrow => simd.enter_apart(
                            #[inline(always)]
                            // SAFETY: the caller guarantees that every element of `self.a` is in
                            // bounds.
                            || unsafe { self.kernel::<Half<T, S>, $rows, 1>(Native(simd.token().half()), rows) },
                        ),
                        ($rows, 1) => sized!(@ $rows, 1),
                        ($rows, 2) => sized!(@ $rows, 2),
                        ($rows, 3) if const { tile_vectors::<T, S>() >= 3 } => sized!(@ $rows, 3),
                        ($rows, 4) if const { tile_vectors::<T, S>() >= 4 } => sized!(@ $rows, 4),
                    )*
                    size => unreachable!("no tile has {size:?} rows and vectors"),
                }
            };
            (@ $rows:literal, $vectors:literal) => {
                simd.enter_apart(
                    #[inline(always)]
                    // SAFETY: the caller guarantees that every element of `self.a` is in bounds.
                    || unsafe { self.kernel::<S, $rows, $vectors>(simd, rows) },
                )
            };
        }
        sized!(1 2 3 4 5 6);
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn kernel<S: Simd<T>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        all: Range<usize>,
    ) {
        let Self { a, b, onto, places, .. } = *self;
        let (width, columns) = (VECTORS * S::LANES, self.c.columns());
        let last =
            (columns - 1) / width * b.panel_step + a.columns.len().saturating_sub(1) * b.pitch;
        assert!(a.columns.is_empty() || last + width <= b.data.len());
        // The number of lanes in use in a tile's last vector.
        let tail = columns.min(width) - (VECTORS - 1) * S::LANES;
        assert!(tail <= S::LANES && (columns < width || columns.is_multiple_of(width)));
        let (epilogue, (start, _)) = (self.c.epilogue(), self.c.as_raw());
        let is_plain = epilogue.is_none() && onto == Onto::Zero;
        let epilogue = epilogue.unwrap_or_default();
        let bounds = epilogue.bounds();
        let position = |output: *mut T| (output.addr() - start.addr()) / size_of::<T>();

        let (rounds, rest) = a.columns.as_chunks::<ROUND>();
        for top in all.step_by(ROWS) {
            let (mut rows, mut outputs) =
                ([a.data.as_ptr(); ROWS], [std::ptr::null_mut::<T>(); ROWS]);
            let place = |i: usize| places.map_or(i, |places| places[i]);
            for (i, (row, output)) in (top..).zip(rows.iter_mut().zip(&mut outputs)) {
                (*row, *output) = (row.wrapping_add(a.rows[i]), self.c.row(place(i)).as_mut_ptr());
            }
            let (mut panel, mut first) = (b.data.as_ptr(), 0);
            while first < columns {
                for output in outputs {
                    let fetch = |row: *const T| {
                        for byte in (0..width * size_of::<T>()).step_by(LINE) {
                            prefetch(row.wrapping_add(first).addr() + byte);
                        }
                    };
                    fetch(output);
                    epilogue
                        .residual
                        .inspect(|all| fetch(all.as_ptr().wrapping_add(position(output))));
                }
                let (mut sums, mut panel_row) = ([[simd.zero(); VECTORS]; ROWS], panel);
                macro_rules! add_term {
                    ($column:expr) => {
                        // SAFETY: the first assertion covers the last row of the last panel.
                        let values = unsafe { std::slice::from_raw_parts(panel_row, width) };
                        panel_row = panel_row.wrapping_add(b.pitch);
                        let mut right = [simd.zero(); VECTORS];
                        for (v, right) in right.iter_mut().enumerate() {
                            *right = simd.load(&values[v * S::LANES..]);
                        }
                        for (sums, row) in sums.iter_mut().zip(rows) {
                            // SAFETY: the caller guarantees that every element of `a` is in bounds.
                            let left = simd.splat(unsafe { *row.add($column) });
                            for (sum, right) in sums.iter_mut().zip(right) {
                                *sum = left.mul_add(right, *sum);
                            }
                        }
                    };
                }
                let mut pace = self.ahead.take(rounds.len());
                for round in rounds {
                    pace.round();
                    for &column in round {
                        add_term!(column);
                    }
                }
                for &column in rest {
                    add_term!(column);
                }

                // Indexing `sums` with anything but a constant would move it from registers to the stack.
                macro_rules! store {
                    ($len:expr, $onto:expr, $epilogue:expr, $bounds:expr) => {
                        store!($len, $onto, $epilogue, $bounds, 0 1 2 3 4 5)
                    };
                    ($len:expr, $onto:expr, $epilogue:expr, $bounds:expr, $($row:literal)*) => {{$(
                        if const { $row < ROWS } {
                            let (sums, output) = (sums[$row % ROWS], outputs[$row % ROWS]);
                            // SAFETY: the second assertion keeps the tile inside this row of the output.
                            let to = unsafe { std::slice::from_raw_parts_mut(output.add(first), $len) };
                            store_row(simd, sums, $onto, ($epilogue, first, position(output) + first), $bounds, to);
                        }
                    )*}};
                }
                if const { S::IS_SPECIALISED } && tail == S::LANES {
                    match is_plain {
                        true => store!(width, Onto::Zero, &Epilogue::default(), None),
                        false => store!(width, onto, &epilogue, bounds),
                    }
                } else {
                    store!(width - S::LANES + tail, onto, &epilogue, bounds);
                }
                (panel, first) = (panel.wrapping_add(b.panel_step), first + width);
            }
            self.c.activate((top..top + ROWS).map(place));
        }
    }
}

/// Stores one row of a tile, with its bias, residual and clamp. The row starts at `column` of the
/// epilogue's bias, and at `position` of its residual.
#[inline(always)]
fn store_row<T: Float, S: Simd<T>, const VECTORS: usize>(
    simd: S,
    mut sums: [S::Vector; VECTORS],
    onto: Onto,
    (epilogue, column, position): (&Epilogue<'_, T>, usize, usize),
    bounds: Option<[T; 2]>,
    row: &mut [T],
) {
    macro_rules! add {
        ($terms:expr) => {{
            let terms = &$terms[..row.len()];
            for (v, sum) in sums.iter_mut().enumerate() {
                *sum += simd.load_some(&terms[v * S::LANES..]);
            }
        }};
    }
    if onto == Onto::Output {
        add!(row);
    }
    if let Some(bias) = epilogue.bias {
        add!(bias[column..]);
    }
    if let Some(residual) = epilogue.residual {
        add!(residual[position..]);
    }
    if let Some(bounds) = bounds {
        for sum in &mut sums {
            *sum = clamp(simd, *sum, bounds);
        }
    }
    for (v, sum) in sums.into_iter().enumerate() {
        simd.store_some(sum, &mut row[v * S::LANES..]);
    }
}
