//! The algorithms, and which problems each accepts.

use std::fmt;

use super::tiled::{Scheme, Tiling};
use super::{Pass, Problem, mirror};
use crate::Float;
use crate::gemm::Precision;

/// A way to compute a convolution. Each supports the forward pass and both gradients.
///
/// The tiled ones need stride 1 and dilation 1, and a kernel whose height and width are smaller
/// than their tile and not both 1. The padding must be narrower than the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Implicit GEMM. It accepts anything.
    Gemm,
    /// For padded images: one product for each tap, over only the pixels for which it isn't on the
    /// padding. That is few of them with a wide dilation. The weight gradient runs as `Gemm` does.
    Taps,
    /// A plain matrix product, for kernels of one tap with stride 1, no padding and one group.
    Pointwise,
    /// Vectorises across channels, for groups of one input and one output channel.
    Depthwise,
    /// For up to 16 input channels in each group, with no dilation along the width. Since so few
    /// channels don't fill a vector, the input gradient is computed for all taps at once and the
    /// overlapping windows are then summed. The other passes run as `Gemm` does.
    Stem,
    /// For up to 16 output channels in each group, with stride 1 and padding narrower than the
    /// kernel: it runs `Stem` on the convolution from the output back to the input.
    Head,
    /// For up to 8 output channels in each group, and more input channels: the forward pass runs its
    /// vectors along the input channels. The gradients run as `Gemm` does.
    Dots,
    /// Winograd on tiles of 4, such as F(2×2, 3×3).
    Winograd4,
    /// Winograd on tiles of 6, such as F(4×4, 3×3) and F(2×2, 5×5).
    Winograd6,
    /// Winograd on tiles of 7, such as F(5×5, 3×3) and F(3×3, 5×5).
    Winograd7,
    /// Winograd on tiles of 8, such as F(6×6, 3×3) and F(4×4, 5×5).
    Winograd8,
    /// FFT on tiles of 16.
    Fft16,
    /// FFT on tiles of 32.
    Fft32,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Self] = &[
        Self::Gemm,
        Self::Taps,
        Self::Pointwise,
        Self::Depthwise,
        Self::Stem,
        Self::Head,
        Self::Dots,
        Self::Winograd4,
        Self::Winograd6,
        Self::Winograd7,
        Self::Winograd8,
        Self::Fft16,
        Self::Fft32,
    ];

    /// Returns whether this algorithm can compute the convolution.
    pub(super) fn accepts(self, problem: &Problem) -> bool {
        let is_plain =
            |axis: &crate::window::Axis| axis.stride == 1 && axis.before + axis.after == 0;
        match self {
            Self::Gemm => true,
            Self::Taps => problem.axes.iter().any(|axis| axis.before + axis.after > 0),
            Self::Pointwise => {
                let whole = problem.input_extent() == problem.output_extent();
                whole
                    && problem.groups == 1
                    && problem.taps() == 1
                    && problem.axes.iter().all(is_plain)
            }
            Self::Depthwise => {
                // The kernel's offsets use wrapping arithmetic, so the sizes must be small enough
                // that a wrapped offset can't land inside a line.
                let crate::window::Axis { input, stride, before, after, .. } = problem.axes[2];
                let reach = (input + before + after + stride).checked_mul(problem.groups);
                let is_short = reach.is_some_and(|reach| reach <= usize::MAX >> 8);
                problem.group_in() == 1 && problem.group_out() == 1 && is_short
            }
            Self::Stem => problem.group_in() <= 16 && problem.axes[2].dilation == 1,
            Self::Dots => problem.group_out() <= 8 && problem.group_in() > problem.group_out(),
            Self::Head => self.mirror(problem).is_some_and(|mirror| Self::Stem.accepts(&mirror)),
            _ => self.tiling(problem, Pass::Forward).is_some(),
        }
    }

    /// Returns the mirrored problem that `Head` solves in place of this one. Other algorithms have
    /// none.
    pub(super) fn mirror(self, problem: &Problem) -> Option<Problem> {
        mirror::of(problem).filter(|_| self == Self::Head)
    }

    pub(super) fn tiling(self, problem: &Problem, pass: Pass) -> Option<Tiling> {
        let scheme = match self {
            Self::Winograd4 => Scheme::Winograd(4),
            Self::Winograd6 => Scheme::Winograd(6),
            Self::Winograd7 => Scheme::Winograd(7),
            Self::Winograd8 => Scheme::Winograd(8),
            Self::Fft16 => Scheme::Fourier(16),
            Self::Fft32 => Scheme::Fourier(32),
            _ => return None,
        };
        Tiling::new(problem, pass, scheme)
    }
}

impl Problem {
    /// Returns the algorithms that can compute this convolution.
    pub fn algorithms(&self) -> impl Iterator<Item = Algorithm> {
        Algorithm::ALL.iter().copied().filter(|algorithm| algorithm.accepts(self))
    }

    /// Returns the precision at which an algorithm's products really run.
    pub(super) fn precision_of<T: Float>(&self, pass: Pass, algorithm: Algorithm) -> Precision {
        let [sources, destinations] = self.group_channels(pass);
        let depth = match (algorithm, pass) {
            (Algorithm::Stem, Pass::InputGradient) => 0,
            (
                Algorithm::Gemm | Algorithm::Taps | Algorithm::Pointwise | Algorithm::Stem,
                Pass::WeightGradient,
            ) => self.output_extent().iter().product(),
            (Algorithm::Pointwise, _) | (Algorithm::Gemm | Algorithm::Stem, Pass::Forward) => {
                self.taps() * sources
            }
            // These take some of the taps at a time, so each tap must be whole pairs of terms.
            (Algorithm::Gemm | Algorithm::Taps, _) if sources.is_multiple_of(2) => sources,
            _ => 0,
        };
        // The forward pass reads a row of its window as one run, if no channel or pixel is skipped.
        let along = self.axes[2];
        let is_whole_row = pass == Pass::Forward && self.groups == 1 && along.dilation == 1;
        let run = if is_whole_row { along.size * sources } else { sources };
        self.precision.for_product::<T>(depth, destinations).for_runs(run, destinations)
    }
}

/// Writes the variant's name in lower case.
impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
