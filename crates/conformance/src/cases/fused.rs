//! What the graph compiler fuses, and the sizes and layouts at which kernels move whole vectors.

use overdub_core::op::{
    self, AdamStep, BatchNorm, Binary, Cast, ForEach, Fusion, Math, Normalize, Summarize,
};
use overdub_core::ops::{Conv, Pool};
use overdub_core::{Adapt, DType, Result, Tensor, ops, value_and_grad};
use overdub_graph::capture;

use super::{Case, F32, FLOATS, Function, HALVES, MIXED, WIDE, applied, joined, with_relu};
use crate::inputs::Input::{Any, Indices, Positive, Ties};

/// Compiles a function together with its gradients, and returns them all.
fn step(x: &[Tensor], function: Function) -> Result<Tensor> {
    let x = x.to_vec().adapt(|leaf| leaf.tensor().stop_gradient())?;
    let graph = capture(&x, |x| value_and_grad(x, |x| function(x)?.promoted()?.sin()?.sum_all()))?;
    let results = graph.optimized()?.plan().run(&x)?;
    // The loss is much larger than the gradients, and would hide their errors.
    joined(results[1..].iter().filter(|y| y.dtype().is_float()).map(Tensor::promoted))
}

/// Moves the last axis to the channels' place, as convolutions leave it.
fn channels_last(x: &Tensor) -> Result<Tensor> {
    x.permute([0, 3, 1, 2])
}

fn depthwise(x: &[Tensor], options: Conv) -> Result<Tensor> {
    let options = options.groups(x[1].shape()[0]);
    as_channels_last(ops::conv_with_bias(&channels_last(&x[0])?, &x[1], x.get(2), &options))
}

/// Undoes [`channels_last`], so that a row-major gradient at the result is channels-last at the images.
fn as_channels_last(images: Result<Tensor>) -> Result<Tensor> {
    images?.permute([0, 2, 3, 1])
}

/// A depthwise convolution with a bias, a residual and a ReLU, which are one kernel when compiled.
fn depthwise_block(x: &[Tensor]) -> Result<Tensor> {
    let (x, options) =
        (x.to_vec().adapt(|leaf| leaf.tensor().stop_gradient())?, Conv::new().padding(1));
    let graph = capture(&x, |x| {
        let images = channels_last(&x[0])?;
        let y = ops::conv_with_bias(&images, &x[1], Some(&x[2]), &options.groups(x[2].len()));
        (y + &images)?.relu()
    })?;
    Ok(graph.optimized()?.plan().run(&x)?.remove(0))
}

fn pool_both_ways(x: &[Tensor], options: Pool) -> Result<Tensor> {
    let images = channels_last(&x[0])?;
    joined(
        [ops::max_pool(&images, &options), ops::avg_pool(&images, &options)].map(as_channels_last),
    )
}

fn batch_norm(x: &[Tensor], normalize: Normalize) -> Result<Tensor> {
    let inputs = [&channels_last(&x[0])?, &x[1], &x[2]];
    Ok(op::apply(&BatchNorm::new(normalize), &inputs)?[0].clone())
}

fn residual_block(x: &[Tensor]) -> Result<Tensor> {
    (batch_norm(x, Normalize::new(1e-5))? + channels_last(&x[3])?)?.relu()
}

/// Adds a branch to a stream of `f32` and normalises the sum, as mixed precision does.
fn add_and_norm(x: &[Tensor]) -> Result<Tensor> {
    let stream = (x[0].promoted()? + x[1].promoted()?)?;
    let normalized = ops::layer_norm(&stream, &x[2].promoted()?, Some(&x[3].promoted()?), 1e-5)?;
    normalized.cast(x[0].dtype())?.promoted()? + stream.tanh()
}

/// Leaves out each example whose class is 0.
fn cross_entropy(x: &[Tensor]) -> Result<Tensor> {
    ops::cross_entropy(&x[0], &x[1].ne(0)?.select(&x[1], ops::IGNORED_CLASS)?)
}

/// Returns a product, and its hyperbolic tangent.
fn fusion(x: &[Tensor]) -> Result<Tensor> {
    let steps = Fusion::new().then(&Binary::Mul, &[0, 1]).then(&Math::Tanh, &[2]);
    applied(&steps.returning(&[2, 3]), x)
}

/// Cuts a vector into members that are empty, shorter than a vector, and longer than a chunk.
fn members(x: &Tensor) -> Result<Vec<Tensor>> {
    x.split(0, [8, 3, 0, 1, x.shape()[0] - 12])?.iter().map(|part| part * 1).collect()
}

fn many_casts(x: &[Tensor]) -> Result<Tensor> {
    let members = members(&x[0])?;
    applied(&ForEach::new(&Cast::new(DType::F32), members.len()), &members)
}

fn many_updates(x: &[Tensor]) -> Result<Tensor> {
    let count = Tensor::full([], 3, DType::I32)?.to(x[0].device())?;
    let parts = x[..4].iter().map(members).collect::<Result<Vec<_>>>()?;
    let member = |i: usize| parts.iter().map(move |all| all[i].clone());
    let all = (0..5).map(|i| Vec::from_iter(member(i).chain([x[4].clone(), count.clone()])));
    let op = ForEach::new(&AdamStep::new([0.9, 0.999], 1e-8, 0.1), 5);
    applied(&op, &op.arrange(&Vec::from_iter(all)))
}

#[rustfmt::skip]
pub(super) const CASES: &[Case] = cases! {
    "vectors with a tail": FLOATS, [Any(&[2053]), Any(&[2053])], |x| (&x[0] * &x[1])?.tanh();
    "vectors that start anywhere": MIXED, [Any(&[2064])], |x| joined([1, 2, 4, 8].map(|start| x[0].slice(0, start..start + 2048)? + x[0].slice(0, ..2048)));
    "vectors along rows": MIXED, [Any(&[43, 48]), Any(&[48]), Any(&[43, 1])], |x| &x[0] * &x[1] + &x[2];
    "vectors of masks": MIXED, [Any(&[2048]), Any(&[2048])], |x| x[0].lt(&x[1])?.select(&x[0], &x[1]);
    "vectors that change type": HALVES, [Any(&[2048])], |x| (x[0].promoted()? * 3)?.cast(x[0].dtype());
    "sums of vectors": MIXED, [Any(&[67, 72])], |x| joined([x[0].sum(0), x[0].sum(1)]);
    "a fusion with two results": FLOATS, [Any(&[5, 7]), Any(&[7])], fusion;
    "a fused bias and activation": MIXED, [Any(&[45, 48]), Any(&[48])], |x| step(x, |x| (&x[0] + &x[1])?.gelu_tanh());
    "a fused reduction": WIDE, [Any(&[45, 47]), Any(&[45, 1])], |x| step(x, |x| (&x[0] - &x[1])?.tanh()?.square()?.max(1));
    "batch_norm with its channels last": MIXED, [Any(&[3, 5, 7, 24]), Any(&[24]), Any(&[24])], |x| batch_norm(x, with_relu(Normalize::new(1e-5)));
    "a fused residual block": F32, [Any(&[3, 5, 7, 24]), Any(&[24]), Any(&[24]), Any(&[3, 5, 7, 24])], |x| step(x, residual_block);
    "layer_norm of vectors": MIXED, [Any(&[9, 264]), Any(&[264]), Any(&[264])], |x| ops::layer_norm(&x[0], &x[1], Some(&x[2]), 1e-5);
    "a fused sum and layer_norm": MIXED, [Any(&[21, 104]), Any(&[21, 104]), Any(&[104]), Any(&[104])], |x| step(x, add_and_norm);
    "pooling of channels-last images": MIXED, [Ties(&[3, 9, 8, 24])], |x| pool_both_ways(x, Pool::new(3).stride(2).padding(1));
    "wide pooling of channels-last images": F32, [Any(&[1, 15, 14, 12])], |x| pool_both_ways(x, Pool::new([12, 11]).stride([2, 3]).padding(2).ceil_mode(true));
    "a depthwise conv of channels-last images": MIXED, [Any(&[2, 9, 11, 24]), Any(&[24, 1, 5, 5]), Any(&[24])], |x| depthwise(x, Conv::new().stride(2).padding(2));
    "a depthwise block": F32, [Any(&[2, 7, 9, 12]), Any(&[12, 1, 3, 3]), Any(&[12])], depthwise_block;
    "an uneven depthwise conv": WIDE, [Any(&[3, 8, 14, 12]), Any(&[12, 1, 2, 3])], |x| depthwise(x, Conv::new().stride([2, 3]).dilation([3, 2]).uneven_padding([0, 4], [2, 1]));
    "a batch norm with weights of f32": HALVES, [Any(&[3, 5, 7, 16]), Any(&[16]), Any(&[16])], |x| batch_norm(&[x[0].clone(), x[1].promoted()?, x[2].promoted()?], with_relu(Normalize::new(1e-5)));
    "norms of long rows": F32, [Any(&[2, 40_001]), Any(&[40_001])], |x| joined([ops::rms_norm(&x[0], &x[1], 1e-5), x[0].log_softmax(1)]);
    "cross_entropy over a vocabulary": MIXED, [Any(&[5, 4104]), Indices(&[5], 4104)], cross_entropy;
    "cross_entropy of pixels, some ignored": F32, [Any(&[2, 4, 5, 6]), Indices(&[2, 5, 6], 4)], cross_entropy;
    "a fused cross_entropy": MIXED, [Any(&[9, 1001]), Indices(&[9], 3)], |x| step(x, |x| cross_entropy(&[x[0].promoted()?, x[1].clone()]));
    "many casts at once": HALVES, [Any(&[9001])], many_casts;
    "many updates at once": F32, [Any(&[4200]), Any(&[4200]), Positive(&[4200]), Any(&[4200]), Positive(&[])], many_updates;
    "many sums at once": FLOATS, [Any(&[9001])], |x| joined([Summarize::Sums, Summarize::Squares].map(|op| applied(&op, &members(&x[0].stop_gradient()?)?)));
};
