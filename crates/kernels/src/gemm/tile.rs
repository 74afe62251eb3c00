//! The micro-kernel, and the single-threaded loops around it that keep its operands in cache.
//!
//! The left operand is *gathered*: element `(i, k)` is `data[rows[i] + columns[k]]`. A strided
//! matrix has that form, and so has the matrix of an image's patches, so one kernel serves matrix
//! products and every pass of a convolution, and neither needs its left operand rearranged.
#![expect(unsafe_code, reason = "bounds are checked once for each product, not for each multiply")]

use std::cell::RefCell;
use std::ops::Range;

use super::ahead::ROUND;
use super::sink::{self, Sink};
use super::{Ahead, Output, Panels, Precision, depth_blocks, rounded};
use crate::Float;
use crate::simd::bf16::with_words;
use crate::simd::{Native, Simd, Token, with_simd};

/// The rows of a tile. With 4 vectors a row and 32 registers, or 2 and 16, the sums fill three
/// quarters of the registers, and the rest hold a row of the panel and one broadcast.
pub(crate) const TILE_ROWS: usize = 6;

/// The bytes of panels that every tile of rows revisits: a quarter of a small second-level cache,
/// which also holds the next block while that is fetched.
const BLOCK_BYTES: usize = 128 << 10;

/// Up to this size, a block of the left operand stays in the second-level cache. Weights that come from
/// afar can then go past it in narrow blocks, so that little waits for the first of them.
const NEAR_BYTES: usize = 256 << 10;
/// The least of a row that is worth a call to its activation.
const ACTIVATED_BYTES: usize = 1 << 10;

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

/// The most stored terms summed before a tile is stored. Six rows of them stay in the first-level cache
/// while panels stream past, and a block has enough columns to pay for fetching those rows.
pub(crate) const BLOCK_DEPTH: usize = 256;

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
    pub(crate) fn assert_inside(&self, run: usize) {
        let Some(last_row) = self.rows.iter().max().filter(|_| !self.columns.is_empty()) else {
            return;
        };
        let room = self.data.len().checked_sub(last_row.saturating_add(run));
        // An offset beyond the room sets the sign bit of one or the other. That vectorises better
        // than finding the largest.
        let signs = |room: usize| {
            self.columns.iter().fold(0, |signs, &at| signs | at | room.wrapping_sub(at))
        };
        assert!(room.is_some_and(|room| signs(room).cast_signed() >= 0));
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
/// row `i` without `places`. If `b` is rounded, so is `a`.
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
    if b.precision == Precision::Full {
        return with_simd!(simd => blocks(simd, (a, None), b, onto, &mut c, places, ahead));
    }
    thread_local!(static LEFT: RefCell<rounded::Left> = RefCell::default());
    LEFT.with_borrow_mut(|left| {
        with_words!(T, simd => blocks(simd, (a, Some(left)), b, onto, &mut c, places, ahead));
    });
}

fn blocks<T: Float, S: Simd<T>>(
    simd: S,
    (a, mut rounded): (Gathered<'_, T>, Option<&mut rounded::Left>),
    b: Panels<'_, T>,
    onto: Onto,
    c: &mut Output<'_, T>,
    places: Option<&[usize]>,
    ahead: &mut Ahead,
) {
    let panel = tile_vectors::<T, S>() * S::LANES;
    let tiles = a.rows.len().div_ceil(TILE_ROWS);
    // Tiles get nearly equal heights, because a tile of one or two rows would be limited by its
    // loads.
    let (low, taller) = (a.rows.len() / tiles.max(1), a.rows.len() % tiles.max(1));
    let heights = [(0..taller * (low + 1), low + 1), (taller * (low + 1)..a.rows.len(), low)];
    let rounds = b.depth / S::TERMS / ROUND;
    ahead.start(tiles * b.width.div_ceil(panel) * rounds, tile_vectors::<T, S>());
    for depth in depth_blocks(b.depth.max(1), b.precision) {
        let depth = depth.start..depth.end.min(b.depth);
        let mut left = Gathered { columns: &a.columns[depth.clone()], ..a };
        if let Some(rounded) = &mut rounded {
            left = rounded.round(left);
        }
        left.assert_inside(1);
        let (top, len) = (depth.start / S::TERMS, left.columns.len());
        let is_near = a.rows.len() * len * size_of::<T>() <= NEAR_BYTES;
        let block = block_width::<T>(len * if is_near && b.is_far { 4 } else { 1 });
        let mut activated = 0;
        for first_column in (0..b.width).step_by(block) {
            let end = b.width.min(first_column + block);
            let next = match end < b.width {
                true => b.runs(depth.clone(), end..end + block),
                false => b.runs(depth.end..depth.end + depth.len(), 0..block),
            };
            ahead.put_first(next, tiles * (end - first_column).div_ceil(panel) * (len / ROUND));
            // Whole panels go in one call, and a narrower last one in another.
            let whole = end - end % panel;
            for columns in
                [first_column..whole, whole..end].into_iter().filter(|run| !run.is_empty())
            {
                let data = &b.data[columns.start / panel * b.panel_step + top * b.pitch..];
                let mut tiles = Tiles {
                    a: left,
                    b: Panels { data, ..b },
                    onto: onto.part(&depth),
                    c: c.part(0..c.rows(), columns).with_epilogue_if(depth.end == b.depth),
                    places,
                    ahead,
                };
                for (rows, height) in
                    heights.clone().into_iter().filter(|(rows, _)| !rows.is_empty())
                {
                    // SAFETY: the largest offsets of `left` were checked above.
                    unsafe { tiles.run(simd, rows, height) };
                }
            }
            let is_due = end == b.width || (end - activated) * size_of::<T>() >= ACTIVATED_BYTES;
            if depth.end == b.depth && is_due {
                let mut done = c.part(0..c.rows(), std::mem::replace(&mut activated, end)..end);
                match places {
                    Some(places) => done.activate(places.iter().copied()),
                    None => done.activate(0..done.rows()),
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
                        ($rows, 1) if const { <Half<T, S> as Simd<T>>::LANES < S::LANES && S::TERMS == 1 } && is_narrow => simd.enter_apart(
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
        let (epilogue, (start, pitch)) = (self.c.epilogue().unwrap_or_default(), self.c.as_raw());
        let sink = Sink { start, onto, bounds: epilogue.bounds(), epilogue };
        let is_plain = epilogue.is_identity() && onto == Onto::Zero;
        sink.assert_covers(self.c.rows(), columns, pitch);

        let lead = sink::lead::<T>(a.columns.len(), pitch);
        let (rounds, rest) = a.columns.as_chunks::<ROUND>();
        for top in all.step_by(ROWS) {
            // The rows' starts in `a`, and their positions in the output.
            let (mut rows, mut positions) = ([a.data.as_ptr(); ROWS], [0; ROWS]);
            for (i, (row, position)) in (top..).zip(rows.iter_mut().zip(&mut positions)) {
                let place = places.map_or(i, |places| places[i]);
                assert!(place < self.c.rows());
                (*row, *position) = (row.wrapping_add(a.rows[i]), place * pitch);
            }
            let (mut panel, mut first) = (b.data.as_ptr(), 0);
            while first < columns {
                sink.prefetch(positions, first + lead, width);
                let (mut sums, mut panel_row) = ([[simd.zero(); VECTORS]; ROWS], panel);
                macro_rules! add_term {
                    ($column:expr) => {
                        let mut right = [simd.zero(); VECTORS];
                        for (v, right) in right.iter_mut().enumerate() {
                            // SAFETY: the first assertion covers the last row of the last panel.
                            *right = unsafe { simd.read(panel_row.add(v * S::LANES)) };
                        }
                        panel_row = panel_row.wrapping_add(b.pitch);
                        for (sums, row) in sums.iter_mut().zip(rows) {
                            // SAFETY: the caller guarantees that every element of `a` is in bounds.
                            let left = simd.splat(unsafe { *row.add($column) });
                            for (sum, right) in sums.iter_mut().zip(right) {
                                *sum = simd.add_product(left, right, *sum);
                            }
                        }
                    };
                }
                let mut pace = self.ahead.take(rounds.len());
                for round in rounds {
                    pace.round(tile_vectors::<T, S>());
                    for &column in round {
                        add_term!(column);
                    }
                }
                for &column in rest {
                    add_term!(column);
                }

                // SAFETY: the rows are inside the output, and the second assertion keeps the tile
                // inside them.
                unsafe {
                    if tail < S::LANES {
                        let spilled = sums;
                        sink.store_partial(
                            simd,
                            spilled.as_flattened(),
                            &positions,
                            first,
                            columns,
                        );
                    } else if is_plain {
                        sink.store(simd, sums, positions, first);
                    } else {
                        sink.store(
                            simd,
                            sink.finish(simd, sums, positions, first),
                            positions,
                            first,
                        );
                    }
                }
                (panel, first) = (panel.wrapping_add(b.panel_step), first + width);
            }
        }
    }
}
