//! The checked sizes of a convolution.

use super::patch::Images;
use crate::block::Extent;
use crate::error::{check_len, ensure, volume};
use crate::window::Axis;
use crate::{Result, Window};

/// The sizes of a convolution, known to be consistent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub(super) batch: usize,
    pub(super) in_channels: usize,
    pub(super) out_channels: usize,
    pub(super) groups: usize,
    pub(super) axes: [Axis; 3],
}

impl Problem {
    /// Describes a convolution with one window for each spatial axis, outermost first.
    ///
    /// Both channel counts must be positive multiples of `groups`. The batch may be empty.
    pub fn new(
        batch: usize,
        [in_channels, out_channels]: [usize; 2],
        groups: usize,
        windows: &[Window],
    ) -> Result<Self> {
        let divides = |channels: usize| channels > 0 && channels.is_multiple_of(groups);
        ensure!(
            divides(in_channels) && divides(out_channels),
            "{in_channels} input and {out_channels} output channels \
             must both be positive multiples of the {groups} groups"
        );
        let axes = Axis::three(windows)?;
        let problem = Self { batch, in_channels, out_channels, groups, axes };
        for shape in problem.shapes() {
            volume(&shape)?;
        }
        Ok(problem)
    }

    /// The shapes of the input, the weights and the output.
    fn shapes(&self) -> [[usize; 5]; 3] {
        let [d, h, w] = self.axes;
        [
            [self.batch, d.input, h.input, w.input, self.in_channels],
            [d.size, h.size, w.size, self.group_in(), self.out_channels],
            [self.batch, d.output, h.output, w.output, self.out_channels],
        ]
    }

    pub(super) fn check(&self, input: usize, weights: usize, output: usize) -> Result<()> {
        let shapes = self.shapes();
        check_len("the input", input, &shapes[0])?;
        check_len("the weights", weights, &shapes[1])?;
        check_len("the output", output, &shapes[2])
    }

    /// The input channels of one group.
    pub(super) fn group_in(&self) -> usize {
        self.in_channels / self.groups
    }

    /// The output channels of one group.
    pub(super) fn group_out(&self) -> usize {
        self.out_channels / self.groups
    }

    pub(super) fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    pub(super) fn input_extent(&self) -> Extent {
        [self.batch, self.axes[0].input, self.axes[1].input, self.axes[2].input]
    }

    pub(super) fn output_extent(&self) -> Extent {
        [self.batch, self.axes[0].output, self.axes[1].output, self.axes[2].output]
    }

    pub(super) fn input<'a, T>(&self, data: &'a [T]) -> Images<'a, T> {
        Images { data, extent: self.input_extent(), channels: self.in_channels }
    }

    pub(super) fn output<'a, T>(&self, data: &'a [T]) -> Images<'a, T> {
        Images { data, extent: self.output_extent(), channels: self.out_channels }
    }

    /// The multiply-adds of one pass, done directly.
    pub(super) fn multiplies(&self) -> usize {
        let outputs = self.output_extent().iter().product::<usize>() * self.out_channels;
        outputs.saturating_mul(self.taps() * self.group_in())
    }
}
