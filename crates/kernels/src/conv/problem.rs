//! The checked sizes of a convolution.

use std::fmt;
use std::ops::Range;

use super::patch::{Images, signed};
use super::{Algorithm, Filter, cost, tuning};
use crate::block::{Block, Extent, lattice};
use crate::error::{check_len, ensure, volume};
use crate::gemm::{Matrix, Precision, panel_width};
use crate::window::Axis;
use crate::{Float, Result, Window};

/// Which of a convolution's three arrays is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// The output.
    Forward,
    /// The gradient at the input.
    InputGradient,
    /// The gradient at the weights.
    WeightGradient,
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Forward => "forward pass",
            Self::InputGradient => "input gradient",
            Self::WeightGradient => "weight gradient",
        })
    }
}

/// The sizes of a convolution, known to be consistent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub(super) batch: usize,
    pub(super) in_channels: usize,
    pub(super) out_channels: usize,
    pub(super) groups: usize,
    pub(super) axes: [Axis; 3],
    pub(super) precision: Precision,
    forced: Option<Algorithm>,
}

/// Writes every size that isn't the default, such as `16×56×56, 64→64, kernel 3×3, padding 1×1`.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_unused =
            |axis: &&Axis| [axis.input, axis.size] == [1, 1] && axis.before + axis.after == 0;
        let axes = &self.axes[self.axes[..2].iter().take_while(is_unused).count()..];
        let each = |of: fn(&Axis) -> usize| {
            axes.iter().map(|axis| of(axis).to_string()).collect::<Vec<_>>().join("×")
        };
        let Self { batch, in_channels, out_channels, groups, .. } = self;
        write!(
            f,
            "{batch}×{}, {in_channels}→{out_channels}, kernel {}",
            each(|a| a.input),
            each(|a| a.size)
        )?;
        let mut option = |name: &str, of: fn(&Axis) -> usize, is_default: fn(&Axis) -> bool| {
            if axes.iter().all(is_default) { Ok(()) } else { write!(f, "{name} {}", each(of)) }
        };
        option(", stride", |a| a.stride, |a| a.stride == 1)?;
        option(", dilation", |a| a.dilation, |a| a.dilation == 1)?;
        option(", padding", |a| a.before, |a| a.before + a.after == 0)?;
        option(" and", |a| a.after, |a| a.before == a.after)?;
        if *groups == 1 { Ok(()) } else { write!(f, ", {groups} groups") }
    }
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
        let problem = Self {
            batch,
            in_channels,
            out_channels,
            groups,
            axes,
            precision: Precision::Full,
            forced: None,
        };
        for shape in problem.shapes() {
            volume(&shape)?;
        }
        Ok(problem)
    }

    /// Sets how exactly the factors are taken. Only the direct algorithms ever round them, since a
    /// transform would magnify the error.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Makes every pass use this algorithm. It is an error if the algorithm doesn't accept the
    /// problem.
    pub fn force(self, algorithm: Algorithm) -> Result<Self> {
        ensure!(algorithm.accepts(&self), "{algorithm} doesn't accept {self}");
        Ok(Self { forced: Some(algorithm), ..self })
    }

    /// Returns the algorithm that a pass tries first for learned weights: the forced one, or else
    /// the winner of [`tuning`], or else [`Self::cheapest`].
    pub fn algorithm<T: Float>(&self, pass: Pass) -> Algorithm {
        let tuned = || {
            tuning::remembered(|| tuning::describe::<T>(self, pass))
                .filter(|tuned| tuned.accepts(self))
        };
        self.forced.or_else(tuned).unwrap_or_else(|| self.cheapest::<T>(pass))
    }

    /// [`Self::algorithm`], except that a [stencil](super::stencil) is applied directly unless the
    /// algorithm is forced.
    pub(super) fn algorithm_for<T: Float>(&self, pass: Pass, filter: &Filter<'_, T>) -> Algorithm {
        let usual = self.algorithm::<T>(pass);
        let is_direct = |algorithm: &Algorithm| algorithm.tiling(self, pass).is_none();
        if self.forced.is_some() || is_direct(&usual) || !filter.is_stencil(self.out_channels) {
            return usual;
        }
        cost::cheapest::<T>(self, pass, self.algorithms().filter(is_direct))
    }

    /// Returns the cost model's choice, which depends only on the sizes and the instruction set.
    pub fn cheapest<T: Float>(&self, pass: Pass) -> Algorithm {
        cost::cheapest::<T>(self, pass, self.algorithms())
    }

    /// The shapes of the input, the weights and the output, with any unused axis as 1.
    pub fn shapes(&self) -> [[usize; 5]; 3] {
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

    /// Returns how many channels per group a pass reads from its source, and how many it writes.
    pub(super) fn group_channels(&self, pass: Pass) -> [usize; 2] {
        let (inputs, outputs) = (self.group_in(), self.group_out());
        if pass == Pass::InputGradient { [outputs, inputs] } else { [inputs, outputs] }
    }

    /// Returns one group's `input channel × output channel` weights at one tap.
    pub(super) fn tap<'a, T>(&self, weights: &'a [T], group: usize, tap: usize) -> Matrix<'a, T> {
        let (inputs, outputs) = (self.group_in(), self.group_out());
        let data = &weights[tap * inputs * self.out_channels + group * outputs..];
        Matrix::with_pitch(data, inputs, outputs, self.out_channels)
    }

    /// Returns the granularity at which channels may be split among tasks, when each group has
    /// `width` of them: one panel, or enough whole groups to fill a panel.
    pub(super) fn channel_unit<T: Float>(&self, width: usize) -> usize {
        panel_width::<T>().next_multiple_of(if self.groups > 1 { width } else { 1 })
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

    /// Returns the range of input positions that a block of output pixels reads along each axis.
    pub(super) fn spans(&self, Block { ranges, .. }: &Block) -> [Range<isize>; 4] {
        let [d, h, w] = self.axes;
        [signed(&ranges[0]), d.span(&ranges[1]), h.span(&ranges[2]), w.span(&ranges[3])]
    }

    /// Fills two tables for a patch with these pitches: where the window of each of a block's pixels
    /// starts, and where in a window the first `per_tap` elements of each tap lie.
    pub(super) fn tabulate_windows(
        &self,
        block: &Block,
        pitches: [usize; 4],
        per_tap: usize,
        [pixels, terms]: [&mut Vec<usize>; 2],
    ) {
        let ([d, h, w], [image, plane, line, pixel]) = (self.axes, pitches);
        let steps = [d.dilation * plane, h.dilation * line, w.dilation * pixel, 1];
        lattice(terms, 0, [d.size, h.size, w.size, per_tap], steps);
        // A step can only overflow on an axis with one pixel, where it is never used.
        let steps = [(1, image), (d.stride, plane), (h.stride, line), (w.stride, pixel)];
        let steps = steps.map(|(stride, pitch)| pitch.saturating_mul(stride));
        lattice(pixels, 0, block.ranges.clone().map(|range| range.len()), steps);
    }

    /// Returns the number of multiply-adds in one pass of a direct convolution.
    pub(super) fn multiplies(&self) -> usize {
        let outputs = self.output_extent().iter().product::<usize>() * self.out_channels;
        outputs.saturating_mul(self.taps() * self.group_in())
    }
}
