//! The arrays of an interpreted program.

use overdub_core::{Result, ensure};

use super::stray;
use crate::ir::{Array, Space};

pub(super) struct Memory<'a> {
    contents: Contents<'a>,
    element_bytes: usize,
}

enum Contents<'a> {
    /// The local arrays of all threads, end to end, and the length of each.
    Local(Vec<u64>, usize),
    Shared(Vec<u8>),
    /// A table's buffers and the index of the chosen one. A plain buffer is a table of one.
    Buffers(Vec<&'a mut [u8]>, usize),
}

impl<'a> Memory<'a> {
    /// Creates an array for a group of `threads`, and takes any buffers that it needs.
    pub(super) fn new(
        array: &Array,
        threads: usize,
        buffers: &mut impl Iterator<Item = &'a mut [u8]>,
    ) -> Self {
        let element_bytes = array.element.bytes();
        let contents = match array.space {
            Space::Local(len) => Contents::Local(vec![0; len as usize * threads], len as usize),
            Space::Shared(len) => Contents::Shared(vec![0; len as usize * element_bytes]),
            Space::Buffer(_) => Contents::Buffers(buffers.take(1).collect(), 0),
            Space::Table(members) => Contents::Buffers(buffers.take(members as usize).collect(), 0),
        };
        Self { contents, element_bytes }
    }

    /// Gives the array the contents that it has when a group starts.
    pub(super) fn reset(&mut self) {
        match &mut self.contents {
            Contents::Local(values, _) => values.fill(0),
            // As on a GPU, shared memory can't be relied on. These bytes are NaNs as floats.
            Contents::Shared(bytes) => bytes.fill(u8::MAX),
            Contents::Buffers(..) => {}
        }
    }

    pub(super) fn choose(&mut self, member: usize) {
        if let Contents::Buffers(_, chosen) = &mut self.contents {
            *chosen = member;
        }
    }

    /// Returns `len` bytes from the element `index`, unless they are out of range.
    fn bytes(&mut self, index: usize, len: usize) -> Option<&mut [u8]> {
        let all = match &mut self.contents {
            Contents::Local(..) => return None,
            Contents::Shared(bytes) => &mut bytes[..],
            Contents::Buffers(members, chosen) => members.get_mut(*chosen)?,
        };
        all.get_mut(index * self.element_bytes..)?.get_mut(..len)
    }

    /// Returns the bytes of `count` words from the element `index`.
    pub(super) fn words(&mut self, index: usize, count: usize) -> Result<&mut [u8]> {
        let is_aligned = (index * self.element_bytes).is_multiple_of(4 * count);
        ensure!(is_aligned, Index, "a vector of {count} words isn't aligned");
        self.bytes(index, 4 * count).ok_or_else(stray)
    }

    pub(super) fn load(&mut self, thread: usize, index: usize) -> Option<u64> {
        if let Contents::Local(values, len) = &self.contents {
            return values[thread * len..][..*len].get(index).copied();
        }
        let element = self.bytes(index, self.element_bytes)?;
        Some(element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)))
    }

    pub(super) fn store(&mut self, thread: usize, index: usize, bits: u64) -> Option<()> {
        let len = self.element_bytes;
        match &mut self.contents {
            Contents::Local(values, len) => *values[thread * *len..][..*len].get_mut(index)? = bits,
            _ => self.bytes(index, len)?.copy_from_slice(&bits.to_le_bytes()[..len]),
        }
        Some(())
    }
}
