//! The geometry of windows that slide over images, as those of pooling and convolutions do.

use overdub_core::op::Steps;
use overdub_core::{Result, Tensor};

use super::streams::{lanes_dividing, lanes_for};
use crate::grid::MAX_THREADS;
use crate::{Value, constant, kernel};

/// How a window moves along one axis.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    pub(super) taps: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    pub(super) padding: [usize; 2],
}

impl Slide {
    /// Returns a slide for each spatial axis of a convolution or a pooling.
    pub(super) fn all(steps: &Steps, taps: &[usize]) -> Vec<Self> {
        let slide = |(a, &taps): (usize, _)| Self {
            taps,
            stride: steps.stride[a],
            dilation: steps.dilation[a],
            padding: [steps.before[a], steps.after[a]],
        };
        taps.iter().enumerate().map(slide).collect()
    }

    /// Whether every position that the slides reach on images of this shape is well within an `i32`.
    pub(super) fn all_fit(slides: &[Self], images: &[usize]) -> bool {
        slides.iter().zip(&images[2..]).all(|(slide, &size)| {
            let lengths = [size, slide.padding[0], slide.padding[1], slide.stride, slide.dilation];
            lengths.into_iter().fold(0, usize::saturating_add) < MAX_THREADS / 2
        })
    }

    /// Returns how far apart the taps are that may lie over one position.
    fn tap_spacing(self) -> usize {
        if self.dilation == 1 { self.stride } else { 1 }
    }

    /// Returns the most taps that may lie over one position.
    pub(super) fn candidates(self) -> usize {
        self.taps.div_ceil(self.tap_spacing())
    }
}

#[kernel(crate = "crate")]
impl Slide {
    /// Returns the position in the input under a tap of a window.
    pub(super) fn place(self, window: Value, tap: Value) -> Value {
        window * constant(self.stride) + tap * constant(self.dilation) - constant(self.padding[0])
    }

    /// Returns the `candidate`th tap that may lie over a position in the input, the window in which it
    /// does, and whether there is such a one among `windows`.
    pub(super) fn cover(self, place: Value, candidate: Value, windows: usize) -> [Value; 3] {
        let (padded, spacing) = (place + constant(self.padding[0]), constant(self.tap_spacing()));
        let tap = padded % spacing + candidate * spacing;
        let (start, stride) = (padded - tap * constant(self.dilation), constant(self.stride));
        let is_start = (start >= 0) & (start % stride == 0) & (start / stride < windows);
        [tap, start / stride, is_start & (tap < constant(self.taps))]
    }
}

/// Returns a view of images as `[images, positions…, channels]`.
pub(super) fn channels_last(x: &Tensor) -> Result<Tensor> {
    x.permute(Vec::from_iter([0].into_iter().chain(2..x.rank()).chain([1])))
}

/// Returns the number of these images' channels that a thread should take as one vector.
pub(super) fn channel_lanes(x: &Tensor) -> usize {
    let most = if x.strides()[1] == 1 { lanes_for([x].into_iter(), x.len()) } else { 1 };
    lanes_dividing(x.shape()[1], most)
}
