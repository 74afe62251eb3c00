//! Shapes, and where a view's elements lie in its storage.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{Error, ErrorKind, Result};

/// One number for each axis. Up to five need no allocation.
pub(crate) type Dims = SmallVec<[usize; 5]>;

/// Copies `sizes`. Calling `memcpy` for so few numbers would take a tenth of a small op's time.
#[inline(always)]
pub(crate) fn dims(sizes: &[usize]) -> Dims {
    match sizes.len() {
        len @ ..=5 => {
            Dims::from_buf_and_len(std::array::from_fn(|i| sizes.get(i).map_or(0, |&n| n)), len)
        }
        _ => Dims::from_slice(sizes),
    }
}

/// Returns the number of elements, or an error if the shape is too large. If this succeeds, no
/// product of the shape's sizes overflows, even when it is counted in bytes.
#[inline]
pub(crate) fn count(shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
    let fits = bound.is_some_and(|bound| bound <= isize::MAX as usize / size_of::<f64>());
    if !fits {
        return Err(too_large(shape));
    }
    Ok(shape.iter().product())
}

#[cold]
fn too_large(shape: &[usize]) -> Error {
    // A negative `Size` arrives as a number with its top bit set.
    let signed = Vec::from_iter(shape.iter().map(|&size| size as isize));
    let message = match signed.iter().any(|size| (-(1 << 30)..0).contains(size)) {
        true => format!("the sizes {signed:?} can't be negative"),
        false => format!("the sizes {shape:?} overflow"),
    };
    Error::new(ErrorKind::Invalid, message)
}

/// Returns a copy of `shape` with `size` along `axis`.
pub(crate) fn resized(shape: &[usize], axis: usize, size: usize) -> Dims {
    let mut shape = dims(shape);
    shape[axis] = size;
    shape
}

/// Returns the product of the sizes before `axis`, its own size, and the product of those after it.
pub(crate) fn around(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}

/// Element `index` of a view is element `offset + Σ index[a] × strides[a]` of its storage.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layout {
    pub(crate) shape: Dims,
    pub(crate) strides: Dims,
    pub(crate) offset: usize,
}

impl Layout {
    #[inline]
    pub(crate) fn row_major(shape: &[usize]) -> Self {
        Self::dense(shape, 0..shape.len())
    }

    /// Returns a layout without gaps, whose axes are stored in `order`, outermost first.
    #[inline]
    pub(crate) fn dense(shape: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Self {
        let (mut strides, mut stride) = (dims(shape), 1);
        for axis in order.rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1);
        }
        Self { shape: dims(shape), strides, offset: 0 }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements lie without gaps when the axes are taken in `order`.
    #[inline]
    pub(crate) fn is_dense(&self, order: impl DoubleEndedIterator<Item = usize>) -> bool {
        let mut stride = 1;
        order.rev().all(|axis| {
            let fits = self.shape[axis] == 1 || self.strides[axis] == stride;
            stride *= self.shape[axis];
            fits
        })
    }

    #[inline]
    pub(crate) fn is_row_major(&self) -> bool {
        self.is_dense(0..self.shape.len())
    }

    /// Whether some element appears more than once.
    pub(crate) fn repeats(&self) -> bool {
        self.shape.iter().zip(&self.strides).any(|(&size, &stride)| size > 1 && stride == 0)
    }

    /// Returns the axes in storage order, outermost first. If the view repeats elements, it returns
    /// row-major order.
    pub(crate) fn order(&self) -> Dims {
        let mut order: Dims = (0..self.shape.len()).collect();
        if !self.repeats() && !self.is_row_major() {
            order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
        }
        order
    }

    /// Returns the range of storage from the view's first element to its last. The arithmetic
    /// saturates instead of overflowing.
    pub(crate) fn span(&self) -> Range<usize> {
        if self.len() == 0 {
            return 0..0;
        }
        let reach =
            self.shape.iter().zip(&self.strides).map(|(size, &s)| (size - 1).saturating_mul(s));
        self.offset..reach.fold(self.offset, usize::saturating_add).saturating_add(1)
    }

    /// Returns the stride along `axis` when this layout is broadcast to a shape with `rank` axes.
    #[inline]
    pub(crate) fn broadcast_stride(&self, rank: usize, axis: usize) -> usize {
        let source_axis = (axis + self.shape.len()).checked_sub(rank);
        source_axis
            .filter(|&source_axis| self.shape[source_axis] != 1)
            .map_or(0, |source_axis| self.strides[source_axis])
    }

    /// Returns a layout of the same elements, in row-major order, under another shape. Returns
    /// `None` if strides can't express that.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut layout = Self { offset: self.offset, ..Self::row_major(shape) };
        if self.len() == 0 {
            return Some(layout);
        }
        let old = self.shape.iter().copied().zip(self.strides.iter().copied());
        let mut old = old.rev().filter(|&(size, _)| size != 1);
        // The new axes are cut, innermost first, from a run of evenly spaced elements. `left` is
        // the run's remaining length, and `stride` is its spacing.
        let (mut left, mut stride) = (1, 1);
        for (&size, new_stride) in shape.iter().zip(&mut layout.strides).rev() {
            while left % size != 0 {
                let (next_size, next_stride) = old.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != left * stride {
                    return None;
                }
                left *= next_size;
            }
            *new_stride = stride;
            (left, stride) = (left / size, stride * size);
        }
        Some(layout)
    }
}
