//! Convolution in one to three dimensions, and its two gradients.
//!
//! Images are channels-last, and weights are a [`Filter`]. As in PyTorch, the kernel isn't flipped.
//! Each function returns the [`Algorithm`] that produced its result.
//!
//! ```
//! use overdub_kernels::{Epilogue, Window};
//! use overdub_kernels::conv::{self, Filter, Problem};
//!
//! // One signal of four samples, with one channel in and out, and a kernel of two taps.
//! let problem = Problem::new(1, [1, 1], 1, &[Window::new(4, 2)])?;
//! let mut differences = [0.0f32; 3];
//! let (signal, filter) = ([1.0, 4.0, 9.0, 16.0], Filter::new(&[-1.0, 1.0]));
//! conv::forward(&problem, &signal, &filter, Epilogue::default(), &mut differences)?;
//! assert_eq!(differences, [3.0, 5.0, 7.0]);
//! # Ok::<(), overdub_kernels::Error>(())
//! ```

mod algorithm;
mod cost;
mod depthwise;
mod dots;
mod filter;
mod implicit;
mod implicit_weights;
pub mod integer;
mod mirror;
mod patch;
mod problem;
mod route;
pub mod separable;
mod stem;
mod stencil;
mod tiled;
pub mod tuning;

use std::sync::Arc;

pub use algorithm::Algorithm;
pub use filter::Filter;
pub use problem::{Pass, Problem};

use crate::gemm::{Output, matmul, multiply_packed};
use crate::number::precompiled;
use crate::subnormal::without_subnormals;
use crate::{Buffer, Epilogue, Float, Result};

precompiled!(
    /// Convolves `input` with `filter`, and applies the epilogue to the sums.
    pub fn forward<T: Float>(
        problem: &Problem,
        input: &[T],
        filter: &Filter<'_, T>,
        epilogue: Epilogue<'_, T>,
        output: &mut [T],
    ) -> Result<Algorithm> {
        problem.check(input.len(), filter.weights().len(), output.len())?;
        epilogue.check(problem.out_channels, output.len())?;
        let mut flushed = Buffer::default();
        let input = without_subnormals(input, &mut flushed)?;
        Job::new(problem, Pass::Forward, input, filter, epilogue).run(output)
    }
);

precompiled!(
    /// Writes the gradient at the input, given the gradient at the output. This is also the
    /// transposed convolution of `output_grad`.
    pub fn input_gradient<T: Float>(
        problem: &Problem,
        output_grad: &[T],
        filter: &Filter<'_, T>,
        input_grad: &mut [T],
    ) -> Result<Algorithm> {
        problem.check(input_grad.len(), filter.weights().len(), output_grad.len())?;
        let mut flushed = Buffer::default();
        let output_grad = without_subnormals(output_grad, &mut flushed)?;
        Job::new(problem, Pass::InputGradient, output_grad, filter, Epilogue::default())
            .run(input_grad)
    }
);

precompiled!(
    /// Writes the gradient at the weights, summed over the batch.
    pub fn weight_gradient<T: Float>(
        problem: &Problem,
        input: &[T],
        output_grad: &[T],
        weight_grad: &mut [T],
    ) -> Result<Algorithm> {
        problem.check(input.len(), weight_grad.len(), output_grad.len())?;
        let (mut flushed_input, mut flushed_grad) = Default::default();
        let input = without_subnormals(input, &mut flushed_input)?;
        let output_grad = without_subnormals(output_grad, &mut flushed_grad)?;
        let (mut algorithm, images) =
            (problem.algorithm::<T>(Pass::WeightGradient), [input, output_grad]);
        if input.is_empty() {
            weight_grad.fill(T::ZERO);
            return Ok(algorithm);
        }
        if let Some(tiling) = algorithm.tiling(problem, Pass::WeightGradient) {
            if tiled::weight_gradient(problem, tiling, images, weight_grad)? {
                return Ok(algorithm);
            }
            algorithm = Algorithm::Gemm;
        }
        if algorithm == Algorithm::Pointwise {
            let (x, dy) =
                (problem.input(input).as_matrix(), problem.output(output_grad).as_matrix());
            matmul(&[(x.transposed(), dy)], problem.precision, Epilogue::default(), weight_grad)?;
        } else if let Some(mirror) = algorithm.mirror(problem) {
            mirror::weight_gradient(&mirror, images, weight_grad)?;
        } else {
            implicit_weights::weight_gradient(problem, algorithm, images, weight_grad)?;
        }
        Ok(algorithm)
    }
);

/// A forward pass or an input gradient. Both apply the weights to a source image to produce a
/// destination image.
#[derive(Clone, Copy)]
struct Job<'a, T> {
    problem: &'a Problem,
    pass: Pass,
    algorithm: Algorithm,
    source: &'a [T],
    filter: &'a Filter<'a, T>,
    epilogue: Epilogue<'a, T>,
}

impl<'a, T: Float> Job<'a, T> {
    fn new(
        problem: &'a Problem,
        pass: Pass,
        source: &'a [T],
        filter: &'a Filter<'a, T>,
        epilogue: Epilogue<'a, T>,
    ) -> Self {
        let algorithm = problem.algorithm_for(pass, filter);
        Self { problem, pass, algorithm, source, filter, epilogue }
    }

    fn run(self, destination: &mut [T]) -> Result<Algorithm> {
        match (self.algorithm.tiling(self.problem, self.pass), self.algorithm, self.pass) {
            _ if destination.is_empty() => {}
            (Some(tiling), ..) => {
                if !tiled::convolve(&self, tiling, destination)? {
                    return Self { algorithm: Algorithm::Gemm, ..self }.run(destination);
                }
            }
            (_, Algorithm::Pointwise, _) => self.pointwise(destination)?,
            (_, Algorithm::Depthwise, _) => depthwise::convolve(&self, destination)?,
            (_, Algorithm::Dots, Pass::Forward) => dots::forward(&self, destination)?,
            (_, Algorithm::Stem, Pass::InputGradient) => stem::input_gradient(&self, destination)?,
            (_, algorithm, pass) => match algorithm.mirror(self.problem) {
                Some(mirror) if pass == Pass::Forward => {
                    mirror::forward(&self, &mirror, destination)?
                }
                _ => implicit::convolve(&self, destination)?,
            },
        }
        Ok(self.algorithm)
    }

    fn pointwise(&self, destination: &mut [T]) -> Result<()> {
        let (pixels, weights) =
            (self.images().as_matrix(), self.problem.tap(self.filter.weights(), 0, 0));
        let weights = if self.pass == Pass::Forward { weights } else { weights.transposed() };
        let precision = self.problem.precision.for_rows(pixels.rows);
        if !self.filter.is_kept() {
            return matmul(&[(pixels, weights)], precision, self.epilogue, destination);
        }
        let (packing, packed) = self.filter.as_packed_matrix(self.problem, self.pass, precision)?;
        multiply_packed(pixels, packing.view(&packed), self.output(destination))
    }

    /// Views `destination` as a matrix with one row for each pixel, and attaches the epilogue.
    fn output<'b>(&'b self, destination: &'b mut [T]) -> Output<'b, T> {
        let channels = self.problem.groups * self.problem.group_channels(self.pass)[1];
        Output::with_epilogue(destination, channels, &self.epilogue)
    }

    fn images(&self) -> patch::Images<'a, T> {
        match self.pass {
            Pass::InputGradient => self.problem.output(self.source),
            _ => self.problem.input(self.source),
        }
    }

    /// Returns the weights packed for this job's algorithm, from the filter's cache or else from
    /// `pack`.
    fn packed(&self, pack: impl FnOnce() -> Result<Buffer<T>>) -> Result<Arc<Buffer<T>>> {
        let Self { problem, pass, algorithm, .. } = *self;
        let precision = problem.precision_of::<T>(pass, algorithm);
        self.filter.packed(filter::Form::new(problem, pass, algorithm, precision), pack)
    }
}
