//! Convolution, pooling and batch norm, whose kernels take images channels-last.
//!
//! Results stay channels-last, and element-wise ops keep that, so a network converts only its input.

use overdub_kernels::conv::{self, Filter, Pass, separable};
use overdub_kernels::norm::{self, Norm};
use overdub_kernels::{Epilogue, Float, pool};

use super::memory::{Dense, Unwritten, dense, row_major};
use super::packed::{Purpose, kept};
use super::products::with_terms;
use crate::backend::Task;
use crate::layout::Dims;
use crate::op::*;
use crate::tuning::{is_supervised, supervise};
use crate::{DType, Result, Tensor};

pub(super) fn channels_last(rank: usize) -> Dims {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// Returns the storage order of convolution weights: the kernel's spatial axes, then the input
/// channels, then the output channels.
pub(super) fn weight_order(rank: usize) -> Dims {
    (2..rank).chain([1, 0]).collect()
}

pub(super) fn image<T: Float>(x: &Tensor) -> Result<Dense<'_, T>> {
    dense(x, &channels_last(x.rank()))
}

fn vector<T: Float>(x: &Tensor) -> Result<Dense<'_, T>> {
    dense(x, &[0])
}

pub(super) fn convolution<T: Float>(op: &Convolution, task: &mut Task<'_>) -> Result<Outputs> {
    with_epilogue::<T>(op, Epilogue::default(), task)
}

/// Runs one pass of a convolution on the first two inputs. Only the forward pass has an epilogue.
pub(super) fn with_epilogue<T: Float>(
    op: &Convolution,
    epilogue: Epilogue<'_, T>,
    task: &mut Task<'_>,
) -> Result<Outputs> {
    let (inputs, rank) = (task.inputs(), op.input.len());
    let (pass, order) = match op.pass {
        ConvPass::Forward => (Pass::Forward, channels_last(rank)),
        ConvPass::InputGrad => (Pass::InputGradient, channels_last(rank)),
        ConvPass::WeightGrad => (Pass::WeightGradient, weight_order(rank)),
    };
    let (first, mut result) = (image::<T>(inputs[0])?, Unwritten::new(task, 0, &order)?);
    let out = result.elements();
    supervise(op.problem()?.0, pass, inputs[0].dtype(), |problem| match pass {
        Pass::WeightGradient => {
            Ok(conv::weight_gradient(problem, &first, &image(inputs[1])?, out)?)
        }
        _ => with_filter(inputs[1], op.pass, |filter| match pass {
            Pass::Forward => Ok(conv::forward(problem, &first, filter, epilogue, out)?),
            _ => Ok(conv::input_gradient(problem, &first, filter, out)?),
        }),
    })?;
    Ok(result.finish().into())
}

/// Runs the layers as one kernel, unless that doesn't take them or their convolutions are being tuned.
pub(super) fn separable(op: &Separable, task: &mut Task<'_>) -> Result<Option<Outputs>> {
    type Kernel<'a> = &'a mut dyn FnMut(Option<separable::Layer<'_>>) -> Result<()>;
    fn with_layer(layer: Option<(&Fused, &[&Tensor])>, kernel: Kernel<'_>) -> Result<()> {
        let Some((op, inputs)) = layer else { return kernel(None) };
        let problem = &op.convolution().expect("the layers have been checked").problem()?.0;
        with_terms(op, inputs, |epilogue| {
            with_filter(inputs[0], ConvPass::Forward, |filter| {
                kernel(Some(separable::Layer { problem, filter, epilogue }))
            })
        })
    }

    let (x, layers) = (task.inputs()[0], op.split(task.inputs())?);
    let mut problems = [None, None, None];
    for (index, (problem, layer)) in problems.iter_mut().zip(layers).enumerate() {
        let Some((op, inputs)) = layer else { continue };
        let has_residual = op.epilogue().terms(inputs)[1].is_some();
        let Some(convolution) = op.convolution().filter(|_| index == 2 || !has_residual) else {
            return Ok(None);
        };
        *problem = Some(convolution.problem()?.0);
    }
    if x.dtype() != DType::F32
        || !separable::accepts(problems.each_ref().map(Option::as_ref))
        || is_supervised()
    {
        return Ok(None);
    }
    let (x, mut result) = (image::<f32>(x)?, Unwritten::new(task, 0, &channels_last(x.rank()))?);
    with_layer(layers[0], &mut |expand| {
        with_layer(layers[1], &mut |depthwise| {
            with_layer(layers[2], &mut |project| {
                Ok(separable::forward(&x, [expand, depthwise, project], result.elements())?)
            })
        })
    })?;
    Ok(Some(result.finish().into()))
}

fn with_filter<T: Float, R>(
    weights: &Tensor,
    pass: ConvPass,
    kernel: impl FnOnce(&Filter<'_, T>) -> Result<R>,
) -> Result<R> {
    let elements = || dense::<T>(weights, &weight_order(weights.rank()));
    match kept(weights, Purpose::Convolution(pass), || {
        Ok(Filter::<'static, T>::kept(&elements()?)?)
    })? {
        Some(filter) => kernel(&filter),
        None => kernel(&Filter::new(&elements()?)),
    }
}

pub(super) fn pooling<T: Float>(op: &Pooling, task: &mut Task<'_>) -> Result<Outputs> {
    let x = task.inputs()[0];
    let (mut shape, mut order) = (Dims::from(x.shape()), channels_last(x.rank()));
    // Channels-first images are pooled without reordering, by treating each channel as an image.
    if x.layout().is_row_major() && !x.layout().is_dense(order.iter().copied()) {
        (shape[0], shape[1], order) = (shape[0] * shape[1], 1, row_major(x.rank()));
    }
    let (problem, x) = (&op.options.problem(&shape)?.0, dense::<T>(x, &order)?);
    Unwritten::new(task, 0, &order)?.write(|y| match op.kind {
        PoolKind::Max => pool::max(problem, &x, y),
        PoolKind::Average => pool::average(problem, op.options.divisor, &x, y),
    })
}

pub(super) fn pooling_grad<T: Float>(op: &PoolingGrad, task: &mut Task<'_>) -> Result<Outputs> {
    let ([x, dy], options) = (exactly(task.inputs())?, &op.pooling.options);
    let (problem, dy) = (&options.problem(x.shape())?.0, image::<T>(dy)?);
    let dx = Unwritten::new(task, 0, &channels_last(x.rank()))?;
    match op.pooling.kind {
        PoolKind::Max => {
            image(x).and_then(|x| dx.write(|dx| pool::max_gradient(problem, &x, &dy, dx)))
        }
        PoolKind::Average => {
            dx.write(|dx| pool::average_gradient(problem, options.divisor, &dy, dx))
        }
    }
}

/// Calls `kernel` with the norm that these four tensors describe.
fn with_norm<T: Float, R>(
    op: Normalize,
    parameters: &[&Tensor],
    kernel: impl FnOnce(&Norm<'_, T>) -> Result<R>,
) -> Result<R> {
    let [mean, variance, weight, bias] = exactly(parameters)?.map(vector::<T>);
    kernel(&Norm::new([&mean?, &variance?, &weight?, &bias?], op.epsilon)?.relu(op.has_relu()))
}

/// The results of batch norm or of its gradient: an image, and two values for each channel.
fn image_and_vectors(task: &mut Task<'_>) -> Result<[Unwritten; 3]> {
    let image = Unwritten::new(task, 0, &channels_last(task.inputs()[0].rank()))?;
    Ok([image, Unwritten::new(task, 1, &[0])?, Unwritten::new(task, 2, &[0])?])
}

pub(super) fn normalize<T: Float>(op: &Normalize, task: &mut Task<'_>) -> Result<Outputs> {
    let inputs = task.inputs();
    let (x, y) =
        (image::<T>(inputs[0])?, Unwritten::new(task, 0, &channels_last(inputs[0].rank()))?);
    with_norm(*op, &inputs[1..], |norm| y.write(|y| norm::normalize(norm, &x, y)))
}

pub(super) fn batch_norm<T: Float>(op: &BatchNorm, task: &mut Task<'_>) -> Result<Outputs> {
    let [x, weight, bias] = exactly(task.inputs())?;
    let (x, [mut y, mut mean, mut variance]) = (image::<T>(x)?, image_and_vectors(task)?);
    norm::statistics(&x, mean.elements(), variance.elements())?;
    let (mean, variance) = (mean.finish(), variance.finish());
    let parameters = [&mean, &variance, weight, bias];
    with_norm(op.normalize, &parameters, |norm| Ok(norm::normalize(norm, &x, y.elements())?))?;
    Ok([y.finish(), mean, variance].into())
}

pub(super) fn batch_norm_grad<T: Float>(
    op: &BatchNormGrad,
    task: &mut Task<'_>,
) -> Result<Outputs> {
    let inputs = task.inputs();
    let (x, dy, mut results) =
        (image::<T>(inputs[0])?, image(inputs[5])?, image_and_vectors(task)?);
    with_norm(op.normalize, &inputs[1..5], |norm| {
        Ok(norm::gradient(norm, &x, &dy, results.each_mut().map(Unwritten::elements))?)
    })?;
    Ok(results.map(Unwritten::finish).into())
}

fn two_vectors(task: &mut Task<'_>) -> Result<[Unwritten; 2]> {
    Ok([Unwritten::new(task, 0, &[0])?, Unwritten::new(task, 1, &[0])?])
}

pub(super) fn batch_moments<T: Float>(_: &BatchMoments, task: &mut Task<'_>) -> Result<Outputs> {
    let (x, [mut mean, mut variance]) = (image::<T>(task.inputs()[0])?, two_vectors(task)?);
    norm::statistics(&x, mean.elements(), variance.elements())?;
    Ok([mean.finish(), variance.finish()].into())
}

pub(super) fn batch_norm_parameter_grad<T: Float>(
    op: &BatchNormParameterGrad,
    task: &mut Task<'_>,
) -> Result<Outputs> {
    let inputs = task.inputs();
    let (x, dy, mut results) = (image::<T>(inputs[0])?, image(inputs[5])?, two_vectors(task)?);
    with_norm(op.0, &inputs[1..5], |norm| {
        Ok(norm::parameter_gradients(norm, &x, &dy, results.each_mut().map(Unwritten::elements))?)
    })?;
    Ok(results.map(Unwritten::finish).into())
}

pub(super) fn batch_norm_input_grad<T: Float>(
    op: &BatchNormInputGrad,
    task: &mut Task<'_>,
) -> Result<Outputs> {
    let inputs = task.inputs();
    let (x, dy) = (image::<T>(inputs[0])?, image(inputs[5])?);
    let (slope, level) = (vector(inputs[6])?, vector(inputs[7])?);
    let dx = Unwritten::new(task, 0, &channels_last(inputs[0].rank()))?;
    with_norm(op.0, &inputs[1..5], |norm| {
        dx.write(|dx| norm::input_gradient(norm, &x, &dy, [&slope, &level], dx))
    })
}
