//! Windows, which taper the ends of a frame.

use std::f64::consts::TAU;

use crate::op::function;
use crate::ops::create::float_table;
use crate::{DType, Result, Tensor};

/// A window of the form `a - b cos θ + c cos 2θ`, over one turn of `θ`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Window {
    /// `0.5 - 0.5 cos θ`.
    Hann,
    /// `0.54 - 0.46 cos θ`.
    Hamming,
    /// `0.42 - 0.5 cos θ + 0.08 cos 2θ`.
    Blackman,
    /// Any `[a, b, c]`.
    Cosines([f64; 3]),
}

impl Window {
    /// `len` weights on the CPU, which stop one step short of the full turn. This is PyTorch's default,
    /// and suits a short-time transform. A window of one weight is `[1]`.
    #[track_caller]
    pub fn periodic(self, len: usize, dtype: DType) -> Result<Tensor> {
        self.weights(len, len, dtype)
    }

    /// Like [`periodic`](Self::periodic), but the last weight equals the first. This is NumPy's form,
    /// and suits the design of filters.
    #[track_caller]
    pub fn symmetric(self, len: usize, dtype: DType) -> Result<Tensor> {
        self.weights(len, len.saturating_sub(1), dtype)
    }

    #[track_caller]
    fn weights(self, len: usize, period: usize, dtype: DType) -> Result<Tensor> {
        let [a, b, c] = match self {
            _ if len == 1 => [1.0, 0.0, 0.0],
            Self::Hann => [0.5, 0.5, 0.0],
            Self::Hamming => [0.54, 0.46, 0.0],
            Self::Blackman => [0.42, 0.5, 0.08],
            Self::Cosines(terms) => terms,
        };
        let weight = |index: usize| {
            let angle = TAU * index as f64 / period.max(1) as f64;
            a - b * angle.cos() + c * (2.0 * angle).cos()
        };
        function("window", &[], || float_table(&[len], weight, dtype))
    }
}
