//! Which source pixels and taps each destination pixel sums, in a forward pass or an input gradient.
//!
//! The input gradient of a strided convolution falls into *phases*. Pixels whose position has the
//! same remainder by the stride see the same taps, so each phase is an unstrided convolution of the
//! output gradient with some of the taps. The forward pass is the case of one phase.

use std::ops::Range;

use super::{Pass, Problem};
use crate::block::Extent;
use crate::window::Axis;

/// How one axis of the destination reads the source. The `j`th pixel of phase `p` lies at
/// `p + j * period`, and for each of the phase's taps it reads `j * stride + tap.offset`.
pub(super) struct Route {
    pub(super) period: usize,
    pub(super) stride: usize,
    pub(super) phases: Vec<Phase>,
}

pub(super) struct Phase {
    pub(super) remainder: usize,
    /// The taps that reach this phase, in ascending order of offset.
    pub(super) taps: Vec<Tap>,
}

#[derive(Clone, Copy)]
pub(super) struct Tap {
    /// The position in the kernel.
    pub(super) index: usize,
    pub(super) offset: isize,
}

impl Route {
    /// Returns the routes of the three axes, and the destination's extent.
    pub(super) fn of(problem: &Problem, pass: Pass) -> ([Self; 3], Extent) {
        match pass {
            Pass::InputGradient => (problem.axes.map(Self::backward), problem.input_extent()),
            _ => (problem.axes.map(Self::forward), problem.output_extent()),
        }
    }

    fn forward(axis: Axis) -> Self {
        let taps = (0..axis.size).map(|index| Tap { index, offset: axis.source(0, index) });
        Self {
            period: 1,
            stride: axis.stride,
            phases: vec![Phase { remainder: 0, taps: taps.collect() }],
        }
    }

    fn backward(axis: Axis) -> Self {
        let stride = axis.stride as isize;
        let phase = |remainder: usize| {
            let taps = (0..axis.size).rev().filter_map(|index| {
                let distance = remainder as isize - axis.source(0, index);
                (distance % stride == 0).then_some(Tap { index, offset: distance / stride })
            });
            Phase { remainder, taps: taps.collect() }
        };
        let phases = (0..axis.stride.min(axis.input)).map(phase).collect();
        Self { period: axis.stride, stride: 1, phases }
    }

    /// Returns the index and source position of each tap that destination position `at` reads,
    /// skipping taps that fall in the padding.
    pub(super) fn reads(&self, at: usize, len: usize) -> impl Iterator<Item = (usize, usize)> {
        let first = at / self.period * self.stride;
        let taps = self.phases[at % self.period].taps.iter();
        taps.map(move |tap| (tap.index, first.wrapping_add_signed(tap.offset)))
            .filter(move |&(_, source)| source < len)
    }

    /// Returns the indices `j` of the phase's pixels that lie within a range of the destination.
    pub(super) fn members(&self, phase: &Phase, range: &Range<usize>) -> Range<usize> {
        let before = |at: usize| at.saturating_sub(phase.remainder).div_ceil(self.period);
        before(range.start)..before(range.end)
    }

    /// Returns those of a phase's `members` for which a tap reads inside a source of this length.
    pub(super) fn inside(&self, members: Range<usize>, tap: &Tap, len: usize) -> Range<usize> {
        let reaching = |at: isize| ((at - tap.offset).max(0) as usize).div_ceil(self.stride);
        members.start.max(reaching(0))..members.end.min(reaching(len as isize))
    }

    /// Returns the source positions that a range of the destination reads, or `0..1` if it reads
    /// none.
    pub(super) fn span(&self, range: &Range<usize>) -> Range<isize> {
        let spans = self.phases.iter().filter_map(|phase| {
            let mut members = self.members(phase, range).map(|j| (j * self.stride) as isize);
            let first = members.next()?;
            let last = members.next_back().unwrap_or(first);
            Some(first + phase.taps.first()?.offset..last + phase.taps.last()?.offset + 1)
        });
        spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..1)
    }
}
