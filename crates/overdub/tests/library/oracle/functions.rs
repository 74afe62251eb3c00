//! The functions of neural networks.

use overdub::ops::{self, Attend, Conv, Outside, Padding, Pool, Resize};
use overdub::prelude::*;

use super::*;

#[rustfmt::skip]
pub(super) const CASES: &[(&str, Function)] = &[
    ("conv1d", |x| ops::conv(&x[0], &x[1], &Conv::new().stride(3).padding(2).dilation(2))),
    ("conv2d", |x| ops::conv_with_bias(&x[0], &x[1], Some(&x[2]), &Conv::new().padding(1))),
    ("conv2d_grouped", |x| ops::conv(&x[0], &x[1], &Conv::new().stride([2, 1]).padding([1, 2]).dilation([1, 2]).groups(2))),
    ("conv2d_depthwise", |x| ops::conv(&x[0], &x[1], &Conv::new().stride(2).padding(1).groups(3))),
    ("conv2d_uneven_flipped", |x| ops::conv(&x[0], &x[1], &Conv::new().uneven_padding([0, 2], [1, 0]).flip(true))),
    ("conv3d", |x| ops::conv(&x[0], &x[1], &Conv::new().stride(2).padding(1))),
    ("conv_transpose", |x| ops::conv_transpose(&x[0], &x[1], &Conv::new().stride([2, 3]).padding(1).groups(2).dilation(2), [1, 2])),
    ("max_pool1d", |x| ops::max_pool(&x[0], &Pool::new([3]).stride(2).padding(1).dilation(2))),
    ("max_pool2d", |x| ops::max_pool(&x[0], &Pool::new(3).stride(2).padding(1).ceil_mode(true))),
    ("max_pool3d", |x| ops::max_pool(&x[0], &Pool::new([2, 1, 2]))),
    ("avg_pool1d", |x| ops::avg_pool(&x[0], &Pool::new([3]))),
    ("avg_pool2d", |x| ops::avg_pool(&x[0], &Pool::new(3).stride(2).padding(1).ceil_mode(true))),
    ("avg_pool3d", |x| ops::avg_pool(&x[0], &Pool::new(3).stride(2).padding(1).ceil_mode(true).count_padding(false))),
    ("sigmoid", |x| x[0].sigmoid()),
    ("log_sigmoid", |x| x[0].log_sigmoid()),
    ("softplus", |x| x[0].softplus()),
    ("softsign", |x| x[0].softsign()),
    ("silu", |x| x[0].silu()),
    ("mish", |x| x[0].mish()),
    ("lisht", |x| x[0].lisht()),
    ("gelu", |x| x[0].gelu()),
    ("gelu_tanh", |x| x[0].gelu_tanh()),
    ("selu", |x| x[0].selu()),
    ("relu6", |x| x[0].relu6()),
    ("hard_sigmoid", |x| x[0].hard_sigmoid()),
    ("hard_swish", |x| x[0].hard_swish()),
    ("tanh_shrink", |x| x[0].tanh_shrink()),
    ("leaky_relu", |x| x[0].leaky_relu(0.25)),
    ("elu", |x| x[0].elu(1.5)),
    ("celu", |x| x[0].celu(0.5)),
    ("threshold_relu", |x| x[0].threshold_relu(1.0)),
    ("hard_tanh", |x| x[0].hard_tanh(-1.0, 2.0)),
    ("hard_shrink", |x| x[0].hard_shrink(1.0)),
    ("soft_shrink", |x| x[0].soft_shrink(1.0)),
    ("glu", |x| x[0].glu(1)),
    ("prelu", |x| x[0].prelu(&x[1])),
    ("pad_reflect", |x| ops::pad(&x[0], [[0, 2], [3, 1]], Padding::Reflect)),
    ("pad_replicate", |x| ops::pad(&x[0], [[0, 2], [3, 1]], Padding::Replicate)),
    ("pad_circular", |x| ops::pad(&x[0], [[0, 2], [3, 1]], Padding::Circular)),
    ("pad_constant", |x| ops::pad(&x[0], [[0, 2], [3, 1]], Padding::Constant(1.5))),
    ("unfold", |x| ops::unfold(&x[0], [2, 3], &Conv::new().dilation([2, 1]).padding(1).stride(2))),
    ("fold", |x| ops::fold(&x[0], [5, 6], [2, 3], &Conv::new().dilation([2, 1]).padding(1).stride(2))),
    ("pixel_shuffle", |x| ops::pixel_shuffle(&x[0], 2)),
    ("pixel_unshuffle", |x| ops::pixel_unshuffle(&x[0], 2)),
    ("lp_pool", |x| ops::lp_pool(&x[0], 3.0, &Pool::new(2).stride(1))),
    ("lp_pool_ceil", |x| ops::lp_pool(&x[0], 2.0, &Pool::new([3]).stride(2).ceil_mode(true))),
    ("adaptive_avg_pool1d", |x| ops::adaptive_avg_pool(&x[0], [9])),
    ("adaptive_avg_pool2d", |x| ops::adaptive_avg_pool(&x[0], [3, 4])),
    ("adaptive_avg_pool3d", |x| ops::adaptive_avg_pool(&x[0], [2, 1, 3])),
    ("adaptive_max_pool1d", |x| ops::adaptive_max_pool(&x[0], [9])),
    ("adaptive_max_pool2d", |x| ops::adaptive_max_pool(&x[0], [3, 4])),
    ("adaptive_max_pool3d", |x| ops::adaptive_max_pool(&x[0], [2, 1, 3])),
    ("global_avg_pool", |x| ops::global_avg_pool(&x[0])),
    ("global_max_pool", |x| ops::global_max_pool(&x[0])),
    ("enlarge", |x| ops::resize(&x[0], [6, 15], Resize::nearest())),
    ("resize_nearest", |x| ops::resize(&x[0], [7, 3], Resize::nearest())),
    ("resize_linear1d", |x| ops::resize(&x[0], [7], Resize::linear())),
    ("resize_linear3d", |x| ops::resize(&x[0], 3, Resize::linear())),
    ("resize_bilinear", |x| ops::resize(&x[0], [7, 3], Resize::linear())),
    ("resize_bicubic", |x| ops::resize(&x[0], [7, 3], Resize::cubic())),
    ("resize_bilinear_aligned", |x| ops::resize(&x[0], [7, 3], Resize::linear().align_corners(true))),
    ("resize_bicubic_aligned", |x| ops::resize(&x[0], [7, 3], Resize::cubic().align_corners(true))),
    ("grid_sample2d grid_sample3d", |x| sample_every_way(x, false)),
    ("grid_sample2d_aligned grid_sample3d_aligned", |x| sample_every_way(x, true)),
    ("layer_norm", |x| ops::layer_norm(&x[0], &x[1], Some(&x[2]), 0.01)),
    ("rms_norm", |x| ops::rms_norm(&x[0], &x[1], 0.01)),
    ("group_norm", |x| ops::group_norm(&x[0], 2, Some([&x[1], &x[2]]), 0.01)),
    ("instance_norm", |x| ops::instance_norm(&x[0], None, 1e-5)),
    ("attention", |x| attend(x, Attend::new().scale(0.25))),
    ("attention_masked attention_biased", |x| attend(x, Attend::new())),
    ("attention_causal", |x| attend(x, Attend::new().causal())),
    ("attention_cached", |x| attend(x, Attend::new().causal_after(3))),
];

fn attend(x: &[Tensor], options: Attend) -> Result<Tensor> {
    ops::attention(&x[0], &x[1], &x[2], x.get(3), &options)
}

fn sample_every_way(x: &[Tensor], aligned: bool) -> Result<Tensor> {
    let mut samples = Vec::new();
    for method in
        [Resize::nearest(), Resize::linear(), Resize::cubic()].into_iter().take(7 - x[0].rank())
    {
        for outside in [Outside::Zeros, Outside::Border, Outside::Reflection] {
            samples.push(ops::grid_sample(&x[0], &x[1], method.align_corners(aligned), outside)?);
        }
    }
    ops::stack(samples, 0)
}
