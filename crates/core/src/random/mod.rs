//! Seeded random numbers, the same on every device and at every thread count.
//!
//! Each draw takes the next *key* from the current [`Generator`], and its values are a pure function
//! of that key. Outside any generator's scope, keys come from one that is seeded by the system.
//!
//! ```
//! use overdub::prelude::*;
//! use overdub::random::{self, Generator};
//!
//! let draw = || Generator::new(7).scope(|| random::normal([3], DType::F32)?.to_vec::<f32>());
//! assert_eq!(draw()?, draw()?);
//! # Ok::<(), overdub::Error>(())
//! ```

pub(crate) mod keys;
pub(crate) mod multinomial;
mod permutation;

use std::ops::Range;

use keys::Uniform;
pub use keys::{Generator, generator_id, next_key};
pub use multinomial::multinomial;
pub use permutation::permutation;

use crate::error::ensure;
use crate::op::{function, run};
use crate::ops::complex::with_parts;
use crate::size::Shape;
use crate::{DType, Result, Tensor};

/// Uniform floats in `[0, 1)`, on the CPU. A complex number has one for each part.
#[track_caller]
pub fn uniform(shape: impl Shape, dtype: DType) -> Result<Tensor> {
    if dtype.is_complex() {
        return uniform(with_parts(&shape.sizes()), dtype.real())?.view_as_complex();
    }
    if dtype.is_half() {
        // The draws are rounded down, because rounding to the nearest 16-bit float could give 1.
        let steps = if dtype == DType::F16 { 1 << 11 } else { 1 << 8 };
        return ((uniform(shape, DType::F32)? * steps)?.floor()? / steps)?.cast(dtype);
    }
    run(&Uniform { shape: shape.sizes().into_vec(), dtype }, &[&next_key()?])
}

/// Normal floats of mean 0 and variance 1, on the CPU. Each part of a complex number has half of that
/// variance.
#[track_caller]
pub fn normal(shape: impl Shape, dtype: DType) -> Result<Tensor> {
    if dtype.is_complex() {
        let parts = normal(with_parts(&shape.sizes()), dtype.real())?;
        return (parts * std::f64::consts::FRAC_1_SQRT_2)?.view_as_complex();
    }
    if dtype.is_half() {
        return normal(shape, DType::F32)?.cast(dtype);
    }
    // Box and Muller's transform. `1 - u` is never 0.
    let radius = ((1.0 - uniform(&shape, dtype)?)?.log()? * -2)?.sqrt()?;
    radius * (uniform(&shape, dtype)? * std::f64::consts::TAU)?.cos()
}

/// Uniform `i64`s in a range of up to 2³² values, on the CPU.
#[track_caller]
pub fn integers(shape: impl Shape, range: Range<i64>) -> Result<Tensor> {
    function("integers", &[], || {
        // A draw has 53 bits, so in a much longer range some values would be noticeably likelier.
        let len = i128::from(range.end) - i128::from(range.start);
        ensure!((1..=1 << 32).contains(&len), Invalid, "{range:?} must have from 1 to 2³² values");
        (uniform(shape, DType::F64)? * len as f64)?.cast(DType::I64)? + range.start
    })
}
