//! The left operand of a product, in the form that the micro-kernel reads fastest.
//!
//! Mostly that is where it lies. Otherwise a task copies each block of rows just before the first
//! block of columns needs it, when it has been prefetched, and keeps the copy for the later ones.

use std::ops::Range;

use super::{Gathered, Matrix, Precision, Runs, TILE_ROWS, multiples, stretch};
use crate::error::volume;
use crate::simd::{staggered, vectorized};
use crate::subnormal::flush;
use crate::threads::split;
use crate::{Buffer, Float, Result};

/// The rows that are multiplied, and fetched ahead, at a time.
pub(super) const ROW_BLOCK: usize = 8 * TILE_ROWS;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    InPlace,
    /// Row-major and without subnormals, with rows that don't compete for the cache's sets.
    Staggered,
    /// `[tile][term][row of the tile]`, for a matrix that is stored by columns. In place, each term
    /// would touch a cache line of its own.
    Interleaved {
        has_subnormal: bool,
    },
}

impl Form {
    /// The form for a product with this many columns.
    pub(super) fn of<T: Float>(a: Matrix<'_, T>, columns: usize, precision: Precision) -> Self {
        /// Addresses that are a multiple of this apart share a set of the first-level cache.
        const CACHE_WAY: usize = 4 << 10;
        const MIN_COLUMNS_FOR_COPY: usize = 192;
        if precision == Precision::Bf16 && a.strides.contains(&1) {
            // Rounding makes a copy of its own.
            return Self::InPlace;
        }
        let competes = (a.strides[0] * size_of::<T>()).is_multiple_of(CACHE_WAY)
            && a.rows > TILE_ROWS
            && columns >= MIN_COLUMNS_FOR_COPY;
        let has_subnormal = a.sample_has_subnormal();
        match a.is_by_columns() {
            true if a.strides[0] == 1 && a.strides[1] >= TILE_ROWS => {
                Self::Interleaved { has_subnormal }
            }
            false if !competes && !has_subnormal => Self::InPlace,
            _ => Self::Staggered,
        }
    }
}

/// One thread's copy of the left operand, and its tables of offsets.
#[derive(Default)]
pub(super) struct Scratch<T> {
    copy: Buffer<T>,
    rows: Vec<usize>,
    terms: Vec<usize>,
}

/// One block of the left operand's depth. Its rows are asked for in order, once for each block of
/// columns.
pub(super) struct Slab<'a, T> {
    source: Matrix<'a, T>,
    form: Form,
    copy: &'a mut [T],
    /// The elements of the copy for each row.
    pitch: usize,
    /// How many rows have been copied, or `None` if each block's copy replaces the one before.
    kept: Option<usize>,
    rows: &'a mut Vec<usize>,
    terms: &'a [usize],
}

impl<'a, T: Float> Slab<'a, T> {
    /// `is_read_once` is whether there is only one block of columns.
    pub(super) fn new(
        source: Matrix<'a, T>,
        form: Form,
        is_read_once: bool,
        Scratch { copy, rows, terms }: &'a mut Scratch<T>,
    ) -> Result<Self> {
        let (pitch, step) = match form {
            Form::InPlace => (0, source.strides[1]),
            Form::Staggered => (staggered::<T>(source.columns), 1),
            Form::Interleaved { .. } => (source.columns, TILE_ROWS),
        };
        let held = if is_read_once { source.rows.min(ROW_BLOCK) } else { source.rows };
        let copy = copy.resized(volume(&[held.next_multiple_of(TILE_ROWS), pitch])?)?;
        let (kept, terms) = ((!is_read_once).then_some(0), multiples(terms, source.columns, step));
        Ok(Self { source, form, copy, pitch, kept, rows, terms })
    }

    /// Returns the addresses that these rows will be read from.
    pub(super) fn addresses(&self, rows: Range<usize>) -> Runs {
        match self.form != Form::InPlace && self.kept.is_some_and(|kept| rows.start < kept) {
            true => Runs::new(
                stretch(self.copy, rows.start * self.pitch, rows.len() * self.pitch),
                0,
                1,
            ),
            false => self.source.block(rows, 0..self.source.columns).addresses(),
        }
    }

    /// Returns one block of rows.
    pub(super) fn rows(&mut self, rows: Range<usize>) -> Gathered<'_, T> {
        let (a, pitch) = (self.source.block(rows.clone(), 0..self.source.columns), self.pitch);
        if self.form == Form::InPlace {
            let rows = multiples(self.rows, a.rows, a.strides[0]);
            return Gathered { data: a.data, rows, columns: self.terms };
        }
        let copy = &mut self.copy[self.kept.map_or(0, |_| rows.start * pitch)..];
        if self.kept.is_none_or(|kept| rows.start >= kept) {
            match self.form {
                Form::Interleaved { has_subnormal } => {
                    interleave(a, copy);
                    if has_subnormal {
                        let written = &mut copy[..a.rows.next_multiple_of(TILE_ROWS) * pitch];
                        vectorized!(written.iter_mut().for_each(|value| *value = flush(*value)));
                    }
                }
                _ => a.flush_to(copy, pitch),
            }
            self.kept = self.kept.and(Some(rows.end));
        }
        self.rows.clear();
        self.rows.extend((0..a.rows).map(|row| match self.form {
            Form::Interleaved { .. } => (row - row % TILE_ROWS) * pitch + row % TILE_ROWS,
            _ => row * pitch,
        }));
        Gathered { data: copy, rows: self.rows, columns: self.terms }
    }
}

fn interleave<T: Float>(a: Matrix<'_, T>, to: &mut [T]) {
    /// The terms that are copied together. Their lines may all compete for one set of the cache.
    const TERMS: usize = 8;
    let (step, tiles) = (a.strides[1], to.as_chunks_mut::<TILE_ROWS>().0);
    let (whole, rest) = (a.rows / TILE_ROWS, a.rows % TILE_ROWS);
    for terms in split(a.columns, TERMS, usize::MAX) {
        let line =
            |term: usize| &a.data[(terms.start + term).min(terms.end - 1) * step..][..a.rows];
        let lines: [&[[T; TILE_ROWS]]; TERMS] =
            std::array::from_fn(|term| &line(term).as_chunks().0[..whole]);
        for (index, tile) in tiles.chunks_mut(a.columns).take(whole).enumerate() {
            match tile[terms.start..].first_chunk_mut::<TERMS>() {
                Some(to) => to.iter_mut().zip(&lines).for_each(|(to, line)| *to = line[index]),
                None => tile[terms.clone()]
                    .iter_mut()
                    .zip(lines)
                    .for_each(|(to, line)| *to = line[index]),
            }
        }
        for term in (0..terms.len()).filter(|_| rest > 0) {
            tiles[whole * a.columns + terms.start + term][..rest]
                .copy_from_slice(&line(term)[a.rows - rest..]);
        }
    }
}
