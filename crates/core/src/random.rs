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

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use crate::context::{Birthplace, marked, marker};
use crate::error::ensure;
use crate::op::{Op, Outputs, Spec, exactly, run};
use crate::{Adapt, DType, Device, Result, Tensor};

/// A seed, and a count of the keys that have been drawn with it.
#[derive(Debug)]
pub struct Generator(Arc<Counter>);

#[derive(Debug)]
struct Counter {
    seed: u64,
    drawn: AtomicU64,
    birthplace: Birthplace,
}

impl Counter {
    fn draw(&self) -> Result<Tensor> {
        let key = [self.seed, self.drawn.fetch_add(1, Ordering::Relaxed)];
        Tensor::from_bytes(bytemuck::cast_slice(&key), DType::I64, [2])
    }
}

#[track_caller]
pub(crate) fn next_key() -> Result<Tensor> {
    match marker::<Arc<Counter>>() {
        Some(counter) if counter.birthplace.is_inside() => counter.draw(),
        _ => run(&NextKey, &[]),
    }
}

impl Generator {
    /// A generator at its start.
    pub fn new(seed: u64) -> Self {
        Self::resume(seed, 0)
    }

    /// A generator that goes on from another's [`position`](Self::position).
    pub fn resume(seed: u64, position: u64) -> Self {
        Self(Arc::new(Counter {
            seed,
            drawn: AtomicU64::new(position),
            birthplace: Birthplace::default(),
        }))
    }

    /// The seed that it was made with.
    pub fn seed(&self) -> u64 {
        self.0.seed
    }

    /// The number of keys drawn so far.
    pub fn position(&self) -> u64 {
        self.0.drawn.load(Ordering::Relaxed)
    }

    /// Runs `body` with everything random in it drawn from this generator.
    pub fn scope<R>(&self, body: impl FnOnce() -> R) -> R {
        marked(Arc::clone(&self.0), body)
    }
}

/// The effect that draws a key: the current generator's seed and position, as two `i64`s on the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NextKey;

impl Op for NextKey {
    fn name(&self) -> &str {
        "next_key"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [] = exactly(inputs)?;
        Ok(Spec::new(&[2], DType::I64, &Device::cpu()).into())
    }

    fn evaluate(&self, _: &[&Tensor]) -> Result<Option<Outputs>> {
        static UNSEEDED: LazyLock<Generator> =
            LazyLock::new(|| Generator::new(RandomState::new().hash_one(())));
        Ok(Some(marker().unwrap_or_else(|| Arc::clone(&UNSEEDED.0)).draw()?.into()))
    }

    fn is_effect(&self) -> bool {
        true
    }
}

pub(crate) fn check_key(key: &Tensor) -> Result<()> {
    ensure!(key.shape() == [2] && key.dtype() == DType::I64, Invalid, "a key is two i64s");
    Ok(())
}

/// The primitive that turns a key into floats in `[0, 1)`, in row-major order, on the key's device.
///
/// Block `i` is Philox 4×32-10 of the counter `(i, position)` under the key `seed`, low words first.
/// An `f32` is the top 24 bits of one word, and an `f64` the top 53 of two, the first being the low.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Uniform {
    /// The result's shape.
    pub shape: Vec<usize>,
    /// The result's type: `f32` or `f64`.
    pub dtype: DType,
}

impl Op for Uniform {
    fn name(&self) -> &str {
        "uniform"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [key] = exactly(inputs)?;
        check_key(key)?;
        let dtype = self.dtype;
        ensure!(
            dtype.is_float() && !dtype.is_half(),
            DType,
            "random numbers are floats, not {dtype}"
        );
        Ok(Spec::new(&self.shape, self.dtype, key.device()).into())
    }
}

/// Uniform floats in `[0, 1)`, on the CPU.
#[track_caller]
pub fn uniform(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Tensor> {
    if dtype.is_half() {
        // Rounding to the nearest could give 1.
        let steps = if dtype == DType::F16 { 1 << 11 } else { 1 << 8 };
        return ((uniform(shape, DType::F32)? * steps)?.floor()? / steps)?.cast(dtype);
    }
    run(&Uniform { shape: shape.as_ref().to_vec(), dtype }, &[&next_key()?])
}

/// Normal floats of mean 0 and variance 1, on the CPU.
#[track_caller]
pub fn normal(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Tensor> {
    if dtype.is_half() {
        return normal(shape, DType::F32)?.cast(dtype);
    }
    // Box and Muller's transform. `1 - u` is never 0.
    let radius = ((1.0 - uniform(&shape, dtype)?)?.log()? * -2)?.sqrt()?;
    radius * (uniform(&shape, dtype)? * std::f64::consts::TAU)?.cos()
}

/// The `i64`s from 0 up to `len` in a random order, on the CPU.
#[track_caller]
pub fn permutation(len: usize) -> Result<Tensor> {
    let mut order = Tensor::arange(len)?.to_vec::<i64>()?;
    for (last, draw) in uniform([len], DType::F64)?.to_vec::<f64>()?.into_iter().enumerate() {
        order.swap(last, ((draw * (last + 1) as f64) as usize).min(last));
    }
    Tensor::from_vec(order, [len])
}

/// The composite behind [`dropout`], of an input and a key.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Dropout {
    /// The chance that an element is dropped.
    pub probability: f64,
}

impl Op for Dropout {
    fn name(&self) -> &str {
        "dropout"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let ([x, key], p) = (exactly(inputs)?, self.probability);
        x.expect_float()?;
        check_key(key)?;
        ensure!((0.0..=1.0).contains(&p), Invalid, "the probability {p} isn't between 0 and 1");
        Ok(Spec::like(x).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let ([x, key], p) = (exactly(inputs)?, self.probability);
        let draws = run(&Uniform { shape: x.shape().to_vec(), dtype: DType::F32 }, &[key])?;
        let scale = x.scalar(if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 })?;
        Ok(Some((x * draws.ge(p)?.select(&scale, 0))?.into()))
    }
}

/// Zeroes each element with the given probability, and scales the rest to keep the expected value.
/// It does so in any mode: it is the layer that asks whether this is training.
#[track_caller]
pub fn dropout(x: &Tensor, probability: f64) -> Result<Tensor> {
    run(&Dropout { probability }, &[x, &next_key()?.to(x.device())?])
}
