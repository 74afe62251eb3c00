//! Sharing one launch among many dense tensors. Each is cut into *chunks*, and each group takes one.

use std::ops::Range;

use overdub_core::{Result, Tensor};

use super::streams::vector_or_tail;
use super::{Job, features};
use crate::grid::GROUP_SIZE;
use crate::language::Numbers;
use crate::{Grid, Value, constant, group, kernel, thread_in_group};

/// The vectors that each thread takes, which repay its search for the group's tensor.
const TURNS: usize = 4;
/// The most tensors in a table.
const MAX_MEMBERS: usize = 64;
/// The bytes of a launch's arguments that are left for everything but its tables.
const OTHER_ARGUMENTS: usize = 512;

/// The chunks of some members, each of which is a few tensors of one length.
pub(super) struct Chunks {
    lens: Vec<usize>,
    pub(super) lanes: usize,
    /// The number of chunks before each member, and then the total.
    pub(super) starts: Vec<usize>,
}

/// The chunk that a group has.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub(super) member: Value,
    /// The member's length.
    pub(super) len: Value,
    /// The chunk's first vector.
    first: Value,
    lanes: usize,
}

impl Chunks {
    pub(super) fn new(lens: Vec<usize>, lanes: usize) -> Self {
        let mut starts = vec![0];
        for len in &lens {
            starts.push(starts[starts.len() - 1] + len.div_ceil(GROUP_SIZE * TURNS * lanes));
        }
        Self { lens, lanes, starts }
    }

    pub(super) fn count(&self) -> usize {
        self.starts[self.lens.len()]
    }

    pub(super) fn grid(&self) -> Grid {
        Grid::groups(self.count(), GROUP_SIZE)
    }

    /// Finds the group's chunk, by a binary search.
    #[kernel(crate = "crate")]
    pub(super) fn locate(&self) -> Chunk {
        let (starts, count) = (Numbers::new(self.starts.iter().copied()), self.lens.len());
        let mut member = 0;
        for bit in (0..count.next_power_of_two().ilog2()).rev() {
            let later = (member + (1 << constant(bit))).min(count);
            if starts.get(later) <= group() {
                member = later;
            }
        }
        let first = (group() - starts.get(member)) * (GROUP_SIZE * TURNS);
        Chunk {
            member,
            len: Numbers::new(self.lens.iter().copied()).get(member),
            first,
            lanes: self.lanes,
        }
    }
}

impl Chunk {
    /// Calls `work` with the index and the lanes of each of this thread's vectors.
    #[kernel(crate = "crate")]
    pub(super) fn each_vector(self, work: &dyn Fn(Value, usize)) {
        for turn in 0..TURNS {
            vector_or_tail(
                self.first + turn * GROUP_SIZE + thread_in_group(),
                self.lanes,
                self.len,
                work,
            );
        }
    }
}

impl Job<'_> {
    /// Splits some members into the runs that fit one launch. Each member has a tensor in each of
    /// the `tables`, and the kernel binds `others` buffers besides.
    pub(super) fn batches(
        self,
        tables: &[Vec<&Tensor>],
        others: usize,
    ) -> Result<Vec<Range<usize>>> {
        let (target, count) = (self.target(), tables[0].len());
        let is_plain =
            |table: &&Vec<&Tensor>| table.iter().all(|x| x.storage().is(table[0].storage()));
        let plain = tables.iter().filter(is_plain).count();
        let pointers = tables.len() - plain;
        // A member has a start, a length, a place for its result, and an offset in each table.
        let member_bytes = 8 * pointers + 4 * (3 + tables.len());
        let most = (target.max_bindings.saturating_sub(1 + others + plain) / pointers.max(1))
            .min((target.max_argument_bytes - OTHER_ARGUMENTS) / member_bytes)
            .min(MAX_MEMBERS);
        let most = if count > 1 && most > 1 && features::trusts_tables(self)? { most } else { 1 };
        let is_in_pieces =
            |member: usize| tables.iter().any(|table| self.pieces(table[member]) > 1);
        let mut batches = Vec::<Range<usize>>::new();
        for member in 0..count {
            let has_room =
                |batch: &&mut Range<usize>| batch.len() < most && !is_in_pieces(batch.start);
            match batches.last_mut().filter(has_room).filter(|_| !is_in_pieces(member)) {
                Some(batch) => batch.end += 1,
                None => batches.push(member..member + 1),
            }
        }
        Ok(batches)
    }
}
