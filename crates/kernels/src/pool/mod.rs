//! Max and average pooling of channels-last images, and their gradients.
//!
//! Planar (NCHW) images are pooled as a batch of `batch × channels` images of one channel.

mod backward;
mod forward;

use crate::block::Extent;
use crate::error::{check_len, ensure, volume};
use crate::number::precompiled;
use crate::window::Axis;
use crate::{Float, Result, Window};

/// The most taps in a window. Max pooling's gradient counts taps in floats, which are exact to
/// here.
const MAX_TAPS: usize = 1 << 24;

/// What an average is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Divisor {
    /// The number of taps on the input or its padding, as with PyTorch's `count_include_pad`.
    Padded,
    /// The number of taps on the input alone.
    Unpadded,
}

/// The sizes of a pooling, known to be consistent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    batch: usize,
    channels: usize,
    axes: [Axis; 3],
}

impl Problem {
    /// Describes a pooling with one window for each spatial axis, outermost first.
    /// It is an error if some window would hold nothing but padding.
    pub fn new(batch: usize, channels: usize, windows: &[Window]) -> Result<Self> {
        let problem = Self { batch, channels, axes: Axis::three(windows)? };
        let sizes = problem.axes.map(|axis| axis.size);
        ensure!(volume(&sizes)? <= MAX_TAPS, "a window of {sizes:?} has over {MAX_TAPS} taps");
        for extent in [problem.input_extent(), problem.output_extent()] {
            volume(&[volume(&extent)?, channels])?;
        }
        for axis in problem.axes {
            // A window that starts inside the input has a tap there, so only check those that start
            // in the padding, and the last.
            let early = 0..axis.before.div_ceil(axis.stride).min(axis.output);
            let empty = |output| axis.taps(output, 0..axis.input as isize).is_empty();
            ensure!(
                !early.chain([axis.output - 1]).any(empty),
                "with padding {} and {}, a window of {} would hold nothing but padding",
                axis.before,
                axis.after,
                axis.size
            );
        }
        Ok(problem)
    }

    fn input_extent(&self) -> Extent {
        [self.batch, self.axes[0].input, self.axes[1].input, self.axes[2].input]
    }

    fn output_extent(&self) -> Extent {
        [self.batch, self.axes[0].output, self.axes[1].output, self.axes[2].output]
    }

    fn check(&self, input: usize, output: usize) -> Result<()> {
        let pixels = |extent: Extent| extent.iter().product();
        check_len("the input", input, &[pixels(self.input_extent()), self.channels])?;
        check_len("the output", output, &[pixels(self.output_extent()), self.channels])
    }

    /// Every position of the window along each axis.
    fn positions(&self, divisor: Divisor) -> [Vec<Position>; 3] {
        self.axes.map(|axis| {
            let padded = -(axis.before as isize)..(axis.input + axis.after) as isize;
            let position = |output| {
                let taps = axis.taps(output, 0..axis.input as isize);
                let count = match divisor {
                    Divisor::Padded => axis.taps(output, padded.clone()).len(),
                    Divisor::Unpadded => taps.len(),
                };
                let first = axis.source(output, taps.start) as usize;
                Position { first, taps: taps.len(), dilation: axis.dilation, count }
            };
            (0..axis.output).map(position).collect()
        })
    }
}

/// One window along one axis.
struct Position {
    first: usize,
    taps: usize,
    dilation: usize,
    /// This axis's factor of the divisor.
    count: usize,
}

impl Position {
    /// Returns the input positions that the window covers.
    #[inline(always)]
    fn inputs(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.taps).map(|tap| self.first + tap * self.dilation)
    }
}

precompiled!(
    /// Writes the largest value in each window, or NaN if the window holds one. Padding never
    /// counts.
    pub fn max<T: Float>(problem: &Problem, input: &[T], output: &mut [T]) -> Result<()> {
        problem.check(input.len(), output.len())?;
        forward::pool::<T, true>(problem, Divisor::Unpadded, input, output)
    }
);

precompiled!(
    /// Writes the mean of each window.
    pub fn average<T: Float>(
        problem: &Problem,
        divisor: Divisor,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        problem.check(input.len(), output.len())?;
        forward::pool::<T, false>(problem, divisor, input, output)
    }
);

precompiled!(
    /// Sends each window's gradient to its last NaN, or else to its first largest value.
    pub fn max_gradient<T: Float>(
        problem: &Problem,
        input: &[T],
        output_grad: &[T],
        input_grad: &mut [T],
    ) -> Result<()> {
        problem.check(input.len(), output_grad.len())?;
        problem.check(input_grad.len(), output_grad.len())?;
        backward::spread(problem, Divisor::Unpadded, Some(input), output_grad, input_grad)
    }
);

precompiled!(
    /// Shares each window's gradient among its taps.
    pub fn average_gradient<T: Float>(
        problem: &Problem,
        divisor: Divisor,
        output_grad: &[T],
        input_grad: &mut [T],
    ) -> Result<()> {
        problem.check(input_grad.len(), output_grad.len())?;
        backward::spread(problem, divisor, None, output_grad, input_grad)
    }
);
