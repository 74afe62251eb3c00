"""The functions of neural networks."""

from collections.abc import Callable
from functools import partial

import torch
from cases import any_, case, positive, tied
from torch import Tensor
from torch.nn import functional as f
from torch.nn.attention import SDPBackend, sdpa_kernel


def convolution_and_pooling() -> None:
    case("conv1d", lambda x, w: f.conv1d(x, w, None, 3, 2, 2), any_(2, 3, 11), any_(4, 3, 3))
    case(
        "conv2d",
        lambda x, w, b: f.conv2d(x, w, b, 1, 1),
        any_(2, 3, 5, 4),
        any_(4, 3, 3, 3),
        any_(4),
    )
    x, w = any_(2, 4, 7, 6), any_(6, 2, 3, 2)
    case("conv2d_grouped", lambda x, w: f.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2), x, w)
    x, w = any_(1, 3, 6, 6), any_(3, 1, 3, 3)
    case("conv2d_depthwise", lambda x, w: f.conv2d(x, w, None, 2, 1, 1, 3), x, w)
    x, w = any_(1, 2, 4, 5), any_(3, 2, 2, 3)
    case("conv2d_uneven_flipped", lambda x, w: f.conv2d(f.pad(x, (2, 0, 0, 1)), w.flip(2, 3)), x, w)
    case(
        "conv3d", lambda x, w: f.conv3d(x, w, None, 2, 1), any_(1, 2, 4, 3, 5), any_(3, 2, 2, 3, 2)
    )
    x, w = any_(2, 4, 3, 4), any_(4, 3, 3, 2)
    case(
        "conv_transpose", lambda x, w: f.conv_transpose2d(x, w, None, (2, 3), 1, (1, 2), 2, 2), x, w
    )
    case("max_pool1d", lambda x: f.max_pool1d(x, 3, 2, 1, 2), any_(2, 3, 10))
    case("max_pool2d", lambda x: f.max_pool2d(x, 3, 2, 1, ceil_mode=True), tied(2, 5, 6, 7))
    case("max_pool3d", lambda x: f.max_pool3d(x, (2, 1, 2)), tied(1, 2, 4, 3, 5))
    case("avg_pool1d", lambda x: f.avg_pool1d(x, 3), any_(2, 3, 10))
    case("avg_pool2d", lambda x: f.avg_pool2d(x, 3, 2, 1, True), any_(2, 5, 6, 7))
    case("avg_pool3d", lambda x: f.avg_pool3d(x, 3, 2, 1, True, False), any_(1, 2, 4, 3, 6))


def activations() -> None:
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "sigmoid": torch.sigmoid,
        "log_sigmoid": f.logsigmoid,
        "softplus": f.softplus,
        "softsign": f.softsign,
        "silu": f.silu,
        "mish": f.mish,
        "lisht": lambda x: x * x.tanh(),
        "gelu": f.gelu,
        "gelu_tanh": partial(f.gelu, approximate="tanh"),
        "leaky_relu": partial(f.leaky_relu, negative_slope=0.25),
        "elu": partial(f.elu, alpha=1.5),
        "celu": partial(f.celu, alpha=0.5),
        "selu": f.selu,
        "threshold_relu": partial(f.threshold, threshold=1.0, value=0.0),
        "hard_tanh": partial(f.hardtanh, min_val=-1.0, max_val=2.0),
        "relu6": f.relu6,
        # PyTorch's own gradient has a sixth that was rounded to f32.
        "hard_sigmoid": lambda x: f.relu6(x + 3) / 6,
        "hard_swish": f.hardswish,
        "hard_shrink": partial(f.hardshrink, lambd=1.0),
        "soft_shrink": partial(f.softshrink, lambd=1.0),
        "tanh_shrink": f.tanhshrink,
    }
    # At a kink there is no second derivative, and PyTorch's mixes the two sides.
    for name, function in functions.items():
        case(name, function, any_(30) * 2)
        case(f"{name}@kinks", function, torch.arange(-7, 8).double(), twice=False)
    case("glu", lambda x: f.glu(x, 1), any_(2, 4, 3))
    case("prelu", f.prelu, any_(2, 3, 4), any_(3))
    case("prelu@kinks", f.prelu, tied(2, 3, 4), any_(3), twice=False)


def padding_and_patches() -> None:
    for mode in ["reflect", "replicate", "circular"]:
        case(f"pad_{mode}", partial(f.pad, pad=(3, 1, 0, 2), mode=mode), any_(1, 2, 3, 4))
    case("pad_constant", partial(f.pad, pad=(3, 1, 0, 2), value=1.5), any_(2, 3, 4))
    case("unfold", lambda x: f.unfold(x, (2, 3), (2, 1), 1, 2), any_(2, 2, 5, 6))
    case("fold", lambda x: f.fold(x, (5, 6), (2, 3), (2, 1), 1, 2), any_(2, 12, 9))
    case("pixel_shuffle", lambda x: f.pixel_shuffle(x, 2), any_(2, 8, 2, 3))
    case("pixel_unshuffle", lambda x: f.pixel_unshuffle(x, 2), any_(2, 2, 4, 6))


def resampling() -> None:
    case("lp_pool", lambda x: f.lp_pool2d(x, 3, 2, 1), positive(1, 2, 4, 3))
    case("lp_pool_ceil", lambda x: f.lp_pool1d(x, 2, 3, 2, True), any_(1, 2, 6))
    sizes = {"1d": ((7,), (9,)), "2d": ((5, 7), (3, 4)), "3d": ((4, 2, 6), (2, 1, 3))}
    for name, (old, new) in sizes.items():
        for kind, draw in [("avg", any_), ("max", tied)]:
            pool = partial(getattr(f, f"adaptive_{kind}_pool{name}"), output_size=new)
            case(f"adaptive_{kind}_pool{name}", pool, draw(1, 2, *old))
    case("global_avg_pool", lambda x: x.mean((2, 3)), any_(2, 3, 2, 4))
    case("global_max_pool", lambda x: f.adaptive_max_pool2d(x, 1).flatten(1), tied(2, 3, 2, 4))
    case("resize_nearest", lambda x: f.interpolate(x, (7, 3)), any_(1, 2, 3, 5))
    case("enlarge", lambda x: f.interpolate(x, (6, 15)), any_(2, 3, 3, 5))
    case("resize_linear1d", lambda x: f.interpolate(x, 7, mode="linear"), any_(1, 2, 3))
    case("resize_linear3d", lambda x: f.interpolate(x, 3, mode="trilinear"), any_(1, 1, 2, 3, 5))
    for aligned in (False, True):
        suffix = "_aligned" * aligned
        for mode in ["bilinear", "bicubic"]:
            resize = partial(f.interpolate, size=(7, 3), mode=mode, align_corners=aligned)
            case(f"resize_{mode}{suffix}", resize, any_(1, 2, 3, 5))

        def every_way(x: Tensor, grid: Tensor, aligned: bool = aligned) -> Tensor:
            modes = ["nearest", "bilinear", "bicubic"][: 7 - x.dim()]
            edges = ["zeros", "border", "reflection"]
            return torch.stack(
                [f.grid_sample(x, grid, m, e, aligned) for m in modes for e in edges]
            )

        case(f"grid_sample2d{suffix}", every_way, any_(2, 2, 3, 4), any_(2, 3, 5, 2), twice=False)
        x, grid = any_(1, 2, 2, 3, 4), any_(1, 2, 2, 3, 3)
        case(f"grid_sample3d{suffix}", every_way, x, grid, twice=False)


def norms() -> None:
    case(
        "layer_norm",
        lambda x, w, b: f.layer_norm(x, (3, 4), w, b, 0.01),
        any_(2, 3, 4),
        any_(3, 4),
        any_(3, 4),
    )
    case("rms_norm", lambda x, w: f.rms_norm(x, (5,), w, 0.01), any_(2, 3, 5), any_(5))
    case(
        "group_norm",
        lambda x, w, b: f.group_norm(x, 2, w, b, 0.01),
        any_(2, 4, 3, 2),
        any_(4),
        any_(4),
    )
    case("instance_norm", f.instance_norm, any_(2, 3, 5))


def attention() -> None:
    attend = f.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.MATH):
        case("attention", partial(attend, scale=0.25), any_(2, 3, 4), any_(1, 5, 4), any_(2, 5, 2))
        mask = tied(3, 5) > 0
        mask[1] = False
        case("attention_masked", attend, any_(2, 3, 4), any_(2, 5, 4), any_(2, 5, 2), mask)
        # These span several blocks of queries.
        case(
            "attention_causal",
            partial(attend, is_causal=True),
            *(any_(n, 2) for n in (140, 150, 150)),
        )
        future = torch.full((135, 138), -torch.inf).double().triu(4)
        inputs = [any_(n, 1) for n in (135, 138, 138)]
        case(
            "attention_cached",
            lambda q, k, v, bias: attend(q, k, v, bias + future),
            *inputs,
            any_(138),
        )
        case("attention_biased", attend, any_(130, 2), any_(3, 2), any_(3, 1), any_(130, 3))


def record() -> None:
    convolution_and_pooling()
    activations()
    padding_and_patches()
    resampling()
    norms()
    attention()
