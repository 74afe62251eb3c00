//! An unstrided convolution with few output channels, as the transpose of one with few inputs.
//!
//! With the kernel reversed and the channels swapped, the forward pass is the input gradient of a
//! convolution from the output back to the input. So the [`stem`](super::stem) method fills the
//! vectors with taps, and the weight gradient is vectorised along the many input channels.

use super::{Algorithm, Filter, Job, Pass, Problem, implicit_weights, stem};
use crate::gemm::Matrix;
use crate::threads::{self, GRAIN, split};
use crate::window::Axis;
use crate::{Buffer, Float, Result};

/// Returns the convolution from the output back to the input, or `None` if a stride or wide padding
/// rules it out.
pub(super) fn of(problem: &Problem) -> Option<Problem> {
    let mut mirror = problem.clone();
    (mirror.in_channels, mirror.out_channels) = (problem.out_channels, problem.in_channels);
    for axis in &mut mirror.axes {
        let reach = (axis.size - 1) * axis.dilation;
        let (before, after) = (reach.checked_sub(axis.before)?, reach.checked_sub(axis.after)?);
        *axis = Axis { input: axis.output, output: axis.input, before, after, ..*axis };
    }
    problem.axes.iter().all(|axis| axis.stride == 1).then_some(mirror)
}

/// Converts the weights of `problem` to those of its mirror: reverses the taps and swaps the input
/// and output channels.
fn reflect<T: Float>(problem: &Problem, weights: &[T], reflected: &mut [T]) {
    let taps = reflected.chunks_mut(problem.group_out() * problem.in_channels).rev();
    for (tap, to) in taps.enumerate() {
        for group in 0..problem.groups {
            let from: Matrix<'_, T> = problem.tap(weights, group, tap).transposed();
            from.copy_to(&mut to[group * problem.group_in()..], problem.in_channels);
        }
    }
}

pub(super) fn forward<T: Float>(
    job: &Job<'_, T>,
    mirror: &Problem,
    output: &mut [T],
) -> Result<()> {
    let mut weights = Buffer::new(job.filter.weights().len())?;
    reflect(job.problem, job.filter.weights(), &mut weights);
    let filter = &Filter::new(&weights);
    stem::input_gradient(
        &Job { problem: mirror, pass: Pass::InputGradient, filter, ..*job },
        output,
    )?;
    if !job.epilogue.is_identity() {
        let (all, parts) = (output.len() / mirror.in_channels, output.len() / GRAIN);
        let pieces =
            job.output(output).grid(split(all, 1, parts), std::iter::once(0..mirror.in_channels));
        threads::for_each(pieces.into_iter(), |mut piece| piece.output.apply_epilogue());
    }
    Ok(())
}

pub(super) fn weight_gradient<T: Float>(
    mirror: &Problem,
    [input, output_grad]: [&[T]; 2],
    weight_grad: &mut [T],
) -> Result<()> {
    let mut reflected = Buffer::new(weight_grad.len())?;
    implicit_weights::weight_gradient(
        mirror,
        Algorithm::Gemm,
        [output_grad, input],
        &mut reflected,
    )?;
    reflect(mirror, &reflected, weight_grad);
    Ok(())
}
