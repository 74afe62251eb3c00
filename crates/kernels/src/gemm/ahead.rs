//! Prefetching, during a matrix product, of the memory that the next piece of work needs.
//!
//! The micro-kernel leaves the memory system idle, while packing, transforms and the first tile of a
//! product wait on it. So each round of the kernel also asks for cache lines that will be needed next.
//! The requests are spread over the whole product, because a burst would stall the kernel as a cache
//! miss does.

use std::ops::Range;

use crate::simd::{LINE, prefetch};

/// The terms of a product between one round of prefetches and the next.
pub(super) const ROUND: usize = 4;

/// A prefetch schedule: address ranges, in the order that they are to be fetched.
#[derive(Clone, Default)]
pub(crate) struct Ahead {
    /// The product's own next block of panels.
    panels: Runs,
    /// The next rows of the left operand, and the next block of the right one that will be packed.
    sources: [Sweep; 2],
    stretches: [Range<usize>; 3],
    /// The number of products that have yet to share the prefetching, if that is more than one.
    products: usize,
    /// The bytes of `stretches` that each round should fetch, and the prefetches in a round.
    bytes: usize,
    count: usize,
    /// The bytes from one prefetch to the next, along `panels` or a stretch.
    step: usize,
    is_idle: bool,
}

/// Address ranges that are equally long and equally far apart.
#[derive(Clone, Copy, Default)]
pub(crate) struct Runs {
    start: usize,
    len: usize,
    step: usize,
    count: usize,
    /// The bytes of the first range that have been fetched.
    done: usize,
}

impl Runs {
    /// `count` ranges as long as `first`, which start `step` bytes apart.
    #[inline(always)]
    pub(crate) fn new<T>(first: Range<*const T>, step: usize, count: usize) -> Self {
        let (start, len) = (first.start.addr(), first.end.addr() - first.start.addr());
        match step <= len + LINE && count > 0 {
            true => Self { start, len: len + step * (count - 1), step, count: 1, done: 0 },
            false => Self { start, len, step, count, done: 0 },
        }
    }

    /// Takes `bytes` from the start of each of the first `ranges` ranges, and returns the first address.
    #[inline(always)]
    fn take(&mut self, bytes: usize, ranges: usize) -> usize {
        let address = self.start + self.done;
        self.done += bytes;
        if self.done >= self.len {
            self.start += ranges * self.step;
            (self.count, self.done) = (self.count.saturating_sub(ranges), 0);
        }
        address
    }
}

/// Runs that are fetched at a cache line a round. Short ones are taken side by side.
#[derive(Clone, Copy, Default)]
struct Sweep(Runs);

impl Sweep {
    #[inline(always)]
    fn take(&mut self, rounds: usize) -> Pace {
        let Runs { len, step, count, .. } = self.0;
        // Going along a run suits memory best, so that is done unless it would waste most of a tile.
        if len >= rounds * LINE / 4 || count < rounds / 2 {
            let stride = len.div_ceil(rounds).min(LINE);
            Pace { address: self.0.take(rounds * stride, 1), step: 0, stride }
        } else {
            Pace { address: self.0.take(LINE, rounds), step: 0, stride: step }
        }
    }
}

/// The prefetches of one tile. Those of a round are `step` bytes apart, and rounds `stride`.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    address: usize,
    step: usize,
    stride: usize,
}

impl Pace {
    /// Issues one round's prefetches. There are always as many, since a branch would cost more
    /// than fetching a line again.
    #[inline(always)]
    pub(super) fn round(&mut self, count: usize) {
        for index in 0..count {
            prefetch(self.address.wrapping_add(index * self.step));
        }
        self.address = self.address.wrapping_add(self.stride);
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

    /// Schedules the next rows of the left operand, in place of any earlier ones.
    pub(super) fn follow_left(&mut self, runs: Runs) {
        self.sources[0] = Sweep(runs);
    }

    /// Schedules the next block of the right operand, in place of any earlier one.
    pub(super) fn follow_right(&mut self, runs: Runs) {
        self.sources[1] = Sweep(runs);
    }

    /// Spreads the remaining prefetches over this many products.
    pub(crate) fn spread_over(&mut self, products: usize) {
        self.products = products;
    }

    /// Sets the prefetch rate for a product of this many rounds, with `count` prefetches in each.
    #[inline(always)]
    pub(super) fn start(&mut self, rounds: usize, count: usize) {
        let left: usize = self.stretches.iter().map(Range::len).sum();
        self.bytes = early(left, rounds.saturating_mul(self.products.max(1)));
        (self.count, self.products) = (count, self.products.saturating_sub(1));
        (self.step, self.is_idle) = (self.bytes.div_ceil(count).min(LINE), rounds == 0);
    }

    /// Schedules `panels` before everything else, to be fetched within this many of the product's
    /// rounds.
    #[inline(always)]
    pub(super) fn put_first(&mut self, panels: Runs, rounds: usize) {
        if panels.count + self.panels.count > 0 {
            let bytes = self.bytes + early(panels.len * panels.count, rounds);
            (self.panels, self.step) = (panels, bytes.div_ceil(self.count).min(LINE));
            self.is_idle = rounds == 0;
        }
    }

    /// Takes from the schedule the prefetches for a tile of this many rounds.
    #[inline(always)]
    pub(super) fn take(&mut self, rounds: usize) -> Pace {
        let (step, stride) = (self.step, self.step * self.count);
        if !self.is_idle && rounds > 0 {
            if self.panels.count > 0 {
                return Pace { address: self.panels.take(rounds * stride, 1), step, stride };
            }
            if let Some(source) = self.sources.iter_mut().find(|source| source.0.count > 0) {
                return source.take(rounds);
            }
            if let Some(stretch) = self.stretches.iter_mut().find(|range| range.start < range.end) {
                stretch.start += rounds * stride;
                return Pace { address: stretch.start - rounds * stride, step, stride };
            }
            self.is_idle = true;
        }
        // With nothing to fetch, the prefetches go to a line that is in cache.
        Pace { address: (&raw const *self).addr(), step: 0, stride: 0 }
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
