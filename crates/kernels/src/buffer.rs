//! Aligned, fallible allocations, recycled through a bounded cache.
//!
//! A fresh large allocation pays a page fault every 4 KiB, which costs more than most kernels that
//! fill it. A training step asks for the same sizes as the step before, so they are kept.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::simd::LINE;
use crate::{Error, Number, Result};

/// The unit of allocation, as aligned as any element type.
type Word = u64;
const WORD: usize = size_of::<Word>();
/// Scalars and other tiny buffers need no allocation of their own.
const INLINE_WORDS: usize = 4;
/// The system allocator recycles smaller blocks than this well, and without a global lock.
const MIN_CACHED_WORDS: usize = (16 << 10) / WORD;
/// The most words that the cache of idle blocks ever holds.
const MAX_IDLE_WORDS: usize = (1 << 30) / WORD * 2;

/// Memory for `len` elements, whose values are unspecified until they are written.
pub struct Buffer<T> {
    memory: Memory,
    len: usize,
    element: PhantomData<T>,
}

/// A buffer's storage, which is `inline` if `heap` is empty.
#[derive(Default)]
struct Memory {
    inline: [Word; INLINE_WORDS],
    heap: Vec<Word>,
}

impl<T: Number> Buffer<T> {
    /// Reserves `len` elements, or reports that the system can't.
    #[inline(always)]
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len as u128 * size_of::<T>() as u128;
        let mut memory = Memory::default();
        if bytes > size_of_val(&memory.inline) as u128 {
            memory.heap = allocate(bytes).ok_or(Error::OutOfMemory { bytes })?;
        }
        let buffer = Self { memory, len, element: PhantomData };
        #[cfg(feature = "simulation")]
        let buffer = crate::simulation::as_allocated(buffer);
        Ok(buffer)
    }

    /// Returns the first `len` elements, growing the buffer if necessary. Growing discards its
    /// values.
    pub(crate) fn resized(&mut self, len: usize) -> Result<&mut [T]> {
        if len > self.len {
            *self = Self::new(len)?;
        }
        Ok(&mut self[..len])
    }
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { memory: Memory::default(), len: 0, element: PhantomData }
    }
}

impl<T> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}

impl<T: Number> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        let Memory { inline, heap } = &self.memory;
        let words = if heap.is_empty() { inline } else { &heap[first_line(heap)..] };
        &bytemuck::cast_slice(words)[..self.len]
    }
}

impl<T: Number> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        let Memory { inline, heap } = &mut self.memory;
        let start = first_line(heap);
        let words = if heap.is_empty() { inline } else { &mut heap[start..] };
        &mut bytemuck::cast_slice_mut(words)[..self.len]
    }
}

impl Drop for Memory {
    #[inline(always)]
    fn drop(&mut self) {
        if self.heap.len() >= MIN_CACHED_WORDS {
            cache().put(std::mem::take(&mut self.heap));
        }
    }
}

/// The index of the first word that starts a cache line. Heap buffers start there, so that no
/// aligned SIMD access straddles two lines.
#[inline(always)]
fn first_line(words: &[Word]) -> usize {
    words.as_ptr().addr().wrapping_neg() % LINE / WORD
}

fn allocate(bytes: u128) -> Option<Vec<Word>> {
    let words = usize::try_from((bytes + LINE as u128).div_ceil(WORD as u128)).ok()?;
    if words < MIN_CACHED_WORDS {
        return bytemuck::try_zeroed_vec(words).ok();
    }
    if let Some(block) = cache().take(words) {
        return Some(block);
    }
    let block = bytemuck::try_zeroed_vec(words).or_else(|()| {
        release_cached_memory();
        bytemuck::try_zeroed_vec(words)
    });
    let block = block.ok()?;
    advise_huge_pages(&block);
    cache().admit(words);
    Some(block)
}

/// Returns the memory of dropped buffers, which is otherwise kept for reuse, to the system.
pub fn release_cached_memory() {
    let mut cache = cache();
    cache.evict_down_to(0);
    cache.peak = cache.live;
}

fn cache() -> MutexGuard<'static, Cache> {
    static CACHE: Mutex<Cache> = Mutex::new(Cache::new());
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The freed blocks that are kept for reuse. All counts are in words.
struct Cache {
    /// The idle blocks, ordered by length and then from newest to oldest.
    blocks: BTreeMap<(usize, Reverse<u64>), Vec<Word>>,
    /// Each idle block's length, ordered from the oldest block to the newest.
    ages: BTreeMap<u64, usize>,
    idle: usize,
    live: usize,
    /// The most that `live` has been.
    peak: usize,
}

impl Cache {
    const fn new() -> Self {
        Self { blocks: BTreeMap::new(), ages: BTreeMap::new(), idle: 0, live: 0, peak: 0 }
    }

    /// Removes and returns the shortest idle block of `words` to 1.5 × `words`. Among blocks of
    /// equal length it takes the newest, which is the likeliest to be in the processor's caches
    /// still.
    ///
    /// If a closer fit were required, a training step's gradients couldn't reuse its activations'
    /// blocks. The two sets together exceed what is kept, so each would evict the other at every
    /// step.
    fn take(&mut self, words: usize) -> Option<Vec<Word>> {
        let fitting = (words, Reverse(u64::MAX))..=(words + words / 2, Reverse(0));
        let (&key @ (_, Reverse(age)), _) = self.blocks.range(fitting).next()?;
        self.ages.remove(&age);
        let block = self.blocks.remove(&key)?;
        self.idle -= block.len();
        self.live += block.len();
        self.peak = self.peak.max(self.live);
        Some(block)
    }

    /// Records a newly allocated block, and evicts idle ones until live and idle blocks together
    /// are within 1.5 times the peak usage.
    fn admit(&mut self, words: usize) {
        self.live += words;
        self.peak = self.peak.max(self.live);
        self.evict_down_to(self.peak + self.peak / 2 - self.live);
    }

    fn put(&mut self, block: Vec<Word>) {
        self.live -= block.len();
        self.idle += block.len();
        let age = self.ages.last_key_value().map_or(0, |(newest, _)| newest + 1);
        self.ages.insert(age, block.len());
        self.blocks.insert((block.len(), Reverse(age)), block);
        self.evict_down_to(MAX_IDLE_WORDS);
    }

    fn evict_down_to(&mut self, words: usize) {
        while self.idle > words
            && let Some((age, len)) = self.ages.pop_first()
        {
            self.blocks.remove(&(len, Reverse(age)));
            self.idle -= len;
        }
    }
}

/// Asks for 2 MiB pages where whole ones fit, which saves page faults and TLB misses.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "a system call")]
fn advise_huge_pages(block: &[Word]) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = block.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    let len = size_of_val(block).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        let start = block.as_ptr().wrapping_byte_add(skipped).cast_mut();
        // SAFETY: the range lies inside `block`, and this advice never changes its contents.
        unsafe { libc::madvise(start.cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn advise_huge_pages(_: &[Word]) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_allocation_is_an_error() {
        for len in [usize::MAX / 64, usize::MAX] {
            let bytes = len as u128 * 4;
            assert_eq!(Buffer::<f32>::new(len).unwrap_err(), Error::OutOfMemory { bytes });
        }
    }

    #[test]
    fn heap_buffers_start_on_a_cache_line() {
        for len in [9, 1000, 100_000] {
            assert_eq!(Buffer::<f32>::new(len).unwrap().as_ptr().addr() % LINE, 0);
        }
    }

    #[test]
    fn the_cache_reuses_a_block_only_if_it_nearly_fits() {
        let mut cache = Cache::new();
        cache.admit(1000);
        cache.put(vec![7; 1000]);
        assert_eq!(cache.take(1001), None);
        assert_eq!(cache.take(600), None);
        assert_eq!(cache.take(900), Some(vec![7; 1000]));
    }

    #[test]
    fn phases_with_similar_sizes_share_their_blocks() {
        let (mut cache, mut fresh) = (Cache::new(), 0);
        for words in [1000, 700].repeat(3) {
            let blocks = [(); 8].map(|()| {
                cache.take(words).unwrap_or_else(|| {
                    cache.admit(words);
                    fresh += 1;
                    vec![0; words]
                })
            });
            blocks.into_iter().for_each(|block| cache.put(block));
        }
        assert_eq!(fresh, 8);
    }

    #[test]
    fn ever_changing_sizes_do_not_pile_up() {
        let mut cache = Cache::new();
        for words in 1000..2000 {
            cache.admit(words);
            cache.put(vec![0; words]);
        }
        assert!(cache.blocks.values().map(Vec::len).sum::<usize>() <= 3000);
    }
}
