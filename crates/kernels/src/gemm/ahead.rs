//! Prefetching, during a matrix product, of the memory that the next piece of work needs.
//!
//! The micro-kernel leaves the memory system idle, while transforms and the first tile of a product
//! wait on it. So each step of the kernel also asks for cache lines that will be needed next. The
//! requests are spread evenly over the whole product, because a burst would stall the kernel as a
//! cache miss does.

use std::ops::Range;

use crate::simd::{LINE, prefetch};

/// The terms of a product between one round of prefetches and the next.
pub(super) const ROUND: usize = 4;

/// A prefetch schedule: address ranges, in the order that they are to be fetched.
#[derive(Clone, Default)]
pub(crate) struct Ahead {
    stretches: [Range<usize>; 3],
    /// The number of products that have yet to share the prefetching, if that is more than one.
    products: usize,
    /// The product's own next block of panels, which is fetched before `stretches`.
    first: Runs,
    /// The bytes of `stretches` that each round should fetch, and the most cache lines that it may.
    bytes: usize,
    lines: usize,
    pace: Pace,
}

/// Address ranges that are equally long and equally far apart.
#[derive(Clone, Default)]
pub(super) struct Runs {
    /// The part of the current range that has yet to be fetched.
    pub(super) current: Range<usize>,
    pub(super) len: usize,
    pub(super) step: usize,
    pub(super) further: usize,
}

/// The prefetches of one tile: `count` in each round, `step` bytes apart.
#[derive(Clone, Copy, Default)]
pub(super) struct Pace {
    address: usize,
    step: usize,
    count: usize,
}

impl Pace {
    #[inline(always)]
    pub(super) fn round(&mut self) {
        let end = self.address + self.count * self.step;
        while self.address < end {
            prefetch(self.address);
            self.address += self.step;
        }
    }
}

impl Ahead {
    /// Schedules these address ranges, any of which may be empty. Nothing is ever read through
    /// them.
    pub(crate) fn new<T, const N: usize>(stretches: [Range<*const T>; N]) -> Self {
        let mut all = Self::default();
        for (addresses, stretch) in all.stretches[..N].iter_mut().zip(stretches) {
            *addresses = stretch.start.addr()..stretch.end.addr();
        }
        all
    }

    /// Spreads the remaining prefetches over this many products.
    pub(crate) fn spread_over(&mut self, products: usize) {
        self.products = products;
    }

    /// Sets the prefetch rate for a product of this many rounds. A round has time to fetch one
    /// cache line for each term and each pair of `vectors`.
    #[inline(always)]
    pub(super) fn start(&mut self, rounds: usize, vectors: usize) {
        let left: usize = self.stretches.iter().map(Range::len).sum();
        self.bytes = early(left, rounds.saturating_mul(self.products.max(1)));
        self.lines = ROUND * vectors.div_ceil(2);
        self.products = self.products.saturating_sub(1);
        self.set_pace(self.bytes);
    }

    /// Schedules `runs` before everything else, to be fetched within this many of the product's
    /// rounds.
    #[inline(always)]
    pub(super) fn put_first(&mut self, runs: Runs, rounds: usize) {
        if runs.len + self.first.len > 0 {
            self.set_pace(self.bytes + early(runs.len * (runs.further + 1), rounds));
            self.first = runs;
        }
    }

    #[inline(always)]
    fn set_pace(&mut self, bytes: usize) {
        let count = bytes.div_ceil(LINE).min(self.lines);
        self.pace = Pace { address: 0, step: bytes.div_ceil(count.max(1)).min(LINE), count };
    }

    /// Takes from the schedule the prefetches for a tile of this many rounds.
    #[inline(always)]
    pub(super) fn take(&mut self, rounds: usize) -> Pace {
        let Runs { current, len, step, further } = &mut self.first;
        if current.start >= current.end && *further > 0 {
            (*current, *further) = (current.end + *step - *len..current.end + *step, *further - 1);
        }
        let mut all = std::iter::once(current).chain(&mut self.stretches);
        let left = all.find(|stretch| stretch.start < stretch.end);
        let Some(stretch) = left else { return Pace::default() };
        let pace = Pace { address: stretch.start, ..self.pace };
        stretch.start += rounds * pace.count * pace.step;
        pace
    }
}

/// Returns how many bytes each round must fetch to finish `bytes` a little before the last round.
#[inline(always)]
fn early(bytes: usize, rounds: usize) -> usize {
    (bytes + bytes / 3).div_ceil(rounds.max(1))
}

/// Returns the addresses of `len` elements of `data` from `start` on, clipped to the end of `data`.
pub(crate) fn stretch<T>(data: &[T], start: usize, len: usize) -> Range<*const T> {
    let rest = data.get(start..).unwrap_or_default();
    rest[..len.min(rest.len())].as_ptr_range()
}

/// Splits an address range into `parts` equal parts, and returns the one with index `part`.
pub(crate) fn share<T>(whole: &Range<*const T>, part: usize, parts: usize) -> Range<*const T> {
    let len = (whole.end.addr() - whole.start.addr()).div_ceil(parts);
    whole.start.wrapping_byte_add(part * len)..whole.start.wrapping_byte_add((part + 1) * len)
}
