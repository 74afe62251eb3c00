//! The geometry of a sliding window, which convolution and pooling share.

use std::fmt;

use overdub_kernels::Window;

use crate::error::ensure;
use crate::layout::Dims;
use crate::size::{self, Size, Sizes};
use crate::{Result, Tensor};

/// A setting for the spatial axes: one `usize` for all, or an array with one for each.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PerAxis {
    given: Dims,
    /// Whether it is one `usize`, which says nothing of how many axes there are.
    is_for_all: bool,
}

impl PerAxis {
    /// The setting for each of `count` axes, or an error if it was given for another number.
    pub fn for_axes(&self, count: usize) -> Result<Vec<usize>> {
        let given = &self.given[..];
        ensure!(
            self.is_for_all || given.len() == count,
            Invalid,
            "{given:?} doesn't fit {count} spatial axes, which are those after the batch and the channels"
        );
        Ok(given.iter().copied().cycle().take(count).collect())
    }

    /// The size for each spatial axis of images of this shape.
    fn for_images(&self, shape: &[usize]) -> Result<Vec<usize>> {
        let count = spatial_rank(shape)?;
        ensure!(
            !(self.is_for_all && could_be_one_picture(size::of_shape(shape))),
            Invalid,
            "{THREE_AXES}, and signals take the size as an array, {:?}",
            &self.given[..]
        );
        self.for_axes(count)
    }
}

/// Whether `[batch, channels, length]` could as well be `[channels, height, width]`.
pub(super) fn could_be_one_picture(shape: &[Size]) -> bool {
    matches!(shape, [_, height, _] if *height > 1)
}

/// The error for an ambiguous input of three axes. PyTorch has a function for each reading, such as
/// `max_pool2d` and `max_pool1d`, where this crate has one.
pub(super) const THREE_AXES: &str =
    "three axes could be one picture or a batch of signals; a picture needs `unsqueeze(0)`";

/// The number of spatial axes of images of this shape.
pub(super) fn spatial_rank(shape: &[usize]) -> Result<usize> {
    let expected = "the input must be [batch, channels, …] with 1 to 3 spatial axes";
    ensure!((3..=5).contains(&shape.len()), Invalid, "{expected}");
    Ok(shape.len() - 2)
}

impl fmt::Debug for PerAxis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_for_all { self.given[0].fmt(f) } else { self.given[..].fmt(f) }
    }
}

impl From<usize> for PerAxis {
    fn from(all: usize) -> Self {
        Self { is_for_all: true, ..[all].into() }
    }
}

impl<const N: usize> From<[usize; N]> for PerAxis {
    fn from(each: [usize; N]) -> Self {
        each[..].into()
    }
}

impl From<&[usize]> for PerAxis {
    fn from(each: &[usize]) -> Self {
        Self { given: each.into(), is_for_all: false }
    }
}

/// How a window moves, with a number for each spatial axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Steps {
    /// The distance from one position to the next.
    pub stride: Vec<usize>,
    /// The distance from one tap to the next.
    pub dilation: Vec<usize>,
    /// The padding at the start.
    pub before: Vec<usize>,
    /// The padding at the end.
    pub after: Vec<usize>,
}

/// How a window moves, as a caller sets it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Motion {
    pub(super) stride: PerAxis,
    pub(super) dilation: PerAxis,
    pub(super) padding: [PerAxis; 2],
    pub(super) ceil: bool,
}

/// How a window moves along one axis.
pub(super) struct Slide {
    pub(super) window: Window,
    pub(super) input: usize,
    pub(super) output: usize,
    pub(super) size: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    pub(super) padding: [usize; 2],
}

impl Motion {
    pub(super) fn new(stride: PerAxis) -> Self {
        Self { stride, dilation: 1.into(), padding: [0.into(), 0.into()], ceil: false }
    }

    pub(super) fn steps(&self, axes: usize) -> Result<Steps> {
        Ok(Steps {
            stride: self.stride.for_axes(axes)?,
            dilation: self.dilation.for_axes(axes)?,
            before: self.padding[0].for_axes(axes)?,
            after: self.padding[1].for_axes(axes)?,
        })
    }

    /// The slide along each spatial axis of images of this shape.
    pub(super) fn slides(&self, images: &[usize], sizes: &PerAxis) -> Result<Vec<Slide>> {
        let sizes = sizes.for_images(images)?;
        let Steps { stride, dilation, before, after } = self.steps(sizes.len())?;
        let slide = |(a, &input): (usize, &usize)| {
            let (size, stride, dilation, padding) =
                (sizes[a], stride[a], dilation[a], [before[a], after[a]]);
            let window = Window::new(input, size).stride(stride).dilation(dilation);
            let window = window.padding(padding[0], padding[1]).ceil(self.ceil);
            Ok(Slide { window, input, output: window.output()?, size, stride, dilation, padding })
        };
        images[2..].iter().enumerate().map(slide).collect()
    }
}

impl Motion {
    /// Returns the output's shape for images of this shape, keeping their batch and channel sizes.
    pub(super) fn output_dims(&self, images: &[Size], sizes: &PerAxis) -> Result<Sizes> {
        // Each call of a compiled function checks the window again, so this needs no guard.
        let slides = self.slides(&size::hints(images), sizes)?;
        let mut dims = Sizes::from(images);
        for (dim, slide) in dims[2..].iter_mut().zip(slides) {
            *dim = if dim.is_symbolic() {
                slide.output_for(*dim, self.ceil)
            } else {
                slide.output.into()
            };
        }
        Ok(dims)
    }
}

impl Slide {
    /// Computes [`Window::output`] for an input size that may be symbolic.
    fn output_for(&self, input: Size, ceil: bool) -> Size {
        let ([before, after], stride) = (self.padding, self.stride);
        let slack = input + before + after - ((self.size - 1) * self.dilation + 1);
        match ceil {
            // The last window must start before the input's end.
            true => (slack.div_ceil(stride) + 1)
                .min((slack.div_ceil(stride)).max((input + before).div_ceil(stride))),
            false => slack / stride + 1,
        }
    }

    /// Returns the output's shape: `[batch, channels]`, followed by each slide's number of
    /// positions.
    pub(super) fn output_shape(slides: &[Self], batch: usize, channels: usize) -> Dims {
        [batch, channels].into_iter().chain(slides.iter().map(|slide| slide.output)).collect()
    }

    pub(super) fn windows(slides: &[Self]) -> Vec<Window> {
        slides.iter().map(|slide| slide.window).collect()
    }

    /// The position of a tap in the padded input.
    pub(super) fn position(&self, output: usize, tap: usize) -> usize {
        output * self.stride + tap * self.dilation
    }

    /// [`Self::taps`] along every spatial axis, in row-major order of the taps.
    pub(super) fn all_taps(slides: &[Self], x: &Tensor) -> Result<Vec<Tensor>> {
        (2..).zip(slides).try_fold(vec![x.clone()], |taps, (axis, slide)| {
            Ok(taps.iter().map(|x| slide.taps(x, axis)).collect::<Result<Vec<_>>>()?.concat())
        })
    }

    /// Returns, for each tap, what it reads from `x` at every position along `axis`, with zeros for
    /// padding.
    pub(super) fn taps(&self, x: &Tensor, axis: usize) -> Result<Vec<Tensor>> {
        let last = self.output - 1;
        let len = (self.position(last, self.size - 1) + 1).max(self.padding[0] + self.input);
        let padded = x.spread(axis, self.padding[0], 1, len)?;
        let tap = |tap| {
            padded.slice_by(axis, self.position(0, tap)..=self.position(last, tap), self.stride)
        };
        (0..self.size).map(tap).collect()
    }
}

/// Returns the shape of images, for working out their windows. Only the spatial sizes are read as
/// plain numbers, so a captured graph still takes any batch and any number of channels.
pub(super) fn with_plain_spatial_sizes(images: &[Size]) -> Dims {
    let (leading, spatial) = images.split_at(images.len().min(2));
    size::hints(leading).into_iter().chain(size::pinned(spatial)).collect()
}

/// Returns each spatial axis of the images `x`, last first, paired with its entry in `sizes`. It is
/// an error if any old or new size is 0.
pub(super) fn spatial_axes(
    x: &Tensor,
    sizes: &PerAxis,
) -> Result<impl Iterator<Item = (usize, usize)> + use<>> {
    let hints = size::hints(x.dims());
    let sizes = sizes.for_images(&hints)?;
    ensure!(
        !sizes.contains(&0) && !hints[2..].contains(&0),
        Invalid,
        "an image can't have a size of 0"
    );
    Ok((2..x.rank()).zip(sizes).rev())
}

/// The sum of one or more tensors.
pub(super) fn total(terms: impl IntoIterator<Item = Result<Tensor>>) -> Result<Tensor> {
    terms.into_iter().reduce(|sum, term| sum? + term).expect("a window has at least one tap")
}

/// The builder methods that `Conv` and `Pool` share, on their field `motion`.
macro_rules! step_setters {
    () => {
        /// The distance from one position of the window to the next.
        pub fn stride(mut self, stride: impl Into<PerAxis>) -> Self {
            self.motion.stride = stride.into();
            self
        }

        /// The distance from one tap of the window to the next. The default is 1.
        pub fn dilation(mut self, dilation: impl Into<PerAxis>) -> Self {
            self.motion.dilation = dilation.into();
            self
        }

        /// The padding at both ends of each axis. The default is 0.
        pub fn padding(self, padding: impl Into<PerAxis>) -> Self {
            let padding = padding.into();
            self.uneven_padding(padding.clone(), padding)
        }

        /// The padding at the start of each axis, and at its end.
        pub fn uneven_padding(
            mut self,
            before: impl Into<PerAxis>,
            after: impl Into<PerAxis>,
        ) -> Self {
            self.motion.padding = [before.into(), after.into()];
            self
        }

        /// For contexts and back ends: returns the stride, dilation and padding for images with
        /// this many spatial axes.
        pub fn steps(&self, axes: usize) -> Result<$crate::op::Steps> {
            self.motion.steps(axes)
        }
    };
}
pub(super) use step_setters;
