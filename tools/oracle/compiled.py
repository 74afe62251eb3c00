"""The ops that only compiled graphs and imported models use."""

import torch
from cases import any_, case, positive, tied
from torch import Tensor
from torch.nn import functional as f


def chain(x: Tensor, y: Tensor) -> Tensor:
    product = x * y
    return torch.where(product < x, product.exp(), f.silu(product))


def record() -> None:
    whole = (torch.tensor([7, -7, 7, -7, 0, 2**60 + 1]), torch.tensor([2, 2, -2, -2, 5, 3]))
    case(
        "quotient", lambda a, b: torch.div(a, b, rounding_mode="trunc"), any_(2, 3) * 4, positive(3)
    )
    case("quotient@i64", lambda a, b: torch.div(a, b, rounding_mode="trunc"), *whole)
    case("fmod", torch.fmod, any_(2, 3) * 4, tied(3).abs() + 1.5)
    case("fmod@i64", torch.fmod, *whole)
    case("chain", chain, any_(2, 3), any_(3))
    matrices = (any_(3, 4), any_(4, 5), any_(5), any_(3, 5))
    case("fused_matmul", lambda a, b, bias, rest: f.gelu(a @ b + bias + rest), *matrices)
    images = (any_(2, 3, 4, 4), any_(5, 3, 3, 3), any_(5), any_(2, 5, 4, 4))
    case("fused_conv", lambda x, w, bias, rest: (f.conv2d(x, w, bias, 1, 1) + rest).relu(), *images)
