//! The algorithms, and which problems each accepts.

use std::fmt;

use super::tiled::{Scheme, Tiling};
use super::{Pass, Problem};

/// A way to compute a convolution. Each has all three passes.
///
/// The tiled ones need stride 1 and dilation 1, and a kernel whose height and width are smaller
/// than their tile and not both 1. Any depth, padding and groups will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Implicit GEMM. It accepts anything.
    Gemm,
    /// A plain matrix product, for kernels of one tap with stride 1, no padding and one group.
    Pointwise,
    /// Vectors across channels, for groups of one input and one output channel.
    Depthwise,
    /// For up to 16 input channels in each group, undilated along the width. Such channels don't
    /// fill a vector, so the input gradient is computed by taps and then folded. The other passes
    /// gather taps and channels alike, as `Gemm` does.
    Stem,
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
        Self::Pointwise,
        Self::Depthwise,
        Self::Stem,
        Self::Winograd4,
        Self::Winograd6,
        Self::Winograd7,
        Self::Winograd8,
        Self::Fft16,
        Self::Fft32,
    ];

    /// Whether it can compute this convolution.
    pub fn accepts(self, problem: &Problem) -> bool {
        let is_plain =
            |axis: &crate::window::Axis| axis.stride == 1 && axis.before + axis.after == 0;
        match self {
            Self::Gemm => true,
            Self::Pointwise => {
                let whole = problem.input_extent() == problem.output_extent();
                whole
                    && problem.groups == 1
                    && problem.taps() == 1
                    && problem.axes.iter().all(is_plain)
            }
            Self::Depthwise => problem.group_in() == 1 && problem.group_out() == 1,
            Self::Stem => problem.group_in() <= 16 && problem.axes[2].dilation == 1,
            _ => self.tiling(problem, Pass::Forward).is_some(),
        }
    }

    /// Those that accept a problem.
    pub fn candidates(problem: &Problem) -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|algorithm| algorithm.accepts(problem))
    }

    pub(super) fn tiling(self, problem: &Problem, pass: Pass) -> Option<Tiling> {
        let scheme = match self {
            Self::Gemm | Self::Pointwise | Self::Depthwise | Self::Stem => return None,
            Self::Winograd4 => Scheme::Winograd(4),
            Self::Winograd6 => Scheme::Winograd(6),
            Self::Winograd7 => Scheme::Winograd(7),
            Self::Winograd8 => Scheme::Winograd(8),
            Self::Fft16 => Scheme::Fourier(16),
            Self::Fft32 => Scheme::Fourier(32),
        };
        Tiling::new(problem, pass, scheme)
    }
}

/// The variant's name in lower case.
impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
