//! Timing the compiler on programs of any length.

use std::time::{Duration, Instant};

use overdub::graph::capture;
use overdub::prelude::*;
use serde::Deserialize;

/// How a program's layers are joined.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Shape {
    /// One after another.
    Deep,
    /// All side by side.
    Wide,
    /// The gradient of the deep one, in which every activation lives long.
    Gradient,
}

impl Shape {
    fn run(self, x: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        let layer = |x: &Tensor, w| ((x.matmul(w)?.relu()? * 0.5)? + x)?.softmax(1);
        match self {
            Self::Deep => weights.iter().try_fold(x.clone(), |x, w| layer(&x, w)),
            Self::Wide => overdub::ops::concat(
                weights.iter().map(|w| layer(x, w)).collect::<Result<Vec<_>>>()?,
                0,
            ),
            Self::Gradient => grad(x, |x| Self::Deep.run(x, weights)?.sum_all()),
        }
    }

    /// The time to capture, rewrite and plan a program of about this many ops.
    pub(crate) fn compile(self, ops: usize) -> Result<Duration> {
        let x = Tensor::ones([4, 8], DType::F32)?;
        let weights = |layers| {
            (0..layers)
                .map(|_| overdub::random::normal([8, 8], DType::F32))
                .collect::<Result<Vec<_>>>()
        };
        let a_hundred =
            weights(100).and_then(|weights| capture(&x, |x| self.run(x, &weights)))?.nodes().len();
        let (weights, start) = (weights(100 * ops / a_hundred)?, Instant::now());
        overdub::compile(|x| self.run(x, &weights)).plan(&x).map(|_| start.elapsed())
    }
}
