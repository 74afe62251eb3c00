//! How a window slides along one axis: the geometry that convolution and pooling share.

use std::ops::Range;

use crate::error::ensure;
use crate::{Error, Result};

/// A window that slides along one axis of an image.
///
/// ```
/// let window = overdub_kernels::Window::new(28, 3).stride(2).padding(1, 1);
/// assert_eq!(window.output(), Ok(14));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Window {
    input: usize,
    size: usize,
    stride: usize,
    dilation: usize,
    padding: [usize; 2],
    ceil: bool,
}

impl Window {
    /// A window of `size` taps that moves one step at a time along `input` elements.
    pub fn new(input: usize, size: usize) -> Self {
        Self { input, size, stride: 1, dilation: 1, padding: [0, 0], ceil: false }
    }

    /// Sets the distance from one position of the window to the next.
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// Sets the distance from one tap to the next.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// Sets the padding at the start and at the end of the axis.
    pub fn padding(self, before: usize, after: usize) -> Self {
        Self { padding: [before, after], ..self }
    }

    /// Sets whether a last window may overhang the padded axis, provided that it starts before the
    /// input's end. This is PyTorch's `ceil_mode`.
    pub fn ceil(self, ceil: bool) -> Self {
        Self { ceil, ..self }
    }

    /// The number of positions that the window takes. It is an error if there are none.
    pub fn output(&self) -> Result<usize> {
        Ok(self.axis()?.output)
    }

    fn axis(&self) -> Result<Axis> {
        let Self { input, size, stride, dilation, padding: [before, after], ceil } = *self;
        ensure!(
            size > 0 && stride > 0 && dilation > 0,
            "window size {size}, stride {stride} and dilation {dilation} must all be at least 1"
        );
        ensure!(input > 0, "a window can't slide along an axis of length 0");
        let padded = input as u128 + before as u128 + after as u128;
        let extent = (size as u128 - 1) * dilation as u128 + 1;
        // The margin lets kernels add a few positions together, as `isize`, without overflow.
        ensure!(
            padded.max(extent).max(stride as u128) <= isize::MAX as u128 / 8,
            "the sizes of {self:?} overflow"
        );
        let (padded, extent) = (padded as usize, extent as usize);
        let slack = (padded + if ceil { stride - 1 } else { 0 }).checked_sub(extent);
        let slack = slack.ok_or_else(|| {
            Error::Invalid(format!(
                "a window that spans {extent} doesn't fit an axis of {input} \
                 with padding {before} and {after}"
            ))
        })?;
        let overshoots = ceil && slack / stride * stride >= input + before;
        let output = slack / stride + usize::from(!overshoots);
        // A stride or dilation that is never used is reset to 1, so that no offset is computed from
        // it.
        let stride = if output == 1 { 1 } else { stride };
        let dilation = if size == 1 { 1 } else { dilation };
        Ok(Axis { input, output, size, stride, dilation, before, after })
    }
}

/// A [`Window`] that has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    pub(crate) input: usize,
    pub(crate) output: usize,
    pub(crate) size: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    pub(crate) before: usize,
    pub(crate) after: usize,
}

impl Axis {
    /// Checks one to three windows, and returns them as depth, height and width. Missing outer axes
    /// have length 1.
    pub(crate) fn three(windows: &[Window]) -> Result<[Self; 3]> {
        let count = windows.len();
        ensure!((1..=3).contains(&count), "there must be 1 to 3 spatial axes, not {count}");
        let mut axes = [Window::new(1, 1).axis()?; 3];
        for (axis, window) in axes[3 - count..].iter_mut().zip(windows) {
            *axis = window.axis()?;
        }
        Ok(axes)
    }

    /// The input position of a tap, which is outside `0..input` in the padding.
    #[inline(always)]
    pub(crate) fn source(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.before as isize
    }

    /// The taps of one window that fall on the input positions `within`.
    #[inline]
    pub(crate) fn taps(&self, output: usize, within: Range<isize>) -> Range<usize> {
        let first = self.source(output, 0);
        let reaching = |at: isize| match (at - first).max(0) as usize {
            distance if self.dilation == 1 => distance,
            distance => distance.div_ceil(self.dilation),
        };
        reaching(within.start).min(self.size)..reaching(within.end).min(self.size)
    }

    /// The share of all the windows' taps that aren't on the padding.
    pub(crate) fn share_inside(&self) -> f64 {
        let inside = |tap: usize| {
            let reaching = |at: isize| {
                ((at - self.source(0, tap)).max(0) as usize).div_ceil(self.stride).min(self.output)
            };
            (reaching(self.input as isize) - reaching(0)) as f64
        };
        (0..self.size).map(inside).sum::<f64>() / (self.size as f64 * self.output as f64)
    }

    /// The input positions that a non-empty range of windows spans, padding included.
    pub(crate) fn span(&self, outputs: &Range<usize>) -> Range<isize> {
        self.source(outputs.start, 0)..self.source(outputs.end - 1, self.size - 1) + 1
    }

    /// The windows whose span meets a non-empty range of input positions.
    pub(crate) fn touching(&self, inputs: &Range<usize>) -> Range<usize> {
        let reach = (self.size - 1) * self.dilation;
        let first = (inputs.start + self.before).saturating_sub(reach).div_ceil(self.stride);
        first.min(self.output)..((inputs.end - 1 + self.before) / self.stride + 1).min(self.output)
    }
}
