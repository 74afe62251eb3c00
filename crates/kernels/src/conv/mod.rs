//! Convolution in one to three dimensions, and its two gradients.
//!
//! Images are channels-last. Weights are `[depth, height, width, in_channels / groups,
//! out_channels]`, less any unused axis. As in PyTorch, the kernel is not flipped.
//!
//! ```
//! use overdub_kernels::{Window, conv};
//!
//! // One signal of four samples, with one channel in and out, and a kernel of two taps.
//! let problem = conv::Problem::new(1, [1, 1], 1, &[Window::new(4, 2)])?;
//! let mut differences = [0.0f32; 3];
//! conv::forward(&problem, &[1.0, 4.0, 9.0, 16.0], &[-1.0, 1.0], None, &mut differences)?;
//! assert_eq!(differences, [3.0, 5.0, 7.0]);
//! # Ok::<(), overdub_kernels::Error>(())
//! ```

mod implicit;
mod implicit_weights;
mod patch;
mod problem;

pub use problem::Problem;

use crate::error::check_len;
use crate::number::precompiled;
use crate::{Float, Result};

precompiled!(
    /// Convolves `input` with `weights`, and adds one `bias` for each output channel.
    pub fn forward<T: Float>(
        problem: &Problem,
        input: &[T],
        weights: &[T],
        bias: Option<&[T]>,
        output: &mut [T],
    ) -> Result<()> {
        problem.check(input.len(), weights.len(), output.len())?;
        if let Some(bias) = bias {
            check_len("the bias", bias.len(), &[problem.out_channels])?;
        }
        if output.is_empty() {
            return Ok(());
        }
        implicit::forward(problem, input, weights, bias, output)
    }
);

precompiled!(
    /// The gradient at the input, from the gradient at the output. This is also the transposed
    /// convolution of `output_grad`.
    pub fn input_gradient<T: Float>(
        problem: &Problem,
        output_grad: &[T],
        weights: &[T],
        input_grad: &mut [T],
    ) -> Result<()> {
        problem.check(input_grad.len(), weights.len(), output_grad.len())?;
        if input_grad.is_empty() {
            return Ok(());
        }
        implicit::input_gradient(problem, output_grad, weights, input_grad)
    }
);

precompiled!(
    /// The gradient at the weights, summed over the batch.
    pub fn weight_gradient<T: Float>(
        problem: &Problem,
        input: &[T],
        output_grad: &[T],
        weight_grad: &mut [T],
    ) -> Result<()> {
        problem.check(input.len(), weight_grad.len(), output_grad.len())?;
        if input.is_empty() {
            weight_grad.fill(T::ZERO);
            return Ok(());
        }
        implicit_weights::weight_gradient(problem, input, output_grad, weight_grad)
    }
);
