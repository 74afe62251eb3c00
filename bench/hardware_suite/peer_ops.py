"""PyTorch's side of the single ops in `crates/workloads`, and the copy that they are held to."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from .peer_networks import Step, dtype_of
from .work import Setup, Work


def random(work: Work, setup: Setup, *sizes: str) -> Tensor:
    shape = [work.sizes[name] for name in sizes]
    return torch.randn(shape, dtype=dtype_of(work), device=setup.device)


def matrix(work: Work, setup: Setup) -> Tensor:
    return random(work, setup, "rows", "columns")


def op_step(work: Work, op: Callable[..., Tensor], *operands: Tensor) -> Step:
    """Runs an op. In training it then computes the gradients of its operands and its weights."""
    forward = partial(op, *operands)
    if not work.trains:
        return forward
    weights = op.parameters() if isinstance(op, nn.Module) else []
    leaves = [x.requires_grad_() for x in (*operands, *weights) if x.is_floating_point()]
    cotangent = forward().detach()
    return lambda: torch.autograd.grad(forward(), leaves, cotangent)[0]


def copy(work: Work, setup: Setup) -> Step:
    return partial(matrix(work, setup).copy_, matrix(work, setup))


def add(work: Work, setup: Setup) -> Step:
    return op_step(work, torch.add, matrix(work, setup), matrix(work, setup))


def gelu(work: Work, setup: Setup) -> Step:
    return op_step(work, partial(functional.gelu, approximate="tanh"), matrix(work, setup))


def row_norm(layer: type[nn.Module], work: Work, setup: Setup) -> Step:
    norm = layer(work.sizes["columns"]).to(setup.device, dtype_of(work))
    return op_step(work, norm, matrix(work, setup))


def batch_norm(work: Work, setup: Setup) -> Step:
    images = random(work, setup, "batch", "side", "side", "channels").permute(0, 3, 1, 2)
    return op_step(work, nn.BatchNorm2d(work.sizes["channels"], device=setup.device), images)


def softmax(work: Work, setup: Setup) -> Step:
    return op_step(work, partial(torch.softmax, dim=1), matrix(work, setup))


def cross_entropy(work: Work, setup: Setup) -> Step:
    classes = torch.randint(work.sizes["columns"], [work.sizes["rows"]], device=setup.device)
    return op_step(work, functional.cross_entropy, matrix(work, setup), classes)


def matmul(work: Work, setup: Setup) -> Step:
    return op_step(work, torch.matmul, *(random(work, setup, "side", "side") for _ in range(2)))


def attention(work: Work, setup: Setup) -> Step:
    inputs = (random(work, setup, "batch", "heads", "tokens", "features") for _ in range(3))
    return op_step(work, partial(functional.scaled_dot_product_attention, is_causal=True), *inputs)


def adamw(work: Work, setup: Setup) -> Step:
    weights = [nn.Parameter(random(work, setup, "elements")) for _ in range(work.sizes["tensors"])]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights, 1e-3, fused=True)

    def step() -> Tensor:
        optimizer.step()
        return weights[0]

    return step


def launch(work: Work, setup: Setup) -> Step:
    x = random(work, setup, "elements")
    return partial(torch.add, x, x)


WORKLOADS: dict[str, Callable[[Work, Setup], Step]] = {
    "copy": copy,
    "add": add,
    "gelu": gelu,
    "layer-norm": partial(row_norm, nn.LayerNorm),
    "rms-norm": partial(row_norm, nn.RMSNorm),
    "batch-norm": batch_norm,
    "softmax": softmax,
    "cross-entropy": cross_entropy,
    "matmul": matmul,
    "attention": attention,
    "adamw": adamw,
    "launch": launch,
    # PyTorch's cheapest way to launch one op is the eager one.
    "compiled-launch": launch,
}
