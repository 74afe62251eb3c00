//! Reading any view of a slice as one sequence of elements.

use smallvec::SmallVec;

use crate::error::ensure;
use crate::{Number, Result};

/// The elements of a strided view, in row-major order.
#[derive(Clone, Debug)]
pub struct Strided<'a, T> {
    pub(crate) data: &'a [T],
    len: usize,
    /// Each axis's `(size, stride)`, outermost first. Neighbouring axes are merged where one stride
    /// can walk both, and axes of size 1 are dropped. The list is empty for a plain slice.
    pub(crate) axes: SmallVec<[(usize, usize); 4]>,
}

impl<'a, T> From<&'a [T]> for Strided<'a, T> {
    #[inline]
    fn from(data: &'a [T]) -> Self {
        Self { data, len: data.len(), axes: SmallVec::new() }
    }
}

impl<'a, T: Number> Strided<'a, T> {
    /// A view from each axis's `(size, stride)`, outermost first. A stride of 0 repeats elements.
    /// It is an error if the view reaches past `data`.
    pub fn new(data: &'a [T], axes: impl IntoIterator<Item = (usize, usize)>) -> Result<Self> {
        let mut merged = SmallVec::<[(usize, usize); 4]>::new();
        let (mut len, mut last) = (1usize, 0usize);
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            len = len.saturating_mul(size);
            last = last.saturating_add(size.saturating_sub(1).saturating_mul(stride));
            match merged.last_mut() {
                Some(outer) if Some(outer.1) == size.checked_mul(stride) => {
                    *outer = (outer.0.saturating_mul(size), stride);
                }
                _ => merged.push((size, stride)),
            }
        }
        if len == 0 {
            return Ok(Self::from(&data[..0]));
        }
        ensure!(
            len < usize::MAX && last < data.len(),
            "a view with the sizes and strides {merged:?} doesn't fit in {} elements",
            data.len()
        );
        Ok(match merged[..] {
            [] | [(_, 1)] => Self::from(&data[..len]),
            _ => Self { data, len, axes: merged },
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Checks that the view has as many elements as the output.
    #[inline]
    pub(crate) fn check_len(&self, len: usize) -> Result<()> {
        ensure!(self.len == len, "an operand has {} elements, but needs {len}", self.len);
        Ok(())
    }

    pub(crate) fn contains(&self, value: T) -> bool {
        const RUN: usize = 1024;
        let mut scratch = Vec::new();
        let mut starts = (0..self.len).step_by(RUN);
        starts
            .any(|start| self.read(start, RUN.min(self.len - start), &mut scratch).contains(&value))
    }

    /// The elements, if they lie in order in memory.
    #[inline]
    pub(crate) fn as_slice(&self) -> Option<&'a [T]> {
        self.axes.is_empty().then_some(self.data)
    }

    /// Returns `len` elements from position `start` on, copying them to `scratch` only if
    /// necessary.
    #[inline]
    pub(crate) fn read<'s>(&'s self, start: usize, len: usize, scratch: &'s mut Vec<T>) -> &'s [T] {
        if let Some(all) = self.as_slice() {
            return &all[start..start + len];
        }
        // A broadcast scalar is the same at every position, so `scratch` is filled only once.
        if !matches!(self.axes[..], [(_, 0)]) || scratch.len() < len {
            scratch.resize(len, T::ZERO);
            self.copy_to(start, scratch);
        }
        &scratch[..len]
    }

    /// Fills `out` with the elements from position `start` on.
    pub(crate) fn copy_to(&self, start: usize, mut out: &mut [T]) {
        let Some((&(run, step), outer)) = self.axes.split_last() else {
            return out.copy_from_slice(&self.data[start..start + out.len()]);
        };
        let mut index = SmallVec::<[usize; 4]>::from_elem(0, outer.len());
        let (mut skip, mut rest, mut offset) = (start % run, start / run, 0);
        for (index, &(size, stride)) in index.iter_mut().zip(outer).rev() {
            (*index, rest) = (rest % size, rest / size);
            offset += *index * stride;
        }
        while !out.is_empty() {
            let (to, remaining) = out.split_at_mut(out.len().min(run - skip));
            let from = &self.data[offset + skip * step..];
            match step {
                0 => to.fill(from[0]),
                1 => to.copy_from_slice(&from[..to.len()]),
                _ => to.iter_mut().enumerate().for_each(|(i, to)| *to = from[i * step]),
            }
            (out, skip) = (remaining, 0);
            for (index, &(size, stride)) in index.iter_mut().zip(outer).rev() {
                if *index + 1 < size {
                    (*index, offset) = (*index + 1, offset + stride);
                    break;
                }
                (*index, offset) = (0, offset - *index * stride);
            }
        }
    }
}
