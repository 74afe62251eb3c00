//! How many threads a launch has.

use overdub_core::{Result, ensure};

/// The default number of threads in a group. Every device allows this many.
pub(crate) const GROUP_SIZE: usize = 256;
/// The number of threads in one of NVIDIA's subgroups.
pub(crate) const WARP: usize = 32;
/// The number of threads that fills a large GPU.
pub(crate) const FULL: usize = 1 << 16;
/// The most threads in a launch. Indices are `i32`s, and this leaves room for a loop to step past
/// the last index without overflowing.
pub(crate) const MAX_THREADS: usize = (1 << 31) - (1 << 24);

/// The threads of a launch, which are numbered along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    threads: usize,
    group_size: Option<usize>,
}

impl Grid {
    /// Creates a grid of exactly `count` threads, which work independently.
    pub fn threads(count: usize) -> Self {
        Self { threads: count, group_size: None }
    }

    /// Creates a grid of `count` groups of `size` threads. A group's threads can share memory and
    /// wait for each other. Every device allows a `size` of 256.
    pub fn groups(count: usize, size: usize) -> Self {
        Self { threads: count.saturating_mul(size), group_size: Some(size) }
    }

    pub(crate) fn check(self) -> Result<()> {
        ensure!(self.group_size != Some(0), Invalid, "a group needs at least one thread");
        ensure!(
            self.threads <= MAX_THREADS,
            Unsupported,
            "a launch may have up to {MAX_THREADS} threads"
        );
        Ok(())
    }

    pub(crate) fn has_groups(self) -> bool {
        self.group_size.is_some()
    }

    pub(crate) fn thread_count(self) -> usize {
        self.threads
    }

    pub(crate) fn group_size(self) -> usize {
        self.group_size.unwrap_or(GROUP_SIZE)
    }

    pub(crate) fn group_count(self) -> usize {
        self.threads.div_ceil(self.group_size())
    }
}
