//! The inputs that test cases are given.

use overdub_core::{DType, Result, Tensor, random};

/// A kind of input to generate. The random kinds carry their shape.
#[derive(Clone, Copy)]
pub(crate) enum Input {
    /// Normally distributed floats, or integers of up to about 100.
    Any(&'static [usize]),
    /// Floats from 0.5 to 2.5, or integers from 1.
    Positive(&'static [usize]),
    /// Small whole numbers, so that many are equal.
    Ties(&'static [usize]),
    /// `i64`s below a limit.
    Indices(&'static [usize], usize),
    /// Special values (zero, infinities, a NaN, and large and small numbers), as a row or as a
    /// column.
    Row,
    Column,
}

const SPECIAL: [f64; 17] = [
    0.0,
    1.0,
    -1.0,
    0.5,
    2.0,
    -2.0,
    -3.0,
    6.0,
    1e-6,
    -1e-3,
    30.0,
    -30.0,
    200.0,
    -200.0,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

impl Input {
    pub(crate) fn make(self, dtype: DType) -> Result<Tensor> {
        let spread = if dtype.is_float() { 1 } else { 30 };
        let special = || Tensor::from_vec(SPECIAL.to_vec(), [SPECIAL.len()]);
        let x = match self {
            Self::Any(shape) if dtype == DType::Bool => {
                return random::normal(shape, DType::F64)?.gt(0);
            }
            Self::Any(shape) => random::normal(shape, DType::F64)? * spread,
            Self::Positive(shape) => ((random::uniform(shape, DType::F64)? * 2)? + 0.5)? * spread,
            Self::Ties(shape) => random::normal(shape, DType::F64)?.round(),
            Self::Indices(shape, limit) => {
                return (random::uniform(shape, DType::F64)? * limit as f64)?.cast(DType::I64);
            }
            Self::Row => special(),
            Self::Column => special()?.unsqueeze(1),
        };
        x?.cast(dtype)
    }
}

/// Returns the same values in a strided layout: axes stored in reverse order, gaps between the
/// elements, and an offset.
pub(crate) fn scattered(x: &Tensor) -> Result<Tensor> {
    let reversed = Vec::from_iter((0..x.rank()).rev());
    let doubled = x.permute(&reversed[..])?.unsqueeze(-1)?.repeat(-1, 2)?;
    Tensor::from_bytes(&doubled.to_bytes()?, x.dtype(), doubled.shape())?
        .at(-1, 1)?
        .permute(reversed)
}
