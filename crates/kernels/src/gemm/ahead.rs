//! Memory that a product fetches for the work that follows it.
//!
//! The micro-kernel leaves the memory system idle, while transforms and the first tile of a product
//! wait on it. So each step of the kernel also asks for cache lines that will be needed next.

use std::ops::Range;

pub(super) const LINE: usize = 64;

/// The cache lines that each term of a tile asks for. A narrow tile has less time to spare.
pub(super) const fn lines_a_term(vectors: usize) -> usize {
    vectors.div_ceil(2)
}

/// Stretches of memory, in the order that they are to be fetched.
#[derive(Clone, Default)]
pub(crate) struct Ahead([Range<usize>; 3]);

impl Ahead {
    /// A stretch may be empty. Nothing is ever read through these addresses.
    pub(crate) fn new<T, const N: usize>(stretches: [Range<*const T>; N]) -> Self {
        let mut all = Self::default();
        for (own, stretch) in all.0[..N].iter_mut().zip(stretches) {
            *own = stretch.start.addr()..stretch.end.addr();
        }
        all
    }

    /// The address from which a tile fetches its `lines`, if anything is left.
    #[inline(always)]
    pub(super) fn take(&mut self, lines: usize) -> Option<usize> {
        let stretch = self.0.iter_mut().find(|stretch| stretch.start < stretch.end)?;
        let start = stretch.start;
        stretch.start += lines * LINE;
        Some(start)
    }
}

/// The addresses of a range of `data`, as far as it is inside.
pub(crate) fn stretch<T>(data: &[T], start: usize, len: usize) -> Range<*const T> {
    let rest = data.get(start..).unwrap_or_default();
    rest[..len.min(rest.len())].as_ptr_range()
}

/// One of `parts` equal parts of a stretch.
pub(crate) fn share<T>(whole: &Range<*const T>, part: usize, parts: usize) -> Range<*const T> {
    let len = (whole.end.addr() - whole.start.addr()).div_ceil(parts);
    whole.start.wrapping_byte_add(part * len)..whole.start.wrapping_byte_add((part + 1) * len)
}
