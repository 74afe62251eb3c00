//! The forward pass of a convolution on 8-bit factors, whose sums are exact.
//!
//! A matrix product is the case of a 1×1 kernel. Each task takes a block of pixels from the input,
//! through the product and all that follows it, to the output, so no sum reaches memory.

mod direct;
mod finish;
mod outliers;
mod source;
mod weights;
mod winograd;

pub use finish::{Destination, Requantization, Step};
pub use weights::Weights;

use super::Problem;
use crate::Result;
use crate::error::{check_len, ensure};
use crate::quantize::{Grid, Values};
use finish::Finisher;
use outliers::Bounds;
use source::Source;
use weights::Form;

/// Convolves an image with packed weights. A sum that doesn't fit an `i32` wraps.
///
/// The image is taken as levels of `grid`, to which any floats are rounded, and a NaN is an error.
/// `weight_zeros` is empty if the weights were packed without any, and otherwise has the level of zero
/// for each output channel.
pub fn forward(
    problem: &Problem,
    (input, grid): (Values<'_>, Grid),
    (weights, weight_zeros): (&Weights, &[i8]),
    destination: Destination<'_>,
) -> Result<()> {
    let [input_shape, _, output_shape] = problem.shapes();
    check_len("the input", input.len(), &input_shape)?;
    let has_zeros = !weight_zeros.is_empty();
    ensure!(weights.suit(problem, has_zeros), "the weights were packed for another problem");
    if has_zeros {
        check_len("the weights' zeros", weight_zeros.len(), &[problem.out_channels])?;
    }
    let bounds = weights.bounded.and_then(|kernels| Bounds::choose(kernels, input, grid));
    let source = Source::new(
        problem,
        input,
        grid,
        bounds.map_or(weights.kernel, |bounds| bounds.kernel).factors,
    );
    let zero = source.padding() - bounds.map_or(0, |bounds| bounds.shift.into());
    let (finisher, output) =
        Finisher::new(destination, &output_shape, weights, weight_zeros, zero)?;
    match weights.form {
        _ if problem.batch == 0 => Ok(()),
        Form::Direct => direct::convolve(problem, &source, (weights, bounds), &finisher, output),
        Form::Winograd => winograd::convolve(problem, &source, weights, &finisher, output),
    }
}
