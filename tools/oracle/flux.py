"""The layers, losses and initialisers of Flux that the other families lack."""

import copy
import warnings
from collections.abc import Callable
from functools import partial

import torch
from cases import FIXTURES, any_, case, positive, tied
from layers import layer, plain
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as f
from training import formula, loss


def weight_norm(name: str, module: nn.Module, axis: int, x: Tensor) -> nn.Module:
    """The case uses the definition, as the second derivative of PyTorch's fused op is wrong."""

    def function(x: Tensor, bias: Tensor, g: Tensor, v: Tensor) -> Tensor:
        weight = g * v / torch.norm_except_dim(v, 2, axis)
        return functional_call(module, {"weight": weight, "bias": bias}, x)

    # Of PyTorch's two forms, this has the names that published checkpoints use.
    with warnings.catch_warnings(action="ignore"):
        normalized = nn.utils.weight_norm(copy.deepcopy(module), dim=axis)
    case(name, function, x, *(any_(*p.shape) for _, p in sorted(normalized.named_parameters())))
    return normalized


def embedding_bag(bags: Tensor, entries: Tensor, weight: Tensor, mode: str) -> Tensor:
    """Bags of one size, and then ragged ones, of which one is empty."""
    ragged = f.embedding_bag(entries, weight, torch.tensor([0, 2, 2, 5]), mode=mode)
    return torch.cat([f.embedding_bag(bags, weight, mode=mode), ragged])


def named_layers() -> None:
    bags, entries = torch.tensor([[1, 4, 1], [3, 0, 2]]), torch.tensor([1, 4, 1, 3, 0, 2])
    for mode in ("mean", "sum", "max"):
        pool = partial(embedding_bag, mode=mode)
        case(f"EmbeddingBag_{mode}", pool, bags, entries, any_(5, 3), twice=False)

    transposed = nn.ConvTranspose1d(2, 3, 3, 2, output_padding=1)
    modules = [
        weight_norm("WeightNorm_linear", nn.Linear(3, 2), 0, any_(4, 3)),
        weight_norm("WeightNorm_conv", nn.Conv1d(2, 3, 3, 2), 2, any_(2, 2, 7)),
        weight_norm("WeightNorm_transposed", transposed, 0, any_(2, 2, 3)),
        nn.EmbeddingBag(5, 3),
    ]
    save_file(nn.Sequential(*modules).float().state_dict(), FIXTURES / "pytorch_flux.safetensors")

    same = nn.Conv2d(2, 3, (4, 3), padding="same", dilation=(1, 2))
    with warnings.catch_warnings(action="ignore"):
        layer("same_padding", same, plain, any_(1, 2, 5, 4))
    # A kernel of 5 overhangs a stride of 2 by 3, of which 1 is cut from the start.
    case(
        "same_padding_transposed",
        lambda x, bias, weight: f.conv_transpose1d(x, weight, bias, 2)[..., 1:-2],
        *(any_(1, 2, 3), any_(1), any_(2, 1, 5)),
    )


def gru_v3(x: Tensor, h: Tensor, bias: Tensor, weight_hh: Tensor, weight_ih: Tensor) -> Tensor:
    """Equations 5 to 8 of "Learning Phrase Representations using RNN Encoder-Decoder"."""
    (w_r, w_z, w), (u_r, u_z, u) = weight_ih.chunk(3), weight_hh.chunk(3)
    (b_r, b_z, b), outputs = bias.chunk(3), []
    for step in x.unbind(1):
        r = (step @ w_r.T + h @ u_r.T + b_r).sigmoid()
        z = (step @ w_z.T + h @ u_z.T + b_z).sigmoid()
        h = z * h + (1 - z) * (step @ w.T + (r * h) @ u.T + b).tanh()
        outputs.append(h)
    return torch.cat([torch.stack(outputs, 1).flatten(), h.flatten()])


def pairwise_fusion(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    first = a.sin()
    second = (first - b).cos()
    return torch.stack([first, second, (second - c).tanh()])


def other_layers() -> None:
    case("Scale", lambda x, bias, weight: x * weight + bias, any_(2, 3, 2), any_(3, 1), any_(3, 1))
    case("Maxout", lambda x: torch.stack([x.sin(), x.cos(), x.tanh()]).amax(0), 2 * any_(3, 4))
    case("PairwiseFusion", pairwise_fusion, any_(3), any_(3), any_(3))
    case("GruV3", gru_v3, any_(2, 3, 2), any_(2, 3), any_(9), any_(9, 3) / 2, any_(9, 2) / 2)
    resizing = nn.Sequential(
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=(2, 3), mode="bilinear"),
        nn.AdaptiveAvgPool2d((5, 4)),
    )
    case("resizing_layers", resizing, any_(1, 4, 2, 2))
    case("AdaptiveMaxPool", nn.AdaptiveMaxPool2d(2), any_(1, 2, 3, 5))


def tversky(p: Tensor, t: Tensor) -> Tensor:
    hits, false_alarms, misses = (x.sum((1, 2)) for x in (p * t, p * (1 - t), (1 - p) * t))
    return 1 - (hits + 1) / (hits + 0.3 * false_alarms + 0.7 * misses + 1)


def contrastive(distance: Tensor, differs: Tensor) -> Tensor:
    return (1 - differs) * distance**2 + differs * (1.25 - distance).relu() ** 2


def losses() -> None:
    def chances() -> Tensor:
        return any_(2, 3, 2).sigmoid().float().double()

    def msle(x: Tensor, target: Tensor, reduction: str) -> Tensor:
        return f.mse_loss(x.log1p(), target.log1p(), reduction=reduction)

    loss("msle", msle, positive(2, 3), positive(2, 3))
    loss("squared_hinge", formula(lambda x, t: (1 - x * t).relu() ** 2), tied(12), any_(12).sign())
    loss("contrastive", formula(contrastive), positive(12), (any_(12) > 0).double())
    loss("tversky", formula(tversky), chances(), chances())


def identities() -> None:
    def scaled(x: Tensor, fill: Callable[[Tensor], Tensor]) -> Tensor:
        return 2 * x * fill(torch.empty_like(x))

    case("identity_weight@matrix", partial(scaled, fill=nn.init.eye_), any_(3, 4))
    case("identity_weight@kernel", partial(scaled, fill=nn.init.dirac_), any_(3, 2, 3, 4))


def record() -> None:
    named_layers()
    other_layers()
    losses()
    identities()
