//! One pass of one convolution, and the algorithms that may run it.

use std::ffi::c_int;
use std::fmt;

use overdub_core::DType;
use overdub_core::op::{ConvPass, Steps};
use overdub_core::ops::Conv;

use super::Layout;
use crate::bindings::cudnn::*;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub(super) pass: ConvPass,
    pub(super) options: Conv,
    /// The shapes of the forward pass's input, weight and output.
    pub(super) shapes: [Vec<usize>; 3],
    pub(super) dtype: DType,
    pub(super) layout: Layout,
    /// Whether the inputs are 16-bit, or may be rounded to TF32.
    pub(super) uses_tensor_cores: bool,
    pub(super) is_deterministic: bool,
    pub(super) workspace_limit: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Direct,
    Fft,
    Winograd,
}

type Algorithm = (c_int, &'static str, Family);

const FORWARD: &[Algorithm] = &[
    (CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, "implicit_gemm", Family::Direct),
    (CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, "implicit_precomp_gemm", Family::Direct),
    (CUDNN_CONVOLUTION_FWD_ALGO_GEMM, "gemm", Family::Direct),
    (CUDNN_CONVOLUTION_FWD_ALGO_DIRECT, "direct", Family::Direct),
    (CUDNN_CONVOLUTION_FWD_ALGO_FFT, "fft", Family::Fft),
    (CUDNN_CONVOLUTION_FWD_ALGO_FFT_TILING, "fft_tiling", Family::Fft),
    (CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD, "winograd", Family::Winograd),
    (CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED, "winograd_nonfused", Family::Winograd),
];
const INPUT_GRAD: &[Algorithm] = &[
    (CUDNN_CONVOLUTION_BWD_DATA_ALGO_0, "algo_0", Family::Direct),
    (CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, "algo_1", Family::Direct),
    (CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT, "fft", Family::Fft),
    (CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING, "fft_tiling", Family::Fft),
    (CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD, "winograd", Family::Winograd),
    (CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED, "winograd_nonfused", Family::Winograd),
];
const WEIGHT_GRAD: &[Algorithm] = &[
    (CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0, "algo_0", Family::Direct),
    (CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, "algo_1", Family::Direct),
    (CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3, "algo_3", Family::Direct),
    (CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT, "fft", Family::Fft),
    (CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT_TILING, "fft_tiling", Family::Fft),
    (CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD, "winograd", Family::Winograd),
    (CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED, "winograd_nonfused", Family::Winograd),
];

/// An algorithm that is accurate enough for its problem. It prints as its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Choice {
    algorithm: Algorithm,
    pub(super) on_tensor_cores: bool,
}

impl Choice {
    pub(super) fn number(self) -> c_int {
        self.algorithm.0
    }

    /// Whether one NaN reaches outputs that don't depend on it.
    pub(super) fn spreads_non_finite(self) -> bool {
        self.algorithm.2 != Family::Direct
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.algorithm.1, if self.on_tensor_cores { "+tensor_cores" } else { "" })
    }
}

impl Problem {
    /// Returns the algorithms that are accurate enough. FFT and Winograd lose too much precision in
    /// 16 bits, as Winograd does beyond 3×3, and a 1×1 filter needs no transform.
    pub(super) fn choices(&self) -> impl Iterator<Item = Choice> {
        let (taps, is_wide) = (&self.shapes[1][2..], !self.dtype.is_half());
        let is_accurate = move |(.., family): &&Algorithm| match family {
            Family::Direct => true,
            Family::Fft => is_wide && taps.iter().any(|&size| size > 1),
            Family::Winograd => is_wide && taps == [3, 3],
        };
        let all = match self.pass {
            ConvPass::Forward => FORWARD,
            ConvPass::InputGrad => INPUT_GRAD,
            ConvPass::WeightGrad => WEIGHT_GRAD,
        };
        let both =
            |&algorithm| [false, true].map(|on_tensor_cores| Choice { algorithm, on_tensor_cores });
        all.iter()
            .filter(is_accurate)
            .flat_map(both)
            .filter(|choice| self.uses_tensor_cores || !choice.on_tensor_cores)
    }

    /// Returns the choice for an algorithm that cuDNN has suggested or measured, if we may use it.
    pub(super) fn admitted(&self, result: &Performance) -> Option<Choice> {
        let on_tensor_cores = result.mathType == CUDNN_TENSOR_OP_MATH;
        // The remaining math type would round `f32`s to 16 bits.
        let is_known =
            on_tensor_cores || matches!(result.mathType, CUDNN_DEFAULT_MATH | CUDNN_FMA_MATH);
        let is_repeatable = !self.is_deterministic || result.determinism == CUDNN_DETERMINISTIC;
        let on_tensor_cores = on_tensor_cores && self.uses_tensor_cores;
        let choice = self.choices().find(|choice| {
            (choice.number(), choice.on_tensor_cores) == (result.algo, on_tensor_cores)
        });
        choice.filter(|_| result.status == CUDNN_STATUS_SUCCESS && is_known && is_repeatable)
    }

    /// Returns the math type to request. From version 8, cuDNN rounds `f32`s to TF32 unless it is
    /// told not to.
    pub(super) fn math(&self, on_tensor_cores: bool, version: u32) -> cudnnMathType_t {
        match on_tensor_cores {
            true => CUDNN_TENSOR_OP_MATH,
            false if self.dtype == DType::F32 && !self.uses_tensor_cores && version >= 8 => {
                CUDNN_FMA_MATH
            }
            false => CUDNN_DEFAULT_MATH,
        }
    }
}

/// Returns sizes as text, such as `3×3`.
fn joined(sizes: &[usize]) -> String {
    Vec::from_iter(sizes.iter().map(usize::to_string)).join("×")
}

/// Prints everything that the best algorithm depends on, except the workspace limit.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pass = match self.pass {
            ConvPass::Forward => "forward pass",
            ConvPass::InputGrad => "input gradient",
            ConvPass::WeightGrad => "weight gradient",
        };
        let [x, w, _] = self.shapes.each_ref().map(|shape| joined(shape));
        write!(f, "{} {pass} of {x} with {w}", self.dtype)?;
        let Steps { stride, dilation, before, .. } =
            self.options.steps(self.shapes[0].len() - 2).map_err(|_| fmt::Error)?;
        for (name, usual, values) in
            [("stride", 1, stride), ("dilation", 1, dilation), ("padding", 0, before)]
        {
            if values.iter().any(|&value| value != usual) {
                write!(f, ", {name} {}", joined(&values))?;
            }
        }
        let notes = [
            (self.layout == Layout::ChannelsLast, "channels last"),
            (self.uses_tensor_cores && self.dtype == DType::F32, "TF32"),
            (self.is_deterministic, "deterministic"),
        ];
        notes.iter().filter(|(holds, _)| *holds).try_for_each(|(_, note)| write!(f, ", {note}"))
    }
}
